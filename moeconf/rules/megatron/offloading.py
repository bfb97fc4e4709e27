"""Offloading and the paged stash."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    FLEX,
    FUSED_EXPERTS,
    GROUPED,
    PP2,
    SWIGLU,
    Settings,
    offloading,
    selective,
)
from moeconf.rules.megatron.findings import (
    SET,
    Setting,
    clash,
    listed,
    needs,
    turned_on,
)

_HOST: Settings = {"cpu_offloading": True, "cpu_offloading_num_layers": 4}
_STASH = FLEX | FUSED_EXPERTS | {"moe_paged_stash": True, "moe_flex_dispatcher_backend": "ncclep"}
EXPERT_PARTS = ("expert_fc1", "moe_act", "fused_group_mlp")
"""The modules inside an MoE layer that can be offloaded."""


def _offloaded(c: Subject, *modules: str) -> list[Setting]:
    return listed(c, "offload_modules", *modules) if c.fine_grained_activation_offloading else []


@megatron_error(
    "OFF001",
    hint="Set cpu_offloading_num_layers below num_layers.",
    bad=_HOST | {"cpu_offloading_num_layers": 8},
    good={"cpu_offloading_num_layers": 7},
)
def last_layer_stays_on_device(c: Subject) -> Problems:
    """The last layer's backward pass comes at once, so there is no time to offload it."""
    if c.cpu_offloading and c.cpu_offloading_num_layers >= c.num_layers:
        yield Problem(
            f"cpu_offloading_num_layers={c.cpu_offloading_num_layers} is not below "
            f"num_layers={c.num_layers}",
            fixes=[{"cpu_offloading_num_layers": c.num_layers - 1}],
        )


@megatron_error(
    "OFF002",
    hint="Set cpu_offloading: false; fine-grained offloading works with pipelines.",
    bad=_HOST | PP2,
    good={"cpu_offloading": False},
)
def cpu_offloading_excludes_pipelines(c: Subject) -> Problems:
    """Layer offloading tracks one micro-batch at a time, and a pipeline has several in flight."""
    if c.cpu_offloading and c.pipeline_model_parallel_size > 1:
        yield clash(c, "cpu_offloading", "pipeline_model_parallel_size")


@megatron_error(
    "OFF003",
    hint="Turn off one of the two; fine-grained offloading works with selective recompute.",
    bad=_HOST | selective("mlp"),
    good={"cpu_offloading": False},
)
def cpu_offloading_excludes_recompute(c: Subject) -> Problems:
    """Layer offloading parks saved activations, while recompute does not save them."""
    if c.cpu_offloading and c.given.recompute_granularity is not None:
        yield clash(c.given, "cpu_offloading", "recompute_granularity")


@megatron_error(
    "OFF004",
    hint="Set cpu_offloading: false.",
    bad=_HOST | offloading("core_attn"),
    good={"cpu_offloading": False},
)
def one_owner_of_saved_activations(c: Subject) -> Problems:
    """Layer offloading, fine-grained offloading and the paged stash each take over what autograd
    saves."""
    if c.cpu_offloading:
        for other in turned_on(c, "fine_grained_activation_offloading", "moe_paged_stash"):
            yield clash(c, "cpu_offloading", other)


@megatron_error(
    "OFF005",
    hint="List some offload_modules, or set fine_grained_activation_offloading: false.",
    bad=offloading(),
    fix={"fine_grained_activation_offloading": False},
    spoils=("offload_modules",),
)
def offloading_needs_modules(c: Subject) -> Problems:
    """Fine-grained offloading has no default list of modules."""
    if c.fine_grained_activation_offloading and not c.offload_modules:
        yield "fine_grained_activation_offloading is on, but offload_modules is empty"


@megatron_error(
    "OFF006",
    hint="Add core_attn to offload_modules.",
    bad=offloading("attn_proj"),
    good=offloading("core_attn", "attn_proj"),
)
def attention_output_is_offloaded_once(c: Subject) -> Problems:
    """The input of attn_proj is the output of core_attn, which keeps it on the device unless it is
    offloaded too."""
    if _offloaded(c, "attn_proj") and not _offloaded(c, "core_attn"):
        fix = {"offload_modules": ["core_attn", *(c.offload_modules or ())]}
        yield Problem("offload_modules has attn_proj without core_attn", fixes=[fix])


