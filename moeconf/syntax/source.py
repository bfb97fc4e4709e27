"""The text of a file."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from moeconf.diagnostics import Location

_LINE_BREAK = "[\n\x85\u2028\u2029]"  # as YAML counts lines


class Source(NamedTuple):
    path: str
    text: str

    def lines(self) -> Sequence[str]:
        return re.split(_LINE_BREAK, self.text)

    def locate(self, offset: int) -> Location:
        lines = re.split(_LINE_BREAK, self.text[:offset])
        return Location(self.path, len(lines), len(lines[-1]) + 1)


class LogText(Source):
    """A log. It may be of any size, so its `text` is empty, and only some of its lines are kept."""
