"""CUDA graphs."""

from moeconf.config.derive.cuda_graphs import MODULE_NAMES, module_list, modules_field
from moeconf.config.derive.moe import has_dense_layers
from moeconf.config.fields.cuda_graphs import GraphModule
from moeconf.config.fields.memory import RecomputeModule
from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.config.suggestions import suggest
from moeconf.rules.declare import Problem, Problems, megatron_error, schema_error
from moeconf.rules.megatron.examples import (
    EP2,
    FULL_RECOMPUTE,
    MOE,
    NO_RECOMPUTE,
    Settings,
    graphs,
    offloading,
    selective,
)
from moeconf.rules.megatron.findings import SET, clash, listed, needs, turned_on
from moeconf.rules.megatron.memory import EXPERT_PARTS

_TE = "transformer_engine"
_NO_DROPOUT: Settings = {"attention_dropout": 0.0, "hidden_dropout": 0.0}


def _per_layer(c: Subject) -> bool:
    return c.cuda_graph_impl in ("local", "transformer_engine")


def _captures(c: Subject, *modules: GraphModule) -> bool:
    """Whether a graph holds one of `modules`, by name or as part of the whole layer."""
    return c.cuda_graph_impl != "none" and (
        not c.cuda_graph_modules or any(name in c.cuda_graph_modules for name in modules)
    )


@schema_error(
    "GRF001",
    hint="Pick from attn, mlp, moe, moe_router, moe_preprocess and mamba.",
    bad={"cuda_graph_impl": "local", "cuda_graph_modules": "attn,attention"},
    good={"cuda_graph_modules": "attn,mlp"},
)
def graph_modules_exist(c: Subject) -> Problems:
    """Graph modules joined by commas must each be one of the choices, with no spaces between
    them."""
    field = modules_field(c.given)
    for name in dict.fromkeys(module_list(getattr(c.given, field))):
        if name not in MODULE_NAMES:
            meant = suggest(name, MODULE_NAMES)
            yield Problem(
                f"{field} names {show(name)}, which is no module",
                (field,),
                meant and f"Did you mean {meant}?",
            )
            return


@megatron_error(
    "GRF002",
    hint="Leave the list empty for the whole layer, or name parts only.",
    bad=graphs("local", "full", "attn"),
    good=graphs("local"),
)
def full_stands_alone(c: Subject) -> Problems:
    """The name full means the whole layer, to which nothing can be added."""
    field = modules_field(c.given)
    modules = module_list(getattr(c.given, field))
    if "full" in modules and len(modules) > 1:
        yield Problem(f"{field} has full beside other entries", (field,), fixes=[{field: []}])


@megatron_error(
    "GRF003",
    hint="Leave inference_cuda_graph_scope unset, or use layer or block with cuda_graph_impl: "
    "local.",
    bad={"inference_cuda_graph_scope": "block"},
    fix={"inference_cuda_graph_scope": None},
)
def inference_scope_suits_impl(c: Subject) -> Problems:
    """Only Megatron's own per-layer graphs serve inference, and they always do."""
    if (c.inference_cuda_graph_scope != "none") != (c.cuda_graph_impl == "local"):
        yield (
            f"inference_cuda_graph_scope={c.inference_cuda_graph_scope} cannot be "
            f"combined with cuda_graph_impl={c.cuda_graph_impl}"
        )


@megatron_error(
    "GRF004",
    hint="Leave cuda_graph_modules empty.",
    bad=graphs("full_iteration", "attn"),
    fix={"cuda_graph_modules": []},
    spoils=("cuda_graph_modules",),
)
def whole_step_has_no_modules(c: Subject) -> Problems:
    """A graph of the whole step leaves nothing out, so there are no parts to choose."""
    if c.cuda_graph_impl == "full_iteration" and c.cuda_graph_modules:
        yield (
            "cuda_graph_impl is full_iteration, but cuda_graph_modules is "
            f"{show(c.cuda_graph_modules)}"
        )


@megatron_error(
    "GRF005",
    hint="Capture moe, or moe_router with or without moe_preprocess.",
    bad=MOE | graphs(_TE, "moe_preprocess"),
    good=graphs(_TE, "moe_router", "moe_preprocess"),
    spoils=("cuda_graph_modules",),
)
def moe_is_captured_whole_or_in_part(c: Subject) -> Problems:
    """The module moe already holds the router, and moe_preprocess only extends the router's
    graph."""
    if _per_layer(c):
        modules = c.cuda_graph_modules
        if "moe" in modules and "moe_router" in modules:
            yield clash(c, ("cuda_graph_modules", "moe"), ("cuda_graph_modules", "moe_router"))
        elif "moe_preprocess" in modules and "moe_router" not in modules:
            yield Problem(
                "cuda_graph_modules has moe_preprocess without moe_router",
                fixes=[{"cuda_graph_modules": [*modules, "moe_router"]}],
            )


