"""The process groups of one layer."""

import dataclasses
import functools
import math

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from moeconf import TransformerConfig

Group = ProcessGroup | None
"""None stands for this process alone."""

_EP, _ETP = "expert_model_parallel_size", "expert_tensor_parallel_size"


@dataclasses.dataclass(frozen=True)
class Groups:
    """Who holds what. Every rank has tokens of its own."""

    ep: Group = None
    """Ranks with different experts."""
    etp: Group = None
    """Ranks with different slices of the same experts."""
    replicas: Group = None
    """Ranks with the very same expert weights, where that is known."""
    sequence: Group = None
    """Ranks with different parts of the same sequences."""
    holders: tuple[ProcessGroup, ...] = ()
    """Reducing over each of these in turn reaches every rank that holds the layer."""
    ranks: int = 1
    """How many ranks that is."""

    @property
    def shards(self) -> int:
        """How many ranks share one copy of the experts."""
        return size_of(self.ep) * size_of(self.etp)

    def __deepcopy__(self, memo: object) -> "Groups":
        return self


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def rank_in(group: Group) -> int:
    return 0 if group is None else group.rank()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def find_groups(config: TransformerConfig, given: Groups) -> Groups:
    """Complete the caller's groups, or make them from the world. Their sizes are checked by now."""
    world = dist.group.WORLD if world_size() > 1 else None
    if world is None:
        return Groups()
    ep, etp, replicas = given.ep, given.etp, given.replicas
    if ep is None and etp is None:
        ep, etp, same_share = _split_world(world, *_sizes(config).values())
        replicas = replicas or same_share
    holders = (world,) if given.replicas is None else (etp, ep, replicas)
    return Groups(
        ep=_unless_alone(ep),
        etp=_unless_alone(etp),
        replicas=replicas,
        sequence=_unless_alone(given.sequence),
        holders=tuple(filter(None, map(_unless_alone, holders))),
        ranks=math.prod(map(size_of, holders)),
    )


def _sizes(config: TransformerConfig) -> dict[str, int]:
    return {_EP: config.expert_model_parallel_size, _ETP: config.expert_tensor_parallel_size or 1}


def _unless_alone(group: Group) -> Group:
    return group if size_of(group) > 1 else None


@functools.lru_cache(maxsize=8)  # the layers of a model share their communicators
def _split_world(world: ProcessGroup, ep: int, etp: int) -> tuple[Group, Group, Group]:
    """Lay the ranks out as Megatron does: ETP neighbours first, then EP, then replicas."""
    if ep * etp == 1:
        return None, None, world
    grid = torch.arange(world.size(), device="cpu").view(-1, ep, etp)

    def along(axis: int) -> Group:
        members = grid.movedim(axis, -1).flatten(0, 1).tolist()
        group: ProcessGroup = dist.new_subgroups_by_enumeration(members)[0]
        return group

    return along(1) if ep > 1 else None, along(2) if etp > 1 else None, along(0)
