"""Features that need the same shapes in every step."""

from moeconf.config.subject import Subject
from moeconf.model.layers import has_experts
from moeconf.rules.declare import Problem, Problems, launch_warning, stack_error
from moeconf.rules.edits import changes
from moeconf.rules.launch.examples import MOE, TENSOR_PARALLEL
from moeconf.rules.launch.experts import trains

IMPL, MODULES = "cuda_graph_impl", "cuda_graph_modules"
_NO_GRAPHS = {IMPL: "none", "enable_cuda_graph": False, "external_cuda_graph": False}


def _trains_with_graphs(c: Subject) -> bool:
    if c.cuda_graph_impl == "none" or not trains(c):
        return False
    # Either of these says that Megatron's own graphs are there for generation.
    return c.cuda_graph_impl != "local" or not (
        c.inference_cuda_graph_scope == "block" or c.moe_pad_experts_for_cuda_graph_inference
    )


def _waits_for_token_counts(c: Subject) -> bool:
    if c.moe_expert_capacity_factor is not None and c.moe_pad_expert_input_to_capacity:
        return False
    if c.moe_megakernel_backend or c.moe_virtual_expert_load_balance:
        return False
    if c.moe_token_dispatcher_type != "flex":
        return True
    return c.moe_expert_rank_capacity_factor is None and c.moe_flex_dispatcher_backend != "deepepv2"


def _dropless_layer_in_a_graph(c: Subject, modules: str) -> Problems:
    if not _trains_with_graphs(c) or c.cuda_graph_modules not in ([], ["full_iteration"]):
        return
    # With a shortcut, the constructor refuses graphs.
    if has_experts(c) and _waits_for_token_counts(c) and not c.moe_shortcut_connection:
        whole = "step" if c.cuda_graph_modules or c.cuda_graph_impl == "full_iteration" else "layer"
        attention = {modules: ["attn"]}
        per_layer = {**attention, IMPL: "transformer_engine"}
        yield Problem(
            f"a CUDA graph of the whole {whole} holds experts whose token counts change each step",
            (IMPL, modules, "moe_pad_expert_input_to_capacity"),
            fixes=[attention, per_layer, changes(c, _NO_GRAPHS)],
        )


@stack_error(
    "SHP501",
    hint="Capture only some modules, such as attn, or pad the experts' inputs to a capacity.",
    bad={**MOE, IMPL: "transformer_engine"},
    good={MODULES: ["attn"]},
    since="0.18",
)
def graph_holds_a_dropless_layer(c: Subject) -> Problems:
    """A dropless MoE layer waits on the host for its token counts, which CUDA forbids during a
    capture. The constructor refuses the module moe for that reason, but not a graph of the whole
    layer or step, which is what an empty list of modules asks for."""
    yield from _dropless_layer_in_a_graph(c, MODULES)


@stack_error(
    "SHP502",
    hint="Capture only some modules, such as attn, or pad the experts' inputs to a capacity.",
    bad={**MOE, IMPL: "transformer_engine"},
    good={"cuda_graph_scope": ["attn"]},
    until="0.17",
)
def graph_scope_holds_a_dropless_layer(c: Subject) -> Problems:
    """A dropless MoE layer waits on the host for its token counts, which CUDA forbids during a
    capture. This is SHP501 for releases that name the modules in cuda_graph_scope."""
    yield from _dropless_layer_in_a_graph(c, "cuda_graph_scope")


def _lengths_vary_by(c: Subject) -> str | None:
    causes = ("variable_seq_lengths", "hybrid_context_parallel", "dynamic_context_parallel")
    return next((field for field in causes if getattr(c, field)), None)


@launch_warning(
    "SHP503",
    hint="Set tp_comm_overlap: false, unless your trainer pads every micro-batch to seq_length.",
    bad={**TENSOR_PARALLEL, "tp_comm_overlap": True, "variable_seq_lengths": True},
    fix={"tp_comm_overlap": False},
)
def overlap_buffers_have_one_size(c: Subject) -> Problems:
    """TP overlap sends through buffers that are made once, for seq_length x micro_batch_size
    tokens. A micro-batch of any other size fails."""
    if c.tp_comm_overlap and c.sequence_parallel and (cause := _lengths_vary_by(c)):
        message = f"tp_comm_overlap needs micro-batches of one size, but {cause} is on"
        yield Problem(message, ("tp_comm_overlap", cause))


@launch_warning(
    "SHP504",
    hint="Turn CUDA graphs off, unless your trainer pads every micro-batch to one size.",
    bad={IMPL: "transformer_engine", "variable_seq_lengths": True},
    good={IMPL: "none"},
)
def graphs_replay_one_size(c: Subject) -> Problems:
    """A CUDA graph replays the shapes that it was captured with. Megatron pads batches for it only
    under its own sequence packing."""
    if not _trains_with_graphs(c) or c.sequence_packing_scheduler:
        return
    if cause := _lengths_vary_by(c):
        message = f"CUDA graphs need micro-batches of one size, but {cause} is on"
        yield Problem(message, (IMPL, cause), fixes=[changes(c, _NO_GRAPHS)])
