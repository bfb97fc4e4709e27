"""The kinds of attention layer in a job. kernel_limits.py says which kernel each one gets."""

from typing import Literal, NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.layers import linear_attention_layers

BACKEND = "attention_backend"
Kernel = Literal["flash", "fused", "unfused"]
ALLOWED: dict[str, tuple[Kernel, ...]] = {
    "auto": ("flash", "fused", "unfused"),
    "flash": ("flash",),
    "fused": ("fused",),
    "unfused": ("unfused",),
    "local": (),
}
"""The kernels that each `attention_backend` leaves on."""


class Attention(NamedTuple):
    """What sets one layer's attention apart from another's."""

    windowed: bool
    exchange: str | None
    """Its `cp_comm_type`; None without context parallelism."""


def uses_engine_attention(c: Subject) -> bool:
    """Sparse attention brings its own kernels, and a hybrid model has no local layers."""
    if c.transformer_impl == "local" and not c.is_hybrid_model:
        return False
    if c.use_kitchen and c.use_kitchen_attention:
        return False
    return c.experimental_attention_variant not in ("dsa", "dsv4_hybrid")


def engine_attention(c: Subject) -> list[Attention]:
    """The different kinds of layer that call Transformer Engine's attention."""
    if not uses_engine_attention(c):
        return []
    exchanges = c.cp_comm_type or "p2p" if c.context_parallel_size > 1 else None
    windowed = bool(c.window_size and tuple(c.window_size) not in ((-1, 0), (-1, -1)))
    skip = c.window_attn_skip_freq if windowed else None
    if skip is None and not isinstance(exchanges, list):
        return [Attention(windowed, exchanges)]
    count = c.num_layers
    if isinstance(skip, int):
        skip = [number % skip for number in range(1, count + 1)]
    each = exchanges if isinstance(exchanges, list) else [exchanges] * count
    layers = enumerate(zip(skip or [windowed] * count, each, strict=False))
    linear = () if c.is_hybrid_model else set(linear_attention_layers(c))
    kinds = (Attention(bool(w), e) for layer, (w, e) in layers if layer not in linear)
    return list(dict.fromkeys(kinds))


def exchange_in_effect(c: Subject, exchange: str | None) -> str | None:
    """A two-level exchange with a level of one rank runs as its other level alone."""
    levels = c.hierarchical_context_parallel_sizes if exchange == "a2a+p2p" else None
    if levels and len(levels) == 2 and 1 in levels:
        return "p2p" if levels[0] == 1 else "a2a"
    return exchange
