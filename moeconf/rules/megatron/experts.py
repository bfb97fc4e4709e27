"""Expert weights, and shared and shortcut experts."""

from moeconf.config.derive.moe import has_dense_layers
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.megatron.examples import (
    FLEX,
    FULL_RECOMPUTE,
    GROUPED,
    MOE,
    MXFP8,
    NO_RECOMPUTE,
    SHARED,
    SWIGLU,
    graphs,
    offloading,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    listed,
    needs,
    needs_packages,
    turned_on,
)

_SINGLE = GROUPED | {"moe_use_grouped_tensor": True, "moe_single_grouped_weight": True}
_SHORTCUT = MOE | {"moe_shortcut_connection": True}


@megatron_warning(
    "MOE001",
    hint="Set moe_ffn_hidden_size.",
    bad={"num_moe_experts": 8},
    good={"moe_ffn_hidden_size": 512},
)
def expert_width_is_inherited(c: Subject) -> Problems:
    """Without a width of their own, experts are as wide as the dense MLP, which in most MoE models
    is several times too wide."""
    if c.given.moe_ffn_hidden_size is None and c.num_moe_experts is not None:
        message = (
            "moe_ffn_hidden_size is not set, so each expert takes "
            f"ffn_hidden_size={c.ffn_hidden_size}"
        )
        yield Problem(message, fixes=[{"moe_ffn_hidden_size": c.ffn_hidden_size}])


@megatron_error(
    "MOE002",
    hint="Set num_moe_experts, or remove moe_ffn_hidden_size.",
    bad={"moe_ffn_hidden_size": 512},
    good={"num_moe_experts": 8},
    fix={"moe_ffn_hidden_size": None},
    spoils=("num_moe_experts",),
)
def expert_width_needs_experts(c: Subject) -> Problems:
    """A width for experts in a model that has none suggests that their number was forgotten."""
    if (
        c.given.moe_ffn_hidden_size is not None
        and c.num_moe_experts is None
        and not has_dense_layers(c)
    ):
        yield from needs(c.given, "moe_ffn_hidden_size", num_moe_experts=SET)


@megatron_warning(
    "MOE003",
    hint="Set num_moe_experts, or remove moe_ffn_hidden_size.",
    bad={"moe_ffn_hidden_size": 512, "moe_layer_freq": 2},
    good={"num_moe_experts": 8},
    since="0.18",
)
def expert_width_is_dropped(c: Subject) -> Problems:
    """A config without experts whose moe_layer_freq has dense layers is taken to describe those
    layers, and loses its expert width."""
    if (
        c.given.moe_ffn_hidden_size is not None
        and c.num_moe_experts is None
        and has_dense_layers(c)
    ):
        yield "moe_ffn_hidden_size is ignored, because num_moe_experts is not set"


@megatron_error(
    "MOE021",
    hint="Set num_moe_experts, or remove moe_ffn_hidden_size.",
    bad={"moe_ffn_hidden_size": 512, "moe_layer_freq": 2},
    good={"num_moe_experts": 8},
    fix={"moe_ffn_hidden_size": None},
    spoils=("num_moe_experts",),
    until="0.17",
)
def expert_width_is_never_dropped(c: Subject) -> Problems:
    """A width for experts is refused without experts even where moe_layer_freq has dense layers."""
    if c.moe_ffn_hidden_size is not None and c.num_moe_experts is None and has_dense_layers(c):
        yield from needs(c, "moe_ffn_hidden_size", num_moe_experts=SET)


@megatron_error(
    "MOE004",
    hint="Set moe_grouped_gemm: true and, for a single weight or bias, moe_use_grouped_tensor: "
    "true.",
    bad=MOE | {"moe_use_grouped_tensor": True},
    good={"moe_grouped_gemm": True},
    since="0.20",
)
def grouped_tensors_need_grouped_gemm(c: Subject) -> Problems:
    """Grouped tensors are the operands of the grouped GEMM, and a single parameter for all experts
    is such a tensor."""
    if single := turned_on(c, "moe_single_grouped_weight", "moe_single_grouped_bias"):
        yield from needs(c, *single, moe_grouped_gemm=True, moe_use_grouped_tensor=True)
    elif c.moe_use_grouped_tensor:
        yield from needs(c, "moe_use_grouped_tensor", moe_grouped_gemm=True)


