"""Recomputation and offloading."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import Problem, Problems, megatron_error, megatron_warning
from moeconf.rules.megatron.examples import (
    EP2,
    FLEX,
    FULL_RECOMPUTE,
    FUSED_EXPERTS,
    GROUPED,
    MOE,
    PP2,
    SWIGLU,
    TP2,
    Settings,
    offloading,
    selective,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    Setting,
    clash,
    listed,
    needs,
    needs_packages,
    turned_on,
)

_HOST: Settings = {"cpu_offloading": True, "cpu_offloading_num_layers": 4}
_STASH = FLEX | FUSED_EXPERTS | {"moe_paged_stash": True, "moe_flex_dispatcher_backend": "ncclep"}
EXPERT_PARTS = ("expert_fc1", "moe_act", "fused_group_mlp")
"""The modules inside an MoE layer that can be offloaded."""


def _recomputed(c: Subject, *modules: str) -> list[Setting]:
    # Megatron checks these before it migrates moe_layer_recompute.
    return (
        listed(c, "recompute_modules", *modules)
        if c.given.recompute_granularity == "selective"
        else []
    )


def _offloaded(c: Subject, *modules: str) -> list[Setting]:
    return listed(c, "offload_modules", *modules) if c.fine_grained_activation_offloading else []


@megatron_error(
    "REC001",
    hint="Set recompute_method: uniform and recompute_num_layers: 1 to checkpoint every layer.",
    bad={"recompute_granularity": "full"},
    good=FULL_RECOMPUTE,
)
def full_recompute_needs_a_plan(c: Subject) -> Problems:
    """Full recompute must be told which layers to checkpoint, and how many at a time."""
    if c.given.recompute_granularity == "full":
        usual = {"recompute_method": "uniform", "recompute_num_layers": 1}
        if missing := {name: value for name, value in usual.items() if getattr(c, name) is None}:
            yield Problem(
                f"recompute_granularity=full needs {' and '.join(missing)} to be set",
                (*missing, "recompute_granularity"),
                fixes=[missing],
            )


@megatron_error(
    "REC002",
    hint="Unset recompute_num_layers.",
    bad=selective("mlp") | {"recompute_num_layers": 1},
    good={"recompute_num_layers": None},
)
def selective_recompute_covers_all_layers(c: Subject) -> Problems:
    """Selective recompute applies to every layer, so it takes no count of layers."""
    if c.given.recompute_granularity == "selective":
        yield from needs(c, "recompute_granularity", recompute_num_layers=None)


@megatron_error(
    "REC003",
    hint="Set distribute_saved_activations: false.",
    bad=TP2 | FULL_RECOMPUTE | {"distribute_saved_activations": True},
    good={"distribute_saved_activations": False},
)
def saved_activations_are_split_once(c: Subject) -> Problems:
    """Sequence parallelism already splits a checkpoint's input over the TP ranks."""
    if (
        c.distribute_saved_activations
        and c.sequence_parallel
        and c.given.recompute_granularity is not None
    ):
        yield clash(c, "distribute_saved_activations", "sequence_parallel")


@megatron_error(
    "REC004",
    hint="Set moe_grouped_gemm: true, or remove moe_act from recompute_modules.",
    bad=MOE | selective("moe_act"),
    good={"moe_grouped_gemm": True},
)
def activation_recompute_needs_grouped_gemm(c: Subject) -> Problems:
    """Only the grouped experts can drop their activation's output and rebuild it."""
    for module in _recomputed(c, "moe_act"):
        yield from needs(c, module, moe_grouped_gemm=True)


@megatron_error(
    "REC005",
    hint="Remove the module from recompute_modules.",
    bad=selective("mla_up_proj", "mlp"),
    good={"recompute_modules": ["mlp"]},
)
def recomputed_module_exists(c: Subject) -> Problems:
    """The up projection belongs to multi-latent attention, and the output norm to Gated
    DeltaNet."""
    for module in _recomputed(c, "mla_up_proj"):
        yield from needs(c, module, multi_latent_attention=True)
    for module in _recomputed(c, "gdn_norm_out"):
        yield from needs(c, module, experimental_attention_variant=("gdn", "gdn2"))


@megatron_warning(
    "REC006",
    hint="Name other recompute_modules, unless attention is unfused.",
    bad={"recompute_granularity": "selective"},
    good={"recompute_modules": ["mlp"]},
)
def fused_attention_recomputes_itself(c: Subject) -> Problems:
    """Fused attention kernels store no attention matrix, so recomputing core_attn, which is the
    default module, costs time and saves little."""
    if _recomputed(c, "core_attn"):
        yield "selective recompute covers core_attn, which fused attention makes needless"


@megatron_error(
    "REC007",
    hint="Remove shared_experts from recompute_modules, or set moe_shared_expert_overlap: false.",
    bad=EP2
    | selective("shared_experts")
    | {"moe_shared_expert_intermediate_size": 512, "moe_shared_expert_overlap": True},
    good={"moe_shared_expert_overlap": False},
)
def overlapped_shared_expert_is_not_recomputed(c: Subject) -> Problems:
    """An overlapped shared expert runs in pieces between transfers, which no one checkpoint can
    span."""
    if c.moe_shared_expert_overlap and c.moe_shared_expert_intermediate_size is not None:
        for module in _recomputed(c, "shared_experts"):
            yield clash(c, "moe_shared_expert_overlap", module)


_DISCARDING = ("moe_act", "layernorm", "shortcut_pre_mlp_layernorm")


@megatron_error(
    "REC008",
    hint="Pick another fp8_recipe, such as tensorwise, or recompute other modules.",
    bad=selective("layernorm") | {"fp8": "hybrid"},
    fix={"fp8_recipe": "tensorwise"},
)
def delayed_scaling_keeps_outputs(c: Subject) -> Problems:
    """These modules drop an output that the next FP8 GEMM quantizes again later, and by then
    delayed scaling has moved on to another scale."""
    if c.fp8 and c.fp8_recipe == "delayed" and (modules := _recomputed(c, *_DISCARDING)):
        yield clash(c, "fp8_recipe", *modules)


@megatron_error(
    "REC009",
    hint="Install Transformer Engine 2.6 or later, or recompute other modules.",
    bad=selective("layernorm") | {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    good={"recompute_modules": ["mlp"]},
    env=with_engine("2.5"),
)
def fp8_recompute_needs_recent_engine(c: Subject) -> Problems:
    """From 2.6 Transformer Engine can keep an FP8 GEMM's unquantized input, which these modules
    need in order to drop it."""
    if c.fp8 and (modules := _recomputed(c, *_DISCARDING)):
        yield from needs_packages(c, *modules, "fp8", transformer_engine="2.6")


@megatron_error(
    "REC010",
    hint="Set recompute_granularity: selective, or remove the module.",
    bad=MOE
    | {"moe_shortcut_connection": True, "recompute_modules": ["shortcut_pre_mlp_layernorm"]},
    good={"recompute_granularity": "selective"},
)
def module_needs_selective_recompute(c: Subject) -> Problems:
    """Megatron refuses these two modules, where it would ignore others, unless recompute is
    selective."""
    for module in listed(c.given, "recompute_modules", "shortcut_pre_mlp_layernorm"):
        yield from needs(c.given, module, recompute_granularity="selective")
    for module in listed(c, "recompute_modules", "residual_stream"):
        yield from needs(c, module, recompute_granularity="selective")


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
