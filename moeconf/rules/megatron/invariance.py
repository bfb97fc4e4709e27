"""Batch invariance."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.megatron.examples import (
    EP2,
    FLASHINFER,
    INVARIANT,
    MOE,
    SWIGLU,
    Settings,
)
from moeconf.rules.megatron.findings import (
    clash,
    needs,
    needs_packages,
)
from moeconf.rules.megatron.inference import has_optimized_experts, is_mxfp8

_INVARIANT_MOE = INVARIANT | EP2
_FLASH: Settings = {"attention_backend": "flash", "flash_attention_version": (3, 4)}


def _has_invariant_experts(c: Subject) -> bool:
    return c.batch_invariant_mode and c.num_moe_experts is not None


@megatron_error(
    "INV001",
    hint="Give the fields named the values shown.",
    bad=INVARIANT | {"flash_attention_version": None},
    good={"flash_attention_version": 3},
    since="0.20",
    until="0.20",
)
def invariance_pins_attention(c: Subject) -> Problems:
    """Training and inference agree bit for bit only on the same bfloat16 FlashAttention 3 or 4
    kernel, which rules out dropout and context parallelism."""
    if c.batch_invariant_mode:
        yield from needs(
            c,
            "batch_invariant_mode",
            params_dtype="bfloat16",
            **_FLASH,
            context_parallel_size=1,
            attention_dropout=0.0,
        )


@megatron_error(
    "INV010",
    hint="Set attention_backend: flash.",
    bad={"batch_invariant_mode": True, "bf16": True},
    good={"attention_backend": "flash"},
    until="0.18",
)
def invariance_needs_flash_attention(c: Subject) -> Problems:
    """Of the attention kernels, only FlashAttention is batch-invariant."""
    if c.batch_invariant_mode:
        yield from needs(c, "batch_invariant_mode", attention_backend="flash")


@megatron_error(
    "INV011",
    hint="Give the fields named the values shown.",
    bad=INVARIANT | {"flash_attention_version": None},
    good={"flash_attention_version": 3},
    since="0.19",
    until="0.19",
)
def invariance_pins_flash_attention(c: Subject) -> Problems:
    """Training and inference agree bit for bit only on the same FlashAttention 3 or 4 kernel,
    without dropout or context parallelism."""
    if c.batch_invariant_mode:
        yield from needs(
            c, "batch_invariant_mode", **_FLASH, context_parallel_size=1, attention_dropout=0.0
        )


@megatron_error(
    "INV012",
    hint="Give the fields named the values shown.",
    bad=INVARIANT | {"context_parallel_size": 2, "flash_attention_version": 4},
    good={"cp_comm_type": "all_gather"},
    since="0.21",
)
def invariance_pins_attention_on_all_keys(c: Subject) -> Problems:
    """Training and inference agree bit for bit only on the same bfloat16 FlashAttention 3 or 4
    kernel, which must see all keys at once, without dropout or the fused inference collective."""
    if c.batch_invariant_mode:
        gathered: Settings = {}
        if c.context_parallel_size > 1:
            gathered["hierarchical_context_parallel_sizes"] = None
            if c.cp_comm_type != ["all_gather"] * c.num_layers:
                gathered["cp_comm_type"] = "all_gather"
        yield from needs(
            c,
            "batch_invariant_mode",
            params_dtype="bfloat16",
            **_FLASH,
            **gathered,
            attention_dropout=0.0,
            inference_fuse_tp_communication=False,
        )


@megatron_error(
    "INV002",
    hint="Set deterministic_mode: true; in a script of your own, also call "
    "torch.use_deterministic_algorithms(True).",
    bad=INVARIANT | {"is_hybrid_model": True},
    fix={"deterministic_mode": True},
    env={"variables": {}},
    since="0.20",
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
    since="0.20",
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
    bad=INVARIANT | MOE | {"moe_token_dispatcher_type": "allgather"},
    good={"moe_token_dispatcher_type": "alltoall"},
    since="0.20",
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
    since="0.20",
    until="0.20",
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
    since="0.20",
    until="0.20",
)
def invariant_fused_gemm_needs_grouped_tensors(c: Subject) -> Problems:
    """The variable switches Transformer Engine to its fused grouped GEMM without telling Megatron
    to pad the experts' rows for it."""
    if _trains_on_native_gemms(c):
        yield from _unpadded_fused_gemm(c)


