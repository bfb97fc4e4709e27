"""From config fields to the command line that gives them: the inverse of fields.py.

The flags are read back as Megatron would read them. That shows which of them are needless, and
which fields they fail to give.
"""

import json
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.config.catalog import ARCHITECTURE, JOB_SETTINGS, OWNERS, catalog_of
from moeconf.config.derive import STEPS
from moeconf.config.derive.step import derive
from moeconf.config.fields import MLAFields
from moeconf.config.init_methods import NormalInit
from moeconf.config.layout import parse_layout
from moeconf.config.patterns import pattern_text
from moeconf.config.subject import Subject, Unknown
from moeconf.environment import Environment
from moeconf.flags.arguments import Arguments, Written
from moeconf.flags.fields import SHARED_WITH_LATENT, computed
from moeconf.flags.table import BadValue, Flag, FlagTable, convert

Values = Mapping[str, Any]

_OUR_OWN = ("megatron_version", "ignored_rules")
_SWITCH_OF_ACTIVATION = {
    "silu": "swiglu",
    "squared_relu": "squared_relu",
    "quick_gelu": "quick_geglu",
}
_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SPELT_OUT = ARCHITECTURE - {"hybrid_layer_pattern", "is_hybrid_model"}
_POSITIONS = "position_embedding_type"
_OFF_UNLESS_STATED = ("use_rope_scaling", "custom_layer_spec")


class CommandLine(NamedTuple):
    by_field: dict[str, list[list[str]]]
    """For each field that needs any, its flags, each followed by its values."""
    inexpressible: dict[str, Any]
    """The fields that these flags do not give, with the values that were asked for."""

    @property
    def flags(self) -> list[list[str]]:
        return [flag for flags in self.by_field.values() for flag in flags]

    @property
    def words(self) -> list[str]:
        return [word for flag in self.flags for word in flag]

    def text(self, separator: str = " \\\n") -> str:
        """The flags, quoted for a shell."""
        return separator.join(map(shlex.join, self.flags))


def _query_groups(groups: Any, values: Values) -> Values:
    if groups in (None, values.get("num_attention_heads")) or values.get("multi_latent_attention"):
        return {}
    return {"group_query_attention": True, "num_query_groups": groups}


def _head_width(width: Any, values: Values) -> Values:
    """Latent attention has widths of its own, so this one is given only if Megatron insists."""
    even = (width or 0) * values.get("num_attention_heads", 0) == values.get("hidden_size")
    return {} if even and values.get("multi_latent_attention") else {"kv_channels": width}


def _activation(name: Any, values: Values) -> Values:
    ungated_silu = name == "silu" and not values.get("gated_linear_unit")
    return {} if ungated_silu else {_SWITCH_OF_ACTIVATION.get(name, ""): True}


def _layout(layout: Any, _: Values) -> Values:
    text = "|".join(parse_layout(layout).stages) if isinstance(layout, list) else layout
    return {"pipeline_model_parallel_layout": text}


_WRITTEN: dict[str, Callable[[Any, Values], Values]] = {
    "num_query_groups": _query_groups,
    "kv_channels": _head_width,
    "activation_func": _activation,
    "pipeline_model_parallel_layout": _layout,
    # Only 0.16 needs the older flag. Elsewhere reading back removes it.
    "hybrid_layer_pattern": lambda pattern, _: dict.fromkeys(
        ("hybrid_override_pattern", "hybrid_layer_pattern"), pattern
    ),
    "share_embeddings_and_output_weights": lambda tied, _: {
        "untie_embeddings_and_output_weights": not tied
    },
    "wide_residual": lambda controls, _: {
        f"wide_residual_{name}": value for name, value in (controls or {}).items()
    },
    "params_dtype": lambda dtype, values: (
        {} if values.get("bf16") or values.get("fp16") else {_SHORT_DTYPES[dtype]: True}
    ),
    "mamba_training_ssm_states_dtype": lambda dtype, _: {
        "mamba_training_ssm_states_dtype": _SHORT_DTYPES.get(dtype)
    },
    "bias_activation_fusion": lambda on, _: {"bias_swiglu_fusion": on, "bias_gelu_fusion": on},
    "persist_layer_norm": lambda on, _: {"no_persist_layer_norm": not on},
}
"""The destinations that a value sets, for the fields that are more than a copy of one."""


def as_flags(values: Values, table: FlagTable, stated: Collection[str] = ()) -> CommandLine:
    """The flags that give resolved values, or some of them, in the release of `table`.

    The training script sets a few fields whatever the flags say. Where such a field merely has its
    default, it counts as inexpressible only if it is among the `stated`.
    """
    wanted, defaults = _wanted(values, table), _defaults(table)
    by_field = {name: _flags_of(name, wanted, table) for name in wanted}
    by_field = {name: flags for name, flags in by_field.items() if flags}
    missed = _missed(by_field, wanted, table)
    # Without a flag, a release that lacks YaRN would build a learned table. Plain RoPE at least has
    # the model's weights, and the field still counts as inexpressible.
    stand_in = {}
    if _POSITIONS in missed and wanted[_POSITIONS] == "yarn":
        stand_in = {_POSITIONS: _flags_of(_POSITIONS, {_POSITIONS: "rope"}, table)}
        by_field |= stand_in
        missed = _missed(by_field, wanted, table)
    # The architecture is spelt out even where Megatron would work out the same sizes.
    doubtful = [name for name in by_field if name not in _SPELT_OUT or name in missed]
    for name in (name for name in doubtful if name not in stand_in):
        for flag in by_field[name]:
            fewer = by_field | {name: [other for other in by_field[name] if other != flag]}
            if (then_missed := _missed(fewer, wanted, table)) <= missed:
                by_field, missed = fewer, then_missed
    model_first = sorted(filter(by_field.get, by_field), key=lambda name: name not in ARCHITECTURE)
    return CommandLine(
        {name: by_field[name] for name in model_first},
        {
            name: value
            for name, value in wanted.items()
            if name in missed and (name in stated or value != defaults[name])
        },
    )


