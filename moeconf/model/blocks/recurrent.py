"""Mixers that carry a state along the sequence: the gated delta net and Mamba."""

from moeconf.model.blocks.sheet import FLOAT32, Sheet, Term

_DELTA_CHUNK, _MAMBA_CHUNK = 64, 128
"""The tokens between two states that the kernels write out."""
_MAMBA_EXPANSION, _MAMBA_CONVOLUTION = 2, 4


def gated_delta_net(s: Sheet) -> None:
    c, term = s.c, Term("linear attention", "tp")
    heads, key_dim = c.linear_num_value_heads or 0, c.linear_key_head_dim or 0
    keys = (c.linear_num_key_heads or 0) * key_dim
    values = heads * (c.linear_value_head_dim or 0)
    channel = s.tokens * s.item / s.tp
    projected, convolved = 2 * keys + 2 * values + 2 * heads, 2 * keys + values
    s.normed_input(term.name, alone=False)
    s.checkpointed = "gdn" in s.recomputed
    s.column(term, c.hidden_size, projected)
    s.weight(term, convolved * (c.linear_conv_kernel_dim or 0))
    s.weight(term, 2 * heads)  # a decay rate and a step bias for each head
    s.keep(term.name, channel * (projected + convolved))
    # The rule keeps queries and keys for each value head, the values, and a matrix for each chunk.
    operands = channel * (2 * heads * key_dim + values)
    s.keep(term.name, operands + channel * heads * _DELTA_CHUNK)
    states = channel * values * key_dim / _DELTA_CHUNK
    s.scratch(term.name, 2 * states + 2 * operands)
    s.norm(c.linear_value_head_dim or 0)
    s.keep(term.name, channel * values)
    s.keep(term.name, channel * values * (1 + s.operand / s.item), "gdn_norm_out")
    s.row(term, values, c.hidden_size)


def mamba(s: Sheet) -> None:
    c, term = s.c, Term("Mamba", "tp")
    heads = c.mamba_num_heads or _MAMBA_EXPANSION * c.hidden_size // c.mamba_head_dim
    inner = heads * c.mamba_head_dim
    convolved = inner + 2 * c.mamba_num_groups * c.mamba_state_dim
    projected = inner + convolved + heads
    channel = s.tokens * s.item / s.tp
    s.normed_input(term.name, alone=False)
    s.column(term, c.hidden_size, projected)
    # The convolution with its bias; a step bias, a decay and a skip for each head; the gated norm.
    s.weight(term, convolved * (_MAMBA_CONVOLUTION + 1) + 3 * heads + inner)
    # The scan keeps its input and output, and works the convolution and the states out again.
    s.keep(term.name, channel * (projected + inner))
    states = s.tokens / _MAMBA_CHUNK * inner * c.mamba_state_dim / s.tp * FLOAT32
    s.scratch(term.name, 3 * states + channel * (projected + 2 * convolved + inner))
    s.keep(term.name, channel * inner * s.operand / s.item)
    s.row(term, inner, c.hidden_size)
