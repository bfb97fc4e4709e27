"""The kernel that runs a whole MoE layer in one launch."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    BF16,
    GROUPED,
    MOE,
    SHARED,
    SWIGLU,
    graphs,
    selective,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    captured,
    clash,
    listed,
    needs,
    needs_packages,
)

_MOK = (
    GROUPED
    | SWIGLU
    | BF16
    | SHARED
    | {"moe_megakernel_backend": "mok", "gradient_accumulation_fusion": True}
)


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
    since="0.20",
    until="0.20",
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


@megatron_error(
    "MOE027",
    hint="Capture only parts outside the MoE layer, such as attn; or capture moe with "
    "Transformer Engine, on one stage and without recomputing it.",
    bad=_MOK | graphs("local"),
    good={"cuda_graph_impl": "transformer_engine"},
    fix={"cuda_graph_modules": ["attn"]},
    since="0.21",
)
def megakernel_is_captured_whole(c: Subject) -> Problems:
    """A graph cannot hold part of the MOK kernel. Transformer Engine's can hold all of it, while
    only one micro-batch is in flight."""
    if c.moe_megakernel_backend and c.cuda_graph_impl in ("local", "transformer_engine"):
        if parts := captured(c, "moe_router", "moe_preprocess"):
            yield clash(c, parts[0], "moe_megakernel_backend")
        elif _is_captured(c):
            yield from needs(
                c,
                "cuda_graph_modules",
                "moe_megakernel_backend",
                cuda_graph_impl="transformer_engine",
                pipeline_model_parallel_size=1,
            )
            if c.recompute_granularity == "selective" and "moe" in c.recompute_modules:
                yield clash(
                    c, ("recompute_modules", "moe"), "cuda_graph_impl", "moe_megakernel_backend"
                )


@megatron_error(
    "MOE028",
    hint="Install Transformer Engine 2.19 or later, or capture attn alone.",
    bad=_MOK | graphs("transformer_engine"),
    fix={"cuda_graph_modules": ["attn"]},
    env=with_engine("2.18"),
    since="0.21",
)
def captured_megakernel_needs_recent_engine(c: Subject) -> Problems:
    """Transformer Engine can capture the MOK kernel from 2.19."""
    if c.moe_megakernel_backend and c.cuda_graph_impl == "transformer_engine" and _is_captured(c):
        yield from needs_packages(
            c, "cuda_graph_impl", "moe_megakernel_backend", transformer_engine="2.19"
        )


def _is_captured(c: Subject) -> bool:
    return not c.cuda_graph_modules or "moe" in c.cuda_graph_modules
