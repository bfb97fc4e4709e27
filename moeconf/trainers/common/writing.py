"""How a field's value is written for a trainer that composes its config as Hydra does."""

import functools
import json
import shlex
from typing import Any

from moeconf.readers.spelling import as_option, as_yaml
from moeconf.syntax.hydra.tree import ABSENT, path_of


def set_writer(keys: Any) -> None:
    keys.reading.spell = functools.partial(_spell, keys)


def _spell(keys: Any, field: str, value: Any) -> str:
    edits = {field: value} if "." in field else keys.translate(field, value)
    if not edits:
        return as_option(field, value)
    # Of the switches that go with a value, only those that differ need writing.
    needed = {k: v for k, v in edits.items() if keys.maybe(k, default=ABSENT) != v} or edits
    if keys.launch.command is None:
        return "\n".join(k + as_yaml(field, v)[len(field) :] for k, v in needed.items())
    tree = keys.launch.tree
    signs = {k: "++" if k in tree.added else "+" * (tree.at(path_of(k)) is ABSENT) for k in needed}
    return " ".join(shlex.quote(f"{signs[k]}{k}={_as_word(v)}") for k, v in needed.items())


def _as_word(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_word, value))}]"
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value)
