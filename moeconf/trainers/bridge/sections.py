"""Read the sections of a file of Megatron Bridge's that set fields."""

from typing import Any

from moeconf.config.catalog import JOB_SETTINGS
from moeconf.config.plain import show
from moeconf.readers.coverage import Coverage
from moeconf.readers.values import FIELDS
from moeconf.syntax.document import Document, Path
from moeconf.trainers.bridge.adapters import SHARING_KEYS, describe_adapters, expert_sharing
from moeconf.trainers.bridge.paths import BATCH_SIZES, FIELD_OF_KEY, JOB_SECTIONS, field_at
from moeconf.trainers.bridge.precision import apply_recipe
from moeconf.trainers.bridge.rules import BAD_BRIDGE_SECTION
from moeconf.trainers.bridge.tables import SECTIONS, keys_of
from moeconf.trainers.bridge.values import set_field
from moeconf.trainers.common.settings import Settings, first_few

_OF_MANY_CLASSES = ("dataset", "env_vars", "peft")
"""Sections whose keys depend on the recipe."""


def coverage(document: Document) -> Coverage | None:
    if document.is_made_by("megatron.bridge."):
        return None
    found = Coverage(document)
    present = [name for name in SECTIONS if document.has_section(name)]
    found.add((), {*SECTIONS, *FIELDS}, silent=[*present, "hydra"])
    other_sections = len(found.strange_paths)
    for name in present:
        if name in _OF_MANY_CLASSES:
            continue
        section = document.root[name]
        nested = [key for key in section if key in SECTIONS and isinstance(section[key], dict)]
        found.add((name,), {*keys_of(name), *FIELDS, "transformer"}, silent=nested)
        for key in nested:  # Bridge has its sections side by side
            found.add_strange((name, key), section[key])
    has_strange_keys_inside = len(found.strange_paths) > other_sections
    found.has_other_outline = other_sections >= len(present) and has_strange_keys_inside
    return found


def mapping_at(settings: Settings, name: str) -> dict[Any, Any]:
    """A section, or nothing where it is absent, null or no mapping."""
    section = settings.file.document.root.get(name)
    return section if isinstance(section, dict) else {}


def read_sections(settings: Settings, is_dump: bool) -> None:
    """In the order in which they overwrite each other at start-up."""
    _read_model(settings, _checked_mapping(settings, "model"), is_dump)
    for key, value in _checked_mapping(settings, "train").items():
        if key in BATCH_SIZES:
            _take(settings, key, value, ("train", key))
    _read_job_settings(settings)
    if not is_dump:
        _report_misspelt_job_settings(settings)
    _read_adapters(settings)
    _read_precision(settings)
    _read_overlap(settings, _checked_mapping(settings, "comm_overlap"), is_dump)


def _checked_mapping(settings: Settings, name: str) -> dict[Any, Any]:
    document = settings.file.document
    section = document.root.get(name)
    if section is not None and not isinstance(section, dict):
        message = f"{name} is {show(section)}, not a mapping"
        settings.reading.report(BAD_BRIDGE_SECTION, message, document.location(name))
    return mapping_at(settings, name)


def _take(settings: Settings, field: str, value: Any, path: Path) -> None:
    value = settings.resolve(value, path, field)
    if field not in settings.reading.spoiled:
        set_field(settings.reading, field, value, settings.place(path, field, value))


def _read_model(settings: Settings, model: dict[Any, Any], is_dump: bool) -> None:
    entries: dict[Path, Any] = {("model", key): value for key, value in model.items()}
    # Newer dumps keep Megatron's config in a section of its own.
    inner = entries.pop(("model", "transformer"), None)
    if isinstance(inner, dict):
        entries |= {("model", "transformer", key): value for key, value in inner.items()}
    passed_over = []
    for path, value in entries.items():
        key = "use_rope_scaling" if path[-1] == "rope_scaling" else path[-1]
        is_unused = key == "make_vocab_size_divisible_by" and not model.get("should_pad_vocab")
        if is_unused:
            continue
        if key in FIELDS:
            _take(settings, key, value, path)
        elif not str(key).startswith("_"):
            place = settings.place(path, key, value)
            if is_dump or not settings.report_if_misspelt(key, FIELDS, place):
                passed_over.append(str(key))
    if passed_over:
        settings.reading.notes.append(
            f"keys of model that are no fields went unchecked ({len(passed_over)}): "
            + first_few(passed_over, 5)
        )


