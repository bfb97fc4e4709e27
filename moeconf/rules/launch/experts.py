"""What Megatron's MoE layer and experts refuse when they are built or first run."""

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import has_experts, is_whole_job
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning, stack_error
from moeconf.rules.edits import EP, TP
from moeconf.rules.launch.examples import BF16, FP8, MOE

SHARED = "moe_shared_expert_intermediate_size"
OP_FUSER = "use_transformer_engine_op_fuser"
LEGACY = "moe_use_legacy_grouped_gemm"
_NOT_IN_LEGACY_EXPERTS = (
    "fp8",
    "fp4",
    "bias_activation_fusion",
    "activation_func_clamp_value",
    "glu_linear_offset",
)


def trains(c: Subject) -> bool:
    return c.transformer_impl != "inference_optimized" and not c.forward_only


def has_grouped_experts(c: Subject) -> bool:
    """Whether Transformer Engine's grouped experts are built."""
    grouped = c.moe_grouped_gemm and not c.moe_use_legacy_grouped_gemm
    return grouped and c.transformer_impl != "local" and has_experts(c)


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


def _legacy_experts_by(c: Subject) -> tuple[str, Edit] | None:
    """The field that selects the legacy grouped experts, and the edit that leaves them."""
    if not c.moe_grouped_gemm or not has_experts(c):
        return None
    if c.transformer_impl == "local":
        return "transformer_impl", {"moe_grouped_gemm": False}
    return (LEGACY, {LEGACY: False}) if c.moe_use_legacy_grouped_gemm else None


@stack_error(
    "MOE509",
    hint="Use Transformer Engine's grouped experts, or change the setting named.",
    bad={**MOE, "moe_grouped_gemm": True, LEGACY: True},
    good=BF16,
    until="0.16",
)
def legacy_experts_are_restricted(c: Subject) -> Problems:
    """With the local layers or moe_use_legacy_grouped_gemm, grouped experts run on the
    grouped_gemm package, which has only plain bf16 experts."""
    if not (selected := _legacy_experts_by(c)):
        return
    switch, way_out = selected
    recomputed = c.recompute_granularity == "selective" and "moe_act" in c.recompute_modules
    obstacles = {
        "bf16": not c.bf16 and "need bf16",
        "add_bias_linear": c.add_bias_linear and "cannot have biases",
        "moe_latent_size": c.moe_latent_size and "cannot be latent",
        "activation_func": c.gated_linear_unit
        and c.activation_func not in ("silu", "gelu")
        and "can gate only silu and gelu",
        "recompute_modules": recomputed
        and (c.fp8 or c.fp4)
        and "cannot recompute moe_act in a quantized model",
    }
    for field, obstacle in obstacles.items():
        if obstacle:
            fields = (field, switch, "moe_grouped_gemm")
            yield Problem(f"the legacy grouped experts {obstacle}", fields, fixes=[way_out])


@launch_warning(
    "MOE510",
    hint="Use Transformer Engine's grouped experts.",
    bad={**MOE, **FP8, "moe_grouped_gemm": True, LEGACY: True},
    good={LEGACY: False},
    covers=("FUS502",),
    until="0.16",
)
def legacy_experts_ignore_a_setting(c: Subject) -> Problems:
    """The legacy grouped experts have their own activation and GEMMs. They are never quantized or
    fused, and neither clamp nor offset their gate."""
    if selected := _legacy_experts_by(c):
        switch, way_out = selected
        if idle := [name for name in _NOT_IN_LEGACY_EXPERTS if getattr(c, name)]:
            message = f"the legacy grouped experts ignore {' and '.join(idle)}"
            yield Problem(message, (switch, *idle), fixes=[way_out])


@stack_error(
    "MOE511",
    hint="Set transformer_impl: transformer_engine, or add_bias_linear: false.",
    bad={**MOE, "add_bias_linear": True, "transformer_impl": "local", "seq_length": 4096},
    fix={"transformer_impl": "transformer_engine"},
)
def local_experts_cannot_add_their_bias(c: Subject) -> Problems:
    """An expert adds its bias to its output in place. Without expert parallelism, the output of a
    local linear layer is a view that autograd does not let it change."""
    if c.transformer_impl != "local" or not c.add_bias_linear or c.is_hybrid_model:
        return
    unsplit = c.expert_model_parallel_size * c.expert_tensor_parallel_size == 1
    if unsplit and has_experts(c) and trains(c) and is_whole_job(c):
        message = "the local experts cannot train with biases at EP 1"
        yield Problem(message, ("transformer_impl", "add_bias_linear", EP))
