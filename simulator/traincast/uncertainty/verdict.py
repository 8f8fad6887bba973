"""Judges a measured run before it is believed: against physical limits, and against what was expected of it."""

import math
from dataclasses import dataclass
from typing import Literal

from traincast.devices.device import Device
from traincast.devices.roofline import ARITHMETIC, least_arithmetic_s
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.strategies.build import build_program
from traincast.strategies.job import Job
from traincast.uncertainty.interval import interval_of
from traincast.uncertainty.posterior import prior
from traincast.uncertainty.response import Response
from traincast.units import counted, format_seconds

# A job may send this share of the bytes that we count: in 16 bits, or with reduction in the switches.
LEAST_SENT_SHARE = 0.5
MOST_KERNEL_GAIN = 10  # no precision or library makes a trace's own products this many times as fast
SLIP_WITHIN = 1.6  # a slip is named if it would bring a figure within this ratio of the expected one
LEAST_SLIP = 3.0  # below this ratio, a possible figure is likelier to be true than a slip
_USUAL_SLIPS = "The usual slips are a micro-step for a step, one GPU's figure, the unit, the batch and the precision"


@dataclass(frozen=True, eq=False)
class Verdict:
    """A measured step beside the step that was expected with nothing measured, and its 80% interval."""

    job: Job
    measured_s: float
    expected_s: float
    low_s: float
    high_s: float

    @property
    def outcome(self) -> Literal["expected", "slow", "fast"]:
        return "slow" if self.measured_s > self.high_s else "fast" if self.measured_s < self.low_s else "expected"

    @property
    def times_slower(self) -> float:
        return self.measured_s / self.expected_s

    def surprise(self) -> str:
        """Return a sentence on a run outside the interval; for any other, nothing."""
        if self.outcome == "expected":
            return ""
        times = max(self.times_slower, 1 / self.times_slower)
        gap = f"{times:,.{int(times < 10)}f} times as {self.outcome} as"
        if times < 1.5:
            gap = f"{times - 1:.0%} {self.outcome}er than"
        measured, low, high = map(format_seconds, (self.measured_s, self.low_s, self.high_s))
        splits = self.job.mesh.splits
        where = counted(self.job.ranks, "device") + (f" ({splits})" if splits else "")
        advice = _advice(self.job, self.times_slower) if times > LEAST_SLIP else ""
        return (
            f"The measured run of {self.job.workload.name} on {where} is {gap} this hardware should be: "
            f"{measured} a step, against {low} to {high}.{f' {advice}.' if advice else ''}"
        )


def judge(job: Job, measured_s: float) -> Verdict:
    program = build_program(job)
    expected_s = simulate(program).step_s
    fast, slow = interval_of(program, prior(job, program), expected_s).step
    return Verdict(job, measured_s, expected_s, expected_s * fast, expected_s * slow)


def check_possible(job: Job, device: Device | None, measured_s: float, least_work: float = 1.0) -> None:
    """Raise InputError if a step this short passes the GPU's peak or the network's line rate.

    The real job may do as little as the share `least_work` of the simulated job's arithmetic.
    """
    workload, program = job.workload, build_program(job)
    limits = {}
    if device and not job.guessed & {"model", "device"}:
        gpus = [(part.own_ranks / job.ranks, part.device or device) for part in job.parts or (job,)]
        times = [(share, least_arithmetic_s(workload.ops, gpu, workload.precision)) for share, gpu in gpus]
        arithmetic_s = 1 / sum(share / max(seconds, 1e-12) for share, seconds in times)  # were the work shared by speed
        passes = job.pipeline.microbatches / job.pipeline.stages
        limits[f"{device.name}'s peak in {workload.precision}"] = least_work * arithmetic_s * passes
        if not any(op.flops for op in workload.ops):  # a trace without shapes
            traced_s = sum(op.seconds for op in workload.ops if op.kind in ARITHMETIC)
            limits[f"{MOST_KERNEL_GAIN} times the speed of its traced kernels"] = traced_s * passes / MOST_KERNEL_GAIN
    if not job.guessed & {"model", "network", "strategy"}:
        limits["the network's line rate"] = LEAST_SENT_SHARE * Response(job, program).floor_s
    for limit, least_s in limits.items():
        if measured_s < least_s:
            advice = _advice(job, measured_s / simulate(program).step_s, _USUAL_SLIPS)
            raise InputError(
                f"a step of {format_seconds(measured_s)} is impossible: at {limit} it takes at least "
                f"{format_seconds(least_s)}. {advice}"
            )


def _advice(job: Job, times_slower: float, otherwise: str = "") -> str:
    """Return what may explain a figure that is far off: a slip, or smaller images than were assumed."""
    slip, pixels = likely_slip(job, times_slower), job.workload.image_size
    sentences = [f"Likely slip: {slip}" if slip else otherwise]
    if times_slower < 1 and pixels and not job.config.image_size:
        sentences.append(f"If its images are smaller than {pixels} pixels, give image_size")
    return ". ".join(filter(None, sentences))


def likely_slip(job: Job, times_slower: float) -> str:
    """Return the usual mistake that would make a figure this many times slower than expected, if there is one."""
    passes, model = job.pipeline.microbatches, job.workload.model
    slips = {
        "it is one GPU's throughput, and not the whole job's": job.ranks,
        "it is in milliseconds": 1000,
        f"it is the time of one micro-step, and a step has {passes:,}": 1 / passes,
        "the whole job's throughput was multiplied by its GPUs again": 1 / job.ranks,
        "it counts tokens, not samples": 1 / (model.sequence if model else 1),
    }
    slips |= {"its decimal point is out of place": 10.0 ** round(math.log10(times_slower))}
    misses = {slip: abs(math.log(times_slower / times)) for slip, times in slips.items() if times != 1}
    return next((slip for slip, miss in misses.items() if miss < math.log(SLIP_WITHIN)), "")
