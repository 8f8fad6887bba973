"""The likeliest figures of a topology under their priors (a MAP estimate), with the simulator as the model.

Errors are in the logarithm of time and have heavy tails (Student's t), so a stray row moves almost nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from traincast.calibration.evidence import SMALL_BYTES, TRAINING_BYTES, Evidence, LinkTest, SizeSweep
from traincast.calibration.parameters import Parameter, parameters
from traincast.calibration.start import Start, with_other_settings
from traincast.calibration.timing import predict, with_values
from traincast.network.topology import Topology
from traincast.network.traffic import Floats
from traincast.units import MIB

NOISE = 0.05  # of the logarithm of one time: what repeats of a benchmark, and the model's own misfit, come to
DEGREES_OF_FREEDOM = 4
LEAST_WEIGHT = 0.05  # a message counts in full from 1 MiB up, and by its size below that, down to this
OTHER_COLLECTIVES = 0.25  # the weight of a row of any collective but all-reduce
# Each sweep's smallest message also bounds the fit: its simulated time may be this many times its own, and no more.
SMALLEST_MESSAGE_WITHIN = (0.5, 1.25)
DETERMINED = 0.5**0.5  # of the prior's spread: the logs determine a figure if they halve its variance
_REACH = 12.0  # how many spreads a figure may move from its prior
_NUDGE = 1e-3  # of a figure's logarithm, to find how each time depends on it
_MAX_STEPS, _ENOUGH = 5, 0.3  # a fit ends once a step gains less than this, in the logarithm of the posterior
_MUCH_WORSE = 2.0  # likewise: two standard deviations
# Logs tell two explanations apart only if one costs this many times more. A difference would overstate what they show,
# since the model's own misfit is shared by neighbouring rows.
_CLEARLY_WORSE = 1.5
_MOST_RIVALS = 3  # of the other settings of NCCL, those that get a full fit
_FORGIVING = 6 * NOISE  # of a first pass, or far-off rows would all look like strays
_FINE_SIZES = (MIB / 8, 256 * MIB)  # outside these, time is nearly a straight line in size, and few rows show it
_BETWEEN_NODES = {  # the figures that no run in one node depends on
    *(f"network.link.{key}" for key in ("efficiency", "bandwidth", "thread_bandwidth", "flow_bandwidth", "latency")),
    *(f"collectives.{key}" for key in ("ring_latency", "tree_latency", "pipeline_fill")),
    "network.link.message_gap",
}


@dataclass(frozen=True)
class Solution:
    start: Start
    free: list[Parameter]
    moves: Floats  # of each figure from its prior, in spreads
    errors: Floats  # the logarithm of simulated over measured, for each row
    cost: float  # minus the logarithm of the posterior
    slopes: Floats | None = None  # of each residual by each move, at the last step
    elasticity: Floats | None = None  # of each row's time to each figure, likewise

    @property
    def misfit(self) -> float:
        """The cost, however unusual its start is."""
        return self.cost - self.start.surprise**2 / 2

    @property
    def values(self) -> dict[str, float]:
        return _values(self.free, self.moves)

    @property
    def spreads(self) -> dict[str, float]:
        """The posterior standard deviation of each figure's logarithm, with all the others free."""
        shares = [] if self.slopes is None else _shares_left(self.slopes).tolist()
        return {each.key: each.spread * share for each, share in zip(self.free, shares, strict=True)}


def solve(starts: list[Start], evidence: Evidence) -> tuple[Solution, dict[str, float], list[Solution]]:
    """Return the least surprising fit that the logs allow, the spread of each figure in it, and those that fit as well.

    Figures that the logs do not determine keep the start's own values, but still widen the others' spreads.
    """
    problem = _Problem(evidence)

    def rough(start: Start, guess: Mapping[str, float]) -> Solution:
        free = [each for each in parameters(start, evidence) if each.observable]
        return problem.step(problem.at(start, free, guess), _FORGIVING)

    usual = problem.converge(problem.step(min((rough(start, {}) for start in starts), key=lambda each: each.cost)))
    others = [start for start in with_other_settings(usual.start, evidence) if start.surprise**2 / 2 < usual.cost]
    trials = sorted((rough(start, _shared(usual)) for start in others), key=lambda each: each.cost)[:_MOST_RIVALS]
    fits = [usual, *(problem.converge(each) for each in trials if each.misfit < _CLEARLY_WORSE**2 * usual.misfit)]
    least = min(each.cost for each in fits)
    best = min((each for each in fits if each.cost <= _CLEARLY_WORSE * least), key=lambda each: each.start.surprise)
    rivals = [each for each in fits if each is not best and each.misfit < best.misfit + _MUCH_WORSE]
    reduced = _without_loose_figures(problem, best)
    return reduced, {key: spread for key, spread in best.spreads.items() if key in reduced.values}, rivals


