"""One description of each kind of layer, which gives its parameters and the tensors it keeps.

The descriptions follow the forward passes of Megatron and Transformer Engine step by step.
"""

from typing import Literal, NamedTuple

from moeconf.model.blocks import attention, mlp
from moeconf.model.blocks.sheet import Sheet, Term

Mixer = Literal["attention", "latent", "linear", "mamba", "sparse", "compressed"]


class Kind(NamedTuple):
    """A layer. In a hybrid model it has only one of the two halves."""

    mixer: Mixer | None
    mlp: Literal["dense", "moe"] | None
    indexed: bool = True
    """Whether sparse attention picks its own keys, and does not reuse an earlier layer's."""
    ratio: int = 0
    """How many tokens compressed attention pools into one key."""


def describe_layer(s: Sheet, kind: Kind) -> None:
    if kind.mixer:
        _describe_mixer(s, kind)
        _close(s)
    if kind.mlp:
        (mlp.moe if kind.mlp == "moe" else mlp.dense_mlp)(s)
        _close(s)


def _describe_mixer(s: Sheet, kind: Kind) -> None:
    if kind.mixer == "attention":
        return attention.grouped_query_attention(s)
    if kind.mixer == "latent":
        return attention.latent_attention(s)
    from moeconf.model.blocks import recurrent, sparse  # most models never need these

    if kind.mixer == "sparse":
        return sparse.sparse_attention(s, kind.indexed)
    if kind.mixer == "compressed":
        return sparse.compressed_attention(s, kind.ratio)
    return recurrent.mamba(s) if kind.mixer == "mamba" else recurrent.gated_delta_net(s)


def _close(s: Sheet) -> None:
    s.add_to_residual()
    if s.c.enable_mhc_connections:
        streams, term = s.c.mhc_num_residual_streams, Term("hyper-connections", "none")
        s.weight(term, (streams * s.c.hidden_size + 1) * (streams + 2) * streams + 3)
        s.keep(term.name, (streams + 1) * s.hidden, "mhc")  # the streams, and the sublayer's output
        s.scratch(term.name, 2 * streams * s.hidden)
