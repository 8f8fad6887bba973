"""From a few options to a decision: the winner, its chance of really winning, and what would reverse it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from traincast.engine.simulate import simulate
from traincast.network.traffic import Floats
from traincast.predict.cost import HOURS_PER_YEAR
from traincast.predict.request import Request, Row
from traincast.strategies.build import build_program
from traincast.studies.decision.placement import PLACEMENTS, placement_factors
from traincast.studies.decision.rule import Rule, geometric_mean
from traincast.studies.decision.unknowns import Draws, Unknown, dominant_unknown, draws_of

# An option is worth pointing out if it is this many times as fast as the winner, at up to this many times its cost.
MUCH_FASTER, LITTLE_MORE = 1.25, 1.15
_OUT_OF_REACH = 1e3


@dataclass(frozen=True, eq=False)
class Option:
    """Something to buy or to set, with an entry for each workload."""

    name: str
    requests: Sequence[Request]
    rows: Sequence[Row]
    seconds: Floats  # for the same work


@dataclass(frozen=True, eq=False)
class AtEnd:
    """The comparison with an unknown at one end of its interval."""

    winner: int
    seconds: Floats  # only their ratios within a workload mean anything


@dataclass(frozen=True, eq=False)
class Decision:
    """Arrays are by option and workload, and numbers name options."""

    options: Sequence[Option]
    rule: Rule
    seconds: Floats
    winner: int
    runner_up: int
    chances: list[float]  # of being the best, or as good
    tied: list[int]  # the others that are as good as the winner, or likelier to be the best; the nearest first
    draws: Floats  # of `seconds`, along a first axis
    unknown: Unknown | None  # that which moves the gap to the runner-up most
    ends: list[AtEnd]
    break_even_price: float | None  # of one of the winner's nodes with its share of the network: to buy, or an hour
    break_even_bandwidth: float | None  # the share of its link's expected rate that the winner needs
    much_faster: int | None
    placements: dict[str, Floats]  # `seconds` under each, where the options' fabrics differ


def decide(options: Sequence[Option], rule: Rule, *, scatter: bool = True, winner: int | None = None) -> Decision:
    """Compare two or more options. With `scatter`, their fabrics are also tried under other placements.

    Give the `winner` where the rule has already picked it from more options than these.
    """
    seconds = np.array([option.seconds for option in options])
    winner, regrets = rule.pick(seconds) if winner is None else winner, rule.regrets(seconds)
    jobs = [
        [draws_of(request, row["step_s"]) for request, row in zip(option.requests, option.rows, strict=True)]
        for option in options
    ]
    by_option = seconds[..., None] * np.array([[one.slowness for one in own] for own in jobs])
    draws = np.moveaxis(by_option, -1, 0)
    chances = rule.wins(draws).mean(axis=0)
    others = [at for at in np.argsort(regrets, kind="stable").tolist() if at != winner]
    tied = [at for at in others if rule.wins(seconds)[at] or chances[at] > chances[winner]]
    topologies = [option.requests[0].case.topology for option in options]
    # To turn to a tied option on the same hardware reverses no purchase, so those are set aside.
    alike = [at for at in tied if topologies[at] == topologies[winner] and rule.per_hour is not None]
    rivals = [at for at in others if at not in alike] or others
    apart = np.where(np.isin(np.arange(len(options)), [winner, *rivals])[:, None], seconds, _OUT_OF_REACH * seconds)
    runner_up, drawn_regrets = _runner_up(rule, rivals, winner), rule.regrets(draws)
    gap = drawn_regrets[:, runner_up] / drawn_regrets[:, winner]
    unknown, ends = dominant_unknown(gap, jobs[winner] + jobs[runner_up]), []
    if unknown:  # as ratios to the winner, so that what all options share cancels
        at_ends = [apart * factors for factors in unknown.effects(by_option / by_option[winner])]
        ends = [AtEnd(rule.pick(one, holder=winner), one) for one in at_ends]
    networks = [one.network for one in topologies]
    # A price or a link can reverse the choice only against other hardware, and only from a clear lead.
    rival = next((at for at in others if topologies[at] != topologies[winner]), None)
    lead = regrets[rival] / regrets[winner] if rival is not None and rival not in tied else None
    other_links = [at for at in others if networks[at].link.label != networks[winner].link.label]
    links_differ = bool(other_links) and other_links[0] in (runner_up, rival) and other_links[0] not in tied
    fabrics_differ = len(set(networks)) > 1 and any(network.shape != "switch" for network in networks)
    return Decision(
        options,
        rule,
        seconds,
        winner,
        runner_up,
        chances.tolist(),
        tied,
        draws,
        unknown,
        ends,
        _break_even_price(options[winner], lead) if lead and rule.per_hour is not None else None,
        _break_even_bandwidth(rule, apart, winner, jobs[winner]) if links_differ else None,
        None if rule.per_hour is None else much_faster(seconds, seconds * rule.per_hour, winner),
        _placements(options, seconds) if scatter and fabrics_differ else {},
    )


def _runner_up(rule: Rule, others: list[int], winner: int) -> int:
    """`others` come best first. Among unpriced networks the question is whether a slower one would do."""
    if rule.per_hour is None and rule.grades is not None:
        others = [at for at in others if rule.grades[at] < rule.grades[winner]] or others
    return others[0]


def much_faster(seconds: Floats, costs: Floats, chosen: int) -> int | None:
    """Return the fastest option that is much faster than the chosen one for a little more money."""
    if not (costs > 0).all():  # nothing is a little more than free
        return None
    speeds, dearer = geometric_mean(seconds[chosen] / seconds), geometric_mean(costs / costs[chosen])
    worth = np.flatnonzero((speeds >= MUCH_FASTER) & (dearer <= LITTLE_MORE))
    return int(worth[speeds[worth].argmax()]) if len(worth) else None


def _break_even_price(winner: Option, margin: float) -> float | None:
    """`margin` is the rival's cost over the winner's. A dearer purchase takes no more power."""
    row, request = winner.rows[0], winner.requests[0]
    nodes, purchase = request.case.job().allocation.node_count, request.case.topology.purchase
    if request.pricing == "own" or not row["cost_per_hour"]:
        return None
    if request.pricing == "rent" or not purchase:
        return float(row["cost_per_hour"] * margin / nodes)
    hours = purchase.years * HOURS_PER_YEAR * purchase.utilisation
    return float((row["purchase_cost"] + (margin - 1) * row["cost_per_hour"] * hours) / nodes)


def _break_even_bandwidth(rule: Rule, seconds: Floats, winner: int, jobs: Sequence[Draws]) -> float | None:
    """Return None if the winner does not depend on its network."""
    programs = [(build_program(one.uncertainty.job), one.uncertainty.centre) for one in jobs]

    def steps_s(share: float) -> Floats:
        slowed = ((program, replace(centre, network=centre.network * share)) for program, centre in programs)
        return np.array([simulate(program, scales).step_s for program, scales in slowed])

    def still_wins(percent: int) -> bool:
        slowed = seconds.copy()
        slowed[winner] *= steps_s(percent / 100) / expected_s
        return bool(rule.wins(slowed)[winner])

    expected_s = steps_s(1.0)
    percent = 1 + bisect_left(range(1, 100), True, key=still_wins)
    return percent / 100 if percent > 1 else None


def _placements(options: Sequence[Option], seconds: Floats) -> dict[str, Floats]:
    factors = np.array([[placement_factors(request) for request in option.requests] for option in options])
    return {name: seconds * factors[..., at] for at, name in enumerate(PLACEMENTS)}
