"""Rules about the flags that spread a model over GPUs."""

from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.model.grids import sequence_shards
from moeconf.rules.command_line.declare import Messages, flag_rule, listed

_TP2 = "--tensor-model-parallel-size 2"
_PP2 = "--pipeline-model-parallel-size 2"
_LAYERS_PER_CHUNK = "--num-layers-per-virtual-pipeline-stage"
_CHUNKS_PER_RANK = "--num-virtual-stages-per-pipeline-rank"
_GTP = "--tensor-parallel-num-weight-shards 2"
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_GRAPHS_THAT_BAR_REGROUPING = dict.fromkeys(
    ["local", "transformer_engine", "full_iteration"], Span("0.20")
)
_MXFP8_SHARDS_NEED = {
    "--fp8-param-gather": Span(),
    "--reuse-grad-buf-for-mxfp8-param-ag": Span(until="0.20"),
}


@flag_rule("ARG201", "Keep one of them.", f"{_PP2} {_LAYERS_PER_CHUNK} 2 {_CHUNKS_PER_RANK} 2")
def pipeline_split_given_twice(a: Arguments) -> Messages:
    """Each of these flags settles how layers fall into stages, so two of them would compete."""
    flags = a.virtual_stage_flags
    if hybrid := a.hybrid:
        flags += a.flags_set(
            "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
        )
        flags += a.uneven_stages if len(hybrid.segments) > 1 else []
        if flags:
            yield f"a hybrid pattern marks its own stages with |, but {listed(flags)} is given too"
    elif len(flags) > 1:
        yield f"{listed(flags)} are given together"
    elif flags == [_LAYERS_PER_CHUNK] and a.uneven_stages:
        yield f"{listed(a.uneven_stages)} needs {_CHUNKS_PER_RANK}, not {_LAYERS_PER_CHUNK}"


@flag_rule(
    "ARG202",
    "Pick a chunk size that divides the layers of one pipeline rank.",
    f"{_PP2} {_LAYERS_PER_CHUNK} 3",
    topic="sizes",
)
def layers_do_not_fill_chunks(a: Arguments) -> Messages:
    """Every pipeline rank holds the same number of whole chunks."""
    size = a.num_layers_per_virtual_pipeline_stage
    if size is not None and not (a.hybrid or a.uneven_stages):
        ranks, layers = a.pipeline_model_parallel_size, a.pipeline_slots
        if size < 1 or layers % (ranks * size):
            yield (
                f"{layers} layers do not divide over {ranks} pipeline ranks in chunks of "
                f"{size} ({_LAYERS_PER_CHUNK})"
            )
    # The rules on fields leave a hybrid model's split to its pattern, but here it has none.
    elif a.is_hybrid_model and not (a.hybrid or a.uneven_stages or a.virtual_stage_flags):
        ranks, layers = a.pipeline_model_parallel_size, a.pipeline_slots
        if layers % ranks:
            yield f"{layers} layers do not divide over {ranks} pipeline ranks"


@flag_rule(
    "ARG203",
    "Make the number of segments a multiple of the pipeline size.",
    f"{_PP2} --hybrid-layer-pattern 'MM|M*|MM*M'",
    since="0.17",
    topic="sizes",
)
def segments_do_not_fill_ranks(a: Arguments) -> Messages:
    """The segments of a hybrid pattern are dealt out to the pipeline ranks in turn."""
    ranks = a.pipeline_model_parallel_size
    if (hybrid := a.hybrid) and (segments := len(hybrid.segments)) > 1 and segments % ranks:
        yield f"the pattern's {segments} segments do not divide over {ranks} pipeline ranks"


@flag_rule(
    "ARG204",
    "Use more pipeline ranks, or no virtual stages; with two ranks, keep the p2p overlap on.",
    f"{_PP2} {_CHUNKS_PER_RANK} 2 --no-overlap-p2p-communication",
)
def too_few_ranks_to_interleave(a: Arguments) -> Messages:
    """Interleaving needs a pipeline. Batched transfers between only two ranks would be confused."""
    ranks = a.pipeline_model_parallel_size
    if a.virtual_stages is not None and ranks < (2 if a.overlap_p2p_comm else 3):
        overlap = "" if a.overlap_p2p_comm else " and no p2p overlap"
        yield f"{a.virtual_stages} virtual stages meet a pipeline size of {ranks}{overlap}"


@flag_rule(
    "ARG205",
    "Add --sequence-parallel with a tensor-parallel size above 1, or remove --tp-comm-overlap.",
    "--tp-comm-overlap --sequence-parallel",
    fix={"tp_comm_overlap": False},
)
def tp_overlap_needs_sequence_parallelism(a: Arguments) -> Messages:
    """The overlap hides the collectives of sequence parallelism, which is off at a TP of 1."""
    if not a.splits_sequence and a.tp_comm_overlap:
        why = ""
        if a.sequence_parallel:
            why = " (Megatron turns it off at a tensor-parallel size of 1)"
        yield f"--tp-comm-overlap is given without sequence parallelism{why}"


@flag_rule(
    "ARG206",
    f"Set {_CONNECTIONS}: 1 in ENV_VARS.",
    _TP2,
    device="h100",
    variables={_CONNECTIONS: "8"},
)
def collectives_need_one_connection(a: Arguments) -> Messages:
    """Before Blackwell, a collective starts ahead of the GEMM that it overlaps only if both go
    through one queue."""
    if a.fsdp or a.overlap_moe_expert_parallel_comm:
        return
    if a.context_ranks * a.tensor_model_parallel_size > 1:
        value = a.target.variable(_CONNECTIONS)
        if value != "1" and a.target.capability < (10, 0):
            yield f"tensor or context parallelism is on, but {_CONNECTIONS} is {value!r}"


