"""The job in a file of LlamaFactory's."""

from typing import Any

from moeconf.config.typecheck import Mismatch, shape_of
from moeconf.model.trainer_stack import ADAPTERS, Adapters
from moeconf.readers.misplaced import is_unmistakable, report_misplaced
from moeconf.readers.reading import File, Pin, Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, PRECISION, Place
from moeconf.rules.edits import CP, EP, PP, TP
from moeconf.syntax.document import Path
from moeconf.trainers.bridge.adapters import DEFAULT_SHARING
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.startup import finalize
from moeconf.trainers.common.settings import Settings, add_model
from moeconf.trainers.llamafactory import back_ends
from moeconf.trainers.llamafactory.extra_config import read_additional_configs, read_extra_config
from moeconf.trainers.llamafactory.names import (
    BRIDGE_KEYS,
    FIELD_OF_KEY,
    NOT_MEGATRONS,
    OWN,
    BackEnd,
    default_of,
)
from moeconf.trainers.llamafactory.resuming import checkpoint_of
from moeconf.trainers.llamafactory.rules import bad_llamafactory_setting
from moeconf.trainers.llamafactory.view import LlamaFactoryView
from moeconf.trainers.llamafactory.writing import set_writer

_LEFT_TO_THE_BACK_END = (
    "expert_tensor_parallel_size",
    "moe_token_dispatcher_type",
    "moe_grouped_gemm",
    "global_batch_size",
    *PRECISION,
)
_OF_THE_OPTIMIZER = ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
_JUDGED_WHEN_UNSET = (
    "stage",
    "finetuning_type",
    "quantization_bit",
    "deepspeed",
    "sequence_parallel",
    "recompute_num_layers",
)


def read(file: File) -> list[Reading]:
    settings = Settings(file)
    reading = settings.reading
    keys = {**file.document.root, **file.overrides}
    back_end = back_ends.back_end_of(file, keys)
    set_writer(reading, file, back_end)
    if back_end is BackEnd.MCORE_ADAPTER:
        reading.pin = Pin("mcore_adapter", "0.13")
    else:
        reading.pin = Pin("LlamaFactory", "0.18")

    own = _read_keys(settings, keys, back_end)
    for size in (TP, PP, CP, EP):
        if size not in reading.spoiled:
            reading.values.setdefault(size, default_of(size))
    _set_defaults(reading, back_end)
    view = _view(settings, own, back_end)
    reading.views[view.scope] = view
    if back_end is BackEnd.BRIDGE:
        back_ends.apply_bridge_settings(settings, own.get("mixed_precision"), view.stage)
    read_extra_config(settings, own.get("extra_config"))
    read_additional_configs(settings, own.get("additional_configs"))
    report_misplaced(reading, file.document, _is_idle)
    _override(reading, file)

    reading.settle_precision(dict(reading.values))
    reading.leave_open(_LEFT_TO_THE_BACK_END)
    add_model(reading, file, own.get("model_name_or_path"))
    back_ends.fill_in(reading, back_end)
    if back_end is BackEnd.MCORE_ADAPTER:
        back_ends.pad_for_mcore_adapter(reading, view.stage)
    if back_end is not None:
        steps = own.get("gradient_accumulation_steps", default_of("gradient_accumulation_steps"))
        back_ends.set_global_batch(reading, file, steps, back_end)
    if "finetuning_type" not in reading.values:
        reading.set("finetuning_type", default_of("finetuning_type"))
    elif reading.values["finetuning_type"] == "oft":  # adapters too, on a frozen model
        reading.set("finetuning_type", "lora")
    if reading.values["finetuning_type"] == "lora":
        _set_default(reading, "lora_rank", default_of("lora_rank"))
        _set_default(reading, "lora_dropout", default_of("lora_dropout"))
        if back_end is BackEnd.BRIDGE:
            reading.set("lora_dropout", 0.0)  # it does not pass its own on
            _set_default(reading, "lora_expert_sharing", DEFAULT_SHARING)
            reading.views[ADAPTERS] = Adapters()  # it passes over lora_target
    reading.checkpoint = checkpoint_of(file, keys)
    finalize(reading)
    return [reading]


def _set_defaults(reading: Reading, back_end: BackEnd | None) -> None:
    for key, field in FIELD_OF_KEY.items():
        _set_default(reading, field, default_of(key))
    is_turned_off = any(reading.values.get(key) is False for key in _OF_THE_OPTIMIZER)
    if back_end is None or (back_end is BackEnd.BRIDGE and is_turned_off):
        reading.leave_open(_OF_THE_OPTIMIZER)  # Bridge reconciles them in ways of its own
    elif back_end is BackEnd.BRIDGE:
        for key in _OF_THE_OPTIMIZER:
            _set_default(reading, key, default_of(key))


def _set_default(reading: Reading, field: str, value: Any) -> None:
    if field not in reading.values and field not in reading.spoiled:
        reading.set(field, value, Place(None, f"by default {as_override(field, value)}", True))


def _read_keys(
    settings: Settings, keys: dict[Any, Any], back_end: BackEnd | None
) -> dict[str, Any]:
    """Set the fields, and return LlamaFactory's own settings. A null leaves the default."""
    reading = settings.reading
    own: dict[str, Any] = {}
    for key, written in keys.items():
        is_adapters_fp8 = key == "fp8" and type(written) is str and back_end is not BackEnd.BRIDGE
        if (key in NOT_MEGATRONS and not is_adapters_fp8) or written is None:
            continue
        field = FIELD_OF_KEY.get(key, key)
        is_overridden = key in settings.file.overrides
        if is_overridden:
            place = Place(None, f"overridden: {as_override(key, written)}")
        else:
            place = settings.place((key,), field, written)
        if field not in FIELDS and key not in OWN:
            if not is_overridden:
                settings.report_if_misspelt(key, [*FIELDS, *OWN, *FIELD_OF_KEY], place)
            continue
        value = settings.resolve(written, (key,), field)
        if value is None:
            continue
        if key in OWN:
            own |= _own_setting(reading, key, value, place)
        elif back_end is BackEnd.BRIDGE and not is_overridden and key not in BRIDGE_KEYS:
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
        return {key: shape_of(OWN[key]).check(value)}
    except Mismatch as mismatch:
        reading.report(bad_llamafactory_setting, f"{key} {mismatch.message}", place.location, [key])
        return {}


def _view(settings: Settings, own: dict[str, Any], back_end: BackEnd | None) -> LlamaFactoryView:
    reading = settings.reading
    values = {key: default_of(key) for key in _JUDGED_WHEN_UNSET} | own | reading.values
    values["uses_bridge"] = back_end is BackEnd.BRIDGE
    values["uses_mcore_adapter"] = back_end is BackEnd.MCORE_ADAPTER
    locations = {key: settings.file.document.location(key) for key in own}
    locations |= {field: place.location for field, place in reading.places.items()}
    return LlamaFactoryView(values, locations)


def _is_idle(path: Path, field: str) -> bool:
    """Whether a field that stands at `path` is a mistake, since nothing reads it there."""
    return path != (field,) and path[0] not in OWN and is_unmistakable(field)


def _override(reading: Reading, file: File) -> None:
    """Put the caller's fields above extra_config. A name that is nobody's is reported later."""
    for key, value in file.overrides.items():
        name = field_at(key) or key
        is_read_already = name in OWN or name in FIELD_OF_KEY
        if not is_read_already and (name in FIELDS or key not in file.document.root):
            reading.override({name: value})
