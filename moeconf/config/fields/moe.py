"""Mixture-of-experts layers."""

from dataclasses import field
from typing import Annotated, Literal

from moeconf.config.declare import (
    Affects,
    Architecture,
    Default,
    Deprecated,
    Expression,
    Extension,
    Formerly,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    Only,
    PositiveFloat,
    PositiveInt,
    Since,
    Until,
    topic,
)
from moeconf.devices import DeviceType

Backend = Literal["auto", "triton", "torch"]
WireDType = Annotated[Literal["bf16", "mxfp8", "nvfp4"], Only(("nvfp4",), since="0.21")]
Balancing = Literal[
    "aux_loss", "seq_aux_loss", "global_aux_loss", "sinkhorn", "quantile_balancing", "none"
]


@topic
class ExpertsFields:
    """Experts."""

    num_moe_experts: Annotated[PositiveInt | None, Architecture] = None
    """Routed experts in each MoE layer. Unset makes a dense model."""

    moe_layer_freq: Annotated[NonNegativeInt | list[NonNegativeInt], Expression, Architecture] = 1
    """Which layers are MoE: every Nth starting with the first, or a list with 1 for MoE and 0 for
    dense."""

    moe_ffn_hidden_size: Annotated[PositiveInt | None, Architecture] = None
    """Inner width of one routed expert. Unset means `ffn_hidden_size`."""

    moe_backend: Annotated[Backend | dict[DeviceType, Backend], Extension] = "auto"
    """What runs the experts in moeconf's own layer, or a choice for each device type. `auto` means
    Triton on CUDA with `moe_grouped_gemm`, and torch otherwise. For a Megatron job, `triton` tells
    the memory estimate that `register_megatron` is called."""

    moe_grouped_gemm: Annotated[bool, Default(True, since="0.21"), Affects.LAYOUT] = False
    """Multiply for all of a rank's experts in one launch instead of one by one."""

    moe_use_legacy_grouped_gemm: Annotated[bool, Until("0.16"), Affects.LAYOUT] = False
    """Group the experts' GEMMs with the grouped_gemm package instead of Transformer Engine."""

    moe_use_grouped_tensor: Annotated[bool, Since("0.20")] = False
    """Hand Transformer Engine the experts' token counts on the device, so that the grouped GEMM can
    be graphed."""

    moe_single_grouped_weight: Annotated[bool, Since("0.18"), Affects.LAYOUT] = False
    """Hold all local experts' weights in one parameter."""

    moe_single_grouped_bias: Annotated[bool, Since("0.18"), Affects.LAYOUT] = False
    """Hold all local experts' biases in one parameter."""

    moe_mlp_glu_interleave_size: Annotated[PositiveInt | None, Since("0.18"), Affects.LAYOUT] = None
    """An expert's gate and linear rows alternate in blocks of this size, instead of filling a half
    each."""

    moe_apply_probs_on_input: Annotated[bool, Architecture] = False
    """Weigh a token before its expert instead of after the activation. Top-1 routing only."""

    moe_latent_size: Annotated[PositiveInt | None, Architecture] = None
    """Project tokens down to this width for the routed experts, and back up afterwards."""

    moe_use_norm_before_up_proj: Annotated[bool, Since("0.20"), Affects.MODEL] = False
    """Normalize the experts' combined output before it leaves that width."""

    gtp_remat_opt_in_modules: Annotated[list[Literal["moe_latent_proj"]], Since("0.20")] = field(
        default_factory=list
    )
    """Weights that GTP shards only on request."""

    moe_layer_recompute: Annotated[
        bool, Deprecated("Use selective recompute with moe in recompute_modules.")
    ] = False
    """Run each MoE layer again in the backward pass."""

    moe_shared_expert_intermediate_size: Annotated[PositiveInt | None, Architecture] = None
    """Inner width of all shared experts together, which every token passes through."""

    moe_shared_expert_gate: Annotated[bool, Architecture] = False
    """Scale the shared expert's output by a learnt sigmoid of the token."""

    moe_shared_expert_overlap: bool = False
    """Run the shared expert while routed tokens are in transit."""

    use_grouped_gemm_for_shared_expert: Annotated[bool, Since("0.19")] = False
    """Run the shared expert as a group of one, to reach the fused grouped SwiGLU kernel."""

    moe_shared_expert_glu_interleave_size: Annotated[
        PositiveInt | None, Since("0.19"), Affects.LAYOUT
    ] = None
    """`moe_mlp_glu_interleave_size` for a shared expert that is run that way."""

    moe_shortcut_connection: Annotated[bool, Architecture, Since("0.20")] = False
    """Shortcut MoE: feed the routed experts from the previous layer, so that both can run at once.
    Hybrid stacks only."""

    moe_shortcut_post_norm: Annotated[bool, Architecture, Since("0.20")] = False
    """Normalize the sum of a shortcut layer's routed and shared outputs."""

    moe_shortcut_parallel: Annotated[bool, Since("0.20")] = False
    """Move a shortcut layer's all-to-alls to a side stream."""

    moe_shortcut_disable_mtp: Annotated[bool, Since("0.21"), Affects.MODEL] = False
    """MTP layers go without the shortcut that the other layers have."""

    moe_megakernel_backend: Annotated[Literal["mok"] | None, Since("0.20")] = None
    """One kernel that sends tokens, runs the experts and combines the results, in place of the
    dispatcher."""

    moe_megakernel_backend_config: Annotated[dict[str, object] | None, Since("0.20")] = None
    """Settings passed on to that kernel, such as `fwd_num_comm_sms`."""


