"""Bugs that give a side loss, such as the router's, another weight than its coefficient says."""

from typing import Any

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.grids import batch_shards, micro_batches
from moeconf.model.layers import has_experts
from moeconf.model.own_layers import PACKED, is_replaced
from moeconf.model.trainer_stack import MASKS_PADDING
from moeconf.rules.bugs.declare import Evidence, known_bug, times
from moeconf.rules.declare import Problem, Problems
from moeconf.rules.edits import CP, TP
from moeconf.rules.launch.examples import DSA, MLA, MOE, TENSOR_PARALLEL
from moeconf.rules.launch.routing import AUX_LOSSES, BALANCING, WEIGHT

_ROUTER = "core/transformer/moe/router.py"
_PER_TOKEN, _Z_WEIGHT = "calculate_per_token_loss", "moe_z_loss_coeff"
_BALANCED: Edit = {**MOE, WEIGHT: 0.01}


def _balancing_losses(c: Subject) -> list[str]:
    """Those that have a weight."""
    kinds, weights = c.moe_router_load_balancing_type, c.moe_aux_loss_coeff
    pairs = zip(_as_list(kinds), _as_list(weights), strict=False)
    return [kind for kind, weight in pairs if weight and kind in AUX_LOSSES]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _sequence_shards(c: Subject) -> int:
    return c.tensor_model_parallel_size * c.context_parallel_size


def _misweighed(c: Subject, weights: list[str], factor: float) -> Problem:
    # Under CP, a loss that is not per token weighs the tokens of a sequence unevenly.
    fixes = [{_PER_TOKEN: False}] if c.context_parallel_size == 1 else []
    return Problem(
        f"with {_PER_TOKEN} and TP x CP = {_sequence_shards(c)}, the effect of "
        f"{' and '.join(weights)} is {times(factor)}",
        (*weights, _PER_TOKEN, TP, CP),
        fixes=fixes,
    )


@known_bug(
    "BUG201",
    f"set {_PER_TOKEN}: false, or multiply the coefficient by TP x CP and ignore BUG201.",
    Evidence(
        _ROUTER,
        {"0.16": 466, "0.17": 492, "0.18": 491, "0.19": 633},
        "NVIDIA/Megatron-LM/pull/5047",
    ),
    bad={**_BALANCED, **TENSOR_PARALLEL, _PER_TOKEN: True},
    good={_PER_TOKEN: False},
    until="0.18",
)
def router_losses_shrink_with_tp_and_cp(c: Subject) -> Problems:
    """With a per-token loss, the balancing losses and the z-loss are multiplied by one rank's
    tokens, and later divided by those of all ranks. A padding mask happens to put the balancing
    losses right."""
    if not c.calculate_per_token_loss or _sequence_shards(c) == 1 or not has_experts(c):
        return
    weights = [WEIGHT] if _balancing_losses(c) and MASKS_PADDING not in c.views else []
    if c.moe_z_loss_coeff:
        weights.append(_Z_WEIGHT)
    if weights:
        yield _misweighed(c, weights, 1 / _sequence_shards(c))


@known_bug(
    "BUG202",
    "use micro_batch_size: 1, or multiply the coefficient by that size and ignore BUG202.",
    Evidence(
        _ROUTER,
        {"0.16": 315, "0.17": 325, "0.18": 326, "0.19": 447},
        "NVIDIA/Megatron-LM/pull/5798",
    ),
    bad={**_BALANCED, BALANCING: "seq_aux_loss", _PER_TOKEN: True, "micro_batch_size": 2},
    fix={"micro_batch_size": 1},
    until="0.18",
)
def sequence_loss_shrinks_with_the_micro_batch(c: Subject) -> Problems:
    """With a per-token loss, `seq_aux_loss` is multiplied by the tokens of one sequence, and not by
    those of the micro-batch. Packed samples count as one sequence, and escape."""
    if not c.calculate_per_token_loss or PACKED in c.views:
        return
    if "seq_aux_loss" in _balancing_losses(c) and has_experts(c):
        size = c.micro_batch_size or 1
        if size > 1:
            yield Problem(
                f"with {_PER_TOKEN} and micro_batch_size {size}, the effect of seq_aux_loss is "
                + times(1 / size),
                ("micro_batch_size", WEIGHT, _PER_TOKEN),
            )


