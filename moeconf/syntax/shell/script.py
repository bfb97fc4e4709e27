"""From a script's text to the programs that it starts. Nothing is run."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from moeconf.syntax.commands import Command, is_flag_list, is_script, without_prompts
from moeconf.syntax.limits import MAX_NODES, Budget, Refusal, too_deep
from moeconf.syntax.loader import Loader
from moeconf.syntax.shell.context import Context
from moeconf.syntax.shell.control import Jump
from moeconf.syntax.shell.disk import Disk
from moeconf.syntax.shell.guards import Guards, Suspects
from moeconf.syntax.shell.interpreter import Interpreter
from moeconf.syntax.shell.launchers import Executables
from moeconf.syntax.shell.parsed import Parsed
from moeconf.syntax.shell.results import Script
from moeconf.syntax.shell.state import State
from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.values import Text, literal, unknown_words
from moeconf.syntax.shell.variables import ALL_ARGUMENTS, cause_of
from moeconf.syntax.source import Source

_MOST_GUARDS = 32


def follow(
    source: Source,
    loader: Loader,
    variables: Mapping[str, str],
    arguments: Sequence[str],
    executables: Executables,
    unknown: frozenset[str] = frozenset(),
    is_launch: Callable[[Command], object] = bool,
) -> Script:
    """A script that stops for want of a variable is followed again, with that one unknown.

    `unknown` names some that are unknown from the start.
    """
    Budget().spend(len(source.text.split(maxsplit=MAX_NODES)), 0, None)
    attempts = _Attempts(source, loader, variables, arguments, executables)
    script, guards = attempts.make(frozenset(map(cause_of, unknown)))
    for _ in range(_MOST_GUARDS):
        suspects = guards.suspects()
        if any(is_launch(started.command) for started in script.started):
            # Only a failure of the whole script, straight after a test, may hide another launch.
            suspects = [each for each in suspects[:1] if script.stop and each == guards.tests[-1]]
        if not (further := attempts.past_the_stop(guards, suspects)):
            break
        script, guards = further
    return script


class _Attempts:
    def __init__(
        self,
        source: Source,
        loader: Loader,
        variables: Mapping[str, str],
        arguments: Sequence[str],
        executables: Executables,
    ) -> None:
        self.is_pasted = not is_script(source)
        self.source = without_prompts(source) if self.is_pasted else source
        self.path = os.path.abspath(source.path)
        self.text = tuple(Text.of_file(source.path, self.source.text).pieces)
        self.arguments = arguments
        steps = Steps()
        self.context = Context(
            variables, executables, steps, Disk(loader, self.path), Parsed(steps)
        )

    def past_the_stop(
        self, before: Guards, suspects: list[Suspects]
    ) -> tuple[Script, Guards] | None:
        """The first attempt that gets further once some of the suspects are filled in."""
        for group in suspects:
            with contextlib.suppress(Refusal):
                script, guards = self.make(before.required | group)
                if not guards.stop or not before.stop or guards.stop.tests > before.stop.tests:
                    return script, guards
        return None

    def make(self, required: Suspects) -> tuple[Script, Guards]:
        arguments = tuple(map(literal, self.arguments))
        if ALL_ARGUMENTS in required:
            arguments += (unknown_words("$@", None, (ALL_ARGUMENTS,)),)
        state, guards = State(arguments, literal(self.path)), Guards(required)
        shell = Interpreter(state, guards, self.context)
        try:
            jump = self._run(shell)
        except RecursionError:
            raise too_deep(shell.location) from None
        has_failed = isinstance(shell.state.status, int) and shell.state.status != 0
        stop = jump.location if jump and has_failed else None
        return Script(shell.started, list(guards.assumed), shell.not_followed, stop), guards

    def _run(self, shell: Interpreter) -> Jump | None:
        """Returns the `exit` that surely ends the script, if there is one."""
        ending = None
        try:
            if self.is_pasted and is_flag_list(self.source):
                shell.run_flags(self.source)
            else:
                shell.run_script(self.path, self.text, self.is_pasted)
        except Jump as jump:
            ending = jump
        shell.run_exit_traps()
        return ending
