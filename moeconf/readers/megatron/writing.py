"""How new values of fields are written on Megatron's command line, or below `MODEL_ARGS`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Edit
from moeconf.flags.arguments import Arguments
from moeconf.flags.fields import computed
from moeconf.flags.writing import dests_of, flag_for
from moeconf.readers.changes import Change, RemoveFlag, RemoveKey, SetFlag, SetKey, SetOption
from moeconf.readers.megatron.words import Use
from moeconf.readers.values import FIELDS
from moeconf.syntax.document import Document

_ACTIVATIONS = {
    ("gelu", False): None,
    ("silu", True): "swiglu",
    ("quick_gelu", True): "quick_geglu",
    ("squared_relu", False): "squared_relu",
}
"""The switch for each activation and gating that the command line has."""


def flag_changes(edit: Edit, arguments: Arguments, uses: Iterable[Use]) -> list[Change]:
    """The flags to set and to remove, among the `uses` that gave these `arguments`."""
    written = [use.name for use in uses if use.words is not None]
    changes: list[Change] = []
    for key, value in edit.items():
        if key not in FIELDS:
            changes += _named_flag(key, value, arguments, written)
            continue
        dests = _dests(key, value, edit, arguments)
        each = [_dest_changes(*setting, arguments, written) for setting in dests.items()]
        if dests and None not in each:
            changes += [change for some in each for change in some or ()]
        else:
            changes.append(SetOption(key, value))
    return changes


def _named_flag(key: str, value: Any, arguments: Arguments, written: list[str]) -> list[Change]:
    """A rule about flags may name the flag itself, with True for a switch and False for none."""
    name, table = "--" + key.lstrip("-").replace("_", "-"), arguments.table
    flag = table.flags.get(name)
    same = tuple(other for other, row in table.flags.items() if row == flag and other != name)
    if value is None or value is False:
        return [RemoveFlag(other) for other in (name, *same) if other in written]
    if value is True:
        return [SetFlag(name, (), same)]
    values = value if isinstance(value, list) else [value]
    return [SetFlag(name, tuple(map(str, values)), same)]


def _dests(field: str, value: Any, edit: Edit, arguments: Arguments) -> Mapping[str, Any]:
    """The destinations that give a field its value. There are none if no flag does."""

    def after(name: str) -> Any:
        try:
            return edit[name] if name in edit else computed(arguments.table)[name](arguments)
        except Unknown:
            return None

    match field:
        case "activation_func" | "gated_linear_unit":
            activation = (after("activation_func"), after("gated_linear_unit"))
            if activation not in _ACTIVATIONS:
                return {}
            switches = filter(None, _ACTIVATIONS.values())
            return {switch: switch == _ACTIVATIONS[activation] for switch in switches}
        case "bias_activation_fusion":
            is_swiglu = after("activation_func") == "silu"
            return {"bias_swiglu_fusion" if is_swiglu else "bias_gelu_fusion": value}
        case "params_dtype":
            return {"bf16": value == "bfloat16", "fp16": value == "float16"}
        case "cpu_offloading":
            return {} if value else {"cpu_offloading_num_layers": 0}
        case "num_query_groups":
            return {"group_query_attention": value is not None, field: value}
        case "virtual_pipeline_model_parallel_size":
            by_size = {"num_layers_per_virtual_pipeline_stage": None}
            return by_size | {"num_virtual_stages_per_pipeline_rank": value}
        case "kv_channels" | "hybrid_layer_pattern" if field in arguments.table.defaults:
            return {field: value}
        case "wide_residual" if value is None:
            return {dest: None for dest in arguments.written if dest.startswith(field)}
    dests = dests_of(field, {field: value}, arguments.table)
    return {dest: new for dest, new in dests.items() if dest in arguments.table.defaults}


def _dest_changes(
    dest: str, value: Any, arguments: Arguments, written: list[str]
) -> list[Change] | None:
    """None if no flag gives the destination this value."""
    table = arguments.table
    names = table.names_of(dest)
    present = [name for name in names if name in written]
    if dest in arguments.values and arguments.values[dest] == value:
        return []
    is_default = isinstance(value, bool) and value == arguments.defaults[dest]
    if is_default or value is None or value == []:
        return [RemoveFlag(name) for name in present]
    if (flag := flag_for(value, table, [*present, *names])) is None:
        return None
    name, *values = [*flag[0].split("=", 1), *flag[1:]]
    same = tuple(other for other in names if table.flags[other] == table.flags[name])
    opposed = [RemoveFlag(other) for other in present if other not in same]
    return [*opposed, SetFlag(name, tuple(values), tuple(other for other in same if other != name))]


def as_keys(changes: Iterable[Change], document: Document) -> list[Change]:
    """The same changes, for flags that are kept as the keys of a mapping."""
    section = ("MODEL_ARGS",) if "MODEL_ARGS" in document.root else ()
    keys: list[Change] = []
    for change in changes:
        if isinstance(change, SetFlag):
            value = _yaml_value(change.values, "TEST_TYPE" in document.root)
            keys.append(SetKey((*section, change.name), value))
        elif isinstance(change, RemoveFlag):
            keys.append(RemoveKey((*section, change.name), off=False))
        else:
            keys.append(change)
    return keys


def _yaml_value(words: tuple[str, ...], through_shell: bool) -> Any:
    text = " ".join(words)
    if not words:
        return True
    if re.fullmatch(r"0|-?[1-9]\d*", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return float(text)
    # Megatron-LM's own tests unquote each value twice.
    return re.sub(r"[|()]", r"\\\\\g<0>", text) if through_shell else text
