"""A plan's first screen: what to rent, buy or use, what speaks against it, and a table of every plan that it names."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase
from typing import cast

import pandas as pd

from traincast.predict.cost import format_money
from traincast.predict.request import Row
from traincast.report.first_screen import FirstScreen
from traincast.report.layouts import layout_name
from traincast.report.narrator import Narrator, deadline_chance, verb_for
from traincast.report.page import TableBlock
from traincast.report.rounding import duration, energy, money, spoken_time, training_outcome
from traincast.report.sweeps.assumptions import sweep_notes
from traincast.report.wording import chance_words, listed, share_near, times_as_fast, times_as_much
from traincast.studies.decision.rule import TIE
from traincast.studies.experiment import name_of
from traincast.studies.plan.study import Choice, Plan, overshoots
from traincast.studies.sweeps.sweep import Sweep
from traincast.units import counted

MAX_MACHINES = 12  # that each get a row
LONG_NAME = 32  # characters; past it, sentences call plans by their letters
SURE_CHANCE, NOTABLE_CHANCE = 0.9, 0.05  # of meeting the deadline; and a gain in it that is worth naming
NEAR_MISS = 0.03  # a limit that is passed by no more than this
_COSTS = {
    "rent": "rent",
    "buy": "the purchase, written off over the hours of training, plus power",
    "own": "only the running of what you own",
}


def hardware_name(sweep: Sweep, row: int) -> str:
    """Return a candidate's machines and its swept keys."""
    point = sweep.points[row]
    size, machine = f"{point.case.settings.nodes} x ", str(point.labels.get("machine", point.case.topology.name))
    swept = [key for key in sweep.grid.axes if key not in ("nodes", "topology", "machine")]
    swept = [key for key in swept if point.labels[key] != "default"]
    words = size + machine.removeprefix(size)
    return f"{words}, {name_of(swept, [point.labels[key] for key in swept])}" if swept else words


