"""Code from elsewhere: sourced files, `eval`, and command substitution."""

import functools
import os
import re

from moeconf.rules.files import BAD_SYNTAX, PAST_A_LIMIT
from moeconf.syntax.commands import Causes
from moeconf.syntax.limits import Refusal
from moeconf.syntax.shell.arithmetic import assigned_in
from moeconf.syntax.shell.arrays import as_array
from moeconf.syntax.shell.context import Context
from moeconf.syntax.shell.disk import MAX_FILES
from moeconf.syntax.shell.files import Absent
from moeconf.syntax.shell.guards import Guards
from moeconf.syntax.shell.results import Unread
from moeconf.syntax.shell.state import State
from moeconf.syntax.shell.statements import Statements
from moeconf.syntax.shell.streams import INPUT
from moeconf.syntax.shell.tokens import Expansion, Substitution, Token
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Status,
    Text,
    Value,
    causes_of,
    joined,
    literal,
    searchable,
    text_of,
    together,
    unknown,
)

# The files and commands with which well-known tools set themselves up.
_SETS_UP = re.compile(
    r"""(^|/)( (bin/)?activate | \.(bashrc|zshrc|profile|bash_profile) | etc/(bash\.)?bashrc
      | etc/profile(\.d/[^/]+)? | conda\.sh | setvars\.sh | spack/setup-env\.sh | init/(ba|z)?sh
      | \.(cargo|local/bin)/env | Ascend/.*/set_?env\.(sh|bash) )$""",
    re.X,
)
_PRINTS_A_SETUP = re.compile(
    r"(conda|mamba)\S* '?shell|pyenv (virtualenv-)?init|ssh-agent|modulecmd|spack (load|env)"
)
_CREDENTIALS = re.compile(r"(?i)(secret|credential|token|key)s?(\.\w+)?$")
_OF_A_LAUNCH = re.compile(r"--[A-Za-z]|\w\.\w++=|\.(py|sh)\b|\b(python[\d.]*|torchrun)\b")


