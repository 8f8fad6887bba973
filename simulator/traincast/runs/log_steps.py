"""The steps in a training log of any length, read in bounded memory: of Megatron, torchtitan, DeepSpeed or Trainer."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from traincast.errors import InputError
from traincast.files.packed import unpacked_chunks
from traincast.files.text import COLOUR_CODE
from traincast.units import GIB, MIB

MAX_HEADER_CHARACTERS = 2 * MIB  # of the text before a run's first step, this much is kept from each end
MAX_KEPT_STEPS = 20_000  # a longer run is thinned evenly
LEAST_STEPS = 3  # a run with fewer gives way to an earlier one in the same log
LONGEST_LINE = 64 * 1024

Unit = Literal["seconds", "tokens per GPU", "samples"]  # a step's duration, or a rate in each second

_NUMBER = r"\d[\d,]{0,14}(?:\.\d{1,30})?(?:[eE][-+]?\d\d?)?"
_CLOCK = re.compile(r"(20\d\d-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:[,.](\d{1,6}))?")
_TRAINING = "** Running training **"
_STARTS = ("-- arguments --", "Starting job:", "torchtitan version:", _TRAINING, "DeepSpeedEngine conf")
_PAUSES = re.compile(r"validation loss at|saving checkpoint at|Saving (the|model) checkpoint|validate step|Evaluating")
_PAUSE_WORDS = ("validat", "aving", "Evaluating")


class _Line(NamedTuple):
    sign: str  # what each such line holds, which is quick to look for
    pattern: str  # it ends past its last number, so a line that is cut off does not match
    unit: Unit


# Where a log holds several kinds, the first counts.
_LINES = {
    "megatron": _Line(
        "elapsed time per iteration",
        rf"iteration +(?P<step>\d+)/.{{0,250}}?elapsed time per iteration \((?P<scale>m?s)\): (?P<value>{_NUMBER}) ?\|"
        r"(?:.{0,250}?global batch size: +(?P<batch>\d{1,9}) )?",
        "seconds",
    ),
    "nemo": _Line(
        "train_step_timing",
        rf"iteration (?P<step>\d+)/.{{0,250}}?train_step_timing in s: (?P<value>{_NUMBER})\s",
        "seconds",
    ),
    "torchtitan": _Line(
        "ps: ",
        rf"step:(?<!validate step:) +(?P<step>\d+) +loss:.{{0,120}}?[tw]ps: (?P<value>{_NUMBER})\s",
        "tokens per GPU",
    ),
    "deepspeed": _Line(
        "SamplesPerSec=",
        rf"/(?:global_step=)?(?P<step>\d+), (?:RunningAvgSamplesPerSec=\S+ Curr)?"
        rf"SamplesPerSec=(?P<value>{_NUMBER})[,\s]",
        "samples",
    ),
    "trainer": _Line(  # a progress bar
        "| ",
        rf"\| (?P<step>\d+)/(?P<total>\d+) \[[\d:]+<[\d:]+, +(?P<value>{_NUMBER})(?P<scale>s/it|it/s)[],]",
        "seconds",
    ),
}
_PATTERNS = {kind: re.compile(line.pattern) for kind, line in _LINES.items()}
_OTHER_BAR = re.compile(r"(load|fetch|writ|resolv|extract|eval|valid|token|process)[^:]{0,60}: +\d+%", re.IGNORECASE)
_MEMORY = (
    ("allocated", MIB, re.compile(rf"\| max allocated: ({_NUMBER}) ")),
    ("reserved", MIB, re.compile(rf"\| max reserved: ({_NUMBER})\s")),
    ("reserved", GIB, re.compile(rf" memory: +({_NUMBER})GiB\(")),
    ("allocated", GIB, re.compile(rf"MaxMemAllocated=({_NUMBER})GB")),
    ("allocated", GIB, re.compile(rf"memory/max_allocated ?\((?:GiB|gib)\)': '?({_NUMBER})[',}}]")),
)


class LoggedStep(NamedTuple):
    number: int
    value: float  # the mean since the line before
    steady: bool = True  # it holds no warm-up, evaluation or checkpoint
    clock_s: float | None = None  # the same step by the lines' times of day
    global_batch: int | None = None


@dataclass
class Series:
    """One kind of line. Several ranks may print each step."""

    unit: Unit = "seconds"
    kept: dict[int, LoggedStep] = field(default_factory=dict)
    lines: int = 0
    _stride: int = 1
    _last: tuple[int, float | None] | None = None  # a line's step and its time of day
    _paused: bool = False

    def pause(self) -> None:
        self._paused = True

    def add(self, number: int, value: float, clock: float | None = None, global_batch: int | None = None) -> None:
        if self._last and number == self._last[0]:
            return
        before, then = self._last if self._last and number > self._last[0] else (None, None)
        clock_s = (clock - then) / (number - before) if clock and then and before is not None else None
        if self.lines % self._stride == 0 and 0 < value < 1e12:
            self.kept[number] = LoggedStep(
                number, value, before is not None and not self._paused, clock_s, global_batch
            )
        self._last, self._paused, self.lines = (number, clock), False, self.lines + 1
        if len(self.kept) > MAX_KEPT_STEPS:
            self.kept, self._stride = dict(list(self.kept.items())[::3]), self._stride * 3

    @property
    def steps(self) -> list[LoggedStep]:
        """Those at the last batch size, since a batch may be ramped up."""
        steps = sorted(self.kept.values())
        batch = next((step.global_batch for step in steps[::-1] if step.global_batch), None)
        return [step for step in steps if step.global_batch in (batch, None)]

    @property
    def steady(self) -> list[LoggedStep]:
        steps = self.steps
        return [step for step in steps if step.steady] or steps[1:] or steps

    @property
    def year(self) -> int | None:
        return datetime.fromtimestamp(self._last[1], UTC).year if self._last and self._last[1] else None

    @property
    def clock_s(self) -> float | None:
        times = [step.clock_s for step in self.steady if step.clock_s]
        return median(times) if times else None


@dataclass
class LoggedRun:
    """One start of a job."""

    header: str = ""  # what was printed before the first step
    series: dict[tuple[str, str], Series] = field(default_factory=lambda: defaultdict(Series))
    memory: dict[str, float] = field(default_factory=dict)  # the most bytes that a rank `allocated` and `reserved`
    restarts: int = 0  # starts before this one
    ending: str = ""

    @property
    def timed(self) -> tuple[str, Series] | None:
        """The kind of line that times the run, and its steps. Of several progress bars, training's takes longest."""

        def rank(key: tuple[str, str]) -> tuple[int, float]:
            steps = self.series[key].steps
            return -list(_LINES).index(key[0]), steps[-1].number * median(step.value for step in steps)

        key = max((key for key, series in self.series.items() if series.kept), key=rank, default=None)
        return (key[0], self.series[key]) if key else None

    @property
    def has_started(self) -> bool:
        """A progress bar may be of the data, until Trainer says that it is training."""
        return any(kind != "trainer" or _TRAINING in self.header for kind, _ in self.series)

    def read(self, text: str) -> None:
        lines = [(found, kind) for kind, line in _LINES.items() if line.sign in text for found in _found(kind, text)]
        if not self.has_started:
            self.header += text[: min((found.start() for found, kind in lines if kind != "trainer"), default=None)]
            if len(self.header) > 2 * MAX_HEADER_CHARACTERS:
                self.header = f"{self.header[:MAX_HEADER_CHARACTERS]}\n{self.header[-MAX_HEADER_CHARACTERS:]}"
        if any(word in text for word in _PAUSE_WORDS):
            lines += [(found, "") for found in _PAUSES.finditer(text)]
        for found, kind in sorted(lines, key=lambda one: one[0].start()):
            if kind:
                self._add(kind, found)
            else:
                for series in self.series.values():
                    series.pause()
        for name, unit, pattern in _MEMORY:
            if sizes := [float(size.replace(",", "")) * unit for size in pattern.findall(text)]:
                self.memory[name] = max(self.memory.get(name, 0), *sizes)
        self.ending = (self.ending + text[-LONGEST_LINE:])[-LONGEST_LINE:]

    def _add(self, kind: str, found: re.Match[str]) -> None:
        parts, clock = found.groupdict(), None
        value, scale = float(parts["value"].replace(",", "")), parts.get("scale")
        value = value / 1e3 if scale == "ms" else 1 / value if scale == "it/s" and value else value
        if _LINES[kind].unit != "seconds" and (time := _CLOCK.search(_line_before(found))):
            with suppress(ValueError):
                clock = datetime.fromisoformat(f"{time[1]}T{time[2]}.{time[3] or 0}Z").timestamp()
        key = kind, parts.get("total", "")
        if key in self.series or len(self.series) < 100:
            self.series[key].unit = _LINES[kind].unit
            self.series[key].add(int(parts["step"][:15]), value, clock, int(parts.get("batch") or 0) or None)


