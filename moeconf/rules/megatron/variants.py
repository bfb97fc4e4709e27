"""Gated DeltaNet and Gated DeltaProduct."""

import itertools

from moeconf.config.derive.model import is_gated_delta_net
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.edits import (
    CP,
    TP,
    resized,
)
from moeconf.rules.megatron.examples import (
    SWIGLU,
)
from moeconf.rules.megatron.findings import (
    SET,
    needs,
    turned_on,
)

_VARIANT = "experimental_attention_variant"
_GDN = SWIGLU | {_VARIANT: "gdn", "linear_attention_freq": 4}


@megatron_warning(
    "VAR001",
    hint="Set experimental_attention_variant: gdn.",
    bad=_GDN | {_VARIANT: "gated_delta_net"},
    fix={_VARIANT: "gdn"},
    since="0.20",
)
def gated_delta_net_is_renamed(c: Subject) -> Problems:
    """The variant gated_delta_net is now called gdn, and the old name will be removed."""
    if c.given.experimental_attention_variant == "gated_delta_net":
        yield f"{_VARIANT}=gated_delta_net is deprecated"


@megatron_error(
    "VAR002",
    hint="Set the fields named; linear_attention_freq: 4 makes three layers in four linear.",
    bad=SWIGLU | {_VARIANT: "gdn"},
    good={"linear_attention_freq": 4},
)
def gdn_needs_its_sizes(c: Subject) -> Problems:
    """Gated DeltaNet layers are built from their own head counts and widths, and gdn must be told
    which layers they are."""
    if is_gated_delta_net(c):
        sizes = [
            "linear_conv_kernel_dim",
            "linear_key_head_dim",
            "linear_value_head_dim",
            "linear_num_key_heads",
            "linear_num_value_heads",
        ]
        if c.experimental_attention_variant != "gdn2":
            sizes.append("linear_attention_freq")
        yield from needs(c, _VARIANT, **dict.fromkeys(sizes, SET))


@megatron_error(
    "VAR003",
    hint="Make linear_num_value_heads a multiple of linear_num_key_heads.",
    bad=_GDN | {"linear_num_value_heads": 24},
    good={"linear_num_value_heads": 32},
    topic="sizes",
)
def gdn_value_heads_share_key_heads(c: Subject) -> Problems:
    """Each Gated DeltaNet key head serves the same number of value heads."""
    if is_gated_delta_net(c):
        keys, values = c.linear_num_key_heads, c.linear_num_value_heads
        if keys and values and values % keys:
            yield f"linear_num_value_heads={values} is no multiple of linear_num_key_heads={keys}"


@megatron_error(
    "VAR023",
    hint="Set context_parallel_size: 1, or use a later release.",
    bad=_GDN | {_VARIANT: "gated_delta_net", "context_parallel_size": 2},
    good={"context_parallel_size": 1},
    covers=("VAR004",),
    until="0.17",
)
def gdn_has_no_context_parallelism(c: Subject) -> Problems:
    """Gated DeltaNet layers cannot yet share a sequence among ranks."""
    if is_gated_delta_net(c):
        yield from needs(c, _VARIANT, context_parallel_size=1)


@megatron_error(
    "VAR004",
    hint="Pick TP and CP sizes whose product divides linear_num_key_heads.",
    bad=_GDN | {"context_parallel_size": 3},
    good={"context_parallel_size": 2},
    topic="sizes",
)
def gdn_heads_split_over_tp_and_cp(c: Subject) -> Problems:
    """In a Gated DeltaNet layer, context parallelism divides the heads just as tensor parallelism
    does."""
    if is_gated_delta_net(c) and (heads := c.linear_num_key_heads):
        tp, cp = c.tensor_model_parallel_size, c.context_parallel_size
        if heads % (tp * cp):
            yield Problem(
                f"linear_num_key_heads={heads} does not divide over TP x CP = {tp} x {cp} ranks",
                fixes=itertools.chain(
                    resized(c, CP, lambda size: heads % (tp * size) == 0),
                    resized(c, TP, lambda size: heads % (size * cp) == 0),
                ),
            )


@megatron_error(
    "VAR005",
    hint="Set gdn_kernel_backend: torch.",
    bad=_GDN | {"deterministic_mode": True},
    good={"gdn_kernel_backend": "torch"},
    since="0.20",
    until="0.20",
)
def deterministic_gdn_runs_in_torch(c: Subject) -> Problems:
    """The fused Gated DeltaNet kernels do not give the same bits on every run."""
    if c.deterministic_mode and is_gated_delta_net(c):
        yield from needs(c, "deterministic_mode", _VARIANT, gdn_kernel_backend="torch")


@megatron_error(
    "VAR024",
    hint="Set gdn_kernel_backend to torch or transformer_engine.",
    bad=_GDN | {"deterministic_mode": True, "gdn_kernel_backend": "fla"},
    good={"gdn_kernel_backend": "torch"},
    since="0.21",
)
def deterministic_gdn_excludes_fla(c: Subject) -> Problems:
    """The Gated DeltaNet kernels of flash-linear-attention do not give the same bits on every
    run."""
    if c.deterministic_mode and is_gated_delta_net(c):
        yield from needs(
            c, "deterministic_mode", _VARIANT, gdn_kernel_backend=("torch", "transformer_engine")
        )


@megatron_error(
    "VAR006",
    hint="Turn the fusion off.",
    bad={"gdn_gated_output_norm_fusion": True},
    good={"gdn_gated_output_norm_fusion": False},
)
def gdn_fusions_need_gdn(c: Subject) -> Problems:
    """These fusions are written for the first version of Gated DeltaNet alone."""
    for fusion in turned_on(c, "gdn_pre_gated_delta_rule_fusion", "gdn_gated_output_norm_fusion"):
        yield from needs(c, fusion, experimental_attention_variant="gdn")


@megatron_error(
    "VAR007",
    hint="Set gdp_num_chunk_states_to_recompute to at most 64; 2 or 3 is usual.",
    bad={"gdp_cutedsl_kernel": True, "gdp_num_chunk_states_to_recompute": 65},
    fix={"gdp_num_chunk_states_to_recompute": 64},
)
def gdp_recompute_is_bounded(c: Subject) -> Problems:
    """The CuTe DSL kernel of Gated DeltaProduct rebuilds at most 64 chunk states from one that it
    stored."""
    if c.gdp_cutedsl_kernel and c.gdp_num_chunk_states_to_recompute > 64:
        yield (
            f"gdp_num_chunk_states_to_recompute is {c.gdp_num_chunk_states_to_recompute}, above 64"
        )
