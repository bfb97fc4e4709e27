"""Edits by offsets, while they are being worked out, and the lines around an offset."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Splice(NamedTuple):
    start: int
    end: int
    text: str = ""


def in_order(splices: Iterable[Splice]) -> list[Splice]:
    """Each splice once. Insertions at one offset keep their order. Raises ValueError on overlap."""
    ordered = sorted(dict.fromkeys(splices), key=lambda splice: (splice.start, splice.end))
    if any(first.end > second.start for first, second in itertools.pairwise(ordered)):
        raise ValueError("two edits overlap")
    return ordered


def spliced(text: str, splices: Iterable[Splice]) -> str:
    parts, done = [], 0
    for splice in in_order(splices):
        parts += [text[done : splice.start], splice.text]
        done = splice.end
    return "".join([*parts, text[done:]])


def line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def line_end(text: str, offset: int) -> int:
    end = text.find("\n", offset)
    return len(text) if end < 0 else end


def before(text: str, offset: int) -> str:
    """The line up to `offset`."""
    return text[line_start(text, offset) : offset]


def after(text: str, offset: int) -> str:
    """The line from `offset` on."""
    return text[offset : line_end(text, offset)]


def indent(text: str, offset: int) -> str:
    line = after(text, line_start(text, offset))
    return line[: len(line) - len(line.lstrip(" \t"))]


def is_blank_or_comment(rest_of_line: str) -> bool:
    return not rest_of_line.strip() or rest_of_line.lstrip().startswith("#")


def without_lines(text: str, start: int, end: int) -> Splice:
    """Remove whole lines, with the break before them, so that more can be added at their end."""
    start, end = line_start(text, start), line_end(text, end)
    return Splice(start - 1, end) if start else Splice(0, min(end + 1, len(text)))
