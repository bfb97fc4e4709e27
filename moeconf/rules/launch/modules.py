"""What the layers' implementation, Transformer Engine's or Megatron's own, cannot provide."""

from moeconf.config.subject import Subject, UnknownVariable
from moeconf.model.attention import uses_engine_attention
from moeconf.model.own_layers import is_replaced
from moeconf.rules.declare import (
    Problem,
    Problems,
    launch_error,
    stack_error,
)
from moeconf.rules.launch.attention import VARIANT
from moeconf.rules.launch.examples import FLEX, SWIGLU, TENSOR_PARALLEL
from moeconf.rules.launch.experts import OP_FUSER, has_grouped_experts

IMPLEMENTATION = "transformer_impl"
_SAME_MODEL = {
    "fp8_recipe": "delayed",
    "delay_wgrad_compute": False,
    "moe_router_fusion": False,
    "log_max_attention_logit": False,
    "use_transformer_engine_op_fuser": False,
}
"""Values that an old Transformer Engine takes, and that leave the model as it is."""


@stack_error(
    "IMP501",
    hint="Set transformer_impl: transformer_engine, or turn the setting off.",
    bad={**TENSOR_PARALLEL, IMPLEMENTATION: "local", "normalization": "RMSNorm"},
    fix={IMPLEMENTATION: "transformer_engine"},
)
def local_layers_lack_a_feature(c: Subject) -> Problems:
    """Megatron's local layers have no multi-latent or experimental attention, and for RMSNorm
    they use torch's plain module, which refuses the options of the fused norms."""
    if c.transformer_impl != "local" or c.is_hybrid_model or is_replaced(c, "layers"):
        return
    if variant := c.experimental_attention_variant:
        yield Problem(f"the local layers have no {variant} attention", (IMPLEMENTATION, VARIANT))
    elif c.multi_latent_attention and not c.use_kitchen:
        fields = (IMPLEMENTATION, "multi_latent_attention")
        yield Problem("the local layers have no multi-latent attention", fields)
    options = (
        "sequence_parallel",
        "layernorm_zero_centered_gamma",
        "persist_layer_norm",
        "memory_efficient_layer_norm",
    )
    if c.normalization == "RMSNorm" and (refused := [name for name in options if getattr(c, name)]):
        message = f"the local layers' RMSNorm does not support {' or '.join(refused)}"
        yield Problem(message, (IMPLEMENTATION, *refused, "normalization"))


def _known_variable(c: Subject, name: str) -> str:
    # A launcher may set what the file does not, so only a value that was given counts.
    if (value := c.variable(name)) is None:
        raise UnknownVariable(name)
    return str(value)


@stack_error(
    "IMP502",
    hint="Change the variable on the target, or the setting.",
    bad={"deterministic_mode": True},
    good={"deterministic_mode": False},
    env={"variables": {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "1"}},
)
def variable_contradicts_a_setting(c: Subject) -> Problems:
    """Transformer Engine and UCC take some settings only from environment variables, and Megatron
    stops where those disagree with the config."""
    engine = c.transformer_impl == "transformer_engine" and uses_engine_attention(c)
    ucc = c.pipeline_model_parallel_comm_backend == "ucc"
    for field, applies, name, wrong in (
        ("deterministic_mode", engine, "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1"),
        ("apply_query_key_layer_scaling", engine, "NVTE_APPLY_QK_LAYER_SCALING", "0"),
        ("pipeline_model_parallel_comm_backend", ucc, "CUDA_DEVICE_MAX_CONNECTIONS", "1"),
    ):
        if applies and (value := getattr(c, field)) and _known_variable(c, name) == wrong:
            message = f"{field} is {str(value).lower()}, which rules out {name}={wrong}"
            yield Problem(message, (field,))


@stack_error(
    "IMP503",
    hint="Upgrade Transformer Engine on the target, or do without the setting.",
    bad={"softmax_type": "learnable"},
    good={"softmax_type": "vanilla"},
    env={"versions": {"transformer_engine": "2.5.0"}},
)
def transformer_engine_is_too_old(c: Subject) -> Problems:
    """Megatron checks the version for these features only when it builds or runs the module."""
    if c.transformer_impl == "local":
        return
    recipe = c.fp8 and c.fp8_recipe
    fused_router = c.moe_router_fusion and c.num_moe_experts
    sqrt_softplus = fused_router and c.moe_router_score_function == "sqrtsoftplus"
    for field, used, version in (
        ("window_size", c.window_size, "1.2"),
        ("fp8_recipe", recipe in ("mxfp8", "custom"), "2.1"),
        ("fp8_recipe", recipe == "tensorwise", "2.2"),
        ("fp8_recipe", recipe == "blockwise", "2.3"),
        ("delay_wgrad_compute", c.delay_wgrad_compute, "2.3"),
        ("moe_router_fusion", fused_router, "2.13" if sqrt_softplus else "2.6"),
        ("fp4", c.fp4, "2.7"),
        ("softmax_type", c.softmax_type != "vanilla", "2.8"),
        ("qk_clip", c.qk_clip, "2.9"),
        ("log_max_attention_logit", c.log_max_attention_logit, "2.9"),
        (
            "use_transformer_engine_op_fuser",
            c.use_transformer_engine_op_fuser and c.moe_grouped_gemm,
            "2.14",
        ),
    ):
        if used and not c.has("transformer_engine", version):
            setting = f"{field}: {str(getattr(c, field)).lower()}"
            message = f"{setting} needs Transformer Engine {version} or later"
            fixes = [{field: _SAME_MODEL[field]}] if field in _SAME_MODEL else []
            yield Problem(message, (field,), fixes=fixes)


@launch_error(
    "IMP504",
    hint="Set rmsnorm_impl: te, or build a hybrid model (is_hybrid_model).",
    bad={"rmsnorm_impl": "liger", "normalization": "RMSNorm"},
    fix={"rmsnorm_impl": "te"},
)
def liger_norms_need_a_hybrid_model(c: Subject) -> Problems:
    """Only the hybrid model's layer specs can swap their norms. The GPT model refuses to."""
    if c.rmsnorm_impl == "liger" and not c.is_hybrid_model:
        yield "a GPT model cannot use rmsnorm_impl: liger"


@stack_error(
    "IMP505",
    hint="Set NVTE_CUTEDSL_FUSED_GROUPED_MLP=1 on the target, or turn the operation fuser off.",
    bad={**FLEX, **SWIGLU, "moe_grouped_gemm": True, OP_FUSER: True},
    fix={OP_FUSER: False},
    env={"variables": {"NVTE_CUTEDSL_FUSED_GROUPED_MLP": "0"}},
    since="0.19",
    until="0.19",
)
def fused_experts_are_switched_off(c: Subject) -> Problems:
    """Gated experts can be built for the operation fuser only if a variable enables its kernel."""
    name = "NVTE_CUTEDSL_FUSED_GROUPED_MLP"
    fused = c.use_transformer_engine_op_fuser and c.gated_linear_unit and has_grouped_experts(c)
    if fused and _known_variable(c, name) == "0":
        yield Problem(f"{OP_FUSER} is true, which rules out {name}=0", (OP_FUSER,))
