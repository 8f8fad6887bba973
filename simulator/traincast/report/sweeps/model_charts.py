"""One step of a model that is split over GPUs: its pipeline, its communication by axis, and each stage's memory."""

from collections import defaultdict
from collections.abc import Sequence

from traincast.engine.program import DEVICE
from traincast.engine.simulate import Result
from traincast.export.chrome_trace import step_window
from traincast.predict.prediction import Prediction
from traincast.report.page import Block, Chart, Heading, TableBlock, Text
from traincast.report.sweeps.step_charts import Bar, bars_chart, timeline_chart
from traincast.report.theme import ACTIVITIES, INK, figure, series_colour
from traincast.strategies.memory import Memory
from traincast.studies.sweeps.step_detail import StepDetail
from traincast.units import format_bytes, format_seconds

_AXES = {"tp": "Tensor", "cp": "Context", "ep": "Expert", "pp": "Pipeline", "dp": "Data"}
_LINKS = {
    "nvlink": "NVLink",
    "pcie": "PCIe",
    "socket": "Between sockets",
    "tcp": "TCP stack",
    "nic": "NIC",
    "fabric": "Between switches",
}
_MEMORY = {
    "parameters": "weights",
    "gradients": "gradients",
    "optimizer": "optimiser state",
    "activations": "activations",
    "logits": "logits",
    "temporaries": "temporaries",
    "buffers": "communication buffers",
}
_WAITING = "waiting for a transfer or the host"
_COLOURS = {name: ACTIVITIES[name] for name in ("forward", "backward", "optimizer", "other", "copy", "bubble")}
_COLOURS |= {"weight gradients": "#332288", "copy": ACTIVITIES["host"], _WAITING: ACTIVITIES["communication"]}


def step_blocks(detail: StepDetail, caption: str) -> list[Block]:
    """Return the step's timeline; and for a transformer or a split model, its communication and memory."""
    pipelined = detail.result.program.stages > 1
    blocks: list[Block] = [(pipeline_chart if pipelined else timeline_chart)(detail.result, caption)]
    if detail.prediction:
        memory = memory_chart(detail.memories, detail.usable_bytes)
        blocks += [*_communication(detail.prediction), Heading("Memory of a GPU", 3), memory]
    return blocks


def pipeline_chart(result: Result, caption: str) -> Chart:
    """Return a row for each stage. A stage that idles for another is in the bubble."""
    stages = [each.name for each in result.program.classes]
    spans = [span for span in step_window(result) if span.stream == DEVICE]
    end_s = max(span.end_s for span in spans)
    bars: dict[str, list[Bar]] = defaultdict(list)
    now_s = dict.fromkeys(stages, 0.0)
    for span in spans:
        row, task = stages.index(span.owner), span.task
        if span.start_s - now_s[span.owner] > 1e-6 * end_s:
            idle = "bubble" if any(one.owner for one in task.after) else _WAITING
            bars[idle].append(Bar(row, now_s[span.owner], span.start_s, idle))
        kind = "weight gradients" if task.key.startswith("weights") else task.activity
        bars[kind if kind in _COLOURS else "other"].append(Bar(row, span.start_s, span.end_s, task.key))
        now_s[span.owner] = span.end_s
    bars["bubble"] += [Bar(row, now_s[name], end_s, "bubble") for row, name in enumerate(stages) if now_s[name] < end_s]
    if skipped := result.program.skipped_microbatches:
        caption += (
            f" {skipped:,} micro-batches of its steady middle are left out, so the bubble looks larger than it is."
        )
    return bars_chart(stages, {name: (colour, bars[name]) for name, colour in _COLOURS.items()}, caption)


def memory_chart(memories: Sequence[Memory], limit: float | None) -> Chart:
    """Return a bar for each pipeline stage, against the bytes that tensors can take."""
    stages = [f"stage {at}" for at in range(len(memories))] if memories[1:] else ["each GPU"]
    chart = figure("Memory (GB)", "", 130 + max(12, min(30, 400 // len(stages))) * len(stages), barmode="stack")
    chart.update_yaxes(type="category", autorange="reversed")
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": stages,
            "x": sizes,
            "marker": {"color": series_colour(at)},
            "hovertemplate": f"{name}: %{{x:,.2f}} GB<extra></extra>",
        }
        for at, (part, name) in enumerate(_MEMORY.items())
        if any(sizes := [(getattr(memory, part) or 0) / 1e9 for memory in memories])
    ]
    caption = f"The fullest holds {format_bytes(max(memory.total for memory in memories))}."
    if limit:
        chart.add_vline(limit / 1e9, line={"color": INK, "dash": "dash", "width": 1.5})
        caption += f" The dashed line is the {format_bytes(limit)} that tensors can take."
    return Chart(chart, caption, bars)


def _communication(prediction: Prediction) -> list[Block]:
    if not prediction.links:
        return []
    axes = [
        [f"{_AXES[axis]} ({axis})", format_seconds(max(0.0, seconds)), f"{max(0.0, seconds) / prediction.step_s:.1%}"]
        for axis, seconds in prediction.breakdown.exposed_by_axis.items()
    ]
    links = [
        [_LINKS[link.kind], link.name, format_bytes(link.bytes), f"{link.utilisation:.0%}"] for link in prediction.links
    ]
    return [
        Heading("Communication", 3),
        TableBlock(["Parallelism", "Exposed", "Share of the step"], axes),
        TableBlock(["Class of link", "Its busiest link", "Bytes a step", "Use"], links, 2),
        Text(
            "Bytes are those of the one link, in one direction. Use is the share of the step that it is busy.", "note"
        ),
    ]
