"""The token dispatchers."""

import itertools

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.edits import changes
from moeconf.rules.megatron.examples import (
    BF16,
    EP2,
    FLEX,
    FUSED_EXPERTS,
    GROUPED,
    MOE,
    PADDED,
    SWIGLU,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    needs,
    needs_packages,
)

_HYBRIDEP = FLEX | {"moe_flex_dispatcher_backend": "hybridep"}
_NCCLEP = FLEX | {"moe_flex_dispatcher_backend": "ncclep"}
_WIRES = ("moe_dispatch_fwd_dtype", "moe_combine_bwd_dtype")


@megatron_error(
    "DSP001",
    hint="Set moe_token_dispatcher_type: flex with moe_flex_dispatcher_backend: deepep, and drop "
    "moe_enable_deepep.",
    bad=EP2 | BF16 | {"moe_enable_deepep": True},
    good={"moe_token_dispatcher_type": "flex"},
)
def deepep_flag_needs_flex_deepep(c: Subject) -> Problems:
    """DeepEP is one backend of the flex dispatcher; no other dispatcher can call it."""
    if c.given.moe_enable_deepep:
        deepep = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"}
        # Derivation replaces a backend that the flag is allowed to override.
        agreed = c.moe_flex_dispatcher_backend == "deepep"
        required = {"moe_token_dispatcher_type": "flex"} if agreed else deepep
        for problem in needs(c.given, "moe_enable_deepep", **required):
            modern = changes(c, {**deepep, "moe_enable_deepep": False})
            yield problem._replace(fixes=itertools.chain([modern], problem.fixes))


@megatron_error(
    "DSP002",
    hint="Set moe_token_dispatcher_type: alltoall, or moe_pad_expert_input_to_capacity: false.",
    bad=FLEX | PADDED,
    fix={"moe_token_dispatcher_type": "alltoall"},
)
def deepep_does_not_pad(c: Subject) -> Problems:
    """DeepEP sends only the tokens that were routed, never padding up to a capacity."""
    if (
        c.moe_pad_expert_input_to_capacity
        and c.moe_token_dispatcher_type == "flex"
        and c.moe_flex_dispatcher_backend in ("deepep", "deepepv2")
    ):
        yield (
            "moe_pad_expert_input_to_capacity cannot be combined with the flex "
            f"dispatcher's {c.moe_flex_dispatcher_backend} backend"
        )


@megatron_warning(
    "DSP003",
    hint="Set moe_hybridep_routing_map_mode: bool.",
    bad=_HYBRIDEP | PADDED,
    fix={"moe_hybridep_routing_map_mode": "bool"},
    since="0.20",
)
def padding_overrides_index_routing(c: Subject) -> Problems:
    """Padding can give a token more than top-k experts, which a table of top-k indices cannot
    hold."""
    if (
        c.moe_pad_expert_input_to_capacity
        and c.moe_token_dispatcher_type == "flex"
        and c.moe_flex_dispatcher_backend == "hybridep"
        and c.moe_hybridep_routing_map_mode == "indices"
    ):
        yield (
            "with inputs padded to capacity, HybridEP ignores moe_hybridep_routing_map_mode=indices"
        )


@megatron_error(
    "DSP004",
    hint="Set moe_token_dispatcher_type: flex.",
    bad=_NCCLEP | {"moe_token_dispatcher_type": "alltoall"},
    good={"moe_token_dispatcher_type": "flex"},
)
def ncclep_needs_flex(c: Subject) -> Problems:
    """NCCL EP is a backend of the flex dispatcher."""
    if c.moe_flex_dispatcher_backend == "ncclep":
        yield from needs(c, "moe_flex_dispatcher_backend", moe_token_dispatcher_type="flex")


@megatron_error(
    "DSP005",
    hint="Give the fields named the values shown, or send bf16.",
    bad=_NCCLEP | {"moe_dispatch_fwd_dtype": "mxfp8"},
    good={"moe_dispatch_fwd_dtype": "bf16"},
)
def mxfp8_transfers_need_fused_experts(c: Subject) -> Problems:
    """Only NCCL EP sends MXFP8, and only the op fuser's grouped GEMM can take it as it arrives."""
    if quantized := [name for name in _WIRES if getattr(c, name) != "bf16"]:
        yield from needs(
            c,
            *quantized,
            moe_token_dispatcher_type="flex",
            moe_flex_dispatcher_backend="ncclep",
            use_transformer_engine_op_fuser=True,
            moe_grouped_gemm=True,
        )


