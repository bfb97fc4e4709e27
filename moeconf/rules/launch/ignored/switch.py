"""A row of the tables of settings that depend on a switch."""

from collections.abc import Callable
from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.config.versions import Minor
from moeconf.diagnostics import Edit


class Switch(NamedTuple):
    """A condition, and the fields that are read only while it holds."""

    code: str
    name: str
    condition: str
    """Completes "it applies only ..."."""
    holds: Callable[[Subject], object]
    dependents: tuple[str, ...]
    example: Edit
    """Sets a dependent while the switch is off."""
    turn_on: Edit
    """Turns the example's switch on. Its first key is the switch that findings name."""
    since: Minor | None = None
    until: Minor | None = None


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split())
