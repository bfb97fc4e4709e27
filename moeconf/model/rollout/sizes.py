"""The weights and the cache of a model, as a roll-out engine shares them out among its GPUs."""

import math

from moeconf.config.subject import Subject
from moeconf.model.blocks import Kind
from moeconf.model.blocks.sheet import FLOAT32, Term
from moeconf.model.parameters import Model
from moeconf.model.rollout import Rollout

_WIDE = 2
_FOUR_BITS = 0.53
"""With a scale for every few values."""
_EXPERT_BYTES = {"model": _WIDE, "fp8": 1, "plain fp8": 1}
_OTHERS_IN_FP8 = ("fp8", "plain fp8", "fp4 and fp8")
_NEVER_QUANTIZED = ("embedding", "output layer", "router", "norms", "attention compressor")
_INDEX_KEY_SCALE = 4
_MAMBA_EXPANSION = 2


def weight_bytes(engine: Rollout, c: Subject, model: Model) -> float:
    """On one GPU. The layers are taken to split evenly over the stages, and MTP is not loaded."""
    counts = model.backbone().items()
    size = sum(
        count * _bytes_of(engine, term) * _share_of(engine, c, term) for term, count in counts
    )
    # With more ranks than KV heads, each rank still holds a whole head's projections.
    spare_heads = _kv_heads(engine, c) - c.num_query_groups / engine.attention_tp
    layers = sum(kind.mixer == "attention" for kind in model.kinds)
    repeated = layers * spare_heads * 2 * c.kv_channels * c.hidden_size
    return (size + repeated * _bytes_of(engine, Term("attention", "tp"))) / engine.pp


def _bytes_of(engine: Rollout, term: Term) -> float:
    if term.split.startswith("ep"):
        return _EXPERT_BYTES.get(engine.precision, _FOUR_BITS)
    is_quantized = engine.precision in _OTHERS_IN_FP8 and term.name not in _NEVER_QUANTIZED
    return 1 if is_quantized else _WIDE


def _share_of(engine: Rollout, c: Subject, term: Term) -> float:
    if term.split.startswith("ep"):
        experts, holders = c.num_moe_experts or 1, engine.stage_gpus // engine.expert_tp
        return math.ceil(experts / holders) / experts / engine.expert_tp
    return 1 / engine.attention_tp if term.split == "tp" else 1


def _kv_heads(engine: Rollout, c: Subject) -> float:
    return max(1, c.num_query_groups / engine.attention_tp)


def cache_bytes(engine: Rollout, c: Subject, model: Model, length: int) -> float:
    """What one sequence of this length takes on each GPU that serves it."""
    each = (
        _layer_cache(engine, c, kind, _tokens_kept(c, layer, length))
        for layer, kind in enumerate(model.kinds)
    )
    return sum(each) / engine.pp


def _tokens_kept(c: Subject, layer: int, length: int) -> int:
    """A layer with a sliding window keeps only that."""
    window, skip = c.window_size[0] if c.window_size else -1, c.window_attn_skip_freq
    if isinstance(skip, int):
        is_windowed = (layer + 1) % skip != 0
    else:
        is_windowed = skip is None or any(skip[layer : layer + 1])
    return min(length, window + 1) if window >= 0 and is_windowed else length


def _layer_cache(engine: Rollout, c: Subject, kind: Kind, tokens: int) -> float:
    item = 1 if engine.cache_precision == "fp8" else _WIDE
    if kind.mixer == "attention":
        return tokens * 2 * c.kv_channels * _kv_heads(engine, c) * item
    if kind.mixer in ("latent", "sparse"):  # every rank keeps the whole latent
        index = (c.dsa_indexer_head_dim or 0) + _INDEX_KEY_SCALE if kind.mixer == "sparse" else 0
        return tokens * ((c.kv_lora_rank + c.qk_pos_emb_head_dim) * item + index * kind.indexed)
    if kind.mixer == "compressed":
        return (tokens / kind.ratio if kind.ratio else 0) * c.v_head_dim * item
    if kind.mixer == "linear":  # a state, whatever the length
        head = (c.linear_key_head_dim or 0) * (c.linear_value_head_dim or 0)
        return (c.linear_num_value_heads or 0) * head * FLOAT32 / engine.attention_tp
    if kind.mixer == "mamba":
        heads = c.mamba_num_heads or _MAMBA_EXPANSION * c.hidden_size // c.mamba_head_dim
        return heads * c.mamba_head_dim * c.mamba_state_dim * FLOAT32 / engine.attention_tp
    return 0
