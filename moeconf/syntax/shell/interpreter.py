"""Simple commands: assignments, redirections, and which kind of command a name stands for."""

import fnmatch
import functools
import itertools
import re

from moeconf.syntax.commands import Cause, Command
from moeconf.syntax.shell import assignments, cuts
from moeconf.syntax.shell.arrays import Binding
from moeconf.syntax.shell.assignments import ASSIGNMENT, DECLARATIONS, Assignment
from moeconf.syntax.shell.builtins import BUILTINS
from moeconf.syntax.shell.conditions import Test
from moeconf.syntax.shell.control import Jump
from moeconf.syntax.shell.launchers import command_among, launcher_name
from moeconf.syntax.shell.programs import Starter
from moeconf.syntax.shell.results import Started, word_of
from moeconf.syntax.shell.state import EXPORTED, Either, Function, State
from moeconf.syntax.shell.streams import ERRORS, OUTPUT
from moeconf.syntax.shell.tokens import Scanner, Token
from moeconf.syntax.shell.utilities import UTILITIES, Utility
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Piece,
    Status,
    Text,
    Truth,
    Value,
    causes_of,
    joined,
    literal,
    searchable,
    status_of,
    text_of,
    unknown,
)
from moeconf.syntax.source import Source

_PASSES_ARGUMENTS = re.compile(r"\$\{?[@*]")
_FINDS_A_PROGRAM = re.compile(r"command -v|which |(?i:python)")
_WRITE_FILES = ("rm", "cp", "touch", "tee", "sed", "awk")
"""The utilities that may change a file where their use is not followed."""
_OTHER_BUILTINS = {
    *("echo", "pwd", "test", "[", "source", ".", "eval", "exec", "builtin", "kill", "help"),
    *("exit", "logout", "return", "break", "continue", "bg", "fg"),
}
_NEEDS_A_CHILD = re.compile(r"0?<(?!<)|\{")
"""The redirections for which bash starts a child even without a command."""


