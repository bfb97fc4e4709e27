"""Between moeconf's places, which count characters from 1, and the protocol's positions."""

import re

from lsprotocol import types
from pygls.workspace import PositionCodec

from moeconf.diagnostics import Location
from moeconf.syntax.spans import end_of

BYTE_ORDER_MARK = "\ufeff"


class Lines:
    """A text as the editor has it. moeconf reads it without the byte order mark."""

    def __init__(self, text: str, codec: PositionCodec) -> None:
        self._codec = codec
        self._mark = codec.client_num_units(BYTE_ORDER_MARK) if text[:1] == BYTE_ORDER_MARK else 0
        self.lines = re.split(r"\r\n?|\n", text.removeprefix(BYTE_ORDER_MARK))

    def position(self, line: int, column: int) -> types.Position:
        """Both count from 0. A place past the end of its line or of the text is moved back."""
        if line >= len(self.lines):
            line, column = len(self.lines) - 1, len(self.lines[-1])
        units = self._codec.client_num_units(self.lines[line][:column])
        return types.Position(line, units + (self._mark if line == 0 else 0))

    def place(self, position: types.Position) -> tuple[int, int]:
        """The inverse of `position`."""
        line = min(position.line, len(self.lines) - 1)
        units = position.character - (self._mark if line == 0 else 0)
        for column, character in enumerate(self.lines[line]):
            if units <= 0:
                return line, column
            units -= self._codec.client_num_units(character)
        return line, len(self.lines[line])

    def within(self, line: int, start: int, end: int) -> types.Range:
        return types.Range(self.position(line, start), self.position(line, end))

    def whole_line(self, line: int) -> types.Range:
        """Without its indentation."""
        text = self.lines[min(line, len(self.lines) - 1)]
        return self.within(line, len(text) - len(text.lstrip()), len(text))

    def of_edit(self, start: Location, end: Location) -> types.Range:
        return types.Range(*(self.position(at.line - 1, at.column - 1) for at in (start, end)))

    def of_finding(self, start: Location) -> types.Range:
        """The setting that starts there."""
        line = "".join(self.lines[start.line - 1 : start.line])
        return self.of_edit(start, end_of(line, start))
