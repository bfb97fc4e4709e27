"""Rules about the flags of CUDA graphs."""

from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, flag_rule

_HOST_CHECKS = {"check_for_nan_in_loss_and_grad": Span("0.17", "0.20")}
"""What `validate_args` refuses beside a graph of the full iteration."""
_WEIGHT_GRADIENTS = {"attn": Span("0.17"), "moe_router": Span("0.17")}
"""The scopes whose graphs Megatron checks for postponed weight gradients."""
_TAKE_SHORTCUTS = {("local", "block"): Span("0.21")}
"""The kinds of graph, with their inference scope, that can hold a shortcut connection."""
_UNPADDED_LAYERS = {"inference_optimized": Span("0.17")}


def captures_weight_gradients(a: Arguments) -> bool:
    scopes = set(a.table.rows(_WEIGHT_GRADIENTS)).intersection(a.graph_modules)
    shared = a.moe_shared_expert_intermediate_size is not None and not a.moe_shared_expert_overlap
    return "attn" in scopes or ("moe_router" in scopes and shared)


def _graphs_whole_block(a: Arguments) -> bool:
    return bool(
        a.inference_cuda_graph_scope == "block"
        or (a.graph_impl == "local" and "full_iteration_inference" in a.graph_modules)
    )


@flag_rule(
    "ARG310",
    "Remove the conflicting flag, or add the missing one.",
    "--cuda-graph-impl full_iteration",
    since="0.17",
)
def graphs_cannot_capture_this(a: Arguments) -> Messages:
    """A CUDA graph replays fixed addresses, and cannot stop to let the host look at a value."""
    if a.graphs_whole_iteration and a.table.rows(_HOST_CHECKS) and a.checks_for_nan:
        yield "a graph of the full iteration needs --no-check-for-nan-in-loss-and-grad"
    kind = (a.graph_impl, "block" if _graphs_whole_block(a) else "layer")
    if (
        kind[0] != "none"
        and a.moe_shortcut_connection
        and kind not in a.table.rows(_TAKE_SHORTCUTS)
    ):
        yield "CUDA graphs do not work with --moe-shortcut-connection"
    if a.delay_wgrad_compute and a.overlap_grad_reduce and captures_weight_gradients(a):
        if not a.gradient_accumulation_fusion:
            yield "graphs with --delay-wgrad-compute need gradient accumulation fusion"
        if "attn" in a.graph_modules and (a.add_bias_linear or a.add_qkv_bias):
            yield "graphs of attention with --delay-wgrad-compute allow no biases"
    if (
        _graphs_whole_block(a)
        and a.fp8
        and (a.transformer_impl, a.fp8_recipe) != ("inference_optimized", "mxfp8")
    ):
        yield "an inference graph of the block in FP8 needs the inference layers and MXFP8"


@flag_rule(
    "ARG311",
    "Set NCCL_GRAPH_REGISTER: 0 in ENV_VARS.",
    "--cuda-graph-impl transformer_engine",
    variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NCCL_GRAPH_REGISTER": "1"},
)
def graphs_register_moving_memory(a: Arguments) -> Messages:
    """NCCL registers the buffers of a graph, and expandable segments may then remap them."""
    if a.graph_impl == "transformer_engine":
        allocator = a.target.variable("PYTORCH_CUDA_ALLOC_CONF") or ""
        if (
            "expandable_segments:True" in allocator
            and a.target.variable("NCCL_GRAPH_REGISTER") != "0"
        ):
            yield "CUDA graphs are on with expandable segments, but NCCL_GRAPH_REGISTER is not 0"


@flag_rule(
    "ARG321",
    "Add the missing flag, or remove the conflicting one.",
    "--cuda-graph-impl local --cuda-graph-scope full_iteration",
    until="0.16",
)
def iteration_graph_conflict(a: Arguments) -> Messages:
    """A graph of the full iteration cannot stop to look for NaNs, or serve dynamic FP8 batches."""
    if a.graphs_whole_iteration and not a.inference_dynamic_batching and a.checks_for_nan:
        yield "a graph of the full iteration needs --no-check-for-nan-in-loss-and-grad"
    if a.graphs_whole_iteration and a.inference_dynamic_batching and a.fp8:
        yield "--inference-dynamic-batching in a graph of the full iteration allows no --fp8-format"


@flag_rule(
    "ARG322",
    "Add --moe-pad-experts-for-cuda-graph-inference.",
    "--cuda-graph-impl local --cuda-graph-scope attn --num-experts 8 --disable-bias-linear "
    "--expert-model-parallel-size 2",
    until="0.17",
)
def local_graphs_need_padded_experts(a: Arguments) -> Messages:
    """Megatron's own graphs need exchanges of a fixed size between expert-parallel ranks."""
    spread = a.graph_impl == "local" and a.expert_model_parallel_size > 1
    padded = a.moe_pad_experts_for_cuda_graph_inference
    if spread and not padded and a.transformer_impl not in a.table.rows(_UNPADDED_LAYERS):
        yield "--cuda-graph-impl local is given with expert parallelism, and no padding of experts"


@flag_rule(
    "ARG323", "Keep full, or the other scopes.", "--cuda-graph-scope full attn", until="0.17"
)
def full_scope_stands_alone(a: Arguments) -> Messages:
    """The scope `full` is the whole layer, so it leaves no part to name."""
    if "full" in a.graph_modules and len(a.graph_modules) > 1:
        yield "--cuda-graph-scope lists full beside other scopes"


@flag_rule(
    "ARG324",
    "Make --inference-dynamic-batching-block-size a multiple of 256.",
    "--inference-dynamic-batching --inference-dynamic-batching-block-size 64",
    until="0.17",
)
def cache_block_is_not_aligned(a: Arguments) -> Messages:
    """The paged attention kernel of dynamic batching takes whole blocks of 256 tokens."""
    if a.inference_dynamic_batching and (size := a.inference_dynamic_batching_block_size) % 256:
        yield f"--inference-dynamic-batching-block-size {size} is no multiple of 256"


@flag_rule(
    "ARG325",
    "Give a positive number, or -1 to let Megatron choose.",
    "--cuda-graph-impl local --inference-dynamic-batching-num-cuda-graphs 0",
    since="0.17",
)
def no_graphs_to_capture(a: Arguments) -> Messages:
    """Megatron's own graphs need at least one batch size to capture."""
    if a.graph_impl == "local":
        count = a.inference_dynamic_batching_num_cuda_graphs
        if count < 1 and count != -1:
            yield f"--inference-dynamic-batching-num-cuda-graphs is {count}"
