"""The report that compares allocation policies: times to target, what each costs, and who was delayed for whom."""

import math
from collections import defaultdict
from collections.abc import Callable

import pandas as pd

from traincast.report.assumptions import MAX_LISTED, record_of, rests_on, trust_in
from traincast.report.outputs import Report
from traincast.report.page import Block, Bullets, Chart, Dropdown, Folded, Heading, TableBlock, Text
from traincast.report.shared_cluster.allocation_charts import (
    MAX_DRAWN_JOBS,
    gantt,
    learning_curves,
    mean_times,
    quality_over_time,
)
from traincast.studies.shared_cluster.allocation import BASELINE, PolicyComparison, note_on
from traincast.studies.shared_cluster.outcome import TAIL
from traincast.studies.shared_cluster.policies import POLICIES, PolicyName
from traincast.units import counted, format_seconds

MAX_JOB_ROWS = 200


def _time(seconds: float) -> str:
    return "never" if math.isnan(seconds) else "-" if abs(seconds) < 1e-6 else format_seconds(seconds)


_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "mean_acceptable_s": ("to acceptable, mean", _time),
    "tail_acceptable_s": (f"to acceptable, {100 * TAIL:.0f}th percentile", _time),
    "mean_final_s": ("to final, mean", _time),
    "tail_final_s": (f"to final, {100 * TAIL:.0f}th percentile", _time),
    "makespan_s": ("makespan", _time),
    "utilisation": ("utilisation", "{:.0%}".format),
    "resizes": ("resizes", "{:,.0f}".format),
}


def allocation_report(study: PolicyComparison) -> Report:
    requests, topology = study.requests, study.cluster.topology
    ranked = sorted(study.outcomes, key=lambda policy: study.outcomes[policy].measures["mean_acceptable_s"][0])
    answer, warnings, trust = _answer(study, ranked[0]), _warnings(study), trust_in(study.predictions)
    workloads = {id(one.case): one.case for one in requests}.values()
    curves = {id(one.curve): one.curve for one in requests}.values()
    blocks: list[Block] = [
        Text(" ".join(answer), "answer"),
        Heading("Policies compared", tag=study.basis),
        Chart(
            mean_times(study),
            "From a job's arrival, so waiting counts. Whiskers span the 80% intervals of the jobs' speeds.",
        ),
        *(Text(line, "warning") for line in warnings),
        Text(f"{trust} The learning curves are the experiment's own: timing cannot predict accuracy.", "note"),
        *_policy_tables(study),
        Folded(
            "What each policy does", [Bullets([f"{name}: {POLICIES[name].description}" for name in study.outcomes])]
        ),
        Heading("Who got what, and when", tag=study.basis),
        Dropdown("Policy", {policy: _details(study, policy) for policy in ranked}),
        Heading("Learning curves"),
        *(
            Chart(
                learning_curves(requests, metric),
                "Diamonds are acceptable targets, stars final ones; a dashed line is fitted.",
            )
            for metric in list(dict.fromkeys(curve.metric for curve in curves))[:MAX_LISTED]
        ),
        *rests_on(
            topology,
            [case.changed(global_batch=None).workload() for case in workloads],
            study.predictions,
            _model(study),
        ),
    ]
    means = [
        f"  {policy}: "
        + "; ".join(f"{_MEASURES[key][0]} {_time(one.measures[key][0])}" for key in list(_MEASURES)[:5:2])
        for policy, one in study.outcomes.items()
    ]
    subtitle = f"{counted(len(requests), 'job')} on {counted(study.devices, 'device')} of {topology.name}"
    record = record_of([topology]) | ({"seed": study.study.arrivals.seed} if study.study.arrivals else {})
    summary = [*answer, *means, *warnings, trust]
    return Report(
        study.study.title or "Allocation by target", subtitle, blocks, study.table(), summary, study.inputs, record
    )


def _unbroken(name: str) -> str:
    return name.replace(" #", "\N{NO-BREAK SPACE}#")


