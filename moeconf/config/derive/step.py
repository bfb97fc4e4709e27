"""How a derivation step is declared and run."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from moeconf.config.subject import Need, Scope, Subject, Unknown
from moeconf.config.versions import Minor, Span

Derivation = Callable[[Subject], None]


class Step(NamedTuple):
    run: Derivation
    writes: tuple[str, ...]
    scope: Scope
    span: Span


def derives(
    *writes: str,
    scope: Scope = "transformer",
    since: Minor | None = None,
    until: Minor | None = None,
) -> Callable[[Derivation], Step]:
    """Declare a step that may assign the fields `writes`. It replaces lists, never edits them.

    When the step reads an unknown value, or raises `Unknown` because its inputs make no sense
    (a rule then says why), the fields that it writes become unknown. It may write a field that the
    release lacks, so that rules read one name; the result has that field off again.
    """
    return lambda run: Step(run, writes, scope, Span(since, until))


def derive(subject: Subject, steps: Iterable[Step], scopes: Container[str]) -> dict[str, Need]:
    """Run the steps on `subject`. Return, for each field that became unknown, the first cause."""
    causes: dict[str, Need] = {}
    for run, writes, scope, _ in steps:
        if scope in scopes:
            try:
                run(subject)
            except Unknown as unknown:
                for name in writes:
                    vars(subject).pop(name, None)
                    causes.setdefault(name, causes.get(unknown.name, unknown.need))
    return causes