def _defaults(table: FlagTable) -> dict[str, Any]:
    owners = dict.fromkeys(OWNERS.values())
    return {k: v for owner in owners for k, v in catalog_of(owner, table.minor).defaults.items()}


def _wanted(values: Values, table: FlagTable) -> dict[str, Any]:
    """The fields that mean something, with what Megatron's script needs and a config need not."""
    latent = values.get("multi_latent_attention")
    wanted = {
        name: values[name]
        for name, owner in OWNERS.items()
        if name in values and name not in _OUR_OWN and (latent or owner is not MLAFields)
        if values[name] is not None or name not in JOB_SETTINGS
    }
    if "num_layers" in wanted:
        # The parser's default is a learned table, which no config has unless it says so.
        wanted.setdefault("position_embedding_type", "rope")
    if length := wanted.get("seq_length"):
        wanted["max_position_embeddings"] = max(length, wanted.get("max_position_embeddings", 0))
    return wanted


def dests_of(name: str, values: Values, table: FlagTable) -> Values:
    """The destinations that give the field `name` its value among `values`."""
    if name in _WRITTEN:
        return _WRITTEN[name](values[name], values)
    return {SHARED_WITH_LATENT.get(name) or table.dest_of(name) or "": values[name]}


def _flags_of(name: str, wanted: Values, table: FlagTable) -> list[list[str]]:
    changed = (
        flag_for(value, table, sorted(table.names_of(dest), key=len))
        for dest, value in dests_of(name, wanted, table).items()
        if value is not None and value != table.defaults.get(dest, value)
    )
    return [flag for flag in changed if flag]


def flag_for(value: Any, table: FlagTable, names: Iterable[str]) -> list[str] | None:
    """The first of `names` that gives a value, with its words; None if the parser takes none."""
    for name in names:
        flag = table.flags[name]
        if flag.kind is None:
            if flag.const == value:
                return [name]
            continue
        entries = value if flag.nargs and isinstance(value, list | tuple) else [value]
        words = [_word(entry, flag) for entry in entries]
        try:
            convert(flag, words)
        except BadValue:
            continue
        # argparse would take the value for a flag.
        dashed = len(words) == 1 and words[0].startswith("-")
        return [f"{name}={words[0]}"] if dashed else [name, *words]
    return None


def _word(value: Any, flag: Flag) -> str:
    if flag.kind == "json":
        return json.dumps(value)
    if isinstance(value, list | tuple):
        is_pattern = flag.kind == "pattern"
        return f"({pattern_text(list(value))})" if is_pattern else ",".join(map(str, value))
    if isinstance(value, float) and value.is_integer() and flag.kind == "int":
        return str(int(value))
    return str(value)


def _missed(by_field: dict[str, list[list[str]]], wanted: Values, table: FlagTable) -> set[str]:
    given = _read_back(CommandLine(by_field, {}).flags, table)
    return {name for name, value in wanted.items() if not _same(name, value, given.get(name, ...))}


def _same(name: str, wanted: Any, given: Any) -> bool:
    if name == "pipeline_model_parallel_layout" and wanted and isinstance(given, str):
        return parse_layout(wanted) == parse_layout(given)
    if isinstance(given, NormalInit) and wanted is None:  # the plain form of a derived one
        return True
    if name in _OFF_UNLESS_STATED and given is None:
        return wanted is False
    if isinstance(wanted, list | tuple):
        return list(wanted) == (list(given) if isinstance(given, list | tuple) else [given])
    return bool(wanted == given)


def _read_back(flags: list[list[str]], table: FlagTable) -> dict[str, Any]:
    """The resolved fields of a command line."""
    arguments, formulas = Arguments(table, Environment()), computed(table)
    for first, *words in flags:
        name, *joined = first.split("=", 1)
        flag = table.flags[name]
        arguments.values[flag.dest] = convert(flag, joined + words)
        arguments.written[flag.dest] = Written(None, name)
    values = _defaults(table)
    for name in list(values):
        try:
            if name in formulas:
                values[name] = formulas[name](arguments)
            elif dest := table.dest_of(name):
                values[name] = arguments.values[dest]
        except Unknown:
            del values[name]
    # Some of a config may be written without the sizes that every model has.
    sizes = ("num_layers", "hidden_size", "num_attention_heads")
    values = {name: v for name, v in values.items() if v is not None or name not in sizes}
    latent = bool(values.get("multi_latent_attention"))
    subject = Subject.to_derive(values, release=table.minor, mla=latent)
    scopes = {"parallel", "transformer", "moe", *(["mla"] if latent else [])}
    derive(subject, [step for step in STEPS if table.minor in step.span], scopes)
    return subject.known_fields()
