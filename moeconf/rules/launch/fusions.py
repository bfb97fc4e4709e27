"""Fused kernels against the MLPs and experts that are asked to use them."""

from moeconf.config.subject import Subject
from moeconf.model.layers import dense_layers, has_experts, is_plain_stack
from moeconf.rules.declare import Problem, Problems, launch_warning, stack_error
from moeconf.rules.edits import CP, ETP, rounded
from moeconf.rules.launch.examples import FLEX, FP8, MOE, SWIGLU
from moeconf.rules.launch.experts import OP_FUSER, SHARED, has_grouped_experts

FUSED_SHARED = "use_grouped_gemm_for_shared_expert"
INTERLEAVE = "moe_shared_expert_glu_interleave_size"
_FUSED_SHARED_TOKENS = 256


def _is_gated(c: Subject, *activations: str) -> bool:
    return c.gated_linear_unit and c.activation_func in activations


def _activation(c: Subject) -> str:
    name = c.activation_func if isinstance(c.activation_func, str) else "a custom activation"
    return f"{'gated' if c.gated_linear_unit else 'ungated'} {name}"


@stack_error(
    "FUS501",
    hint="Set bias_dropout_fusion: false.",
    bad={**MOE, "add_bias_linear": True, "moe_grouped_gemm": True, "bias_dropout_fusion": True},
    fix={"bias_dropout_fusion": False},
)
def grouped_experts_keep_their_bias(c: Subject) -> Problems:
    """Grouped experts add their own biases, and refuse to be built beside a fusion that would."""
    if c.bias_dropout_fusion and c.add_bias_linear and has_grouped_experts(c):
        message = "bias_dropout_fusion cannot be used with grouped experts that have biases"
        yield Problem(message, ("bias_dropout_fusion", "add_bias_linear", "moe_grouped_gemm"))


@stack_error(
    "FUS502",
    hint="Set bias_activation_fusion: false.",
    bad={**MOE, "activation_func": "silu", "bias_activation_fusion": True},
    fix={"bias_activation_fusion": False},
)
def activation_has_no_fused_kernel(c: Subject) -> Problems:
    """The constructor accepts more activations than there are fused kernels. Routed experts have
    them for gated silu and gated quick_gelu; other MLPs for gelu and gated silu."""
    if not c.bias_activation_fusion or _is_gated(c, "silu"):
        return
    if c.activation_func not in ("gelu", "silu", "quick_gelu") or c.use_transformer_engine_op_fuser:
        return  # refused by the constructor, or replaced by Transformer Engine's own operations
    routed = has_experts(c)
    unfused = c.moe_mlp_glu_interleave_size and c.gated_linear_unit and has_grouped_experts(c)
    if routed and not unfused and c.activation_func != "quick_gelu":
        place = "routed experts"
    elif c.activation_func == "gelu":
        return
    elif routed and c.moe_shared_expert_intermediate_size:
        place = "the shared expert"
    elif is_plain_stack(c) and dense_layers(c):
        place = "dense layers"
    else:
        return
    message = f"bias_activation_fusion has no kernel for {_activation(c)} in {place}"
    yield Problem(message, ("bias_activation_fusion", "activation_func", "gated_linear_unit"))


def _obstacles_to_fusing(c: Subject, never_offloaded: tuple[str, ...]) -> Problems:
    if not c.use_transformer_engine_op_fuser or not has_grouped_experts(c):
        return
    squared_relu = c.activation_func == "squared_relu" and not c.gated_linear_unit
    offloaded = c.offload_modules if c.fine_grained_activation_offloading else None
    obstacles = {
        ETP: c.expert_tensor_parallel_size > 1 and f"ETP {c.expert_tensor_parallel_size}",
        "moe_apply_probs_on_input": c.moe_apply_probs_on_input and "moe_apply_probs_on_input",
        "offload_modules": set(never_offloaded).intersection(offloaded or ())
        and f"offloading of {' or '.join(never_offloaded)}",
        "activation_func": not (squared_relu or _is_gated(c, "silu", "quick_gelu"))
        and _activation(c),
        "use_fused_weighted_squared_relu": squared_relu
        and not c.use_fused_weighted_squared_relu
        and "squared_relu unless use_fused_weighted_squared_relu is on",
        "activation_func_tanh_clamp_scale": c.activation_func_tanh_clamp_scale
        and not squared_relu
        and "a tanh clamp on a gated activation",
    }
    remedies = {ETP: 1, "use_fused_weighted_squared_relu": True}
    for field, obstacle in obstacles.items():
        if obstacle:
            fixes = [{field: remedies[field]}] if field in remedies else []
            yield Problem(
                f"fused experts do not support {obstacle}", (OP_FUSER, field), fixes=fixes
            )


