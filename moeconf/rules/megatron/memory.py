"""Recomputation."""

from moeconf.config.derive.model import is_gated_delta_net
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.megatron.examples import (
    EP2,
    FULL_RECOMPUTE,
    MOE,
    TP2,
    selective,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    Setting,
    clash,
    listed,
    needs,
    needs_packages,
)


def _recomputed(c: Subject, *modules: str) -> list[Setting]:
    # Megatron checks these before it migrates moe_layer_recompute.
    return (
        listed(c, "recompute_modules", *modules)
        if c.given.recompute_granularity == "selective"
        else []
    )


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
    until="0.20",
)
def recomputed_module_exists(c: Subject) -> Problems:
    """The up projection belongs to multi-latent attention, and the output norm to Gated
    DeltaNet."""
    for module in _recomputed(c, "mla_up_proj"):
        yield from needs(c, module, multi_latent_attention=True)
    for module in _recomputed(c, "gdn_norm_out"):
        if not is_gated_delta_net(c):
            yield clash(c, module, "experimental_attention_variant")


@megatron_error(
    "REC011",
    hint="Remove the module from recompute_modules.",
    bad=selective("gdn", "mlp"),
    good={"recompute_modules": ["mlp"]},
    since="0.21",
)
def recomputed_module_may_exist(c: Subject) -> Problems:
    """The up projection belongs to multi-latent attention. Gated DeltaNet and its output norm exist
    in that variant and in hybrid models, and the first contains the second."""
    for module in _recomputed(c, "mla_up_proj"):
        yield from needs(c, module, multi_latent_attention=True)
    if modules := _recomputed(c, "gdn_norm_out", "gdn"):
        if len(modules) > 1:
            yield clash(c, *modules)
        elif not c.is_hybrid_model:
            yield from needs(c, *modules, experimental_attention_variant=("gdn", "gdn2"))


@megatron_warning(
    "REC006",
    hint="Name other recompute_modules, unless attention is unfused.",
    bad={"recompute_granularity": "selective"},
    good={"recompute_modules": ["mlp"]},
)
def fused_attention_recomputes_itself(c: Subject) -> Problems:
    """Fused attention kernels store no attention matrix, so recomputing core_attn, which is the
    default module, costs time and saves little."""
    if _recomputed(c, "core_attn") and "recompute_granularity" not in c.defaulted:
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