@megatron_error(
    "MOE005",
    hint="Set moe_single_grouped_bias: false.",
    bad=_SINGLE | {"moe_single_grouped_bias": True},
    good={"moe_single_grouped_bias": False},
)
def single_bias_needs_biases(c: Subject) -> Problems:
    """Biases can be held in one parameter only if the experts have any."""
    if c.moe_single_grouped_bias:
        yield from needs(c, "moe_single_grouped_bias", add_bias_linear=True)


@megatron_error(
    "MOE006",
    hint="Use fp8_recipe: mxfp8, or fp4_recipe: nvfp4 with fp4_param; or set "
    "moe_single_grouped_weight: false.",
    bad=_SINGLE | {"fp8": "hybrid"},
    good={"moe_single_grouped_weight": False},
    since="0.20",
)
def single_weight_suits_the_recipe(c: Subject) -> Problems:
    """One weight for all experts can be quantized to MXFP8 or, when it is also stored so, to NVFP4;
    other recipes cannot cast part of it."""
    if c.moe_single_grouped_weight:
        if c.fp8:
            yield from needs(c, "moe_single_grouped_weight", "fp8", fp8_recipe="mxfp8")
        if c.fp4:
            yield from needs(
                c, "moe_single_grouped_weight", "fp4", fp4_recipe="nvfp4", fp4_param=True
            )


@megatron_error(
    "MOE022",
    hint="Set moe_grouped_gemm: true.",
    bad=MOE | {"moe_single_grouped_bias": True, "add_bias_linear": True},
    good={"moe_single_grouped_bias": False},
    since="0.18",
    until="0.19",
)
def single_parameter_needs_grouped_gemm(c: Subject) -> Problems:
    """Only the grouped GEMM reads a single parameter for all experts."""
    if single := turned_on(c, "moe_single_grouped_weight", "moe_single_grouped_bias"):
        yield from needs(c, *single, moe_grouped_gemm=True)


@megatron_error(
    "MOE023",
    hint="Use FP8 with fp8_recipe: mxfp8, or set moe_single_grouped_weight: false.",
    bad=GROUPED | {"moe_single_grouped_weight": True},
    good=MXFP8,
    since="0.18",
    until="0.18",
)
def single_weight_is_mxfp8(c: Subject) -> Problems:
    """One weight for all experts exists in MXFP8 alone."""
    if c.moe_single_grouped_weight:
        yield from needs(c, "moe_single_grouped_weight", fp8=SET, fp8_recipe="mxfp8")


@megatron_error(
    "MOE024",
    hint="Set use_transformer_engine_op_fuser: true, with mxfp8 or nvfp4 if quantized; or set "
    "moe_single_grouped_weight: false.",
    bad=GROUPED | SWIGLU | {"moe_single_grouped_weight": True},
    good={"use_transformer_engine_op_fuser": True},
    since="0.19",
    until="0.19",
)
def single_weight_needs_the_op_fuser(c: Subject) -> Problems:
    """Only the op fuser reads one weight for all experts, and it quantizes that to MXFP8 or NVFP4
    alone."""
    if c.moe_single_grouped_weight:
        recipe = {}
        if c.fp8:
            recipe = {"fp8_recipe": "mxfp8"}
        elif c.fp4:
            recipe = {"fp4_recipe": "nvfp4"}
        yield from needs(
            c, "moe_single_grouped_weight", use_transformer_engine_op_fuser=True, **recipe
        )


@megatron_error(
    "MOE007",
    hint="Install Transformer Engine 2.14 or later, or keep a parameter for each expert.",
    bad=_SINGLE,
    good={"moe_single_grouped_weight": False},
    env=with_engine("2.13"),
)
def single_parameter_needs_recent_engine(c: Subject) -> Problems:
    """Transformer Engine holds all experts in one parameter from 2.14."""
    if single := turned_on(c, "moe_single_grouped_weight", "moe_single_grouped_bias"):
        yield from needs_packages(c, *single, transformer_engine="2.14")


@megatron_error(
    "MOE008",
    hint="Set moe_latent_size, or moe_use_norm_before_up_proj: false.",
    bad=MOE | {"moe_use_norm_before_up_proj": True},
    good={"moe_latent_size": 256},
)
def latent_norm_needs_a_latent(c: Subject) -> Problems:
    """This norm comes before the projection out of the experts' latent width, which exists only
    with moe_latent_size."""
    if c.moe_use_norm_before_up_proj:
        yield from needs(c, "moe_use_norm_before_up_proj", moe_latent_size=SET)


