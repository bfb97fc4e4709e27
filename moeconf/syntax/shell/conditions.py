"""`test`, `[` and `[[`, with a third outcome for what cannot be known."""

import operator
import os
import re

from moeconf.syntax.commands import Cause
from moeconf.syntax.shell.arrays import as_array, element
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.files import Absent
from moeconf.syntax.shell.regexes import Regex
from moeconf.syntax.shell.values import (
    HOLE,
    UNMODELLED,
    NotKnown,
    Status,
    Truth,
    Value,
    causes_of,
    is_filled,
    known,
    literal,
    negated,
    searchable,
    status_of,
    text_of,
    together,
)
from moeconf.syntax.shell.variables import cause_of, name_and_subscript

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}
_KINDS = {"-e": ("file", "folder"), "-r": ("file", "folder"), "-f": ("file",), "-d": ("folder",)}
_INTEGER = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")
_SETTINGS_FILE = re.compile(r".*\.(sh|bash|env)|\.env.*")
_MALFORMED = 2


class _Malformed(Exception):
    """Bash reports an error, whatever stands around the faulty part."""


def combined(one: Truth, other: Truth, decisive: bool) -> Truth:
    """`or` if True is the decisive outcome, and `and` if False is."""
    if one is decisive or other is decisive:
        return decisive
    causes = [cause for side in (one, other) if isinstance(side, tuple) for cause in side]
    return together(causes) or not decisive


class Test:
    def __init__(self, shell: Expander, words: list[Value], extended: bool) -> None:
        """`extended` is for `[[`."""
        self.shell, self.words, self.extended = shell, words[::-1], extended
        self._is_needed = True
        """Not so once `&&` or `||` has settled the outcome."""

    def status(self) -> Status:
        causes = causes_of(*self.words)
        if not self.words:
            return 1
        try:
            truth = self._chain(either=True)
        except (IndexError, _Malformed):
            return causes or _MALFORMED
        return (causes or _MALFORMED) if self.words else status_of(truth)

    def _ahead(self) -> str | None:
        return searchable(self.words[-1]) if self.words else None

    def _chain(self, either: bool) -> Truth:
        signs = ("||", "-o") if either else ("&&", "-a")
        was_needed = self._is_needed
        truth: Truth = not either
        while True:
            term = self._chain(either=False) if either else self._term()
            truth = combined(truth, term, decisive=either)
            if self._ahead() not in signs:
                self._is_needed = was_needed
                return truth
            self.words.pop()
            if truth is either and self.extended:
                self._is_needed = False

    def _term(self) -> Truth:
        word = self.words.pop()
        text = searchable(word)
        is_sign = not self.extended or all(piece.mode == "plain" for piece in word)
        try:
            if self._ahead() in _BINARY and len(self.words) > 1:
                sign, right = text_of(self.words.pop()), self.words.pop()
                return self._is_needed and self._binary(word, sign, right)
            if is_sign and text == "!" and self.words:
                return negated(self._term())
            if is_sign and text == "(" and self.words:
                truth = self._chain(either=True)
                self.words.pop()
                return truth
            if is_sign and re.fullmatch("-[a-zA-Z]", text) and self.words:
                operand = self.words.pop()
                return self._is_needed and self._unary(text, operand)
            return self._unary("-n", word)
        except NotKnown as error:
            return error.causes

    def _unary(self, sign: str, word: Value) -> Truth:
        if sign in ("-n", "-z"):
            return (is_filled(word) or bool(known(word))) == (sign == "-n")
        if sign == "-v":
            return self._is_set(known(word))
        if not searchable(word):
            return False
        if sign == "-s" and self._kind(word) == "file":
            return self._unary("-n", self.shell.files.read(word))
        if sign not in (*_KINDS, "-s"):
            raise NotKnown
        return self._kind(word) in _KINDS.get(sign, ("folder",))

    def _is_set(self, reference: str) -> bool:
        name, subscript = name_and_subscript(reference)
        binding = self.shell.get(name)
        array = as_array(binding)
        value = element(array, self.shell.key(name, subscript or literal(0), array))
        if binding is None and name not in self.shell.state.variables:
            self.shell.guards.assume(cause_of(name))
        if value is not None and not is_filled(value):
            known(value)
        return value is not None

    def _kind(self, path: Value) -> str:
        """A settings file that the script's own project lacks is an optional one."""
        files = self.shell.files
        try:
            return files.kind(path)
        except Absent:
            key = files.key(path)
            folder, name = os.path.split(key)
            is_optional = _SETTINGS_FILE.fullmatch(name) and files.disk.is_in_project(key)
            if HOLE in key:
                raise
            if not is_optional or not files.loader.is_folder(folder) or files.find(path) != key:
                raise
            if Cause("file", key) in self.shell.guards.required:
                raise
            self.shell.guards.assume(Cause("file", key))
            return "removed"

    def _binary(self, left: Value, sign: str, right: Value) -> Truth:
        if sign == "=~":
            return self._search(left, right)
        if sign in _NUMERIC and self.extended:
            return bool(_NUMERIC[sign](self.shell.calculate(left), self.shell.calculate(right)))
        sides = searchable(left), searchable(right)
        is_one_filled = "" in sides and HOLE in "".join(sides) and is_filled(left + right)
        if sign in ("=", "==", "!=") and is_one_filled:
            return sign == "!="
        if causes := causes_of(left, right):
            return causes
        text, other = sides
        if sign in _NUMERIC:
            if not all(map(_INTEGER.fullmatch, sides)):
                raise _Malformed
            return bool(_NUMERIC[sign](int(text), int(other)))
        if sign in ("=", "==", "!="):
            equal = self.shell.patterns().matcher(right)(text) if self.extended else text == other
            return equal == (sign != "!=")
        is_same_in_any_locale = (text < other) == (text.lower() < other.lower())
        if sign not in ("<", ">") or not is_same_in_any_locale:
            raise NotKnown
        return text < other if sign == "<" else text > other

    def _search(self, subject: Value, pattern: Value) -> Truth:
        shell = self.shell
        try:
            text = known(subject)
            known(pattern)
            written = "".join(re.escape(p.text) if p.mode == "quoted" else p.text for p in pattern)
            ignores_case = shell.state.is_on("nocasematch")
            regex = Regex(written, shell.steps, extended=True, ignores_case=ignores_case)
            match = regex.search(text)
        except NotKnown as error:
            shell.set("BASH_REMATCH", shell.unknown_array("BASH_REMATCH", error.causes))
            raise
        groups = (match[0], *match.groups("")) if match else ()
        if groups and not regex.is_longest:
            shell.set("BASH_REMATCH", shell.unknown_array("BASH_REMATCH", UNMODELLED))
        else:
            shell.set("BASH_REMATCH", dict(enumerate(map(literal, groups))))
        return match is not None
