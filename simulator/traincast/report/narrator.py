"""A Decision in sentences: how sure the winner is, and what would reverse it. Every kind of study speaks through it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from traincast.network.traffic import Floats
from traincast.predict.cost import DEFAULT_CURRENCY, format_money
from traincast.report.wording import at_most, chance_words, listed, range_words, times_as_fast, times_as_much
from traincast.studies.decision.decide import Decision
from traincast.studies.decision.rule import TIE, geometric_mean
from traincast.units import format_bit_rate

NOTABLE_PLACEMENT = 1.05  # a step this many times as long


def best_of(names: Sequence[str], figures: Sequence[float], quality: str) -> tuple[int, str]:
    """Return the place of the least figure, and `The fastest is a` or `a and b tie as the fastest, within 1%`."""
    order = sorted(range(len(names)), key=figures.__getitem__)
    tied = [names[at] for at in order if figures[at] <= (1 + TIE) * figures[order[0]]]
    if len(tied) == 1:
        return order[0], f"The {quality} is {tied[0]}"
    return order[0], f"{listed(at_most(tied, 3))} tie as the {quality}, within {TIE:.0%}"


@dataclass(frozen=True)
class Narrator:
    decision: Decision
    names: Sequence[str]  # of the options
    workloads: Sequence[str]
    currency: str = DEFAULT_CURRENCY

    @property
    def winner(self) -> str:
        return self.names[self.decision.winner]

    def sureness(self) -> list[str]:
        """Return the winner's chance, its ties, and the unknown, price, rate or placement that would reverse it."""
        lines = [self.chance(), self.ties(), self.ends(), self.break_even(), self.placement_risk()]
        return [line for line in lines if line]

    def chance(self) -> str:
        rule, chance = self.decision.rule, chance_words(self.decision.chances[self.decision.winner])
        best = "the fastest" if rule.per_hour is None else "the cheapest way to train"
        return f"The chance that {self.winner} really is {best}, or within {rule.tolerance:.0%} of it, is {chance}."

    def ties(self) -> str:
        decision = self.decision
        regrets = decision.rule.regrets(decision.seconds)
        close = np.flatnonzero(np.abs(regrets / regrets[decision.winner] - 1) < TIE)
        if not (others := [self.names[at] for at in close.tolist() if at != decision.winner]):
            return ""
        measure = "speed" if decision.rule.per_hour is None else "cost"
        return f"In {measure} it ties with {listed(others)}, within {TIE:.0%}."

    def widest(self, seconds: Floats, option: int, other: int) -> tuple[int, float]:
        """Return the workload on which two options differ most, and how many times as fast the first is there."""
        speeds = seconds[other] / seconds[option]
        at = int(np.abs(np.log(speeds)).argmax())
        return at, float(speeds[at])

    def speed(self, option: int, other: int) -> str:
        """Return `resnet50 trains 7% faster`."""
        at, ratio = self.widest(self.decision.seconds, option, other)
        who = listed(self.workloads) if abs(ratio - 1) < TIE else self.workloads[at]
        verb = "train" if abs(ratio - 1) < TIE and self.workloads[1:] else "trains"
        return f"{who} {verb} {times_as_fast(ratio)}"

    def price(self, option: int) -> float:
        """Return what an option costs to buy, or to rent for an hour."""
        own = self.decision.options[option]
        return float(own.rows[0]["purchase_cost" if own.requests[0].pricing == "buy" else "cost_per_hour"])

    def ends(self) -> str:
        decision = self.decision
        if not (unknown := decision.unknown):
            return ""
        names, winner, other = self.names, decision.winner, decision.runner_up
        low, high = decision.ends
        if low.winner != winner or high.winner != winner:
            ends = f"At the low end the choice is {names[low.winner]}, and at the high end {names[high.winner]}"
            return f"It depends on {range_words(unknown)}. {ends}. To settle it, {unknown.remedy}."
        at, _ = self.widest(decision.seconds, winner, other)
        first, second = (times_as_fast(end.seconds[other, at] / end.seconds[winner, at]) for end in decision.ends)
        if first == second:
            return ""
        return (
            f"The main unknown is {range_words(unknown)}. The choice holds at both ends: against {names[other]}, "
            f"{self.workloads[at]} trains {first} at the low end and {second} at the high end."
        )

    def break_even(self) -> str:
        limits = list(self._limits())
        return f"It stays the choice while {', and while '.join(limits)}." if limits else ""

    def _limits(self) -> Iterator[str]:
        decision = self.decision
        request = decision.options[decision.winner].requests[0]
        if (price := decision.break_even_price) and self.price(decision.winner) != self.price(decision.runner_up):
            now = self.price(decision.winner) / request.case.job().allocation.node_count
            unit = "with its share of the network" if request.pricing == "buy" else "an hour"
            if price > now:  # in a tie, the winner may already cost a little more
                amounts = [format_money(amount, self.currency) for amount in (price, now)]
                yield f"a node costs less than {amounts[0]} {unit} (now {amounts[1]})"
        if share := decision.break_even_bandwidth:
            line_rate = request.case.topology.network.link.bandwidth
            yield f"its links reach {share:.0%} of what {format_bit_rate(line_rate)} is expected to give"

    def much_faster(self) -> str:
        decision = self.decision
        if (faster := decision.much_faster) is None or decision.rule.per_hour is None:
            return ""
        costs = geometric_mean(decision.seconds * decision.rule.per_hour)
        money, speed = times_as_much(costs[faster] / costs[decision.winner]), self.speed(faster, decision.winner)
        return f"If time matters, take {self.names[faster]}: training costs {money}, and {speed}."

    def placement_risk(self, *, reversing: bool = False) -> str:
        """With `reversing`, return only a risk that would change the winner."""
        decision, winner = self.decision, self.decision.winner
        if not decision.placements:
            return ""
        placement, seconds = max(decision.placements.items(), key=lambda one: decision.rule.regrets(one[1])[winner])
        if not decision.rule.wins(seconds)[winner]:
            other = decision.rule.pick(seconds)
            at = int((seconds[winner] / seconds[other]).argmax())
            own, rivals = (seconds[one, at] / decision.seconds[one, at] for one in (winner, other))
            if own < NOTABLE_PLACEMENT:  # the other gains, as when the study scatters the nodes and this packs them
                return f"But if the nodes are {placement}, {self.names[other]} wins."
            step = f"a step of {self.workloads[at]} on {self.winner} takes {own:.2g} times as long"
            slowed = f"{rivals:.2g} times as long" if rivals >= NOTABLE_PLACEMENT else "no slower"
            return f"But if the nodes are {placement}, {step}, and {self.names[other]} ({slowed}) wins."
        if reversing:
            return ""
        worst = max(float((one[winner] / decision.seconds[winner]).max()) for one in decision.placements.values())
        cost = f", although its step is then up to {worst:.2g} times as long" if worst >= NOTABLE_PLACEMENT else ""
        return f"It wins whether its nodes are packed or scattered, with or without ECMP{cost}."
