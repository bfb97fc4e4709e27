"""Hydra's overrides on a command line: `key=value`, `+key=value`, `++key=value` and `~key`."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

from moeconf.config.plain import shorten, show
from moeconf.diagnostics import Location
from moeconf.gaps import Gap, Missing
from moeconf.rules.declare import Rule
from moeconf.rules.hydra import ABSENT_KEY, BAD_OVERRIDE, BAD_VALUE, PRESENT_KEY
from moeconf.syntax.commands import Word, inputs_among
from moeconf.syntax.document import Path
from moeconf.syntax.hydra.tree import (
    ABSENT,
    MISSING,
    Refused,
    Tree,
    Unsettled,
    dotted,
    find_clash,
    path_of,
)
from moeconf.syntax.hydra.values import BadValue, Sweep, parse_value, quoted
from moeconf.syntax.limits import MOST_FINDINGS, check_depth
from moeconf.syntax.remarks import Remarks

_NAME = r"[A-Za-z_$][\w$-]*+"
_STEP = rf"(?:{_NAME}|0|[1-9](?:_?[0-9])*+)"
_KEY = rf"(?:{_STEP}(?:\.{_STEP})++|{_NAME})"
_GROUP = r"[A-Za-z_][\w-]*+(?:/[A-Za-z_][\w-]*+)++"
_OVERRIDE = re.compile(
    rf"(?P<sign>\+{{0,2}}|~)(?P<key>(?:{_GROUP}|{_KEY})(?:@{_KEY}?)?)(?:=(?P<value>.*))?",
    re.DOTALL | re.ASCII,
)
_MOST_CANDIDATES = 500


class Override(NamedTuple):
    sign: str
    key: str
    value: Any
    location: Location | None


def split_words(
    words: Iterable[Word], takes_value: Collection[str], remarks: Remarks
) -> tuple[dict[str, Word], list[Override]]:
    """A command's options, and its overrides. Words that Hydra would refuse are reported."""
    options, others = {}, []
    remaining = iter(words)
    for word in remaining:
        name, equals, text = word.text.partition("=")
        if not word.text.startswith("-"):
            others.append(word)
        elif name in takes_value and not equals:
            options[name] = next(remaining, Word(""))
        else:
            options[name] = word._replace(text=text)
    may_sweep = "--multirun" in options or "-m" in options
    may_sweep |= any(word.text == "hydra.mode=MULTIRUN" for word in others)

    overrides = []
    for word in others:
        if match := _match_override(word):
            value = _value_of(word, match, may_sweep, remarks)
            overrides.append(Override(match["sign"], match["key"], value, word.location))
        elif word.unknown:
            gap = Gap(Missing.WORDS, shorten(word.text, 60), inputs_among(word.unknown))
            remarks.gaps.append(gap)
        elif len(remarks.findings) < MOST_FINDINGS:
            remarks.report(BAD_OVERRIDE, f"{show(word.text)} is no `key=value`", word.location)
    return options, overrides


def _match_override(word: Word) -> re.Match[str] | None:
    match = _OVERRIDE.fullmatch(word.text)
    if match is None or (word.unknown and "$" in match["key"]):
        return None
    return match if match["value"] is not None or match["sign"] == "~" else None


def _value_of(word: Word, match: re.Match[str], may_sweep: bool, remarks: Remarks) -> Any:
    key, text = match["key"], match["value"]
    if text is None:
        return None
    if word.unknown:
        return Unsettled(*word.unknown, text=text)
    in_quotes = shorten(shlex.quote(f"{match['sign']}{key}={quoted(text)}"), 400)
    try:
        return parse_value(text)
    except Unsettled:
        return Unsettled()
    except Sweep:
        if may_sweep:
            return Unsettled()
        fault = "it is a sweep, which needs --multirun"
        hint = f"Write a list in brackets, and text in quotes that reach Hydra: {in_quotes}"
    except BadValue as error:
        fault = str(error)
        hint = f"If it is text, put it in quotes that reach Hydra: {in_quotes}"
    if len(remarks.findings) < MOST_FINDINGS:
        message = f"Hydra refuses {show(text)} for {shorten(key, 200)}: {fault}"
        remarks.report(BAD_OVERRIDE, message, word.location, [key], hint)
    return Refused()


def apply(
    tree: Tree, overrides: list[Override], is_known: Callable[[Path], bool], remarks: Remarks
) -> None:
    """Edit the tree. Hydra's refusals are reported where the tree `is_known` to have every key."""
    tree.added = frozenset(override.key for override in overrides if "+" in override.sign)
    for override in overrides:
        path = path_of(override.key)
        check_depth(len(path), override.location)
        is_hydras_own = path[0] == "hydra"
        if not is_hydras_own and len(remarks.findings) < MOST_FINDINGS:
            path = _Check(tree, override, is_known, remarks).run()
        if override.sign == "~":
            tree.root = tree.without(tree.root, *tree.origin(path[:-1]), path[-1])
        else:
            tree.put(path, override.value, override.location)