@megatron_error(
    "MOE009",
    hint="Set moe_token_dispatcher_type: alltoall, or moe_shared_expert_overlap: false.",
    bad=MOE
    | SHARED
    | {"moe_shared_expert_overlap": True, "moe_token_dispatcher_type": "allgather"},
    good={"moe_token_dispatcher_type": "alltoall"},
    since="0.18",
)
def shared_overlap_needs_all_to_all(c: Subject) -> Problems:
    """The shared expert is hidden behind the stages of an all-to-all, which the allgather
    dispatcher does not have."""
    if c.moe_shared_expert_overlap and c.moe_shared_expert_intermediate_size is not None:
        yield from needs(
            c, "moe_shared_expert_overlap", moe_token_dispatcher_type=("alltoall", "flex")
        )


@megatron_error(
    "MOE025",
    hint="Set moe_shared_expert_overlap: false, or moe_token_dispatcher_type: alltoall.",
    bad=FLEX | SHARED | {"moe_shared_expert_overlap": True},
    good={"moe_shared_expert_overlap": False},
    until="0.17",
)
def shared_overlap_needs_the_alltoall_dispatcher(c: Subject) -> Problems:
    """Only the alltoall dispatcher runs the shared expert between its stages."""
    if c.moe_shared_expert_overlap and c.moe_shared_expert_intermediate_size is not None:
        yield from needs(c, "moe_shared_expert_overlap", moe_token_dispatcher_type="alltoall")


@megatron_error(
    "MOE010",
    hint="Set num_moe_experts, or moe_shortcut_connection: false.",
    bad={"moe_shortcut_connection": True},
    good=MOE,
)
def shortcut_needs_experts(c: Subject) -> Problems:
    """A shortcut connection leads to routed experts."""
    if c.moe_shortcut_connection:
        yield from needs(c, "moe_shortcut_connection", num_moe_experts=SET)


@megatron_error(
    "MOE011",
    hint="Give the fields named the values shown.",
    bad=_SHORTCUT | FULL_RECOMPUTE,
    good=NO_RECOMPUTE,
    since="0.20",
    until="0.20",
)
def shortcut_schedules_itself(c: Subject) -> Problems:
    """A shortcut layer runs two layers as one unit, in an order of its own and without token ids.
    That rules out full recompute, shared-expert overlap, CUDA graphs and hash routing."""
    if c.moe_shortcut_connection:
        yield from needs(
            c,
            "moe_shortcut_connection",
            recompute_granularity=(None, "selective"),
            moe_shared_expert_overlap=False,
            cuda_graph_impl="none",
            moe_num_hash_layers=0,
        )


@megatron_error(
    "MOE026",
    hint="Give the fields named the values shown.",
    bad=_SHORTCUT | graphs("local"),
    good={"inference_cuda_graph_scope": "block"},
    since="0.21",
)
def shortcut_is_captured_as_a_block(c: Subject) -> Problems:
    """A shortcut layer runs two layers as one unit. That rules out full recompute, shared-expert
    overlap, hash routing, and any graph but one of the whole inference block."""
    if c.moe_shortcut_connection:
        impls = ("none", "local") if c.inference_cuda_graph_scope == "block" else "none"
        yield from needs(
            c,
            "moe_shortcut_connection",
            recompute_granularity=(None, "selective"),
            moe_shared_expert_overlap=False,
            cuda_graph_impl=impls,
            moe_num_hash_layers=0,
        )


@megatron_error(
    "MOE012",
    hint="Set moe_shortcut_connection: true, or drop the setting.",
    bad=MOE | {"moe_shortcut_parallel": True},
    good={"moe_shortcut_connection": True},
)
def shortcut_options_need_the_shortcut(c: Subject) -> Problems:
    """These settings concern parts that only a shortcut layer has."""
    options = [
        *turned_on(c, "moe_shortcut_post_norm", "moe_shortcut_parallel"),
        *listed(c, "recompute_modules", "shortcut_pre_mlp_layernorm"),
        *listed(c, "offload_modules", "shortcut_post_norm"),
    ]
    if options:
        yield from needs(c, *options, moe_shortcut_connection=True)


@megatron_error(
    "MOE013",
    hint="Remove shortcut_post_norm from offload_modules.",
    bad=_SHORTCUT | offloading("shortcut_post_norm"),
    good={"moe_shortcut_post_norm": True},
)
def offloaded_shortcut_norm_exists(c: Subject) -> Problems:
    """The norm on a shortcut layer's output is optional, and can be offloaded only where it is
    built."""
    if (norm := listed(c, "offload_modules", "shortcut_post_norm")) and c.moe_shortcut_connection:
        yield from needs(c, *norm, moe_shortcut_post_norm=True)
