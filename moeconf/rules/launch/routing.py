"""The router: top-k, expert groups and load balancing."""

from collections.abc import Iterator
from typing import Final

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning
from moeconf.rules.edits import changes, near
from moeconf.rules.launch.examples import MOE

TOPK, GROUPS, GROUP_TOPK = "moe_router_topk", "moe_router_num_groups", "moe_router_group_topk"
BALANCING, WEIGHT = "moe_router_load_balancing_type", "moe_aux_loss_coeff"
AUX_LOSSES: Final = ("aux_loss", "seq_aux_loss", "global_aux_loss")
OWN_ROUTING = ("sinkhorn", "quantile_balancing")
"""The kinds of balancing that replace top-k routing, where the others add a loss to it."""


@launch_error(
    "RTR501",
    hint="Lower moe_router_topk, or add experts.",
    bad={**MOE, TOPK: 16},
    good={TOPK: 2},
    spoils=(TOPK,),
)
def topk_exceeds_experts(c: Subject) -> Problems:
    """The router picks different experts for a token, so it cannot pick more than there are."""
    experts = c.num_moe_experts
    # With hash layers, Megatron's constructor makes this check itself.
    if experts and c.moe_router_topk > experts and not c.moe_num_hash_layers:
        yield Problem(
            f"{TOPK} is {c.moe_router_topk}, but num_moe_experts is {experts}",
            (TOPK, "num_moe_experts"),
            fixes=[{TOPK: experts}, {TOPK: experts, "moe_router_pre_softmax": True}],
        )


def _grouping(c: Subject) -> tuple[int, int] | None:
    """The number of groups that a token may use, and the experts in each."""
    chosen = c.moe_router_group_topk
    if not chosen or c.moe_router_load_balancing_type in OWN_ROUTING:
        return None
    experts, groups = c.num_moe_experts, c.moe_router_num_groups
    if not experts or not groups or experts % groups or chosen > groups:
        return None  # other rules say why
    return chosen, experts // groups


def _overdrawn_groups(c: Subject, chosen: int, size: int, outcome: str) -> Problem:
    topk = c.moe_router_topk
    return Problem(
        f"{TOPK} is {topk}, but a token's groups hold only {chosen} x {size} = {chosen * size} "
        f"experts, {outcome}",
        (GROUP_TOPK, GROUPS, TOPK),
        fixes=_wider_groups(c, chosen, size),
    )


