"""What following a script finds."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moeconf.config.plain import shorten
from moeconf.diagnostics import Diagnostic, Location
from moeconf.syntax.commands import Cause, Causes, Command, Word
from moeconf.syntax.shell.values import Value, causes_of, location_of, stands_for_many, text_of


class Default(NamedTuple):
    """What a script falls back on because a variable was taken as unset."""

    cause: Cause
    text: str

    def __str__(self) -> str:
        return f"${self.cause.name} ({shorten(self.text, 40)})"


class Surroundings(NamedTuple):
    """What the paths that a program is given mean on this machine."""

    folder: str | None = ""
    """Where it runs. Empty if that is where the script was started, and None if it is unknown."""
    mounts: tuple[tuple[str, str], ...] = ()
    """In a container: its folders, each with the one outside that it shows."""
    written: tuple[str, ...] = ()
    """The files that the script has written or removed by then."""
    commands: tuple[str, ...] = ()
    """The words of each earlier command that may have changed what it names."""


@dataclasses.dataclass
class Started:
    """A program that the script starts."""

    command: Command
    findings: list[Diagnostic]
    words: list[Value]
    """The command's words, with the place of each piece of them."""
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The config files that it names and the script has written, by path."""
    defaults: Mapping[Location, tuple[Default, ...]] = dataclasses.field(default_factory=dict)
    """What the setting at each place rests on."""
    gpu_defaults: tuple[Default, ...] = ()
    surroundings: Surroundings = dataclasses.field(default_factory=Surroundings)
    is_certain: bool = True
    """It has run before the next command does: no unknown condition decides that, and it is not
    in the background."""

    def defaults_behind(self, places: Iterable[Location], with_gpus: bool) -> list[Default]:
        found = [default for place in places for default in self.defaults.get(place, ())]
        return list(dict.fromkeys([*(self.gpu_defaults if with_gpus else ()), *found]))


class Unread(NamedTuple):
    """A file or a text that the script would run, and that could not be followed."""

    what: str
    location: Location | None
    causes: Causes
    """Empty for a file that is simply not there."""
    sourced: bool
    """It runs in the script's own shell, or else sets the variables of a launch."""
    is_harmless: bool = False
    """It is known to do no more than set up an interpreter or a driver."""
    fault: Diagnostic | None = None
    """Why it cannot be parsed."""


class Script(NamedTuple):
    started: list[Started]
    assumed: list[Cause]
    """The variables and arguments that were taken as unset, and the files taken as absent."""
    not_followed: list[Unread]
    stop: Location | None
    """Where the script fails, if it does."""


class ScriptLaunch(NamedTuple):
    """The command of a script that starts a job."""

    script: Script
    positions: tuple[int, ...]
    """Its index in `script.started`, and those of the same command if a loop repeats it."""

    @property
    def started(self) -> Started:
        return self.script.started[self.positions[0]]


def word_of(value: Value) -> Word:
    causes = causes_of(value)
    if not causes or not stands_for_many(value):
        return Word(text_of(value), location_of(value), causes)
    lists = [piece.among for piece in value if piece.unknown]
    among = None if None in lists else tuple(flag for flags in lists for flag in flags or ())
    return Word(text_of(value), location_of(value), causes, splits=True, among=among)
