"""The text of a file."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from moeconf.diagnostics import Location

YAML_LINE_BREAK = "[\n\x85\u2028\u2029]"


class Source(NamedTuple):
    """Only a line feed ends a line, as in bash and in editors."""

    path: str
    text: str

    def lines(self) -> Sequence[str]:
        return self.text.split("\n")

    def locate(self, offset: int) -> Location:
        line = self.text.count("\n", 0, offset) + 1
        return Location(self.path, line, offset - self.text.rfind("\n", 0, offset))

    def yaml_line_starts(self) -> list[Location]:
        """YAML also ends a line at three other characters, and counts its marks by those lines."""
        starts = [Location(self.path, 1, 1)]
        line, line_start = 1, 0
        for line_break in re.finditer(YAML_LINE_BREAK, self.text):
            if line_break[0] == "\n":
                line, line_start = line + 1, line_break.end()
            starts.append(Location(self.path, line, line_break.end() - line_start + 1))
        return starts


class LogText(Source):
    """A log. It may be of any size, so its `text` is empty, and only some of its lines are kept."""
