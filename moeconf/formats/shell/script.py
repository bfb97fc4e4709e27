"""From a script's text to the programs that it starts."""

import os
import re
from typing import NamedTuple, cast

from moeconf.diagnostics import Location
from moeconf.formats.commands import is_flag_list, is_script, without_prompts
from moeconf.formats.limits import MAX_NODES, Budget, too_deep
from moeconf.formats.reading import File
from moeconf.formats.shell.interpreter import Interpreter, Started, Unread
from moeconf.formats.shell.state import State, Steps
from moeconf.formats.shell.values import Piece, literal
from moeconf.formats.source import Source

_MOST_ATTEMPTS = 12


class Script(NamedTuple):
    started: list[Started]
    assumed: list[str]
    """The variables that were taken as unset."""
    not_followed: list[Unread]
    stop: Location | None
    """The `exit` with which the script fails, if it does."""


def follow(source: Source, file: File) -> Script:
    """A script that stops for want of a variable is followed again, with that one unknown."""
    if (key := (__name__, source, file.script_args)) not in file.cache:
        Budget().spend(len(source.text.split(maxsplit=MAX_NODES)), 0, None)
        steps, required = Steps(), frozenset[str]()
        for _ in range(_MOST_ATTEMPTS):
            script, wanted = _attempt(source, file, steps, required)
            if wanted is None or wanted in required:
                break
            required |= {wanted}
        file.cache[key] = script
    return cast(Script, file.cache[key])


def _attempt(
    source: Source, file: File, steps: Steps, required: frozenset[str]
) -> tuple[Script, str | None]:
    arguments = tuple(map(literal, file.script_args))
    if "@" in required:
        arguments += ((Piece("$@", None, ("@",), "always"),),)
    state = State(arguments, literal(os.path.abspath(source.path)))
    named = {name: str(value) for name, value in (file.env.variables or {}).items()}
    shell = Interpreter(state, steps, named, file.sources)
    shell.required = required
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
