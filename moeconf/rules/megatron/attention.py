"""Attention heads, positions and multi-latent attention."""

from moeconf.config.fields import MLAFields
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    launch_error,
    launch_warning,
    megatron_error,
    megatron_warning,
    schema_error,
)
from moeconf.rules.megatron.examples import (
    MLA,
    MOE,
    MXFP8,
    Settings,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    needs,
    turned_on,
)

_FP8_ATTENTION: Settings = {"fp8_dot_product_attention": True, "attention_dropout": 0.0}
_FUSED_MLA = (
    MLA
    | MXFP8
    | {"use_fused_mla_q_uproj": True, "apply_rope_fusion": True, "fp8_dot_product_attention": True}
)


@megatron_error(
    "ATT001",
    hint="Pick a num_query_groups that divides num_attention_heads.",
    bad={"num_query_groups": 3},
    good={"num_query_groups": 4},
    since="0.20",
    topic="sizes",
)
def query_groups_divide_heads(c: Subject) -> Problems:
    """Every key and value head serves the same number of query heads."""
    return _uneven_groups(c)


@launch_error(
    "ATT012",
    hint="Pick a num_query_groups that divides num_attention_heads.",
    bad={"num_query_groups": 3},
    good={"num_query_groups": 4},
    until="0.19",
    topic="sizes",
)
def uneven_query_groups_fail_in_attention(c: Subject) -> Problems:
    """The constructor lets key and value heads pass that do not divide the query heads, and
    attention cannot pair them."""
    return _uneven_groups(c)


def _uneven_groups(c: Subject) -> Problems:
    groups, heads = c.num_query_groups, c.num_attention_heads
    if heads % groups:
        yield f"num_query_groups={groups} does not divide num_attention_heads={heads}"


@schema_error(
    "ATT002",
    hint="Check hidden_size and num_attention_heads, or set kv_channels.",
    bad={"hidden_size": 8},
    good={"hidden_size": 1024},
)
def heads_have_a_width(c: Subject) -> Problems:
    """Unless kv_channels is set, a head is hidden_size // num_attention_heads wide, which must not
    come to 0."""
    if c.given.kv_channels is None and c.hidden_size < c.num_attention_heads:
        yield (
            f"hidden_size={c.hidden_size} leaves no channel for each of "
            f"{c.num_attention_heads} heads"
        )


@megatron_error(
    "ATT003",
    hint="Use a no_rope_freq that divides num_layers, or a list of num_layers entries.",
    bad={"no_rope_freq": 3},
    good={"no_rope_freq": 4},
    spoils=("no_rope_freq",),
)
def no_rope_pattern_covers_layers(c: Subject) -> Problems:
    """The pattern of layers without RoPE must cover the model exactly, as whole periods or entry by
    entry."""
    pattern = c.given.no_rope_freq
    if isinstance(pattern, list):
        if pattern and len(pattern) != c.num_layers:
            yield f"no_rope_freq has {len(pattern)} entries for {c.num_layers} layers"
    elif pattern and c.num_layers % pattern:
        yield f"no_rope_freq={pattern} does not divide num_layers={c.num_layers}"


@megatron_error(
    "ATT004",
    hint="Set flash_decode: false.",
    bad={"flash_decode": True, "no_rope_freq": 4},
    good={"flash_decode": False},
)
def flash_decode_always_rotates(c: Subject) -> Problems:
    """The flash decoding kernel applies RoPE itself, and cannot skip it for some layers."""
    if c.flash_decode and c.given.no_rope_freq:
        yield clash(c.given, "flash_decode", "no_rope_freq")


@megatron_error(
    "ATT005",
    hint="Set rotary_interleaved: false.",
    bad=MLA | {"rotary_interleaved": True},
    good={"rotary_interleaved": False},
)
def mla_pairs_its_own_channels(c: Subject) -> Problems:
    """Multi-latent attention arranges its rotary channels itself; interleaving them again would
    scramble positions."""
    if c.rotary_interleaved and c.multi_latent_attention:
        yield clash(c, "rotary_interleaved", "multi_latent_attention")


@megatron_error(
    "ATT006",
    hint="Set attention_output_gate: false.",
    bad=MLA | {"attention_output_gate": True},
    fix={"attention_output_gate": False},
    scope="mla",
)
def mla_has_no_output_gate(c: Subject) -> Problems:
    """Megatron has not implemented an output gate for multi-latent attention."""
    if c.attention_output_gate:
        yield "attention_output_gate is on in a config for multi-latent attention"


