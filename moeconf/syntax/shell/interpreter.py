"""Follow a script's commands, and collect the programs that it would start. Nothing is run."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from moeconf.diagnostics import Diagnostic, Location
from moeconf.rules.files import PAST_A_LIMIT
from moeconf.syntax.commands import SCRIPT_SUFFIXES, Command, Word
from moeconf.syntax.limits import MAX_BYTES, Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.shell import builtins, cuts, launchers
from moeconf.syntax.shell.builtins import ASSIGNMENT, BUILTINS, DECLARATIONS
from moeconf.syntax.shell.conditions import Test
from moeconf.syntax.shell.control import OUTPUT, Control, Jump
from moeconf.syntax.shell.expansion import stands_for_many
from moeconf.syntax.shell.launchers import SHELLS, ShellLaunch
from moeconf.syntax.shell.state import State, Steps
from moeconf.syntax.shell.syntax import parse
from moeconf.syntax.shell.tokens import Scanner, Token
from moeconf.syntax.shell.utilities import UTILITIES
from moeconf.syntax.shell.values import (
    Causes,
    NotKnown,
    Piece,
    Text,
    Truth,
    Value,
    causes_of,
    joined,
    known,
    literal,
    location_of,
    searchable,
    text_of,
    unknown,
)
from moeconf.syntax.source import Source

MAX_FILES = 32
_JUMPS = ("exit", "return", "break", "continue")
_SBATCH = re.compile(r"^#SBATCH[ \t]++([^#\n]*+)", re.M)


@dataclasses.dataclass
class Started:
    """A program that the script starts."""

    command: Command
    doubts: Causes
    """What decides whether it is started at all."""
    findings: list[Diagnostic]
    words: list[Value]
    """The command's words, with the place of each piece of them."""


class Unread(NamedTuple):
    """A file or a text that the script would run, and that could not be followed."""

    what: str
    location: Location | None
    causes: Causes
    sourced: bool


def word_of(value: Value) -> Word:
    among = [piece.among for piece in value if piece.unknown]
    word = Word(text_of(value), location_of(value), causes_of(value), stands_for_many(value))
    return word._replace(among=among[0]) if word.splits and len(among) == 1 else word