@stack_error(
    "FUS503",
    hint="Turn use_transformer_engine_op_fuser off, or change the setting named.",
    bad={**MOE, "moe_grouped_gemm": True, OP_FUSER: True},
    fix={OP_FUSER: False},
    since="0.18",
    until="0.20",
)
def experts_cannot_be_fused(c: Subject) -> Problems:
    """With the operation fuser, grouped experts run as one fused operation or not at all, and
    Megatron's error does not say what stands in the way."""
    yield from _obstacles_to_fusing(c, never_offloaded=("expert_fc1", "moe_act"))


def _has_fused_shared_expert(c: Subject) -> bool:
    asked = c.use_grouped_gemm_for_shared_expert and c.moe_shared_expert_intermediate_size
    return bool(asked and has_experts(c) and not c.moe_megakernel_backend)


def _needs_of_fused_shared_expert(c: Subject, field: str, need: str, met: object) -> Problems:
    """What is missing, given the release's own demand on quantization."""
    needs = {
        "activation_func": ("gated silu", _is_gated(c, "silu")),
        INTERLEAVE: (INTERLEAVE, c.moe_shared_expert_glu_interleave_size),
        field: (need, met),
    }
    if missing := {name: wanted for name, (wanted, there) in needs.items() if not there}:
        message = f"{FUSED_SHARED} needs {' and '.join(missing.values())}"
        yield Problem(message, (FUSED_SHARED, *missing))


@stack_error(
    "FUS504",
    hint="Set use_grouped_gemm_for_shared_expert: false, or supply what it needs.",
    bad={**MOE, **SWIGLU, SHARED: 1024, FUSED_SHARED: True},
    fix={FUSED_SHARED: False},
    since="0.19",
    until="0.20",
)
def shared_expert_cannot_be_fused(c: Subject) -> Problems:
    """The fused shared expert is one kernel for interleaved SwiGLU in MXFP8 or NVFP4."""
    if _has_fused_shared_expert(c):
        met = (c.fp8 and c.fp8_recipe == "mxfp8") or (c.fp4 and c.fp4_recipe == "nvfp4")
        yield from _needs_of_fused_shared_expert(c, "fp8_recipe", "the mxfp8 or nvfp4 recipe", met)


@stack_error(
    "FUS505",
    hint="Turn use_transformer_engine_op_fuser off, or change the setting named.",
    bad={**MOE, "moe_grouped_gemm": True, OP_FUSER: True},
    fix={OP_FUSER: False},
    since="0.21",
)
def experts_do_not_suit_the_fuser(c: Subject) -> Problems:
    """With the operation fuser, grouped experts run as one fused operation or not at all. This is
    FUS503 for releases in which offloading no longer stands in the way."""
    yield from _obstacles_to_fusing(c, never_offloaded=())


@stack_error(
    "FUS506",
    hint="Set use_grouped_gemm_for_shared_expert: false, or supply what it needs.",
    bad={**MOE, **SWIGLU, SHARED: 1024, FUSED_SHARED: True},
    fix={FUSED_SHARED: False},
    since="0.21",
)
def shared_expert_does_not_suit_the_fuser(c: Subject) -> Problems:
    """The fused shared expert is interleaved SwiGLU, quantized by any recipe. This is FUS504 for
    releases that no longer insist on MXFP8 or NVFP4."""
    if _has_fused_shared_expert(c):
        yield from _needs_of_fused_shared_expert(c, "fp8", "fp8 or fp4", c.fp8 or c.fp4)


