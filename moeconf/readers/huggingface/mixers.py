"""What stands in for full attention in a Hugging Face model: linear, sparse and Mamba layers."""

from typing import Any, Literal

from moeconf.config.declare import NonNegativeInt, PositiveInt
from moeconf.readers.huggingface.keys import ModelKeys
from moeconf.rules.files import BAD_MODEL_KEY
from moeconf.syntax.limits import Refusal

PATTERN = "hybrid_layer_pattern"
_LINEAR_SIZES = (
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
_COMPRESSED_SIZES = {
    "q_lora_rank": ("q_lora_rank", 1024),
    "output_projection_groups": ("o_groups", 8),
    "output_projection_lora_rank": ("o_lora_rank", 1024),
    "csa_window_size": ("sliding_window", 128),
    "mhc_num_residual_streams": ("hc_mult", 4),
    "mhc_sinkhorn_iterations": ("hc_sinkhorn_iters", 20),
}
_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
_SYMBOL_OF_RATIO = {0: "W", 4: "C", 128: "H"}
_MAMBA_SIZES = {
    "mamba_state_dim": (["ssm_state_size"], 128),
    "mamba_head_dim": (["mamba_head_dim"], 64),
    "mamba_num_heads": (["mamba_num_heads"], 128),
    "mamba_num_groups": (["mamba_n_groups", "n_groups"], 8),
}
_FIXED_FOR_MAMBA = {"conv_kernel": 4, "use_conv_bias": True, "use_bias": False}
_SYMBOL_OF_BLOCK = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def gated_delta_net(keys: ModelKeys) -> None:
    for name in _LINEAR_SIZES:
        keys.copy(name, PositiveInt, name)
    with keys.making("linear_attention_freq"):
        pattern = keys.per_layer("layer_types", linear_attention=1, full_attention=0)
        if pattern is None:
            interval = keys.get(PositiveInt, "full_attention_interval")
            pattern = [int((i + 1) % interval != 0) for i in range(keys.layers)] or interval
        keys.set("linear_attention_freq", pattern)


def _indexer(keys: ModelKeys) -> None:
    keys.copy("dsa_indexer_n_heads", PositiveInt, "index_n_heads")
    keys.copy("dsa_indexer_head_dim", PositiveInt, "index_head_dim", default=128)
    keys.copy("dsa_indexer_topk", PositiveInt, "index_topk", default=2048)


def sparse(keys: ModelKeys) -> None:
    """DeepSeek's sparse attention, in which an indexer picks the keys."""
    keys.reading.set("experimental_attention_variant", "dsa")
    _indexer(keys)
    if keys.values.get("layernorm_epsilon") != 1e-6:
        keys.refine(dsa_indexer_k_norm_epsilon=1e-6)


def shared_indexers(keys: ModelKeys) -> None:
    """GLM's indexer, whose picks may serve the layers that follow it."""
    with keys.making("dsa_indexer_rope_interleaved"):
        paired = keys.get(bool, "indexer_rope_interleave", default=True)
        keys.refine(dsa_indexer_rope_interleaved=paired, dsa_indexer_rotate_activation=False)
    with keys.making("dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"):
        indexed = keys.per_layer("indexer_types", full=True, shared=False)
        if indexed is None:
            letters = keys.get(str | list[str] | None, "index_topk_pattern", default=None)
            indexed = keys.shortened([letter in ("F", "full") for letter in letters or ()])
        if not indexed:
            period = keys.get(NonNegativeInt, "index_topk_freq", default=1) or 1
            offset = keys.get(NonNegativeInt, "index_skip_topk_offset", default=2)
            indexed = _indexed(keys.layers, offset, period)
        if all(indexed):
            return
        offset = indexed.index(False)
        period = [*indexed, True].index(True, offset) - offset + 1
        if indexed == _indexed(len(indexed), max(offset, 1), period):
            keys.refine(dsa_indexer_topk_freq=period, dsa_indexer_skip_topk_offset=offset)
        else:
            keys.cannot_express("indexers at irregular intervals")


def _indexed(layers: int, offset: int, period: int) -> list[bool]:
    return [max(layer + 1 - offset, 0) % period == 0 for layer in range(layers)]


def block_sparse(keys: ModelKeys) -> None:
    with keys.making("experimental_attention_variant"):
        picks = keys.per_layer("layer_types", minimax_m3_sparse=1, full_attention=0)
        if any(picks) if picks else keys.get(Any, "sparse_attention_config", default=None):
            keys.cannot_express("attention to the blocks of keys that an indexer picks")


def compressed(keys: ModelKeys) -> None:
    """DeepSeek-V4's attention, and the hyper-connections and hash routing that go with it."""
    _indexer(keys)
    for field, (name, default) in _COMPRESSED_SIZES.items():
        keys.copy(field, PositiveInt, name, default=default)
    with keys.making("v_head_dim", "qk_pos_emb_head_dim"):
        keys.set("v_head_dim", width := keys.get(PositiveInt, "head_dim"))
        rotated = keys.get(PositiveInt | None, "qk_rope_head_dim", default=None)
        share = keys.get(float | None, "partial_rotary_factor")
        keys.set("qk_pos_emb_head_dim", rotated or int(width * (share or 0.125)))
    with keys.making("moe_num_hash_layers", "hash_moe_vocab_size"):
        kinds = keys.per_layer("mlp_layer_types", hash_moe=1, moe=0)
        hashed = sum(kinds) if kinds else keys.get(NonNegativeInt, "num_hash_layers", default=3)
        if kinds and not all(kinds[:hashed]):
            keys.cannot_express("hash routing in other layers than the first")
        if hashed := min(hashed, keys.layers):
            keys.set("moe_num_hash_layers", hashed)
            keys.set("hash_moe_vocab_size", keys.get(PositiveInt, "vocab_size"))
    with keys.making("csa_compress_ratios"):
        ratios, depths = _compression_ratios(keys), keys.mtp_layers
        # Megatron's GPT model refuses hash routing, and hyper-connections beside MTP.
        if keys.overrides.get("is_hybrid_model") is False:
            keys.set("csa_compress_ratios", ratios + [0] * depths)
            return
        pattern = "".join(_SYMBOL_OF_RATIO[ratio] + "E" for ratio in ratios)
        if not pattern:  # the layer count is unreadable
            return
        _set_pattern(keys, pattern, "WE")
        of_symbol = {symbol: ratio for ratio, symbol in _SYMBOL_OF_RATIO.items()}
        symbols = keys.values[PATTERN].replace("/", "")
        keys.set("csa_compress_ratios", [of_symbol.get(symbol, 0) for symbol in symbols])
        keys.reading.notes.append(
            "this is read as a hybrid model, in which attention and experts are a layer each"
        )


def _compression_ratios(keys: ModelKeys) -> list[int]:
    rates = keys.get(dict[str, Any] | None, "compress_rates", default=None) or {}
    if any(rates.get(kind, ratio) != ratio for kind, ratio in _RATIOS.items()):
        keys.cannot_express("compress_rates other than 4 and 128")
    ratios = keys.per_layer("layer_types", **_RATIOS)
    ratios = ratios or keys.get(list[Literal[0, 4, 128]] | None, "compress_ratios", default=None)
    usual = [4 if layer > 2 and layer % 2 else 128 for layer in range(keys.layers)]
    return (ratios or usual)[: keys.layers]


def mamba_stack(keys: ModelKeys) -> None:
    """Nemotron-H's layers, each of which is Mamba, attention, an MLP or experts."""
    for field, (names, default) in _MAMBA_SIZES.items():
        keys.copy(field, PositiveInt, *names, default=default)
    for name, fixed in _FIXED_FOR_MAMBA.items():
        with keys.making():
            if keys.get(type(fixed), name, default=fixed) != fixed:
                keys.cannot_express(f"a Mamba layer with another {name} than {str(fixed).lower()}")
    with keys.making("num_layers", PATTERN, "num_moe_experts"):
        pattern = _blocks(keys, "layers_block_type", "hybrid_override_pattern", "")
        depth = _blocks(keys, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E")
        _set_pattern(keys, pattern, depth)
        if keys.mtp_layers:
            keys.refine(mtp_use_repeated_layer=True)


def _blocks(keys: ModelKeys, listed: str, lettered: str, default: str) -> str:
    if symbols := keys.kinds(listed, _SYMBOL_OF_BLOCK):
        return "".join(symbols)
    pattern: str = keys.get(str | None, lettered, default=None) or default
    if not pattern or not set(pattern) <= set(_SYMBOL_OF_BLOCK.values()):
        message = f"{lettered} must give one of M, *, - and E for each layer"
        raise Refusal(BAD_MODEL_KEY, message, keys.location)
    return pattern


def _set_pattern(keys: ModelKeys, decoder: str, depth: str) -> None:
    if "num_layers" in keys.overrides:
        decoder = decoder[: keys.layers or None]
    keys.set("num_layers", len(decoder))
    keys.set("is_hybrid_model", True)
    keys.set(PATTERN, "/".join([decoder, *[depth] * keys.mtp_layers]))
