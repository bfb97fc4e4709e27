"""How new values are written in Megatron Bridge's YAML, and on its command lines."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from moeconf.diagnostics import Edit
from moeconf.readers.changes import Change, RemoveFlag, SetFlag, SetKey, SetOption, SetOverride
from moeconf.readers.reading import File, Reading
from moeconf.syntax.document import Path
from moeconf.syntax.hydra.tree import ABSENT, dotted, path_of
from moeconf.syntax.hydra.values import write_value
from moeconf.trainers.bridge.paths import field_at, section_of
from moeconf.trainers.bridge.tables import KEYS

if TYPE_CHECKING:
    from moeconf.trainers.bridge.launch import BridgeLaunch

_LENGTH = ("dataset", "seq_length")
_NO_KEY = frozenset(
    {"finetuning_type", "forward_only", "custom_layer_spec", "max_tokens_per_gpu"}
    | {"lora_expert_sharing", "megatron_version", "ignored_rules"}
)


def set_writer(reading: Reading, file: File) -> None:
    reading.write = functools.partial(_changes, file.document.root)


def set_launch_writer(reading: Reading, launch: "BridgeLaunch") -> None:
    reading.write = functools.partial(_launch_changes, launch)


def path_for(field: str, value: Any) -> tuple[Path, Any] | None:
    """The usual key of a field, and the value that it takes there. None if there is no key."""
    if field in KEYS and field_at(field) is None:  # one of Bridge's own keys
        return path_of(field), value
    match field:
        case "grad_reduce_in_bf16":
            return ("ddp", "grad_reduce_in_fp32"), not value
        case "ddp_average_in_collective":
            return ("ddp", "average_in_collective"), value
        case "use_rope_scaling":
            return ("model", "rope_scaling"), value
        case "lora_rank":
            return ("peft", "dim"), value
        case "lora_dropout":
            return ("peft", "dropout"), value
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


def _launch_changes(launch: "BridgeLaunch", edit: Edit) -> list[Change]:
    changes: list[Change] = []
    for field, value in edit.items():
        changes += _on_the_command_line(launch, field, value) or [SetOption(field, value)]
    return changes


def _on_the_command_line(launch: "BridgeLaunch", field: str, value: Any) -> list[Change]:
    """Change the field wherever the launch gives it, or else add an override."""
    unknown = [path_of(key) for key in sorted(launch.unknown) if field_at(key) == field]
    paths = [*_written_paths(launch.tree.root, field), *unknown]
    if field == "seq_length" and launch.tree.at(_LENGTH) is not ABSENT:
        paths.append(_LENGTH)
    changes: list[Change] = [SetOverride(dotted(path), write_value(value)) for path in paths]
    effect = launch.effects.get(field)
    if effect and effect.is_direct and (value is not None or field.startswith("virtual_")):
        text = ",".join(value) if isinstance(value, list) else str(value)
        return [SetFlag(effect.option.name, (text,)), *changes]
    if effect and launch.options_win:
        return [RemoveFlag(effect.option.name), *changes] if effect.is_direct else []
    if field == "seq_length" and _LENGTH not in paths:
        return [SetFlag("--seq_length", (str(value),)), *changes]
    if field in launch.recipe.overlap:
        return [SetOverride(f"comm_overlap.{field}", write_value(value))]
    usual = path_for(field, value)
    # A recipe's precision may be a name, which has no keys to set.
    if paths or usual is None or f"mixed_precision.{field}" in KEYS:
        return changes
    key = dotted(usual[0])
    return [SetOverride(key, write_value(usual[1]))] if key in KEYS else []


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
