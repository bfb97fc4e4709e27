"""Text that remembers where each piece of it was written, and which pieces are not known."""

import bisect
import itertools
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from moeconf.diagnostics import Location

HOLE = "\0"
"""Stands for an unknown piece in text that is searched. No source holds this character."""
Causes = tuple[str, ...]
"""Why something is unknown: names of variables, numbers of arguments, or a command's text."""
Truth = bool | Causes
"""The outcome of a command or a test."""


class Piece(NamedTuple):
    text: str
    location: Location | None = None
    unknown: Causes = ()
    splits: Literal["never", "unquoted", "always"] = "never"
    """When an unknown piece may stand for any number of words."""
    among: tuple[str, ...] | None = None
    """Where it is one of a few known texts, the flags in those."""
    mode: Literal["plain", "quoted", "expanded"] = "plain"
    """How it came into the word that is being expanded."""


Value = tuple[Piece, ...]
Array = dict[int | str, Value]
"""Never changed in place, because the two sides of an unknown branch share it."""


class NotKnown(Exception):
    def __init__(self, causes: Causes) -> None:
        self.causes = causes


def literal(text: object, location: Location | None = None) -> Value:
    return (Piece(str(text), location),)


def unknown(text: str, location: Location | None, causes: Causes = ()) -> Value:
    text = text if len(text) <= 60 else f"{text[:57]}..."
    return (Piece(text, location, causes or (text,), "unquoted"),)


def text_of(value: Iterable[Piece]) -> str:
    return "".join([piece.text for piece in value])


def searchable(value: Iterable[Piece]) -> str:
    return "".join([HOLE if piece.unknown else piece.text for piece in value])


def causes_of(*values: Iterable[Piece]) -> Causes:
    causes = (cause for value in values for piece in value for cause in piece.unknown)
    return tuple(dict.fromkeys(causes))[:8]


def known(value: Value) -> str:
    if causes := causes_of(value):
        raise NotKnown(causes)
    return text_of(value)


def location_of(value: Value) -> Location | None:
    """That of the last piece, which in `key=$SIZE` is the number."""
    pieces = [piece for piece in value if piece.text] or value
    return next((piece.location for piece in reversed(pieces) if piece.location), None)


def joined(values: Iterable[Value], separator: str = " ") -> Value:
    between = literal(separator)
    return tuple(piece for value in values for piece in (*between, *value))[1:]


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else truth


class Text:
    """A value laid out for searching, whose slices keep their locations and unknown pieces."""

    def __init__(self, value: Iterable[Piece]) -> None:
        self.pieces = [piece for piece in value if piece.text]
        self.text = searchable(self.pieces)
        sizes = (1 if piece.unknown else len(piece.text) for piece in self.pieces)
        self._starts = [0, *itertools.accumulate(sizes)]

    @classmethod
    def of_file(cls, path: str, text: str) -> "Text":
        lines = enumerate(re.findall(".*\n|.+", text), 1)
        return cls(Piece(line, Location(path, number, 1)) for number, line in lines)

    def locate(self, offset: int) -> Location | None:
        return location_of(self.slice(offset, offset + 1))

    def slice(self, start: int, end: int | None = None) -> Value:
        end = len(self.text) if end is None else min(end, len(self.text))
        index, pieces = bisect.bisect_right(self._starts, start) - 1, []
        while start < end:
            piece, first = self.pieces[index], self._starts[index]
            if not piece.unknown and (start > first or end < self._starts[index + 1]):
                at = piece.location
                at = at and Location(at.path, at.line, at.column + start - first)
                piece = Piece(piece.text[start - first : end - first], at, mode=piece.mode)
            pieces.append(piece)
            index += 1
            start = self._starts[index]
        return tuple(pieces)


def split_once(value: Value, separator: str) -> tuple[Value, Value]:
    text = Text(value)
    at = text.text.index(separator)
    return text.slice(0, at), text.slice(at + len(separator))
