"""CUDA graphs."""

from moeconf.config.derive.cuda_graphs import MODULE_NAMES, module_list, modules_field
from moeconf.config.derive.moe import has_dense_layers
from moeconf.config.fields.cuda_graphs import GraphModule
from moeconf.config.fields.memory import RecomputeModule
from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.config.suggestions import suggest
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    schema_error,
)
from moeconf.rules.megatron.examples import (
    EP2,
    FULL_RECOMPUTE,
    MOE,
    NO_DROPOUT,
    NO_RECOMPUTE,
    graphs,
    scopes,
    selective,
)
from moeconf.rules.megatron.findings import (
    captured,
    clash,
    graph_field,
    needs,
    turned_on,
)

_TE = "transformer_engine"


def _per_layer(c: Subject) -> bool:
    return c.cuda_graph_impl in ("local", "transformer_engine")


def _captures(c: Subject, *modules: GraphModule) -> bool:
    """Whether a graph holds one of `modules`, by name or as part of the whole layer."""
    return c.cuda_graph_impl != "none" and (
        not c.cuda_graph_modules
        or any(name in c.cuda_graph_modules for name in (*modules, "full_iteration"))
    )


@schema_error(
    "GRF001",
    hint="Pick from attn, mlp, moe, moe_router, moe_preprocess and mamba.",
    bad={"cuda_graph_impl": "local", "cuda_graph_modules": "attn,attention"},
    good={"cuda_graph_modules": "attn,mlp"},
    topic="feature",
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
    since="0.18",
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
            yield clash(c, *captured(c, "moe", "moe_router"))
        elif "moe_preprocess" in modules and "moe_router" not in modules:
            yield Problem(
                f"{graph_field(c)} has moe_preprocess without moe_router",
                fixes=[{graph_field(c): [*modules, "moe_router"]}],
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
            if captured(c, "moe", "moe_router"):
                kept = [name for name in c.cuda_graph_modules if not name.startswith("moe")]
                message = (
                    f"{graph_field(c)} captures MoE layers, but num_moe_experts is "
                    f"{show(c.num_moe_experts)}"
                )
                yield Problem(message, fixes=[{graph_field(c): kept}])
        elif "mlp" in c.cuda_graph_modules and c.moe_layer_freq != 0 and not has_dense_layers(c):
            kept = [name for name in c.cuda_graph_modules if name != "mlp"]
            yield Problem(
                f"{graph_field(c)} has mlp, but moe_layer_freq leaves no dense layer",
                fixes=[{graph_field(c): kept}],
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
    if (
        _per_layer(c)
        and "moe" in c.cuda_graph_modules
        and _has_dynamic_experts(c)
        and not c.moe_megakernel_backend
    ):
        routers = ["moe_router" if name == "moe" else name for name in c.cuda_graph_modules]
        yield Problem(
            f"{graph_field(c)} has moe, but expert inputs are not padded to a capacity",
            fixes=[{graph_field(c): routers}],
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
        module = (graph_field(c), "moe_preprocess")
        if c.moe_expert_capacity_factor is not None:
            yield clash(c, module, "moe_token_dispatcher_type", "moe_expert_capacity_factor")
        elif c.given.moe_router_padding_for_fp8:
            message = (
                f"moe_preprocess in {graph_field(c)} cannot be combined with "
                "moe_router_padding_for_fp8 on the alltoall dispatcher"
            )
            yield Problem(
                message,
                (graph_field(c), "moe_router_padding_for_fp8", "moe_token_dispatcher_type"),
            )


def _has_dynamic_experts(c: Subject) -> bool:
    if c.num_moe_experts is None or c.num_moe_experts == 1 or c.moe_virtual_expert_load_balance:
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
        if c.recompute_granularity == "full" and c.cuda_graph_modules != ["full_iteration"]:
            yield clash(c, "cuda_graph_impl", "recompute_granularity")
        elif (
            c.recompute_granularity == "selective"
            and c.cuda_graph_impl == _TE
            and "moe" in c.recompute_modules
            and "moe_router" in c.cuda_graph_modules
        ):
            yield clash(c, ("recompute_modules", "moe"), (graph_field(c), "moe_router"))


@megatron_error(
    "GRF011",
    hint="Set the dropout or jitter to 0 or null, or do not both capture and recompute the module.",
    bad=graphs("local") | selective("mlp"),
    good=NO_DROPOUT,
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
        for recomputed, module, noise, silent in sources:
            if (
                recomputed in c.recompute_modules
                and _captures(c, module)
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
    "GRF021",
    hint="Write an empty list for the whole layer.",
    bad={"cuda_graph_scope": ""},
    fix={"cuda_graph_scope": []},
    until="0.17",
)
def empty_scope_is_a_list(c: Subject) -> Problems:
    """Empty text is read as one module with no name."""
    if c.given.cuda_graph_scope == "":
        yield "cuda_graph_scope is empty text"


@megatron_error(
    "GRF022",
    hint="Remove full_iteration_inference from cuda_graph_scope.",
    bad={"cuda_graph_impl": "local", "cuda_graph_scope": "attn,full_iteration_inference"},
    good=scopes("local", "attn"),
    until="0.16",
)
def inference_block_is_no_scope(c: Subject) -> Problems:
    """There is no graph of a whole inference block yet."""
    for block in captured(c, "full_iteration_inference"):
        kept = [name for name in c.cuda_graph_modules if name != block[1]]
        yield Problem(f"cuda_graph_scope names {block[1]}", fixes=[{"cuda_graph_scope": kept}])


@megatron_error(
    "GRF023",
    hint="Set cuda_graph_impl: local.",
    bad=scopes(_TE, "full_iteration"),
    good={"cuda_graph_impl": "local"},
    until="0.17",
)
def whole_step_is_captured_locally(c: Subject) -> Problems:
    """Transformer Engine captures single layers; a graph of the whole step is Megatron's own."""
    for step in captured(c, "full_iteration"):
        yield from needs(c, step, cuda_graph_impl=("local", "none"))
