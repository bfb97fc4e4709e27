"""Expert parallelism, expert tensor parallelism and distributed checkpoints, over gloo."""

import functools
import os

import pytest
import torch

import moeconf_kernels
from tests.layer.worlds import run_in_world
from tests.megatron_experts import stand_ins
from tests.megatron_experts.fsdp import trains_under_fsdp
from tests.megatron_experts.layers import (
    assert_same,
    build,
    gradients,
    in_ddp,
    is_fused,
    layer_with,
    megatron_config,
    megatron_state,
    pair,
    parameters_of,
    step,
)
from tests.megatron_experts.training import BF16, Run, assert_equal

EP = {"expert_model_parallel_size": 2}
OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 2000}
ETP = {"expert_tensor_parallel_size": 2}


def our_spec():
    return layer_with(moeconf_kernels.megatron.FusedExperts)


def trains_alike(sizes, **edit):
    with megatron_state(**sizes):
        own, ours = pair(**sizes, **edit)
        assert_same(step(ours), step(own))
        assert_same(gradients(ours), gradients(own))
        assert is_fused(ours)
        assert {each.allreduce for each in ours.experts.parameters()} == {not sizes}
        for layer in own, ours:
            layer.zero_grad()
            for parameter in layer.experts.parameters():
                parameter.allreduce = not sizes  # before 0.19, Megatron overlooks ETP
            ddp = in_ddp(layer, overlap_grad_reduce=True, bucket_size=2000)
            for seed in 1, 2:
                ddp.zero_grad_buffer()
                step(ddp, seed)
                ddp.finish_grad_sync()
        assert_same(gradients(ours, "main_grad"), gradients(own, "main_grad"))


def describe(sharded):
    """What a checkpoint would hold, whatever the model calls it."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import apply_factories

    apply_factories(sharded)
    facts = "key", "global_shape", "global_offset", "local_shape", "replica_id"
    return sorted(str([getattr(s, fact, None) for fact in facts]) for s in nested_values(sharded))


def sharded_state(layer, **metadata):
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return layer.sharded_state_dict("mlp.", ((0, 0, 1),), {"dp_cp_group": group} | metadata)


def shards_alike():
    for sizes in {}, EP, ETP:
        with megatron_state(**sizes):
            config = megatron_config(**sizes, add_bias_linear=sizes != ETP)
            layers = [build(config, False, spec=spec) for spec in (None, our_spec())]
            for singleton in False, True:
                own, ours = (sharded_state(x, singleton_local_shards=singleton) for x in layers)
                assert describe(ours) == describe(own)


def checkpoint_moves(saved_by_ours, saved_with, loaded_with):
    from megatron.core import dist_checkpointing

    os.makedirs(folder := f"checkpoint-{saved_by_ours}", exist_ok=True)
    with megatron_state(**saved_with):
        layer = build(
            megatron_config(**saved_with), False, 0, our_spec() if saved_by_ours else None
        )
        for index, parameter in enumerate(parameters_of(layer.experts).values()):
            parameter.data += 0.01 * (index + torch.distributed.get_rank())  # no two are alike
        expected = step(layer)
        dist_checkpointing.save(sharded_state(layer), folder)
    with megatron_state(**loaded_with):
        layer = build(
            megatron_config(**loaded_with), False, 1, None if saved_by_ours else our_spec()
        )
        state = dist_checkpointing.load(sharded_state(layer), folder, strict="raise_all")
        layer.load_state_dict({key.removeprefix("mlp."): value for key, value in state.items()})
        assert_same(step(layer), expected)


def optimizer_state_changes_order(sizes):
    """The ranks' shares end in the middle of a weight. Without a gate, the buckets end alike."""
    with megatron_state(**sizes):
        config = megatron_config(**sizes, **BF16, gated_linear_unit=bool(sizes))
        buckets = {} if sizes else OVERLAP
        grouped = Run(build(config, False, seed=0, spec=our_spec()), **buckets)
        sequential, again = (Run(build(config, False, seed), **buckets) for seed in (1, 2))
        grouped.train()
        grouped.save(f"buckets-{len(sizes)}")
        grouped.save(f"named-{len(sizes)}", "fully_reshardable")
        sequential.resume(f"buckets-{len(sizes)}")
        again.resume(f"named-{len(sizes)}", "fully_reshardable")
        assert_equal(sequential.optimizer_state(), again.optimizer_state())


