"""A scaling study's decision in sentences, which the page and the terminal share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from traincast.report.narrator import Narrator
from traincast.report.sweeps.against_measured import agreement
from traincast.report.wording import chance_words, listed, range_words, share_near, than, times_as_fast, times_as_much
from traincast.studies.decision.decide import Decision
from traincast.studies.decision.rule import NEAR_BEST, TIE
from traincast.studies.decision.size import Reach
from traincast.studies.sweeps.scaling import Findings, Scaling
from traincast.units import counted

NOTHING_FITS = "At no size tried does it fit in a GPU's memory."


@dataclass(frozen=True)
class Answer:
    experiment: Scaling
    findings: Findings

    def recommendation(self) -> str:
        """Return one or two sentences."""
        decision = self.findings.decision
        if self.findings.against_measured:
            return agreement(self.findings.against_measured)
        if not self.findings.options:
            return f"{NOTHING_FITS} {self.findings.shortfall}".strip()
        if not decision:
            only = f"Choose {self.findings.chosen.name}: {self._unfit()} " if self.findings.unfit else ""
            return only + self._size_advice()
        first = self._priced(decision) if decision.rule.per_hour is not None else self._unpriced(decision)
        second = self.narrator.placement_risk(reversing=True) or self.narrator.much_faster()
        return f"{first} {second}" if second else first

    def reasons(self) -> list[str]:
        """Return how sure the recommendation is, what would reverse it, and what it nearly was."""
        decision = self.findings.decision
        lines = [*(self._choice_reasons(decision) if decision else ()), *self._size_reasons()]
        if self.findings.left_out:
            lines.append(
                f"The comparison leaves out {listed(self.findings.left_out[:5])}; results.csv has every point."
            )
        if decision and self.findings.unfit:
            lines.append(f"Not compared: {self._unfit()}")
        told = self.recommendation()
        return [line for line in lines if line and line not in told]

    def reach_lines(self) -> list[str]:
        """Return, for each workload, how far each option scales."""
        lines, floor = [], self.experiment.min_efficiency
        for at, workload in enumerate(self.findings.workloads):
            by_size: dict[int, list[str]] = {}
            for option in self.findings.options:
                by_size.setdefault(self.findings.reaches[workload, option.name].nodes, []).append(option.name)
            parts = [
                _up_to(nodes, self._nodes(at)) + (f" with {listed(names, 'or')}" if self.findings.decision else "")
                for nodes, names in sorted(by_size.items(), reverse=True)
            ]
            lines.append(f"{workload}: Keeps {floor:.0%} efficiency {'; '.join(parts)}.")
        return lines

    def best_change(self) -> list[str]:
        gains = [(own[0], workload) for workload, own in self.findings.changes.items() if own]
        if not gains:
            return []
        change, workload = max(gains, key=lambda one: one[0].gain)
        size = counted(self._nodes(self.findings.workloads.index(workload)), "node")
        gain = f"On {size} {workload} then trains {times_as_fast(1 + change.gain)}"
        return [f"The best single change: {change.words} ({change.key}: {change.value}). {gain}."]

    def _unfit(self) -> str:
        names = self.findings.unfit
        some = names if len(names) <= 4 else [*names[:3], f"{len(names) - 3:,} more"]
        verb = "do" if names[1:] else "does"
        return f"{listed(some)} {verb} not fit in memory, or cannot run, at the largest size."

    def _nodes(self, workload: int) -> int:
        return int(self.findings.chosen.rows[workload]["nodes"])

    @cached_property
    def narrator(self) -> Narrator:
        decision = self.findings.decision
        assert decision
        names = [option.name for option in decision.options]
        return Narrator(decision, names, self.findings.workloads, self.experiment.currency)

    def _priced(self, decision: Decision) -> str:
        winner, names = decision.winner, [option.name for option in decision.options]
        cheapest = min(range(len(names)), key=lambda at: (self.narrator.price(at), at != decision.runner_up))
        other = cheapest if self.narrator.price(cheapest) < self.narrator.price(winner) else decision.runner_up
        ratio, speed = self.narrator.price(winner) / self.narrator.price(other), self.narrator.speed(winner, other)
        size = counted(self._nodes(self.narrator.widest(decision.seconds, winner, other)[0]), "node")
        if abs(ratio - 1) < 0.005:
            tied = self._tied(decision)
            return tied or f"Choose {names[winner]}: for the same money, {than(speed)} with {names[other]} on {size}."
        money = f"{times_as_much(ratio)} {'money' if self.experiment.pricing == 'buy' else 'an hour'}"
        money = f"{money} {'as' if ratio >= 2 else 'than'} {names[other]}"
        joint = "although" if "slower" in speed else "and"
        return f"{self.experiment.pricing.capitalize()} {names[winner]}: {money}, {joint} on {size} {speed}."

    def _unpriced(self, decision: Decision) -> str:
        winner, other, names = decision.winner, decision.runner_up, [option.name for option in decision.options]
        size = counted(self._nodes(self.narrator.widest(decision.seconds, winner, other)[0]), "node")
        speed = f"{than(self.narrator.speed(winner, other))} with {names[other]}"
        grades = decision.rule.grades
        if grades is None:
            return self._tied(decision) or f"Choose {names[winner]}: on {size} {speed}, the next best."
        if grades[winner] == grades.max() and grades[other] < grades[winner]:
            return f"Choose {names[winner]}: on {size} {speed}, the next best."
        lost = (decision.seconds[winner] / decision.seconds.min(axis=0)).max()
        near = f"within {NEAR_BEST:.0%} of" if lost <= 1 + NEAR_BEST else "about as near as any to"
        slower = f" On it {speed}." if grades[other] < grades[winner] else ""
        return f"Choose {names[winner]}: on {size} it is the slowest network that comes {near} the best.{slower}"

    def _tied(self, decision: Decision) -> str:
        """Return the recommendation where nothing tells the best options apart."""
        tied = np.flatnonzero(np.abs(decision.seconds / decision.seconds[decision.winner] - 1).max(axis=1) < TIE)
        if decision.runner_up not in tied:
            return ""
        names = [decision.options[at].name for at in sorted(tied.tolist(), key=lambda at: at != decision.winner)]
        if len(names) > 3:
            names[1:] = [f"any of {len(names) - 1} others in the table"]
        size = counted(self._nodes(0), "node")
        return f"Take {listed(names, 'or')}: on {size} they tie, within {TIE:.0%} of one another."

    def _choice_reasons(self, decision: Decision) -> Iterator[str]:
        winner, narrator = decision.winner, self.narrator
        yield from (line for line in narrator.sureness() if not (self._tied(decision) and line == narrator.ties()))
        yield narrator.much_faster()
        yield self._other_winners(decision)
        batch, other = (decision.options[at].rows[0]["global_batch"] or 0 for at in (winner, decision.runner_up))
        if batch > other > 0:
            sizes = f"{batch:,.0f} against {other:,.0f} with {narrator.names[decision.runner_up]}"
            yield f"Its global batch is larger, {sizes}, and may need more samples to converge."

    def _other_winners(self, decision: Decision) -> str:
        """Return the workloads that alone would get another answer."""
        own = {}
        for at, workload in enumerate(self.findings.workloads):
            rule, seconds = decision.rule.for_workload(at), decision.seconds[:, [at]]
            pick = rule.pick(seconds)
            modest = rule.grades is not None and rule.grades[pick] < rule.grades[decision.winner]
            if modest or not rule.wins(seconds)[decision.winner]:
                own[workload] = decision.options[pick].name
        return (
            f"The choice would be {listed([f'{option} for {name} alone' for name, option in own.items()])}."
            if own
            else ""
        )

    def chosen_reaches(self) -> dict[str, Reach]:
        return {name: self.findings.reaches[name, self.findings.chosen.name] for name in self.findings.workloads}

    def _size_advice(self) -> str:
        reaches, floor = self.chosen_reaches(), self.experiment.min_efficiency
        if len(reaches) > 1:
            sizes = [f"{name} on up to {counted(one.nodes, 'node')}" for name, one in reaches.items() if one.nodes]
            missed = listed([name for name, one in reaches.items() if not one.nodes], "or")
            if not sizes:
                return f"No size tried keeps {floor:.0%} efficiency, for {missed}."
            advice = f"To keep {floor:.0%} efficiency, run {listed(sizes)}."
            return f"{advice} No size tried keeps it for {missed}." if missed else advice
        ((name, reach),) = reaches.items()
        kept, beyond = (row and share_near(row["efficiency"], floor) for row in (reach.row, reach.beyond))
        if not reach.row and reach.beyond:
            size = counted(reach.beyond["nodes"], "node")
            return (
                f"No size tried keeps {floor:.0%} efficiency: on {size}, the smallest that fits, {name} has {beyond}."
            )
        if reach.beyond:
            after = f"and {beyond} on {reach.beyond['nodes']:,}"
            return f"Use up to {counted(reach.nodes, 'node')}: {name} keeps {kept} efficiency there, {after}."
        return f"Use up to {counted(reach.nodes, 'node')}, the most tried: {name} keeps {kept} efficiency there."

    def _size_reasons(self) -> Iterator[str]:
        floor, decided = self.experiment.min_efficiency, self.findings.decision is not None
        for name, reach in self.chosen_reaches().items():
            if not decided and reach.chance is not None:
                size = counted(reach.nodes, "node")
                yield f"The chance that {name} really keeps {floor:.0%} on {size} is {chance_words(reach.chance)}."
            if not decided and (unknown := reach.unknown):
                low, high = (_up_to(nodes, 0) for nodes in reach.nodes_at_ends)
                ends = f"At the low end it keeps {floor:.0%} {low}, and at the high end {high}"
                yield f"The size for {name} depends on {range_words(unknown)}. {ends}. To settle it, {unknown.remedy}."
            if row := reach.near_miss:
                kept = f"{share_near(row['efficiency'], floor)} against {floor:.0%}"
                yield f"A near miss: {name} on {counted(row['nodes'], 'node')} keeps {kept}."
            if (row := reach.much_faster) and reach.row:
                speed = times_as_fast(row["samples_per_s"] / reach.row["samples_per_s"])
                money = times_as_much(row["cost_per_million_samples"] / reach.row["cost_per_million_samples"])
                sizes = f"on {counted(row['nodes'], 'node')} {name} trains {than(speed)} on {reach.nodes:,}"
                yield f"If time matters, {sizes}, and its training costs {money}."


def _up_to(nodes: int, most: int) -> str:
    if not nodes:
        return "at no size tried"
    if nodes == most:
        return f"up to {counted(nodes, 'node')} (the most tried)"
    return "on 1 node only" if nodes == 1 else f"up to {counted(nodes, 'node')}"
