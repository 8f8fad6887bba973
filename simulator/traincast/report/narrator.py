"""A Decision in sentences: how sure the winner is, and what would reverse it. Every kind of study speaks through it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from traincast.network.traffic import Floats
from traincast.predict.cost import DEFAULT_CURRENCY, format_money
from traincast.predict.request import Request, Row
from traincast.report.rounding import round_down, spoken_time
from traincast.report.wording import at_most, chance_words, listed, range_words, times_as_fast, times_as_much
from traincast.studies.decision.decide import Decision
from traincast.studies.decision.rule import TIE, geometric_mean
from traincast.studies.decision.size import Reach
from traincast.units import counted

EQUAL = 0.0005  # a smaller difference breaks no tie
NOTABLE_PLACEMENT = 1.05  # a step this many times as long


def verb_for(request: Request, row: Row) -> str:
    """Return `Rent` or `Buy`; or `Use`, for what is already owned or costs nothing."""
    return "Use" if request.pricing == "own" or not row["cost_per_hour"] else request.pricing.capitalize()


def deadline_chance(row: Row, deadline_s: float) -> str:
    return f"Its chance of meeting the deadline of {spoken_time(deadline_s)} is {chance_words(row['deadline_chance'])}."


def size_chance(workload: str, reach: Reach, floor: float) -> str:
    keeps = f"{workload} really keeps {floor:.0%} on {counted(reach.nodes, 'node')}"
    return f"The chance that {keeps} is {chance_words(reach.chance or 0)}."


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

    @property
    def verb(self) -> str:
        option = self.decision.options[self.decision.winner]
        return verb_for(option.requests[0], option.rows[0])

    def reversals(self) -> list[str]:
        """Return the placement and the unknown that would make another option win."""
        reversed_ = any(end.winner != self.decision.winner for end in self.decision.ends)
        return [self.placement_risk(reversing=True), self.ends() if reversed_ else ""]

    def chance(self) -> str:
        decision, rule = self.decision, self.decision.rule
        best = "the fastest" if rule.per_hour is None else "the cheapest way to train"
        hardware = [option.requests[0].case.topology for option in decision.options]
        alike = [at for at in decision.tied if hardware[at] == hardware[decision.winner]]
        if alike and len(alike) + 1 < len(hardware):
            chance = chance_words(rule.wins(decision.draws)[:, [decision.winner, *alike]].any(axis=1).mean())
            names = listed(at_most([self.names[at] for at in (decision.winner, *alike)], 3), "or")
            return f"The chance that {names} really is {best} is {chance}."
        chance = chance_words(decision.chances[decision.winner])
        return f"The chance that {self.winner} really is {best}, or within {rule.tolerance:.0%} of it, is {chance}."

    def chance_of(self, option: int) -> str:
        """Return a table's cell. Between options that tie, the chances are too near to rank them."""
        return "a tie" if option in self.decision.tied else chance_words(self.decision.chances[option])

    def tie(self) -> str:
        """Return `it ties with b in speed, within 1%, and ...`, with what breaks the tie; or nothing."""
        decision, rule = self.decision, self.decision.rule
        if not decision.tied:
            return ""
        others = listed(at_most([self.names[at] for at in decision.tied], 3))
        measure = "speed" if rule.per_hour is None else "the cost of training"
        margin = (
            f"{rule.tolerance:.0%}" if rule.wins(decision.seconds)[decision.tied].all() else "the prediction's error"
        )
        return f"it ties with {others} in {measure}, within {margin}, and {self._tie_break()}"

    def ties(self) -> str:
        return (tie := self.tie()) and f"{tie[0].upper()}{tie[1:]}."

    def _tie_break(self) -> str:
        decision, rule, winner, tied = self.decision, self.decision.rule, self.decision.winner, self.decision.tied
        times, regrets, prices = geometric_mean(decision.seconds), rule.regrets(decision.seconds), rule.prices
        least = "at least " if tied[1:] else ""
        if prices is not None and (saving := prices[tied].min() - prices[winner]) > EQUAL * prices[winner]:
            what = "an hour" if rule.outlay is None else "to buy"
            return f"costs {least}{format_money(saving, self.currency)} less {what}"
        if prices is None and rule.grades is not None and rule.grades[winner] < rule.grades[tied].min():
            return "is the more modest network"
        if (speed := times[tied].min() / times[winner]) >= 1 + TIE:
            return f"is {least}{times_as_fast(speed)}"
        if (lead := regrets[tied].min() / regrets[winner] - 1) >= EQUAL:
            return f"is predicted {least}{lead:.1%} {'faster' if prices is None else 'cheaper'}"
        twins = [at for at in tied if abs(times[at] / times[winner] - 1) < TIE]
        if twins := [
            at for at in twins if prices is None or abs(prices[at] - prices[winner]) <= EQUAL * prices[winner]
        ]:
            return (
                f"{'any of them' if tied[1:] else 'either'} will do"
                if twins == tied
                else f"{self.names[twins[0]]} would do as well"
            )
        return "each of those is slower or has a higher price"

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
        """Return what an option costs to buy, where all are bought; or else for an hour."""
        prices = self.decision.rule.prices
        assert prices is not None
        return float(prices[option])

    def ends(self) -> str:
        decision = self.decision
        if not (unknown := decision.unknown):
            return ""
        names, winner, other = self.names, decision.winner, decision.runner_up
        low, high = decision.ends
        if low.winner == high.winner != winner:
            wins = f"If {unknown.name} is far from what is expected, {names[low.winner]} wins"
            return f"{wins}. To settle it, {unknown.remedy}."
        if low.winner != high.winner:
            ends = f"At the low end {names[low.winner]} wins, and at the high end {names[high.winner]}"
            return f"The choice depends on {range_words(unknown)}. {ends}. To settle it, {unknown.remedy}."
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
        return f"The choice stays {self.winner} while {', and while '.join(limits)}." if limits else ""

    def _limits(self) -> Iterator[str]:
        decision = self.decision
        option = decision.options[decision.winner]
        request, row = option.requests[0], option.rows[0]
        bought = request.pricing == "buy"
        if price := decision.break_even_price:
            now = row["purchase_cost" if bought else "cost_per_hour"] / request.case.job().allocation.node_count
            digits = next((digits for digits in range(4, 6) if round_down(price, digits) > (price + now) / 2), 6)
            limit, today = (format_money(amount, self.currency) for amount in (round_down(price, digits), now))
            if price > now and limit != today:
                unit = "with its share of the network" if bought else "an hour"
                yield f"a node costs less than {limit} {unit} (now {today})"
        if (share := decision.break_even_bandwidth) and share < 1:
            yield f"its links reach {share:.0%} of their expected speed"

    def much_faster(self) -> str:
        decision = self.decision
        if (faster := decision.much_faster) is None or decision.rule.per_hour is None:
            return ""
        costs = geometric_mean(decision.seconds * decision.rule.per_hour)
        money, speed = times_as_much(costs[faster] / costs[decision.winner]), self.speed(faster, decision.winner)
        return f"If time matters: with {self.names[faster]} training costs {money}, and {speed}."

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
                return f"If the nodes are {placement}, {self.names[other]} wins."
            step = f"a step of {self.workloads[at]} on {self.winner} takes {own:.2g} times as long"
            slowed = f"{rivals:.2g} times as long" if rivals >= NOTABLE_PLACEMENT else "no slower"
            return f"If the nodes are {placement}, {step}, and {self.names[other]} ({slowed}) wins."
        if reversing:
            return ""
        worst = max(float((one[winner] / decision.seconds[winner]).max()) for one in decision.placements.values())
        cost = f", although its step is then up to {worst:.2g} times as long" if worst >= NOTABLE_PLACEMENT else ""
        return f"It wins whether its nodes are packed or scattered, with or without ECMP{cost}."