class Interpreter(Starter):
    """Follows a script's commands, and collects the programs that it would start."""

    _previous: Started | None = None
    """What the last command started, which the next may be a severed part of."""
    _follows_assignments = False
    _passes_arguments = False
    """The current command hands on arguments of which the user may have given too few."""
    _aliases_in_use: tuple[str, ...] = ()

    def run_flags(self, source: Source) -> None:
        """A bare list of flags, in which a line break is only a space."""
        tokens = Scanner(Text.of_file(source.path, source.text), self.steps, pasted=True).tokens()
        written = list(itertools.takewhile(lambda token: token.kind not in ("|", "|&"), tokens))
        cuts.refuse_escaped_blank(written)
        written = [token for token in written if token.kind == "word"]
        words = [word for token in written for word in self.split(self.pieces(token.parts))]
        command = Command("", list(map(word_of, words)))
        self.started.append(Started(command, cuts.faults_in(written, None), words))

    def command(self, tokens: list[Token]) -> Status:
        previous, self._previous = self._previous, None
        follows_assignments, self._follows_assignments = self._follows_assignments, False
        first = tokens[0]
        redirections = [token for token in tokens if token.operator]
        if first.kind in ("((", "[["):
            with self.streams.scope():
                self.redirect(redirections)
                return self._test(first)
        written = [token for token in tokens if token.kind == "word"]
        prefix = list(itertools.takewhile(lambda token: ASSIGNMENT.match(token.text), written))
        written = written[len(prefix) :]
        if not written:
            self._follows_assignments = True
            cuts.report_severed(previous, first, None)
            return self._assign(prefix, redirections)
        if written[0].text in DECLARATIONS:
            declared = assignments.declaration_words(self, written[1:])
            with self.streams.scope():
                self.redirect(redirections)
                return self._declare(written[0].text, declared)
        blanks = len(self.guards.blanks)
        words = self._words(written)
        if written[0].text in ("[", "test"):
            self.guards.end_test(blanks)
        if not words:
            return self._assign(prefix, redirections)
        if cuts.report_severed(previous, first, words[0]):
            self._previous = previous
            return UNMODELLED
        before = len(self.started)
        try:
            return self._run_words(prefix, written, words, redirections)
        finally:
            self._previous = self.started[-1] if len(self.started) > before else None
            if self._previous:
                faults = cuts.faults_in(written, first if follows_assignments else None)
                self._previous.findings += faults

    def _test(self, token: Token) -> Status:
        blanks = len(self.guards.blanks)
        if token.kind == "((":
            status = status_of(self.is_nonzero(self.value(token.parts)))
        else:
            words = [self.value(each.parts, asks) for each, asks in _tested(token.inner or [])]
            status = Test(self, words, extended=True).status()
        self.guards.end_test(blanks)
        return status

    def _words(self, written: list[Token]) -> list[Value]:
        if written[0].text in ("[", "test"):
            pairs = _tested(written)
            return [word for token, asks in pairs for word in self.fields(token.parts, asks)]
        return [word for token in written for word in self.fields(token.parts)]

    def _assign(self, tokens: list[Token], redirections: list[Token]) -> Status:
        substitutions = self.substitutions
        for token in tokens:
            assignments.assign(self, assignments.expanded(self, token))
        if redirections:
            in_child = any(_NEEDS_A_CHILD.match(token.operator) for token in redirections)
            with self.streams.scope():
                self.redirect(redirections, in_child)
        return self.state.status if self.substitutions > substitutions else 0

    def _declare(self, command: str, words: list[Assignment]) -> Status:
        try:
            return assignments.declare(self, command, words)
        except NotKnown as error:
            self.streams.write_unknown(error.causes)
            return error.causes

    def _run_words(
        self,
        prefix: list[Token],
        written: list[Token],
        words: list[Value],
        redirections: list[Token],
    ) -> Status:
        if written[0].text == "exec" and len(words) == 1:
            self._redirect_for_good(redirections)
            return 0
        if not prefix and not redirections:
            return self._run_written(written, words)
        hidden = {name: self.state.saved(name) for name in map(assignments.name_in, prefix)}

        given: dict[str, Binding] = {}

        def restore(state: State) -> None:
            """Whether an assignment by the command itself outlasts it depends on how it is made."""
            changed = [name for name, value in given.items() if state.variables.get(name) != value]
            state.restore(hidden)
            for name in changed:
                state.variables[name] = unknown(f"${name}", None, (Cause("computed", name),))

        with self.streams.scope(), self.undoing(restore):
            self._assign(prefix, [])
            for name in hidden:
                self.state.give(name, EXPORTED)
                given[name] = self.state.variables.get(name)
            # The redirections come next, but do not see those assignments.
            for_the_command = {name: self.state.saved(name) for name in hidden}
            self.state.restore(hidden)
            self.redirect(redirections, self._runs_in_a_child(words))
            hidden.update({name: self.state.saved(name) for name in hidden})
            self.state.restore(for_the_command)
            return self._run_written(written, words)

    def _runs_in_a_child(self, words: list[Value]) -> Truth:
        name = searchable(words[0])
        function = self.state.functions.get(name)
        is_alias = any(alias == name for alias, _ in self.state.aliases)
        if HOLE in name or is_alias or isinstance(function, Either) or name == "command":
            return UNMODELLED
        return not (function or name in BUILTINS or name in DECLARATIONS or name in _OTHER_BUILTINS)

    def _redirect_for_good(self, redirections: list[Token]) -> None:
        """Descriptors are not kept for each way through a script, so under doubt they are lost."""
        before = dict(self.streams.keys)
        self.redirect(redirections)
        for descriptor, key in list(self.streams.keys.items()):
            if self.doubts and key != before.get(descriptor):
                for lost in filter(None, (key, before.get(descriptor))):
                    self.files.write(lost, unknown("$(...)", self.location, self.doubts))
                self.streams.keys[descriptor] = None

    def _run_written(self, written: list[Token], words: list[Value]) -> Status:
        self.location = written[0].location
        self._passes_arguments = self.state.may_lack_arguments and any(
            _PASSES_ARGUMENTS.search(token.text) for token in written
        )
        name = written[0].text
        if HOLE in name and self._is_unknown_code(written[0], words):
            return self.pass_over_code(words[0])
        aliases = [text for alias, text in self.state.aliases if alias == name]
        if (
            aliases
            and self.state.options.get("expand_aliases")
            and name not in self._aliases_in_use
        ):
            ways = [functools.partial(self._run_alias, text, written) for text in aliases]
            return self.each_way(UNMODELLED, [*ways, functools.partial(self._dispatch, words)])
        return self._dispatch(words)

    def _is_unknown_code(self, first: Token, words: list[Value]) -> bool:
        """Whether text that is evaluated has an unknown part where a command should start."""
        is_unquoted = any(
            isinstance(p, Piece) and p.unknown and p.mode == "plain" for p in first.parts
        )
        is_path = "/" in first.text.rpartition(HOLE)[2].partition("=")[0]
        return is_unquoted and not is_path and not command_among(words, self.executables)

    def _run_alias(self, text: Value, written: list[Token]) -> Status:
        in_use = self._aliases_in_use
        self._aliases_in_use += (written[0].text,)
        try:
            return self.evaluate(joined([text, *(token.as_written() for token in written[1:])]))
        finally:
            self._aliases_in_use = in_use

    def _dispatch(self, words: list[Value]) -> Status:
        name = searchable(words[0])
        if name in self.state.functions:
            return self._call(self.state.functions[name], words)
        if HOLE in name and not command_among(words, self.executables):
            return self._run_unknown_command(words)
        return self._run_command(words)

    def _call(self, function: Function | Either | None, words: list[Value]) -> Status:
        if function is None:
            return self._run_command(words)
        if isinstance(function, Function):
            return self.call(function, words[1:], self._passes_arguments)
        ways = [
            functools.partial(self._call, each, words) for each in (function.one, function.other)
        ]
        return self.each_way(function.causes, list(ways))

    def _run_unknown_command(self, words: list[Value]) -> Status:
        """It may be any function whose name fits, or a declaration."""
        name, causes = searchable(words[0]), causes_of(words[0])
        for match in filter(None, map(ASSIGNMENT.match, map(searchable, words[1:2]))):
            self.forget(match[1], causes, may_add=False)
        is_from_outside = all(cause.kind == "variable" for cause in causes)
        is_a_program = name == HOLE and (
            is_from_outside or _FINDS_A_PROGRAM.search(text_of(words[0]))
        )
        functions = self.state.functions
        names = [] if is_a_program else fnmatch.filter(functions, name.replace(HOLE, "*"))
        ways = [
            functools.partial(self._may_call, functions[each], words)
            for each in names
            if not any(functions[each] is running for running in self.running)
        ]
        return self.each_way(causes, [*ways, functools.partial(self.start, words)])

    def _may_call(self, function: Function | Either, words: list[Value]) -> Status:
        """What it would start counts only if the script plainly chooses among its functions."""
        programs = len(self.started)
        is_chosen = searchable(words[0]) != HOLE or causes_of(words[0])[0].kind == "argument"
        try:
            return self._call(function, words)
        finally:
            if not is_chosen:
                del self.started[programs:]

    def _run_command(self, words: list[Value]) -> Status:
        """A builtin or a program, but no function."""
        name, arguments = searchable(words[0]), words[1:]
        if name in ("command", "builtin") and arguments:
            option = searchable(arguments[0])
            if option in ("-v", "-V"):
                return BUILTINS["type"](self, arguments)
            rest = arguments[1:] if option in ("-p", "--") else arguments
            return self._run_command(rest) if rest else 0
        if name in ("exit", "logout", "return", "break", "continue"):
            return self._jump(name, arguments)
        if name in ("[", "test"):
            is_closed = name == "test" or searchable(words[-1]) == "]"
            tested = arguments if name == "test" else arguments[:-1]
            return (
                Test(self, tested, extended=False).status() if is_closed else causes_of(*words) or 2
            )
        if name in ("source", ".") and arguments:
            return self.source(arguments[0], arguments[1:])
        if name == "eval":
            has_dashes = bool(arguments) and searchable(arguments[0]) == "--"
            return self.evaluate(joined(arguments[1:] if has_dashes else arguments))
        if name in DECLARATIONS:
            return self._declare(name, list(map(Assignment, arguments)))
        if name == "exec" and arguments:
            self.set_status(self._run_program(words))
            raise Jump("exit", self.location)
        if name not in BUILTINS:
            return self._run_program(words)
        try:
            return BUILTINS[name](self, arguments)
        except NotKnown as error:
            self.streams.write_unknown(error.causes)
            return error.causes

    def _run_program(self, words: list[Value]) -> Status:
        name = re.sub("^(/usr)?/bin/", "", searchable(words[0]))
        if name == "xargs":
            return self._xargs(words)
        if not (utility := _utility(name)):
            return self.start(words, self._passes_arguments)
        try:
            return utility(self, words[1:])
        except NotKnown as error:
            if name in _WRITE_FILES and _may_write(name, words):
                self.note_changes(name, words[1:])
            if name not in UTILITIES:
                self.streams.lose_input()
            self.streams.write_unknown(error.causes)
            return error.causes

    def _xargs(self, words: list[Value]) -> Status:
        from moeconf.syntax.shell import xargs

        try:
            commands = xargs.commands(self, words[1:])
        except NotKnown:
            return self.start(words)
        if any(causes_of(*command[1:]) for command in commands) and commands[0][1:]:
            self.streams.write_unknown()
            with self.streams.scope():
                self.streams.keys[OUTPUT] = self.streams.keys[ERRORS] = None
                for command in commands:
                    self._run_program(command)
            return UNMODELLED
        statuses = [self._run_program(command) for command in commands]
        return 0 if all(status == 0 for status in statuses) else UNMODELLED

    def _jump(self, name: str, arguments: list[Value]) -> Status:
        text = searchable(arguments[0]) if arguments else ""
        if name in ("break", "continue"):
            self.state.status = 0
            levels = int(text) if re.fullmatch("[1-9][0-9]?", text) else 1
            if not self.loops:
                return 0
            raise Jump(
                "break" if name == "break" else "continue", self.location, min(levels, self.loops)
            )
        if name == "return" and not self.state.calls and not self.state.is_sourcing:
            return 2  # there is nothing to return from
        if re.fullmatch("-?[0-9]{1,18}", text):
            self.state.status = int(text) % 256
        elif arguments:
            self.state.status = causes_of(arguments[0]) or 2
        if name != "return" or self.state.status != 0:
            self.guards.stop_at(self.location)
        raise Jump("return" if name == "return" else "exit", self.location)


def _utility(name: str) -> Utility | None:
    if name in UTILITIES or launcher_name([literal(name)]):
        return UTILITIES.get(name)
    from moeconf.syntax.shell.filters import FILTERS  # many scripts need none

    return FILTERS.get(name)


def _may_write(name: str, words: list[Value]) -> bool:
    texts = list(map(searchable, words[1:]))
    if name == "sed":
        return any(re.match("-[A-Za-z]*i|--in-place", text) for text in texts)
    return name != "awk" or any(">" in text or text == "inplace" for text in texts)


def _tested(tokens: list[Token]) -> list[tuple[Token, bool]]:
    """Each word of a test, and whether it is only asked to be empty or not."""
    texts = ["", *(token.text for token in tokens), "", ""]
    asks = [texts[i] in ("-z", "-n") or texts[i + 3] in ('""', "''") for i in range(len(tokens))]
    return list(zip(tokens, asks, strict=True))
