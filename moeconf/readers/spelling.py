"""Values and changes in words, for messages and for fixes that can be pasted."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from moeconf.config.plain import shorten, show
from moeconf.readers.changes import (
    Change,
    RemoveFlag,
    RemoveKey,
    SetEntry,
    SetFlag,
    SetKey,
    SetOption,
    SetOverride,
    compact,
)
from moeconf.syntax.scalars import key_text, yaml_text


def as_override(field: str, value: Any) -> str:
    """For a message, so cut short."""
    text = value if isinstance(value, str) and value.isidentifier() else show(value)
    return shorten(f"{field}: {text}", 200)


def lines_to_paste(changes: Iterable[Change]) -> list[str]:
    """A launch's words on one line, moeconf's options on another, and the rest on a line each.

    Keys in sections come as a block of YAML, below the names of those sections.
    """
    words, options, others = [], [], []
    sections: dict[Any, Any] = {}
    for change in changes:
        if isinstance(change, SetFlag | SetOverride):
            words.append(spelt(change))
        elif isinstance(change, SetOption):
            options.append(spelt(change))
        elif isinstance(change, SetKey) and _is_in_a_section(change):
            section = sections
            for key in change.keys[:-1]:
                section = section.setdefault(key, {})
            section[change.keys[-1]] = yaml_text(change.value)
        else:
            others.append(spelt(change))
    lines = (" ".join(words), *_as_block(sections), *others, " ".join(options))
    return [line for line in lines if line]


def _is_in_a_section(change: SetKey) -> bool:
    is_nested = len(change.keys) > 1 and all(isinstance(key, str) for key in change.keys)
    return is_nested and change.file is None and not str(change.keys[-1]).startswith("--")


def _as_block(section: dict[Any, Any]) -> Iterator[str]:
    for key, entry in section.items():
        if isinstance(entry, dict):
            yield f"{key_text(key)}:"
            yield from (f"  {line}" for line in _as_block(entry))
        else:
            yield f"{key_text(key)}: {entry}"


def spelt(change: Change) -> str:
    import shlex

    match change:
        case SetKey(value=value, file=file):
            return f"{place_of(change)}: {yaml_text(value)}" + (f" in {file}" if file else "")
        case RemoveKey(file=file):
            return f"remove {place_of(change)}" + (f" from {file}" if file else "")
        case SetFlag(name, values):
            return shlex.join([name, *values])
        case RemoveFlag(name):
            return f"remove {name}"
        case SetOverride(key, text, sign):
            return shlex.quote(f"{sign}{key}={text}")
        case SetEntry(holder, key, value):
            return f'"{key}": {json.dumps(value)} in {place_of(holder).removeprefix("--")}'
        case SetOption(field, value):
            return f"--set {shlex.quote(f'{field}={yaml_text(compact(field, value))}')}"


def place_of(change: Change) -> str:
    """The key or flag that a change is about."""
    match change:
        case SetKey(keys) | RemoveKey(keys):
            # A flag's name says enough, whichever section lists it.
            is_flag = str(keys[-1]).startswith("--")
            return str(keys[-1]) if is_flag else ".".join(map(str, keys))
        case SetFlag(name) | RemoveFlag(name) | SetOverride(name) | SetOption(name):
            return name
        case SetEntry(holder, key):
            return f'"{key}" in {place_of(holder).removeprefix("--")}'
