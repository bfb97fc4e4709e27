"""Gated DeltaNet, DeepSeek sparse attention and the DeepSeek-V4 hybrid."""

import itertools

from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    launch_warning,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.edits import (
    CP,
    TP,
    resized,
)
from moeconf.rules.megatron.examples import MLA, SWIGLU, Settings
from moeconf.rules.megatron.findings import SET, needs, needs_packages, recently_allowed, turned_on

_VARIANT = "experimental_attention_variant"
_GDN = SWIGLU | {_VARIANT: "gdn", "linear_attention_freq": 4}
_INDEXER: Settings = {"dsa_indexer_n_heads": 8, "dsa_indexer_head_dim": 64, "dsa_indexer_topk": 32}
_DSA = MLA | _INDEXER | {_VARIANT: "dsa", "add_bias_linear": False}
_DSV4 = _DSA | {_VARIANT: "dsv4_hybrid", "csa_compress_ratios": [0, 4, 128, 4] * 2}
_FP32_INDEXER = _DSA | {"dsa_indexer_weights_proj_output_dtype": "fp32"}


def _is_gdn(c: Subject) -> bool:
    return c.experimental_attention_variant in ("gdn", "gdn2")


def _is_dsv4(c: Subject) -> bool:
    return c.experimental_attention_variant == "dsv4_hybrid"


@megatron_warning(
    "VAR001",
    hint="Set experimental_attention_variant: gdn.",
    bad=_GDN | {_VARIANT: "gated_delta_net"},
    fix={_VARIANT: "gdn"},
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
    if _is_gdn(c):
        sizes = [
            "linear_conv_kernel_dim",
            "linear_key_head_dim",
            "linear_value_head_dim",
            "linear_num_key_heads",
            "linear_num_value_heads",
        ]
        if c.experimental_attention_variant == "gdn":
            sizes.append("linear_attention_freq")
        yield from needs(c, _VARIANT, **dict.fromkeys(sizes, SET))


@megatron_error(
    "VAR003",
    hint="Make linear_num_value_heads a multiple of linear_num_key_heads.",
    bad=_GDN | {"linear_num_value_heads": 24},
    good={"linear_num_value_heads": 32},
)
def gdn_value_heads_share_key_heads(c: Subject) -> Problems:
    """Each Gated DeltaNet key head serves the same number of value heads."""
    if _is_gdn(c):
        keys, values = c.linear_num_key_heads, c.linear_num_value_heads
        if keys and values and values % keys:
            yield f"linear_num_value_heads={values} is no multiple of linear_num_key_heads={keys}"


@megatron_error(
    "VAR004",
    hint="Pick TP and CP sizes whose product divides linear_num_key_heads.",
    bad=_GDN | {"context_parallel_size": 3},
    good={"context_parallel_size": 2},
)
def gdn_heads_split_over_tp_and_cp(c: Subject) -> Problems:
    """In a Gated DeltaNet layer, context parallelism divides the heads just as tensor parallelism
    does."""
    if _is_gdn(c) and (heads := c.linear_num_key_heads):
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
)
def deterministic_gdn_runs_in_torch(c: Subject) -> Problems:
    """The fused Gated DeltaNet kernels do not give the same bits on every run."""
    if c.deterministic_mode and _is_gdn(c):
        yield from needs(c, "deterministic_mode", _VARIANT, gdn_kernel_backend="torch")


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


@megatron_error(
    "VAR008",
    hint="Set dsa_indexer_weights_proj_use_quantization: false.",
    bad=_FP32_INDEXER,
    good={"dsa_indexer_weights_proj_use_quantization": False},
)
def fp32_indexer_weights_are_not_quantized(c: Subject) -> Problems:
    """A quantized linear layer cannot promise a true float32 result."""
    if c.dsa_indexer_weights_proj_output_dtype == "fp32":
        yield from needs(
            c,
            "dsa_indexer_weights_proj_output_dtype",
            dsa_indexer_weights_proj_use_quantization=False,
        )


@megatron_error(
    "VAR009",
    hint="Set dsa_indexer_weights_proj_output_dtype: bf16, or pick another dsa_kernel_backend.",
    bad=_FP32_INDEXER
    | {"dsa_indexer_weights_proj_use_quantization": False, "dsa_kernel_backend": "cudnn"},
    good={"dsa_kernel_backend": "tilelang"},
)
def cudnn_indexer_weights_are_bf16(c: Subject) -> Problems:
    """cuDNN's sparse attention, the default for dsv4_hybrid, reads the indexer's weights as
    bfloat16."""
    if c.dsa_indexer_weights_proj_output_dtype == "fp32":
        yield from needs(
            c, "dsa_indexer_weights_proj_output_dtype", dsa_kernel_backend=("none", "tilelang")
        )


