"""What attention, norms, recompute and MTP layers refuse when they are built or first run."""

from moeconf.config.subject import Subject, Unknown
from moeconf.model.layers import (
    LINEAR_ATTENTION,
    dense_layers,
    has_experts,
    is_plain_stack,
    linear_attention_layers,
)
from moeconf.rules.declare import (
    Problem,
    Problems,
    launch_error,
    launch_warning,
    stack_error,
)
from moeconf.rules.edits import TP
from moeconf.rules.launch.examples import DSA, GDN, MLA, TENSOR_PARALLEL

VARIANT, IMPLEMENTATION = "experimental_attention_variant", "transformer_impl"
_UNIFORM = {"recompute_granularity": "full", "recompute_method": "uniform"}
_SAME_MODEL = {
    "fp8_recipe": "delayed",
    "delay_wgrad_compute": False,
    "moe_router_fusion": False,
    "log_max_attention_logit": False,
    "use_transformer_engine_op_fuser": False,
}
"""Values that an old Transformer Engine takes, and that leave the model as it is."""
_INDEXER_SIZES = ("dsa_indexer_n_heads", "dsa_indexer_head_dim", "dsa_indexer_topk")


@launch_error(
    "REC501",
    hint="Set recompute_num_layers: 1.",
    bad={**_UNIFORM, "recompute_num_layers": 0},
    fix={"recompute_num_layers": 1},
)
def uniform_recompute_cannot_advance(c: Subject) -> Problems:
    """Uniform recompute walks through the layers in steps of recompute_num_layers. A step of zero
    never ends, and an MTP layer accepts only a step of one."""
    if c.recompute_granularity != "full" or c.recompute_method != "uniform":
        return
    step = c.recompute_num_layers
    if step == 0:
        message = "recompute_num_layers is 0, so uniform recompute never ends"
        yield Problem(message, ("recompute_num_layers",))
    elif step and step > 1 and c.mtp_num_layers:
        message = f"recompute_num_layers is {step}, but MTP layers are recomputed one at a time"
        yield Problem(message, ("recompute_num_layers", "mtp_num_layers"))


@launch_warning(
    "REC502",
    hint="Say what to recompute or offload, or turn the switch off.",
    bad={**_UNIFORM, "recompute_method": "block", "recompute_num_layers": 0},
    good={"recompute_num_layers": 2},
)
def nothing_is_recomputed_or_offloaded(c: Subject) -> Problems:
    """These switches act on some layers or modules. With none named, they save nothing."""
    granularity = c.recompute_granularity
    if granularity == "full" and c.recompute_method == "block" and c.recompute_num_layers == 0:
        fields = ("recompute_num_layers", "recompute_granularity")
        yield Problem("block recompute covers 0 layers", fields)
    if granularity == "selective" and not c.recompute_modules:
        fields = ("recompute_modules", "recompute_granularity")
        yield Problem("recompute is selective, but recompute_modules is empty", fields)
    if c.cpu_offloading and c.cpu_offloading_num_layers == 0:
        fields = ("cpu_offloading_num_layers", "cpu_offloading")
        yield Problem("cpu_offloading is on, but cpu_offloading_num_layers is 0", fields)


@launch_warning(
    "REC503",
    hint="List only modules that the model has.",
    bad={"recompute_granularity": "selective", "recompute_modules": ["layernorm", "moe"]},
    good={"recompute_modules": ["layernorm", "mlp"]},
)
def recomputed_module_is_absent(c: Subject) -> Problems:
    """In recompute_modules, mlp stands for the dense layers' MLP and moe for the MoE layer. A name
    that matches nothing in the model saves no memory."""
    if c.recompute_granularity != "selective" or not is_plain_stack(c):
        return
    listed, routed = c.recompute_modules, has_experts(c)
    absent = {
        "moe": not routed,
        "moe_act": not routed and c.moe_grouped_gemm,  # without it, the constructor objects
        "shared_experts": not (routed and c.moe_shared_expert_intermediate_size),
        "mlp": "mlp" in listed and not dense_layers(c),
    }
    if idle := [name for name in listed if absent.get(name)]:
        message = f"recompute_modules lists {', '.join(idle)}, which this model does not have"
        yield Problem(message, ("recompute_modules",))


@launch_error(
    "MTP501",
    hint="Raise mtp_num_layers, or turn the setting off.",
    bad={"mtp_num_layers": 1, "mtp_hsm": True},
    good={"mtp_num_layers": 2},
)
def too_few_mtp_layers(c: Subject) -> Problems:
    """Mixing hidden states takes two MTP depths, and freezing the rest of the model leaves nothing
    to train without one. The model checks both when it is built."""
    for field, needed in (("mtp_hsm", 2), ("freeze_base_model_for_mtp", 1)):
        # A hybrid model may take its MTP depth from its pattern.
        if getattr(c, field) and (c.mtp_num_layers or 0) < needed and not c.is_hybrid_model:
            message = f"{field} needs mtp_num_layers of {needed} or more, not {c.mtp_num_layers}"
            yield Problem(message, (field, "mtp_num_layers"), fixes=[{field: False}])


