"""Which flag or key the cursor is on, or in whose value.

This goes by the nearby text alone, since what is being typed seldom parses.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_LINE = 20_000
_COMMENT = re.compile(r"""(?:"[^"]*+"|'[^']*+'|[^\s#"']#*+|\s|["'])*+#""")
_FLAG = re.compile(r"(?<![\w./$}-])-[\w-]*+")
_VALUES_OF_A_FLAG = re.compile(r"""(?:=|[ \t]++)(?P<earlier>(?:[\w.]++[ \t]++)*+)["']?""")
_OVERRIDE = re.compile(r"""(?<![^\s"'(])[+~]{0,2}+(?P<key>[a-z_][\w.]*+)""")
_KEY = re.compile(r"""[ ]*+["']?(?P<key>[\w.-]*+)["']?""")
_KEY_AND_COLON = re.compile(_KEY.pattern + r"[ ]*+:(?:\s++|$)")
_ITEM = re.compile(r"[ ]*+-[ ]++")


class Spot(NamedTuple):
    """A name, whole or half typed. Columns count from 0."""

    name: str
    """A flag with its dashes, or a key with all of its sections."""
    start: int
    end: int
    """These bound what a completion replaces: the flag, the key's last part, or one value."""
    is_value: bool = False
    is_further_value: bool = False

    @property
    def is_flag(self) -> bool:
        return self.name.startswith("-")


def in_script(lines: Sequence[str], number: int, column: int) -> Spot | None:
    line = lines[number]
    if _is_out_of_bounds(line, column):
        return None
    start, end = _word_around(line, column)
    flags = [flag for flag in _FLAG.finditer(line) if flag.start() <= column]
    if flags and column <= flags[-1].end():
        return Spot(flags[-1][0], *flags[-1].span())
    keys = [key for key in _OVERRIDE.finditer(line) if key.start("key") <= column]
    for key in keys[::-1][:2]:  # a value may look like a key
        if re.fullmatch(r"""=["']?""", line[key.end() : start]):
            return Spot(key["key"], start, end, is_value=True)
    is_on_a_key = bool(keys) and column <= keys[-1].end()
    values = _VALUES_OF_A_FLAG.fullmatch(line, flags[-1].end(), start) if flags else None
    if values and not (is_on_a_key and re.match(r"\w*[.=]", line[keys[-1].start("key") :])):
        is_further = bool(values["earlier"])
        return Spot(flags[-1][0], start, end, is_value=True, is_further_value=is_further)
    return _last_part(keys[-1], column, []) if is_on_a_key else None


def in_mapping(lines: Sequence[str], number: int, column: int) -> Spot | None:
    """In YAML's block style, or in JSON that has one key a line."""
    line = lines[number]
    if _is_out_of_bounds(line, column):
        return None
    start, end = _word_around(line, column)
    if item := _ITEM.match(line):
        # A list may stand as far left as its key.
        owner = _sections_above(lines, number, _indentation(line) + 1)
        is_in_it = column >= item.end() and owner
        return Spot(_name(owner), start, end, is_value=True) if is_in_it else None
    key = _KEY.match(line)
    assert key
    sections = _sections_above(lines, number, min(_indentation(line), column))
    if not line.strip():
        return Spot(_name([*sections, ""]), column, column)
    if key.start("key") <= column <= key.end("key"):
        if key["key"].startswith("-"):
            return Spot(key["key"], *key.span("key"))
        return _last_part(key, column, sections)
    pair = _KEY_AND_COLON.match(line)
    if pair and re.fullmatch(r""".*:[ ]++(\[[\w"', ]*+|["']?)""", line[:start]):
        return Spot(_name([*sections, key["key"]]), start, end, is_value=True)
    return None


def _is_out_of_bounds(line: str, column: int) -> bool:
    return len(line) > _LONGEST_LINE or _COMMENT.match(line, 0, column) is not None


def _word_around(line: str, column: int) -> tuple[int, int]:
    words = (word.span() for word in re.finditer(r"\w[\w.-]*", line))
    return next(((start, end) for start, end in words if start <= column <= end), (column, column))


def _last_part(key: re.Match[str], column: int, sections: list[str]) -> Spot:
    """A dotted key, up to the end of the part that the cursor is in."""
    line, (first, last) = key.string, key.span("key")
    start = max(first, line.rfind(".", first, column) + 1)
    end = line.find(".", column, last)
    end = last if end < 0 else end
    return Spot(_name([*sections, line[first:end]]), start, end)


def _name(path: list[str]) -> str:
    """A flag's name says enough, whichever section lists it."""
    return path[-1] if path[-1].startswith("--") else ".".join(path)


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _sections_above(lines: Sequence[str], number: int, indentation: int) -> list[str]:
    sections: list[str] = []
    for line in reversed(lines[:number]):
        pair = _KEY_AND_COLON.match(line)
        if pair and _indentation(line) < indentation:
            sections.insert(0, pair["key"])
            indentation = _indentation(line)
    return sections
