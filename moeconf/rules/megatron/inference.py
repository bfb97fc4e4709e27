"""Inference-optimized layers."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.balancing import expert_widths_in_tiles
from moeconf.rules.megatron.examples import (
    FLASHINFER,
    MOE,
    MXFP8,
    OPTIMIZED,
    OPTIMIZED_MOE,
    SWIGLU,
    Settings,
    scopes,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    needs,
    turned_on,
)

_NVFP4 = "inference_moe_nvfp4_recipe"
_CLAMP = "activation_func_tanh_clamp_scale"
_CLAMPED = FLASHINFER | {"activation_func": "squared_relu", _CLAMP: 7.0}


def has_optimized_experts(c: Subject) -> bool:
    return c.transformer_impl == "inference_optimized" and c.num_moe_experts is not None


def is_mxfp8(c: Subject) -> bool:
    return c.fp8 is not None and c.fp8_recipe == "mxfp8"


@megatron_error(
    "INF001",
    hint="Use transformer_impl: transformer_engine for any other model.",
    bad=OPTIMIZED | {"add_qkv_bias": True},
    good={"transformer_impl": "transformer_engine"},
)
def optimized_layers_are_plain(c: Subject) -> Problems:
    """The inference-optimized layers implement ordinary RMSNorm and linear layers without biases,
    and not Kitchen's."""
    if c.transformer_impl == "inference_optimized":
        yield from needs(
            c,
            "transformer_impl",
            normalization="RMSNorm",
            layernorm_zero_centered_gamma=False,
            add_bias_linear=False,
            add_qkv_bias=False,
            use_kitchen=False,
        )


@megatron_error(
    "INF002",
    hint="Set transformer_impl: inference_optimized, or turn the setting off.",
    bad={"inference_fuse_tp_communication": True},
    good=OPTIMIZED,
)
def options_need_optimized_layers(c: Subject) -> Problems:
    """These settings choose among the collectives of the inference-optimized layers."""
    for option in turned_on(
        c, "inference_fuse_tp_communication", "inference_disable_triton_nvls_kernels"
    ):
        yield from needs(c, option, transformer_impl="inference_optimized")


@megatron_error(
    "INF003",
    hint="Set inference_fuse_tp_communication: false.",
    bad=OPTIMIZED_MOE | {"inference_fuse_tp_communication": True},
    good={"inference_fuse_tp_communication": False},
    since="0.17",
)
def fused_collective_is_for_dense_models(c: Subject) -> Problems:
    """The fused collective joins an MLP's last projection to the next layer's norm, and an MoE
    layer does not end in one."""
    if c.inference_fuse_tp_communication and c.num_moe_experts is not None:
        yield clash(c, "inference_fuse_tp_communication", "num_moe_experts")


@megatron_error(
    "INF004",
    hint="Give the fields named the values shown.",
    bad=OPTIMIZED | MOE,
    good={"moe_router_dtype": "fp32"},
    since="0.17",
    until="0.20",
)
def optimized_experts_are_whole_and_dropless(c: Subject) -> Problems:
    """Inference-optimized experts are not split over ranks, neither drop nor pad tokens, and take
    float32 routing weights as they are."""
    if has_optimized_experts(c):
        yield from _plain_experts(c, expert_tensor_parallel_size=1)


@megatron_error(
    "INF008",
    hint="Give the fields named the values shown.",
    bad=OPTIMIZED | MOE,
    good={"moe_router_dtype": "fp32"},
    since="0.21",
)
def optimized_experts_are_dropless(c: Subject) -> Problems:
    """Inference-optimized experts neither drop nor pad tokens, and take float32 routing weights as
    they are. Only the NVLS dispatcher can split them over ranks."""
    if has_optimized_experts(c):
        split = c.expert_tensor_parallel_size > 1
        yield from _plain_experts(
            c, **{"inference_moe_token_dispatcher_type": "nvls"} if split else {}
        )


def _plain_experts(c: Subject, **required: object) -> Problems:
    causes = ("transformer_impl", "num_moe_experts")
    yield from needs(c, *causes, **required, moe_router_dtype="fp32")
    # Megatron checks these two before it resolves them.
    yield from needs(
        c.given, *causes, moe_expert_capacity_factor=None, moe_router_padding_for_quantization=False
    )


@megatron_error(
    "INF005",
    hint="Set fp8_param: true.",
    bad=OPTIMIZED_MOE | MXFP8,
    good={"fp8_param": True},
    since="0.20",
)
def optimized_mxfp8_stores_mxfp8(c: Subject) -> Problems:
    """Inference-optimized experts do not quantize their weights on the fly."""
    if has_optimized_experts(c) and is_mxfp8(c):
        yield from needs(c, "transformer_impl", "fp8_recipe", fp8_param=True)


