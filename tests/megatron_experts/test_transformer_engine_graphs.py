"""Megatron's three ways to capture CUDA graphs, around the fused experts."""

import pytest
import torch

from tests.megatron_experts.with_transformer_engine import (
    SEQUENCE,
    TOLERANCE,
    assert_all_close,
    each_precision,
    in_new_process,
    make_job,
    make_tokens,
    master_weights,
    model_config,
    moved_since,
    one_rank,
)

pytestmark = pytest.mark.gpu
# Megatron captures its experts only if each has a fixed number of rows.
PADDED = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
SCOPES = {"local": [], "transformer_engine": ["attn", "moe"], "full_iteration": []}
EAGER_STEPS, REPLAYED_STEPS = 2, 3


def train_in_graphs(implementation, precision):
    from megatron.core import tensor_parallel
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
    from megatron.core.transformer.cuda_graphs import TECudaGraphHelper

    tensor_parallel.random.initialize_rng_tracker(use_te_rng_tracker=True)
    init_num_microbatches_calculator(
        0, global_batch_size=4, micro_batch_size=2, data_parallel_size=1
    )
    own = make_job(model_config("grouped", precision, **PADDED), fused=False)
    start, steps = master_weights(own), range(EAGER_STEPS + REPLAYED_STEPS)
    for number in steps:
        own.step(make_tokens(number))

    graphs = {"cuda_graph_impl": implementation, "cuda_graph_modules": SCOPES[implementation]}
    config = model_config("grouped", precision, use_te_rng_tracker=True, **PADDED, **graphs)
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())  # DDP's hooks must not be on the default stream
    ours = make_job(config, fused=True)
    if implementation == "full_iteration":
        ours.schedule = FullCudaGraphWrapper(ours.schedule, EAGER_STEPS)
    for number in steps:
        if implementation == "transformer_engine" and number == EAGER_STEPS:
            TECudaGraphHelper(
                [ours.model], config, SEQUENCE, 2, [ours.optimizer]
            ).create_cudagraphs()
        ours.step(make_tokens(number))
    assert_all_close(moved_since(start, ours), moved_since(start, own), 3 * TOLERANCE[precision])

    with torch.profiler.profile() as profile:
        ours.step(make_tokens(0))
    names = {event.name for event in profile.events()}
    assert any("GraphLaunch" in name for name in names)
    assert "_schedule_sorted" in names  # a kernel of ours
    assert not any("Experts" in name for name in names)  # its autograd function was only replayed


def in_a_world(folder, *arguments):
    for _ in one_rank(folder):
        train_in_graphs(*arguments)


@each_precision
@pytest.mark.parametrize("implementation", SCOPES)
def test_replayed_steps_train_as_transformer_engine_does(implementation, precision, tmp_path):
    """In a new process, since Megatron keeps its graphs, streams and generators in globals."""
    model_config("grouped", precision)  # may skip
    in_new_process(in_a_world, tmp_path, implementation, precision)
