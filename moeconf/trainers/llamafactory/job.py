"""The job in a file of LlamaFactory's."""

import json
from typing import Any

from moeconf.config.catalog import JOB_SETTINGS
from moeconf.config.declare import PositiveInt
from moeconf.config.plain import show
from moeconf.config.typecheck import Mismatch, shape_of
from moeconf.readers.misplaced import is_unmistakable, report_misplaced
from moeconf.readers.opening import mapping_in
from moeconf.readers.reading import File, Pin, Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, PRECISION, Place
from moeconf.syntax.document import Path
from moeconf.syntax.limits import Refusal
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source
from moeconf.trainers.bridge import job as bridge
from moeconf.trainers.bridge.precision import apply_recipe
from moeconf.trainers.common.settings import Settings, add_model
from moeconf.trainers.common.view import TrainerSettings
from moeconf.trainers.llamafactory.rules import BAD_EXTRA_CONFIG, bad_llamafactory_setting
from moeconf.trainers.llamafactory.writing import set_writer

# MegatronBridgeArguments: the fields that it hands to the model, and its own settings.
_BRIDGE_FIELDS = frozenset(
    """
    tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size
    context_parallel_size virtual_pipeline_model_parallel_size sequence_parallel
    recompute_granularity recompute_method recompute_num_layers
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
    bias_activation_fusion apply_rope_fusion masked_softmax_fusion cross_entropy_loss_fusion
    moe_grouped_gemm moe_token_dispatcher_type calculate_per_token_loss
    """.split()  # noqa: SIM905
)
_BRIDGE_ONLY: dict[str, Any] = {
    "use_packed_sequences": bool,
    "mixed_precision": str,
    "megatron_pretrained_checkpoint": str,
    "export_hf_on_finish": bool,
    "extra_config": object,
}
_OWN: dict[str, Any] = _BRIDGE_ONLY | {
    "gradient_accumulation_steps": PositiveInt,
    "additional_configs": object,
    "model_name_or_path": str,
    "stage": str,
    "quantization_bit": object,
    "deepspeed": object,
}
_RENAMED = {"cutoff_len": "seq_length", "per_device_train_batch_size": "micro_batch_size"}
_BRIDGE_KEYS = _BRIDGE_FIELDS.union(_RENAMED, JOB_SETTINGS, ["bf16", "fp16"])
_NOT_MEGATRONS = ("fp8", "moe_aux_loss_coef")
"""LlamaFactory's keys for its other trainers, which look like fields."""
_SIZES = tuple(f"{axis}_parallel_size" for axis in ("tensor_model", "pipeline_model", "context"))
_UNSET = {
    "recompute_num_layers": None,
    "sequence_parallel": False,
    "stage": "sft",
    "finetuning_type": "lora",
    "quantization_bit": None,
    "deepspeed": None,
}
_FILLED_IN = {
    "expert_tensor_parallel_size",
    "moe_token_dispatcher_type",
    "moe_grouped_gemm",
    "global_batch_size",
}


