"""One description of each kind of layer, which gives its parameters and the tensors it keeps.

The descriptions follow the forward passes of Megatron and Transformer Engine step by step.
"""

from typing import Literal, NamedTuple

from moeconf.model.blocks import attention, mlp, recurrent, sparse
from moeconf.model.blocks.sheet import Sheet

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
    match kind.mixer:
        case "attention":
            attention.grouped_query_attention(s)
        case "latent":
            attention.latent_attention(s)
        case "linear":
            recurrent.gated_delta_net(s)
        case "mamba":
            recurrent.mamba(s)
        case "sparse":
            sparse.sparse_attention(s, kind.indexed)
        case "compressed":
            sparse.compressed_attention(s, kind.ratio)
    if kind.mixer:
        _close(s)
    if kind.mlp:
        (mlp.moe if kind.mlp == "moe" else mlp.dense_mlp)(s)
        _close(s)


def _close(s: Sheet) -> None:
    s.add_to_residual()
    if s.c.enable_mhc_connections:
        sparse.hyper_connection(s)
