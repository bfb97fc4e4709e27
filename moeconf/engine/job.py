"""What the engine is handed."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.diagnostics import Diagnostic, Edit
from moeconf.environment import Environment


class Job(NamedTuple):
    """The values for a config class, and what a reader knows beside them."""

    cls: Any
    values: Mapping[Any, Any]
    open: frozenset[str] = frozenset()
    """Fields that something else will fill in: they are unknown, and not at their defaults."""
    spoiled: frozenset[str] = frozenset()
    """Fields that are unknown because they could not be read, as one of `findings` says."""
    defaulted: frozenset[str] = frozenset()
    views: Mapping[str, Any] = {}
    findings: tuple[Diagnostic, ...] = ()
    reread: "Callable[[Edit], Job] | None" = None
    """Reads the file again with an edit, since a format derives values and has rules too."""
    characters: int = 0
    """The length of what `reread` goes through."""

    def edited(self, edit: Edit) -> "Job":
        return self.reread(edit) if self.reread else self._replace(values={**self.values, **edit})


class Target(NamedTuple):
    env: Environment = Environment()
    ignore: frozenset[str] = frozenset()
    """Codes to silence, beside those in `ignored_rules`."""


class Finding(NamedTuple):
    """A diagnostic, with the edits that might clear it."""

    diagnostic: Diagnostic
    candidates: Iterable[Edit] = ()
