"""Inference-optimized layers and batch invariance."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import Problems, megatron_error
from moeconf.rules.megatron.examples import BF16, EP2, MOE, MXFP8, SWIGLU, Settings
from moeconf.rules.megatron.findings import SET, clash, needs, needs_packages, turned_on

_OPTIMIZED: Settings = {
    "transformer_impl": "inference_optimized",
    "normalization": "RMSNorm",
    "add_bias_linear": False,
}
_OPTIMIZED_MOE = _OPTIMIZED | MOE | {"moe_router_dtype": "fp32"}
_FLASHINFER = _OPTIMIZED_MOE | {"inference_grouped_gemm_backend": "flashinfer"}
_INVARIANT = BF16 | {
    "batch_invariant_mode": True,
    "attention_backend": "flash",
    "flash_attention_version": 3,
    "attention_dropout": 0.0,
}
_INVARIANT_MOE = _INVARIANT | EP2


def _has_optimized_experts(c: Subject) -> bool:
    return c.transformer_impl == "inference_optimized" and c.num_moe_experts is not None


def _is_mxfp8(c: Subject) -> bool:
    return c.fp8 is not None and c.fp8_recipe == "mxfp8"


def _has_invariant_experts(c: Subject) -> bool:
    return c.batch_invariant_mode and c.num_moe_experts is not None


@megatron_error(
    "INF001",
    hint="Use transformer_impl: transformer_engine for any other model.",
    bad=_OPTIMIZED | {"add_qkv_bias": True},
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
    good=_OPTIMIZED,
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
    bad=_OPTIMIZED_MOE | {"inference_fuse_tp_communication": True},
    good={"inference_fuse_tp_communication": False},
)
def fused_collective_is_for_dense_models(c: Subject) -> Problems:
    """The fused collective joins an MLP's last projection to the next layer's norm, and an MoE
    layer does not end in one."""
    if c.inference_fuse_tp_communication and c.num_moe_experts is not None:
        yield clash(c, "inference_fuse_tp_communication", "num_moe_experts")


@megatron_error(
    "INF004",
    hint="Give the fields named the values shown.",
    bad=_OPTIMIZED | MOE,
    good={"moe_router_dtype": "fp32"},
)
def optimized_experts_are_whole_and_dropless(c: Subject) -> Problems:
    """Inference-optimized experts are not split over ranks, neither drop nor pad tokens, and take
    float32 routing weights as they are."""
    if _has_optimized_experts(c):
        yield from needs(
            c,
            "transformer_impl",
            "num_moe_experts",
            expert_tensor_parallel_size=1,
            moe_router_dtype="fp32",
        )
        # Megatron checks these two before it resolves them.
        yield from needs(
            c.given,
            "transformer_impl",
            "num_moe_experts",
            moe_expert_capacity_factor=None,
            moe_router_padding_for_quantization=False,
        )


@megatron_error(
    "INF005",
    hint="Set fp8_param: true.",
    bad=_OPTIMIZED_MOE | MXFP8,
    good={"fp8_param": True},
)
def optimized_mxfp8_stores_mxfp8(c: Subject) -> Problems:
    """Inference-optimized experts do not quantize their weights on the fly."""
    if _has_optimized_experts(c) and _is_mxfp8(c):
        yield from needs(c, "transformer_impl", "fp8_recipe", fp8_param=True)


@megatron_error(
    "INF006",
    hint="Set inference_grouped_gemm_backend to vllm or torch.",
    bad=_FLASHINFER | SWIGLU,
    good={"inference_grouped_gemm_backend": "vllm"},
)
def flashinfer_has_the_activation(c: Subject) -> Problems:
    """As Megatron calls them, FlashInfer's experts are ungated, and in MXFP8 they apply squared
    ReLU."""
    if c.inference_grouped_gemm_backend == "flashinfer" and _has_optimized_experts(c):
        activation = {"activation_func": "squared_relu"} if _is_mxfp8(c) else {}
        yield from needs(c, "inference_grouped_gemm_backend", gated_linear_unit=False, **activation)


@megatron_error(
    "INF007",
    hint="Unset inference_flashinfer_mxfp8_token_capacity on any other path.",
    bad=_FLASHINFER | {"inference_flashinfer_mxfp8_token_capacity": 256},
    good={"inference_flashinfer_mxfp8_token_capacity": None},
)
def token_capacity_is_for_flashinfer_mxfp8(c: Subject) -> Problems:
    """The fixed number of rows trims the NVLS dispatcher's buffer for FlashInfer's MXFP8 experts,
    on several expert-parallel ranks."""
    if c.inference_flashinfer_mxfp8_token_capacity is not None and _has_optimized_experts(c):
        capacity = "inference_flashinfer_mxfp8_token_capacity"
        if c.expert_model_parallel_size == 1:
            yield clash(c, capacity, "expert_model_parallel_size")
        else:
            yield from needs(
                c,
                capacity,
                inference_grouped_gemm_backend="flashinfer",
                fp8=SET,
                fp8_recipe="mxfp8",
                inference_moe_token_dispatcher_type="nvls",
            )


@megatron_error(
    "INV001",
    hint="Give the fields named the values shown.",
    bad=_INVARIANT | {"flash_attention_version": None},
    good={"flash_attention_version": 3},
)
def invariance_pins_attention(c: Subject) -> Problems:
    """Training and inference agree bit for bit only on the same bfloat16 FlashAttention 3 or 4
    kernel, which rules out dropout and context parallelism."""
    if c.batch_invariant_mode:
        yield from needs(
            c,
            "batch_invariant_mode",
            params_dtype="bfloat16",
            attention_backend="flash",
            flash_attention_version=(3, 4),
            context_parallel_size=1,
            attention_dropout=0.0,
        )


@megatron_error(
    "INV002",
    hint="Set deterministic_mode: true; in a script of your own, also call "
    "torch.use_deterministic_algorithms(True).",
    bad=_INVARIANT | {"is_hybrid_model": True},
    fix={"deterministic_mode": True},
    env={"variables": {}},
)
def invariant_hybrids_need_determinism(c: Subject) -> Problems:
    """State-space kernels tune themselves to each shape unless torch's deterministic algorithms are
    on, which Megatron's trainer arranges for deterministic_mode. MAMBA_DETERMINISTIC no longer does
    it."""
    if c.batch_invariant_mode and c.is_hybrid_model and not c.deterministic_mode:
        aside = (
            ", and MAMBA_DETERMINISTIC does not count" if c.variable("MAMBA_DETERMINISTIC") else ""
        )
        yield f"batch_invariant_mode on a hybrid model needs deterministic algorithms{aside}"


@megatron_error(
    "INV003",
    hint="Turn off the settings named.",
    bad=_INVARIANT_MOE | {"moe_permute_fusion": True},
    good={"moe_permute_fusion": False},
)
def invariant_experts_sum_in_a_fixed_order(c: Subject) -> Problems:
    """A token's experts are summed in a fixed order only by the unfused, unpadded path."""
    if _has_invariant_experts(c):
        yield from needs(
            c,
            "batch_invariant_mode",
            moe_permute_fusion=False,
            moe_permute_fusion_into_hybridep=False,
            moe_pad_expert_input_to_capacity=False,
            moe_pad_experts_for_cuda_graph_inference=False,
        )


