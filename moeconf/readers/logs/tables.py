"""Gather the rows of Megatron's dotted tables, which ranks repeat, mix and write into."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from moeconf.flags.stored import stored_tables
from moeconf.readers.logs.values import can_be
from moeconf.syntax.logs.lines import PROCESS, Line

FEWEST_OF_A_WHOLE_TABLE = 300
"""Every release has more arguments than this."""
MOST_TABLES = 32

_WIDTH = 48
"""Of a name with its dots. The longest names leave no room for any."""
_ROW = re.compile(
    r"(?<![\w.])([A-Za-z_]\w{0,200}+(?= \.++(?: |$))|[a-z]\w{47,200}+(?=  )) (\.*+) ?"
)
_HEADING = re.compile(r"--- (end of )?arguments ---")
_VOCABULARY = re.compile(r"dummy tokens \(new size: ([1-9][0-9]{0,8})\)")
_PROCESS = re.compile(PROCESS)
_OF_A_PROCESS = frozenset({"rank", "local_rank"})
_MOST_ROWS = 3000
_MOST_UNFINISHED = 32
_MOST_CHARACTERS = 400_000
_SHORT_LINE = 200
_LONGEST_VALUE = 20_000
_LONGEST_PASTE = 100
"""A table with more rows was printed, not typed: its rows are aligned and its lines are ended."""


class Row(NamedTuple):
    text: str | None
    """None where the value is known to be damaged."""
    line: int
    column: int
    excerpt: str


class Table:
    def __init__(self, line: Line, has_heading: bool) -> None:
        self.line, self.writer, self.has_heading = line.number, line.writer, has_heading
        self.rows: dict[str, Row] = {}
        self.vocabulary: Row | None = None
        """Its padded size, which Megatron prints after the table, once it has a tokenizer."""
        self.characters = 0
        self.is_mixed = False
        """Whether it was printed at the same time as another, with nothing to tell them apart."""

    def differs_from(self, other: "Table") -> bool:
        for name in self.rows.keys() & other.rows.keys() - _OF_A_PROCESS:
            ours, theirs = self.rows[name].text, other.rows[name].text
            if ours is not None and theirs is not None and ours != theirs:
                return True
        return False

    def readable(self) -> set[str]:
        return {name for name, row in self.rows.items() if row.text is not None}

    def is_by_the_writer_of(self, other: "Table") -> bool:
        ranks = [table.rows["rank"].text for table in (self, other) if "rank" in table.rows]
        return self.writer == other.writer and len(set(ranks)) < 2

    def fill_from(self, copy: "Table") -> None:
        for name, row in copy.rows.items():
            if name not in self.rows or self.rows[name].text is None:
                self.rows[name] = row


class Tables:
    """Takes a log's lines in their order. `finish` then gives the different tables."""

    def __init__(self, job_starts: Callable[[], None]) -> None:
        self._job_starts = job_starts
        self._unfinished: dict[str, list[Table]] = {}
        self._ends: dict[str, int] = {}
        self._finished: list[Table] = []
        self._last: tuple[Table, str] | None = None
        self._of_the_rest: Table | None = None
        """Takes the rows of all ranks that there is no room to follow."""
        self._latest: Table | None = None
        """Of the finished ones, the one that was printed last."""
        self._has_printed_table = False
        self.has_lost_some = False
        """Whether there was no room for a table that differs from the others."""

    @property
    def cues(self) -> tuple[bytes, ...]:
        """The line after a row may hold its end, or a row without dots."""
        if self._last:
            return (b"",)
        return (b" .. ", b" ...", b" . ", b" arguments ---", b"dummy tokens", *_without_dots())

    def take(self, line: Line) -> None:
        self._spoil_if_continued(line)
        if self._latest and (size := _VOCABULARY.search(line.text)):
            column = line.column + size.start(1)
            row = Row(size[1], line.number, column, line.excerpt(size.start(1)))
            self._latest.vocabulary = self._latest.vocabulary or row
        if " ." not in line.text and "  " not in line.text and "---" not in line.text:
            return
        for heading in _HEADING.finditer(line.text):
            if not heading[1]:
                self._job_starts()
                self._start(line, has_heading=True)
        for name, row, is_aligned in _rows_in(line):
            if is_aligned or not self._has_printed_table:
                self._add(name, row, line, is_aligned)
        if "--- end of arguments ---" in line.text:
            self._end(line.writer)

    def finish(self) -> list[Table]:
        for writer in list(self._unfinished):
            self._close(writer)
        if self._of_the_rest:
            self._keep(self._of_the_rest)
        return sorted(self._finished, key=lambda table: table.line)

    def _spoil_if_continued(self, line: Line) -> None:
        """Another rank's line break may fall within a number."""
        if self._last and line.text.isdigit():
            table, name = self._last
            row = table.rows[name]
            if row.line == line.number - 1 and (row.text or "")[-1:].isdigit():
                table.rows[name] = row._replace(text=None)
        self._last = None

    def _start(self, line: Line, has_heading: bool) -> Table:
        table = Table(line, has_heading)
        if sum(map(len, self._unfinished.values())) >= _MOST_UNFINISHED:
            self._of_the_rest = self._of_the_rest or table
            self._of_the_rest.is_mixed = True
            return self._of_the_rest
        self._unfinished.setdefault(line.writer, []).append(table)
        return table

    def _add(self, name: str, row: Row, line: Line, is_aligned: bool) -> None:
        tables = self._unfinished.get(line.writer, [])
        table = next((each for each in reversed(tables) if name not in each.rows), None)
        if table is None:
            table = self._start(line, has_heading=False)
        elif table is not tables[-1]:
            for each in tables[tables.index(table) :]:
                each.is_mixed = True
        if known := table.rows.get(name):
            if row.text not in (None, known.text) and name not in _OF_A_PROCESS:
                table.rows[name] = known._replace(text=None)
                self.has_lost_some = True
            return
        if len(table.rows) >= _LONGEST_PASTE:
            self._has_printed_table |= is_aligned
            if line.is_cut and name != "world_size":  # a paste may well end with that row
                row = row._replace(text=None)
        table.characters += len(row.text or "") + len(row.excerpt)
        if table.characters > _MOST_CHARACTERS:
            row = row._replace(text=None, excerpt="")
        if len(table.rows) < _MOST_ROWS:
            table.rows[sys.intern(name)] = row
            self._last = table, name

    def _end(self, writer: str) -> None:
        self._ends[writer] = self._ends.get(writer, 0) + 1
        tables = self._unfinished.get(writer, [])
        if self._ends[writer] >= sum(table.has_heading for table in tables):
            self._close(writer)

    def _close(self, writer: str) -> None:
        self._ends.pop(writer, None)
        tables = self._unfinished.pop(writer, [])
        mixed = [table for table in tables if table.is_mixed]
        for table in tables:
            if not table.is_mixed:
                self._keep(table)
        if mixed:
            self._keep(_where_they_agree(mixed))

    def _keep(self, table: Table) -> None:
        if _arguments().isdisjoint(table.rows):
            return
        alike = [other for other in self._finished if not other.differs_from(table)]
        self._latest = next((each for each in alike if each.readable() == table.readable()), None)
        if self._latest:
            return
        # What one process prints a second time may be another job, even if no row shows that.
        copies = [other for other in alike if not _may_be_two_runs(table, other)]
        if len(copies) == 1:
            self._latest = copies[0]
            copies[0].fill_from(table)
        elif not copies:
            self._latest = table
            self._finished.append(table)
        if len(self._finished) > MOST_TABLES:
            del self._finished[0]
            self.has_lost_some = True