def spec_of(grouped):
    return stand_ins.grouped_spec() if grouped else None


def resumes_both_ways(grouped, sizes):
    """An unregistered run is resumed by a registered one, and that by an unregistered one."""
    with megatron_state(**sizes), stand_ins.imported():
        config = megatron_config(**sizes, **BF16, gradient_accumulation_fusion=grouped)
        first, second, third = (
            Run(build(config, seed == 1, seed, spec_of(grouped)), **OVERLAP) for seed in range(3)
        )
        if grouped:
            first.layer.experts.linear_fc1.extra_state = torch.tensor([1, 2, 3], dtype=torch.uint8)
        first.train()
        for seed, (saver, loader) in enumerate([(first, second), (second, third)], 1):
            saver.save(folder := f"resume-{grouped}-{seed}")
            loader.resume(folder)
            assert_equal(loader.optimizer_state(), saver.optimizer_state())
            assert_same(loader.train(seed), saver.train(seed), torch.bfloat16)
            assert_same(parameters_of(loader.layer), parameters_of(saver.layer), torch.bfloat16)
        assert is_fused(second.layer)
        assert not grouped or third.layer.experts.linear_fc1.extra_state.tolist() == [1, 2, 3]


def trains_with_overlap(grouped, delay):
    """Each forward pass must wait for the other rank's share of the weights."""
    moved = []
    with megatron_state(), stand_ins.imported():
        for fused in False, True:
            config = megatron_config(**BF16, gradient_accumulation_fusion=grouped and fused)
            config.delay_wgrad_compute = delay and fused
            layer = build(config, fused, spec=spec_of(grouped))
            layer.router.requires_grad_(False)  # so that only the experts' own hooks gather
            run = Run(
                layer, **OVERLAP, overlap_param_gather=True, delay_wgrad_compute=delay and fused
            )
            before = run.optimizer_state()
            results = [run.train(seed) for seed in range(3)]
            after = run.optimizer_state()
            moved.append(results[-1] | {name: after[name] - before[name] for name in before})
            assert is_fused(layer) == fused
    assert_same(moved[1], moved[0], torch.bfloat16)


SCENARIOS = {
    "data parallel": functools.partial(trains_alike, {}),
    "EP 2": functools.partial(trains_alike, EP, add_bias_linear=True),
    "ETP 2": functools.partial(trains_alike, ETP),
    "keys and shards": shards_alike,
    "ours at EP 2 to Megatron's at EP 1": functools.partial(checkpoint_moves, True, EP, {}),
    "Megatron's at ETP 2 to ours at EP 2": functools.partial(checkpoint_moves, False, ETP, EP),
    "optimizer state, reordered": functools.partial(optimizer_state_changes_order, {}),
    "optimizer state, reordered at EP 2": functools.partial(optimizer_state_changes_order, EP),
    "resume, sequential": functools.partial(resumes_both_ways, False, {}),
    "resume, grouped at EP 2": functools.partial(resumes_both_ways, True, EP),
    "overlap_param_gather, sequential": functools.partial(trains_with_overlap, False, delay=False),
    "overlap_param_gather, grouped": functools.partial(trains_with_overlap, True, delay=False),
    "delayed weight gradients": functools.partial(trains_with_overlap, True, delay=True),
    "FSDP by layer, grouped": functools.partial(trains_under_fsdp, True, "MoELayer"),
    "FSDP by expert": functools.partial(trains_under_fsdp, False, "MLP"),
}


@pytest.fixture(scope="module")
def failures(megatron, tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("gloo exchanges rows only on the CPU")
    return run_in_world(2, SCENARIOS, tmp_path_factory.mktemp("world"))


@pytest.mark.triton
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(failures, scenario):
    assert not failures[scenario], failures[scenario]
