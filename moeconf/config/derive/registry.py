"""Derivation steps: declared once, run in the order of their declaration."""

from collections.abc import Callable, Container
from typing import NamedTuple

from moeconf.config.subject import Scope, Subject, Unknown

Derivation = Callable[[Subject], None]


class Step(NamedTuple):
    run: Derivation
    writes: tuple[str, ...]
    scope: Scope


STEPS: list[Step] = []
DERIVED: set[str] = set()
"""Every field that some step may write."""


def derives(*writes: str, scope: Scope = "transformer") -> Callable[[Derivation], Derivation]:
    """Declare a step that may assign the fields `writes`. It replaces lists, never edits them.

    When the step reads an unknown value, or raises `Unknown` because its inputs make no sense
    (a rule then says why), the fields that it writes become unknown.
    """

    def register(run: Derivation) -> Derivation:
        STEPS.append(Step(run, writes, scope))
        DERIVED.update(writes)
        return run

    return register


def derive(subject: Subject, scopes: Container[Scope]) -> dict[str, str]:
    """Run the steps on `subject`. Return, for each field that became unknown, the first cause."""
    causes: dict[str, str] = {}
    for run, writes, scope in STEPS:
        if scope in scopes:
            try:
                run(subject)
            except Unknown as unknown:
                for name in writes:
                    vars(subject).pop(name, None)
                    causes.setdefault(name, causes.get(unknown.name, unknown.name))
    return causes