def _shared(fit: Solution) -> dict[str, float]:
    """Return the figures that another setting of NCCL starts from: not those that may only make up for its lack."""
    return {key: value for key, value in fit.values.items() if key == fit.start.rate_key or key.startswith("node.")}


def _without_loose_figures(problem: "_Problem", full: Solution) -> Solution:
    """Return the fit with only the figures that the logs determine.

    A figure that the logs bound from one side looks loose at the optimum; it stays if the fit is much worse without it.
    """
    kept = _determined(full)
    # A figure whose nominal value is zero is not held back by it when the logs draw it below its typical one.
    moved = {
        each: abs(move) if each.prior == each.nominal else max(0.0, move)
        for each, move in zip(full.free, full.moves.tolist(), strict=True)
    }
    while len(kept) < len(full.free):
        known = None if full.elasticity is None else full.elasticity[:, [full.free.index(each) for each in kept]]
        reduced = problem.converge(problem.step(problem.at(full.start, kept, full.values), NOISE, known))
        spared = sum(move**2 / 2 for each, move in moved.items() if each not in kept)
        if reduced.cost + spared < full.cost + _MUCH_WORSE:  # what its prior no longer costs is no gain in fit
            return reduced
        dropped = [each for each in full.free if each not in kept]
        kept.append(max(dropped, key=lambda each: moved[each]))
    return full


def _values(free: list[Parameter], moves: Floats) -> dict[str, float]:
    return {each.key: each.prior * math.exp(move * each.spread) for each, move in zip(free, moves, strict=True)}


def _highest(free: list[Parameter]) -> Floats:
    return np.clip([math.log(each.most / each.prior) / each.spread for each in free], 1 - _REACH, _REACH)


def _shares_left(slopes: Floats) -> Floats:
    """Return each figure's posterior spread over its prior's."""
    shares: Floats = np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes)))
    return shares


def _determined(solution: Solution) -> list[Parameter]:
    """Drop the loosest figure until the rest are determined: of two that trade against each other, one is left."""
    kept, slopes = list(range(len(solution.free))), solution.slopes
    while kept and slopes is not None and (shares := _shares_left(slopes[:, kept])).max() >= DETERMINED:
        del kept[int(shares.argmax())]
    return [solution.free[at] for at in kept]