def _read_job_settings(settings: Settings) -> None:
    for name in JOB_SECTIONS:
        for key, value in mapping_at(settings, name).items():
            # Two sections may hold one switch, and either turns it on.
            if key in JOB_SETTINGS and settings.reading.values.get(key) is not True:
                _take(settings, key, value, (name, key))
            elif key == "average_in_collective":
                _take(settings, "ddp_average_in_collective", value, (name, key))
            elif key == "grad_reduce_in_fp32" and isinstance(value, bool):
                _take(settings, "grad_reduce_in_bf16", not value, (name, key))


def _report_misspelt_job_settings(settings: Settings) -> None:
    for name in ("train", *JOB_SECTIONS, "comm_overlap"):
        section, known = mapping_at(settings, name), keys_of(name)
        fields = [key for key in known if field_at(f"{name}.{key}")]
        for key, value in section.items():
            if key not in known and key not in FIELDS:
                settings.report_if_misspelt(key, fields, settings.place((name, key), key, value))


def _read_adapters(settings: Settings) -> None:
    if settings.file.document.root.get("peft"):
        settings.reading.set("finetuning_type", "lora")
    if peft := mapping_at(settings, "peft"):
        _take(settings, "lora_rank", peft.get("dim"), ("peft", "dim"))
        if "dropout" in peft:
            _take(settings, "lora_dropout", peft["dropout"], ("peft", "dropout"))
        switches = [
            settings.resolve(peft.get(key, default), ("peft", key), "lora_expert_sharing")
            for key, default in SHARING_KEYS.items()
        ]
        if "lora_expert_sharing" not in settings.reading.spoiled:
            settings.reading.set("lora_expert_sharing", expert_sharing(*switches))
        if str(peft.get("_target_", "LoRA")).rpartition(".")[2] in ("LoRA", "VLMLoRA"):
            describe_adapters(settings.reading, peft.get)


def _read_precision(settings: Settings) -> None:
    """`mixed_precision` overwrites `model` at start-up, nulls included."""
    path = ("mixed_precision",)
    precision = settings.file.document.root.get("mixed_precision")
    if isinstance(precision, dict):
        for key, value in precision.items():
            field = FIELD_OF_KEY.get(key, key)
            # Of a field's two keys, the one with its own name wins if it is on.
            if field in FIELDS and (key == field or not precision.get(field)):
                _take(settings, field, value, (*path, key))
    elif precision is not None:
        name = settings.resolve(precision, path, "params_dtype")
        apply_recipe(settings.reading, name, settings.place(path, "", name))


def _read_overlap(settings: Settings, overlap: dict[Any, Any], is_dump: bool) -> None:
    """`comm_overlap` overwrites `model` too, but a null there lets Bridge decide."""
    reading, values = settings.reading, settings.reading.values
    if overlap and is_dump:
        is_pipelined = values.get("pipeline_model_parallel_size", 1) != 1
        is_interleaved = values.get("virtual_pipeline_model_parallel_size") not in (None, 1)
        reading.set("overlap_p2p_comm", is_pipelined and is_interleaved)
        reading.set("batch_p2p_comm", is_pipelined and not is_interleaved)
    for key, value in overlap.items():
        if key in FIELDS and value is not None:
            _take(settings, key, value, ("comm_overlap", key))
    keeps_whole_sequences = (
        values.get("tensor_model_parallel_size") == 1 or values.get("sequence_parallel") is False
    )
    if overlap.get("tp_comm_overlap") and keeps_whole_sequences:
        reading.set("tp_comm_overlap", False)
        reading.notes.append("Bridge turns tp_comm_overlap off without sequence parallelism")
