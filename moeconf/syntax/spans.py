"""Where the setting that starts at a location ends."""

import re

from moeconf.diagnostics import Location

_QUOTED = r""""(?:[^"\\]|\\.)*+"|'[^']*+'"""
_BRACKETED = r"\[[^#]*?\](?![*+)\]])|\$?\{[^#]*?\}(?!\})"
_WORD = rf"(?:{_QUOTED}|\$\{{[^}}]*+\}}|\$\([^)]*+\)+|\\.|[^\s'\"\\;&|()<>])++"
_SETTINGS = (
    # A row of Megatron's table of arguments.
    r"\w++ \.{2,}+ .*\S",
    # A key of YAML or JSON, with its value as far as that stands on the same line.
    rf"(?:{_QUOTED}|[\w.<$/@-]++)[ ]*+:(?=[\s\"\[{{\d]|$)"
    rf"(?:[ ]*+(?:[&!]\S++[ ]++)?(?:{_QUOTED}|(?:{_BRACKETED}|[^\s#,}}]|[ ]++(?=[^\s#,}}]))++))?",
    # A flag with its values.
    rf"(?=-){_WORD}(?:[ \t]++(?!--|#|\d>|\$\{{\w+\[|\"?\$@){_WORD})*+",
    _WORD,
)
_LONGEST = 2000


def end_of(line: str, start: Location) -> Location:
    """The place just past the key and its value, or the flag and its values, on that `line`."""
    text = line[start.column - 1 :][:_LONGEST]
    for pattern in _SETTINGS:
        if match := re.match(pattern, text):
            return start._replace(column=start.column + match.end())
    # What is no setting, such as a stray bracket or an indented line, is marked to its end.
    return start._replace(column=start.column + len(text.rstrip()))