@megatron_error(
    "DSP010",
    hint="Use fp4 with the nvfp4 recipe in every layer, or send bf16.",
    bad=_NCCLEP | FUSED_EXPERTS | {"moe_dispatch_fwd_dtype": "nvfp4"},
    good={"moe_dispatch_fwd_dtype": "bf16"},
    since="0.21",
)
def nvfp4_transfers_need_nvfp4_experts(c: Subject) -> Problems:
    """Tokens sent in NVFP4 lose nothing only if every layer's experts would quantize them so
    anyway."""
    if wires := [name for name in _WIRES if getattr(c, name) == "nvfp4"]:
        yield from needs(c, *wires, fp4=SET, fp4_recipe="nvfp4", first_last_layers_bf16=False)


@megatron_error(
    "DSP006",
    hint="Use the hybridep or ncclep backend, or unset moe_expert_rank_capacity_factor.",
    bad=FLEX | FUSED_EXPERTS | {"moe_expert_rank_capacity_factor": 1.5},
    good={"moe_flex_dispatcher_backend": "ncclep"},
)
def rank_capacity_needs_static_buffers(c: Subject) -> Problems:
    """A token budget for each rank sizes the fixed receive buffers of HybridEP and NCCL EP."""
    if c.moe_expert_rank_capacity_factor is not None:
        yield from needs(
            c, "moe_expert_rank_capacity_factor", moe_flex_dispatcher_backend=("hybridep", "ncclep")
        )


@megatron_error(
    "DSP007",
    hint="Set moe_grouped_gemm and moe_use_grouped_tensor to true.",
    bad=_HYBRIDEP | {"moe_expert_rank_capacity_factor": 1.5},
    fix={"moe_grouped_gemm": True, "moe_use_grouped_tensor": True},
    since="0.20",
)
def hybridep_capacity_keeps_counts_on_device(c: Subject) -> Problems:
    """With a token budget HybridEP leaves the experts' token counts on the device, where only
    grouped tensors can use them."""
    if (
        c.moe_expert_rank_capacity_factor is not None
        and c.moe_flex_dispatcher_backend == "hybridep"
        and not (c.moe_use_grouped_tensor or c.use_transformer_engine_op_fuser)
    ):
        yield (
            "moe_expert_rank_capacity_factor on HybridEP needs moe_use_grouped_tensor or "
            "use_transformer_engine_op_fuser"
        )


@megatron_error(
    "DSP009",
    hint="Set moe_grouped_gemm and use_transformer_engine_op_fuser to true.",
    bad=_HYBRIDEP | GROUPED | SWIGLU | {"moe_expert_rank_capacity_factor": 1.5},
    good={"use_transformer_engine_op_fuser": True},
    since="0.18",
    until="0.19",
)
def hybridep_capacity_needs_the_op_fuser(c: Subject) -> Problems:
    """With a token budget HybridEP leaves the experts' token counts on the device, where only the
    op fuser can use them."""
    if (
        c.moe_expert_rank_capacity_factor is not None
        and c.moe_flex_dispatcher_backend == "hybridep"
    ):
        yield from needs(c, "moe_expert_rank_capacity_factor", use_transformer_engine_op_fuser=True)


@megatron_error(
    "DSP008",
    hint="Install Transformer Engine 2.1 or later, or set moe_permute_fusion: false.",
    bad=MOE | {"moe_permute_fusion": True},
    good={"moe_permute_fusion": False},
    env=with_engine("2.0"),
)
def fused_permute_needs_engine(c: Subject) -> Problems:
    """The kernels that sort tokens by expert come from Transformer Engine 2.1."""
    if c.moe_permute_fusion:
        yield from needs_packages(c, "moe_permute_fusion", transformer_engine="2.1")
