"""What Megatron's MoE layer, experts and MLPs refuse when they are built or first run."""

from moeconf.config.subject import Subject
from moeconf.model.layers import dense_layers, has_experts, is_plain_stack
from moeconf.rules.declare import Problem, Problems, launch_error, stack_error
from moeconf.rules.edits import ETP, TP
from moeconf.rules.launch.examples import MOE, SWIGLU

SHARED = "moe_shared_expert_intermediate_size"
OP_FUSER = "use_transformer_engine_op_fuser"


def trains(c: Subject) -> bool:
    return c.transformer_impl != "inference_optimized" and not c.forward_only


def has_grouped_experts(c: Subject) -> bool:
    return c.moe_grouped_gemm and c.transformer_impl != "local" and has_experts(c)


def _is_gated(c: Subject, *activations: str) -> bool:
    return c.gated_linear_unit and c.activation_func in activations


def _activation(c: Subject) -> str:
    name = c.activation_func if isinstance(c.activation_func, str) else "a custom activation"
    return f"{'gated' if c.gated_linear_unit else 'ungated'} {name}"


@launch_error(
    "MOE505",
    hint="Set sequence_parallel: true.",
    bad={**MOE, TP: 2},
    fix={"sequence_parallel": True},
)
def experts_need_sequence_parallelism(c: Subject) -> Problems:
    """Without sequence parallelism every TP rank would route the same tokens. The MoE layer
    refuses that on its first training step."""
    ranks = c.tensor_model_parallel_size
    if ranks > 1 and not c.sequence_parallel and has_experts(c) and trains(c):
        message = f"a model with experts has TP {ranks}, but sequence_parallel is off"
        yield Problem(message, ("sequence_parallel", TP))


@launch_error(
    "MOE506",
    hint="Set moe_apply_probs_on_input: false, or route each token to one expert.",
    bad={**MOE, "moe_apply_probs_on_input": True},
    fix={"moe_apply_probs_on_input": False},
)
def input_scaling_needs_top1(c: Subject) -> Problems:
    """Megatron's experts scale their input, instead of their output, only under top-1 routing."""
    if c.moe_apply_probs_on_input and c.moe_router_topk > 1 and c.num_moe_experts:
        message = f"moe_apply_probs_on_input is on, but moe_router_topk is {c.moe_router_topk}"
        yield Problem(message, ("moe_apply_probs_on_input", "moe_router_topk"))


@launch_error(
    "MOE507",
    hint="Set add_bias_linear: false; add_qkv_bias keeps the bias in attention.",
    bad={**MOE, SHARED: 1024, "add_bias_linear": True},
    fix={"add_bias_linear": False},
)
def shared_expert_has_no_bias(c: Subject) -> Problems:
    """The shared expert cannot be built with biases, which are on by default."""
    if not (c.moe_shared_expert_intermediate_size and c.add_bias_linear):
        return
    if has_experts(c) and not c.moe_megakernel_backend:  # with one, the constructor objects
        message = "there is a shared expert, but add_bias_linear is on"
        yield Problem(message, ("add_bias_linear", SHARED))


@stack_error(
    "MOE508",
    hint="Set moe_shared_expert_overlap: false.",
    bad={
        **MOE,
        SHARED: 1024,
        "moe_latent_size": 256,
        "moe_shared_expert_overlap": True,
        "moe_token_dispatcher_type": "alltoall",
    },
    fix={"moe_shared_expert_overlap": False},
)
def latent_experts_cannot_overlap(c: Subject) -> Problems:
    """An overlapped shared expert takes its input from the dispatcher, which with latent experts
    sees only the projected tokens."""
    overlaps = c.moe_shared_expert_overlap and c.moe_shared_expert_intermediate_size
    if overlaps and c.moe_latent_size and has_experts(c) and trains(c):
        message = "moe_shared_expert_overlap cannot be used with moe_latent_size in training"
        yield Problem(message, ("moe_shared_expert_overlap", "moe_latent_size"))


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


@stack_error(
    "FUS503",
    hint="Turn use_transformer_engine_op_fuser off, or change the setting named.",
    bad={**MOE, "moe_grouped_gemm": True, OP_FUSER: True},
    fix={OP_FUSER: False},
)
def experts_cannot_be_fused(c: Subject) -> Problems:
    """With the operation fuser, grouped experts run as one fused operation or not at all, and
    Megatron's error does not say what stands in the way."""
    if not c.use_transformer_engine_op_fuser or not has_grouped_experts(c):
        return
    squared_relu = c.activation_func == "squared_relu" and not c.gated_linear_unit
    offloaded = c.offload_modules if c.fine_grained_activation_offloading else None
    obstacles = {
        ETP: c.expert_tensor_parallel_size > 1 and f"ETP {c.expert_tensor_parallel_size}",
        "moe_apply_probs_on_input": c.moe_apply_probs_on_input and "moe_apply_probs_on_input",
        "offload_modules": {"expert_fc1", "moe_act"}.intersection(offloaded or ())
        and "offloading of expert_fc1 or moe_act",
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
    "FUS504",
    hint="Set use_grouped_gemm_for_shared_expert: false, or supply what it needs.",
    bad={**MOE, **SWIGLU, SHARED: 1024, "use_grouped_gemm_for_shared_expert": True},
    fix={"use_grouped_gemm_for_shared_expert": False},
)
def shared_expert_cannot_be_fused(c: Subject) -> Problems:
    """The fused shared expert is one kernel for interleaved SwiGLU in MXFP8 or NVFP4."""
    switch = "use_grouped_gemm_for_shared_expert"
    if not c.use_grouped_gemm_for_shared_expert or not c.moe_shared_expert_intermediate_size:
        return
    interleave = "moe_shared_expert_glu_interleave_size"
    quantized = (c.fp8 and c.fp8_recipe == "mxfp8") or (c.fp4 and c.fp4_recipe == "nvfp4")
    needs = {
        "activation_func": ("gated silu", _is_gated(c, "silu")),
        interleave: (interleave, c.moe_shared_expert_glu_interleave_size),
        "fp8_recipe": ("the mxfp8 or nvfp4 recipe", quantized),
    }
    missing = {field: need for field, (need, met) in needs.items() if not met}
    if missing and has_experts(c) and not c.moe_megakernel_backend:
        yield Problem(f"{switch} needs {' and '.join(missing.values())}", (switch, *missing))