@megatron_error(
    "ATT007",
    hint="Set apply_rope_fusion: false, or use rope_type: yarn.",
    bad=MLA | {"apply_rope_fusion": True, "rope_type": "rope"},
    good={"apply_rope_fusion": False},
    scope="mla",
)
def fused_mla_rope_is_yarn(c: Subject) -> Problems:
    """The fused RoPE kernel of multi-latent attention takes YaRN's cached tables."""
    if (
        c.apply_rope_fusion
        and c.multi_latent_attention
        and c.experimental_attention_variant != "dsv4_hybrid"
    ):
        yield from needs(c, "apply_rope_fusion", "multi_latent_attention", rope_type="yarn")


@megatron_warning(
    "ATT008",
    hint="For inference, set apply_rope_fusion: false.",
    bad=MLA | {"apply_rope_fusion": True},
    fix={"apply_rope_fusion": False},
)
def fused_mla_rope_is_experimental(c: Subject) -> Problems:
    """For multi-latent attention the fused RoPE kernel is experimental, and serves training
    alone."""
    if c.apply_rope_fusion and c.multi_latent_attention:
        yield (
            "apply_rope_fusion with multi-latent attention is experimental, and for training only"
        )


@megatron_error(
    "ATT009",
    hint="Set apply_rope_fusion: false.",
    bad=MLA | {"cache_mla_latents": True, "apply_rope_fusion": True},
    good={"apply_rope_fusion": False},
    scope="mla",
)
def cached_latents_exclude_fused_rope(c: Subject) -> Problems:
    """The fused RoPE kernel works on expanded keys, which a cache of latents does not hold."""
    if c.cache_mla_latents and c.apply_rope_fusion:
        yield clash(c, "apply_rope_fusion", "cache_mla_latents")


@megatron_error(
    "ATT010",
    hint="Turn on FP8 with the mxfp8 recipe and fp8_dot_product_attention, without attention "
    "dropout; or turn the fusion off.",
    bad=_FUSED_MLA,
    good={"attention_dropout": 0.0},
    scope="mla",
    since="0.20",
    until="0.20",
)
def fused_mla_projections_feed_mxfp8(c: Subject) -> Problems:
    """These kernels emit MXFP8, which only MXFP8 attention can read, and that has no dropout in its
    backward pass."""
    if fusions := turned_on(c, "use_fused_mla_q_uproj", "use_fused_mla_kv_rope_quant"):
        yield from needs(c, *fusions, fp8=SET, fp8_recipe="mxfp8", **_FP8_ATTENTION)


@megatron_error(
    "ATT013",
    hint="Turn on the mxfp8 recipe and fp8_dot_product_attention, without attention dropout; or "
    "turn the fusion off.",
    bad=_FUSED_MLA,
    good={"attention_dropout": 0.0},
    scope="mla",
    since="0.21",
)
def fused_mla_projections_feed_fp8_attention(c: Subject) -> Problems:
    """These kernels emit MXFP8 for attention without dropout. The one for keys and values also
    serves a model whose linear layers are FP4."""
    if fusions := turned_on(c, "use_fused_mla_q_uproj", "use_fused_mla_kv_rope_quant"):
        recipe = (
            {} if c.fp4 and not c.use_fused_mla_q_uproj else {"fp8": SET, "fp8_recipe": "mxfp8"}
        )
        yield from needs(c, *fusions, **recipe, **_FP8_ATTENTION)


_MLA_FIELDS = tuple(MLAFields.__annotations__)


@launch_warning(
    "ATT011",
    hint="Set multi_latent_attention: true, or remove these fields.",
    bad=MOE | {"kv_lora_rank": 256},
    good=MLA,
)
def mla_fields_need_mla(c: Subject) -> Problems:
    """Ordinary attention reads none of the fields of multi-latent attention, the RoPE settings
    among them."""
    if c.multi_latent_attention:
        return
    ignored = [name for name in _MLA_FIELDS if c.changed(name)]
    if ignored == ["rope_type"] and c.position_embedding_type == c.rope_type:
        return  # it is true of the model all the same
    if ignored:
        message = f"multi_latent_attention is off, so nothing reads {', '.join(ignored)}"
        yield Problem(message, (*ignored, "multi_latent_attention"))
