"""Megatron's own optimizers train our experts as they do its own."""

import pytest
import torch

from tests.megatron_experts.layers import (
    assert_same,
    in_ddp,
    one_rank,
    pair,
    parameters_of,
    step,
)
from tests.megatron_experts.training import BF16, AsIfOnCuda

pytestmark = pytest.mark.triton
SIZES = {"hidden_size": 64, "moe_ffn_hidden_size": 64}


def weights_moved_by_training(layer, distributed):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    layer.router.requires_grad_(False)
    before = {name: each.detach().float() for name, each in parameters_of(layer.experts).items()}
    shared = {"use_distributed_optimizer": distributed}
    ddp = in_ddp(layer, grad_reduce_in_fp32=True, **shared)
    # With so large an epsilon, a step is as long as its gradient and not only of the same sign.
    settings = OptimizerConfig(lr=10.0, adam_eps=1e3, weight_decay=0, clip_grad=0, **BF16, **shared)
    with AsIfOnCuda():
        optimizer = get_megatron_optimizer(settings, [ddp])
    for first in 0, 2:
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        step(ddp, first), step(ddp, first + 1)
        ddp.finish_grad_sync()
        with AsIfOnCuda():
            optimizer.step()
    return {name: each - before[name] for name, each in parameters_of(layer.experts).items()}


@pytest.mark.parametrize("distributed", [False, True], ids=["plain", "distributed"])
def test_two_steps_of_two_micro_batches(megatron, tmp_path, distributed):
    with one_rank(tmp_path):
        own, ours = (weights_moved_by_training(x, distributed) for x in pair(**BF16, **SIZES))
    assert all(each.abs().mean() > 0.05 for each in own.values())
    assert_same(ours, own, torch.bfloat16)