@megatron_error(
    "OFF007",
    hint="Either recompute the module or offload its parts.",
    bad=GROUPED | selective("moe") | offloading("moe_act"),
    good={"recompute_modules": ["layernorm"]},
    since="0.19",
)
def recomputed_inputs_are_not_offloaded(c: Subject) -> Problems:
    """What lies inside a recomputed module is never saved, so there is nothing to offload: the
    experts' parts within moe, and gdp_qkv after gdp_in_proj."""
    if c.fine_grained_activation_offloading and c.recompute_granularity == "selective":
        for module, parts in (("moe", EXPERT_PARTS), ("gdp_in_proj", ("gdp_qkv",))):
            if module in c.recompute_modules and (offloaded := _offloaded(c, *parts)):
                yield clash(c, ("recompute_modules", module), *offloaded)


@megatron_error(
    "OFF008",
    hint="Set use_transformer_engine_op_fuser: true, and drop expert_fc1 and moe_act from "
    "offload_modules.",
    bad=GROUPED | SWIGLU | offloading("fused_group_mlp"),
    good={"use_transformer_engine_op_fuser": True},
)
def fused_experts_are_offloaded_whole(c: Subject) -> Problems:
    """fused_group_mlp is the op fuser's single expert operation, which has no separate parts to
    offload."""
    for whole in _offloaded(c, "fused_group_mlp"):
        yield from needs(c, whole, use_transformer_engine_op_fuser=True)
        if parts := _offloaded(c, "expert_fc1", "moe_act"):
            yield clash(c, *parts, whole)


@megatron_error(
    "OFF009",
    hint="Set moe_expert_rank_capacity_factor, or moe_paged_stash: false.",
    bad=_STASH,
    good={"moe_expert_rank_capacity_factor": 1.5},
)
def paged_stash_needs_a_budget(c: Subject) -> Problems:
    """The stash wins back the slack of buffers sized for a rank's token budget; without a budget
    there is none."""
    if c.moe_paged_stash:
        yield from needs(c, "moe_paged_stash", moe_expert_rank_capacity_factor=SET)


@megatron_error(
    "OFF010",
    hint="Make offload_modules a list without expert_fc1, moe_act and fused_group_mlp.",
    bad=_STASH
    | offloading("fused_group_mlp", "mlp_norm")
    | {"moe_expert_rank_capacity_factor": 1.5},
    good={"offload_modules": ["mlp_norm"]},
)
def stashed_activations_are_not_offloaded(c: Subject) -> Problems:
    """The paged stash already holds the experts' activations. Megatron looks for them in
    offload_modules, and crashes if that is null."""
    if c.moe_paged_stash:
        if c.offload_modules is None:
            yield Problem(
                "moe_paged_stash needs offload_modules to be a list, not null",
                fixes=[{"offload_modules": []}],
            )
        elif parts := listed(c, "offload_modules", *EXPERT_PARTS):
            yield clash(c, *parts, "moe_paged_stash")


@megatron_error(
    "OFF011",
    hint="Set use_transformer_engine_op_fuser: true, or give the fields named the values shown.",
    bad=_STASH
    | {
        "moe_expert_rank_capacity_factor": 1.5,
        "use_transformer_engine_op_fuser": False,
        "moe_flex_dispatcher_backend": "hybridep",
        "moe_use_grouped_tensor": True,
    },
    fix={"use_transformer_engine_op_fuser": True},
    since="0.21",
)
def paged_stash_needs_fused_experts(c: Subject) -> Problems:
    """Without the op fuser, only grouped tensors and the fused SwiGLU or gated quick GELU kernel
    save their activations in pages."""
    if c.moe_paged_stash and not c.use_transformer_engine_op_fuser:
        yield from needs(
            c,
            "moe_paged_stash",
            "use_transformer_engine_op_fuser",
            moe_use_grouped_tensor=True,
            bias_activation_fusion=True,
            gated_linear_unit=True,
            activation_func=("silu", "quick_gelu"),
            moe_mlp_glu_interleave_size=None,
        )


@megatron_error(
    "OFF012",
    hint="Turn fine-grained offloading on, and give whole or half GiB; or leave the size at 0.",
    bad=offloading("core_attn") | {"fine_grained_offloading_buffer_size_gib": 1.1},
    good={"fine_grained_offloading_buffer_size_gib": 1.5},
    since="0.21",
)
def pinned_buffer_is_aligned(c: Subject) -> Problems:
    """The pinned buffer serves fine-grained offloading, and is handed out in blocks of 256
    bytes."""
    if size := c.fine_grained_offloading_buffer_size_gib:
        name = "fine_grained_offloading_buffer_size_gib"
        yield from needs(c, name, fine_grained_activation_offloading=True)
        if size * 2**30 % 256:
            yield Problem(
                f"{name}={size} is no multiple of 256 bytes", (name,), fixes=[{name: -(-size // 1)}]
            )
