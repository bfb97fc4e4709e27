"""How new values are written in Megatron Bridge's YAML."""

import functools
from collections.abc import Iterator
from typing import Any

from moeconf.diagnostics import Edit
from moeconf.readers.changes import Change, SetKey, SetOption
from moeconf.readers.reading import File, Reading
from moeconf.syntax.document import Path
from moeconf.trainers.bridge.paths import field_at, section_of

_NO_KEY = frozenset(
    {"finetuning_type", "forward_only", "custom_layer_spec", "max_tokens_per_gpu"}
    | {"megatron_version", "ignored_rules"}
)


def set_writer(reading: Reading, file: File) -> None:
    reading.write = functools.partial(_changes, file.document.root)


def path_for(field: str, value: Any) -> tuple[Path, Any] | None:
    """The usual key of a field, and the value that it takes there. None if there is no key."""
    match field:
        case "grad_reduce_in_bf16":
            return ("ddp", "grad_reduce_in_fp32"), not value
        case "ddp_average_in_collective":
            return ("ddp", "average_in_collective"), value
        case "use_rope_scaling":
            return ("model", "rope_scaling"), value
        case "lora_rank":
            return ("peft", "dim"), value
    return None if field in _NO_KEY else ((section_of(field), field), value)


def _changes(root: dict[Any, Any], edit: Edit) -> list[Change]:
    changes: list[Change] = []
    for field, value in edit.items():
        # Sections overwrite each other, so every one that has the field is changed.
        if paths := list(_written_paths(root, field)):
            changes += [SetKey(path, value) for path in paths]
        elif usual := path_for(field, value):
            changes.append(SetKey(*usual))
        else:
            changes.append(SetOption(field, value))
        if field == "seq_length":  # Bridge insists that the data set has the model's
            lengths = _section(root, "dataset").keys() & {"seq_length", "sequence_length"}
            changes += [SetKey(("dataset", key), value) for key in sorted(lengths)]
    return changes


def _written_paths(root: dict[Any, Any], field: str) -> Iterator[Path]:
    for name in root:
        for key, value in _section(root, name).items():
            is_left_to_bridge = name == "comm_overlap" and value is None
            if field_at(f"{name}.{key}") == field and not is_left_to_bridge:
                yield name, key
    if field in _section(_section(root, "model"), "transformer"):
        yield "model", "transformer", field


def _section(mapping: dict[Any, Any], name: Any) -> dict[Any, Any]:
    section = mapping.get(name)
    return section if isinstance(section, dict) else {}
