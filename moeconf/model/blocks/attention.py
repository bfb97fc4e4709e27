"""Softmax attention: grouped-query and latent."""

from moeconf.model.blocks.sheet import FLOAT32, Sheet, Term
from moeconf.model.layers import qkv_width

NAME = "attention"
SPLIT, WHOLE = Term(NAME, "tp"), Term(NAME, "none")
SCORES = "attention scores"
_LONGEST_FUSED_SOFTMAX = {False: 4096, True: 16384}
"""The keys that the fused softmax takes, in Megatron's own attention and Transformer Engine's."""


def grouped_query_attention(s: Sheet) -> None:
    c = s.c
    per_head = s.tokens * c.kv_channels * s.item
    queries = per_head * c.num_attention_heads / s.tp
    keys = per_head * max(1, c.num_query_groups / s.tp)
    s.normed_input(NAME, alone=not s.engine, offload="qkv_linear", norm="attn_norm")
    s.column(SPLIT, c.hidden_size, qkv_width(c))
    s.weight(SPLIT, qkv_width(c) * (c.add_bias_linear or c.add_qkv_bias))
    normed, grouped = c.qk_layernorm or c.qk_l2_norm, queries > keys
    if normed:
        s.keep("norms", queries + keys)
    if c.qk_layernorm and not c.qk_l2_norm:
        s.norm(c.kv_channels)
        s.norm(c.kv_channels)
    if not s.engine:
        # Megatron's own attention copies nothing that it can view, and a view of the keys or values
        # keeps the projection's whole output alive.
        rotated = c.position_embedding_type not in ("learned_absolute", "none")
        if normed:
            s.keep(NAME, queries + keys if grouped else 0)
        elif rotated and (not grouped or "core_attn" in s.recomputed):
            s.keep(NAME, queries + keys)
    if s.load.kernel == "unfused" and grouped and "core_attn" not in s.recomputed:
        keys = queries  # it keeps them repeated for each query head
    s.keep(NAME, queries + 2 * keys, offload="core_attn")
    _core(s, queries + 2 * keys, queries, queries)
    if c.attention_output_gate:
        s.keep(NAME, 2 * queries)
    output_projection(s, c.num_attention_heads * c.kv_channels)


def latent_attention(s: Sheet) -> None:
    c = s.c
    per_channel = s.tokens * c.num_attention_heads / s.tp * s.item
    queries = per_channel * (c.qk_head_dim + c.qk_pos_emb_head_dim)
    values = per_channel * c.v_head_dim
    latent_projections(s)
    s.keep(NAME, 2 * queries + values, "mla_up_proj", "core_attn")
    _core(s, 2 * queries + values, queries, values)
    output_projection(s, c.num_attention_heads * c.v_head_dim)


def latent_projections(s: Sheet) -> None:
    """From the residual stream down to the latents, and up to the heads."""
    c = s.c
    heads, q_rank, kv_rank = c.num_attention_heads, c.q_lora_rank or 0, c.kv_lora_rank
    s.normed_input(NAME, alone=True, offload="qkv_linear", norm="attn_norm")
    # Transformer Engine keeps a copy of the down projections on each TP rank, unless it fuses them.
    down = SPLIT if c.mla_down_proj_fusion else WHOLE
    if q_rank:
        s.whole(down, c.hidden_size, q_rank)
    s.whole(down, c.hidden_size, kv_rank + c.qk_pos_emb_head_dim)
    latents = s.own_tokens * (q_rank + kv_rank)
    s.keep(NAME, latents * s.item)
    if c.qk_layernorm:
        s.norm(q_rank + kv_rank)
        s.keep("norms", latents * s.operand, "mla_up_proj")
    s.column(SPLIT, q_rank or c.hidden_size, heads * (c.qk_head_dim + c.qk_pos_emb_head_dim))
    s.column(SPLIT, kv_rank, heads * (c.qk_head_dim + c.v_head_dim))


def output_projection(s: Sheet, width: int) -> None:
    c = s.c
    output = s.tokens * width / s.tp
    # A fused kernel has kept this very tensor. Only delayed scaling adds a quantized copy to it.
    if s.load.kernel != "fused":
        s.keep(NAME, output * s.operand, offload="attn_proj")
    elif c.fp8 and c.fp8_recipe == "delayed":
        s.keep(NAME, output, offload="attn_proj")
    s.row(SPLIT, width, c.hidden_size)
    s.weight(WHOLE, c.hidden_size * c.add_bias_linear)
    if c.softmax_type == "learnable":
        s.weight(Term("attention sinks", "tp"), c.num_attention_heads)


def _core(s: Sheet, inputs: float, queries: float, output: float) -> None:
    """The kernel itself, given the bytes of its three inputs, of the first, and of its output."""
    c = s.c
    rows = s.tokens * c.num_attention_heads / s.tp
    if s.load.kernel == "unfused":
        _scores(s, rows * s.load.sequence)
        return
    s.keep(NAME, rows * FLOAT32, "core_attn", "core_attn")  # the log of each softmax's sum
    # FlashAttention works batch first, so its output is not the one that the projection gets.
    s.keep(NAME, output, "core_attn" if s.load.kernel == "flash" else "", "attn_proj")
    # The gradients, with that of the queries summed in float32 first.
    scratch = inputs + output + queries * FLOAT32 / s.item
    if c.context_parallel_size > 1:
        # A ring sends and receives keys and values with their gradients; all_gather holds them all.
        buffers = 2 * c.context_parallel_size if c.cp_comm_type == "all_gather" else 4
        scratch += buffers * (inputs - queries)
    s.scratch(NAME, scratch)


def _scores(s: Sheet, count: float) -> None:
    c = s.c
    fused = (s.engine or c.masked_softmax_fusion) and not c.window_size
    fused = fused and c.softmax_type == "vanilla"
    fused = fused and s.load.sequence <= _LONGEST_FUSED_SOFTMAX[s.engine]
    softmax = FLOAT32 if not fused and (s.engine or c.attention_softmax_in_fp32) else s.item
    s.keep(SCORES, count * softmax, "core_attn", "core_attn")
    # torch's softmax backward holds a gradient, its product with the output, and the result.
    s.scratch(SCORES, count * softmax * (1 if fused else 3))
    if c.attention_dropout:
        s.keep(SCORES, count * (1 + s.item), "core_attn", "core_attn")
    elif softmax != s.item:
        s.keep(SCORES, count * s.item, "core_attn", "core_attn")
    s.scratch(SCORES, count * s.item)
    if "mla_up_proj" not in s.recomputed:
        s.release()