@megatron_error(
    "VAR010",
    hint="Set add_bias_linear and apply_rope_fusion to false.",
    bad=_DSA | {"add_bias_linear": True},
    good={"add_bias_linear": False},
)
def dsa_has_no_bias_or_fused_rope(c: Subject) -> Problems:
    """Sparse attention folds the key and value projections into its neighbours, which leaves no
    place for biases or for the fused RoPE kernel."""
    if c.experimental_attention_variant == "dsa":
        yield from needs(c, _VARIANT, add_bias_linear=False, apply_rope_fusion=False)


@megatron_error(
    "VAR011",
    hint="Set cp_comm_type: all_gather.",
    bad=_DSA | {"context_parallel_size": 2},
    fix={"cp_comm_type": "all_gather"},
)
def dsa_gathers_all_keys(c: Subject) -> Problems:
    """The indexer may pick any earlier token, so each context-parallel rank needs all the keys."""
    if c.experimental_attention_variant == "dsa" and c.context_parallel_size > 1:
        kinds = c.cp_comm_type if isinstance(c.cp_comm_type, list) else [c.cp_comm_type]
        if any(kind not in ("all_gather", "allgather") for kind in kinds):
            yield (
                "dsa under context parallelism needs cp_comm_type to be all_gather (it is "
                f"{show(c.cp_comm_type)})"
            )


@megatron_error(
    "VAR012",
    hint="Install what is missing, or set dsa_kernel_backend: none.",
    bad=_DSA | {"dsa_kernel_backend": "tilelang"},
    fix={"dsa_kernel_backend": "none"},
    env={"versions": {"tilelang": None}},
)
def sparse_kernels_need_their_packages(c: Subject) -> Problems:
    """Fused sparse attention comes from TileLang, or from FlashMLA with the cuDNN frontend."""
    if c.experimental_attention_variant == "dsa" and c.dsa_kernel_backend == "tilelang":
        yield from needs_packages(c, "dsa_kernel_backend", tilelang="0")
    elif (
        c.experimental_attention_variant in ("dsa", "dsv4_hybrid")
        and c.dsa_kernel_backend == "cudnn"
    ):
        yield from needs_packages(c, "dsa_kernel_backend", flash_mla="0", nvidia_cudnn_frontend="0")


@megatron_error(
    "VAR013",
    hint="Set dsa_kernel_backend: none.",
    bad=_DSV4,
    fix={"dsa_kernel_backend": "none"},
    env={"device": "a100"},
)
def sparse_kernels_need_their_gpu(c: Subject) -> Problems:
    """Fused sparse attention runs on CUDA, and cuDNN's kernels for dsv4_hybrid on Hopper or
    later."""
    if (
        c.experimental_attention_variant in ("dsa", "dsv4_hybrid")
        and c.dsa_kernel_backend != "none"
    ):
        if c.device.type != "cuda":
            yield (
                f"dsa_kernel_backend={c.dsa_kernel_backend} needs CUDA, but the device is "
                f"{c.device.name}"
            )
        elif _is_dsv4(c) and c.dsa_kernel_backend == "cudnn" and c.capability < (9, 0):
            yield f"dsv4_hybrid on cuDNN needs compute capability 9.0, which {c.device.name} lacks"


@megatron_error(
    "VAR014",
    hint="Set dsa_kernel_backend: none, or dsa_indexer_use_sparse_loss: true.",
    bad=_DSV4 | {"dsa_indexer_loss_coeff": 0.01},
    fix={"dsa_kernel_backend": "none"},
    env={"device": "h100"},
)
def hopper_has_no_dense_indexer_loss(c: Subject) -> Problems:
    """On Hopper, cuDNN's kernels for the indexer's loss over all tokens are unreliable. Layers of
    ratio 4 have an indexer."""
    if _is_dsv4(c) and c.dsa_kernel_backend == "cudnn":
        has_indexer = 4 in (c.csa_compress_ratios or ()) and not c.csa_dense_mode
        dense_loss = c.dsa_indexer_loss_coeff and not c.dsa_indexer_use_sparse_loss
        if has_indexer and dense_loss and c.capability[0] == 9:
            yield f"dsv4_hybrid on cuDNN cannot take a dense indexer loss on {c.device.name}"


@megatron_error(
    "VAR015",
    hint="Set multi_latent_attention: true and list csa_compress_ratios.",
    bad=_DSV4 | {"multi_latent_attention": False},
    good=MLA,
)
def dsv4_builds_on_mla(c: Subject) -> Problems:
    """The DeepSeek-V4 hybrid is a form of multi-latent attention, with a compression ratio for each
    layer."""
    if _is_dsv4(c):
        yield from needs(c, _VARIANT, multi_latent_attention=True, csa_compress_ratios=SET)


