"""How to declare a rule on flags whose fault stops a training job as it starts.

Releases differ in whether `validate_args` or the training loop finds such a fault, and a launcher
may append the flag that mends it. So all of them have the origin `launch`, and can be silenced.
"""

import re
from collections.abc import Callable
from typing import Any

from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit
from moeconf.flags.arguments import Arguments
from moeconf.flags.table import RENAMED
from moeconf.rules.command_line.declare import Messages, flag_rule
from moeconf.rules.declare import Problem, Problems, Rule

Run = Callable[[Arguments], Messages]


def startup_rule(code: str, hint: str, bad: str, **details: Any) -> Callable[[Run], Rule]:
    """A `flag_rule` that holds only in training."""

    def declare(run: Run) -> Rule:
        rule = flag_rule(code, hint, bad, origin="launch", **details)(run)

        def check(c: Subject) -> Problems:
            a: Arguments = c.views["flags"]
            missed = a.missed.copy()
            try:
                if rule.check and not c.forward_only:
                    yield from rule.check(c)
            except Unknown:
                # These flags have no bearing on the model, so a value that may belong to another
                # release stays a warning.
                a.missed = missed
                raise

        return rule._replace(check=check)

    return declare


def fault(a: Arguments, message: str, *fixes: Edit) -> Problem:
    """A problem with the flags that `message` names, placed at the first that was written."""
    flags = a.table.flags
    dests = [flags[name].dest for name in re.findall(r"--[\w-]+", message) if name in flags]
    places = (a.written[dest].location for dest in dests if dest in a.written)
    fields = tuple(dict.fromkeys(RENAMED.get(dest, dest) for dest in dests))
    return Problem(message, fields, fixes=fixes, location=next(filter(None, places), None))


def without(*flags: str) -> Edit:
    return dict.fromkeys(flags, False)
