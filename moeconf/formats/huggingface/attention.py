"""The attention of a Hugging Face model, in Megatron's fields."""

from typing import Any, Literal

from moeconf.config.declare import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from moeconf.formats.huggingface.keys import Keys

_LATENT_SIZES = {
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}
_YARN = {
    "rotary_scaling_factor": ("factor", 1.0),
    "original_max_position_embeddings": ("original_max_position_embeddings", 4096),
    "beta_fast": ("beta_fast", 32.0),
    "beta_slow": ("beta_slow", 1.0),
    "mscale": ("mscale", 1.0),
    "mscale_all_dim": ("mscale_all_dim", 0.0),
}
_LINEAR_SIZES = (
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
)


def read_attention(keys: Keys, layers: int | None) -> None:
    keys.copy("num_attention_heads", PositiveInt, "num_attention_heads")
    keys.copy("num_query_groups", PositiveInt | None, "num_key_value_heads")
    keys.copy("attention_dropout", NonNegativeFloat, "attention_dropout")
    _read_biases(keys)
    if keys.has_default("use_qk_norm"):
        keys.copy("qk_layernorm", bool, "use_qk_norm")
    if keys.has_default("clip_qkv"):
        keys.reading.notes.append(
            "OLMoE normalises all heads' queries and keys as one, Megatron by head"
        )
        with keys.making("qk_clip"):
            if keys.get(float | None, "clip_qkv") is not None:
                keys.cannot_express("clip_qkv")
    if keys.family.latent_attention:
        _read_latent(keys)
    else:
        keys.copy("kv_channels", PositiveInt | None, "head_dim")
    _read_rotary(keys)
    if keys.family.linear_attention:
        _read_linear(keys, layers)
    if keys.family.windows:
        with keys.making("window_size", "window_attn_skip_freq"):
            _read_windows(keys, layers)


def _read_biases(keys: Keys) -> None:
    with keys.making("add_qkv_bias", "add_bias_linear"):
        if "add_qkv_bias" in keys.family.fields:
            return
        if keys.has_default("qkv_bias"):
            keys.set("add_qkv_bias", keys.get(bool, "qkv_bias"))
            return
        attention = keys.get(bool, "attention_bias")
        keys.set("add_qkv_bias", attention)
        mlp = keys.family.fields.get("add_bias_linear", False)
        if keys.has_default("mlp_bias"):
            keys.set("add_bias_linear", mlp := keys.get(bool, "mlp_bias"))
        # GLM alone leaves the output projection without a bias.
        if attention != mlp and not keys.has_default("use_qk_norm"):
            keys.cannot_express("a bias on only one of the attention's output and the MLP")


def _read_latent(keys: Keys) -> None:
    keys.reading.set("multi_latent_attention", True)
    keys.copy("q_lora_rank", PositiveInt | None, "q_lora_rank")
    for field, name in _LATENT_SIZES.items():
        keys.copy(field, NonNegativeInt, name)


def _read_rotary(keys: Keys) -> None:
    latent = keys.family.latent_attention
    own = ("rope_type", *_YARN) if latent else ("rotary_percent",)
    with keys.making("position_embedding_type", "rotary_base", *own):
        # transformers 5 saves the older keys inside rope_parameters.
        name = "rope_scaling" if keys.document.root.get("rope_scaling") else "rope_parameters"
        rope = keys.get(dict[str, Any] | None, name, default=None)
        rope = rope or keys.defaults.get("rope_parameters", {})
        kind = rope.get("rope_type", rope.get("type", "default"))
        if latent:
            keys.set("rope_type", "yarn" if kind == "yarn" else "rope")
            if kind not in ("yarn", "default"):
                keys.cannot_express(f"{kind} scaling of rotary embeddings")
            for field, (key, default) in _YARN.items() if kind == "yarn" else ():
                keys.set(field, default if rope.get(key) is None else rope[key])
        keys.set("position_embedding_type", "yarn" if kind == "yarn" and not latent else "rope")
        keys.set("rotary_base", rope.get("rope_theta") or keys.get(PositiveFloat, "rope_theta"))
        if not latent:
            share = rope.get("partial_rotary_factor")
            keys.set("rotary_percent", share or keys.get(Fraction, "partial_rotary_factor"))


def _layers_of_type(keys: Keys, kind: str) -> list[int] | None:
    types = keys.get(list[Literal[kind, "full_attention"]] | None, "layer_types", default=None)  # type: ignore[valid-type]
    return None if types is None else [int(entry == kind) for entry in types]


def _read_linear(keys: Keys, layers: int | None) -> None:
    for name in _LINEAR_SIZES:
        keys.copy(name, PositiveInt, name)
    with keys.making("linear_attention_freq"):
        pattern = _layers_of_type(keys, "linear_attention")
        if pattern is None:
            interval = keys.get(PositiveInt, "full_attention_interval")
            pattern = [int((i + 1) % interval != 0) for i in range(layers)] if layers else interval
        keys.set("linear_attention_freq", pattern)


def _read_windows(keys: Keys, layers: int | None) -> None:
    plan = keys.family.windows or ""
    width = keys.get(NonNegativeInt | None, "sliding_window")
    if not width or (plan.endswith("_if_on") and not keys.get(bool, "use_sliding_window")):
        return
    pattern = [1] if plan.startswith("all") else _layers_of_type(keys, "sliding_attention")
    if pattern is None:
        turn = keys.get(NonNegativeInt, "max_window_layers", default=layers or 0)
        pattern = [
            int(
                i >= turn
                if plan == "late_if_on"
                else i % 2 == 0 and (plan == "alternate" or i < turn)
            )
            for i in range(layers or 0)
        ]
    if any(pattern):
        keys.set("window_size", [width - 1, 0])  # Megatron does not count the token itself
    if any(pattern) and not all(pattern):
        period = pattern.index(0) + 1
        regular = [int((i + 1) % period != 0) for i in range(layers or 0)]
        keys.set("window_attn_skip_freq", period if pattern == regular else pattern)