@flag_rule(
    "ARG207",
    "Remove the conflicting flag, or add the missing one.",
    "--hybrid-context-parallel --max-seqlen-per-dp-cp-rank 1024",
    until="0.20",
)
def hybrid_context_parallelism_conflict(a: Arguments) -> Messages:
    """Regrouping ranks for each sample needs eager, unpipelined steps and a loss per token."""
    if a.hybrid_context_parallel:
        faults = a.flags_set("pipeline_model_parallel_size", "use_megatron_fsdp")
        if a.enable_cuda_graph or a.graph_impl in a.table.rows(_GRAPHS_THAT_BAR_REGROUPING):
            faults.append("CUDA graphs")
        if a.dataloader_type not in (None, "single"):
            faults.append("--dataloader-type")
        if faults:
            yield f"--hybrid-context-parallel does not work with {listed(faults)}"
        if not a.calculate_per_token_loss:
            yield "--hybrid-context-parallel is given without --calculate-per-token-loss"


@flag_rule(
    "ARG216",
    "Remove the conflicting flag, or add the missing one.",
    "--dynamic-context-parallel --max-seqlen-per-dp-cp-rank 1024 --calculate-per-token-loss "
    "--moe-token-dispatcher-type alltoall --dataloader-type cyclic",
    since="0.21",
)
def dynamic_context_parallelism_conflict(a: Arguments) -> Messages:
    """Ranks are regrouped for each sample by a scheduler of its own, in groups that are powers of
    two or else hold every data- and context-parallel rank."""
    if not a.dynamic_context_parallel:
        if a.packing_scheduler == "default_dynamic_cp":
            yield "--sequence-packing-scheduler default_dynamic_cp needs --dynamic-context-parallel"
        return
    faults = a.flags_set("use_megatron_fsdp")
    if a.dataloader_type not in (None, "single"):
        faults.append("--dataloader-type")
    if a.packing_scheduler != "default_dynamic_cp":
        faults.append("--sequence-packing-scheduler")
    if faults:
        yield f"--dynamic-context-parallel does not work with {listed(faults)}"
    if (least := a.min_dynamic_context_parallel_size) != 1:
        ranks = a.data_ranks * a.context_ranks
        if least != ranks and (least < 1 or ranks % least or least.bit_count() > 1):
            yield f"--min-dynamic-context-parallel-size {least} is no group size for {ranks} ranks"


@flag_rule(
    "ARG213",
    "Remove the conflicting flag, or add the missing one.",
    f"{_GTP} --ddp-average-in-collective",
    since="0.19",
)
def weight_sharding_conflict(a: Arguments) -> Messages:
    """With extra weight shards (GTP), weights are gathered in the precision in which they are
    kept, and gradients are summed, not averaged."""
    if not a.uses_gtp:
        return
    flags = a.flags_set("ddp_average_in_collective")
    if a.ckpt_format not in ("torch", "torch_dist"):
        flags.append(f"--ckpt-format {a.ckpt_format}")
    if a.dist_ckpt_optim_fully_reshardable:
        flags += a.flags_set("distrib_optim_fully_reshardable_mem_efficient")
    if a.flags_set("gtp_remat_nccl_ub", "gtp_expert_remat_nccl_ub"):
        flags += a.flags_set("disable_symmetric_registration")
    if flags:
        yield f"extra weight shards do not work with {listed(flags)}"
    if a.fp4 and not a.fp4_param_gather:
        yield "extra weight shards in FP4 need --fp4-param-gather"
    flags = a.table.rows(_MXFP8_SHARDS_NEED)
    if a.fp8_recipe == "mxfp8" and not all(getattr(a, a.table.flags[f].dest) for f in flags):
        yield f"extra weight shards in MXFP8 need {listed(flags)}"
    variable = "CUDA_GRAPHS_USE_NODE_PRIORITY"
    if (
        a.graph_impl != "none"
        and a.target.capability >= (10, 0)
        and a.target.variable(variable) != "1"
    ):
        yield f"extra weight shards in CUDA graphs need {variable}=1 on this GPU"


@flag_rule(
    "ARG214",
    "Remove the conflicting flag, or --tensor-parallel-num-sequence-shards.",
    f"{_GTP} --tensor-parallel-num-sequence-shards 2 --use-tp-pp-dp-mapping --bf16",
    since="0.20",
)
def sequence_sharding_conflict(a: Arguments) -> Messages:
    """Sequence shards beyond TP join ranks in a way that only Megatron's DDP, its default rank
    order and its default checkpoint format know."""
    if sequence_shards(a) > 1 and (
        flags := a.fsdp + a.flags_set("use_tp_pp_dp_mapping", "ckpt_format")
    ):
        yield f"extra sequence shards do not work with {listed(flags)}"


@flag_rule("ARG215", "Raise --context-parallel-size, or remove the flag.", "--cp-comm-type a2a+p2p")
def hierarchy_without_context_parallelism(a: Arguments) -> Messages:
    """The command line wants the levels of this exchange even where there is one context rank."""
    unsplit = a.context_ranks == 1 and a.hierarchical_context_parallel_sizes is None
    if unsplit and "a2a+p2p" in (a.cp_comm_type or ()):
        yield "--cp-comm-type a2a+p2p is given without --hierarchical-context-parallel-sizes"