@megatron_error(
    "INF006",
    hint="Set inference_grouped_gemm_backend to vllm or torch.",
    bad=FLASHINFER | SWIGLU,
    good={"inference_grouped_gemm_backend": "vllm"},
    since="0.20",
)
def flashinfer_has_the_activation(c: Subject) -> Problems:
    """As Megatron calls them, FlashInfer's experts are ungated, and in MXFP8 they apply squared
    ReLU."""
    if (
        c.inference_grouped_gemm_backend == "flashinfer"
        and has_optimized_experts(c)
        and not c.inference_moe_nvfp4_recipe
    ):
        activation = {"activation_func": "squared_relu"} if is_mxfp8(c) else {}
        yield from needs(c, "inference_grouped_gemm_backend", gated_linear_unit=False, **activation)


@megatron_error(
    "INF007",
    hint="Unset inference_flashinfer_mxfp8_token_capacity on any other path.",
    bad=FLASHINFER | {"inference_flashinfer_mxfp8_token_capacity": 256},
    good={"inference_flashinfer_mxfp8_token_capacity": None},
)
def token_capacity_is_for_flashinfer_mxfp8(c: Subject) -> Problems:
    """The fixed number of rows trims the NVLS dispatcher's buffer for FlashInfer's MXFP8 experts,
    on several expert-parallel ranks."""
    if c.inference_flashinfer_mxfp8_token_capacity is not None and has_optimized_experts(c):
        capacity = "inference_flashinfer_mxfp8_token_capacity"
        if c.expert_model_parallel_size == 1:
            yield clash(c, capacity, "expert_model_parallel_size")
        else:
            yield from needs(
                c,
                capacity,
                inference_grouped_gemm_backend="flashinfer",
                **{} if c.inference_moe_nvfp4_recipe else {"fp8": SET, "fp8_recipe": "mxfp8"},
                inference_moe_token_dispatcher_type="nvls",
            )


@megatron_error(
    "INF009",
    hint="Use transformer_impl: transformer_engine for gated experts.",
    bad=OPTIMIZED_MOE | SWIGLU,
    good={"transformer_impl": "transformer_engine"},
    since="0.18",
    until="0.19",
)
def optimized_experts_are_ungated(c: Subject) -> Problems:
    """No backend of the inference-optimized experts has a gated activation yet."""
    if has_optimized_experts(c) and c.gated_linear_unit:
        yield clash(c, "transformer_impl", "num_moe_experts", "gated_linear_unit")


@megatron_error(
    "INF010",
    hint="Set cuda_graph_impl: none, or give the fields named the values shown.",
    bad=OPTIMIZED_MOE | SWIGLU | scopes("local"),
    good={"cuda_graph_impl": "none"},
    since="0.17",
    until="0.17",
)
def captured_optimized_experts_are_ungated(c: Subject) -> Problems:
    """Only the inference-optimized experts of FlashInfer and torch can be captured, and those are
    ungated."""
    if has_optimized_experts(c) and c.given.cuda_graph_impl == "local":
        yield from needs(
            c,
            "cuda_graph_impl",
            "transformer_impl",
            gated_linear_unit=False,
            inference_grouped_gemm_backend=("auto", "torch"),
        )


@megatron_error(
    "INF011",
    hint="Set inference_grouped_gemm_backend to vllm or torch.",
    bad=_CLAMPED | {"activation_func": "gelu"},
    fix={"inference_grouped_gemm_backend": "vllm"},
    since="0.21",
)
def flashinfer_clamps_squared_relu(c: Subject) -> Problems:
    """FlashInfer has a soft clamp in one kernel, for squared ReLU. It is not batch-invariant, takes
    no fixed number of rows, and in MXFP8 works on tiles of 128."""
    if (
        c.activation_func_tanh_clamp_scale is not None
        and c.inference_grouped_gemm_backend == "flashinfer"
        and has_optimized_experts(c)
    ):
        yield from needs(
            c,
            "inference_grouped_gemm_backend",
            _CLAMP,
            activation_func="squared_relu",
            batch_invariant_mode=False,
            inference_flashinfer_mxfp8_token_capacity=None,
        )
        if is_mxfp8(c):
            yield from expert_widths_in_tiles(c, _CLAMP)


@megatron_error(
    "INF012",
    hint="Give the fields named the values shown.",
    bad=OPTIMIZED_MOE | SWIGLU | {_NVFP4: "per_token"},
    good={"inference_grouped_gemm_backend": "flashinfer"},
    since="0.21",
)
def nvfp4_experts_are_flashinfers(c: Subject) -> Problems:
    """FlashInfer quantizes bfloat16 experts to NVFP4 itself, and applies plain SwiGLU or squared
    ReLU."""
    if c.inference_moe_nvfp4_recipe is not None:
        activation: Settings = {"activation_func": "squared_relu"}
        if c.gated_linear_unit:
            activation = {
                "activation_func": "silu",
                "activation_func_clamp_value": None,
                "glu_linear_offset": 0.0,
                "moe_mlp_glu_interleave_size": None,
            }
        yield from needs(
            c,
            _NVFP4,
            transformer_impl="inference_optimized",
            num_moe_experts=SET,
            inference_grouped_gemm_backend="flashinfer",
            **activation,
            activation_func_tanh_clamp_scale=None,
            fp8=None,
            fp4_param=False,
        )
