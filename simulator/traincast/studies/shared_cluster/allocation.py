"""Allocation by target: the same jobs under each policy, and what each makes of their times to target.

Each schedule is run twice more, with every job's speed at the slow and the fast end of its 80% interval. A figure's
range is the span of the three runs. It leaves out any error of the curves, and the luck of one draw of arrivals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from traincast.files.document import Document
from traincast.files.schema import AnyCase, NotNegative, OneOrMany, SecondsOrZero
from traincast.network.cluster import Cluster
from traincast.network.load import to_topology
from traincast.predict.prediction import Prediction
from traincast.studies.shared_cluster.device_sets import DeviceSet
from traincast.studies.shared_cluster.outcome import job_times, losses, measures
from traincast.studies.shared_cluster.policies import POLICIES, PolicyName
from traincast.studies.shared_cluster.queue import Arrivals, Queue
from traincast.studies.shared_cluster.request import JobRequest
from traincast.studies.shared_cluster.scheduler import History, SchedulerRules, Speeds, schedule
from traincast.studies.shared_cluster.setup import Cases, Shared, fixed_size, read_study
from traincast.studies.shared_cluster.speeds import SpeedCache
from traincast.workloads.workload import weakest

BASELINE: PolicyName = "equal-share"


class AllocationFile(Shared):
    jobs: str | tuple[Any, ...] = ()
    """A list, or a CSV file with a row for each."""
    arrivals: Arrivals | None = None
    curves: dict[str, Any] = Field(default_factory=dict)
    policies: Annotated[tuple[Annotated[PolicyName, AnyCase], ...], OneOrMany, Field(min_length=1)] = tuple(POLICIES)
    resize_cost: Annotated[SecondsOrZero, Field(le=86_400)] = 60.0
    """To save a checkpoint, restart on other devices and load it. The default is an assumption: time your own."""
    floor: Annotated[NotNegative, Field(le=1)] = 0.0
    """The part of its equal share that a job keeps when others come first. It always keeps its smallest size."""
    contention: bool = True
    """False runs each job as if it had the network to itself."""
    intervals: bool = True
    """False leaves out the two runs that give the ranges."""


@dataclass(frozen=True)
class PolicyOutcome:
    runs: list[list[History]]  # at the predicted speeds, and then at the two ends of their intervals
    measures: pd.DataFrame  # a row for each run
    jobs: pd.DataFrame  # a row for each job


@dataclass(frozen=True)
class PolicyComparison:
    study: AllocationFile
    cluster: Cluster
    requests: list[JobRequest]
    outcomes: dict[PolicyName, PolicyOutcome]
    predictions: list[Prediction]
    simulations: int
    inputs: dict[Path, str]
    unread: tuple[str, ...]  # columns of the job list

    @property
    def devices(self) -> int:
        return len(self.cluster.placement()) * self.cluster.topology.node.devices

    @property
    def basis(self) -> str:
        return weakest(one.basis for one in self.predictions)

    def gain(self, policy: PolicyName, measure: str) -> "pd.Series[float]":
        """Return the share by which a policy shortens a time against equal share, in each run."""
        return 1 - self.outcomes[policy].measures[measure] / self.outcomes[BASELINE].measures[measure]

    def table(self) -> pd.DataFrame:
        return pd.concat([outcome.jobs for outcome in self.outcomes.values()], ignore_index=True)


def run_allocation(document: Document) -> PolicyComparison:
    """Raises InputError for a fault in the files, such as a job larger than the cluster."""
    if not isinstance(document.data.get("jobs", []), str | list):
        raise document.error(("jobs",), "expected a list of jobs, or the name of a CSV file")
    study, topology = read_study(AllocationFile, document)
    topology = fixed_size(document, topology, study.nodes)
    built, cases = to_topology(topology), Cases(topology)
    queue = Queue(document, cases, built.network.nodes or 0, study.intervals)
    requests, cluster = queue.requests(study.arrivals), cases.cluster(document, built)
    cache, rules = SpeedCache(requests, cluster, study.contention), SchedulerRules(study.resize_cost, study.floor)
    predictions = [{size: queue.predictions[id(one.case), size] for size in one.rates} for one in requests]
    speeds = [_at_end(cache, predictions, end) for end in (0, 1) if study.intervals]
    speeds.insert(0, cache)
    bases = [weakest(one.basis for one in sizes.values()) for sizes in predictions]
    devices, outcomes = queue.nodes * built.node.devices, {}
    for policy in dict.fromkeys(study.policies):
        runs = [schedule(requests, POLICIES[policy], cluster, speed, rules) for speed in speeds]
        figures = pd.DataFrame(measures(requests, run, devices) for run in runs)
        outcomes[policy] = PolicyOutcome(runs, figures, _jobs(policy, requests, runs).assign(basis=bases))
    inputs = cases.inputs(queue.job_file, *(curve.file for curve in queue.curves.values()))
    predicted = list(queue.predictions.values())
    return PolicyComparison(study, cluster, requests, outcomes, predicted, cache.count, inputs, tuple(queue.unread))


def _at_end(speeds: Speeds, predictions: Sequence[Mapping[int, Prediction]], end: int) -> Speeds:
    """Return `speeds` at the fast (0) or the slow (1) end of each job's interval."""
    factors = [{size: one.interval.step[end] for size, one in sizes.items()} for sizes in predictions]

    def shifted(device_sets: Mapping[int, DeviceSet]) -> dict[int, float]:
        return {job: rate / factors[job][device_sets[job].size] for job, rate in speeds(device_sets).items()}

    return shifted


def _jobs(policy: str, requests: Sequence[JobRequest], runs: Sequence[Sequence[History]]) -> pd.DataFrame:
    times = [job_times(requests, run) for run in runs]
    table = pd.DataFrame(
        {"policy": policy, "job": one.name, "workload": " ".join(one.case.workload_name), "arrival_s": one.arrival_s}
        | {"acceptable": one.acceptable, "final": one.final}
        for one in requests
    )
    for target in times[0]:
        each = np.array([run[target] for run in times])
        low, high = (each.min(axis=0), each.max(axis=0)) if len(runs) > 1 else (np.nan, np.nan)
        table[target], table[f"low_{target}"], table[f"high_{target}"] = each[0], low, high
    table["end_s"] = [history.end_s for history in runs[0]]
    return table.join(losses(requests, runs[0])).assign(note=[note_on(one) for one in requests])


def note_on(request: JobRequest) -> str:
    """Return what a reader must know of a job's targets, if anything."""
    curve = request.curve
    if request.final_samples is None:
        missed = "acceptable" if request.acceptable_samples is None else "final"
        target = request.acceptable if request.acceptable_samples is None else request.final
        what = "the fit to" if curve.samples[-1] > curve.known_samples else "the curve"
        return (
            f"never reaches its {missed} target of {target:g}: {what} {curve.name} gets no further than "
            f"{curve.best:.4g}, and the job trains to the end of it"
        )
    if request.final_samples > curve.known_samples:
        times = request.final_samples / curve.known_samples
        return f"meets its final target only on the fit to {curve.name}, at {times:.1f} times the curve's known length"
    return ""
