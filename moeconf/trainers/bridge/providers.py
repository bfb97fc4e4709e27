"""What Megatron Bridge's provider for a model sets, before a trainer applies its own settings."""

from collections.abc import Collection
from typing import Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.fields.job import JobFields, OptimizerFields
from moeconf.readers import huggingface
from moeconf.readers.reading import Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.syntax.hydra.tree import Tree, dotted, path_of
from moeconf.syntax.limits import MOST_FINDINGS, Refusal
from moeconf.syntax.parsing import parse_document
from moeconf.trainers.bridge.job import set_field
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.common.settings import find_architecture

JOB_ONLY = frozenset([*OptimizerFields.__annotations__, *JobFields.__annotations__]) - {
    "seq_length",
    "vocab_size",
    "make_vocab_size_divisible_by",
    "share_embeddings_and_output_weights",
}
"""Fields that no provider has."""

_ALWAYS = {
    "masked_softmax_fusion": True,
    "cross_entropy_loss_fusion": True,
    "deallocate_pipeline_outputs": True,
    "attention_softmax_in_fp32": False,
}
_BY_TRAIT: dict[str, dict[str, Any]] = {
    "num_moe_experts": {"moe_grouped_gemm": True, "moe_permute_fusion": True},
    **dict.fromkeys(
        ("multi_latent_attention", "moe_router_enable_expert_bias"),  # DeepSeek, Kimi and GLM
        dict.fromkeys(
            (
                "moe_shared_expert_overlap",
                "bias_activation_fusion",
                "bias_dropout_fusion",
                "persist_layer_norm",
            ),
            True,
        ),
    ),
    "glu_linear_offset": {"bias_activation_fusion": True},  # gpt-oss
}
"""What the providers add for the families whose config.json gives the field on the left."""
_UNDECIDED = ("moe_router_dtype", "gradient_accumulation_fusion")
"""These differ within such a group, or follow from what is installed."""


def add_provider(keys: Keys, name: Any, hf_overrides: str | None, is_main: bool) -> Reading | None:
    """Put the provider of the model `name` beneath the job's fields, and return the model.

    The mapping at `hf_overrides` edits its config.json. --model stands for the main job's model.
    """
    reading = keys.reading
    model = _find(keys, name, is_main)
    if model is not None and hf_overrides and keys.section(hf_overrides):
        model = _edited(keys, model, hf_overrides)
    provided = dict(_ALWAYS)
    for trait, fields in _BY_TRAIT.items():
        if model is None:
            reading.leave_open(fields)
        elif model.values.get(trait):
            provided |= fields
    reading.leave_open([*_UNDECIDED, *(ARCHITECTURE if model is None else ())])
    for field in provided.keys() - reading.values.keys() - keys.unknown - reading.spoiled:
        keys.set(field, provided[field])
    reading.fill_from(model)
    # The model's file has a coefficient even where the trainer turns its loss off.
    if (coefficient := "moe_aux_loss_coeff") in reading.implied:
        place = reading.places.get(coefficient, Place(None))
        reading.places[coefficient] = place._replace(by_default=True)
    return model


def _find(keys: Keys, name: Any, is_main: bool) -> Reading | None:
    file = keys.file if is_main else keys.file._replace(model=None)
    entry = (__name__, name, is_main, repr(file.overrides.get("num_layers")))
    if entry not in file.cache:
        scratch = Reading()
        file.cache[entry] = find_architecture(scratch, file, name), scratch.notes
    model, notes = file.cache[entry]
    keys.reading.notes += notes
    return model  # type: ignore[no-any-return]


def _edited(keys: Keys, model: Reading, section: str) -> Reading:
    place = model.places.get("hidden_size")
    source = keys.file.loader.sources.get(place.location.path) if place and place.location else None
    if source is None:
        keys.reading.notes.append(f"{section} was not applied, since the model is no file")
        return model
    tree = Tree.of(parse_document(source))
    for name in keys.section(section):
        key = dotted((*path_of(section), name))
        with keys.making():
            tree.put((name,), keys.get(key), keys.place_of(key).location)
    overrides = {k: v for k, v in keys.file.overrides.items() if k == "num_layers"}
    try:
        return huggingface.read(keys.file._replace(document=tree, overrides=overrides))[0]
    except Refusal as refusal:
        keys.reading.notes.append(f"{section} was not applied: {refusal.diagnostic.message}")
        return model


def read_model_fields(keys: Keys, section: str, skipped: Collection[Any] = ()) -> None:
    """Read a mapping whose entries a trainer sets on the provider."""
    reading, passed_over = keys.reading, []
    for name in list(keys.section(section))[: 10 * MOST_FINDINGS]:
        key = f"{section}.{name}"
        if name in skipped:
            continue
        if name not in FIELDS:
            if not keys.report_if_misspelt(name, FIELDS, keys.place_of(key)):
                passed_over.append(str(name)[:100])
        elif name in JOB_ONLY:
            keys.idle.append((keys.tree.origin(path_of(key)), name))
        else:
            reading.values.pop(name, None)
            keys.copy(name, key)
            if name in ("fp8", "fp4") and reading.values.get(name) is False:
                reading.values[name] = None
            if name in reading.values:
                set_field(reading, name, reading.values[name], reading.places[name])
    if passed_over:
        listed = ", ".join(passed_over[:8]) + ", ..." * (len(passed_over) > 8)
        what = f"keys of {section.rpartition('.')[2]} that are no fields went unchecked"
        reading.notes.append(f"{what}, and must be attributes of the model's provider: {listed}")