class Interpreter(Control):
    def __init__(
        self,
        state: State,
        steps: Steps,
        named: Mapping[str, str],
        loader: Loader,
        executables: launchers.Executables,
    ) -> None:
        super().__init__(state, steps, named, loader)
        self.started: list[Started] = []
        self.not_followed: list[Unread] = []
        self._around = ShellLaunch([], {}, {}, executables)
        """What the launchers of the current shell have said."""
        self._previous: list[Started] = []
        """What the last command started, which the next may be a severed part of."""
        self._assignments: list[Token] = []
        self._open: list[str] = []
        self._included: set[str] = set()

    def run_flags(self, source: Source) -> None:
        """A bare list of flags, in which a line break is only a space."""
        tokens = Scanner(Text.of_file(source.path, source.text), self.steps, pasted=True).tokens()
        written = list(itertools.takewhile(lambda token: token.kind not in ("|", "|&"), tokens))
        cuts.refuse_escaped_blank(written)
        written = [token for token in written if token.kind == "word"]
        fields = (self.split(self.pieces(token.parts)) for token in written)
        words = list(itertools.chain(*fields))
        command = Command("", list(map(word_of, words)))
        self.started.append(Started(command, (), cuts.faults_in(written, None), words))

    def run_file(self, source: Source, batch: bool = True, pasted: bool = False) -> None:
        text, real = Text.of_file(source.path, source.text), os.path.realpath(source.path)
        if real in self._open and len(self._open) > MAX_FILES:
            message = f"{source.path} includes itself, in a cycle"
            raise Refusal(PAST_A_LIMIT, message, self.location, "Remove this line.")
        if batch:
            self._read_batch_options(text)
        self._open.append(real)
        self.files.append(literal(os.path.abspath(source.path)))
        try:
            with self.landing("return"):
                self.run(parse(Scanner(text, self.steps, pasted).tokens()))
        finally:
            self.files.pop()
            self._open.pop()

    def _read_batch_options(self, text: Text) -> None:
        lines = joined(text.slice(*line.span(1)) for line in _SBATCH.finditer(text.text))
        words = self.split([piece._replace(mode="expanded") for piece in lines])
        options: launchers.Options = {}
        while words:
            self.steps.spend(len(words) / 10, self.location)
            more, words, _ = launchers.take_options(
                words, launchers.Launcher(), self._around.executables
            )
            options, words = options | more, words[1:]
        self._around = dataclasses.replace(self._around, slurm=options | self._around.slurm)
        for name, value in launchers.slurm_variables(self._around.slurm).items():
            if name not in self.named:
                self.set(name, value)
                self.state.exported |= {name}

    def command(self, tokens: list[Token]) -> Truth:
        previous, self._previous = self._previous, []
        severed, self._assignments = self._assignments, []
        first = tokens[0]
        if first.kind == "((":
            return self.is_nonzero(self.value(first.parts))
        if first.kind == "[[":
            words = [
                self.value(token.parts, is_tested)
                for token, is_tested in _tested(first.inner or [])
            ]
            return Test(self, words, extended=True).outcome()
        words_written = [token for token in tokens if token.kind == "word"]
        count = next((i for i, t in enumerate(words_written) if not ASSIGNMENT.match(t.text)), None)
        if count is None:
            self.state.status = self.state.status if "$?" in first.text else True
            for token in words_written:
                builtins.assign(self, token)
            self._assignments = words_written
            cuts.report_severed(previous, first, None)
            return self.state.status
        assignments, written = words_written[:count], words_written[count:]
        if written[0].text in DECLARATIONS:
            builtins.declare_all(self, written[0].text, written[1:])
            return True
        testing = written[0].text in ("[", "test")
        pairs = _tested(written) if testing else [(token, False) for token in written]
        words = [field for token, tested in pairs for field in self.fields(token.parts, tested)]
        if cuts.report_severed(previous, first, words[0] if words else None):
            self._previous = previous
            return False
        names = [re.split(r"\W", token.text)[0] for token in assignments]
        hidden = {name: self.state.variables.get(name, ...) for name in names}
        exported, outer_input, before = self.state.exported, self.input, len(self.started)
        for token in assignments:
            builtins.assign(self, token)
        self.state.exported = exported.union(names) if names else exported
        for token in tokens:
            if token.kind == "input":
                self.input = self.value(token.parts)
        self.location = written[0].location
        try:
            return self._redirected(tokens, words) if words else True
        finally:
            self.restore(hidden)
            self.state.exported -= hidden.keys() - exported
            self.input, self._previous = outer_input, self.started[before:][-1:]
            for started in self._previous:
                started.findings += cuts.faults_in(written, first if severed else None)

    def _redirected(self, tokens: list[Token], words: list[Value]) -> Truth:
        silenced = any(
            token.kind == "redirect" and re.match("[1&]?>", token.text) for token in tokens
        )
        output = self.state.variables.get(OUTPUT)
        status = self._dispatch(words)
        if silenced and output is not None:
            self.state.variables[OUTPUT] = output
        return status

    def _dispatch(self, words: list[Value]) -> Truth:
        name, arguments = searchable(words[0]), words[1:]
        if name in self.state.functions:
            return self.call(self.state.functions[name], arguments)
        if name in ("command", "builtin") and arguments and searchable(arguments[0])[:1] != "-":
            name, arguments, words = searchable(arguments[0]), arguments[1:], arguments
        if name in _JUMPS:
            raise self._jump(name, arguments)
        if name in ("[", "test"):
            return Test(self, arguments[: -1 if name == "[" else None], extended=False).outcome()
        if name in ("source", ".") and arguments:
            return self._source(arguments[0], arguments[1:])
        if name == "eval":
            return self._evaluate(joined(arguments))
        if name == "printf" and arguments[1:] and searchable(arguments[0]) == "-v":
            return builtins.print_to_variable(self, arguments[1:])
        try:
            if name in BUILTINS:
                return BUILTINS[name](self, arguments, self.input)
            if name in UTILITIES:
                if OUTPUT in self.state.variables:
                    self.write(UTILITIES[name](self, arguments, self.input))
                return True
        except NotKnown as error:
            self.write(unknown(f"$({name})", self.location, error.causes))
            return error.causes or (name,)
        self._start(words)
        if name == "exec" and arguments:
            raise Jump("exit", self.location)
        self.write(unknown("$(...)", self.location, (OUTPUT,)))
        return (f"the outcome of {text_of(words[0])[:40]}",)

    def _jump(self, kind: str, arguments: list[Value]) -> Jump:
        text = searchable(arguments[0]) if arguments else ""
        if kind in ("break", "continue"):
            return Jump(kind, self.location, int(text) if re.fullmatch("[1-9]", text) else 1)
        if arguments:
            self.state.status = causes_of(arguments[0]) or text == "0"
        return Jump(kind, self.location, failed=self.state.status is False)

    def _evaluate(self, code: Value) -> Truth:
        text = Text(piece._replace(location=piece.location or self.location) for piece in code)
        if text.text.strip() == "\0":
            self.not_followed.append(Unread(text_of(code), self.location, causes_of(code), True))
        with self.nested():
            self.steps.spend(5 + len(text.text) / 20, self.location)
            return self.run(parse(Scanner(text, self.steps).tokens()))

    def _source(self, path: Value, arguments: list[Value]) -> Truth:
        if (source := self._include(path, sourced=True)) is None:
            self.unread = causes_of(path) or (f"the file {text_of(path)}",)
            return True
        outer = self.state.arguments
        self.state.arguments = tuple(arguments) or outer
        with self.nested():
            self.run_file(source, batch=False)
        if arguments:
            self.state.arguments = outer
        return self.state.status

    def _include(self, path: Value, sourced: bool) -> Source | None:
        try:
            found = next(filter(self.loader.is_file, self._candidates(known(path))), None)
        except NotKnown:
            found = None
        if found is None:
            self.not_followed.append(Unread(text_of(path), self.location, causes_of(path), sourced))
            return None
        found = os.path.normpath(found)
        self._included.add(found)
        if len(self._included) > MAX_FILES:
            message = f"the script includes more than the limit of {MAX_FILES} files"
            raise Refusal(PAST_A_LIMIT, message, self.location)
        sources = self.loader.sources
        source = self.loader.read(
            found if os.path.isabs(next(iter(sources), "")) else os.path.relpath(found)
        )
        if sum(len(each.text) for each in sources.values()) > MAX_BYTES:
            message = "the script and its files are larger than the limit of 2 MiB"
            raise Refusal(PAST_A_LIMIT, message, self.location)
        self.steps.spend(5 + len(source.text) / 100, self.location)
        return source

    def _candidates(self, path: str) -> list[str]:
        """Scripts are started from here, from their own folder, or from a project's root above."""
        if os.path.isabs(path):
            return [path]
        if self.state.folder:
            return [os.path.join(known(self.state.folder), path)]
        folders = [Path.cwd(), *Path(text_of(self.files[0])).parents]
        return [os.path.join(folder, path) for folder in folders]

    def _start(self, words: list[Value]) -> None:
        state = self.state
        self.steps.spend(len(state.exported) / 20 + len(words) / 10, self.location)
        names = [name for name in state.variables if name in state.exported or self.inherited(name)]
        variables = {name: literal(text) for name, text in self.named.items()}
        for name in (*names, *state.variables.keys() & self.named.keys()):
            value = state.variables[name]
            variables[name] = value if isinstance(value, tuple) else ()
        launch = launchers.unwrap(
            dataclasses.replace(self._around, words=words, variables=variables)
        )
        if not launch.words and launch.launchers[-1:] == ("sbatch",):
            wrapped = [literal("-c"), launch.slurm["wrap"]] if "wrap" in launch.slurm else []
            launch.words = [literal("bash"), *wrapped]
        if not launch.words:
            return
        if launch.name in SHELLS or launch.name.endswith(SCRIPT_SUFFIXES):
            self.isolated(functools.partial(self._run_shell, launch))
            return
        gpus = launch.gpus
        if not {*launch.launchers} & launchers.COUNTING:
            gpus = gpus or launchers.slurm_gpus(launch.slurm)
        texts = {
            name: text_of(value)
            for name, value in launch.variables.items()
            if not causes_of(value) and state.variables.get(name, ()) is not None
        }
        assigned = {name for name, value in state.variables.items() if value is not None}
        assigned |= {name for name, value in launch.variables.items() if causes_of(value)}
        assigned |= launch.named_in_options | launchers.variables_set_in(launch.slurm.values())
        command = Command(
            text_of(launch.words[0]),
            list(map(word_of, launch.words[1:])),
            self.location,
            texts,
            word_of(gpus) if gpus else None,
            text_of(state.folder) if state.folder and not causes_of(state.folder) else None,
            unknown_variables=frozenset(assigned - texts.keys()),
        )
        self.started.append(Started(command, self.doubts, [], launch.words[1:]))

    def _run_shell(self, launch: ShellLaunch) -> None:
        """A new shell sees only the exported variables."""
        words, options = launch.words[launch.name in SHELLS :], ""
        while launch.name in SHELLS and words and re.match("[-+]", text := searchable(words[0])):
            options += "" if text.startswith("--") else text
            words = words[2 if text.endswith("o") else 1 :]
        outer = self.state
        self.state = State(tuple(words[1:]), words[0] if words else (), outer.folder)
        self.state.variables = {**launch.variables}
        self.state.exported, self.state.functions = frozenset(launch.variables), outer.functions
        around, self._around = self._around, launch
        try:
            if "c" in options and words:
                self.state.script, self.state.arguments = (*words[1:2], ())[0], tuple(words[2:])
                self._evaluate(words[0])
            elif not words and self.input:
                self._read_batch_options(Text(self.input))
                self._evaluate(self.input)
            elif words and (source := self._include(words[0], sourced=False)):
                self.state.script = literal(os.path.abspath(source.path))
                self.run_file(source, batch="sbatch" in launch.launchers)
            elif inner := launchers.command_among(words[1:], launch.executables):
                self.not_followed.pop()  # a wrapper that is elsewhere, such as one that binds CPUs
                self._start(inner)
        finally:
            self._around = around
            self.state.status = ("the outcome of a script",)
            if isinstance(output := outer.variables.get(OUTPUT), tuple):
                self.state.variables[OUTPUT] = (*output, Piece("$(...)", None, (OUTPUT,)))


def _tested(tokens: list[Token]) -> list[tuple[Token, bool]]:
    """Each word of a test, and whether it is only asked to be empty or not."""
    texts = ["", *(token.text for token in tokens), "", ""]
    asks = [texts[i] in ("-z", "-n") or texts[i + 3] in ('""', "''") for i in range(len(tokens))]
    return list(zip(tokens, asks, strict=True))
