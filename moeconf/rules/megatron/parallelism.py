"""Tensor and expert parallelism, and weight sharding."""

from moeconf.config.subject import Subject
from moeconf.model.grids import sequence_shards
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.edits import TP, dividing, resized
from moeconf.rules.megatron.examples import (
    EP2,
    MOE,
    PACKING,
    TP2,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    multiple_of,
    needs,
)


@megatron_error(
    "PAR001",
    hint="Set sequence_parallel: false, or raise tensor_model_parallel_size.",
    bad={"sequence_parallel": True},
    fix={"sequence_parallel": False},
    scope="parallel",
    topic="feature",
)
def sequence_parallel_needs_tp(c: Subject) -> Problems:
    """Sequence parallelism splits activations over the tensor-parallel ranks, so there must be
    several."""
    if c.sequence_parallel and c.tensor_model_parallel_size == 1:
        yield "sequence_parallel is on, but tensor_model_parallel_size is 1"


@megatron_error(
    "PAR002",
    hint="Pick a tensor_model_parallel_size that divides num_attention_heads.",
    bad={"tensor_model_parallel_size": 3},
    good={"tensor_model_parallel_size": 2},
)
def heads_split_over_tp(c: Subject) -> Problems:
    """Each tensor-parallel rank computes the same number of whole attention heads."""
    tp, heads = c.tensor_model_parallel_size, c.num_attention_heads
    if heads % tp:
        message = f"{heads} attention heads do not divide over tensor_model_parallel_size={tp}"
        yield Problem(message, fixes=dividing(c, TP, heads))


@megatron_error(
    "PAR003",
    hint="Pick a tensor_model_parallel_size that divides num_query_groups, or is a multiple of it.",
    bad={
        "num_attention_heads": 24,
        "kv_channels": 64,
        "num_query_groups": 6,
        "tensor_model_parallel_size": 4,
    },
    good={"tensor_model_parallel_size": 2},
)
def query_groups_split_over_tp(c: Subject) -> Problems:
    """Either each tensor-parallel rank holds whole key and value heads, or each such head is shared
    by a whole number of ranks."""
    tp, groups, heads = c.tensor_model_parallel_size, c.num_query_groups, c.num_attention_heads
    # Heads that do not divide are a finding of their own.
    if groups % tp and tp % groups and heads % tp == 0 and heads % groups == 0:
        yield Problem(
            f"neither of num_query_groups={groups} and tensor_model_parallel_size={tp} "
            "divides the other",
            ("tensor_model_parallel_size", "num_query_groups"),
            fixes=resized(c, TP, lambda size: groups % size == 0 or size % groups == 0),
        )


@megatron_error(
    "PAR013",
    hint="Pick a num_query_groups that divides num_attention_heads.",
    bad={"num_query_groups": 3, "tensor_model_parallel_size": 2},
    good={"num_query_groups": 4},
    covers=("ATT012",),
    until="0.19",
)
def uneven_query_groups_split_over_tp(c: Subject) -> Problems:
    """Key and value heads that do not divide the query heads pass the constructor, unless they do
    not fit the tensor-parallel ranks either."""
    tp, groups, heads = c.tensor_model_parallel_size, c.num_query_groups, c.num_attention_heads
    if groups % tp and tp % groups and heads % groups:
        yield Problem(
            f"num_query_groups={groups} fits neither tensor_model_parallel_size={tp} nor "
            f"num_attention_heads={heads}",
            ("num_query_groups", "tensor_model_parallel_size", "num_attention_heads"),
        )


@megatron_error(
    "PAR004",
    hint="Set num_moe_experts, or expert_model_parallel_size: 1.",
    bad={"expert_model_parallel_size": 2},
    good={"expert_model_parallel_size": 1},
    spoils=("num_moe_experts",),
    topic="feature",
)
def expert_parallelism_needs_experts(c: Subject) -> Problems:
    """Expert parallelism deals experts out to ranks, and a dense model has none."""
    if c.expert_model_parallel_size > 1:
        yield from needs(c, "expert_model_parallel_size", num_moe_experts=SET)


@megatron_warning(
    "PAR005",
    hint="Set sequence_parallel: true.",
    bad=EP2 | {"tensor_model_parallel_size": 2},
    fix={"sequence_parallel": True},
    scope="parallel",
)
def ep_and_tp_without_sequence_parallel(c: Subject) -> Problems:
    """Without sequence parallelism every tensor-parallel rank holds the same tokens, and training
    an MoE layer that way is refused at the first step."""
    if (
        not c.sequence_parallel
        and c.tensor_model_parallel_size > 1
        and c.expert_model_parallel_size > 1
    ):
        yield "expert and tensor parallelism are both on, but sequence_parallel is off"