@topic
class RouterFields:
    """Routing and load balancing."""

    moe_router_topk: Annotated[PositiveInt, Architecture] = 2
    """Experts that each token is sent to."""

    moe_router_score_function: Annotated[
        Literal["softmax", "sigmoid", "sqrtsoftplus"],
        Architecture,
        Only(("sqrtsoftplus",), since="0.18"),
    ] = "softmax"
    """What turns the router's logits into scores."""

    moe_router_pre_softmax: Annotated[bool, Architecture] = False
    """Take the softmax over all experts before picking, so that a token's weights sum to less than
    1."""

    moe_router_topk_scaling_factor: Annotated[NonNegativeFloat | None, Architecture] = None
    """Factor on the weights of the chosen experts."""

    moe_router_dtype: Annotated[Literal["fp32", "fp64"] | None, Affects.PRECISION] = None
    """Precision of the router's logits and weights. Unset means that of the activations."""

    moe_router_num_groups: Annotated[NonNegativeInt | None, Architecture] = None
    """Equal groups into which group-limited routing divides the experts, typically one for each
    node."""

    moe_router_group_topk: Annotated[NonNegativeInt | None, Architecture] = None
    """Groups from which one token's experts may come. Setting it turns group-limited routing on."""

    moe_router_topk_limited_devices: Annotated[
        NonNegativeInt | None,
        Deprecated("Use moe_router_group_topk and moe_router_num_groups."),
        Affects.MODEL,
    ] = None
    """EP ranks from which one token's experts may come."""

    moe_router_load_balancing_type: Annotated[
        Balancing | list[Balancing], Architecture, Only(("quantile_balancing",), since="0.19")
    ] = "aux_loss"
    """How experts are kept evenly busy: a loss over each micro-batch (`aux_loss`), sequence
    (`seq_aux_loss`) or global batch (`global_aux_loss`), Sinkhorn assignment, a quantile bias, or
    nothing. A list combines losses."""

    moe_aux_loss_coeff: Annotated[NonNegativeFloat | list[NonNegativeFloat], Architecture] = 0.0
    """Weight of the balancing loss, often 0.01; a list has one for each balancing type."""

    moe_z_loss_coeff: Annotated[NonNegativeFloat | None, Affects.MODEL] = None
    """Weight of the z-loss, which keeps the router's logits small; often 0.001."""

    moe_input_jitter_eps: Annotated[NonNegativeFloat | None, Affects.MODEL] = None
    """Multiply the router's input by uniform noise within this distance of 1."""

    moe_router_enable_expert_bias: Annotated[bool, Architecture] = False
    """Balance without a loss: a bias for each expert sways which are picked, but not their
    weights."""

    moe_router_bias_update_rate: Annotated[NonNegativeFloat, Affects.MODEL] = 1e-3
    """Step by which that bias rises for idle experts, and falls for busy ones, after each global
    batch."""

    moe_router_quantile_balancing_ema: Annotated[Fraction, Since("0.19"), Affects.MODEL] = 0.0
    """Share of the old bias that quantile balancing keeps at each update."""

    moe_router_quantile_balancing_estimation_scope: Annotated[
        Literal["micro_batch", "global_batch"], Since("0.21"), Affects.MODEL
    ] = "micro_batch"
    """Whether quantile balancing takes exact quantiles of each micro-batch, or one from a histogram
    of the whole step."""

    moe_router_qb_num_bins: Annotated[PositiveInt, Since("0.21"), Affects.MODEL] = 1000
    """Bins of that histogram, for each expert."""

    moe_router_force_load_balancing: Annotated[bool, Affects.MODEL] = False
    """Route at random. For benchmarks only."""

    moe_router_force_biased: Annotated[float | None, Since("0.17"), Affects.MODEL] = None
    """Skew routing by a random bias of this spread, drawn anew each pass or, if negative, once. For
    benchmarks only."""

    moe_router_skip_muon: Annotated[bool, Since("0.20"), Affects.MODEL] = False
    """Keep the router's weight away from the Muon optimizer."""

    moe_enable_routing_replay: Annotated[bool, Affects.MODEL] = False
    """Let routing decisions be recorded and played back."""

    moe_num_hash_layers: Annotated[NonNegativeInt, Architecture, Since("0.20")] = 0
    """The first so many MoE layers pick experts from a table of token ids."""

    hash_moe_vocab_size: Annotated[PositiveInt | None, Since("0.20"), Affects.MODEL] = None
    """Rows of that table."""

    moe_expert_capacity_factor: Annotated[float | None, Affects.MODEL] = None
    """Most tokens that an expert takes, as a multiple of an even share; the rest are dropped. Unset
    or negative drops none."""

    moe_pad_expert_input_to_capacity: bool = False
    """Fill every expert's input up to its capacity, which makes shapes static."""

    moe_pad_experts_for_cuda_graph_inference: Annotated[bool, Since("0.17")] = False
    """While decoding, pad every expert to the most tokens it could get, so it can be graphed."""

    moe_token_drop_policy: Annotated[Literal["probs", "position"], Affects.MODEL] = "probs"
    """Which tokens a full expert drops: the least weighted, or the last."""

    moe_token_dropping: Annotated[bool, Affects.MODEL] = False
    """Has no effect; `moe_expert_capacity_factor` is what drops tokens."""

    moe_router_padding_for_quantization: bool | None = False
    """Route a few extra zero-weight tokens so that each expert's count suits FP8 and FP4 GEMMs."""

    moe_router_padding_for_fp8: Annotated[
        bool | None, Deprecated("Use moe_router_padding_for_quantization.")
    ] = False
    """Earlier name of `moe_router_padding_for_quantization`."""

    moe_router_fusion: bool = False
    """Score and pick experts in one Transformer Engine kernel (2.7 or later)."""

    moe_router_aux_loss_fusion: Annotated[bool | None, Since("0.20")] = None
    """Compute the balancing loss with a fused kernel. Unset follows `moe_router_fusion`."""

    moe_per_layer_logging: bool = False
    """Log the router's losses layer by layer."""


