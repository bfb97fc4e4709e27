"""How new values are written in LlamaFactory's YAML."""

import functools
import json
from collections.abc import Collection
from typing import Any

from moeconf.diagnostics import Edit
from moeconf.readers.changes import Change, SetEntry, SetKey, SetOption
from moeconf.readers.reading import File, Reading
from moeconf.syntax.hydra.tree import dotted
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.writing import path_for
from moeconf.trainers.llamafactory.back_ends import samples_of_a_pass
from moeconf.trainers.llamafactory.names import BRIDGE_KEYS, FIELD_OF_KEY, BackEnd

_STEPS = "gradient_accumulation_steps"
_KEY_OF_FIELD = {field: key for key, field in FIELD_OF_KEY.items()}


def set_writer(reading: Reading, file: File, back_end: BackEnd | None) -> None:
    reading.write = functools.partial(_changes, reading, file, back_end)


def _changes(reading: Reading, file: File, back_end: BackEnd | None, edit: Edit) -> list[Change]:
    root = file.document.root
    changes: list[Change] = []
    for field, value in edit.items():
        key = _KEY_OF_FIELD.get(field, field)
        # The two JSON objects have the last word, so a field that they hold changes there.
        extra = [name for name in _names_in(root, "extra_config") if field_at(name) == field]
        if field in _names_in(root, "additional_configs"):
            changes.append(_entry("additional_configs", field, value))
        elif extra:
            changes.append(_entry("extra_config", extra[-1], value))
        elif field == "global_batch_size" and field not in root:
            changes.append(_accumulation(reading, file, back_end, edit))
        elif back_end is not BackEnd.BRIDGE or key in BRIDGE_KEYS:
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


def _accumulation(reading: Reading, file: File, back_end: BackEnd | None, edit: Edit) -> Change:
    """The global batch has no key. It follows from the layout and the accumulated micro-batches."""
    wanted, values = edit["global_batch_size"], {**reading.values, **edit}
    samples = samples_of_a_pass(values, file.env.gpus, back_end) if back_end else None
    if samples and type(wanted) is int and wanted > 0 and wanted % samples == 0:
        return SetKey((_STEPS,), wanted // samples)
    return SetOption("global_batch_size", wanted)
