"""Show a rank's expert weights to `torch.distributed.checkpoint` as parts of whole tensors.

It takes plain tensors of one name for copies of each other, and would keep one rank's experts.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moeconf_kernels.layer.parallel.collectives import all_gather
from moeconf_kernels.layer.parallel.share import INTERMEDIATE_DIM, Share

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def as_global(share: Share, name: str, local: Tensor) -> Tensor:
    """A DTensor of the whole layer's shape. `local` may be one itself, sharded by FSDP."""
    if share.groups.shards == 1:
        return local
    from torch.distributed.tensor import DTensor, Shard  # slow to import

    ep, etp = share.groups.ep, share.groups.etp
    axes: list[tuple[ProcessGroup, Any]] = [] if ep is None else [(ep, Shard(0))]
    if etp is not None:
        axes.append((etp, Shard(INTERMEDIATE_DIM[name])))
    shape = share.whole_shape(name, local)
    if isinstance(local, DTensor):
        if etp is not None and Shard(INTERMEDIATE_DIM[name]) in local.placements:
            raise ValueError(
                f"ETP splits dimension {INTERMEDIATE_DIM[name]} of {name}; shard another"
            )
        axes += zip(local.device_mesh.get_all_groups(), local.placements, strict=True)
        local = local.to_local()
    if etp is not None and share.halves(name) == 2:
        # A placement cannot say "some gate rows and some linear rows", so trade for a plain run.
        pieces = all_gather(local[None], etp).unflatten(2, (2, -1))
        local = pieces.movedim(0, 2).flatten(1, 3).chunk(etp.size(), dim=1)[etp.rank()].clone()
    return _part_of(shape, local, axes)


def _part_of(shape: tuple[int, ...], local: Tensor, axes: list[tuple[ProcessGroup, Any]]) -> Tensor:
    """Each axis is a group, and the tensor's placement on it."""
    from torch.distributed.tensor import DTensor

    whole = torch.empty(shape, device="meta")
    groups, placements = zip(*axes, strict=True)
    mesh = _mesh(list(groups), local.device.type)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def as_local(share: Share, name: str, value: Tensor, parameter: Tensor) -> Tensor:
    """Lay a tensor from `as_global`, or a plain whole one, out as `parameter`."""
    if share.groups.shards == 1 or value.shape != share.whole_shape(name, parameter):
        return value
    from torch.distributed.tensor import DTensor

    if not isinstance(value, DTensor):
        return share.etp_slice(name, value[share.experts])
    _require_own_part(share, name, value, parameter)
    local = value.to_local()
    if (etp := share.groups.etp) is not None and share.halves(name) == 2:
        local = share.etp_slice(name, all_gather(local[None], etp).movedim(0, 1).flatten(1, 2))
    return _like(parameter, local)


def in_a_row(share: Share, local: Tensor) -> Tensor:
    """A DTensor in which the rows of each rank's tensor follow those of the rank before."""
    from torch.distributed.tensor import DTensor, Shard

    shape, spread = _shape_of_row(share, local), filter(None, (share.groups.ep, share.groups.etp))
    axes: list[tuple[ProcessGroup, Any]] = [(group, Shard(0)) for group in spread]
    if isinstance(local, DTensor):
        axes += zip(local.device_mesh.get_all_groups(), local.placements, strict=True)
        local = local.to_local()
    return _part_of(shape, local, axes)


def out_of_the_row(share: Share, name: str, value: Tensor, parameter: Tensor) -> Tensor:
    """Lay a tensor from `in_a_row` out as `parameter`."""
    from torch.distributed.tensor import DTensor

    if not isinstance(value, DTensor) or value.shape != _shape_of_row(share, parameter):
        return value
    _require_own_part(share, name, value, parameter)
    return _like(parameter, value.to_local())


def _shape_of_row(share: Share, local: Tensor) -> tuple[int, ...]:
    return share.groups.shards * local.shape[0], *local.shape[1:]


def _like(parameter: Tensor, local: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    if not isinstance(parameter, DTensor):
        return local
    layout = parameter.device_mesh, parameter.placements
    return DTensor.from_local(local, *layout, shape=parameter.shape, stride=parameter.stride())


def _require_own_part(share: Share, name: str, value: Any, parameter: Any) -> None:
    """A DTensor that was pickled still holds the part of the rank that saved it."""
    spread = [group for group in (share.groups.ep, share.groups.etp) if group is not None]
    own = [(group.rank(), group.size()) for group in spread] + _position(parameter)
    if (held := _position(value)) != own:
        part = " and ".join(f"part {index + 1} of {size}" for index, size in held)
        raise ValueError(
            f"experts.{name} holds {part} of the experts, which is not this rank's. Each rank must "
            "load the file that it saved; torch.distributed.checkpoint saves all ranks' experts "
            "and loads them in any layout."
        )


def _position(tensor: Any) -> list[tuple[int, int]]:
    if (mesh := getattr(tensor, "device_mesh", None)) is None:
        return []
    return list(zip(mesh.get_coordinate() or (), mesh.shape, strict=False))


def _mesh(groups: list[ProcessGroup], device_type: str) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    # A rank knows its own line along each axis; the rest of the grid comes from its peers.
    grid: list[Any] = dist.get_process_group_ranks(groups[-1])
    for group in reversed(groups[:-1]):
        line, grid = grid, [None] * group.size()
        dist.all_gather_object(grid, line, group)
    names = tuple(f"experts{axis}" for axis in range(len(groups)))
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=names)