class _Problem:
    """The measured rows and their weights, and the steps that fit a topology to them."""

    def __init__(self, evidence: Evidence) -> None:
        thinned = [_thinned(sweep) for sweep in evidence.sweeps]
        self.links = evidence.links
        # Runs of one shape and sizes differ only in their source and times, and are simulated once.
        self.runs = [
            replace(sweep, source="", times=tuple((size, 0.0) for size, _ in sweep.times)) for sweep, _ in thinned
        ]
        self.measured = np.log([s for sweep, _ in thinned for _, s in sweep.times] + [t.value for t in self.links])
        self.weights = np.array([weight for _, weights in thinned for weight in weights] + [1.0] * len(self.links))
        firsts = np.cumsum([0] + [len(run.times) for run in self.runs])
        self.smallest = [int(at) for at, run in zip(firsts, self.runs, strict=False) if run.times[0][0] <= SMALL_BYTES]
        self._known: dict[object, list[float]] = {}

    def at(self, start: Start, free: list[Parameter], guess: Mapping[str, float] = {}) -> Solution:
        moves = [math.log(guess.get(each.key, each.first or each.prior) / each.prior) / each.spread for each in free]
        return self._evaluated(start, free, np.clip(moves, -_REACH, _highest(free)))

    def converge(self, solution: Solution) -> Solution:
        for _ in range(_MAX_STEPS):
            before, solution = solution.cost, self.step(solution)
            if before - solution.cost < _ENOUGH + 0.01 * solution.cost:
                break
        return solution

    def step(self, now: Solution, first_noise: float = NOISE, borrowed: Floats | None = None) -> Solution:
        """Return a fit that is no worse. The simulator runs once for each figure; the search is on a stand-in for it.

        In the stand-in, a time is a sum of parts, each in proportion to a latency or inverse to a rate.
        A similar fit's elasticities, if `borrowed`, spare those runs.
        """
        if not now.free:
            return now
        spreads = np.array([each.spread for each in now.free])
        elasticity = self._elasticity(now) if borrowed is None else borrowed

        def residuals(moves: Floats, noise: float) -> Floats:
            parts = np.abs(elasticity) * np.expm1(np.sign(elasticity) * (moves - now.moves) * spreads)
            return self._residuals(now.errors + np.log(np.maximum(0.05, 1 + parts.sum(axis=1))), moves, noise)

        moves = now.moves
        for noise in dict.fromkeys((first_noise, NOISE)):
            found = least_squares(
                residuals, moves, bounds=(-_REACH, _highest(now.free)), ftol=1e-4, max_nfev=20, args=(noise,)
            )
            moves = found.x
        slopes = np.asarray(found.jac, dtype=np.float64)
        for share in (1.0, 0.5, 0.2):
            trial = self._evaluated(now.start, now.free, now.moves + share * (moves - now.moves))
            if trial.cost < now.cost:
                return replace(trial, slopes=slopes, elasticity=elasticity)
        return replace(now, slopes=slopes, elasticity=elasticity)

    def _elasticity(self, now: Solution) -> Floats:
        nudges = np.diag([_NUDGE / each.spread for each in now.free])
        nudged = np.array([self._errors(now.start, _values(now.free, now.moves + nudge)) for nudge in nudges])
        elasticity: Floats = np.clip((nudged - now.errors).T / _NUDGE, -2, 2)  # more is a change of algorithm
        return elasticity

    def _evaluated(self, start: Start, free: list[Parameter], moves: Floats) -> Solution:
        errors = self._errors(start, _values(free, moves))
        squares = float(np.sum(self._residuals(errors, moves, NOISE) ** 2)) + start.surprise**2
        return Solution(start, free, moves, errors, squares / 2)

    def _errors(self, start: Start, values: Mapping[str, float]) -> Floats:
        topology, simulated = with_values(start.topology, values), []
        of_nodes = tuple(item for item in values.items() if item[0] not in _BETWEEN_NODES)
        for run in self.runs:
            inside = run.nodes == 1 and run.library == "nccl"
            key = start.topology, run, of_nodes if inside else tuple(values.items())
            if (times := self._known.get(key)) is None:
                times = self._known[key] = predict(topology, run)
            simulated += times
        errors: Floats = np.log(simulated + [_link_value(topology, test) for test in self.links]) - self.measured
        return errors

    def _residuals(self, errors: Floats, moves: Floats, noise: float) -> Floats:
        misses = errors / noise
        tempered = np.sqrt(self.weights * (DEGREES_OF_FREEDOM + 1) * np.log1p(misses**2 / DEGREES_OF_FREEDOM))
        smallest = errors[self.smallest]
        excess = smallest - np.clip(smallest, *np.log(SMALLEST_MESSAGE_WITHIN))
        return np.concatenate([np.sign(misses) * tempered, excess / noise, moves])


def _thinned(sweep: SizeSweep) -> tuple[SizeSweep, list[float]]:
    """Return one row for each band of sizes, and its weight: that of all the doublings of size that it stands for."""
    bands: dict[tuple[bool, int], list[tuple[int, float]]] = {}
    for size, seconds in sweep.times:
        fine = _FINE_SIZES[0] <= size <= _FINE_SIZES[1]
        bands.setdefault((fine, round(math.log2(size) * (2 if fine else 0.25))), []).append((size, seconds))
    rows = tuple(band[(len(band) - 1) // 2] for band in bands.values())
    share = 1.0 if sweep.operation == "all-reduce" else OTHER_COLLECTIVES
    weights = [
        share * len({size.bit_length() for size, _ in band}) * min(1.0, max(LEAST_WEIGHT, row[0] / TRAINING_BYTES))
        for row, band in zip(rows, bands.values(), strict=True)
    ]
    return replace(sweep, times=rows), weights


def _link_value(topology: Topology, test: LinkTest) -> float:
    link = topology.network.link
    return link.latency_s if test.quantity == "latency" else link.bandwidth * link.payload_share