@megatron_error(
    "INV004",
    hint="Use the alltoall dispatcher, or nvls for inference-optimized layers.",
    bad=_INVARIANT | MOE,
    good={"moe_token_dispatcher_type": "alltoall"},
)
def invariant_dispatcher(c: Subject) -> Problems:
    """One dispatcher combines tokens invariantly in training, and one in optimized inference."""
    if _has_invariant_experts(c):
        if c.transformer_impl != "inference_optimized":
            yield from needs(c, "batch_invariant_mode", moe_token_dispatcher_type="alltoall")
        elif c.expert_model_parallel_size > 1:
            yield from needs(
                c,
                "batch_invariant_mode",
                "expert_model_parallel_size",
                inference_moe_token_dispatcher_type="nvls",
            )


def _trains_on_native_gemms(c: Subject) -> bool:
    return (
        _has_invariant_experts(c)
        and c.transformer_impl != "inference_optimized"
        and c.batch_invariant_backend == "te_native"
    )


@megatron_error(
    "INV005",
    hint="Set use_transformer_engine_op_fuser: false.",
    bad=_INVARIANT_MOE | {"use_transformer_engine_op_fuser": True},
    good={"use_transformer_engine_op_fuser": False},
)
def invariant_training_excludes_op_fuser(c: Subject) -> Problems:
    """The op fuser picks GEMMs of its own, which te_native does not make invariant."""
    if _trains_on_native_gemms(c):
        yield from needs(
            c,
            "batch_invariant_mode",
            "batch_invariant_backend",
            use_transformer_engine_op_fuser=False,
        )