@topic
class DispatchFields:
    """Moving tokens to their experts."""

    moe_token_dispatcher_type: Annotated[
        Literal["allgather", "alltoall", "flex"], Default("alltoall", since="0.21")
    ] = "allgather"
    """How tokens reach their experts: every rank gets all of them (`allgather`), only its own
    (`alltoall`), or its own through a dedicated library (`flex`)."""

    moe_flex_dispatcher_backend: Annotated[
        Literal["deepep", "deepepv2", "hybridep", "ncclep"] | None,
        Only(("ncclep",), since="0.19"),
        Only(("deepepv2",), since="0.20"),
    ] = "deepep"
    """The library behind the `flex` dispatcher."""

    moe_enable_deepep: Annotated[bool, Deprecated("Use moe_flex_dispatcher_backend: deepep.")] = (
        False
    )
    """Earlier way to choose DeepEP."""

    moe_flex_dispatcher_num_sms: Annotated[
        NonNegativeInt | None, Since("0.19"), Formerly("moe_deepep_num_sms moe_hybridep_num_sms")
    ] = None
    """Streaming multiprocessors given to that library's transfers. Unset lets it decide."""

    moe_deepep_num_sms: Annotated[
        NonNegativeInt | None,
        Deprecated("Use moe_flex_dispatcher_num_sms.", since="0.19"),
        Default(20, until="0.18"),
    ] = None
    """Streaming multiprocessors given to DeepEP."""

    moe_hybridep_num_sms: Annotated[
        NonNegativeInt | None,
        Deprecated("Use moe_flex_dispatcher_num_sms.", since="0.19"),
        Default(16, until="0.16"),
    ] = None
    """Streaming multiprocessors given to HybridEP."""

    moe_permute_fusion: bool = False
    """Sort tokens by expert, and back, with Transformer Engine's kernels."""

    moe_permute_fusion_into_hybridep: Annotated[bool, Since("0.17")] = False
    """Let HybridEP sort tokens as it moves them."""

    moe_hybridep_pad_uneven_dispatch_inputs: Annotated[bool, Since("0.19")] = False
    """Pad every rank's tokens to the largest count first, since HybridEP expects equal counts."""

    moe_hybridep_num_blocks_permute: Annotated[PositiveInt | None, Since("0.17")] = None
    """Thread blocks with which HybridEP sorts tokens."""

    moe_hybridep_num_blocks_unpermute: Annotated[PositiveInt | None, Since("0.17")] = None
    """Thread blocks with which HybridEP restores their order."""

    moe_hybridep_num_sms_preprocessing: Annotated[PositiveInt, Since("0.18")] = 108
    """Streaming multiprocessors with which HybridEP scans the routing table."""

    moe_hybridep_routing_map_mode: Annotated[Literal["indices", "bool"], Since("0.20")] = "indices"
    """Whether HybridEP is given each token's expert numbers or a mask over all experts."""

    moe_ncclep_zero_copy: Annotated[bool, Since("0.19")] = False
    """Let NCCL EP write straight into symmetric memory, without a staging copy."""

    moe_ncclep_static_shape: Annotated[bool, Since("0.19"), Until("0.19")] = False
    """NCCL EP hands the experts its whole buffer, so that no shape depends on the routing."""

    moe_virtual_expert_load_balance: Annotated[bool, Since("0.21")] = False
    """HybridEP lends copies of busy experts to idle ranks."""

    moe_dispatch_fwd_dtype: Annotated[WireDType, Since("0.20"), Affects.PRECISION] = "bf16"
    """Format in which NCCL EP sends tokens to experts."""

    moe_combine_bwd_dtype: Annotated[WireDType, Since("0.20"), Affects.PRECISION] = "bf16"
    """Format in which NCCL EP sends output gradients to experts."""

    moe_expert_rank_capacity_factor: Annotated[
        PositiveFloat | None, Since("0.18"), Affects.MODEL
    ] = None
    """Most tokens that a rank receives under HybridEP or NCCL EP, as a multiple of an even share.
    It makes shapes static."""

    high_priority_a2a_comm_stream: Annotated[bool, Since("0.18")] = False
    """Give priority to the stream on which overlapped all-to-alls run."""
