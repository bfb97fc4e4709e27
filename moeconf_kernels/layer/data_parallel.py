"""Data parallelism around layers whose experts are spread over ranks."""

from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moeconf_kernels.layer.experts import Experts
from moeconf_kernels.layer.parallel.groups import Groups, size_of
from moeconf_kernels.layer.state.adapters import Adapters

Model = TypeVar("Model", bound=nn.Module)


def exclude_experts_from_ddp(model: Model) -> Model:
    """Keep DDP, which must wrap `model` next, from treating each rank's experts as one set.

    DDP would also have given all replicas the same adapters, so that is done here. With adapters,
    all ranks call this together.
    """
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, experts, groups in _spread_experts(model):
        ignored.update(name for name, _ in experts.named_parameters(prefix))
        if size_of(groups.replicas) > 1:
            for _, parameter in Adapters(experts).named_parameters():
                dist.broadcast(parameter.detach(), group=groups.replicas, group_src=0)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(ignored))
    return model


def average_expert_gradients(model: nn.Module) -> None:
    """Make the experts' gradients means over all ranks, as DDP and FSDP2 make the others.

    Call it once, after the last backward pass of a step. An expert's gradient already sums over
    the ranks that send it tokens, so it is divided by their number and averaged over its replicas.
    """
    from torch.distributed.tensor import DTensor  # slow to import

    for _, experts, groups in _spread_experts(model):
        for parameter in experts.parameters():
            if (grad := parameter.grad) is None:
                continue
            if isinstance(grad, DTensor) or groups.ranks == groups.shards:
                grad /= groups.shards  # FSDP2 has averaged over the replicas, or there are none
            elif groups.replicas is not None:
                dist.all_reduce(grad.div_(groups.ranks), group=groups.replicas)
            else:
                raise ValueError(
                    f"{groups.ranks} ranks hold experts that are spread over {groups.shards}; "
                    "pass replica_group to build_moe_layer to say which of them hold the same ones"
                )


def _spread_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module, Groups]]:
    """Each set of experts inside PEFT's wrappers, if any: their adapters are one rank's too."""
    for name, module in model.named_modules():
        if isinstance(module, Experts) and module.share.groups.shards > 1:
            while name.endswith(".base_layer"):
                name = name.removesuffix(".base_layer")
            yield name, model.get_submodule(name), module.share.groups
