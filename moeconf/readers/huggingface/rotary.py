"""The rotary embeddings of a Hugging Face model, in Megatron's fields."""

from typing import Any

from moeconf.config.declare import Fraction, NonNegativeInt, PositiveFloat, PositiveInt
from moeconf.config.plain import show
from moeconf.readers.huggingface.keys import ModelKeys
from moeconf.readers.values import takes

POSITIONS = "position_embedding_type"
_YARN = {
    "rotary_scaling_factor": ("factor", 1.0),
    "original_max_position_embeddings": ("original_max_position_embeddings", 4096),
    "beta_fast": ("beta_fast", 32.0),
    "beta_slow": ("beta_slow", 1.0),
    "mscale": ("mscale", 1.0),
    "mscale_all_dim": ("mscale_all_dim", 0.0),
}
_FIXED_FOR_LLAMA3 = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}


def parameters(keys: ModelKeys) -> dict[str, Any]:
    """transformers 5 saves the older keys inside rope_parameters."""
    older = any(section.get("rope_scaling") for _, section in keys.sections)
    name = "rope_scaling" if older else "rope_parameters"
    rope: dict[str, Any] = keys.get(dict[str, Any] | None, name, default=None)
    return rope or keys.defaults.get("rope_parameters", {})


def _kind(keys: ModelKeys, rope: dict[str, Any], *expressible: str) -> Any:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", *expressible):
        keys.cannot_express(f"{show(kind)} scaling of rotary embeddings")
    return kind


def _base(keys: ModelKeys, rope: dict[str, Any]) -> Any:
    return rope.get("rope_theta") or keys.get(PositiveFloat, "rope_theta")


def ordinary(keys: ModelKeys) -> None:
    with keys.making(POSITIONS, "rotary_base", "rotary_percent"):
        rope = parameters(keys)
        kind = _kind(keys, rope, "yarn", "llama3", "mrope")
        keys.set(POSITIONS, "yarn" if kind == "yarn" else "rope")
        if kind == "yarn":
            _ordinary_yarn(keys, rope)
        if kind == "llama3":
            keys.set("use_rope_scaling", True)
            keys.set("rope_scaling_factor", rope.get("factor"))
            for key, fixed in _FIXED_FOR_LLAMA3.items():
                if rope.get(key, fixed) != fixed:
                    keys.cannot_express(f"Llama 3's rotary scaling with a {key} other than {fixed}")
        keys.set("rotary_base", _base(keys, rope))
        share = rope.get("partial_rotary_factor") or keys.get(Fraction, "partial_rotary_factor")
        if keys.has_default("rotary_dim") and (width := keys.get(PositiveInt | None, "rotary_dim")):
            share = width / keys.get(PositiveInt, "head_dim")
        keys.set("rotary_percent", share)


def of_full_attention(keys: ModelKeys) -> None:
    """Where each kind of layer has its own, Megatron's one set is that of full attention."""
    with keys.making(POSITIONS, "rotary_base", "rotary_percent"):
        rope = parameters(keys)
        rope = own if isinstance(own := rope.get("full_attention"), dict) else rope
        _kind(keys, rope)
        keys.set(POSITIONS, "rope")
        for field, kind, name in (
            ("rotary_base", PositiveFloat, "rope_theta"),
            ("rotary_percent", Fraction, "partial_rotary_factor"),
        ):
            value = rope.get(name) or keys.get(kind | list[kind], name)  # type: ignore[valid-type]
            keys.set(field, value[0] if value and isinstance(value, list) else value)


def _ordinary_yarn(keys: ModelKeys, rope: dict[str, Any]) -> None:
    unstretched = {"original_max_position_embeddings": keys.values.get("max_position_embeddings")}
    for field, (key, default) in _YARN.items():
        if (value := rope.get(key, unstretched.get(key))) not in (None, default):
            keys.set(f"yarn_{field}", value)
    if rope.get("truncate") is False:
        keys.set("yarn_correction_range_round_to_int", False)
    if rope.get("attention_factor") is not None:
        keys.cannot_express("YaRN's attention_factor")


def _latent_scaling(keys: ModelKeys, rope: dict[str, Any]) -> None:
    yarn = _kind(keys, rope, "yarn") == "yarn"
    keys.set(POSITIONS, "rope")
    keys.set("rope_type", "yarn" if yarn else "rope")
    for field, (key, default) in _YARN.items() if yarn else ():
        keys.set(field, default if rope.get(key) is None else rope[key])


def latent(keys: ModelKeys) -> None:
    with keys.making(POSITIONS, "rotary_base", "rope_type", *_YARN):
        _latent_scaling(keys, rope := parameters(keys))
        keys.set("rotary_base", _base(keys, rope))


def compressed(keys: ModelKeys) -> None:
    """DeepSeek-V4 has a second base for the layers that compress, and stretches only those."""
    with keys.making(POSITIONS, "rotary_base", "csa_compress_rotary_base", "rope_type", *_YARN):
        rope = parameters(keys)
        main, other = rope.get("main"), rope.get("compress")
        if not (isinstance(main, dict) and isinstance(other, dict)):
            main, other = {}, rope | {"rope_theta": None}
        # Equal corrections cancel, and this model has none.
        _latent_scaling(keys, other | {"mscale": 1.0, "mscale_all_dim": 1.0})
        keys.set("rotary_base", _base(keys, main))
        base = keys.get(PositiveFloat, "compress_rope_theta", default=160000.0)
        keys.set("csa_compress_rotary_base", other.get("rope_theta") or base)


def multimodal(keys: ModelKeys) -> None:
    """On text alone this equals plain RoPE, which stays where the model can have no sections."""
    if keys.values.get(POSITIONS) != "rope":
        return
    with keys.making("mrope_section"):
        sections = parameters(keys).get("mrope_section")
        if sections is None and _rotary_pairs(keys) == sum(keys.defaults["mrope_section"]):
            sections = keys.defaults["mrope_section"]
        if sections is not None:
            keys.set(POSITIONS, "mrope")
            keys.set("mrope_section", sections)


def _rotary_pairs(keys: ModelKeys) -> int | None:
    share, heads = keys.values.get("rotary_percent"), keys.values.get("num_attention_heads")
    if not heads or not takes("rotary_percent", share):
        return None
    width = keys.values.get("kv_channels") or keys.values.get("hidden_size", 0) // heads
    return int(width * float(share or 0)) // 2


def only_in_windows(keys: ModelKeys) -> None:
    """Where some layers have a window, the others have no position embeddings."""
    with keys.making("no_rope_freq"):
        if keys.get(NonNegativeInt | None, "sliding_window"):
            every_layer = None if "window_size" in keys.values else [0] * keys.layers
            windows = keys.values.get("window_attn_skip_freq", every_layer)
            if isinstance(windows, int):
                windows = [int((i + 1) % windows != 0) for i in range(keys.layers)]
            keys.set("no_rope_freq", windows and [1 - flag for flag in windows])
