"""`test`, `[` and `[[`, with a third outcome for what cannot be known."""

import operator
import os
import re
import warnings

from moeconf.syntax.loader import Loader
from moeconf.syntax.shell.expansion import Expander
from moeconf.syntax.shell.patterns import matcher, without_classes
from moeconf.syntax.shell.values import (
    HOLE,
    NotKnown,
    Truth,
    Value,
    causes_of,
    known,
    literal,
    negated,
    searchable,
    text_of,
)

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}
_ON_FILES = {"-e": Loader.exists, "-f": Loader.is_file, "-d": Loader.is_folder, "-r": Loader.exists}
_MOST_BACKTRACKING = 10**6


def combined(one: Truth, other: Truth, decisive: bool) -> Truth:
    """`or` if True is the decisive outcome, and `and` if False is."""
    if one is decisive or other is decisive:
        return decisive
    causes = [cause for side in (one, other) if isinstance(side, tuple) for cause in side]
    return tuple(dict.fromkeys(causes))[:8] or not decisive


class Test:
    def __init__(self, shell: Expander, words: list[Value], extended: bool) -> None:
        self.shell, self.words, self.extended = shell, words[::-1], extended
        self.whole = (f"[ {' '.join(map(text_of, words))[:50]} ]",)

    def outcome(self) -> Truth:
        """What bash cannot parse is false, unless an unknown word may be the reason."""
        causes = causes_of(*self.words)
        try:
            truth = self._chain(True)
        except IndexError:
            return causes or False
        return (causes or False) if self.words else truth

    def _ahead(self, distance: int = 1) -> str | None:
        return searchable(self.words[-distance]) if len(self.words) >= distance else None

    def _chain(self, either: bool) -> Truth:
        signs = ("||", "-o") if either else ("&&", "-a")
        truth: Truth = not either
        while True:
            truth = combined(truth, self._chain(False) if either else self._term(), either)
            if self._ahead() not in signs:
                return truth
            self.words.pop()

    def _term(self) -> Truth:
        word = self.words.pop()
        text = searchable(word)
        try:
            if self._ahead() in _BINARY and len(self.words) > 1:
                return self._binary(word, text_of(self.words.pop()), self.words.pop())
            if text == "!" and self.words:
                return negated(self._term())
            if text == "(" and self.words:
                truth = self._chain(True)
                self.words.pop()
                return truth
            if re.fullmatch("-[a-zA-Z]", text) and self.words:
                return self._unary(text, self.words.pop())
            return self._unary("-n", word)
        except NotKnown as error:
            return error.causes

    def _unary(self, sign: str, word: Value) -> Truth:
        if sign in ("-n", "-z"):
            required = self.shell.required.intersection(causes_of(word))
            filled = bool(searchable(word).strip(HOLE) or required or known(word))
            return filled == (sign == "-n")
        if sign == "-v":
            if absent := self.shell.get(known(word)) is None:
                self.shell.assumed.append(known(word))
            return not absent
        if not known(word):
            return False
        # A file that is not here may well be on the cluster.
        path = os.path.join(known(self.shell.state.folder or ()), known(word))
        return (sign in _ON_FILES and _ON_FILES[sign](self.shell.loader, path)) or self.whole

    def _binary(self, left: Value, sign: str, right: Value) -> Truth:
        if causes := causes_of(left, right):
            return causes
        text, other = text_of(left), text_of(right)
        if sign in _NUMERIC and self.extended:
            return bool(_NUMERIC[sign](self.shell.calculate(left), self.shell.calculate(right)))
        if sign in _NUMERIC:
            numbers = all(re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", side) for side in (text, other))
            return numbers and bool(_NUMERIC[sign](int(text), int(other)))
        if sign in ("=", "==", "!="):
            equal = matcher(right, self.shell.steps)(text) if self.extended else text == other
            return equal == (sign != "!=")
        if sign in ("<", ">"):
            return text < other if sign == "<" else text > other
        return self._search(text, right) if sign == "=~" else self.whole

    def _search(self, text: str, pattern: Value) -> Truth:
        """A regular expression is tried only if it cannot backtrack for long."""
        texts = (re.escape(p.text) if p.mode == "quoted" else p.text for p in pattern)
        regex = without_classes("".join(texts))
        repeats, choices = (len(re.findall(signs, regex[:200])) for signs in ("[*+{]", "[?|]"))
        work = (len(text) + 1) ** (repeats + 1) * 2**choices
        if len(regex) > 200 or work > _MOST_BACKTRACKING or re.search(r"\)[*+{]|\d{4}\}", regex):
            return self.whole
        self.shell.steps.spend(5 + work / 2000, self.shell.location)
        try:
            with warnings.catch_warnings(action="error"):
                match = re.search(regex, text)
        except (re.error, Warning, OverflowError):
            return self.whole
        groups = (match[0], *match.groups("")) if match else ()
        self.shell.set("BASH_REMATCH", dict(enumerate(map(literal, groups))))
        return match is not None
