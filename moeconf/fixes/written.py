"""Where one setting of a launch stands in the text of a script."""

import re
from collections.abc import Sequence

from moeconf.fixes.launches import Setting
from moeconf.fixes.outline import Extent, Outline, Variables
from moeconf.syntax.shell.results import Started
from moeconf.syntax.shell.values import Piece, Text

_GAP = re.compile(r"(?:\s|\\{1,2}\n)*+")
_VARIABLE = re.compile(r"\$\{?[\w@*]")


class WrittenSetting:
    def __init__(self, started: Started, setting: Setting, variables: Variables) -> None:
        self.started, self.setting, self._variables = started, setting, variables
        self._first, *self._others = started.words[setting.first : setting.last + 1]
        first, name_length = Text(self._first), len(setting.prefix or setting.name)
        values = [first.slice(name_length)] if setting.prefix else self._others
        self.pieces = [piece for value in values for piece in value if piece.text]
        """Those of its values, wherever they were written."""
        (last,) = first.slice(name_length - 1, name_length) or (Piece(""),)
        self.outline = variables.outline(last.location.path) if last.location else None
        """The file in which its name stands."""
        self._name_end = self.outline.literal(last) if self.outline else None

    @property
    def variable(self) -> str | None:
        """The array or string in which its name stands."""
        if self.outline and self._name_end:
            return self.outline.variable_at(self._name_end.start)
        return None

    def comes_from_outside(self) -> bool:
        """Whether the value is that of a variable or an argument which the script is given."""
        following = self.started.command.words[self.setting.last + 1 :]
        if not self.setting.values and following and following[0].splits:
            return True
        for piece in self.pieces:
            if piece.unknown or piece.location is None:
                return True
            # Such a value is located at its `$`, for want of a better place.
            outline = self._variables.outline(piece.location.path)
            start = outline.offset(piece.location) or 0
            if _VARIABLE.match(outline.text, start) and not outline.literal(piece):
                return True
        return False

    def literal_value(self, outline: Outline) -> Extent | None:
        """Where that file has the values in one run of text, which may be an assignment."""
        if not self.pieces:
            return None
        first, last = outline.literal(self.pieces[0]), outline.literal(self.pieces[-1])
        if first is None or last is None:
            return None
        is_whole = (
            outline.text[first.start : last.end].split() == " ".join(self.setting.values).split()
        )
        return Extent(first.start, last.end) if is_whole else None

    def value_extents(self) -> list[Extent]:
        """What may stand for the values beside the name, the shortest first.

        One variable may hold several of them. For a switch, it is the empty text after the flag.
        """
        if self.outline is None or self._name_end is None:
            return []
        outline, offset = self.outline, self._name_end.end
        if self.setting.prefix:
            word = _word(outline, offset, self.pieces)
            return [word] if word else []
        if outline.quote_at(offset) and not outline.quote_at(offset + 1):
            offset += 1
        if not self._others:
            return [Extent(offset, offset)]
        extents: list[Extent] = []
        for value in self._others:
            gap = _GAP.match(outline.text, offset)
            word = _word(outline, gap.end(), value) if gap else None
            if word is None or (extents and not _is_in(outline, word, value)):
                break
            extents.append(Extent(extents[0].start if extents else word.start, word.end))
            offset = word.end
        return extents

    def holds(self, path: str, offset: int) -> bool:
        """Whether that place is among the values beside the name."""
        is_same_file = self.outline is not None and self.outline.path == path
        return is_same_file and any(start <= offset < end for start, end in self.value_extents())

    def whole(self) -> Extent | None:
        """The name and the values, with the quotes that hold nothing else."""
        outline, extents = self.outline, self.value_extents()
        first = next((piece for piece in self._first if piece.text), Piece(""))
        name = outline.literal(first) if outline else None
        if outline is None or name is None or not extents or extents[-1].end < name.start:
            return None
        start, end = name.start, extents[-1].end
        quote = outline.quote_at(start)
        if quote and outline.starts_a_token(start - 1):
            if not outline.quote_at(end):
                return Extent(start - 1, end)
            if outline.text.startswith(quote, end):
                return Extent(start - 1, end + 1)
        if quote and not outline.quote_at(end):  # the flag ends a string that holds more
            return Extent(start, end - 1)
        return Extent(start, end)


def _word(outline: Outline, start: int, pieces: Sequence[Piece]) -> Extent | None:
    """The word at `start`. If that is all of `pieces`, it may hold any character."""
    literal = outline.literal(pieces[0]) if len(pieces) == 1 else None
    return literal if literal and literal.start == start else outline.word_at(start)


def _is_in(outline: Outline, word: Extent, pieces: Sequence[Piece]) -> bool:
    """Whether a flag's later value is this word, and did not come with a variable before it."""
    offsets = (outline.offset(piece.location) for piece in pieces)
    return any(offset is not None and word.start <= offset < word.end for offset in offsets)
