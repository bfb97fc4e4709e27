"""Hydra's overrides on a command line: `key=value`, `+key=value`, `++key=value` and `~key`."""

import re
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

from moeconf.config.plain import shorten, show
from moeconf.diagnostics import Location
from moeconf.gaps import Gap, Missing
from moeconf.rules.hydra import ABSENT_KEY, BAD_OVERRIDE, PRESENT_KEY
from moeconf.syntax.commands import Word, inputs_among
from moeconf.syntax.document import Path
from moeconf.syntax.hydra.tree import ABSENT, Tree, Unsettled, dotted, path_of
from moeconf.syntax.limits import MOST_FINDINGS, check_depth
from moeconf.syntax.remarks import Remarks

_OVERRIDE = re.compile(r"(\+{0,2}|~)([\w-][\w./@-]*+)(?:=(.*))?", re.DOTALL)
_TOKEN = re.compile(
    r"""\s*+( '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" | [][{},:]
            | (?:\$\{(?:[^{}]|\{[^{}]*+\})*+\} | \\. | [^][{},:'"\\])++ )""",
    re.VERBOSE | re.DOTALL,
)
_NUMBER = re.compile(r"[+-]?(?:(0|[1-9](?:_?\d)*)|(?:\d+\.\d*|\.\d+|\d+(?=e))(?:e[+-]?\d+)?)", re.I)
_WORDS = {"null": None, "true": True, "false": False}
_LONGEST_NUMBER = 100


class Override(NamedTuple):
    sign: str
    key: str
    value: Any
    location: Location | None


def split_words(
    words: Iterable[Word], takes_value: Collection[str], remarks: Remarks
) -> tuple[dict[str, Word], list[Override]]:
    """A command's options, and its overrides. Words that are neither are reported."""
    options, overrides = {}, []
    remaining = iter(words)
    for word in remaining:
        match = _OVERRIDE.fullmatch(word.text)
        if word.text.startswith("-"):
            name, equals, text = word.text.partition("=")
            separate = name in takes_value and not equals
            options[name] = next(remaining, Word("")) if separate else word._replace(text=text)
        elif match and (match[3] is not None or match[1] == "~"):
            value = Unsettled(*word.unknown) if word.unknown else parse_value(match[3] or "")
            overrides.append(Override(match[1], match[2], value, word.location))
        elif word.unknown:
            remarks.gaps.append(
                Gap(Missing.WORDS, shorten(word.text, 60), inputs_among(word.unknown))
            )
        elif len(remarks.findings) < MOST_FINDINGS:
            remarks.report(BAD_OVERRIDE, f"{show(word.text)} is no `key=value`", word.location)
    return options, overrides


def parse_value(text: str) -> Any:
    """The value that Hydra's grammar makes of the text after `=`, or else the text itself."""
    if not text.lstrip().startswith(("[", "{")):
        return _scalar(text)
    tokens = [token.strip() for token in _TOKEN.findall(text)][::-1]
    try:
        value = _element(tokens, 0)
    except (IndexError, ValueError):
        return text
    return text if any(tokens) else value


def _element(tokens: list[str], depth: int) -> Any:
    check_depth(depth, None)
    token = tokens.pop()
    if token not in ("[", "{"):
        while tokens[-1] not in (",", "]", "}"):  # a colon may stand inside a plain value
            token += tokens.pop()
        return _scalar(token)
    is_mapping, closing = token == "{", {"[": "]", "{": "}"}[token]
    items: dict[Any, Any] = {}
    while tokens[-1] != closing:
        if items and tokens.pop() != ",":
            raise ValueError
        key = tokens.pop() if is_mapping else len(items)
        if is_mapping and tokens.pop() != ":":
            raise ValueError
        items[key] = _element(tokens, depth + 1)
    tokens.pop()
    return items if is_mapping else list(items.values())


def _scalar(text: str) -> Any:
    text = text.strip()
    if len(text) > 1 and text[0] in "'\"" and text[-1] == text[0]:
        return text[1:-1].replace("\\" + text[0], text[0])
    if len(text) <= _LONGEST_NUMBER and (number := _NUMBER.fullmatch(text)):
        return float(text) if number[1] is None else int(text)
    return _WORDS.get(text.lower(), re.sub(r"\\([][(){}:=, \\])", r"\1", text))


def apply(
    tree: Tree, overrides: list[Override], is_known: Callable[[Path], bool], remarks: Remarks
) -> None:
    """Edit the tree. Hydra's refusals are reported where the tree `is_known` to have every key."""
    tree.added = frozenset(override.key for override in overrides if "+" in override.sign)
    for override in overrides:
        sign, key, value, location = override
        path = path_of(key)
        check_depth(len(path), location)
        if sign == "~":
            tree.root = tree.without(tree.root, *path)
            continue
        if is_known(path) and len(remarks.findings) < MOST_FINDINGS:
            path = _check_sign(tree, override, remarks)
        tree.put(path, value, location)


def _check_sign(tree: Tree, override: Override, remarks: Remarks) -> Path:
    """Report a sign that Hydra would refuse, and return the path that was meant."""
    sign, key, value, location = override
    path = path_of(key)
    present = tree.at(path)
    if sign == "+" and present not in (ABSENT, None, "???") and not isinstance(value, dict | list):
        message = f"+{key} adds a key that the config has already"
        remarks.report(PRESENT_KEY, message, location, [key])
    if sign or present is not ABSENT:
        return path
    known = next(n for n in range(len(path), -1, -1) if tree.at(path[:n]) is not ABSENT)
    if not isinstance(section := tree.at(path[:known]), dict):
        return path
    hint = f"Write +{key}=... to add it."
    if close := get_close_matches(path[known][:100], list(map(str, section))[:500], 1, 0.9):
        path = (*path[:known], close[0], *path[known + 1 :])
        hint = f"Did you mean {dotted(path)}?"
    remarks.report(ABSENT_KEY, f"the config has no key {key[:200]}", location, [key], hint)
    return path