@known_bug(
    "BUG203",
    f"set {_PER_TOKEN}: false, or divide the coefficient by TP x CP and ignore BUG203.",
    Evidence(
        "core/transformer/moe/moe_utils.py",
        {"0.19": 262, "0.20": 279},
        "NVIDIA/Megatron-LM/issues/7452",
    ),
    bad="a trainer that masks padding, with a balancing loss, a per-token loss and TP 2",
    scope=MASKS_PADDING,
    since="0.19",
    until="0.19",
)
def masked_balancing_losses_grow_with_tp_and_cp(c: Subject) -> Problems:
    """Under a padding mask, an all-reduce overwrites a rank's own count of tokens with that of all
    TP and CP ranks. With a per-token loss, the count is then multiplied by their number again."""
    if not c.calculate_per_token_loss or _sequence_shards(c) == 1:
        return
    if _balancing_losses(c) and has_experts(c):
        yield _misweighed(c, [WEIGHT], _sequence_shards(c))


@known_bug(
    "BUG204",
    "multiply the coefficient by the data-parallel size and ignore BUG204, or use aux_loss.",
    Evidence(
        _ROUTER,
        {"0.16": 370, "0.17": 380, "0.18": 381, "0.19": 504, "0.20": 639, "0.21": 743},
        "NVIDIA/Megatron-LM/pull/3769",
    ),
    bad={**_BALANCED, BALANCING: "global_aux_loss"},
    good={BALANCING: "aux_loss"},
    env={"gpus": 8},
)
def global_loss_shrinks_with_dp(c: Subject) -> Problems:
    """Each data-parallel rank computes its share of `global_aux_loss`. The shares should be added,
    but their gradients are averaged, so the loss grows weaker with each replica."""
    if "global_aux_loss" not in _balancing_losses(c) or not has_experts(c):
        return
    # Under a mask, older releases count all ranks' tokens by accident, which makes up for it.
    if MASKS_PADDING in c.views and c.calculate_per_token_loss:
        return
    if (replicas := batch_shards(c, c.gpus)) > 1:
        yield Problem(
            f"with {replicas} data-parallel ranks, the effect of global_aux_loss is "
            + times(1 / replicas),
            (BALANCING, WEIGHT),
        )


@known_bug(
    "BUG205",
    "make up for the factor in the coefficient, and ignore BUG205.",
    Evidence(
        "core/pipeline_parallel/schedules.py",
        {"0.18": 229, "0.19": 290},
        "NVIDIA/Megatron-LM/pull/4070",
    ),
    bad={**MLA, **DSA, "dsa_indexer_loss_coeff": 0.01}
    | {"micro_batch_size": 1, "global_batch_size": 32},
    good={"global_batch_size": 8},
    env={"gpus": 8},
    since="0.18",  # before that, Megatron's own specs cannot build the layer
    until="0.18",
)
def indexer_loss_is_not_scaled(c: Subject) -> Problems:
    """The loss that trains the indexer of sparse attention is added up over the micro-batches,
    where the other losses are averaged, and so swells the gradient norm. With a per-token loss, it
    is divided by its tokens twice instead."""
    if c.experimental_attention_variant != "dsa" or not c.dsa_indexer_loss_coeff:
        return
    if is_replaced(c, "attention"):
        return
    if c.calculate_per_token_loss:
        yield Problem(
            f"with {_PER_TOKEN}, the effect of dsa_indexer_loss_coeff is too small by the number "
            "of tokens in a micro-batch",
            ("dsa_indexer_loss_coeff", _PER_TOKEN),
        )
    elif (count := micro_batches(c, c.gpus) or 1) > 1:
        yield Problem(
            f"with {count} micro-batches, the effect of dsa_indexer_loss_coeff is {times(count)}",
            ("dsa_indexer_loss_coeff", "global_batch_size", "micro_batch_size"),
        )
