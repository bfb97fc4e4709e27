"""A launch: the program that trains, with its words, behind whatever started it."""

from collections.abc import Mapping
from typing import NamedTuple

from moeconf.diagnostics import Location


class Word(NamedTuple):
    """One argument, as the program receives it."""

    text: str
    """Where a part is unknown, it stands here as it was written."""
    location: Location | None = None
    """Where the value was written, which may be an assignment in another file."""
    unknown: tuple[str, ...] = ()
    """The variables that would settle it, if it is not known."""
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
