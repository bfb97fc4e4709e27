"""From a script's text to the programs that it starts."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moeconf.diagnostics import Location
from moeconf.syntax.commands import is_flag_list, is_script, without_prompts
from moeconf.syntax.limits import MAX_NODES, Budget, too_deep
from moeconf.syntax.loader import Loader
from moeconf.syntax.shell.interpreter import Interpreter, Started, Unread
from moeconf.syntax.shell.launchers import Executables
from moeconf.syntax.shell.state import State, Steps
from moeconf.syntax.shell.values import Piece, literal
from moeconf.syntax.source import Source

_MOST_ATTEMPTS = 12


class Script(NamedTuple):
    started: list[Started]
    assumed: list[str]
    """The variables that were taken as unset."""
    not_followed: list[Unread]
    stop: Location | None
    """The `exit` with which the script fails, if it does."""


class ScriptLaunch(NamedTuple):
    """The command of a script that starts a job."""

    script: Script
    positions: tuple[int, ...]
    """Its index in `script.started`, and those of the same command if a loop repeats it."""

    @property
    def started(self) -> Started:
        return self.script.started[self.positions[0]]


def follow(
    source: Source,
    loader: Loader,
    variables: Mapping[str, str],
    arguments: Sequence[str],
    executables: Executables,
    unknown: frozenset[str] = frozenset(),
) -> Script:
    """A script that stops for want of a variable is followed again, with that one unknown."""
    Budget().spend(len(source.text.split(maxsplit=MAX_NODES)), 0, None)
    steps, required = Steps(), unknown
    for _ in range(_MOST_ATTEMPTS):
        given = tuple(map(literal, arguments))
        if "@" in required:
            given += ((Piece("$@", None, ("@",), "always"),),)
        state = State(given, literal(os.path.abspath(source.path)))
        shell = Interpreter(state, steps, variables, loader, executables)
        shell.required = required
        script, wanted = _attempt(source, shell)
        if wanted is None or wanted in required:
            break
        required |= {wanted}
    return script


def _attempt(source: Source, shell: Interpreter) -> tuple[Script, str | None]:
    """The script, and the last variable taken as unset if it stopped."""
    try:
        with shell.landing("exit", "break", "continue") as landed:
            if is_script(source):
                shell.run_file(source)
            elif is_flag_list(source := without_prompts(source)):
                shell.run_flags(source)
            else:
                shell.run_file(source, pasted=True)
    except RecursionError:
        raise too_deep(shell.location) from None
    stop = landed[0].location if landed and landed[0].failed else None
    assumed = [name for name in dict.fromkeys(shell.assumed) if re.match(r"\w", name)]
    script = Script(shell.started, assumed, shell.not_followed, stop)
    return script, shell.assumed[-1] if stop and shell.assumed else None
