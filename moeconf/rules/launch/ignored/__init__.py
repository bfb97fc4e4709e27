"""Settings that Megatron never reads, because the switch that they belong to is off."""

import copy
import operator
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from moeconf.config.catalog import declared
from moeconf.config.subject import Subject, Unknown
from moeconf.rules.declare import Check, Problem, Problems, Rule
from moeconf.rules.launch.ignored import model, moe
from moeconf.rules.launch.ignored.switch import Switch

SWITCHES = (*moe.SWITCHES, *model.SWITCHES)


def _is_set(c: Subject, field: str) -> bool:
    try:
        # Where a release turns a setting on by default, turning it off asks for nothing.
        return c.changed(field) and getattr(c.given, field) not in (None, declared(field).default)
    except Unknown:  # left open or already refused: either way, not silently ignored
        return False


def unset(c: Subject, fields: Iterable[str]) -> dict[str, Any]:
    """The edit that returns those of `fields` that were set to their defaults."""
    return {name: copy.copy(declared(name).default) for name in fields if _is_set(c, name)}


def _check_of(switch: Switch) -> Check:
    read = operator.attrgetter(*switch.dependents)
    untouched = read(
        SimpleNamespace(**{name: declared(name).default for name in switch.dependents})
    )

    def check(c: Subject) -> Problems:
        try:  # one comparison settles it for nearly every config
            if read(c.given) == untouched or switch.holds(c):
                return
        except Unknown:
            pass
        idle = [name for name in switch.dependents if _is_set(c, name) and name not in c.defaulted]
        if idle and not switch.holds(c):
            one = len(idle) == 1
            yield Problem(
                f"{', '.join(idle)} {'has' if one else 'have'} no effect: "
                f"{'it applies' if one else 'they apply'} only {switch.condition}",
                (*idle, next(iter(switch.turn_on))),
                fixes=[unset(c, idle)],
            )

    return check


IGNORED = [
    Rule(
        switch.code,
        f"ignored_without_{switch.name}",
        "launch",
        "warning",
        f"These settings apply only {switch.condition}, and otherwise Megatron passes over them in "
        f"silence: {', '.join(switch.dependents)}.",
        "Turn on what it belongs to, or remove it.",
        _check_of(switch),
        bad=switch.example,
        good=switch.turn_on,
        since=switch.since,
        until=switch.until,
    )
    for switch in SWITCHES
]