def _wider_groups(c: Subject, chosen: int, size: int) -> Iterator[Edit]:
    topk, experts = c.moe_router_topk, c.num_moe_experts or 0
    yield {GROUP_TOPK: -(-topk // size)}
    fewer = near(experts // size, lambda n: experts % n == 0 and experts // n * chosen >= topk)
    yield from ({GROUPS: groups} for groups in fewer)


def _weighs_masked_scores(c: Subject) -> bool:
    """Whether the minus infinity that masks other groups' scores would become a routing weight."""
    if c.moe_router_score_function == "softmax":
        return c.moe_router_pre_softmax
    return not c.moe_router_enable_expert_bias


@launch_error(
    "RTR502",
    hint="Let a token use more groups, or make the groups larger.",
    bad={**MOE, GROUPS: 8, GROUP_TOPK: 1},
    good={GROUPS: 4},
)
def groups_cannot_supply_topk(c: Subject) -> Problems:
    """A token takes its experts from its best groups, each scored by its best top-k // group top-k
    experts. Too small a group makes that scoring raise, or leaves a weight of minus infinity."""
    if grouping := _grouping(c):
        chosen, size = grouping
        if c.moe_router_topk // chosen > size:
            yield _overdrawn_groups(c, chosen, size, "so the first forward pass raises")
        elif c.moe_router_topk > chosen * size and _weighs_masked_scores(c):
            yield _overdrawn_groups(c, chosen, size, "so the routing weights are not finite")


@launch_warning(
    "RTR503",
    hint="Keep moe_router_topk between the number of chosen groups and the experts in them.",
    bad={**MOE, GROUPS: 8, GROUP_TOPK: 4},
    good={GROUP_TOPK: 2},
)
def groups_are_chosen_blindly(c: Subject) -> Problems:
    """With top-k below group top-k, groups are scored by their best zero experts: all tie, every
    token gets the same groups, and the other experts never train. With top-k just above what the
    groups hold, the rest is drawn from the groups that were ruled out."""
    if grouping := _grouping(c):
        (chosen, size), topk = grouping, c.moe_router_topk
        if topk < chosen != c.moe_router_num_groups:
            yield Problem(
                f"{TOPK} {topk} is below {GROUP_TOPK} {chosen}, so all tokens get the same groups",
                (GROUP_TOPK, TOPK),
                fixes=[{GROUP_TOPK: topk}],
            )
        elif topk > chosen * size and topk // chosen == size and not _weighs_masked_scores(c):
            yield _overdrawn_groups(c, chosen, size, "so the rest are picked blindly")


@launch_error(
    "RTR504",
    hint="Set moe_aux_loss_coeff: 0.0, or balance with an auxiliary loss instead.",
    bad={**MOE, BALANCING: "sinkhorn", WEIGHT: 0.01},
    fix={WEIGHT: 0.0},
)
def sinkhorn_has_no_aux_loss(c: Subject) -> Problems:
    """Sinkhorn routing balances by itself, and refuses a loss weight on its first forward pass."""
    sinkhorn = c.moe_router_load_balancing_type == "sinkhorn"
    if sinkhorn and c.moe_aux_loss_coeff != 0 and c.num_moe_experts:
        message = f"balancing is sinkhorn, but {WEIGHT} is {c.moe_aux_loss_coeff}"
        yield Problem(message, (WEIGHT, BALANCING))


@launch_error(
    "RTR505",
    hint="Give one number, or list as many balancing types as weights.",
    bad={**MOE, WEIGHT: [0.01, 0.001]},
    good={WEIGHT: 0.01},
)
def weights_are_listed_for_one_loss(c: Subject) -> Problems:
    """Weights are paired with balancing types only where both are lists. With a single type, the
    router compares the whole list with zero and raises."""
    weights = c.moe_aux_loss_coeff
    if not isinstance(weights, list):
        return
    if c.moe_router_load_balancing_type in AUX_LOSSES and c.num_moe_experts:
        yield Problem(
            f"{WEIGHT} is a list, but {BALANCING} is just {c.moe_router_load_balancing_type}",
            (WEIGHT, BALANCING),
            fixes=[{WEIGHT: weight} for weight in weights[:1]],
        )


@launch_error(
    "RTR506",
    hint="Turn that setting off, or balance another way.",
    bad={**MOE, BALANCING: "quantile_balancing", "moe_router_fusion": True},
    good={"moe_router_fusion": False},
)
def quantile_balancing_is_restricted(c: Subject) -> Problems:
    """Quantile balancing by micro-batch picks experts itself, unfused and without groups."""
    if c.moe_router_load_balancing_type != "quantile_balancing" or not c.num_moe_experts:
        return
    if c.moe_router_quantile_balancing_estimation_scope == "global_batch":
        return
    if c.moe_router_fusion:
        message = "quantile balancing cannot be used with moe_router_fusion"
        fixes = [{"moe_router_fusion": False}]
        yield Problem(message, ("moe_router_fusion", BALANCING), fixes=fixes)
    if c.moe_router_num_groups is not None or c.moe_router_group_topk is not None:
        ungrouped = changes(c, {GROUPS: None, GROUP_TOPK: None, f"{TOPK}_limited_devices": None})
        message = "quantile balancing cannot be used with expert groups"
        yield Problem(message, (GROUPS, GROUP_TOPK, BALANCING), fixes=[ungrouped])


@launch_warning(
    "RTR507",
    hint="Give the loss a weight, such as moe_aux_loss_coeff: 0.001, or set the type to none.",
    bad={**MOE, BALANCING: "seq_aux_loss"},
    good={WEIGHT: 0.001},
)
def chosen_balancing_is_not_applied(c: Subject) -> Problems:
    """A balancing loss applies only with a weight above zero, and the weight defaults to zero. In
    a list, only the first mention of each auxiliary loss is read."""
    kinds = c.moe_router_load_balancing_type
    if kinds == "aux_loss" or not c.num_moe_experts:  # the default says nothing about intent
        return
    weights = c.moe_aux_loss_coeff
    if kinds in AUX_LOSSES and weights == 0:
        yield Problem(f"balancing is {kinds}, but its weight is 0", (WEIGHT, BALANCING))
    elif isinstance(kinds, list) and isinstance(weights, list):
        if kind := next((k for k in OWN_ROUTING if k in kinds), None):
            hint = f"Set {BALANCING}: {kind}, not in a list."
            yield Problem(f"{kind} has no effect inside a list", (BALANCING,), hint)
        elif twice := next((k for k in AUX_LOSSES if kinds.count(k) > 1), None):
            hint = "List each loss once."
            yield Problem(f"only the first weight of {twice} is read", (BALANCING, WEIGHT), hint)
        elif unweighted := [
            k for k, w in zip(kinds, weights, strict=False) if k in AUX_LOSSES and not w
        ]:
            yield Problem(f"{unweighted[0]} is listed, but its weight is 0", (WEIGHT, BALANCING))


@launch_warning(
    "RTR508",
    hint="Turn it off for a real run, or ignore this rule in a benchmark.",
    bad={**MOE, "moe_router_force_load_balancing": True},
    good={"moe_router_force_load_balancing": False},
)
def routing_is_random(c: Subject) -> Problems:
    """These switches replace the router's scores with random ones, to measure speed. A model that
    trains with them learns no routing."""
    switches = {
        "moe_router_force_load_balancing": (c.moe_router_force_load_balancing, False),
        "moe_router_force_biased": (c.moe_router_force_biased is not None, None),
    }
    for name, (on, off) in switches.items():
        if on and c.num_moe_experts:
            yield Problem(f"{name} makes the routing random", (name,), fixes=[{name: off}])


@launch_warning(
    "RTR509",
    hint="Unset moe_expert_capacity_factor to drop nothing, or give it a value such as 1.25.",
    bad={**MOE, "moe_expert_capacity_factor": 0.0},
    fix={"moe_expert_capacity_factor": None},
)
def every_token_is_dropped(c: Subject) -> Problems:
    """A capacity factor of zero does not mean unlimited: it leaves room for no token."""
    if c.moe_expert_capacity_factor == 0 and c.num_moe_experts:
        yield "moe_expert_capacity_factor is 0, so no token reaches an expert"


@launch_warning(
    "RTR510",
    hint="Remove moe_token_dropping; moe_expert_capacity_factor is what drops tokens.",
    bad={**MOE, "moe_token_dropping": True},
    fix={"moe_token_dropping": False},
)
def token_dropping_flag_is_dead(c: Subject) -> Problems:
    """No code in Megatron reads this flag, so it bounds no expert's load."""
    if c.moe_token_dropping:
        yield "moe_token_dropping has no effect"
