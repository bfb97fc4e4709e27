"""Text edits, the reasons why there may be none, and how they are applied."""

import codecs
import enum
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from moeconf.diagnostics import Location
from moeconf.fixes.splices import Splice, spliced
from moeconf.syntax.source import Source

_LINE_END = re.compile(r"\r\n?|\n")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


class TextEdit(NamedTuple):
    """Replace the text from `start` up to `end`, which is not included.

    Columns count characters, and not a byte order mark. `text` has the file's own line ends.
    """

    start: Location
    end: Location
    text: str

    @property
    def path(self) -> str:
        return self.start.path

    def as_json(self) -> dict[str, Any]:
        start, end = ({"line": at.line, "column": at.column} for at in (self.start, self.end))
        return {"path": self.path, "start": start, "end": end, "text": self.text}


class Patch(NamedTuple):
    """Edits of one file that were seen to give the values which were asked for."""

    path: str
    edits: tuple[TextEdit, ...]
    """In the order of the text, and without overlaps. None at all if the file has those values."""
    before: str
    """The text that was checked, with its own line ends."""

    @property
    def after(self) -> str:
        return edited_text(self.before, self.edits)


class Obstacle(enum.Enum):
    """Why a file cannot be edited. Each value is a clause, for the output."""

    NO_TEXT = "the job was not read from a file that can be edited"
    NO_PLACE = "the file has no place for the setting"
    GIVEN_AS_OPTION = "the value comes from --set"
    FROM_OUTSIDE = "the value comes from a variable or an argument that the file does not set"
    OTHER_FILE = "the setting stands in another file"
    SHARED = "the text also sets something else"
    NOT_NAMED = "another file builds on this one, so it is edited only if you name it"
    LINK_NOT_NAMED = "this is a link to a file elsewhere, which is edited only if you name it"
    NO_BETTER = "the edited file has another error in place of this one"
    NOT_SAVED = "the file could not be written"
    NOT_VERIFIED = "no edit was found that gives these values and changes nothing else"


class NoEdits(NamedTuple):
    obstacle: Obstacle


class Blocked(Exception):
    """Ends the search for edits. Callers get a `NoEdits`."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def patch_of(source: Source, stored: str, splices: Iterable[Splice]) -> Patch:
    """`source` is the text as it was read, and `stored` the same with its own line ends."""
    line_ends = _LINE_END.findall(stored) or ["\n"]
    edits: list[TextEdit] = []
    for start, end, text in splices:
        first, last = source.locate(start), source.locate(end)
        text = text.replace("\n", line_ends[min(first.line, len(line_ends)) - 1])
        # Edits that touch become one, so that the order in which they are applied cannot matter.
        if edits and edits[-1].end == first:
            earlier = edits.pop()
            first, text = earlier.start, earlier.text + text
        edits.append(TextEdit(first, last, text))
    return Patch(source.path, tuple(edits), stored)


def edited_text(text: str, edits: Iterable[TextEdit]) -> str:
    """Apply the edits of one file to its text. Raises ValueError if two overlap."""
    starts = [0, *(line_end.end() for line_end in _LINE_END.finditer(text))]

    def offset(at: Location) -> int:
        return starts[at.line - 1] + at.column - 1

    return spliced(text, [Splice(offset(e.start), offset(e.end), e.text) for e in edits])


def edited_bytes(data: bytes, edits: Iterable[TextEdit]) -> bytes:
    """The same for a file's bytes, which keep their encoding and their byte order mark."""
    mark, encoding = encoding_of(data)
    return mark + edited_text(data[len(mark) :].decode(encoding), edits).encode(encoding)


def encoding_of(data: bytes) -> tuple[bytes, str]:
    """A file's byte order mark, which may be empty, and the encoding of what follows it."""
    mark = next(filter(data.startswith, _MARKS), b"")
    return mark, _MARKS.get(mark) or json.detect_encoding(data)
