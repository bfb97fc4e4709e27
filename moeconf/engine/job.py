"""What the engine is handed."""

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.diagnostics import Diagnostic, Edit
from moeconf.engine.standing import Standing
from moeconf.environment import Environment


class Written(enum.IntEnum):
    """What becomes of an edit once it is put in the terms of the job's file. The best is first."""

    WHOLLY = 0
    WITH_OPTIONS = 1
    """The file has no place for some of it."""
    WRONGLY = 2
    """The edited file would give another job."""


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
    written: Callable[[Edit], Written] | None = None
    """Tries an edit in the file's own text. None where there is no such text."""
    standing: Standing = Standing()

    overflows: Callable[[Edit], bool] = lambda edit: False
    """Whether the job is too large for its device with an edit. A fix had better avoid that."""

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
    is_softened: bool = False
    """It is an error in the published code, and a warning only because the job's is other."""
