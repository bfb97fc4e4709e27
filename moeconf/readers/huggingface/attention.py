"""The softmax attention of a Hugging Face model, in Megatron's fields."""

from collections.abc import Callable

from moeconf.config.declare import NonNegativeFloat, NonNegativeInt, PositiveInt
from moeconf.readers.huggingface.keys import ModelKeys

_LATENT_SIZES = {
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}


def heads(keys: ModelKeys) -> None:
    keys.copy("num_attention_heads", PositiveInt, "num_attention_heads")
    if "num_query_groups" not in keys.family.fields:
        keys.copy("num_query_groups", PositiveInt | None, "num_key_value_heads")
    keys.copy("attention_dropout", NonNegativeFloat, "attention_dropout")
    _biases(keys)
    if keys.has_default("use_qk_norm"):
        keys.copy("qk_layernorm", bool, "use_qk_norm")
    if not keys.values.get("multi_latent_attention"):
        keys.copy("kv_channels", PositiveInt | None, "head_dim")


def _biases(keys: ModelKeys) -> None:
    with keys.making("add_qkv_bias", "add_bias_linear"):
        if "add_qkv_bias" in keys.family.fields:
            return
        if keys.has_default("qkv_bias"):
            keys.set("add_qkv_bias", keys.get(bool, "qkv_bias"))
            return
        attention = keys.get(bool, "attention_bias")
        keys.set("add_qkv_bias", attention)
        mlp = keys.family.fields["add_bias_linear"]
        if keys.has_default("mlp_bias"):
            keys.set("add_bias_linear", mlp := keys.get(bool, "mlp_bias"))
        if attention != mlp:
            keys.cannot_express("a bias on only one of the attention's output and the MLP")


def latent(keys: ModelKeys) -> None:
    keys.copy("q_lora_rank", PositiveInt | None, "q_lora_rank")
    for field, name in _LATENT_SIZES.items():
        keys.copy(field, NonNegativeInt, name)


def olmoe_norms(keys: ModelKeys) -> None:
    keys.reading.notes.append(
        "OLMoE normalises all heads' queries and keys as one, Megatron by head"
    )
    with keys.making("qk_clip"):
        if keys.get(float | None, "clip_qkv") is not None:
            keys.cannot_express("clip_qkv")


def llama4_layers(keys: ModelKeys) -> None:
    """Most layers rotate and attend within chunks. The others attend to all, without positions."""
    with keys.making("no_rope_freq"):
        # In spite of its name, the key has a 1 for each layer that does rotate.
        rotates = keys.shortened(keys.get(list[int] | None, "no_rope_layers", default=None))
        period = keys.get(PositiveInt, "no_rope_layer_interval", default=4)
        rotates = rotates or [(i + 1) % period for i in range(keys.layers)]
        keys.set("no_rope_freq", None if all(rotates) else [int(not flag) for flag in rotates])
    mixed = bool(keys.values.get("no_rope_freq"))
    with keys.making("qk_l2_norm"):
        keys.set("qk_l2_norm", normed := keys.get(bool, "use_qk_norm", default=True))
        if normed and mixed:
            keys.cannot_express("a norm on queries and keys in only the layers with RoPE")
    with keys.making("window_size"):
        if chunk := keys.get(PositiveInt | None, "attention_chunk_size", default=8192):
            keys.cannot_express(f"attention within chunks of {chunk} tokens")
    with keys.making("softmax_scale"):
        if keys.get(bool | int, "attn_temperature_tuning", default=True) and mixed:
            keys.cannot_express("an attention temperature that depends on the position")


def _windows(default: Callable[[ModelKeys, int], bool] | None) -> Callable[[ModelKeys], None]:
    """A part for sliding windows. `default` says whether a layer has one where the file has no
    `layer_types`; without it, all do."""

    def read(keys: ModelKeys) -> None:
        with keys.making("window_size", "window_attn_skip_freq"):
            width = keys.get(NonNegativeInt | None, "sliding_window")
            switched = keys.has_default("use_sliding_window")
            if not width or (switched and not keys.get(bool, "use_sliding_window")):
                return
            pattern = [1]
            if default:
                listed = keys.per_layer("layer_types", sliding_attention=1, full_attention=0)
                if not listed and keys.has_default("hybrid_layer_pattern"):
                    listed = keys.shortened(keys.get(list[int] | None, "hybrid_layer_pattern"))
                pattern = listed or [int(default(keys, i)) for i in range(keys.layers)]
            _set_windows(keys, width, pattern)

    return read


def _set_windows(keys: ModelKeys, width: int, pattern: list[int]) -> None:
    if any(pattern):
        keys.set("window_size", [width - 1, 0])  # Megatron does not count the token itself
    if any(pattern) and not all(pattern):
        period = pattern.index(0) + 1
        regular = [int((i + 1) % period != 0) for i in range(keys.layers)]
        keys.set("window_attn_skip_freq", period if pattern == regular else pattern)


def _is_late(keys: ModelKeys, layer: int) -> bool:
    return bool(layer >= keys.get(NonNegativeInt, "max_window_layers"))


def _is_within_period(keys: ModelKeys, layer: int) -> bool:
    return bool((layer + 1) % keys.get(PositiveInt, "sliding_window_pattern", default=4))


def _is_mimo_window(keys: ModelKeys, layer: int) -> bool:
    return bool(layer and (layer + 1) % 6)


mimo_windows = _windows(_is_mimo_window)
listed_windows = _windows(lambda _, layer: False)
all_windows = _windows(None)
late_windows = _windows(_is_late)
periodic_windows = _windows(_is_within_period)
alternate_windows = _windows(lambda _, layer: layer % 2 == 0)
early_alternate_windows = _windows(lambda keys, layer: layer % 2 == 0 and not _is_late(keys, layer))