@megatron_error(
    "GRF006",
    hint="Remove the module from cuda_graph_modules.",
    bad=MOE | graphs("local", "attn", "mlp"),
    good=graphs("local", "attn"),
)
def captured_layers_exist(c: Subject) -> Problems:
    """The MoE modules need a model with several experts, and mlp one with some dense layers."""
    if _per_layer(c) and c.cuda_graph_modules:
        if c.num_moe_experts is None or c.num_moe_experts == 1:
            if listed(c, "cuda_graph_modules", "moe", "moe_router"):
                kept = [name for name in c.cuda_graph_modules if not name.startswith("moe")]
                message = (
                    "cuda_graph_modules captures MoE layers, but num_moe_experts is "
                    f"{show(c.num_moe_experts)}"
                )
                yield Problem(message, fixes=[{"cuda_graph_modules": kept}])
        elif "mlp" in c.cuda_graph_modules and c.moe_layer_freq != 0 and not has_dense_layers(c):
            kept = [name for name in c.cuda_graph_modules if name != "mlp"]
            yield Problem(
                "cuda_graph_modules has mlp, but moe_layer_freq leaves no dense layer",
                fixes=[{"cuda_graph_modules": kept}],
            )


@megatron_error(
    "GRF007",
    hint="Capture moe_router instead of moe, or set a capacity factor and pad to it.",
    bad=MOE | graphs(_TE, "moe"),
    good=graphs(_TE, "moe_router"),
)
def captured_experts_have_static_shapes(c: Subject) -> Problems:
    """A graph replays fixed shapes, and experts have those only when their inputs are padded to a
    capacity."""
    if _per_layer(c) and "moe" in c.cuda_graph_modules and _has_dynamic_experts(c):
        routers = ["moe_router" if name == "moe" else name for name in c.cuda_graph_modules]
        yield Problem(
            "cuda_graph_modules has moe, but expert inputs are not padded to a capacity",
            fixes=[{"cuda_graph_modules": routers}],
        )


@megatron_error(
    "GRF008",
    hint="Remove moe_preprocess from cuda_graph_modules, or pad expert inputs to their capacity.",
    bad=EP2 | graphs(_TE, "moe_router", "moe_preprocess") | {"moe_expert_capacity_factor": 1.0},
    good=graphs(_TE, "moe_router"),
)
def captured_preprocessing_stays_on_device(c: Subject) -> Problems:
    """When it drops or pads tokens, the alltoall dispatcher waits for their counts on the host,
    which a graph cannot do. The local implementation adds moe_preprocess to moe_router."""
    if (
        _per_layer(c)
        and "moe_preprocess" in c.cuda_graph_modules
        and c.moe_token_dispatcher_type == "alltoall"
        and _has_dynamic_experts(c)
    ):
        captured = ("cuda_graph_modules", "moe_preprocess")
        if c.moe_expert_capacity_factor is not None:
            yield clash(c, captured, "moe_token_dispatcher_type", "moe_expert_capacity_factor")
        elif c.given.moe_router_padding_for_fp8:
            message = (
                "moe_preprocess in cuda_graph_modules cannot be combined with "
                "moe_router_padding_for_fp8 on the alltoall dispatcher"
            )
            yield Problem(
                message,
                ("cuda_graph_modules", "moe_router_padding_for_fp8", "moe_token_dispatcher_type"),
            )


def _has_dynamic_experts(c: Subject) -> bool:
    if c.num_moe_experts is None or c.num_moe_experts == 1:
        return False
    return c.moe_expert_capacity_factor is None or not c.moe_pad_expert_input_to_capacity


@megatron_error(
    "GRF009",
    hint="Set cpu_offloading: false, or use cuda_graph_impl: full_iteration.",
    bad=graphs("local") | {"cpu_offloading": True, "cpu_offloading_num_layers": 4},
    good={"cpu_offloading": False},
)
def layer_graphs_exclude_layer_offloading(c: Subject) -> Problems:
    """Layer offloading acts between and within layers from Python, which a replayed layer never
    runs."""
    if c.cpu_offloading and _per_layer(c):
        yield clash(c, "cpu_offloading", "cuda_graph_impl")


@megatron_error(
    "GRF010",
    hint="Recompute smaller modules selectively, or use cuda_graph_impl: full_iteration.",
    bad=graphs("local") | FULL_RECOMPUTE,
    good=NO_RECOMPUTE,
)
def checkpoints_do_not_enclose_graphs(c: Subject) -> Problems:
    """A recomputed module may lie inside a graph or beside it, but not around it."""
    if _per_layer(c):
        if c.recompute_granularity == "full":
            yield clash(c, "cuda_graph_impl", "recompute_granularity")
        elif (
            c.recompute_granularity == "selective"
            and c.cuda_graph_impl == _TE
            and "moe" in c.recompute_modules
            and "moe_router" in c.cuda_graph_modules
        ):
            yield clash(c, ("recompute_modules", "moe"), ("cuda_graph_modules", "moe_router"))


