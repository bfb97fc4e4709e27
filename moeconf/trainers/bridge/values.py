"""Megatron Bridge's spelling of values: torch's dtypes, and objects as `{_target_: ...}`."""

from typing import Any

from moeconf.config.catalog import JOB_SETTINGS
from moeconf.readers.reading import Reading
from moeconf.readers.values import Place, takes
from moeconf.trainers.bridge.tables import KEYS

_DTYPE_SYNONYMS = [
    ("float32", "fp32", "float"),
    ("bfloat16", "bf16"),
    ("float16", "fp16", "half"),
    ("fp8", "uint8"),
]
_ATTENTION_BACKENDS = dict(enumerate(KEYS["model.attention_backend"]["choices"], start=1))
"""A dump gives the number of the enum's member."""


class _UnknownObject(Exception):
    """An object that its dump does not describe."""


def set_field(reading: Reading, field: str, value: Any, place: Place) -> None:
    """Set a field from Bridge's spelling of its value."""
    try:
        value = _without_objects(value, field)
    except _UnknownObject:
        reading.values.pop(field, None)
        if _bears_on_the_checks(field):
            reading.leave_open([field])
            reading.notes.append(f"{field} is an object that moeconf does not know")
        return
    if isinstance(value, str) and _holds_a_dtype(field):
        value = _dtype_for(field, value)
    if value is None and not takes(field, None):  # Bridge's providers leave it to Megatron
        reading.values.pop(field, None)
    else:
        reading.set(field, value, place)


def _bears_on_the_checks(field: str) -> bool:
    """Of the fields that hold functions, only the activation does."""
    return field == "activation_func" or not field.endswith(("_func", "init_method"))


def _holds_a_dtype(field: str) -> bool:
    """Bridge converts the names of torch's dtypes. A field that holds text gets it as it is."""
    return field.endswith("_dtype") and (field in JOB_SETTINGS or takes(field, "bfloat16"))


def _dtype_for(field: str, name: str) -> str:
    """The name by which a field knows a dtype."""
    name = name.removeprefix("torch.")
    synonyms = next((names for names in _DTYPE_SYNONYMS if name in names), ())
    return next((synonym for synonym in synonyms if takes(field, synonym)), name)


def _without_objects(value: Any, field: str) -> Any:
    """Replace `{_target_: torch.bfloat16}` by its name. Nothing is imported or called."""
    if isinstance(value, list):
        return [_without_objects(entry, field) for entry in value]
    if not (isinstance(value, dict) and "_target_" in value):
        return value
    name = str(value["_target_"]).rpartition(".")[2]
    arguments = {key: entry for key, entry in value.items() if not str(key).startswith("_")}
    candidates = [value.get("_name_"), _dtype_for(field, name), arguments.get("input_data")]
    match name, value.get("_args_"):
        case "AttnBackend", [int(number)]:
            candidates.append(_ATTENTION_BACKENDS.get(number))
        case "normal_", _:
            candidates.append({"std": arguments.get("std")})
        case "WideResidualConfig", _:
            return arguments
    for candidate in filter(None, candidates):
        if field != "quant_recipe" and (takes(field, candidate) or takes(field, [candidate])):
            return candidate
    raise _UnknownObject
