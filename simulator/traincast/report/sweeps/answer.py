"""A scaling study's decision in sentences, which the page and the terminal share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mode

import numpy as np

from traincast.predict.cost import format_money
from traincast.report.narrator import Narrator, size_chance
from traincast.report.rounding import training_outcome
from traincast.report.sweeps.against_measured import agreement
from traincast.report.wording import at_most, listed, range_words, share_near, than, times_as_fast, times_as_much
from traincast.studies.decision.decide import Decision
from traincast.studies.decision.rule import NEAR_BEST
from traincast.studies.decision.size import Reach
from traincast.studies.sweeps.scaling import Findings, Scaling
from traincast.units import counted

NOTHING_FITS = "At no size tried does it fit in a GPU's memory."


@dataclass(frozen=True)
class Answer:
    experiment: Scaling
    findings: Findings

    def recommendation(self) -> str:
        """Return what to choose and why; and what it costs, where that is known."""
        decision = self.findings.decision
        if self.findings.against_measured:
            return agreement(self.findings.against_measured)
        if not self.findings.options:
            return f"{NOTHING_FITS} {self.findings.shortfall}".strip()
        if not decision:
            only = f"Choose {self.findings.chosen.name}: {self._unfit()} " if self.findings.unfit else ""
            first = only + self._size_advice()
        else:
            first = self._priced(decision) if decision.rule.per_hour is not None else self._unpriced(decision)
        return " ".join([first, *self._outcome()])

    @property
    def asks_how_far(self) -> bool:
        """Tell whether the study is of how far each workload scales on unpriced networks."""
        decision = self.findings.decision
        return bool(decision and decision.rule.grades is not None and self.has_curves and not self.experiment.training)

    @property
    def has_curves(self) -> bool:
        return any(reach.rows[1:] for reach in self.findings.reaches.values())

    def support(self) -> list[str]:
        """Return how sure the recommendation is."""
        if self.asks_how_far:
            return [f"The most nodes that keep {self.experiment.min_efficiency:.0%} efficiency, on each network:"]
        return [self.narrator.chance()] if self.findings.decision else [" ".join(self._size_chances())]

    def decisive(self) -> list[str]:
        """Return what could change the decision, the likeliest first."""
        decision, lines = self.findings.decision, []
        if decision:
            narrator = self.narrator
            lines += [*narrator.reversals(), narrator.much_faster(), self._larger_batch(decision)]
            lines += [self._open_reaches()] if self.asks_how_far else [self._other_winners(decision)]
        lines += self._size_reasons()
        if self.findings.left_out:
            left_out = listed(at_most(self.findings.left_out, 5))
            lines.append(f"The comparison leaves out {left_out}; results.csv has every point.")
        if self.findings.options:
            lines += self.findings.chosen.requests[0].case.topology.notes
        return [*lines, self.narrator.break_even()] if decision else lines

    def background(self) -> list[str]:
        lines = [*(self.reach_lines() if self.has_curves else ()), *self.best_change()] if self.findings.options else []
        if not self.findings.decision:
            return lines
        unfit = f"Not compared: {self._unfit()}" if self.findings.unfit else ""
        sure = [self.narrator.chance()] if self.asks_how_far else []
        return [*sure, self.narrator.ends(), self.narrator.placement_risk(), unfit, *lines]

    def least_network(self, workload: str) -> tuple[str, Reach]:
        """Return the most modest network on which a workload scales as far as on any, and how far that is."""
        decision = self.findings.decision
        assert decision
        grades = decision.rule.grades
        assert grades is not None
        reaches = [self.findings.reaches[workload, option.name] for option in decision.options]
        at = min(range(len(reaches)), key=lambda at: (-reaches[at].nodes, grades[at]))
        return decision.options[at].name, reaches[at]

    def _needs(self) -> str:
        """Return how far each workload scales, and the least network that it needs for that."""
        groups: dict[int, dict[str, list[str]]] = {}
        for workload in self.findings.workloads:
            network, reach = self.least_network(workload)
            groups.setdefault(reach.nodes, {}).setdefault(network, []).append(workload)
        sentences, floor = [], f"{self.experiment.min_efficiency:.0%} efficiency"
        for nodes, networks in sorted(groups.items(), reverse=True):
            names = [name for own in networks.values() for name in own]
            if nodes <= 1:
                sentences.append(f"On no network tried does {listed(names, 'or')} keep {floor} on several nodes.")
                continue
            needs = [f"{listed(own)} {'need' if own[1:] else 'needs'} {network}" for network, own in networks.items()]
            most = ", the most tried," if nodes == self._nodes(self.findings.workloads.index(names[0])) else ""
            who = f"All {len(names)} models" if len(names) == len(self.findings.workloads) > 2 else listed(names)
            scales = f"{who} {'scale' if names[1:] else 'scales'} to {counted(nodes, 'node')}{most} at {floor}"
            sentences.append(f"{scales}. For that, {'; '.join(needs)}.")
        return " ".join(sentences)

    def _open_reaches(self) -> str:
        """Return the unknown on which most of the table's cells depend."""
        unknowns = [reach.unknown for reach in self.findings.reaches.values() if reach.unknown and reach.open_range]
        if not unknowns:
            return ""
        name = mode(one.name for one in unknowns)
        own = [one for one in unknowns if one.name == name]
        low, high = np.median([one.shares for one in own], axis=0)
        typical = range_words(replace(own[0], shares=(low, high)))
        open_ = f"{len(unknowns)} of the {len(self.findings.reaches)} sizes could turn out otherwise"
        return f"{open_}. They depend most on {typical}. To settle it, {mode(one.remedy for one in own)}."

    def _outcome(self) -> Iterator[str]:
        """Yield what the recommendation costs to buy, and what its training takes."""
        rows = list(self.findings.chosen.rows)
        if not self.findings.decision:
            rows = [reach.row or reach.rows[0] for reach in self.chosen_reaches().values()]
        if (price := max(rows, key=lambda row: row["nodes"]).get("purchase_cost") or 0) > 0:
            size = counted(max(row["nodes"] for row in rows), "node")
            yield f"The hardware for {size} costs {format_money(price, self.experiment.currency)} to buy."
        if (training := self.experiment.training) and all(row["train_s"] > 0 for row in rows):
            at = max(range(len(rows)), key=lambda at: rows[at]["train_s"])
            longest = f" {self.findings.workloads[at]}, the longest," if rows[1:] else ""
            yield f"Training{longest} on {training.length} {training_outcome(rows[at], self.experiment.currency)}."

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
        verb = "do" if names[1:] else "does"
        return f"{listed(at_most(names, 4))} {verb} not fit in memory, or cannot run, at the largest size."

    def _nodes(self, workload: int) -> int:
        return int(self.findings.chosen.rows[workload]["nodes"])

    @cached_property
    def narrator(self) -> Narrator:
        decision = self.findings.decision
        assert decision
        names = [option.name for option in decision.options]
        return Narrator(decision, names, self.findings.workloads, self.experiment.currency)

    def _on(self, decision: Decision, other: int) -> str:
        """Return `on 16 nodes `, unless the two options differ in size."""
        at, _ = self.narrator.widest(decision.seconds, decision.winner, other)
        nodes = decision.options[other].rows[at]["nodes"]
        return f"on {counted(nodes, 'node')} " if nodes == self._nodes(at) else ""

    def _priced(self, decision: Decision) -> str:
        winner, narrator, names = decision.winner, self.narrator, self.narrator.names
        if tie := narrator.tie():
            return f"{narrator.verb} {names[winner]}: {tie}."
        cheapest = min(range(len(names)), key=lambda at: (narrator.price(at), at != decision.runner_up))
        other = cheapest if narrator.price(cheapest) < narrator.price(winner) else decision.runner_up
        speed, on = narrator.speed(winner, other), self._on(decision, other)
        if narrator.price(winner) == narrator.price(other):
            return f"Choose {names[winner]}: for the same money, {on}{than(speed)} with {names[other]}."
        if not narrator.price(winner):
            return f"Use {names[winner]}: it costs nothing, and {on}{than(speed)} with {names[other]}."
        ratio = narrator.price(winner) / narrator.price(other)
        money = f"{times_as_much(ratio)} {'an hour' if decision.rule.outlay is None else 'money'}"
        joint = "although" if "slower" in speed else "and"
        than_other = f"{'as' if 'as much' in money else 'than'} {names[other]}"
        return f"{narrator.verb} {names[winner]}: {money} {than_other}, {joint} {on}{speed}."

    def _unpriced(self, decision: Decision) -> str:
        winner, other, names = decision.winner, decision.runner_up, self.narrator.names
        if self.asks_how_far:
            several = "For all of them on one cluster, choose" if self.findings.workloads[1:] else "Choose"
            if names[winner] not in (self.least_network(one)[0] for one in self.findings.workloads):
                several = "For speed, choose"
            near = f"the most modest network that comes within {NEAR_BEST:.0%} of the best speed"
            return f"{self._needs()} {several} {names[winner]}, {near}."
        if tie := self.narrator.tie():
            return f"Choose {names[winner]}: {tie}."
        speed = f"{than(self.narrator.speed(winner, other))} with {names[other]}"
        return f"Choose {names[winner]}: {self._on(decision, other)}{speed}, the next best."

    def _larger_batch(self, decision: Decision) -> str:
        batch, other = (
            decision.options[at].rows[0]["global_batch"] or 0 for at in (decision.winner, decision.runner_up)
        )
        if not batch > other > 0:
            return ""
        sizes = f"{batch:,.0f} against {other:,.0f} with {self.narrator.names[decision.runner_up]}"
        return f"Its global batch is larger, {sizes}, and may need more samples to converge."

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

    def _size_chances(self) -> Iterator[str]:
        for name, reach in self.chosen_reaches().items():
            if reach.chance is not None:
                yield size_chance(name, reach, self.experiment.min_efficiency)

    def _size_reasons(self) -> Iterator[str]:
        floor, decided = self.experiment.min_efficiency, self.findings.decision is not None
        for name, reach in self.chosen_reaches().items():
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
