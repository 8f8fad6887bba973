import csv
import json
import re

import pytest
from typer.testing import CliRunner

from traces.profiles import Job, profile, write
from traincast.cli.main import app
from traincast.errors import InputError
from traincast.report.inspection import timeline as inspect_timeline
from traincast.studies.inspection.run import inspect
from traincast.traces.read import read_trace

DDP = Job(ddp=True, world=4, collective_us=3000, input_us=1000)
MARKUP = "<img src=x onerror=alert(1)>%{x}[red]\x1b[2J"


def command(*arguments):
    """Run a command in this process, which spares the imports."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def named_at(page, lane, ms):
    """Point at a time in a lane of the visible timeline, and return its tooltip."""
    figure = page.locator("h2:text('Timeline') + figure:visible")
    figure.scroll_into_view_if_needed()
    start, end = figure.locator(".chart").evaluate("chart => chart.layout.xaxis.range")
    plot, label = figure.locator(".nsewdrag").first.bounding_box(), figure.get_by_text(lane).bounding_box()
    place = plot["x"] + plot["width"] * (ms - start) / (end - start), label["y"] + label["height"] / 2
    page.touchscreen.tap(*place) if page.viewport_size["width"] < 500 else page.mouse.move(*place)
    return figure.locator(".tip:visible").text_content()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    counters = {"time_s": [1.7e9, 1.7e9 + 0.05, 1.7e9 + 0.1], "cpu_percent": [10, 50, 90]}
    for rank in range(DDP.world):
        write(folder, DDP, rank, counters=counters)
    return folder


def test_json_holds_one_ranks_figures_for_a_step(traincast, folder, tmp_path):
    figures = json.loads(traincast("inspect", folder, "--json", "-o", tmp_path / "page.html").stdout)
    assert (figures["ranks"], figures["steps"], figures["collectives_per_step"]) == (4, 5, 3)
    assert figures["collective_bytes_per_step"] == DDP.layers * DDP.gradient_bytes
    assert figures["compute_s"] == pytest.approx(0.020, rel=0.005)
    assert [figures["step_s"], figures["replayed_step_s"]] == pytest.approx([DDP.device_s + 0.003] * 2, rel=0.005)


def test_the_terminal_has_every_section_and_says_that_replay_is_no_prediction(folder):
    text = command("inspect", folder)
    titles = "SUMMARY|WHAT WOULD HELP|WHERE THE TIME GOES|TOP OPERATIONS|COLLECTIVES|RANKS|TRAFFIC|HOST COUNTERS"
    assert len(re.findall(f"^({titles})", text, re.MULTILINE)) == 8
    assert "checks the reader; it is not a prediction" in text
    assert "Collectives that take half the time would save 1.5 ms a step" in text


def test_a_comparison_names_what_changed(tmp_path):
    slow, fast = (write(tmp_path / str(us), Job(sync=True, input_us=us)) for us in (9000, 1000))
    text = command("inspect", slow, "--against", fast, "-o", tmp_path / "page.html")
    assert re.search(r'38% longer\. The largest difference is "waiting for input", with 8 ms more', text)
    figures = json.loads(command("inspect", slow, "--against", fast, "--json"))
    assert figures["step_s"] - figures["against"]["step_s"] == pytest.approx(0.008)
    assert (tmp_path / "page.html").read_text().count("<h2>Timeline</h2>") == 2


def test_the_timeline_shows_all_ranks_with_their_counters_and_zooms(folder, tmp_path, open_page):
    command("inspect", folder, "-o", tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    chart = page.locator("h2:text('Timeline') + figure .chart")
    lanes = [f"rank {rank} {lane}" for rank in range(4) for lane in ("input", "compute", "collectives")]
    assert chart.locator(".ytick").all_text_contents() == lanes
    assert "CPU (%)" in chart.locator(".annotation").all_text_contents()
    chart.scroll_into_view_if_needed()
    box = chart.locator(".nsewdrag").first.bounding_box()
    whole = chart.evaluate("chart => chart.layout.xaxis.range[1] - chart.layout.xaxis.range[0]")
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"] + 36)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 36, steps=3)
    page.mouse.up()
    shown = chart.evaluate("chart => chart.layout.xaxis.range[1] - chart.layout.xaxis.range[0]")
    assert shown == pytest.approx(whole / 4, rel=0.05)


@pytest.mark.parametrize("screen", [{}, {"width": 390, "touch": True}], ids=["desktop", "phone"])
def test_the_tooltip_names_the_bar_under_the_pointer_anywhere_on_it(tmp_path, open_page, screen):
    path = write(tmp_path, Job(ddp=True, world=2, collective_us=8000, exchange=True, steps=1))
    command("inspect", path, "-o", tmp_path / "page.html")
    page = open_page(tmp_path / "page.html", **screen)
    # Three layers of 1 ms come first, then the all-to-all of 8 ms, and then the fourth layer.
    names = [named_at(page, "rank 0 collectives", ms) for ms in (3.4, 7, 10.7)]
    assert names == ["all-to-all, 4 kB\n8.000 ms"] * 3
    assert named_at(page, "rank 0 compute", 11.5) == "aten::mm\n1.000 ms"


@pytest.mark.parametrize("screen", [{}, {"width": 390, "touch": True}], ids=["desktop", "phone"])
def test_a_comparison_draws_both_runs_and_the_counters_of_each(folder, tmp_path, open_page, screen):
    command("inspect", write(tmp_path, Job()), "--against", folder, "-o", tmp_path / "page.html")
    page = open_page(tmp_path / "page.html", **screen)
    bars = page.locator(".chart").first.evaluate("chart => chart.data.map(bar => [bar.name, ...bar.x])")
    assert {name: times for name, *times in bars}["exposed communication"] == pytest.approx([0, 3], abs=0.02)
    timeline = page.locator("h2:text('Timeline') + figure:visible .chart")
    assert (timeline.locator(".ytick").count(), timeline.locator(".annotation").count()) == (1, 0)
    page.get_by_label("Run").select_option("B")
    assert timeline.locator(".annotation").all_text_contents() == ["CPU (%)"]
    assert timeline.locator(".subplot.xy2 .scatterlayer .trace").count() == DDP.world
    assert "90.0 %" in page.locator("tr:visible", has_text="CPU").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_the_headline_and_the_table_give_one_idle_share(data):
    text = command("inspect", data / "traces/kineto/resnet50-ddp-2xa100-rank0.json.gz")
    assert re.search(r"is idle for ([\d.]+%)", text)[1] == re.search(r"^\s*idle .* ([\d.]+%)", text, re.MULTILINE)[1]


def test_savings_that_overlap_say_so(tmp_path):
    text = " ".join(command("inspect", write(tmp_path, Job(input_us=8000, sync=True))).split())
    assert re.search(r"would save 8[.\d]* ms a step \(\d+%\)\. That overlaps with the savings above", text)
    assert "All together save up to" in text


def test_a_big_timeline_has_few_bars_and_is_as_full(folder, monkeypatch):
    def drawn():
        bars = inspect_timeline.timeline(run).spans
        return len(bars), sum(end - start for _, start, end, *_ in bars)

    run = inspect(read_trace(folder))
    count, total_ms = drawn()
    monkeypatch.setattr(inspect_timeline, "MAX_BARS", count // 3)
    assert drawn()[0] <= count // 3
    assert drawn()[1] == pytest.approx(total_ms, rel=0.001)


def test_names_in_a_trace_stay_text(tmp_path, open_page):
    document = profile(Job())
    for event in document["traceEvents"]:
        event["name"] = {"aten::mm": "plain", "sgemm_nn": MARKUP}.get(event["name"], event["name"])
    (tmp_path / "trace.json").write_text(json.dumps(document))
    assert MARKUP.replace("\x1b", "?") in command("inspect", tmp_path, "-o", tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert MARKUP[:-4] in named_at(page, "rank 0 compute", 0.5)
    assert page.locator("img").count() == 0


def test_the_page_does_not_overwrite_a_trace_and_a_missing_trace_is_named(folder):
    with pytest.raises(InputError, match="this is an input"):
        command("inspect", folder, "-o", folder / "rank0.traincast.json")
    with pytest.raises(InputError, match="nowhere: no such file"):
        command("inspect", folder, "--against", "nowhere")


def test_every_real_trace_is_inspected_and_predicted_from_or_told_what_is_missing(data):
    rows = {row["file"]: row for row in csv.DictReader((data / "traces/MANIFEST.csv").open())}
    files = [path for path in (data / "traces").rglob("*") if path.is_file() and path.name != "MANIFEST.csv"]
    assert {str(path.relative_to(data / "traces")) for path in files} == set(rows)
    refused = []
    for path in [*sorted(files), data / "sofa", *sorted((data / "sofa").glob("*.csv"))]:
        figures = json.loads(command("inspect", path, "--json"))
        row = rows.get(str(path).removeprefix(f"{data}/traces/"), {})
        if row.get("step_ms"):
            assert figures["step_s"] * 1e3 == pytest.approx(float(row["step_ms"]), rel=0.02), path
            assert figures["replayed_step_s"] * 1e3 == pytest.approx(float(row["step_ms"]), rel=0.03), path
        if row.get("compute_ms"):
            assert figures["compute_s"] * 1e3 == pytest.approx(float(row["compute_ms"]), rel=0.02), path
        if figures["cannot_predict"]:
            refused.append(path)
            with pytest.raises(InputError, match=r"holds no .*traincast trace -o DIR"):
                command("predict", path, "--topology", "dgx1-v100", "--nodes", "2")
        else:
            assert json.loads(command("predict", path, "-t", "dgx1-v100", "--nodes", "2", "--json"))[0]["step_s"] > 0
    names = {path.name.partition(".")[0] for path in refused if "sofa" not in path.parts[-2:]}
    assert names == {"alexnet-a100-forward-only", "gloo-cpu-rank34", "sendrecv-2gpu"}


def test_a_trace_without_sizes_is_inspected_and_predict_says_how_to_record_them(traincast, tmp_path):
    path = write(tmp_path, Job(ddp=True, world=2, collective_us=3000, sizes=False, shapes=False))
    assert "3 collectives a step, some of unknown size" in command("inspect", path)
    message = traincast("predict", path, "--topology", "dgx1-v100", status=2).stderr
    assert "holds no gradient or message sizes" in message and "record_shapes=True" in message


def test_the_real_slow_loader_is_input_bound_and_dlrm_mostly_waits(traincast, data):
    slow = traincast("inspect", data / "traces/kineto/resnet50-v100-slow-loader.json.gz").stdout
    assert "It is input-bound" in slow
    # The manifest has the same job with loader workers at 116.8 ms a step, and this one at 175.2 ms.
    saved_ms = re.search(r"A faster input pipeline would save ([\d.]+) ms a step", slow)[1]
    assert float(saved_ms) == pytest.approx(175.2 - 116.8, rel=0.05)
    dlrm = traincast("inspect", data / "traces/kineto/dlrm-8xv100").stdout
    assert "mostly waiting for other ranks: 96% waiting" in dlrm