class Includer(Statements):
    def __init__(self, state: State, guards: Guards, context: Context) -> None:
        super().__init__(state, guards, context)
        self.parsed = context.parsed
        self.not_followed: list[Unread] = []
        self.open_files: list[str] = []
        self.substitutions = 0
        """How many have run. The last one gives an assignment its status."""

    def is_given_flags(self, name: str) -> bool:
        return self.parsed.is_given_flags(name)

    def run_file(self, path: str, text: Value, pasted: bool = False) -> Status:
        if path in self.open_files and len(self.open_files) > MAX_FILES:
            message = f"{os.path.relpath(path)} includes itself, in a cycle"
            raise Refusal(PAST_A_LIMIT, message, self.location, "Remove this line.")
        self.open_files.append(path)
        self.sourced.append(unknown("$BASH_SOURCE", None) if HOLE in path else literal(path))
        try:
            lines = self.parsed.of_text(text, pasted)
            return self.run_lines(lines) if lines else 0
        finally:
            self.sourced.pop()
            self.open_files.pop()

    def evaluate(self, code: Value) -> Status:
        code = tuple(piece.in_mode("plain", self.location) for piece in code)
        with self.nested():
            self.spend(len(searchable(code)) / 25)
            try:
                lines = self.parsed.of_text(code)
            except Refusal as refusal:
                if refusal.diagnostic.code != BAD_SYNTAX.code:
                    raise
                causes = causes_of(code) or UNMODELLED
                text = text_of(unknown(" ".join(text_of(code).split()), None))
                self.pass_over(Unread(text, self.location, causes, True, fault=refusal.diagnostic))
                return causes
            return self.run_lines(lines) if lines else 0

    def pass_over_code(self, code: Value) -> Status:
        """Text that bash would run, and that is unknown."""
        is_harmless = _PRINTS_A_SETUP.search(text_of(code)) is not None
        self.pass_over(Unread(text_of(code), self.location, causes_of(code), True, is_harmless))
        return causes_of(code)

    def pass_over(self, unread: Unread, is_absent: bool = False) -> None:
        """Whatever the code may have set is unknown from here on."""
        self.not_followed.append(unread)
        if unread.is_harmless:
            return
        causes: Causes = unread.causes or UNMODELLED
        self.state.unread_files = together(self.state.unread_files + causes)
        self.streams.write_unknown()
        if not is_absent:
            self.forget("*", causes)
        elif not _CREDENTIALS.search(unread.what):
            # Like the user's environment, it is not taken to set what the script has defaults for.
            self.forget("*", causes, may_add=False, spared=self._parts_of_the_launch())

    def _parts_of_the_launch(self) -> set[str]:
        """The variables that hold flags, programs or the project's folders.

        Without them no launch would be found. As beside `$EXTRA`, the flags that are written are
        believed, and the check is partial.
        """
        names = set()
        for name, binding in self.state.variables.items():
            text = searchable(joined(as_array(binding).values()))
            self.spend(len(text) / 200)
            is_folder = text.startswith("/") and self.files.loader.is_folder(text)
            if is_folder or _OF_A_LAUNCH.search(text):
                names.add(name)
        return names

    def source(self, path: Value, arguments: list[Value]) -> Status:
        try:
            is_piped = searchable(path) == "/dev/stdin"
            text = self.streams.read_all() if is_piped else self.files.read(path, as_script=True)
        except NotKnown as error:
            is_harmless = _SETS_UP.search(text_of(path)) is not None
            is_printed = any(cause.kind in ("computed", "unmodelled") for cause in causes_of(path))
            is_absent = isinstance(error, Absent) and not (is_printed and searchable(path) == HOLE)
            causes = causes_of(path) if isinstance(error, Absent) else error.causes
            self.pass_over(
                Unread(text_of(path), self.location, causes, True, is_harmless), is_absent
            )
            return error.causes
        outer, was_sourcing = self.state.arguments, self.state.is_sourcing

        def restore(state: State) -> None:
            state.is_sourcing = was_sourcing
            if arguments and state.arguments == tuple(arguments):
                state.arguments = outer

        self.state.arguments, self.state.is_sourcing = tuple(arguments) or outer, True
        with self.nested(), self.landing("return"), self.undoing(restore):
            self.set_status(self.run_file(self.files.find(path), text))
        return self.state.status

    def substitute(self, what: Substitution, part: Expansion) -> Value:
        location, status, stop = self.location, self.state.status, self.guards.stop
        try:
            if what.direction:
                return self._process_substitution(what, part)
            self.substitutions += 1
            output = Text(self.captured(functools.partial(self._run_substituted, what)))
            status = self.state.status
            # Whether `$(<file)` runs in a subshell depends on the release of bash.
            if redirection := _only_a_redirection(what):
                for name in _assigned_by(redirection.text):
                    self.set(name, unknown(f"${name}", location))
        finally:
            self.location, self.state.status, self.guards.stop = location, status, stop
        value = output.slice(0, len(output.text.rstrip("\n")))
        if searchable(value).strip(HOLE) or not value or (len(value) == 1 and value[0].is_filled):
            return value
        among = value[0].among if len(value) == 1 else None
        return (unknown(part.text, part.location, causes_of(value))[0]._replace(among=among),)

    def _run_substituted(self, what: Substitution) -> None:
        state = self.state
        if state.options.get("errexit") and state.options.get("inherit_errexit") is not True:
            state.options = {
                **state.options,
                "errexit": state.options.get("inherit_errexit", False),
            }
        if redirection := _only_a_redirection(what):
            self.redirect([redirection])
            self.streams.write(text := self.streams.read_all())
            state.status = causes_of(text) or 0
        elif any(token.kind != "\n" for token in what.tokens):
            for line in self.parsed.of_tokens(what.tokens):
                self.run(line)
        else:
            state.status = 0

    def _process_substitution(self, what: Substitution, part: Expansion) -> Value:
        path = self.files.new_path(part.text[:50])
        run = functools.partial(self._run_substituted, what)
        if what.direction == "<":
            text = self.captured(run)
            if searchable(text) == HOLE:
                text = unknown(part.text, part.location, causes_of(text))
            self.files.write(self.files.key(path), text)
            return path
        with self.streams.scope():
            self.streams.keys[INPUT] = None
            self.isolated(run)
        return path


def _only_a_redirection(what: Substitution) -> Token | None:
    """That of `$(<file)`."""
    tokens = [token for token in what.tokens if token.kind != "\n"]
    return tokens[0] if len(tokens) == 1 and tokens[0].operator == "<" else None


def _assigned_by(word: str) -> list[str]:
    names = re.findall(r"\$\{(\w+):?=", word)
    for expression in re.findall(r"\$\(\((.*?)\)\)", word):
        names += assigned_in(expression)
    return names