_FUSED_GEMM = "NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM"


@megatron_error(
    "INV006",
    hint="Set moe_use_grouped_tensor: true, or unset the variable.",
    bad=_INVARIANT_MOE,
    fix={"moe_grouped_gemm": True, "moe_use_grouped_tensor": True},
    env={"variables": {_FUSED_GEMM: "1"}},
)
def invariant_fused_gemm_needs_grouped_tensors(c: Subject) -> Problems:
    """The variable switches Transformer Engine to its fused grouped GEMM without telling Megatron
    to pad the experts' rows for it."""
    if (
        _trains_on_native_gemms(c)
        and not c.moe_use_grouped_tensor
        and c.variable(_FUSED_GEMM) not in (None, "0")
    ):
        yield f"{_FUSED_GEMM} is on, but moe_use_grouped_tensor is off"


@megatron_error(
    "INV007",
    hint="Install DeepGEMM, or use batch_invariant_backend: te_native.",
    bad=_INVARIANT_MOE | {"batch_invariant_backend": "triton"},
    good={"batch_invariant_backend": "te_native"},
    env={"versions": {"deep_gemm": None}},
)
def invariant_experts_need_deepgemm(c: Subject) -> Problems:
    """The deepgemm and triton backends take their grouped GEMM from DeepGEMM, and so do torch's
    inference experts unless they are MXFP8."""
    if _has_invariant_experts(c):
        if c.batch_invariant_backend != "te_native":
            yield from needs_packages(
                c, "batch_invariant_backend", "batch_invariant_mode", deep_gemm="0"
            )
        elif (
            _has_optimized_experts(c)
            and c.inference_grouped_gemm_backend == "torch"
            and not _is_mxfp8(c)
        ):
            yield from needs_packages(
                c, "inference_grouped_gemm_backend", "batch_invariant_mode", deep_gemm="0"
            )


@megatron_error(
    "INV008",
    hint="Set inference_grouped_gemm_backend to vllm or torch.",
    bad=_INVARIANT | _FLASHINFER,
    good={"inference_grouped_gemm_backend": "vllm"},
)
def invariant_flashinfer_is_mxfp8(c: Subject) -> Problems:
    """FlashInfer's experts are batch-invariant in MXFP8 models only."""
    if c.batch_invariant_mode and _has_optimized_experts(c) and not _is_mxfp8(c):
        yield from needs(
            c, "batch_invariant_mode", inference_grouped_gemm_backend=("vllm", "torch")
        )


@megatron_error(
    "INV009",
    hint="Give the fields named the values shown, or run in bfloat16.",
    bad=_INVARIANT_MOE | {"fp8": "hybrid"},
    good={"fp8": None},
)
def invariant_quantized_experts_are_mxfp8(c: Subject) -> Problems:
    """The quantized experts known to be invariant hold MXFP8 weights and apply SwiGLU or ungated
    squared ReLU; in training they use the grouped te_native GEMM."""
    if _has_invariant_experts(c):
        if c.fp4:
            yield clash(c, "fp4", "batch_invariant_mode")
        elif c.fp8:
            required: Settings = {"fp8_recipe": "mxfp8", "fp8_param": True}
            required["activation_func"] = "silu" if c.gated_linear_unit else "squared_relu"
            if c.transformer_impl != "inference_optimized":
                required |= {"moe_grouped_gemm": True, "batch_invariant_backend": "te_native"}
            yield from needs(c, "fp8", "batch_invariant_mode", **required)
