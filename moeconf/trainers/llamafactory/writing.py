"""How new values are written in LlamaFactory's YAML."""

import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

from moeconf.diagnostics import Edit
from moeconf.readers.changes import Change, SetEntry, SetKey, SetOption
from moeconf.readers.reading import File, Reading
from moeconf.syntax.hydra.tree import dotted
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.writing import path_for

_STEPS = "gradient_accumulation_steps"


def set_writer(
    reading: Reading, file: File, renamed: Mapping[str, str], only_keys: Collection[str] | None
) -> None:
    """`renamed` gives the fields of keys. A back end with `only_keys` has extra_config for more."""
    key_of = {field: key for key, field in renamed.items()}
    reading.write = functools.partial(_changes, reading, file.document.root, key_of, only_keys)


def _changes(
    reading: Reading,
    root: dict[Any, Any],
    key_of: Mapping[str, str],
    only_keys: Collection[str] | None,
    edit: Edit,
) -> list[Change]:
    changes: list[Change] = []
    for field, value in edit.items():
        key = key_of.get(field, field)
        # The two JSON objects have the last word, so a field that they hold changes there.
        extra = [name for name in _names_in(root, "extra_config") if field_at(name) == field]
        if field in _names_in(root, "additional_configs"):
            changes.append(_entry("additional_configs", field, value))
        elif extra:
            changes.append(_entry("extra_config", extra[-1], value))
        elif field == "global_batch_size" and field not in root:
            changes.append(_accumulation(reading, root, edit))
        elif only_keys is None or key in only_keys:
            is_joined = field == "recompute_modules" and isinstance(value, list)
            changes.append(SetKey((key,), ",".join(value) if is_joined else value))
        elif usual := path_for(field, value):
            changes.append(_entry("extra_config", dotted(usual[0]), usual[1]))
        else:
            changes.append(SetOption(field, value))
    return changes


def _entry(holder: str, key: str, value: Any) -> SetEntry:
    return SetEntry(SetKey((holder,), None), key, value)


def _names_in(root: dict[Any, Any], holder: str) -> Collection[Any]:
    entries = root.get(holder)
    try:
        entries = json.loads(entries) if isinstance(entries, str) else entries
    except (ValueError, RecursionError):
        return ()
    return entries if isinstance(entries, dict) else ()


def _accumulation(reading: Reading, root: dict[Any, Any], edit: Edit) -> Change:
    """The global batch has no key. It grows in step with the micro-batches that are accumulated."""
    wanted = edit["global_batch_size"]
    batch, micro = (reading.values.get(f"{kind}_batch_size") for kind in ("global", "micro"))
    sizes: list[Any] = [
        root.get(_STEPS, 1),
        wanted,
        micro,
        batch,
        edit.get("micro_batch_size", micro),
    ]
    if all(type(size) is int and size > 0 for size in sizes):
        steps, wanted, micro, batch, new_micro = sizes
        new_steps, rest = divmod(steps * wanted * micro, batch * new_micro)
        if not rest:
            return SetKey((_STEPS,), new_steps)
    return SetOption("global_batch_size", wanted)