@megatron_error(
    "GRF011",
    hint="Set the dropout or jitter to 0 or null, or do not both capture and recompute the module.",
    bad=graphs("local") | selective("mlp"),
    good=_NO_DROPOUT,
)
def graphed_recompute_draws_no_random_numbers(c: Subject) -> Problems:
    """Inside a graph the random state cannot be wound back, so a recomputed dropout or jitter would
    differ from the first."""
    if c.cuda_graph_impl != "none" and c.recompute_granularity == "selective":
        sources: list[tuple[RecomputeModule, GraphModule, str, float | None]] = [
            ("core_attn", "attn", "attention_dropout", 0),
            ("mlp", "mlp", "hidden_dropout", 0),
            ("moe", "moe", "hidden_dropout", 0),
            ("moe", "moe", "moe_input_jitter_eps", None),
        ]
        for recomputed, captured, noise, silent in sources:
            if (
                recomputed in c.recompute_modules
                and _captures(c, captured)
                and getattr(c, noise) != silent
            ):
                yield clash(c, ("recompute_modules", recomputed), "cuda_graph_impl", noise)


@megatron_error(
    "GRF012",
    hint="Remove shared_experts from recompute_modules, or use cuda_graph_impl: full_iteration.",
    bad=MOE
    | graphs("local", "moe_router")
    | selective("shared_experts")
    | {
        "moe_shared_expert_intermediate_size": 512,
        "fp8": "hybrid",
        "tensor_parallel_num_weight_shards": 2,
    },
    good=selective("mlp"),
)
def sharded_shared_expert_is_not_recomputed_in_graphs(c: Subject) -> Problems:
    """A quantized checkpoint needs a full backward call, which the warm-up of local graphs does not
    make when weights are sharded."""
    if (
        c.cuda_graph_impl == "local"
        and c.gtp_weight_remat_size > 1
        and c.recompute_granularity == "selective"
        and "shared_experts" in c.recompute_modules
        and c.moe_shared_expert_intermediate_size is not None
        and not c.moe_shared_expert_overlap
        and _captures(c, "moe", "moe_router")
        and (formats := turned_on(c, "fp8", "fp4"))
    ):
        yield clash(
            c,
            ("recompute_modules", "shared_experts"),
            "cuda_graph_impl",
            "gtp_weight_remat_size",
            *formats,
        )


@megatron_error(
    "GRF013",
    hint="Capture parts other than moe; with local graphs, offload only expert_fc1, moe_act or "
    "fused_group_mlp.",
    bad=graphs("local", "attn") | offloading("core_attn"),
    good={"cuda_graph_impl": _TE},
)
def offloading_stays_outside_graphs(c: Subject) -> Problems:
    """Offloading cannot reach into a captured MoE layer. With local graphs it is limited to the
    experts' parts, and those must be left uncaptured."""
    if c.fine_grained_activation_offloading and _per_layer(c):
        if "moe" in c.cuda_graph_modules:
            yield clash(c, "fine_grained_activation_offloading", ("cuda_graph_modules", "moe"))
        elif c.cuda_graph_impl == "local" and not c.cuda_graph_modules:
            yield (
                "fine_grained_activation_offloading cannot be combined with local graphs of "
                "the whole layer"
            )
        if c.cuda_graph_impl == "local" and (
            others := [name for name in c.offload_modules or () if name not in EXPERT_PARTS]
        ):
            yield clash(c, *listed(c, "offload_modules", *dict.fromkeys(others)), "cuda_graph_impl")


@megatron_error(
    "GRF014",
    hint="Set cuda_graph_warmup_steps to at least 1.",
    bad=graphs(_TE, "attn") | offloading("core_attn") | {"cuda_graph_warmup_steps": 0},
    fix={"cuda_graph_warmup_steps": 3},
)
def offloading_needs_warmup(c: Subject) -> Problems:
    """Offloading learns what there is to offload in an ordinary step before the capture."""
    if (
        c.fine_grained_activation_offloading
        and c.cuda_graph_impl != "none"
        and c.cuda_graph_warmup_steps == 0
    ):
        yield ("fine-grained offloading runs with CUDA graphs, but cuda_graph_warmup_steps is 0")


@megatron_error(
    "GRF015",
    hint="Set fine_grained_offloading_max_inflight_offloads.",
    bad=graphs("full_iteration") | offloading("core_attn"),
    good={"fine_grained_offloading_max_inflight_offloads": 1},
)
def whole_step_graph_bounds_offloads(c: Subject) -> Problems:
    """In a graph of the whole step, memory is reused only after a wait that was captured, so the
    waits must be placed."""
    if c.fine_grained_activation_offloading and c.cuda_graph_impl == "full_iteration":
        yield from needs(
            c,
            "fine_grained_activation_offloading",
            "cuda_graph_impl",
            fine_grained_offloading_max_inflight_offloads=SET,
        )