@dataclass(frozen=True)
class Advice:
    """Numbers name rows of the sweep's table."""

    plan: Plan
    sweep: Sweep
    choice: Choice

    def first_screen(self) -> FirstScreen:
        best, narrator = self.choice.cheapest, self._narrator
        decisive, background = list(self._doubts()), [self._outcome(row) for row in self.chosen]
        if narrator:
            background += [narrator.ends(), narrator.placement_risk()]
        notes = sweep_notes(self.sweep, self.plan, decisive, background)
        support = [f"{narrator.ties()} {narrator.chance()}".strip()] if narrator else []
        table = self._table() if self._shown else None
        return FirstScreen(self.sweep.surprises, self._answer(), support, table, notes, best is not None)

    def goal(self) -> str:
        plan, limits = self.plan, []
        assert plan.training
        if plan.max_global_batch:
            limits.append(f"a global batch of at most {plan.max_global_batch:,}")
        if plan.deadline:
            limits.append(f"a deadline of {spoken_time(plan.deadline)}")
        if plan.budget:
            limits.append(f"a budget of {format_money(plan.budget, plan.currency)}")
        if plan.purchase_budget:
            limits.append(f"at most {format_money(plan.purchase_budget, plan.currency)} of hardware")
        if plan.min_efficiency:
            limits.append(f"at least {plan.min_efficiency:.0%} efficiency")
        cost = "; or ".join(dict.fromkeys(_COSTS[one.pricing] for one in self.sweep.requests))
        job = f"{self.sweep.grid.entries[0].name}, {plan.training.length}"
        return (
            f"{job}{', with ' if limits else ''}{', '.join(limits)}. "
            f"{counted(len(self.sweep.table), 'candidate')}, each in its fastest layout. Cost is {cost}. "
            f"Checkpoints and failures are {'counted' if plan.training.goodput else 'left out'}."
        )

    @cached_property
    def chosen(self) -> dict[int, str]:
        """The title of each candidate that is the best in some way."""
        choice, titles = self.choice, dict[int, list[str]]()
        picks = {"cheapest": choice.cheapest, "best trade-off": choice.trade_off, "fastest": choice.fastest}
        for title, row in (picks | {"nearest miss": choice.nearest_miss}).items():
            if row is not None:
                titles.setdefault(row, []).append(title)
        return {row: listed(names).capitalize() for row, names in titles.items()}

    def _row(self, row: int) -> Row:
        return cast(Row, self.sweep.table.iloc[row].to_dict())

    @cached_property
    def _likelier(self) -> int | None:
        """The cheapest plan that is nearly sure of the deadline, where the recommended one is clearly less so."""
        if self.choice.cheapest is None or not self.plan.deadline:
            return None
        good, own = self.sweep.table[self.sweep.table["qualifies"]], self._row(self.choice.cheapest)["deadline_chance"]
        likelier = good[good["deadline_chance"] >= max(SURE_CHANCE, own + NOTABLE_CHANCE)]
        return _cheapest(likelier) if round(own, 2) < SURE_CHANCE else None

    @cached_property
    def _near_miss(self) -> int | None:
        if self.choice.cheapest is None:
            return None
        rows = self.sweep.ran[self.sweep.ran["train_cost"] < (1 - TIE) * self._row(self.choice.cheapest)["train_cost"]]
        return _cheapest(rows[overshoots(rows, self.plan).max(axis=1) <= 1 + NEAR_MISS])

    @cached_property
    def _shown(self) -> list[int]:
        """The table's rows: the recommendation, and then by cost the others that are named and each machine's best."""
        table = self.sweep.table
        named = {*self.chosen, *self.choice.compared, self._likelier, self._near_miss}
        for key in {"machine", "topology"} & set(self.sweep.grid.axes):
            ranked = table.assign(unfit=table["fits"].eq(False)).sort_values(
                ["qualifies", "unfit", "train_cost"], ascending=[False, True, True]
            )
            named |= set(ranked.drop_duplicates(key).index[:MAX_MACHINES])
        rows = table.loc[sorted(row for row in named if row is not None)].sort_values("train_cost", kind="stable")
        return sorted(rows.index.tolist(), key=lambda row: row not in (self.choice.cheapest, self.choice.nearest_miss))

    @cached_property
    def _lettered(self) -> bool:
        return any(len(hardware_name(self.sweep, row)) > LONG_NAME for row in self._shown)

    def _called(self, row: int) -> str:
        return f"plan {ascii_uppercase[self._shown.index(row)]}" if self._lettered else hardware_name(self.sweep, row)

    def _layout(self, row: int) -> str:
        """Return the layout, where the search chose any of it."""
        point = self.sweep.points[row]
        searched = point.labels.keys() - {"workload", *self.sweep.grid.axes}
        return layout_name(point.case.job()) if searched and pd.isna(self._row(row)["error"]) else ""

    def _in_full(self, row: int) -> str:
        return " with ".join(filter(None, [hardware_name(self.sweep, row), self._layout(row)]))

    @cached_property
    def _narrator(self) -> Narrator | None:
        names, workload = [self._called(row) for row in self.choice.compared], self.sweep.grid.entries[0].name
        decision = self.choice.decision
        return Narrator(decision, names, [workload], self.plan.currency) if decision else None

    def _answer(self) -> str:
        plan, best, miss = self.plan, self.choice.cheapest, self.choice.nearest_miss
        if best is None:
            if miss is None:
                return "No plan qualifies: the model fits in memory on no cluster that was tried."
            return f"No plan qualifies. The nearest is {self._in_full(miss)}, which {self._misses(miss)}."
        row, table = self._row(best), self.sweep.table
        assert plan.training
        words = f"{verb_for(self.sweep.requests[best], row)} {hardware_name(self.sweep, best)}"
        words += f" ({self._called(best)}): " if self._lettered else ": "
        words += f"training on {plan.training.length} {training_outcome(row, plan.currency)}"
        if table["qualifies"].sum() > 1 and row["train_cost"]:
            least = row["train_cost"] == table["train_cost"][table["qualifies"]].min()
            limited = plan.deadline or plan.budget or plan.purchase_budget or plan.min_efficiency
            words += ", the least" if least else f", within {TIE:.0%} of the least"
            words += " of all plans within your limits" if limited else " of all plans"
        if row.get("purchase_cost", 0) > 0:
            words += f". The hardware costs {format_money(row['purchase_cost'], plan.currency)} to buy"
        return f"{words}. {deadline_chance(row, plan.deadline)}" if plan.deadline else f"{words}."

    def _doubts(self) -> Iterator[str]:
        """Yield what could change the decision, the likeliest first."""
        choice, narrator = self.choice, self._narrator
        if (best := choice.cheapest) is None:
            return
        if (row := self._likelier) is not None:
            yield f"For more time to spare, {self._against(row, best)}."
        if not self._row(best)["cost_per_hour"]:
            yield "Its power and upkeep are taken to be free; node.price_per_hour counts them."
        if self._row(best)["tight"]:
            yield "Its memory is tight, so try it before you rely on it."
        yield from narrator.reversals() if narrator else ()
        yield from self.sweep.points[best].case.topology.notes
        if (row := self._near_miss) is not None:
            yield f"A near miss: {self._against(row, best)}, but {self._misses(row)}."
        if (row := choice.trade_off) is not None and row not in (best, self._likelier):
            yield f"If time matters, {self._against(row, best)}."
        if narrator:
            yield narrator.break_even()
        for change in choice.changes[:1]:
            gain = f"Training is then {times_as_fast(1 + change.gain)}"
            yield f"The best single change: {change.words} ({change.key}: {change.value}). {gain}."

    def _against(self, row: int, best: int) -> str:
        own, other = self._row(row), self._row(best)
        cost = money(own["train_cost"], self.plan.currency)
        if own["train_cost"] and other["train_cost"]:
            cost = times_as_much(own["train_cost"] / other["train_cost"])
        words = f"{self._called(row)} is {times_as_fast(other['train_s'] / own['train_s'])} and costs {cost}"
        if (extra := own.get("purchase_cost", 0) - other.get("purchase_cost", 0)) > 0:
            words += f" to run, and {format_money(extra, self.plan.currency)} more to buy"
        return words

    def _misses(self, row: int) -> str:
        ratios = overshoots(self.sweep.table.iloc[[row]], self.plan).iloc[0].drop("memory")
        misses = [f"the {limit} limit by {over - 1:.{int(over < 1.1)}%}" for limit, over in ratios[ratios > 1].items()]
        return f"misses {listed(misses)}"

    def _outcome(self, at: int) -> str:
        row = self._row(at)
        words = f"{self.chosen[at]}: {self._in_full(at)}: {training_outcome(row, self.plan.currency)}"
        return f"{words}, at {row['efficiency']:.0%} efficiency. Its bottleneck is {row['bottleneck']}."

    def _verdict(self, at: int) -> str:
        row, decision = self._row(at), self.choice.decision
        if at == self.choice.cheapest:
            return "Recommended"
        if pd.notna(row["error"]) or row["fits"] is False:
            return "Cannot run" if pd.notna(row["error"]) else "Does not fit in memory"
        tied = decision and at in (self.choice.compared[one] for one in decision.tied)
        least = self.sweep.table["train_cost"][self.sweep.table["qualifies"]].min()
        tied = tied or (row["qualifies"] and row["train_cost"] <= (1 + TIE) * least)
        parts = [tied and "ties on cost", self.chosen.get(at), row["misses"] and f"misses {row['misses']}"]
        return "; ".join(part for part in parts if part).capitalize() or "Costs more to run"

    def _table(self) -> TableBlock:
        plan, lines, like_s = self.plan, [], self._row(self._shown[0])["train_s"]
        for letter, at in zip(ascii_uppercase, self._shown, strict=False):
            row, name = self._row(at), hardware_name(self.sweep, at)
            cells = {"Plan": f"{letter}. {name}" if self._lettered else name, "Verdict": self._verdict(at)}
            if pd.isna(row["error"]) and row["fits"] is not False:
                cells |= {"Layout": self._layout(at), "Time": duration(row["train_s"], like_s)}
                cells["To run"] = money(row["train_cost"], plan.currency)
                cells["To buy"] = (
                    format_money(price, plan.currency) if (price := row.get("purchase_cost", 0)) > 0 else ""
                )
                cells["Energy"] = energy(row["energy_kwh"]) if (row["energy_kwh"] or 0) > 0 else ""
                cells["Efficiency"] = share_near(row["efficiency"], plan.min_efficiency) if plan.min_efficiency else ""
                cells["On time"] = chance_words(row["deadline_chance"]) if plan.deadline else ""
            lines.append(cells)
        header = [key for key in max(lines, key=len) if any(line.get(key) for line in lines)]
        rows = [[line.get(key, "") for key in header] for line in lines]
        words = sum(key in header for key in ("Plan", "Verdict", "Layout"))
        return TableBlock(header, rows, words, marked=[0] if self.chosen else [])


def _cheapest(rows: pd.DataFrame) -> int | None:
    return int(rows.index[int(rows["train_cost"].argmin())]) if len(rows) else None