@stack_error(
    "FUS507",
    hint="Pick a seq_length that is a multiple of 256 x CP, or do not fuse the shared expert.",
    bad={
        **MOE,
        **SWIGLU,
        **FP8,
        SHARED: 1024,
        FUSED_SHARED: True,
        INTERLEAVE: 32,
        "seq_length": 4000,
        "micro_batch_size": 1,
    },
    good={"seq_length": 4096},
    since="0.21",
)
def tokens_do_not_suit_the_fused_shared_expert(c: Subject) -> Problems:
    """The fused shared expert takes a micro-batch as one group of a grouped GEMM, unpadded."""
    if not _has_fused_shared_expert(c) or c.variable_seq_lengths:
        return
    length, samples, ranks = c.seq_length, c.micro_batch_size, c.context_parallel_size
    if length and samples and length % ranks == 0:
        tokens = length // ranks * samples
        if tokens % _FUSED_SHARED_TOKENS:
            yield Problem(
                f"a micro-batch has {length} x {samples} / CP {ranks} = {tokens} tokens, no "
                f"multiple of the {_FUSED_SHARED_TOKENS} that the fused shared expert needs",
                ("seq_length", "micro_batch_size", CP, FUSED_SHARED),
                fixes=rounded("seq_length", length, _FUSED_SHARED_TOKENS * ranks, "nearest"),
            )


@stack_error(
    "FUS508",
    hint="Turn deterministic_mode off, or change the setting named.",
    bad={
        **FLEX,
        **SWIGLU,
        "moe_flex_dispatcher_backend": "ncclep",
        "moe_expert_rank_capacity_factor": 1.5,
        "moe_ncclep_zero_copy": True,
        "moe_grouped_gemm": True,
        OP_FUSER: True,
        "deterministic_mode": True,
    },
    good={"moe_ncclep_zero_copy": False},
    since="0.21",
)
def deterministic_experts_cannot_feed_nccl_ep(c: Subject) -> Problems:
    """To be deterministic, fused experts apply the routing weights in a step after their last
    GEMM. NCCL EP's zero-copy buffers and quantized gradients leave no room for one."""
    if not (c.deterministic_mode and c.use_transformer_engine_op_fuser and has_grouped_experts(c)):
        return
    if c.moe_token_dispatcher_type != "flex" or c.moe_flex_dispatcher_backend != "ncclep":
        return
    for field, plain in (("moe_ncclep_zero_copy", False), ("moe_combine_bwd_dtype", "bf16")):
        if getattr(c, field) != plain:
            message = f"deterministic fused experts need {field}: {str(plain).lower()}"
            yield Problem(message, (field, "deterministic_mode", OP_FUSER), fixes=[{field: plain}])


@launch_warning(
    "FUS509",
    hint="Turn the fusion off, so that the clamp is applied.",
    bad={**MOE, **SWIGLU, "bias_activation_fusion": True, "activation_func_clamp_value": 7.0},
    good={"bias_activation_fusion": False},
    until="0.19",
)
def fused_swiglu_drops_the_clamp(c: Subject) -> Problems:
    """The fused SwiGLU kernels take no clamp, so the model silently trains without it."""
    if c.activation_func_clamp_value is None or not _is_gated(c, "silu"):
        return
    fusions = {
        "bias_activation_fusion": c.bias_activation_fusion,
        OP_FUSER: c.use_transformer_engine_op_fuser and has_grouped_experts(c),
    }
    if fused := [field for field, on in fusions.items() if on]:
        yield Problem(
            f"with {fused[0]}, SwiGLU ignores activation_func_clamp_value",
            (*fused, "activation_func_clamp_value"),
            fixes=[dict.fromkeys(fused, False)],
        )


@stack_error(
    "FUS510",
    hint="Set bias_activation_fusion: false, or use grouped experts.",
    bad={**MOE, **SWIGLU, "add_bias_linear": True, "bias_activation_fusion": True},
    fix={"bias_activation_fusion": False},
)
def fused_swiglu_takes_no_expert_bias(c: Subject) -> Problems:
    """Experts that run one by one hand their bias to the fused activation, and the SwiGLU kernel
    for experts takes none. Grouped experts add theirs beforehand."""
    if not (c.bias_activation_fusion and c.add_bias_linear) or c.moe_grouped_gemm:
        return
    if _is_gated(c, "silu") and has_experts(c):
        yield Problem(
            "fused SwiGLU cannot be used with experts that have biases and are not grouped",
            ("bias_activation_fusion", "add_bias_linear", "moe_grouped_gemm"),
        )
