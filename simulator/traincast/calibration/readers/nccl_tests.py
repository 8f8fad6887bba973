"""The text that nccl-tests and rccl-tests print; `traincast bench` has the same layout.

Columns are found by the header, since options add some (-I, -S, -U, the bitwise check) or change one (-C).
NCCL's own messages can cut a row in two, and one file may hold several runs.
"""

import re
from dataclasses import replace

from traincast.calibration.evidence import MAX_ROWS, Evidence, figure
from traincast.calibration.readers.nccl_debug import VARIABLE
from traincast.calibration.readers.nccl_run import PRECISE_BYTES_PER_S, NcclRun, RankPlace, ResultRow
from traincast.config.choices import LibraryName
from traincast.errors import InputError
from traincast.units import counted

MAX_RUNS = 1_000  # in one log
TEST_NAME = re.compile(r"\b([a-z_]{1,30})_perf(?:_mpi)?\b")

_TYPE = r"(float(?:16|32|64)?|double|half|bfloat16|u?int\d{0,2}|char|f8e\dm\d|(?:fp|bf|b?float)8\w{0,8})"
_ROW = re.compile(rf"(?:^|[\s:])(\d{{1,15}})\s+(\d{{1,15}})\s+{_TYPE}(?:\s+(sum|prod|max|min|avg|mulsum|none))?(.*)")
_VALUE = re.compile(r"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)|N/A", re.IGNORECASE)
_RANK = re.compile(
    r"\bRank\s+(\d{1,9})\s+(?:Group\s+(\d{1,9})\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s+(\d+)\s*(?:\[([^\]]*)\])?(.*)"
)
_MESSAGE = re.compile(r"[A-Za-z][\w.-]{0,80}:\d+:\d+ (?:\[\d+\] )?(?:\S+:\d+ )?NCCL (?:INFO|WARN).*")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")
_TIMES = ("time", "cputime")


def recognise(text: str) -> bool:
    return "busbw" in text or "# nThread" in text or any(_ROW.search(line) for line in text.split("\n", 1000)[:1000])


def read(lines: list[str], source: str) -> Evidence:
    """Raises InputError for a row with an impossible time, or a run whose ranks cannot be placed."""
    log = _Log(source, "gloo" if any(re.search(r"#\s*backend:\s*gloo", line) for line in lines) else "nccl")
    for number, line in enumerate(lines, 1):
        log.take(line, f"{source}:{number}")
        if len(log.runs) > MAX_RUNS:
            raise InputError(f"{source}: holds more than the limit of {MAX_RUNS:,} runs")
    cut = log.cut + bool(log.unfinished)
    warnings = (f"{source}: left out {counted(cut, 'incomplete row')}.",) if cut else ()
    return sum((run.evidence() for run in log.runs), Evidence(warnings=warnings))


