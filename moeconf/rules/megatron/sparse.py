"""DeepSeek sparse attention and the DeepSeek-V4 hybrid."""

from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    launch_warning,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    DSA,
    MLA,
)
from moeconf.rules.megatron.findings import (
    SET,
    needs,
    needs_packages,
)

_VARIANT = "experimental_attention_variant"
_DSV4 = DSA | {_VARIANT: "dsv4_hybrid", "csa_compress_ratios": [0, 4, 128, 4] * 2}
_FP32_INDEXER = DSA | {"dsa_indexer_weights_proj_output_dtype": "fp32"}


def _is_dsv4(c: Subject) -> bool:
    return c.experimental_attention_variant == "dsv4_hybrid"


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
    bfloat16, unless keys are pooled."""
    if (
        c.dsa_indexer_weights_proj_output_dtype == "fp32"
        and c.dsa_kernel_backend == "cudnn"
        and c.dsa_indexer_kpool == 1
    ):
        yield from needs(
            c, "dsa_indexer_weights_proj_output_dtype", dsa_kernel_backend=("none", "tilelang")
        )


@megatron_error(
    "VAR010",
    hint="Set add_bias_linear and apply_rope_fusion to false.",
    bad=DSA | {"add_bias_linear": True},
    good={"add_bias_linear": False},
    since="0.19",
)
def dsa_has_no_bias_or_fused_rope(c: Subject) -> Problems:
    """Sparse attention folds the key and value projections into its neighbours, which leaves no
    place for biases or for the fused RoPE kernel."""
    if c.experimental_attention_variant == "dsa":
        yield from needs(c, _VARIANT, add_bias_linear=False, apply_rope_fusion=False)


@megatron_error(
    "VAR025",
    hint="Set context_parallel_size: 1 and apply_rope_fusion: false.",
    bad=DSA | {"context_parallel_size": 2},
    good={"context_parallel_size": 1},
    until="0.18",
)
def dsa_has_no_context_parallelism_or_fused_rope(c: Subject) -> Problems:
    """Sparse attention needs the whole sequence on one rank, and has no place for the fused RoPE
    kernel."""
    if c.experimental_attention_variant == "dsa":
        yield from needs(c, _VARIANT, context_parallel_size=1, apply_rope_fusion=False)


@megatron_error(
    "VAR011",
    hint="Set cp_comm_type: all_gather.",
    bad=DSA | {"context_parallel_size": 2},
    fix={"cp_comm_type": "all_gather"},
    since="0.19",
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
    bad=DSA | {"dsa_kernel_backend": "tilelang"},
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
    if c.experimental_attention_variant in ("dsa", "dsv4_hybrid") and c.dsa_kernel_backend in (
        "tilelang",
        "cudnn",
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
        tilelang = c.given.dsa_kernel_backend == "tilelang"
        yield from needs(
            c,
            _VARIANT,
            tensor_model_parallel_size=1,
            hybrid_context_parallel=False,
            dynamic_context_parallel=False,
            qk_clip=False,
            **{"dsa_kernel_backend": ("cudnn", "none")} if tilelang else {},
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
    topic="sizes",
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
