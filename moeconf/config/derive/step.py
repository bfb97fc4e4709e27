"""How a derivation step is declared and run."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from moeconf.config.subject import Scope, Subject, Unknown

Derivation = Callable[[Subject], None]


class Step(NamedTuple):
    run: Derivation
    writes: tuple[str, ...]
    scope: Scope


def derives(*writes: str, scope: Scope = "transformer") -> Callable[[Derivation], Step]:
    """Declare a step that may assign the fields `writes`. It replaces lists, never edits them.

    When the step reads an unknown value, or raises `Unknown` because its inputs make no sense
    (a rule then says why), the fields that it writes become unknown.
    """
    return lambda run: Step(run, writes, scope)


def derive(subject: Subject, steps: Iterable[Step], scopes: Container[str]) -> dict[str, str]:
    """Run the steps on `subject`. Return, for each field that became unknown, the first cause."""
    causes: dict[str, str] = {}
    for run, writes, scope in steps:
        if scope in scopes:
            try:
                run(subject)
            except Unknown as unknown:
                for name in writes:
                    vars(subject).pop(name, None)
                    causes.setdefault(name, causes.get(unknown.name, unknown.name))
    return causes