def _ranged(runs: "pd.Series[float]", show: Callable[[float], str]) -> str:
    low, high = show(runs.min()), show(runs.max())
    return show(runs[0]) + (f" ({low} to {high})" if low != high else "")


def _change(gains: "pd.Series[float]") -> str:
    if gains.abs().max() < 0.005:
        return "no different"
    way = 1 if gains[0] >= 0 else -1
    return f"{_ranged(way * gains, '{:.0%}'.format)} {'shorter' if way > 0 else 'longer'}"


def _answer(study: PolicyComparison, best: PolicyName) -> list[str]:
    means = [one.measures["mean_acceptable_s"] for one in study.outcomes.values()]
    mean = study.outcomes[best].measures["mean_acceptable_s"]
    if math.isnan(mean[0]):
        return ["No job reaches any of its targets."]
    after = f"{_ranged(mean, _time)} after a job arrives, on average."
    if len(means) == 1:
        return [f"Under {best}, an acceptable model is delivered {after}"]
    if max(one[0] for one in means) < 1.005 * mean[0]:
        return [f"Under every policy an acceptable model is delivered {after}", *_final_winner(study, best)]
    lines = [f"The {best} policy delivers acceptable models soonest: {after}"]
    lines += _final_winner(study, best)
    for policy in dict.fromkeys((best, "target-based")) if BASELINE in study.outcomes else ():
        if policy != BASELINE and policy in study.outcomes:
            acceptable, final = (study.gain(policy, f"mean_{target}_s") for target in ("acceptable", "final"))
            lines.append(
                f"Against equal share, {policy} makes the time to an acceptable model {_change(acceptable)}"
                + ("." if math.isnan(final[0]) else f", and the time to the final target {_change(final)}.")
            )
    if study.study.arrivals:
        lines.append("This is one draw of random arrivals; other seeds will differ.")
    return lines


def _final_winner(study: PolicyComparison, best: PolicyName) -> list[str]:
    """Say so if another policy than the `best` for acceptable models reaches the final targets sooner."""
    means = {policy: one.measures["mean_final_s"][0] for policy, one in study.outcomes.items()}
    winner = min(means, key=means.__getitem__)
    if not means[best] > 1.005 * means[winner]:
        return []
    return [f"But {winner} reaches the final targets soonest: in {_time(means[winner])}, against {_time(means[best])}."]


def _warnings(study: PolicyComparison) -> list[str]:
    jobs = defaultdict(list)
    for request in sorted(study.requests, key=lambda request: request.final_samples is not None):
        if note := note_on(request):
            jobs[note].append(request.name)
    lines = [
        f"{names[0]}{f' (like {len(names) - 1:,} more)' if names[1:] else ''} {note}." for note, names in jobs.items()
    ]
    if len(lines) > MAX_LISTED:
        lines[MAX_LISTED:] = [f"The note column of results.csv has {len(lines) - MAX_LISTED:,} more."]
    if any(request.final_samples is None for request in study.requests):
        lines.append("Means and tails leave out the targets that are never reached.")
    if study.unread:
        lines.append(f"Not read from the job list: {', '.join(study.unread[:MAX_LISTED])}.")
    return lines


def _policy_tables(study: PolicyComparison) -> list[Block]:
    central, ranges = [], []
    for key, (label, show) in _MEASURES.items():
        runs = [one.measures[key] for one in study.outcomes.values()]
        central.append([label, *(show(one[0]) for one in runs)])
        ranges.append([label, *(f"{show(one.min())} to {show(one.max())}" for one in runs)])
    header = ["", *study.outcomes]
    blocks: list[Block] = [TableBlock(header, central)]
    if study.study.intervals:
        blocks.append(Folded("The range of each figure", [TableBlock(header, ranges)]))
    return blocks