def _line_before(found: re.Match[str]) -> str:
    return found.string[max(0, found.start() - 300) : found.start()].rpartition("\n")[2]


def _found(kind: str, text: str) -> Iterator[re.Match[str]]:
    for found in _PATTERNS[kind].finditer(text):
        if kind != "trainer" or not _OTHER_BAR.search(_line_before(found)):
            yield found


def _texts(path: Path) -> Iterator[str]:
    """Yield the log in pieces of whole lines, without colour codes. It may be compressed."""
    decoder, rest = None, ""
    try:
        with closing(unpacked_chunks(path.open("rb"))) as chunks:
            for chunk in chunks:
                is_wide = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                decoder = decoder or codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")("replace")
                lines, _, rest = (rest + decoder.decode(chunk)).replace("\r", "\n").rpartition("\n")
                rest = rest[-LONGEST_LINE:]
                yield COLOUR_CODE.sub("", lines) + "\n"
    except InputError as error:
        if not decoder:  # otherwise the end is cut off, as that of a running job is
            raise InputError(f"{path}: {error}") from None
    yield COLOUR_CODE.sub("", rest)


def read_log(path: Path) -> LoggedRun:
    """Return the last start of the job that ran for some steps. Its header follows that of the first start."""
    run = best = first = LoggedRun()
    for text in _texts(path):
        signs = [re.escape(sign) for sign in _STARTS if sign in text]
        for at, piece in enumerate(re.split(f"(?={'|'.join(signs)})", text) if signs else [text]):
            if at and run.has_started:
                best, run = _longer(best, run), LoggedRun(restarts=run.restarts + 1)
            run.read(piece)
    if (best := _longer(best, run)) is not first:
        best.header = f"{first.header}\n{best.header}"
    return best


def _longer(earlier: LoggedRun, later: LoggedRun) -> LoggedRun:
    before, after = (run.timed[1].lines if run.timed else 0 for run in (earlier, later))
    return later if after >= min(before, LEAST_STEPS) else earlier