class _Log:
    """Takes a file's lines in order, and sorts them into runs."""

    def __init__(self, source: str, library: LibraryName) -> None:
        self.runs = [NcclRun(source, library)]
        self.header: list[str] = []
        self.command = ""  # the test last named outside a run's own lines
        self.variables: dict[str, str] = {}  # those set since the last row
        self.unfinished = ""  # the start of a row that a message cut off
        self.cut = self.rows = 0

    @property
    def run(self) -> NcclRun:
        return self.runs[-1]

    def take(self, line: str, place: str) -> None:
        if "NCCL" in line:
            line = self._without_message(line)
        if rank := _RANK.search(line):
            self._start_run(if_ranks=int(rank[1]) == 0 and 0 in self.run.ranks)
            gpu = rank[4], rank[5] or ""
            self.run.ranks[int(rank[1])] = RankPlace(rank[3], int(rank[2] or 0), gpu, rank[6].strip())
        elif "busbw" in line.lower() and "algbw" in line.lower():
            if self.run.rows:
                self.runs.append(
                    replace(self.run, test="", rows=[], messages=[*self.run.messages], wrong_results=False)
                )
            self.header = line.lower().partition("#")[2].split() if "#" in line[:40] else line.lower().split()
        elif not self._take_remark(line) and line.strip() and not line.lstrip().startswith("#"):
            self._take_row(line, place)

    def _without_message(self, line: str) -> str:
        if message := _MESSAGE.search(line):
            self.run.messages.append(message[0])
            self.run.variables.update(VARIABLE.findall(message[0]))
            return line[: message.start()]
        if "NCCL INFO" in line:
            self.run.messages.append(line)
        self.variables.update(VARIABLE.findall(line))
        return line

    def _start_run(self, if_ranks: bool = True) -> None:
        """A run that listed its ranks and then failed leaves nothing to the next."""
        if self.run.rows or (if_ranks and self.run.ranks):
            self.runs.append(NcclRun(self.run.source, self.run.library))
            self.header = []

    def _take_remark(self, line: str) -> bool:
        if "_perf" in line and (named := TEST_NAME.search(line)):
            if "test starting" in line:
                self._start_run()
                self.run.test = named[1]
            elif "test concluded" not in line:
                self.command = named[1]
        elif "nThread" in line:
            self._start_run()
            if re.search(r"agg iters: (?!1\b)\d", line):
                self.run.small_rows_differ = "-m, which launches several collectives as one"
        elif "Blocking Enabled" in line and "excludes barrier" not in line:
            self.run.small_rows_differ = "-z, which times a wait after each collective"
        elif re.search(r"Out of bounds values\s*: [1-9]", line):
            self.run.wrong_results = True
        else:
            return False
        return True

    def _take_row(self, line: str, place: str) -> None:
        match = _ROW.search(line)
        if self.unfinished and match:
            self.cut, self.unfinished = self.cut + 1, ""
        elif self.unfinished and _VALUE.fullmatch(line.split()[0]):
            line, self.unfinished = f"{self.unfinished} {line}"[-2000:], ""
            match = _ROW.search(line)
        if not match or not int(match[1]):
            return
        if not self.run.rows:
            self.run.command, self.run.variables = self.command, self.variables | self.run.variables
            self.command, self.variables = "", {}
        try:
            row = _row(match, self.header, place)
        except _IncompleteError:
            self.unfinished = line
            return
        self.rows += 1
        if self.rows > MAX_ROWS:
            raise InputError(f"{self.run.source}: holds more than the limit of {MAX_ROWS:,} rows")
        if row:
            self.run.rows.append(row)


class _IncompleteError(Exception):
    """A row lacks some of its columns."""


def _row(match: re.Match[str], header: list[str], place: str) -> ResultRow | None:
    """Return None for a row that gives only the CPU's time, and too few digits of its bandwidth."""
    size, words = int(match[1]), _TIMESTAMP.sub("", match[5]).split()
    starts = [at for at, name in enumerate(header) if name in _TIMES]
    # With no header: a root is a whole number before a time, which has decimals below 10,000 us.
    has_root = "root" in header if starts else bool(words and re.fullmatch(r"-1|\d{1,4}", words[0]))
    if has_root and not (words and re.fullmatch(r"-?\d{1,9}", words[0])):
        raise _IncompleteError
    root = int(words.pop(0)) if has_root else None
    if not starts:  # the two halves of a row have the same columns
        starts = [0, max(4, next((at for at, word in enumerate(words) if not _VALUE.fullmatch(word)), len(words)) // 2)]
    halves = [words[at - starts[0] :][:4] for at in starts]
    if len(words) == 4 and len(starts) == 2 and _is_blank_half(match[5]):
        halves = [words]
    if any(len(half) < 4 or not all(map(_VALUE.fullmatch, half)) for half in halves):
        raise _IncompleteError
    rates = [_number(half[1]) * 1e9 for half in halves]
    unit = 1e-3 if "res" in header else 1e-6  # the first versions, whose last column is `res`, print milliseconds
    seconds = [figure(half[0], place, "time") * unit for half in halves]
    if "cputime" in header or any("e" in half[0] for half in halves):  # a long time is printed to two digits
        if min(rates) >= PRECISE_BYTES_PER_S:
            seconds = [size / rate for rate in rates]
        elif "cputime" in header:
            return None
    redop = match[4] or ("" if "redop" in header else None)
    checked = tuple(half[3].upper() != "N/A" for half in halves)
    return ResultRow(size, int(match[2]), match[3], redop, root, tuple(seconds), _number(halves[0][2]) * 1e9, checked)


def _is_blank_half(columns: str) -> bool:
    """Whether a row has blanks where its out-of-place figures would be."""
    return " " * 30 in columns.rstrip()


def _number(word: str) -> float:
    try:
        return min(float(word), 1e9)
    except ValueError:
        return 0.0
