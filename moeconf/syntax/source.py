"""The text of a file."""

import re
from typing import NamedTuple

from moeconf.diagnostics import Location

_LINE_BREAK = "[\n\x85\u2028\u2029]"  # as YAML counts lines


class Source(NamedTuple):
    path: str
    text: str

    def lines(self) -> list[str]:
        return re.split(_LINE_BREAK, self.text)

    def locate(self, offset: int) -> Location:
        lines = re.split(_LINE_BREAK, self.text[:offset])
        return Location(self.path, len(lines), len(lines[-1]) + 1)
