"""The bound on the work that one script may cause."""

from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT
from moeconf.syntax.limits import MAX_NODES, Refusal

MAX_STEPS = 100_000


class Steps:
    """A statement is one step. Long text and large arrays count as several."""

    def __init__(self) -> None:
        self.steps, self.tokens = 0.0, 0

    def spend(self, steps: float, location: Location | None) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            message = f"the script runs past the limit of {MAX_STEPS:,} steps"
            raise Refusal(PAST_A_LIMIT, message, location)

    def scan(self, location: Location | None) -> None:
        self.tokens += 1
        if self.tokens > MAX_NODES:
            message = f"the file expands past the limit of {MAX_NODES:,} nodes"
            raise Refusal(PAST_A_LIMIT, message, location)