def _details(study: PolicyComparison, policy: PolicyName) -> list[Block]:
    jobs, histories = study.outcomes[policy].jobs, study.outcomes[policy].runs[0]
    drawn = list(zip(study.requests, histories, strict=True))[:MAX_DRAWN_JOBS]
    some = f" The first {MAX_DRAWN_JOBS} jobs are drawn." if len(jobs) > MAX_DRAWN_JOBS else ""
    largest = max((one.device_set.size for _, history in drawn for one in history.segments), default=1)
    metrics = list(dict.fromkeys(request.curve.metric for request, _ in drawn))[:MAX_LISTED]
    lines = f"Each line is a job, in its curve's colour. Diamonds are deliveries, and stars final targets.{some}"
    return [
        Chart(gantt(drawn, largest), f"A bar's thickness is the job's size, up to {counted(largest, 'device')}.{some}"),
        *(Chart(quality_over_time(drawn, metric), lines) for metric in metrics),
        Heading("Who was delayed for whom", 3),
        *_delays(study, policy),
        Folded("Each job's time to each target", _job_table(jobs)),
    ]


def _delays(study: PolicyComparison, policy: PolicyName) -> list[Block]:
    jobs = study.outcomes[policy].jobs
    parts = ["queued_s", "undersized_s", "resizing_s", "network_s"]
    lost = jobs.assign(lost_s=jobs[parts].sum(axis=1)).nlargest(MAX_LISTED, "lost_s")
    rows = [
        [
            _unbroken(job["job"]),
            f"{job['delayed_for']} ({_time(job['delayed_for_s'])})" if job["delayed_for_s"] else "-",
        ]
        + [_time(job[key]) for key in ("lost_s", *parts)]
        for job in lost[lost["lost_s"] > 1e-6].to_dict("records")
    ]
    if not rows:
        return [Text("No job was delayed: each ran as it would alone.")]
    header = ["job", "mostly for", "delay", "in the queue", "on fewer devices", "resizing", "on the network"]
    note = (
        "The longest delays to a job's end, against running alone at its largest size. Time in the queue or on fewer "
        "devices is charged to the jobs that held devices meanwhile."
    )
    blocks: list[Block] = [TableBlock(header, rows), Text(note, "note")]
    if policy != BASELINE and BASELINE in study.outcomes:
        base, counts = study.outcomes[BASELINE].jobs, []
        for target in ("acceptable", "final"):
            ratio = jobs[f"{target}_s"] / base[f"{target}_s"]
            counts.append(
                f"the {target} target comes sooner for {(ratio < 0.99).sum():,} and later for {(ratio > 1.01).sum():,}"
            )
        blocks.insert(0, Text(f"Against equal share, of {counted(len(jobs), 'job')}, {'; '.join(counts)}."))
    return blocks


def _job_table(jobs: pd.DataFrame) -> list[Block]:
    def reached(job: dict[str, float], target: str) -> str:
        return _ranged(pd.Series([job[f"{bound}{target}_s"] for bound in ("", "low_", "high_")]), _time)

    rows = [
        [
            _unbroken(job["job"]),
            _time(job["arrival_s"]),
            reached(job, "acceptable"),
            reached(job, "final"),
            _time(job["alone_s"]),
        ]
        for job in jobs.head(MAX_JOB_ROWS).T.to_dict().values()
    ]
    table = TableBlock(["job", "arrives", "to acceptable", "to final", "to its end, alone"], rows)
    if len(jobs) > MAX_JOB_ROWS:
        return [table, Text(f"The first {MAX_JOB_ROWS}; results.csv has them all.", "note")]
    return [table]


def _model(study: PolicyComparison) -> list[str]:
    settings = study.study
    floor = f", and {settings.floor:.0%} of its equal share where others come first" if settings.floor else ""
    network = "Jobs contend for the links between switches" if settings.contention else "Contention is left out"
    return [
        "A job's quality depends only on the samples it has trained on. More devices mean a larger global batch, "
        "unless the job fixes one, and that may take more samples than the curve says.",
        f"A resize or a move stops a job for {format_seconds(settings.resize_cost)}.",
        f"A running job keeps its smallest size{floor}.",
        f"{network}. Speeds come from {counted(study.simulations, 'simulation')}.",
        "A range spans three schedules: at the predicted speeds, and with all speeds at either end of their 80% "
        "intervals. It leaves out any error of the curves, and the luck of these arrivals.",
    ]