@megatron_error(
    "VAR016",
    hint="List 0, 4 or 128 for each of num_layers + mtp_num_layers layers.",
    bad=_DSV4 | {"csa_compress_ratios": [0, 4]},
    good={"csa_compress_ratios": [0, 4] * 4},
    spoils=("csa_compress_ratios",),
)
def dsv4_has_a_ratio_for_each_layer(c: Subject) -> Problems:
    """Each decoder and MTP layer looks up how strongly it compresses keys, and kernels exist for 0,
    4 and 128."""
    if _is_dsv4(c) and (ratios := c.csa_compress_ratios) is not None:
        if others := sorted(set(ratios) - {0, 4, 128}):
            yield f"csa_compress_ratios holds {show(others)}, but only 0, 4 and 128 exist"
        if len(ratios) < (layers := c.num_layers + (c.mtp_num_layers or 0)):
            yield (
                f"csa_compress_ratios has {len(ratios)} entries for {layers} decoder and MTP layers"
            )


@megatron_error(
    "VAR017",
    hint="Give the fields named the values shown.",
    bad=_DSV4 | {"qk_clip": True},
    good={"qk_clip": False},
)
def dsv4_lacks_features(c: Subject) -> Problems:
    """The DeepSeek-V4 hybrid has no tensor-parallel form, no context parallelism resized for each
    sample, no QK clipping and no TileLang kernels."""
    if _is_dsv4(c):
        yield from needs(
            c,
            _VARIANT,
            tensor_model_parallel_size=1,
            hybrid_context_parallel=False,
            qk_clip=False,
            dsa_kernel_backend=("cudnn", "none"),
        )


@megatron_error(
    "VAR018",
    hint="Set q_lora_rank, and mla_down_proj_fusion: false.",
    bad=_DSV4 | {"mla_down_proj_fusion": True},
    good={"mla_down_proj_fusion": False},
    scope="mla",
)
def dsv4_has_separate_low_rank_queries(c: Subject) -> Problems:
    """The DeepSeek-V4 hybrid always passes queries through a bottleneck, with a projection of their
    own."""
    if _is_dsv4(c):
        yield from needs(c, _VARIANT, q_lora_rank=SET, mla_down_proj_fusion=False)


@megatron_error(
    "VAR019",
    hint="Pick an output_projection_groups that divides num_attention_heads x v_head_dim.",
    bad=_DSV4 | {"output_projection_groups": 3},
    good={"output_projection_groups": 4},
    scope="mla",
)
def dsv4_output_groups_divide_heads(c: Subject) -> Problems:
    """The output projection takes the heads' channels in equal groups."""
    if _is_dsv4(c) and c.num_attention_heads * c.v_head_dim % c.output_projection_groups:
        yield (
            f"output_projection_groups={c.output_projection_groups} does not divide "
            f"{c.num_attention_heads} heads x {c.v_head_dim} channels"
        )


@megatron_error(
    "VAR020",
    hint="Make v_head_dim larger than qk_pos_emb_head_dim.",
    bad=_DSV4 | {"v_head_dim": 64},
    good={"v_head_dim": 128},
    scope="mla",
)
def dsv4_heads_exceed_their_rotary_part(c: Subject) -> Problems:
    """In the DeepSeek-V4 hybrid the rotary channels are part of the value head, and the rest
    becomes qk_head_dim."""
    if _is_dsv4(c) and c.v_head_dim <= c.qk_pos_emb_head_dim:
        yield (
            f"v_head_dim={c.v_head_dim} is not above qk_pos_emb_head_dim={c.qk_pos_emb_head_dim}"
        )


@launch_warning(
    "VAR021",
    hint="Remove the field.",
    bad=_DSV4 | {"kv_lora_rank": 256},
    good={"kv_lora_rank": ...},
    scope="mla",
)
def dsv4_overrides_head_widths(c: Subject) -> Problems:
    """The DeepSeek-V4 hybrid sets qk_head_dim and kv_lora_rank to v_head_dim less
    qk_pos_emb_head_dim, whatever they were."""
    if _is_dsv4(c):
        for name in filter(c.changed, ("qk_head_dim", "kv_lora_rank")):
            message = (
                f"dsv4_hybrid replaces {name}={getattr(c.given, name)} with {getattr(c, name)}"
            )
            yield Problem(message, (name, _VARIANT), fixes=[{name: getattr(c, name)}])


@launch_warning(
    "VAR022",
    hint="Make sure that the cluster has megatron-core 0.20.1 or later, or set "
    "context_parallel_size: 1.",
    bad=_DSV4 | {"context_parallel_size": 2, "attention_cp_layout": "contiguous"},
    good={"context_parallel_size": 1, "attention_cp_layout": "zigzag"},
)
def dsv4_with_context_parallelism_is_new(c: Subject) -> Problems:
    """Megatron refused dsv4_hybrid with context parallelism until shortly before 0.20.1."""
    if _is_dsv4(c) and c.context_parallel_size > 1:
        yield recently_allowed("dsv4_hybrid with context parallelism")
