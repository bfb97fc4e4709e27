"""A value as YAML on one line."""

import json
import re
from typing import Any

_TYPED_WORDS = frozenset({"null", "true", "false", "yes", "no", "on", "off", "y", "n"})


def yaml_text(value: Any) -> str:
    """Text that YAML 1.1 and 1.2 both read as `value`, in a block or between brackets."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(yaml_text, value))}]"
    if isinstance(value, dict):
        entries = (f"{key_text(key)}: {yaml_text(entry)}" for key, entry in value.items())
        return f"{{{', '.join(entries)}}}"
    if isinstance(value, str) and value.isidentifier() and value.lower() not in _TYPED_WORDS:
        return value
    if isinstance(value, float):  # YAML 1.1 takes 1e-05 for text
        return re.sub(r"^(-?\d+)e", r"\1.0e", json.dumps(value))
    return json.dumps(value, default=str)


def key_text(key: Any) -> str:
    is_plain = re.fullmatch(r"(--)?[A-Za-z_][\w.-]+", str(key))
    return str(key) if is_plain and str(key).lower() not in _TYPED_WORDS else json.dumps(key)
