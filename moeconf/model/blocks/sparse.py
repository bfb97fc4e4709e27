"""Sparse attention: DeepSeek-V3.2's, and the compressed kinds of DeepSeek-V4."""

from moeconf.model.blocks.attention import NAME, SCORES, SPLIT, WHOLE, latent_projections
from moeconf.model.blocks.sheet import FLOAT32, NORMS, Sheet, Term

_INDEXER = Term("attention indexer", "none")
_COMPRESSOR = Term("attention compressor", "none")
_INDEXED_RATIO = 4
"""Layers that compress this much have an indexer, and windows that overlap by half."""


def sparse_attention(s: Sheet, indexed: bool) -> None:
    """Latent attention on the latents themselves, over the keys that an indexer picks."""
    c = s.c
    channel = s.tokens * c.num_attention_heads / s.tp * s.item
    latent = c.kv_lora_rank + c.qk_pos_emb_head_dim
    latent_projections(s)
    s.keep(NAME, channel * (c.qk_head_dim + c.qk_pos_emb_head_dim + latent), "mla_up_proj")
    s.keep(NAME, s.tokens * c.context_parallel_size * latent * s.item)
    if indexed:
        width = c.dsa_indexer_head_dim or 0
        s.whole(_INDEXER, c.hidden_size, width)
        s.weight(_INDEXER, 2 * width)  # the keys' LayerNorm
        if c.dsa_indexer_kpool > 1:
            s.weight(_INDEXER, (c.dsa_indexer_kpool + c.hidden_size) * width)
        _indexer(s, s.load.sequence)
    if c.dsa_kernel_backend == "none":
        # torch computes every score in float32, and masks those that were not picked.
        scores = s.tokens * c.num_attention_heads / s.tp * s.load.sequence
        s.keep(SCORES, (channel / s.item * latent + 2 * scores) * FLOAT32)
        s.scratch(SCORES, 3 * scores * FLOAT32)
        s.keep(SCORES, scores * s.item)
    _core(s, channel * latent, channel * c.kv_lora_rank)
    s.keep(NAME, channel * c.v_head_dim)
    s.row(SPLIT, c.num_attention_heads * c.v_head_dim, c.hidden_size)
    s.weight(WHOLE, c.hidden_size * c.add_bias_linear)


def compressed_attention(s: Sheet, ratio: int) -> None:
    """One shared key and value for each token of a window, and for each `ratio` earlier tokens."""
    c = s.c
    heads, width, rank = c.num_attention_heads, c.v_head_dim, c.q_lora_rank or 0
    queries = s.tokens * heads * width * s.item
    s.normed_input(NAME, alone=True, offload="qkv_linear", norm="attn_norm")
    s.whole(WHOLE, c.hidden_size, rank)
    s.norm(rank, s.tokens)
    s.keep(NAME, s.tokens * rank * s.operand)
    s.column(SPLIT, rank, heads * width)
    s.column(SPLIT, c.hidden_size, width)
    s.norm(width, s.tokens)
    s.keep(NAME, 2 * queries, "mla_up_proj")  # before and after the norm of each head
    s.weight(Term("attention sinks", "none"), heads)
    pooled = s.load.sequence // ratio if ratio > 1 else 0
    if ratio > 1:
        _compressor(s, ratio, width)
    if ratio == _INDEXED_RATIO and not c.csa_dense_mode:
        _compressor(s, ratio, c.dsa_indexer_head_dim or 0)
        _indexer(s, pooled)
        pooled = min(pooled, c.dsa_indexer_topk or 0)
    if c.dsa_kernel_backend == "none":
        # torch gathers each query's keys in float32, and keeps three sets of scores.
        seen = s.tokens * (c.csa_window_size + pooled)
        s.keep(SCORES, (queries / s.item + seen * (width + 3 * heads)) * FLOAT32)
        s.scratch(SCORES, 2 * seen * width * FLOAT32)
    _core(s, queries, queries)
    s.keep(NAME, queries)  # the output, rotated back
    groups, low = c.output_projection_groups, c.output_projection_lora_rank
    s.whole(WHOLE, heads * width // groups, groups * low)
    s.keep(NAME, s.tokens * groups * low * s.item, offload="attn_proj")
    s.row(SPLIT, groups * low, c.hidden_size)
    s.weight(WHOLE, c.hidden_size * c.add_bias_linear)


def _compressor(s: Sheet, ratio: int, width: int) -> None:
    outputs = width * (2 if ratio == _INDEXED_RATIO else 1)
    s.whole(_COMPRESSOR, s.c.hidden_size, outputs)
    s.whole(_COMPRESSOR, s.c.hidden_size, outputs)  # the gate
    s.weight(_COMPRESSOR, ratio * outputs)
    s.weight(NORMS, width)
    s.keep(_COMPRESSOR.name, s.tokens * outputs * (s.item + FLOAT32))


def _indexer(s: Sheet, keys: int) -> None:
    c = s.c
    heads, width = c.dsa_indexer_n_heads or 0, c.dsa_indexer_head_dim or 0
    s.whole(_INDEXER, c.q_lora_rank or c.hidden_size, heads * width)
    s.whole(_INDEXER, c.hidden_size, heads)
    queries = s.tokens * heads * width * s.item
    s.keep(_INDEXER.name, queries if c.dsa_indexer_loss_coeff else 0)
    s.scratch(_INDEXER.name, queries + s.tokens * keys * FLOAT32)
    s.keep(_INDEXER.name, s.tokens * min(keys, c.dsa_indexer_topk or 0) * FLOAT32)


def _core(s: Sheet, queries: float, output: float) -> None:
    s.keep(NAME, output, offload="attn_proj")
    s.scratch(NAME, queries + output)
