"""A launch: the program that trains, with its words, behind whatever started it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moeconf.diagnostics import Location


class Word(NamedTuple):
    """One argument, as the program receives it."""

    text: str
    """Where a part is unknown, it stands here as it was written."""
    location: Location | None = None
    """Where the value was written, which may be an assignment in another file."""
    unknown: tuple[str, ...] = ()
    """Why it is not known: variables, numbers of arguments, or a command's text. See `remedy`."""
    splits: bool = False
    """It is unknown, and may stand for any number of words."""


class Command(NamedTuple):
    program: str
    """A script's path, a module's name or an executable: `train.py`, `verl.trainer.main_ppo`."""
    words: list[Word]
    location: Location | None = None
    variables: Mapping[str, str] = {}
    """The known variables that are exported to it."""
    gpus: Word | None = None
    """The GPU count that the launcher or the scheduler gives, as a number or as unknown."""
    folder: str | None = None
    """The working directory, where a script has changed it."""


def remedy(unknown: Iterable[str]) -> str:
    """The options that would settle a word, from the causes in its `unknown`."""
    causes = list(unknown)
    options = [f"--var {cause}=..." for cause in causes if cause.isidentifier()]
    if any(cause == "@" or cause.isdigit() for cause in causes):
        options.append("the script's arguments after --")
    return " ".join(options) or "--set"
