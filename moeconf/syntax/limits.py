"""The bounds on what a file may hold, and the way a reader gives up on one."""

from typing import Self

from moeconf.diagnostics import Diagnostic, Location
from moeconf.rules.declare import Rule
from moeconf.rules.files import PAST_A_LIMIT

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 64
MAX_NODES = 200_000
MOST_FINDINGS = 100
"""A file with more faults of one kind than this is not the file that was meant."""


class Refusal(Exception):
    """A file, or one value in it, cannot be read."""

    def __init__(
        self, rule: Rule, message: str, location: Location | None = None, hint: str | None = None
    ) -> None:
        self.diagnostic = rule.diagnostic(message, (), hint, location)

    @classmethod
    def of(cls, diagnostic: Diagnostic) -> Self:
        refusal = cls.__new__(cls)
        refusal.diagnostic = diagnostic
        return refusal


class Unrelated(Refusal):
    """The file is no job that moeconf reads, as opposed to such a job with a mistake in it."""


class OtherEngine(Unrelated):
    """A trainer's job that is known to run without Megatron."""


class Budget:
    """Counts what a file expands to, where an alias or a reference counts at each use."""

    def __init__(self) -> None:
        self.nodes = self.characters = 0

    def spend(self, nodes: int, characters: int, location: Location | None) -> None:
        self.nodes += nodes
        self.characters += characters
        if self.nodes > MAX_NODES:
            message = f"the file expands past the limit of {MAX_NODES:,} nodes"
            raise Refusal(PAST_A_LIMIT, message, location)
        if self.characters > MAX_BYTES:
            raise Refusal(PAST_A_LIMIT, "the file expands past the limit of 2 MiB", location)


def too_deep(location: Location | None) -> Refusal:
    return Refusal(PAST_A_LIMIT, f"the file nests past the limit of {MAX_DEPTH} levels", location)


def check_depth(depth: int, location: Location | None) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(location)