@megatron_error(
    "PAR006",
    hint="Use a multiple of tensor_model_parallel_size, or leave the count unset.",
    bad={"tensor_model_parallel_size": 2, "tensor_parallel_num_weight_shards": 3},
    good={"tensor_parallel_num_weight_shards": 4},
    scope="parallel",
)
def weight_shards_are_a_multiple_of_tp(c: Subject) -> Problems:
    """Generalized tensor parallelism cuts each TP shard further, so the total is a multiple of
    TP."""
    if c.tensor_parallel_num_weight_shards is not None:
        yield from multiple_of(c, "tensor_parallel_num_weight_shards", "tensor_model_parallel_size")


@megatron_error(
    "PAR007",
    hint="Use a multiple of expert_tensor_parallel_size, or leave the count unset.",
    bad=MOE | TP2 | {"expert_tensor_parallel_num_weight_shards": 3},
    good={"expert_tensor_parallel_num_weight_shards": 4},
    scope="parallel",
)
def expert_weight_shards_are_a_multiple_of_etp(c: Subject) -> Problems:
    """Expert weight sharding cuts each ETP shard further, so the total is a multiple of ETP, which
    is TP unless set."""
    if c.expert_tensor_parallel_num_weight_shards is not None:
        yield from multiple_of(
            c, "expert_tensor_parallel_num_weight_shards", "expert_tensor_parallel_size"
        )


@megatron_error(
    "PAR008",
    hint="Use a multiple of tensor_model_parallel_size, or leave the count unset.",
    bad=TP2 | {"tensor_parallel_num_sequence_shards": 1},
    good={"tensor_parallel_num_sequence_shards": 2},
    scope="parallel",
    spoils=("tensor_parallel_num_sequence_shards",),
)
def sequence_shards_are_a_multiple_of_tp(c: Subject) -> Problems:
    """Sequence parallelism already cuts the sequence TP ways; further cuts divide those pieces."""
    if c.tensor_parallel_num_sequence_shards is not None and c.sequence_parallel:
        yield from multiple_of(
            c, "tensor_parallel_num_sequence_shards", "tensor_model_parallel_size"
        )


@megatron_error(
    "PAR009",
    hint="Set sequence_parallel: true, or leave tensor_parallel_num_sequence_shards unset.",
    bad={
        "tensor_model_parallel_size": 2,
        "tensor_parallel_num_weight_shards": 4,
        "tensor_parallel_num_sequence_shards": 2,
    },
    good={"sequence_parallel": True},
    scope="parallel",
    spoils=("tensor_parallel_num_sequence_shards",),
    topic="feature",
)
def sequence_shards_need_sequence_parallel(c: Subject) -> Problems:
    """Ranks that share weights can split a sequence only after the TP ranks have split it."""
    if sequence_shards(c) > 1 and c.tensor_model_parallel_size > 1:
        yield from needs(
            c,
            "tensor_parallel_num_sequence_shards",
            "tensor_model_parallel_size",
            sequence_parallel=True,
        )


@megatron_error(
    "PAR010",
    hint="Raise tensor_parallel_num_weight_shards, or lower tensor_parallel_num_sequence_shards.",
    bad={"tensor_parallel_num_weight_shards": 2, "tensor_parallel_num_sequence_shards": 4},
    fix={"tensor_parallel_num_sequence_shards": None},
    scope="parallel",
)
def sequence_shards_divide_weight_shards(c: Subject) -> Problems:
    """The ranks that split a sequence beyond TP are taken from those that share a weight, in equal
    teams."""
    shards = sequence_shards(c)
    if shards > 1 and c.gtp_weight_remat_size % shards:
        yield Problem(
            f"{shards} sequence shards beyond TP do not divide the "
            f"{c.gtp_weight_remat_size} ranks that share each weight",
            (
                "tensor_parallel_num_sequence_shards",
                "tensor_parallel_num_weight_shards",
                "gtp_weight_remat_size",
            ),
        )


@megatron_error(
    "PAR011",
    hint="Leave tensor_parallel_num_sequence_shards unset, or turn packing off.",
    bad=PACKING
    | {
        "context_parallel_size": 2,
        "tensor_parallel_num_weight_shards": 2,
        "tensor_parallel_num_sequence_shards": 2,
    },
    good={"tensor_parallel_num_sequence_shards": None},
    scope="parallel",
    topic="feature",
)
def sequence_shards_exclude_packing(c: Subject) -> Problems:
    """The packing scheduler does not know that weight-sharing ranks split sequences too."""
    if c.sequence_packing_scheduler is not None and sequence_shards(c) > 1:
        yield clash(c, "tensor_parallel_num_sequence_shards", "sequence_packing_scheduler")


@megatron_error(
    "PAR012",
    hint="Set expert_tensor_parallel_size: 1, or add_bias_linear: false if the model has no "
    "biases.",
    bad=MOE | TP2 | {"add_bias_linear": True},
    good={"expert_tensor_parallel_size": 1},
    topic="feature",
)
def expert_bias_needs_whole_experts(c: Subject) -> Problems:
    """Megatron cannot add the bias of an expert that is split over ranks. Both causes are defaults:
    biases are on, and ETP follows TP."""
    if c.num_moe_experts is not None and c.add_bias_linear:
        yield from needs(c, "add_bias_linear", "num_moe_experts", expert_tensor_parallel_size=1)
