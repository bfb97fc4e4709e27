"""Two and four gloo processes. Each world starts once and runs all its scenarios."""

import importlib.util
import os
from functools import partial

import pytest

from tests.layer import cases
from tests.layer import scenarios as run
from tests.layer.scenarios import spread
from tests.layer.worlds import run_in_world

LAYOUTS = {2: [(2, 1), (1, 2)], 4: [(4, 1), (2, 2), (2, 1), (1, 4)]}
FEATURES = {
    "plain latent": cases.UNGATED | cases.LATENT_NORM,
    "recomputed": cases.recompute("moe"),
    "offloaded": cases.offload("expert_fc1", "moe_act") | cases.recompute("moe_act"),
}
EP_ONLY_FEATURES = {
    "dropped, biases": cases.CAPACITY | {"add_bias_linear": True},
    "on the input": cases.FEATURES["probabilities on the input"],
}
INTERPRETED = importlib.util.find_spec("triton") and os.environ.get("TRITON_INTERPRET") == "1"


def dispatching(size):
    for ep, etp in LAYOUTS[size]:
        for kind in "allgather", "alltoall", "flex":
            layout, label = spread(ep, etp, kind), f"{kind} EP {ep} ETP {etp}"
            compare = partial(run.matches_one_process, layout=layout)
            yield f"{label}: deepseek", partial(compare, cases.DEEPSEEK)
            if size == 4 and (ep, etp) != (2, 2):  # the rest gains nothing from wider groups
                continue
            for name, edit in (FEATURES | (EP_ONLY_FEATURES if etp == 1 else {})).items():
                yield f"{label}: {name}", partial(compare, edit)
            yield f"{label}: no tokens at all", partial(compare, {}, lengths=[0] * size)
            yield f"{label}: idle experts", partial(run.one_rank_holds_every_chosen_expert, layout)
            yield (
                f"{label}: input without gradient",
                partial(run.an_empty_input_need_not_require_a_gradient, layout),
            )
            if INTERPRETED and size == ep == 2 and kind == "flex":
                yield f"{label}: triton", partial(compare, {}, backend="triton")


def training(size):
    for ep, etp in (*LAYOUTS[size], (1, 1)):
        layout, label = spread(ep, etp), f"EP {ep} ETP {etp}"
        for name in "DDP", "FSDP2":
            yield f"{label}: {name}", partial(run.data_parallel_training, layout, name == "FSDP2")
        yield f"{label}: global statistics", partial(run.global_statistics_cover_every_rank, layout)
    for ep, etp in LAYOUTS[size]:
        layout, label = spread(ep, etp), f"EP {ep} ETP {etp}"
        yield (
            f"{label}: initialization",
            partial(run.initialization_ignores_the_layout_and_other_ranks_seeds, layout),
        )
        yield f"{label}: own state", partial(run.a_ranks_own_megatron_state_loads, layout)


def adapters():
    for name, fsdp in ("DDP", False), ("FSDP2", True):
        yield f"adapters: {name}", partial(run.adapters_train_as_in_one_process, fsdp)
        for ep, etp in (2, 1), (2, 2):
            scenario = partial(run.every_ranks_adapters_are_checkpointed, spread(ep, etp), fsdp)
            yield f"adapters: {name}, checkpoint at EP {ep} ETP {etp}", scenario


def resharding():
    reshard = run.checkpoint_loads_at_other_sizes
    for saved, loaded in ((4, 1), (2, 1)), ((2, 2), (1, 1)), ((1, 1), (1, 4)), ((1, 2), (2, 2)):
        for fsdp in False, True:
            name = f"checkpoint {saved} to {loaded}" + " under FSDP2" * fsdp
            yield name, partial(reshard, cases.DEEPSEEK, spread(*saved), spread(*loaded), fsdp)
    yield (
        "checkpoint with biases",
        partial(reshard, {"add_bias_linear": True}, spread(2), spread(4)),
    )
    yield "checkpoint without gate", partial(reshard, cases.UNGATED, spread(2, 2), spread(4))


def by_name(*functions):
    return {function.__name__: function for function in functions}


ANY_SIZE = by_name(
    run.flex_sends_a_token_once_to_each_rank,
    run.quantiles_are_averaged_over_ranks_that_had_tokens,
    run.forced_skew_is_the_same_on_every_rank,
    run.misfits_raise_before_any_collective,
    run.wrappers_that_would_mix_experts_are_refused,
) | {
    "another rank's experts": partial(run.one_ranks_file_does_not_load_on_another, spread(2)),
    "another rank's slices": partial(run.one_ranks_file_does_not_load_on_another, spread(1, 2)),
    "optimizer": partial(run.the_optimizer_is_checkpointed_whole, spread(2), spread(1, 2)),
    "shared sequences: losses": partial(run.ranks_share_sequences, cases.EVERY_LOSS),
    "shared sequences: per token": partial(
        run.ranks_share_sequences, cases.FEATURES["per-token losses"]
    ),
    "shared sequences: quantiles": partial(run.ranks_share_sequences, cases.QUANTILES),
}
SCENARIOS = {size: dict([*dispatching(size), *training(size)]) | ANY_SIZE for size in LAYOUTS}
SCENARIOS[4] |= dict([*resharding(), *adapters()]) | by_name(
    run.groups_from_the_caller,
    run.pipeline_stages_keep_to_their_own_groups,
    run.optimizer_state_loads_at_other_sizes,
)


@pytest.mark.parametrize("size", SCENARIOS)
def test_world(size, tmp_path):
    tracebacks = run_in_world(size, SCENARIOS[size], tmp_path)
    failed = [f"--- {name}\n{text}" for name, text in tracebacks.items() if text]
    assert not failed, "\n".join(failed)