@megatron_error(
    "INV013",
    hint="Set use_transformer_engine_op_fuser: false.",
    bad=_INVARIANT_MOE | SWIGLU | {"use_transformer_engine_op_fuser": True},
    good={"use_transformer_engine_op_fuser": False},
    since="0.21",
)
def invariant_experts_use_plain_grouped_gemms(c: Subject) -> Problems:
    """With every backend the experts train on Transformer Engine's grouped GEMM, and the op fuser
    picks others."""
    if _has_invariant_experts(c) and c.transformer_impl != "inference_optimized":
        yield from needs(c, "batch_invariant_mode", use_transformer_engine_op_fuser=False)


@megatron_error(
    "INV014",
    hint="Set moe_use_grouped_tensor: true, or unset the variable.",
    bad=_INVARIANT_MOE,
    fix={"moe_grouped_gemm": True, "moe_use_grouped_tensor": True},
    env={"variables": {_FUSED_GEMM: "1"}},
    since="0.21",
)
def invariant_fused_gemm_is_padded(c: Subject) -> Problems:
    """With every backend, the fused grouped GEMM that the variable turns on needs rows that
    Megatron has padded for it."""
    if _has_invariant_experts(c) and c.transformer_impl != "inference_optimized":
        yield from _unpadded_fused_gemm(c)


def _unpadded_fused_gemm(c: Subject) -> Problems:
    if not c.moe_use_grouped_tensor and c.variable(_FUSED_GEMM) not in (None, "0"):
        yield f"{_FUSED_GEMM} is on, but moe_use_grouped_tensor is off"


@megatron_error(
    "INV007",
    hint="Install DeepGEMM, or use batch_invariant_backend: te_native.",
    bad=_INVARIANT_MOE | {"batch_invariant_backend": "triton"},
    good={"batch_invariant_backend": "te_native"},
    env={"versions": {"deep_gemm": None}},
    since="0.20",
    until="0.20",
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
            has_optimized_experts(c)
            and c.inference_grouped_gemm_backend == "torch"
            and not is_mxfp8(c)
        ):
            yield from needs_packages(
                c, "inference_grouped_gemm_backend", "batch_invariant_mode", deep_gemm="0"
            )


@megatron_error(
    "INV008",
    hint="Set inference_grouped_gemm_backend to vllm or torch.",
    bad=INVARIANT | FLASHINFER,
    good={"inference_grouped_gemm_backend": "vllm"},
    since="0.20",
)
def invariant_flashinfer_is_mxfp8(c: Subject) -> Problems:
    """FlashInfer's experts are batch-invariant in MXFP8 and NVFP4 models only."""
    if (
        c.batch_invariant_mode
        and has_optimized_experts(c)
        and not (is_mxfp8(c) or c.inference_moe_nvfp4_recipe)
    ):
        yield from needs(
            c, "batch_invariant_mode", inference_grouped_gemm_backend=("vllm", "torch")
        )


@megatron_error(
    "INV009",
    hint="Give the fields named the values shown, or run in bfloat16.",
    bad=_INVARIANT_MOE | {"fp8": "hybrid"},
    good={"fp8": None},
    since="0.20",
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


@megatron_error(
    "INV015",
    hint="Pick a recipe that scales small blocks, such as mxfp8, or run in bfloat16.",
    bad=INVARIANT | {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    good={"fp8": None},
    since="0.21",
)
def invariance_excludes_scales_per_tensor(c: Subject) -> Problems:
    """A scale for the whole tensor makes each token's result depend on the rest of its batch."""
    if c.batch_invariant_mode and c.num_moe_experts is None:  # experts have a stricter rule
        if c.fp8 and c.fp8_recipe == "tensorwise":
            yield clash(c, "fp8_recipe", "fp8", "batch_invariant_mode")
        if c.fp4 and c.fp4_recipe == "nvfp4":
            yield clash(c, "fp4", "fp4_recipe", "batch_invariant_mode")


@megatron_warning(
    "INV016",
    hint="Set batch_invariant_backend: te_native.",
    bad=INVARIANT | {"batch_invariant_backend": "deepgemm"},
    fix={"batch_invariant_backend": "te_native"},
    since="0.21",
)
def deepgemm_backend_is_retired(c: Subject) -> Problems:
    """The DeepGEMM backend is gone, and its name now selects te_native."""
    if c.batch_invariant_mode and c.given.batch_invariant_backend == "deepgemm":
        yield "batch_invariant_backend=deepgemm is deprecated, and runs as te_native"