@launch_error(
    "MTP502",
    hint="Build a hybrid model (is_hybrid_model), or drop the MTP layers.",
    bad={"mtp_num_layers": 1, "enable_mhc_connections": True},
    good={"is_hybrid_model": True},
)
def mtp_cannot_read_hyper_connections(c: Subject) -> Problems:
    """Only the MTP layers of a hybrid model take the several residual streams as their input."""
    if c.enable_mhc_connections and c.mtp_num_layers and not c.is_hybrid_model:
        yield "a GPT model cannot have both hyper-connections and MTP layers"


@launch_error(
    "ATT505",
    hint="Set qk_l2_norm: false; qk_layernorm normalises the latents.",
    bad={**MLA, "qk_l2_norm": True},
    fix={"qk_l2_norm": False},
    scope="mla",
)
def latent_attention_has_no_l2_norm(c: Subject) -> Problems:
    """No layer spec combines multi-latent attention with L2-normalised queries and keys."""
    if c.qk_l2_norm and c.multi_latent_attention:
        yield "qk_l2_norm cannot be used with multi_latent_attention"


@stack_error(
    "ATT506",
    hint="Set mla_down_proj_fusion: false.",
    bad={**MLA, "mla_down_proj_fusion": True, "q_lora_rank": None},
    fix={"mla_down_proj_fusion": False},
    scope="mla",
)
def fused_down_projection_needs_query_latent(c: Subject) -> Problems:
    """The fusion joins the down projections of queries and keys, so both must exist."""
    if not (c.mla_down_proj_fusion and c.q_lora_rank is None and c.multi_latent_attention):
        return
    if c.transformer_impl == "transformer_engine" and not c.experimental_attention_variant:
        message = "mla_down_proj_fusion is on, but q_lora_rank is null"
        yield Problem(message, ("mla_down_proj_fusion", "q_lora_rank"))


@stack_error(
    "ATT507",
    hint="Unset num_query_groups.",
    bad={**MLA, "num_query_groups": 4},
    fix={"num_query_groups": None},
    scope="mla",
)
def latent_attention_has_no_groups(c: Subject) -> Problems:
    """Multi-latent attention expands its latent into a key and a value for every head. The
    attention kernel, told to expect fewer, stops on the first forward pass."""
    groups, heads = c.num_query_groups, c.num_attention_heads
    if groups == heads or heads % groups or not c.multi_latent_attention:
        return
    if c.experimental_attention_variant not in ("dsa", "dsv4_hybrid") and is_plain_stack(c):
        message = f"multi-latent attention has {heads} KV heads, but num_query_groups is {groups}"
        yield Problem(message, ("num_query_groups", "multi_latent_attention"))


@launch_error(
    "ATT508",
    hint="Supply what sparse attention needs, or unset experimental_attention_variant.",
    bad={**MLA, VARIANT: "dsa"},
    good=DSA,
)
def sparse_attention_is_incomplete(c: Subject) -> Problems:
    """DSA is multi-latent attention with an indexer, whose sizes have no defaults. Under TP it
    also depends on sequence parallelism."""
    if c.experimental_attention_variant != "dsa":
        return
    needed = ["multi_latent_attention", *_INDEXER_SIZES]
    if missing := [field for field in needed if not getattr(c, field)]:
        yield Problem(f"dsa attention needs {', '.join(missing)}", (*missing, VARIANT))
    elif c.tensor_model_parallel_size > 1 and not c.sequence_parallel and not c.num_moe_experts:
        yield Problem(  # with experts, MOE505 asks for the same
            "dsa attention needs sequence_parallel under TP",
            ("sequence_parallel", TP, VARIANT),
            fixes=[{"sequence_parallel": True}],
        )


@stack_error(
    "ATT509",
    hint="Set activation_func: silu.",
    bad={**GDN, "activation_func": "gelu"},
    fix={"activation_func": "silu"},
)
def linear_attention_needs_silu(c: Subject) -> Problems:
    """A gated delta net applies the model's activation inside its convolution kernel, which knows
    only silu. Deterministic mode does without that kernel."""
    if c.experimental_attention_variant not in LINEAR_ATTENTION or c.deterministic_mode:
        return
    activation = c.activation_func
    if (
        isinstance(activation, str)
        and activation != "silu"
        and not c.gdn_pre_gated_delta_rule_fusion
        and is_plain_stack(c)
        and linear_attention_layers(c)
    ):
        message = f"linear attention needs silu, but activation_func is {activation}"
        yield Problem(message, ("activation_func", VARIANT))


@stack_error(
    "IMP501",
    hint="Set transformer_impl: transformer_engine, or turn the setting off.",
    bad={**TENSOR_PARALLEL, IMPLEMENTATION: "local", "normalization": "RMSNorm"},
    fix={IMPLEMENTATION: "transformer_engine"},
)
def local_layers_lack_a_feature(c: Subject) -> Problems:
    """Megatron's local layers have no multi-latent or experimental attention, and for RMSNorm
    they use torch's plain module, which refuses the options of the fused norms."""
    if c.transformer_impl != "local" or c.is_hybrid_model:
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
        raise Unknown(f"variable {name}")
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
    engine = c.transformer_impl == "transformer_engine"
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
