"""Layers that cannot take the packed sequences which a trainer hands them."""

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import linear_attention_layers
from moeconf.model.own_layers import PACKED, Packing, is_replaced
from moeconf.rules.declare import Problem, Problems, launch_error

_VARIANT = "experimental_attention_variant"


def _refused(c: Subject, by: str, field: str, fix: Edit | None = None) -> Problem:
    packing: Packing = c.views[PACKED]
    switch = [packing.key] if packing.key else []
    fixes = [*filter(None, [fix]), *({key: False} for key in switch)]
    named = f" ({packing.key})" if packing.key else ""
    message = f"the trainer packs its samples{named}, but {by} takes no packed sequences"
    return Problem(message, (*switch, field), None, fixes, packing.location)


def _has_stock_linear_attention(c: Subject) -> bool:
    has_layers = linear_attention_layers(c) or "G" in (c.hybrid_layer_pattern or "")
    return bool(has_layers) and not is_replaced(c, "linear attention")


@launch_error(
    "PAK501",
    hint="Use Megatron 0.18 or later, or turn packing off.",
    bad="packed sequences, for a model with gated delta nets",
    scope=PACKED,
    until="0.17",
)
def linear_attention_cannot_be_packed(c: Subject) -> Problems:
    """A gated delta net raises on its first packed batch."""
    if _has_stock_linear_attention(c):
        yield _refused(c, "a gated delta net", _VARIANT)


@launch_error(
    "PAK502",
    hint="Turn off deterministic_mode or packing.",
    bad="packed sequences and deterministic_mode, for a model with gated delta nets",
    scope=PACKED,
    since="0.18",
)
def deterministic_linear_attention_cannot_be_packed(c: Subject) -> Problems:
    """In deterministic mode a gated delta net runs in plain torch, which knows no boundaries
    between samples."""
    if c.deterministic_mode and _has_stock_linear_attention(c):
        by = "a deterministic gated delta net"
        yield _refused(c, by, "deterministic_mode", {"deterministic_mode": False})


@launch_error(
    "PAK503",
    hint="Use Megatron 0.19 or later, or turn packing off.",
    bad="packed sequences, for a model with dsa attention",
    scope=PACKED,
    since="0.18",
    until="0.18",
)
def sparse_attention_cannot_be_packed(c: Subject) -> Problems:
    """The indexer of DSA stops on its first packed batch. Earlier releases cannot build it."""
    if c.experimental_attention_variant == "dsa" and not is_replaced(c, "attention"):
        yield _refused(c, "dsa attention", _VARIANT)


@launch_error(
    "PAK504",
    hint="Set transformer_impl: transformer_engine, or turn packing off.",
    bad="packed sequences, with transformer_impl: local",
    scope=PACKED,
)
def local_attention_cannot_be_packed(c: Subject) -> Problems:
    """Only Transformer Engine's attention knows the boundaries between samples."""
    if c.transformer_impl == "local" and not (c.is_hybrid_model or is_replaced(c, "attention")):
        fix = {"transformer_impl": "transformer_engine"}
        yield _refused(c, "Megatron's local attention", "transformer_impl", fix)


@launch_error(
    "PAK505",
    hint="Set use_mamba_mem_eff_path: true, or turn packing off.",
    bad="packed sequences, for a Mamba model with use_mamba_mem_eff_path: false",
    scope=PACKED,
)
def unfused_mamba_cannot_be_packed(c: Subject) -> Problems:
    """Only Mamba's fused kernel resets its state between samples."""
    field = "use_mamba_mem_eff_path"
    if not c.use_mamba_mem_eff_path and "M" in (c.hybrid_layer_pattern or ""):
        yield _refused(c, "Mamba without its fused path", field, {field: True})