def read(file: File) -> list[Reading]:
    settings = Settings(file)
    reading = settings.reading
    keys = {**file.document.root, **file.overrides}
    back_end = _back_end(file, keys)
    set_writer(reading, file, _RENAMED, _BRIDGE_KEYS if back_end == "bridge" else None)
    reading.pin = Pin("mcore_adapter", "0.13") if back_end == "mca" else Pin("LlamaFactory", "0.18")
    own = _read_keys(settings, keys, back_end)
    for size in (*_SIZES, "expert_model_parallel_size"):
        if size not in reading.spoiled:
            reading.values.setdefault(size, 1)
    stated = _UNSET | {"back_end": back_end} | own
    locations = {key: file.document.location(key) for key in own}
    locations |= {field: place.location for field, place in reading.places.items()}
    reading.views["llamafactory"] = TrainerSettings(stated | reading.values, locations)
    if back_end == "bridge":
        _apply_bridge_defaults(settings, own, keys)
    _read_extra_config(settings, own.get("extra_config"))
    _read_additional_configs(settings, own.get("additional_configs"))
    report_misplaced(reading, file.document, _is_idle)
    reading.override(
        {
            field: value
            for key, value in file.overrides.items()
            if (field := bridge.field_at(key) or key) not in (*_OWN, *_RENAMED)
            and (field in FIELDS or key not in file.document.root)
        }
    )
    reading.settle_precision(dict(reading.values))
    reading.leave_open(_FILLED_IN | PRECISION)
    add_model(reading, file, own.get("model_name_or_path"))
    _fill_in(reading, back_end)
    if back_end == "mca" and type(length := reading.values.get("seq_length")) is int:
        multiple = 8 if stated["stage"] == "pt" else 64  # to which its collator pads
        reading.values["seq_length"] = -(-length // multiple) * multiple
    _set_global_batch(reading, file, own.get("gradient_accumulation_steps", 1), back_end)
    if reading.values.get("finetuning_type", "oft") == "oft":  # adapters are the default
        reading.set("finetuning_type", "lora")
    bridge.finalize(reading)
    return [reading]


def _is_idle(path: Path, field: str) -> bool:
    return path != (field,) and path[0] not in _OWN and is_unmistakable(field)


def _back_end(file: File, keys: dict[Any, Any]) -> str | None:
    """`bridge` or `mca`, where a variable or a key tells which of the two will run."""
    for back_end, variable in (("mca", "USE_MCA"), ("bridge", "USE_MEGATRON_BRIDGE")):
        if (file.variable(variable) or "").lower() in ("1", "y", "true"):
            return back_end
    return "bridge" if keys.keys() & _BRIDGE_ONLY.keys() else None


def _read_keys(settings: Settings, keys: dict[Any, Any], back_end: str | None) -> dict[str, Any]:
    """Set the fields, and return LlamaFactory's own settings. A null leaves the default."""
    reading = settings.reading
    own: dict[str, Any] = {}
    for key, written in keys.items():
        field, overridden = _RENAMED.get(key, key), key in settings.file.overrides
        place = settings.place((key,), field, written)
        if overridden:
            place = Place(None, f"overridden: {as_override(key, written)}")
        if key in _NOT_MEGATRONS or written is None:
            continue
        if field not in FIELDS and key not in _OWN:
            if not overridden:
                settings.report_if_misspelt(key, [*FIELDS, *_OWN, *_RENAMED], place)
            continue
        value = settings.resolve(written, (key,), field)
        if value is None:
            continue
        if key in _OWN:
            own |= _own_setting(reading, key, value, place)
        elif back_end == "bridge" and not overridden and key not in _BRIDGE_KEYS:
            message = f"LlamaFactory's Megatron Bridge back end has no key {key}"
            hint = f'Move it into extra_config, as "model.{key}".'
            reading.report(bad_llamafactory_setting, message, place.location, [key], hint)
        elif key == "recompute_modules" and isinstance(value, str):
            reading.set(field, value.split(","), place)
        else:
            reading.set(field, value, place)
    return own


def _own_setting(reading: Reading, key: str, value: Any, place: Place) -> dict[str, Any]:
    try:
        return {key: shape_of(_OWN[key]).check(value)}
    except Mismatch as mismatch:
        reading.report(bad_llamafactory_setting, f"{key} {mismatch.message}", place.location, [key])
        return {}


def _apply_bridge_defaults(settings: Settings, own: dict[str, Any], keys: dict[Any, Any]) -> None:
    reading, name = settings.reading, own.get("mixed_precision")
    place = settings.place(("mixed_precision",), "", name) if name else None
    if reading.values.get("fp16") is True and not name:
        reading.notes.append("fp16 does not reach the model: mixed_precision is bf16_mixed")
    apply_recipe(reading, name or "bf16_mixed", place)
    ranks = reading.values.get("context_parallel_size")
    if type(ranks) is int and ranks > 1 and keys.get("stage", "sft") == "sft":
        reading.set("calculate_per_token_loss", True)


def _open_json(settings: Settings, key: str, value: Any) -> dict[Any, tuple[Any, Place]]:
    """The entries of a mapping that is given as such, as JSON text or as the path of a file."""
    file = settings.file
    document = file.document
    prefix: tuple[str, ...] = (key,)
    location = document.location(key)
    if isinstance(value, str) and value.strip().startswith("{"):
        try:
            parse_document(Source(key, value))  # for its limits
            value = {name: _typed(entry) for name, entry in json.loads(value).items()}
        except (Refusal, ValueError) as error:
            cause = error.diagnostic.message if isinstance(error, Refusal) else error
            raise Refusal(BAD_EXTRA_CONFIG, f"{key} is no valid JSON: {cause}", location) from None
    elif isinstance(value, str):
        if (path := settings.file.find(value.strip())) is None:
            raise Refusal(
                BAD_EXTRA_CONFIG, f"{key} names {show(value)}, which is no file", location
            )
        document, prefix = mapping_in(file.loader.read(path)), ()
        value = document.root
    if not isinstance(value, dict):
        raise Refusal(BAD_EXTRA_CONFIG, f"{key} is {show(value)}, not a JSON object", location)
    return {
        name: (
            entry,
            Place(document.location(*prefix, name), f"{key}'s {as_override(name, entry)}"),
        )
        for name, entry in value.items()
    }


def _typed(value: Any) -> Any:
    """LlamaFactory reads a quoted true or false in inline JSON as the boolean."""
    return (
        {"true": True, "false": False}.get(value.lower(), value)
        if isinstance(value, str)
        else value
    )


def _entries(settings: Settings, key: str, value: Any) -> dict[Any, tuple[Any, Place]]:
    try:
        return {} if value is None else _open_json(settings, key, value)
    except Refusal as refusal:
        settings.reading.refuse(refusal, key)
        return {}


def _read_extra_config(settings: Settings, extra: Any) -> None:
    reading = settings.reading
    for path, (value, place) in _entries(settings, "extra_config", extra).items():
        section, dot, key = str(path).partition(".")
        if field := bridge.field_at(path):
            bridge.set_field(reading, field, value, place)
        elif path == "mixed_precision" and isinstance(value, str):
            apply_recipe(reading, value, place)
        elif section == "model" and dot:
            if not settings.report_if_misspelt(key, FIELDS, place):
                reading.notes.append(f"{path} in extra_config is no field, and went unchecked")
        elif section not in bridge.SECTIONS or not (dot or value is None or section == "env_vars"):
            message = f"the key {show(path)} of extra_config is no path to a setting of Bridge's"
            hint = f'Write "model.{path}".' if path in FIELDS else None
            reading.report(BAD_EXTRA_CONFIG, message, place.location, ["extra_config"], hint)


def _read_additional_configs(settings: Settings, additional: Any) -> None:
    """mcore_adapter's counterpart of extra_config, whose keys are plain fields."""
    for key, (value, place) in _entries(settings, "additional_configs", additional).items():
        if key in FIELDS:
            settings.reading.set(key, value, place)
        else:
            settings.report_if_misspelt(key, FIELDS, place)


def _fill_in(reading: Reading, back_end: str | None) -> None:
    """What mcore_adapter sets by itself. Where it may not be the back end, that is left open."""
    values, filled = reading.values, dict[str, Any]()
    recompute = {"recompute_method": "uniform", "recompute_num_layers": 1}
    if values.get("recompute_granularity") == "full" and values.keys().isdisjoint(recompute):
        filled |= recompute
    if (
        1
        not in (values.get("tensor_model_parallel_size"), values.get("expert_model_parallel_size"))
        and back_end != "bridge"
    ):
        filled["sequence_parallel"] = True
    reading.open |= filled if back_end is None else dict.fromkeys(filled, ...)
    if back_end == "mca":
        for field in filled.keys() - reading.spoiled:
            if not values.get(field):
                reading.set(field, filled[field])
    if values.get("num_moe_experts"):
        reading.open["moe_token_dispatcher_type"] = "allgather" if back_end == "mca" else "alltoall"


def _set_global_batch(reading: Reading, file: File, steps: int, back_end: str | None) -> None:
    values = reading.values
    names = ("micro_batch_size", *_SIZES, "expert_model_parallel_size")
    sizes = [values.get(name) for name in names]
    if not (file.env.gpus and back_end and all(type(size) is int and size > 0 for size in sizes)):
        return
    micro, tensor, pipeline, context, expert = (values[name] for name in names)
    # The Bridge back end divides by the expert ranks as well.
    ranks = tensor * pipeline * context * (expert if back_end == "bridge" else 1)
    if "global_batch_size" not in values:
        place = Place(
            file.document.location("gradient_accumulation_steps"),
            f"gradient_accumulation_steps: {steps}",
        )
        reading.set("global_batch_size", max(micro * steps * file.env.gpus // ranks, micro), place)
