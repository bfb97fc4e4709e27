"""Expert weights, shared and shortcut experts, and the megakernel."""

from moeconf.config.derive.moe import has_dense_layers
from moeconf.config.subject import Subject
from moeconf.rules.declare import Problem, Problems, megatron_error, megatron_warning
from moeconf.rules.megatron.examples import (
    BF16,
    FULL_RECOMPUTE,
    GROUPED,
    MOE,
    NO_RECOMPUTE,
    SWIGLU,
    Settings,
    graphs,
    offloading,
    selective,
    with_engine,
)
from moeconf.rules.megatron.findings import SET, clash, listed, needs, needs_packages, turned_on

_SINGLE = GROUPED | {"moe_use_grouped_tensor": True, "moe_single_grouped_weight": True}
_SHORTCUT = MOE | {"moe_shortcut_connection": True}
_SHARED: Settings = {"moe_shared_expert_intermediate_size": 512}
_MOK = (
    GROUPED
    | SWIGLU
    | BF16
    | _SHARED
    | {"moe_megakernel_backend": "mok", "gradient_accumulation_fusion": True}
)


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
    "MOE004",
    hint="Set moe_grouped_gemm: true and, for a single weight or bias, moe_use_grouped_tensor: "
    "true.",
    bad=MOE | {"moe_use_grouped_tensor": True},
    good={"moe_grouped_gemm": True},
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
    bad=MOE | _SHARED | {"moe_shared_expert_overlap": True},
    good={"moe_token_dispatcher_type": "alltoall"},
)
def shared_overlap_needs_all_to_all(c: Subject) -> Problems:
    """The shared expert is hidden behind the stages of an all-to-all, which the allgather
    dispatcher does not have."""
    if c.moe_shared_expert_overlap and c.moe_shared_expert_intermediate_size is not None:
        yield from needs(
            c, "moe_shared_expert_overlap", moe_token_dispatcher_type=("alltoall", "flex")
        )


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


@megatron_error(
    "MOE014",
    hint="Set moe_megakernel_backend: mok, or remove its options.",
    bad=MOE | {"moe_megakernel_backend_config": {"fwd_num_comm_sms": 8}},
    good={"moe_megakernel_backend_config": None},
)
def megakernel_options_need_a_megakernel(c: Subject) -> Problems:
    """The options are passed to the megakernel, so one must be chosen."""
    if c.moe_megakernel_backend_config:
        yield from needs(c, "moe_megakernel_backend_config", moe_megakernel_backend=SET)


@megatron_error(
    "MOE015",
    hint="Unset moe_megakernel_backend for any other model.",
    bad=_MOK | {"moe_latent_size": 256},
    good={"moe_megakernel_backend": None},
)
def megakernel_computes_one_kind_of_layer(c: Subject) -> Problems:
    """The MOK kernel has one formula built in: plain SwiGLU experts without biases, at full width,
    beside a shared expert."""
    if c.moe_megakernel_backend:
        yield from needs(
            c,
            "moe_megakernel_backend",
            **SWIGLU,
            add_bias_linear=False,
            glu_linear_offset=0.0,
            activation_func_tanh_clamp_scale=None,
            moe_apply_probs_on_input=False,
            moe_shared_expert_intermediate_size=SET,
            moe_latent_size=None,
            moe_shortcut_connection=False,
        )


@megatron_error(
    "MOE016",
    hint="Give the fields named the values shown.",
    bad=_MOK | {"gradient_accumulation_fusion": False},
    good={"gradient_accumulation_fusion": True},
)
def megakernel_needs_grouped_weights(c: Subject) -> Problems:
    """The MOK kernel reads the weights of Transformer Engine's plain grouped layers, and adds their
    gradients straight into the gradient buffer."""
    if c.moe_megakernel_backend:
        yield from needs(
            c,
            "moe_megakernel_backend",
            moe_grouped_gemm=True,
            gradient_accumulation_fusion=True,
            use_transformer_engine_op_fuser=False,
            transformer_impl=("transformer_engine", "local"),
        )


@megatron_error(
    "MOE017",
    hint="Use bf16 without quantization, or the mxfp8 recipe with fp8_param; route in fp32.",
    bad=_MOK | {"fp8": "hybrid"},
    good={"fp8": None},
)
def megakernel_precision(c: Subject) -> Problems:
    """The MOK kernel multiplies in bfloat16, or in MXFP8 with weights stored so, and takes no
    float64 routing weights."""
    if c.moe_megakernel_backend:
        router = (None, "fp32")
        if c.fp8:
            yield from needs(
                c,
                "moe_megakernel_backend",
                "fp8",
                fp8_recipe="mxfp8",
                fp8_param=True,
                moe_router_dtype=router,
            )
        else:
            yield from needs(
                c,
                "moe_megakernel_backend",
                bf16=True,
                fp16=False,
                fp4=None,
                moe_router_dtype=router,
            )


@megatron_error(
    "MOE018",
    hint="Turn the settings named off; to save memory, recompute moe as a whole.",
    bad=_MOK | selective("shared_experts"),
    good={"recompute_modules": ["moe"]},
)
def megakernel_schedules_itself(c: Subject) -> Problems:
    """The MOK kernel sends tokens and runs routed and shared experts in one launch, so no part of
    that can be overlapped, delayed or recomputed alone."""
    if c.moe_megakernel_backend:
        yield from needs(
            c,
            "moe_megakernel_backend",
            overlap_moe_expert_parallel_comm=False,
            delay_wgrad_compute=False,
            overlap_dispatch_backward_with_experts_wgrad=False,
            moe_shared_expert_overlap=False,
        )
        for shared in listed(c, "recompute_modules", "shared_experts"):
            yield clash(c, shared, "moe_megakernel_backend")


@megatron_error(
    "MOE019",
    hint="Use no tensor parallelism or weight sharding, and an EP of 1, 4, 8, 16, 32 or 64.",
    bad=_MOK | {"expert_model_parallel_size": 2},
    good={"expert_model_parallel_size": 4},
)
def megakernel_holds_whole_experts(c: Subject) -> Problems:
    """The MOK kernel needs whole weights on each rank, and is compiled for certain numbers of
    expert-parallel ranks."""
    if c.moe_megakernel_backend:
        yield from needs(
            c,
            "moe_megakernel_backend",
            tensor_model_parallel_size=1,
            expert_tensor_parallel_size=1,
            gtp_weight_remat_size=1,
            expert_gtp_weight_remat_size=1,
            expert_model_parallel_size=(4, 8, 16, 32, 64, 1),
        )


@megatron_error(
    "MOE020",
    hint="Capture only parts outside the MoE layer, such as attn, or use cuda_graph_impl: "
    "full_iteration.",
    bad=_MOK | graphs("local"),
    good={"cuda_graph_modules": ["attn"]},
)
def megakernel_stays_outside_layer_graphs(c: Subject) -> Problems:
    """Replaying a layer's graph would overwrite what the MOK kernel saved for an earlier
    micro-batch."""
    if c.moe_megakernel_backend and c.cuda_graph_impl in ("local", "transformer_engine"):
        inside = listed(c, "cuda_graph_modules", "moe", "moe_router", "moe_preprocess")
        if inside or not c.cuda_graph_modules:
            captured = ", ".join(c.cuda_graph_modules) or "the whole layer"
            message = (
                f"cuda_graph_impl={c.cuda_graph_impl} captures {captured}, where the "
                "megakernel runs"
            )
            yield Problem(message, fixes=[{"cuda_graph_modules": ["attn"]}])
