"""Scripts stop when a variable that the user is to fill in is empty. Find out which that is."""

import re
from typing import NamedTuple

from moeconf.diagnostics import Location
from moeconf.syntax.commands import Cause

_TO_FILL_IN = re.compile(r"(?i)\Z|.{0,40}(path[/_]to|change[_ ]?(me|this)|your[_/ -]|todo)")
_MOST_SUSPECTS = 4

Suspects = frozenset[Cause]


def is_blank(text: str) -> bool:
    """Whether a text is empty, or plainly stands in for the user's own."""
    return _TO_FILL_IN.match(text) is not None


class Stop(NamedTuple):
    """An `exit` or a failing `return`, to which a test with a known outcome has led."""

    location: Location | None
    tests: int
    """How many tests the script had made by then."""
    blanks: int
    """How many blank variables it had read."""


class Guards:
    """What one attempt at a script has taken for blank, and where that led."""

    def __init__(self, required: Suspects = frozenset()) -> None:
        self.required = required
        """What the script stops without, and which therefore holds something."""
        self.assumed: dict[Cause, None] = {}
        """The variables and arguments that were taken as unset, and the files taken as absent."""
        self.blanks: list[Cause] = []
        """Those, and what the script itself left blank, once for each time that they were read."""
        self.tests: list[Suspects] = []
        """The blanks that each test has read."""
        self.stop: Stop | None = None
        self.is_decided = True
        """Whether the outcome of the last condition was known."""

    def assume(self, cause: Cause) -> None:
        self.assumed[cause] = None
        self.blanks.append(cause)

    def end_test(self, blanks_before: int) -> None:
        self.tests.append(frozenset(self.blanks[blanks_before:]))

    def stop_at(self, location: Location | None) -> None:
        if self.is_decided:
            self.stop = Stop(location, len(self.tests), len(self.blanks))

    def suspects(self) -> list[Suspects]:
        """What may have caused the stop, the likeliest first."""
        if self.stop is None:
            return []
        tests = self.tests[: self.stop.tests]
        latest = dict.fromkeys(reversed(self.blanks[: self.stop.blanks]))
        groups = [
            *reversed([blanks for blanks in tests if blanks][-2:]),
            *(frozenset([cause]) for cause in list(latest)[:_MOST_SUSPECTS]),
            frozenset().union(*tests),
        ]
        return [group for group in dict.fromkeys(groups) if group - self.required]
