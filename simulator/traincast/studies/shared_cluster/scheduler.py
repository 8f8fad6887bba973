"""Jobs arrive, train and leave under one policy. Time jumps from one arrival or milestone to the next.

Between two such moments every job runs at a steady speed. A job whose devices change makes no progress for the cost
of a resize, while it holds its new devices; its first start is free, and no work is lost. Its neighbours on the
network are not sped up by that pause.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from traincast.network.cluster import Cluster
from traincast.studies.shared_cluster.device_sets import DevicePool, DeviceSet
from traincast.studies.shared_cluster.policies import Policy
from traincast.studies.shared_cluster.request import STAGES, Active, JobRequest

Speeds = Callable[[Mapping[int, DeviceSet]], Mapping[int, float]]  # the samples/s of jobs, given the GPUs of each


class RunSegment(NamedTuple):
    """A stretch of one job's life on one set of GPUs at one speed, which is zero while it resizes."""

    start_s: float
    end_s: float
    device_set: DeviceSet
    samples_per_s: float
    delivered: bool


@dataclass
class History:
    segments: list[RunSegment] = field(default_factory=list)
    acceptable_s: float | None = None  # when it met that target
    end_s: float = math.inf
    resizes: int = 0


@dataclass(frozen=True)
class SchedulerRules:
    resize_cost_s: float = 0.0
    floor: float = 0.0


@dataclass(eq=False, slots=True)
class _Training:
    """Progress is brought up to date only when the job's own speed changes or it meets a milestone."""

    job: Active
    history: History
    milestones: list[float]  # in samples, the next one last
    device_set: DeviceSet | None = None
    rate: float = 0.0
    done: float = 0.0
    since_s: float = 0.0
    resumes_s: float = 0.0
    due_s: float = math.inf

    def settle(self, now_s: float) -> None:
        resumed_s = min(max(self.resumes_s, self.since_s), now_s)
        for start_s, end_s, rate in ((self.since_s, resumed_s, 0.0), (resumed_s, now_s, self.rate)):
            if self.device_set and end_s > start_s:
                segments, segment = (
                    self.history.segments,
                    RunSegment(start_s, end_s, self.device_set, rate, self.job.delivered),
                )
                if segments and segments[-1][2:] == segment[2:]:
                    segment = segment._replace(start_s=segments.pop().start_s)
                segments.append(segment)
        self.done, self.since_s = self.done + self.rate * (now_s - resumed_s), now_s

    def meet_milestone(self, now_s: float) -> None:
        self.settle(now_s)
        self.done, job, request = self.milestones.pop(), self.job, self.job.request
        if self.done == request.acceptable_samples:
            job.delivered, self.history.acceptable_s = True, now_s
        job.stage = min(STAGES - 1, sum(end <= self.done for end in request.stage_ends))
        if self.milestones:
            self.look_ahead()
        else:
            self.history.end_s = now_s

    def look_ahead(self) -> None:
        self.due_s = max(self.since_s, self.resumes_s) + max(0.0, self.milestones[-1] - self.done) / self.rate


def schedule(
    requests: Sequence[JobRequest], policy: Policy, cluster: Cluster, speeds: Speeds, rules: SchedulerRules
) -> list[History]:
    """Return what happened to each of `requests`, which are in order of arrival and none larger than the cluster."""
    pool, histories = DevicePool(cluster), [History() for _ in requests]
    devices = len(cluster.placement()) * cluster.topology.node.devices
    active: dict[int, Active] = {}
    running: dict[int, _Training] = {}
    arrivals, arrived = [*(request.arrival_s for request in requests), math.inf], 0
    while active or arrived < len(requests):
        now_s = min(arrivals[arrived], min((one.due_s for one in running.values()), default=math.inf))
        for one in [
            one for one in running.values() if one.due_s <= now_s or math.isclose(one.due_s, now_s, rel_tol=1e-12)
        ]:
            one.meet_milestone(now_s)
            if not one.milestones:
                del running[one.job.number], active[one.job.number]
        while arrivals[arrived] <= now_s:
            active[arrived], arrived = Active(arrived, requests[arrived]), arrived + 1
        sizes = policy.share(list(active.values()), devices, rules.floor)
        if not pool.arrange({job.number: size for job, size in sizes.items()}):
            continue
        for number, rate in speeds(pool.device_sets).items():
            if number not in running:
                running[number] = _Training(active[number], histories[number], _milestones(requests[number], policy))
            one, device_set = running[number], pool.device_sets[number]
            if device_set != one.device_set or rate != one.rate:
                one.settle(now_s)
                if one.device_set and device_set != one.device_set:
                    one.resumes_s, one.history.resizes = now_s + rules.resize_cost_s, one.history.resizes + 1
                one.device_set, one.rate, one.job.size = device_set, rate, device_set.size
                one.look_ahead()
    return histories


def _milestones(request: JobRequest, policy: Policy) -> list[float]:
    stages = request.stage_ends if policy.watches_progress else []
    return sorted({request.samples, request.acceptable_samples or request.samples, *stages}, reverse=True)
