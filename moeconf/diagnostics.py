"""What a check reports."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from moeconf.pickling import missing_fields

Severity = Literal["error", "warning"]
Origin = Literal["schema", "megatron", "launch"]
Edit = Mapping[str, Any]
"""New values for some fields."""


class Location(NamedTuple):
    """A place in a file. Lines and columns count from 1."""

    path: str
    line: int
    column: int


@dataclass(frozen=True)
class Diagnostic:
    """One finding about a config."""

    code: str
    severity: Severity
    origin: Origin
    message: str
    hint: str
    fields: tuple[str, ...] = ()
    fix: dict[str, Any] | None = field(default=None, hash=False)
    """An edit that was seen to clear this finding without adding an error."""
    location: Location | None = None
    job: str | None = None
    """The job that it is about, in a file that holds several."""
    end: Location | None = field(default=None, compare=False)
    """Just past the setting that starts at `location`."""

    def __str__(self) -> str:
        place = "{}:{}:{}: ".format(*self.location) if self.location else ""
        text = f"{place}{self.severity} {self.code}: {self.message}\n  hint: {self.hint}"
        if self.fix:
            text += "\n  fix: " + ", ".join(f"{name}={new!r}" for name, new in self.fix.items())
        return text


@dataclass(frozen=True)
class Report:
    """The outcome of checking one config."""

    diagnostics: list[Diagnostic]
    config: Any = None
    """The config object; None unless it is valid and complete."""
    values: dict[str, Any] = field(default_factory=dict)
    """The resolved values in plain form, as far as they could be worked out."""
    unchecked: dict[str, list[str]] = field(default_factory=dict)
    """For each fact or field that was not given, the codes of the rules that needed it."""
    missing: dict[str, str] = field(default_factory=dict)
    """What kept the check from being complete, each with the option that would supply it."""
    matched_by_name: dict[str, str] = field(default_factory=dict)
    """Each model that had no config.json, with the entry of the catalogue that stood in."""
    ignored: list[Diagnostic] = field(default_factory=list)
    """The errors that were ignored, on a command line or in a trainer's file."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | missing_fields(type(self), state))

    @property
    def complete(self) -> bool:
        """Whether the whole job was read, and its architecture and GPU count are known."""
        return not self.missing

    @property
    def errors(self) -> list[Diagnostic]:
        return [found for found in self.diagnostics if found.severity == "error"]

    @property
    def warnings(self) -> list[Diagnostic]:
        return [found for found in self.diagnostics if found.severity == "warning"]

    @property
    def ok(self) -> bool:
        return not self.errors


class ConfigError(ValueError):
    """A config is invalid. `diagnostics` holds every error."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = list(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        count = len(self.diagnostics)
        heading = f"the config has {count} error{'' if count == 1 else 's'}"
        return "\n".join([heading, *map(str, self.diagnostics)])


class ConfigWarning(UserWarning):
    """A config works, but probably not as its author meant."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        self.diagnostic = diagnostic
        super().__init__(diagnostic)
