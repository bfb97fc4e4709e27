"""A registered layer under the real Megatron-FSDP, which shards its weights over gloo."""

from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh

from tests.megatron_experts import stand_ins
from tests.megatron_experts.layers import (
    assert_same,
    build,
    is_fused,
    megatron_config,
    megatron_state,
    step,
)
from tests.megatron_experts.training import AsIfOnCuda


class _WithTheCpuAsCurrentGpu(AsIfOnCuda):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device and args == ("cuda:cpu",):
            return torch.device("cpu")
        return super().__torch_function__(function, types, args, kwargs)


def trains_under_fsdp(grouped, unit):
    """`unit` names the class whose weights are gathered and released together."""
    with (
        megatron_state(),
        stand_ins.imported(),
        _WithTheCpuAsCurrentGpu(),
        mock.patch(
            "torch.distributed._make_nccl_premul_sum", return_value=torch.distributed.ReduceOp.SUM
        ),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
    ):
        own, ours = (_two_micro_batches(grouped, unit, fused) for fused in (False, True))
    assert any("experts" in name for name in own)
    assert_same(ours, own)


def _two_micro_batches(grouped, unit, fused):
    from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard_model

    config = megatron_config(gradient_accumulation_fusion=grouped and fused)
    layer = build(config, fused, spec=stand_ins.grouped_spec() if grouped else None)
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    model = fully_shard_model(
        torch.nn.Sequential(layer),
        device_mesh=mesh,
        expt_device_mesh=mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[next(type(m) for m in layer.modules() if type(m).__name__ == unit)],
        device=torch.device("cpu"),
    )
    model.config = config
    results = [step(model, seed) for seed in (0, 1)]
    assert is_fused(layer) == fused
    shards = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return results[1] | {
        name: each.to_local() for name, each in shards.items() if each.to_local().numel()
    }
