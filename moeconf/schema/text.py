"""JSON that is short enough to commit and has lines short enough to diff."""

import json
from typing import Any

_WIDTH = 160


def as_text(value: Any, indent: str = "") -> str:
    """`value` on one line where it fits, and otherwise with a line for each of its parts."""
    line = json.dumps(value)
    if len(indent + line) <= _WIDTH or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, dict):
        parts = [f"{json.dumps(key)}: {as_text(item, inner)}" for key, item in value.items()]
    else:
        parts = [as_text(item, inner) for item in value]
    body = ",\n".join(inner + part for part in parts)
    return f"{line[0]}\n{body}\n{indent}{line[-1]}"
