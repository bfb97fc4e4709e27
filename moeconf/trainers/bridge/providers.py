"""What Megatron Bridge's provider for a model sets, before a trainer applies its own settings."""

import itertools
from collections.abc import Collection
from typing import Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.fields.job import JobFields, OptimizerFields
from moeconf.config.plain import shorten
from moeconf.readers.models import read_source
from moeconf.readers.reading import Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.syntax.hydra.tree import Tree, dotted, path_of
from moeconf.syntax.limits import MOST_FINDINGS, Refusal
from moeconf.trainers.bridge.tables import KEYS, provider_of
from moeconf.trainers.bridge.values import set_field
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.common.settings import find_architecture, first_few

JOB_ONLY = frozenset(
    field
    for field in (*OptimizerFields.__annotations__, *JobFields.__annotations__)
    if f"model.{field}" not in KEYS
)
"""Fields that no provider has."""

OF_THE_BASE_CLASS = (
    "masked_softmax_fusion",
    "cross_entropy_loss_fusion",
    "deallocate_pipeline_outputs",
    "attention_softmax_in_fp32",
)
"""Fields that are taken from the model's provider, or else from the class that most derive from."""
OF_THE_FAMILY = (
    "moe_grouped_gemm",
    "moe_permute_fusion",
    "moe_shared_expert_overlap",
    "bias_activation_fusion",
    "bias_dropout_fusion",
    "persist_layer_norm",
)
"""Fields that are taken from the model's provider, and are open without a model."""
_ALWAYS_OPEN = ("moe_router_dtype", "gradient_accumulation_fusion")
_LAYOUT_OF_FAMILY = {"deepseek_v4": {"is_hybrid_model": False, "custom_layer_spec": True}}
"""Bridge builds this as a GPT model, whose layers have both attention and experts."""
_MOST_ENTRIES = 10 * MOST_FINDINGS


def add_provider(keys: Keys, name: Any, hf_overrides: str | None, is_main: bool) -> Reading | None:
    """Put the provider of the model `name` beneath the job's fields, and return the model.

    The mapping at `hf_overrides` edits its config.json. --model stands for the main job's model.
    """
    reading = keys.reading
    model = _find_model(keys, name, is_main)
    if model is not None:
        model = _as_bridge_builds_it(keys, model, hf_overrides)
    if model is None:
        reading.leave_open([*OF_THE_FAMILY, *ARCHITECTURE])
    reading.leave_open(_ALWAYS_OPEN)
    decided = reading.values.keys() | keys.unknown | reading.spoiled
    for field, value in _provided_fields(model).items():
        if field not in decided:
            keys.set(field, value)
    reading.fill_from(model)
    # The model's file has a coefficient even where the trainer turns its loss off.
    if "moe_aux_loss_coeff" in reading.implied:
        place = reading.places.get("moe_aux_loss_coeff", Place(None))
        reading.places["moe_aux_loss_coeff"] = place._replace(by_default=True)
    return model


def _provided_fields(model: Reading | None) -> dict[str, Any]:
    if model is None:
        return {field: KEYS[f"model.{field}"]["default"] for field in OF_THE_BASE_CLASS}
    provider = provider_of(model)
    taken = (*OF_THE_BASE_CLASS, *OF_THE_FAMILY)
    return {field: provider[field] for field in taken if field in provider}


def _find_model(keys: Keys, name: Any, is_main: bool) -> Reading | None:
    file = keys.file if is_main else keys.file._replace(model=None)
    entry = (__name__, name, is_main, repr(file.overrides.get("num_layers")))
    if entry not in file.cache:
        scratch = Reading()
        file.cache[entry] = find_architecture(scratch, file, name), scratch
    found: tuple[Reading | None, Reading] = file.cache[entry]
    model, search = found
    keys.reading.notes += search.notes
    keys.reading.model = search.model
    return model


def _as_bridge_builds_it(keys: Keys, model: Reading, section: str | None) -> Reading:
    """The model, read again where the entries of `section`, or Bridge itself, make it differ."""
    source, fields = model.model, _LAYOUT_OF_FAMILY.get(model.family or "", {})
    names = keys.section(section) if section else {}
    if source is None or source.document is None or not (names or fields):
        return model
    tree = Tree.of(source.document)
    for name in names:
        key = dotted((*path_of(section or ""), name))
        with keys.making():
            tree.put((name,), keys.get(key), keys.place_of(key).location)
    try:
        return read_source(source._replace(document=tree), keys.file, fields)
    except Refusal as refusal:
        keys.reading.notes.append(f"{section} was not applied: {refusal.diagnostic.message}")
        return model


def read_model_fields(keys: Keys, section: str, skipped: Collection[Any] = ()) -> None:
    """Read a mapping whose entries a trainer sets on the provider."""
    passed_over = []
    for name in itertools.islice(keys.section(section), _MOST_ENTRIES):
        key = f"{section}.{name}"
        if name in skipped:
            continue
        if name in JOB_ONLY:
            keys.idle.append((keys.tree.origin(path_of(key)), name))
        elif name in FIELDS:
            _read_model_field(keys, name, key)
        elif not keys.report_if_misspelt(name, FIELDS, keys.place_of(key)):
            passed_over.append(shorten(str(name)))
    if passed_over:
        keys.reading.notes.append(
            f"keys of {path_of(section)[-1]} that are no fields went unchecked, and must be "
            f"attributes of the model's provider: {first_few(passed_over, 8)}"
        )


def _read_model_field(keys: Keys, field: str, key: str) -> None:
    reading = keys.reading
    reading.values.pop(field, None)
    keys.copy(field, key)
    if field not in reading.values:
        return
    value = reading.values[field]
    if field in ("fp8", "fp4") and value is False:  # Megatron only asks whether these are true
        value = None
    set_field(reading, field, value, reading.places[field])
