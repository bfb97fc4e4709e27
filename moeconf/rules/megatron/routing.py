"""The router and expert capacity."""

from moeconf.config.derive.parallelism import layout_of
from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.edits import dividing
from moeconf.rules.megatron.balancing import balances_by
from moeconf.rules.megatron.examples import (
    EP2,
    MOE,
    PP2,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    needs,
)

_HASH = MOE | {"moe_num_hash_layers": 2, "hash_moe_vocab_size": 32000}


@megatron_error(
    "RTR001",
    hint="Set moe_router_pre_softmax: true.",
    bad=MOE | {"moe_router_topk": 1},
    fix={"moe_router_pre_softmax": True},
)
def top1_needs_pre_softmax(c: Subject) -> Problems:
    """A softmax over one chosen expert is always 1, so the router would get no gradient. Sinkhorn
    routing weighs its choice another way."""
    if (
        c.moe_router_topk == 1
        and c.moe_router_score_function == "softmax"
        and not c.moe_router_pre_softmax
        and c.moe_router_load_balancing_type != "sinkhorn"
    ):
        yield "moe_router_topk=1 with softmax scores needs moe_router_pre_softmax to be true"


@megatron_error(
    "RTR002",
    hint="Make moe_aux_loss_coeff a list as long as moe_router_load_balancing_type.",
    bad=MOE
    | {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"], "moe_aux_loss_coeff": 0.01},
    good={"moe_aux_loss_coeff": [0.01, 0.001]},
    spoils=("moe_aux_loss_coeff",),
)
def one_weight_per_balancing_loss(c: Subject) -> Problems:
    """Balancing types and their weights are paired by position."""
    if isinstance(kinds := c.moe_router_load_balancing_type, list):
        weights = c.moe_aux_loss_coeff
        if not isinstance(weights, list) or len(weights) != len(kinds):
            yield Problem(
                f"moe_router_load_balancing_type lists {len(kinds)}, but moe_aux_loss_coeff "
                f"is {show(weights)}",
                fixes=[]
                if isinstance(weights, list)
                else [{"moe_aux_loss_coeff": [weights] * len(kinds)}],
            )


@megatron_error(
    "RTR003",
    hint="Set moe_router_score_function: sigmoid, or moe_router_enable_expert_bias: false.",
    bad=MOE | {"moe_router_enable_expert_bias": True},
    good={"moe_router_score_function": "sigmoid"},
)
def expert_bias_needs_independent_scores(c: Subject) -> Problems:
    """The balancing bias is added to scores that stand alone; softmax scores depend on each
    other."""
    if c.moe_router_enable_expert_bias:
        yield from needs(
            c,
            "moe_router_enable_expert_bias",
            moe_router_score_function=("sigmoid", "sqrtsoftplus"),
        )


@megatron_warning(
    "RTR004",
    hint="Set moe_router_dtype: fp32.",
    bad=MOE | {"num_moe_experts": 32},
    fix={"moe_router_dtype": "fp32"},
)
def many_experts_need_precise_routing(c: Subject) -> Problems:
    """Among 32 or more experts, scores lie so close together that 16-bit rounding changes which are
    picked."""
    if c.moe_router_dtype is None and c.num_moe_experts is not None and c.num_moe_experts >= 32:
        yield f"{c.num_moe_experts} experts are routed without moe_router_dtype"


@megatron_error(
    "RTR005",
    hint="Set moe_router_num_groups and num_moe_experts, or unset moe_router_group_topk.",
    bad=MOE | {"moe_router_group_topk": 2},
    good={"moe_router_num_groups": 4},
    spoils=("moe_router_group_topk",),
)
def group_routing_needs_groups(c: Subject) -> Problems:
    """Group-limited routing picks among groups of experts, so there must be both."""
    if c.given.moe_router_group_topk:
        if c.moe_router_num_groups == 0:
            yield "moe_router_group_topk is set, but moe_router_num_groups is 0"
        else:
            yield from needs(
                c, "moe_router_group_topk", moe_router_num_groups=SET, num_moe_experts=SET
            )


@megatron_error(
    "RTR006",
    hint="Pick a moe_router_num_groups that divides num_moe_experts.",
    bad=MOE | {"moe_router_group_topk": 2, "moe_router_num_groups": 3},
    good={"moe_router_num_groups": 4},
    spoils=("moe_router_num_groups",),
    topic="sizes",
)
def groups_divide_experts(c: Subject) -> Problems:
    """Routing groups are of equal size."""
    if c.given.moe_router_group_topk:
        groups, experts = c.moe_router_num_groups, c.num_moe_experts
        if groups and experts and experts % groups:
            yield Problem(
                f"{experts} experts do not divide into moe_router_num_groups={groups}",
                ("moe_router_num_groups", "num_moe_experts", "moe_router_group_topk"),
                fixes=dividing(c, "moe_router_num_groups", experts),
            )


@megatron_error(
    "RTR007",
    hint="Lower moe_router_group_topk to at most moe_router_num_groups.",
    bad=MOE | {"moe_router_group_topk": 4, "moe_router_num_groups": 2},
    good={"moe_router_group_topk": 2},
    spoils=("moe_router_group_topk",),
)
def chosen_groups_exist(c: Subject) -> Problems:
    """A token cannot pick more groups than there are."""
    if (
        (chosen := c.given.moe_router_group_topk)
        and (groups := c.moe_router_num_groups)
        and chosen > groups
    ):
        message = f"moe_router_group_topk={chosen} is above moe_router_num_groups={groups}"
        yield Problem(message, fixes=[{"moe_router_group_topk": groups}])


@megatron_error(
    "RTR008",
    hint="Unset moe_expert_capacity_factor, or balance with a loss.",
    bad=MOE | {"moe_expert_capacity_factor": 1.0, "moe_router_load_balancing_type": "sinkhorn"},
    good={"moe_expert_capacity_factor": None},
    until="0.20",
)
def capacity_suits_balancing(c: Subject) -> Problems:
    """Dropping tokens would undo the even assignment that Sinkhorn and quantile balancing compute.
    Megatron checks this even for a negative factor."""
    if c.given.moe_expert_capacity_factor is not None and balances_by(
        c, "sinkhorn", "quantile_balancing"
    ):
        yield clash(c.given, "moe_expert_capacity_factor", "moe_router_load_balancing_type")


@megatron_error(
    "RTR009",
    hint="Set a positive moe_expert_capacity_factor, or moe_pad_expert_input_to_capacity: false.",
    bad=MOE | {"moe_pad_expert_input_to_capacity": True},
    good={"moe_expert_capacity_factor": 1.0},
)
def padding_needs_a_capacity(c: Subject) -> Problems:
    """Expert inputs are padded up to the capacity, which an unset or negative factor leaves
    unlimited."""
    if c.moe_pad_expert_input_to_capacity:
        yield from needs(c, "moe_pad_expert_input_to_capacity", moe_expert_capacity_factor=SET)


@megatron_error(
    "RTR010",
    hint="Set fp8 or fp4, or turn the padding off.",
    bad=EP2 | {"moe_router_padding_for_quantization": True},
    good={"fp8": "hybrid"},
)
def router_padding_needs_quantization(c: Subject) -> Problems:
    """Routing is padded so that token counts suit FP8 and FP4 GEMMs."""
    if c.moe_router_padding_for_quantization and c.fp8 is None and c.fp4 is None:
        name = _padding_field(c)
        yield Problem(f"{name} is on, but neither fp8 nor fp4 is set", fixes=[{name: False}])


@megatron_error(
    "RTR011",
    hint="Set moe_token_dispatcher_type: alltoall, or turn the padding off.",
    bad=MOE | {"moe_router_padding_for_quantization": True, "fp8": "hybrid"},
    good={"moe_token_dispatcher_type": "alltoall"},
)
def router_padding_excludes_allgather(c: Subject) -> Problems:
    """The allgather dispatcher does not pad its routing."""
    if c.moe_router_padding_for_quantization:
        yield from needs(c.given, _padding_field(c), moe_token_dispatcher_type=("alltoall", "flex"))


def _padding_field(c: Subject) -> str:
    old = c.given.moe_router_padding_for_fp8
    return "moe_router_padding_for_fp8" if old else "moe_router_padding_for_quantization"


@megatron_error(
    "RTR012",
    hint="Set hash_moe_vocab_size and num_moe_experts.",
    bad=MOE | {"moe_num_hash_layers": 2},
    good={"hash_moe_vocab_size": 32000},
)
def hash_routing_needs_its_table(c: Subject) -> Problems:
    """Hash layers look experts up in a table with a row for each token id."""
    if c.moe_num_hash_layers > 0:
        yield from needs(c, "moe_num_hash_layers", hash_moe_vocab_size=SET, num_moe_experts=SET)


@megatron_error(
    "RTR013",
    hint="Lower moe_router_topk to at most num_moe_experts.",
    bad=_HASH | {"moe_router_topk": 9},
    good={"moe_router_topk": 2},
    spoils=("moe_router_topk",),
)
def hash_routing_picks_distinct_experts(c: Subject) -> Problems:
    """Each row of the hash table names moe_router_topk different experts."""
    if c.moe_num_hash_layers > 0 and c.num_moe_experts and c.moe_router_topk > c.num_moe_experts:
        yield (f"moe_router_topk={c.moe_router_topk} is above num_moe_experts={c.num_moe_experts}")


@megatron_error(
    "RTR014",
    hint="Give a pipeline_model_parallel_layout whose first stage has at least "
    "moe_num_hash_layers decoder layers.",
    bad=_HASH | PP2,
    good={"pipeline_model_parallel_layout": "Et*4|t*4L"},
)
def hash_layers_sit_with_the_embedding(c: Subject) -> Problems:
    """Token ids exist only on the stage that holds the embedding, so a layout must show that the
    hash layers are there too."""
    if c.moe_num_hash_layers > 0 and c.pipeline_model_parallel_size > 1 and not c.is_hybrid_model:
        if (layout := layout_of(c)) is None:
            yield from needs(
                c,
                "moe_num_hash_layers",
                "pipeline_model_parallel_size",
                pipeline_model_parallel_layout=SET,
            )
        elif (first := layout.stages[0].count("t")) < c.moe_num_hash_layers:
            yield (
                f"moe_num_hash_layers is {c.moe_num_hash_layers}, but the layout's first "
                f"stage has {first} decoder layers"
            )
