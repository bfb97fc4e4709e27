"""Stop data-parallel wrappers that would take different ranks' experts for copies of each other."""

import functools
from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moeconf_kernels.layer.parallel.groups import Groups
from moeconf_kernels.layer.parallel.share import Share

_DDP = (
    "DDP would overwrite each rank's experts with those of rank 0. Wrap the model as "
    "DistributedDataParallel(exclude_experts_from_ddp(model)), and call "
    "average_expert_gradients(model) before each optimizer step."
)
_FSDP = (
    "FSDP would piece together the experts of different ranks. First call "
    "fully_shard(layer.experts, mesh=DeviceMesh.from_group(layer.groups.replicas, device_type)) "
    "for each MoE layer."
)


@functools.cache
def guard_ddp() -> None:
    """DDP takes in its module before it broadcasts any weight."""
    register_module_module_registration_hook(_check_ddp)


def _check_ddp(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(wrapper, DistributedDataParallel) or model is None:
        return
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    for prefix, module in model.named_modules():
        share = vars(module).get("share")
        if isinstance(share, Share) and _hold_other_experts(share.groups, ranks):
            names = {name for name, _ in module.named_parameters(prefix, recurse=False)}
            if not names <= wrapper.parameters_to_ignore:
                raise RuntimeError(_DDP)


def check_sharding(groups: Groups, parameter: object) -> None:
    mesh = getattr(parameter, "device_mesh", None)
    if mesh is not None and _hold_other_experts(groups, mesh.mesh.flatten().tolist()):
        raise RuntimeError(_FSDP)


def _hold_other_experts(groups: Groups, ranks: Iterable[int]) -> bool:
    others = set(ranks) - {dist.get_rank()}
    peers = (dist.get_process_group_ranks(group) for group in (groups.ep, groups.etp) if group)
    return not all(others.isdisjoint(line) for line in peers)
