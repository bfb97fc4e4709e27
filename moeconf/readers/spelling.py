"""A field's value in the words of a file, for messages and for fixes that can be pasted."""

import json
from typing import Any

from moeconf.config.catalog import declared
from moeconf.config.declare import Expression
from moeconf.config.patterns import pattern_text
from moeconf.config.plain import show

_LONGEST_PLAIN_PATTERN = 12


def as_override(field: str, value: Any) -> str:
    """For a message, so cut short."""
    text = value if isinstance(value, str) and value.isidentifier() else show(value)
    return f"{field}: {text}"[:200]


def as_yaml(field: str, value: Any) -> str:
    return f"{field}: {_whole(field, value)}"


def as_option(field: str, value: Any) -> str:
    """For a file that has no place for the field."""
    import shlex

    return f"--set {shlex.quote(f'{field}={_whole(field, value)}')}"


def _whole(field: str, value: Any) -> str:
    if isinstance(value, str) and value.isidentifier():
        return value
    is_long = isinstance(value, list) and len(value) > _LONGEST_PLAIN_PATTERN
    is_pattern = is_long and Expression in declared(field).markers
    return json.dumps(pattern_text(value) if is_pattern else value)