class _Check:
    """Whether Hydra can make one override in the tree."""

    def __init__(
        self, tree: Tree, override: Override, is_known: Callable[[Path], bool], remarks: Remarks
    ) -> None:
        self.tree, self.override, self.is_known, self.remarks = tree, override, is_known, remarks
        self.path = path_of(override.key)
        self.key = shorten(override.key, 200)

    def run(self) -> Path:
        """Report what Hydra would refuse, and return the path that was meant."""
        sign, _, value, _ = self.override
        if self.is_known(self.path):
            if sign == "~":
                self._check_deletion()
                return self.path
            if sign == "+":
                self._check_addition()
            self._check_kinds()
            if self._is_absent(self.path):
                return self._check_absent()
        if not sign:
            self._check_keys_of(value, self.path)
        return self.path

    def _report(self, rule: Rule, message: str, hint: str | None = None) -> None:
        self.remarks.report(rule, message, self.override.location, [self.override.key], hint)

    def _present(self) -> Any:
        """The value as the program would get it, or `Unsettled` where that takes resolving."""
        path = self.tree.origin(self.path)
        for end in range(1, len(path) + 1):
            value = self.tree.at(path[:end])
            if isinstance(value, str) and "${" in value:
                return Unsettled()
        return self.tree.at(path)

    def _check_deletion(self) -> None:
        present, named = self._present(), self.override.value
        if present in (ABSENT, None, MISSING):
            self._report(ABSENT_KEY, f"{self.key} has no value to delete", "Remove the override.")
        elif isinstance(self.tree.at(self.tree.origin(self.path[:-1])), list):
            self._report(
                ABSENT_KEY, f"~ cannot delete {self.key} from a list", "Give the new list."
            )
        elif isinstance(present, Unsettled) or isinstance(named, Unsettled | dict | list):
            return  # to compare them takes resolving
        elif named not in (None, present):
            message = f"{self.key} is {show(present)}, so ~ cannot delete it as {show(named)}"
            self._report(ABSENT_KEY, message, f"Write ~{self.key} alone.")

    def _check_addition(self) -> None:
        present, value = self._present(), self.override.value
        if isinstance(present, Unsettled) or present in (ABSENT, None, MISSING):
            return
        # A list or a mapping may be merged in, and an unknown value may be one.
        may_merge = isinstance(value, dict | list)
        may_merge |= isinstance(value, Unsettled) and isinstance(present, dict | list)
        if not may_merge:
            self._report(PRESENT_KEY, f"+{self.key} adds a key that the config has already")

    def _check_kinds(self) -> None:
        clash = find_clash(self.tree.at(self.path), self.override.value)
        if clash is not None:
            key = shorten(dotted(self.path + clash), 200)
            self._report(BAD_VALUE, f"{key} cannot change between a list and a mapping")

    def _is_absent(self, path: Path) -> bool:
        return self.tree.at(path) is ABSENT

    def _check_absent(self) -> Path:
        path = self.path
        depth = max(end for end in range(len(path)) if not self._is_absent(path[:end]))
        section = self.tree.at(path[:depth])
        if isinstance(section, list):
            message = f"{self.key} is no item of the list that the config has there"
            self._report(ABSENT_KEY, message, "Give the whole list.")
        elif not self.override.sign:
            hint = f"Write +{self.override.key}=... to add it."
            if meant := _nearest_key(path[depth], section):
                path = (*path[:depth], meant, *path[depth + 1 :])
                hint = f"Did you mean {dotted(path)}?"
            self._report(ABSENT_KEY, f"the config has no key {self.key}", hint)
        return path

    def _check_keys_of(self, value: Any, path: Path) -> None:
        """Without a `+`, a mapping may change the keys of the one that is there, and add none."""
        if not (isinstance(value, dict) and isinstance(self.tree.at(path), dict)):
            return
        for key, item in list(value.items())[:MOST_FINDINGS]:
            if not self._is_absent((*path, key)):
                self._check_keys_of(item, (*path, key))
            elif self.is_known((*path, key)):
                message = f"the config has no key {shorten(dotted((*path, key)), 200)}"
                self._report(ABSENT_KEY, message, f"Write +{self.key}=... to add it.")


def _nearest_key(name: str, section: Any) -> str | None:
    if not isinstance(section, dict):
        return None
    candidates = [str(key) for key in section][:_MOST_CANDIDATES]
    return next(iter(get_close_matches(shorten(name, 100), candidates, n=1, cutoff=0.9)), None)
