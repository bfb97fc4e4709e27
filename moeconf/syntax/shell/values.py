"""Text that remembers where each piece of it was written, and which pieces are not known."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from moeconf.config.plain import shorten
from moeconf.diagnostics import Location
from moeconf.syntax.commands import Cause, Causes

HOLE = "\0"
"""Stands for an unknown piece in text that is searched. No source holds this character."""
UNMODELLED: Causes = (Cause("unmodelled"),)
_MOST_CAUSES = 8
_MOST_SHOWN = 60

Truth = bool | Causes
"""The outcome of a test."""
Status = int | Causes
"""The exit status of a command."""
Mode = Literal["plain", "quoted", "expanded"]


class Piece(NamedTuple):
    text: str
    location: Location | None = None
    unknown: Causes = ()
    splits: Literal["never", "unquoted", "always"] = "never"
    """When an unknown piece may stand for any number of words."""
    among: tuple[str, ...] | None = None
    """Where it is one of a few known texts, the flags in those."""
    is_filled: bool = False
    """It is unknown, but certainly not empty."""
    mode: Mode = "plain"
    """How it came into the word that is being expanded."""

    def in_mode(self, mode: Mode, otherwise_at: Location | None = None) -> "Piece":
        return Piece(self.text, self.location or otherwise_at, *self[2:-1], mode)


Value = tuple[Piece, ...]
NEWLINE: Value = (Piece("\n"),)


class NotKnown(Exception):
    def __init__(self, causes: Causes = UNMODELLED) -> None:
        self.causes = causes


def literal(text: object, location: Location | None = None) -> Value:
    return (Piece(str(text), location),)


def unknown(text: str, location: Location | None, causes: Causes = UNMODELLED) -> Value:
    """Any text, which may be empty or hold several words."""
    return (Piece(shorten(text, _MOST_SHOWN), location, causes, "unquoted"),)


def unknown_word(text: str, location: Location | None, causes: Causes = UNMODELLED) -> Value:
    """Exactly one word."""
    return (Piece(shorten(text, _MOST_SHOWN), location, causes, is_filled=True),)


def unknown_words(text: str, location: Location | None, causes: Causes = UNMODELLED) -> Value:
    """Any number of words or elements, even in quotes."""
    return (Piece(shorten(text, _MOST_SHOWN), location, causes, "always"),)


def text_of(value: Iterable[Piece]) -> str:
    return "".join([piece.text for piece in value])


def searchable(value: Iterable[Piece]) -> str:
    return "".join([HOLE if piece.unknown else piece.text for piece in value])


def together(causes: Iterable[Cause]) -> Causes:
    return tuple(dict.fromkeys(causes))[:_MOST_CAUSES]


def causes_of(*values: Iterable[Piece]) -> Causes:
    causes = [cause for value in values for piece in value for cause in piece.unknown]
    return together(causes) if causes else ()


def known(value: Value) -> str:
    if causes := causes_of(value):
        raise NotKnown(causes)
    return text_of(value)


def is_filled(value: Value) -> bool:
    """Whether it certainly holds something."""
    return any(piece.is_filled if piece.unknown else piece.text for piece in value)


def is_stretch(value: Value) -> bool:
    """Whether it stands for an unknown number of an array's elements."""
    return any(piece.splits == "always" for piece in value)


def _is_loose(piece: Piece) -> bool:
    return piece.splits == "unquoted" and piece.mode != "quoted"


def stands_for_many(word: Value) -> bool:
    """Whether nothing is known of an argument, not even that there is exactly one."""
    pieces = [piece for piece in word if piece.text]
    return is_stretch(word) or (bool(pieces) and all(map(_is_loose, pieces)))


def may_split(word: Value) -> bool:
    """Whether any part of an argument may hold a word break."""
    return any(piece.splits == "always" or _is_loose(piece) for piece in word)


def location_of(value: Value) -> Location | None:
    """That of the last piece, which in `key=$SIZE` is the number."""
    pieces = [piece for piece in value if piece.text] or value
    return next((piece.location for piece in reversed(pieces) if piece.location), None)


def joined(values: Iterable[Value], separator: str = " ") -> Value:
    between = literal(separator)
    return tuple(piece for value in values for piece in (*between, *value))[1:]


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else truth


def status_of(truth: Truth) -> Status:
    return int(not truth) if isinstance(truth, bool) else truth


def truth_of(status: Status) -> Truth:
    return status == 0 if isinstance(status, int) else status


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
        if offset >= len(self.text):
            return None
        index = bisect.bisect_right(self._starts, offset) - 1
        return _shifted(self.pieces[index].location, offset - self._starts[index])

    def slice(self, start: int, end: int | None = None) -> Value:
        end = len(self.text) if end is None else min(end, len(self.text))
        index, pieces = bisect.bisect_right(self._starts, start) - 1, []
        while start < end:
            piece, first = self.pieces[index], self._starts[index]
            if not piece.unknown and (start > first or end < self._starts[index + 1]):
                at = _shifted(piece.location, start - first)
                piece = Piece(piece.text[start - first : end - first], at, mode=piece.mode)
            pieces.append(piece)
            index += 1
            start = self._starts[index]
        return tuple(pieces)


def _shifted(location: Location | None, columns: int) -> Location | None:
    return location and Location(location.path, location.line, location.column + columns)


def split_once(value: Value, separator: str) -> tuple[Value, Value]:
    text = Text(value)
    at = text.text.index(separator)
    return text.slice(0, at), text.slice(at + len(separator))


def matches_in(value: Value, pattern: str) -> list[Value]:
    text = Text(value)
    return [text.slice(*match.span()) for match in re.finditer(pattern, text.text)]


def lines_of(value: Value) -> list[Value]:
    """Each with its line break, if it has one."""
    return matches_in(value, ".*\n|.+")


def rewritten(
    value: Value,
    pattern: str | re.Pattern[str],
    replacement: Callable[[re.Match[str]], str],
    most: int | None = None,
) -> Value:
    """As `re.sub`, but the text between the matches keeps its places."""
    text, start = Text(value), 0
    pieces: list[Piece] = []
    for match in itertools.islice(re.finditer(pattern, text.text), most):
        pieces += text.slice(start, match.start())
        pieces.append(Piece(replacement(match), text.locate(match.start())))
        start = match.end()
    return (*pieces, *text.slice(start))


def without(value: Value, pattern: str) -> Value:
    return rewritten(value, pattern, lambda match: "")
