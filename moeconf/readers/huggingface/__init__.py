"""A Hugging Face config.json, which gives the architecture and nothing of how it is run."""

from typing import Annotated, Any, Literal

from moeconf.config.declare import MAX_LAYERS, NonNegativeFloat, PositiveInt, Range
from moeconf.config.plain import show
from moeconf.readers.huggingface import attention
from moeconf.readers.huggingface.families import FAMILIES, WRAPPERS
from moeconf.readers.huggingface.keys import ModelKeys
from moeconf.readers.huggingface.stored import stored_precision
from moeconf.readers.huggingface.vision import tower_parameters
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import PRECISION, Place, precision_fields
from moeconf.rules.files import OTHER_FAMILY
from moeconf.syntax.document import Document
from moeconf.syntax.limits import Refusal

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "squared_relu",
    "quick_gelu": "quick_gelu",
}
_MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def recognises(document: Document) -> bool:
    keys = document.root
    return "architectures" in keys or ("model_type" in keys and "num_layers" not in keys)


def read(file: File) -> list[Reading]:
    reading = Reading()
    reading.family = _family_name(file.document)
    family = FAMILIES[reading.family]
    reading.write = None
    reading.report_duplicates(file.document)
    keys = ModelKeys(file, family, reading)
    reading.values.update(family.fields)
    for part in (_read_decoder, _read_precision, attention.heads, *family.parts):
        part(keys)
    with keys.making():
        for what in family.inexpressible:
            keys.cannot_express(what)
    if reading.values.get("num_moe_experts"):
        reading.values.update({k: v for k, v in family.fields.items() if k.startswith("moe_")})
        if (
            reading.values.get("position_embedding_type") == "rope"
            and "rope_type" not in keys.values
        ):
            # MoEConfig has this field of latent attention too, and its default would read as YaRN.
            reading.set("rope_type", "rope", Place(None, by_default=True))
    reading.stored_precision = stored_precision(file.document.root)
    if "vision_config" in file.document.root or "thinker_config" in file.document.root:
        reading.notes.append("only the language model was read, not vision_config")
        reading.tower_parameters = tower_parameters(file.document.root)

    reading.implied.update(reading.values)
    reading.override(file.overrides)
    reading.settle_precision(stated=file.overrides)
    return [reading]


def _read_decoder(keys: ModelKeys) -> None:
    keys.copy("num_layers", Annotated[int, Range(ge=1, le=MAX_LAYERS)], "num_hidden_layers")
    keys.copy("hidden_size", PositiveInt, "hidden_size")
    width: Any = PositiveInt | None if keys.has_default("intermediate_size") else PositiveInt
    keys.copy("ffn_hidden_size", width, "intermediate_size")
    for name in ("vocab_size", "max_position_embeddings"):
        keys.copy(name, PositiveInt | None, name, default=None)
    keys.copy("layernorm_epsilon", NonNegativeFloat, "rms_norm_eps")
    keys.copy("init_method_std", NonNegativeFloat, "initializer_range")
    with keys.making("share_embeddings_and_output_weights"):
        outer = _outer_tying(keys.document.root)
        tied = keys.get(bool, "tie_word_embeddings") if outer is None else outer
        keys.set("share_embeddings_and_output_weights", tied)
    with keys.making("activation_func"):
        if "activation_func" not in keys.family.fields:
            names: Any = tuple(_ACTIVATIONS)
            keys.set("activation_func", _ACTIVATIONS[keys.get(Literal[names], "hidden_act")])
    with keys.making("mtp_num_layers"):
        depths = keys.get(Annotated[int, Range(ge=0, le=MAX_LAYERS)] | None, *_MTP_KEYS, default=0)
        if "mtp_num_layers" not in keys.family.fields:
            keys.set("mtp_num_layers", depths or None)
        elif depths and "mtp_num_layers" not in keys.overrides:
            keys.reading.notes.append("the MTP layers are left out, as this family's trainers do")


def _outer_tying(root: dict[str, Any]) -> bool | None:
    """The output layer belongs to the whole model, so a key outside text_config wins."""
    if "llm_config" in root:  # that is a whole model
        return None
    for section in (root.get("thinker_config"), root):
        if isinstance(section, dict) and isinstance(section.get("tie_word_embeddings"), bool):
            return bool(section["tie_word_embeddings"])
    return None


def _family_name(document: Document) -> str:
    name = document.root.get("model_type")
    if isinstance(name, str) and name in WRAPPERS:
        inner = document.root.get(WRAPPERS[name])
        name = inner.get("model_type") if isinstance(inner, dict) else None
    if isinstance(name, str) and name.removesuffix("_text") in FAMILIES:
        return name.removesuffix("_text")
    if name is None:
        message = "the file has no model_type, so the model's family is unknown"
    else:
        message = f"the model family {show(name)} is not one that moeconf reads"
    hint = f"{OTHER_FAMILY.hint} The families read are {', '.join(FAMILIES)}."
    raise Refusal(OTHER_FAMILY, message, document.location("model_type"), hint)


def _read_precision(keys: ModelKeys) -> None:
    with keys.making(*sorted(PRECISION)):
        kind = Literal["bfloat16", "float16", "float32"] | None
        # A file without the key is one of quantized weights, such as gpt-oss's, trained in bf16.
        dtype = keys.get(kind, "dtype", "torch_dtype", default=None) or "bfloat16"
        for field, value in precision_fields(dtype).items():
            keys.set(field, value)