def _may_be_two_runs(table: Table, other: Table) -> bool:
    is_a_pair = table.has_heading and other.has_heading and table.is_by_the_writer_of(other)
    return is_a_pair and not table.is_mixed


def _where_they_agree(tables: list[Table]) -> Table:
    """Which row belongs to which is not known, so one that has two values has none."""
    first, disputed = tables[0], set()
    for table in tables[1:]:
        for name in table.readable() & first.readable() - _OF_A_PROCESS:
            if table.rows[name].text != first.rows[name].text:
                disputed.add(name)
        first.fill_from(table)
    for name in disputed:
        first.rows[name] = first.rows[name]._replace(text=None)
    return first


def _rows_in(line: Line) -> Iterator[tuple[str, Row, bool]]:
    split = _split_short if len(line.text) < _SHORT_LINE else _split
    for name, value, start, is_aligned in split(line.text):
        yield name, Row(value, line.number, line.column + start, line.excerpt(start)), is_aligned


def _split(text: str) -> list[tuple[str, str | None, int, bool]]:
    """A row may follow another rank's text on its line, or another row."""
    rows, starts = [], [match for match in _ROW.finditer(text) if _starts_a_row(match)]
    ends = [*(match.start() for match in starts[1:]), len(text)]
    for match, end in zip(starts, ends, strict=False):
        name, value = match[1], text[match.end() : end].strip()
        is_damaged = _is_written_into(value, name)
        rows.append((name, None if is_damaged else value, match.start(), _has_width(match)))
    return rows


_split_short = functools.lru_cache(maxsize=_MOST_ROWS)(_split)
"""Each rank and each restart prints the same lines again."""


def _starts_a_row(match: re.Match[str]) -> bool:
    """A sentence such as `setting up the optimizer ...` does not."""
    before = match.string[max(match.start() - 2, 0) : match.start()]
    return _has_width(match) or (not before.strip() and match[1] in _arguments())


def _has_width(match: re.Match[str]) -> bool:
    return len(match[2]) == max(_WIDTH - len(match[1]), 0)


def _is_written_into(text: str, name: str) -> bool:
    has_stray_bytes = "\ufffd" in text or "\0" in text
    if len(text) > _LONGEST_VALUE or has_stray_bytes or _PROCESS.search(text):
        return True
    return re.match(r"(None|True|False)(?!$)", text) is not None or not can_be(name, text)


@functools.cache
def _without_dots() -> frozenset[bytes]:
    """The starts of the longest names."""
    return frozenset(name[:16].encode() for name in _arguments() if len(name) >= _WIDTH)


@functools.cache
def _arguments() -> frozenset[str]:
    return frozenset(name for table in stored_tables().values() for name in table["defaults"])
