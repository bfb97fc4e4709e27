"""The process groups of one layer."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from moeconf import Diagnostic, TransformerConfig
from moeconf.rules.layer import RANKS_DO_NOT_FIT
from moeconf_kernels.layer.findings import finding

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


def fitted_sizes(config: TransformerConfig, processes: int) -> dict[str, int]:
    """The largest EP and ETP sizes that divide the config's and fit so many processes."""
    ep = math.gcd(config.expert_model_parallel_size, processes, config.num_moe_experts or 1)
    etp = math.gcd(_sizes(config)[_ETP], processes // ep, config.moe_ffn_hidden_size or 1)
    return {_EP: ep, _ETP: etp}


def find_groups(config: TransformerConfig, given: Groups) -> Groups:
    """Complete the caller's groups, or make them from the world. `misfits` comes first."""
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


def misfits(config: TransformerConfig, given: Groups) -> Iterator[Diagnostic]:
    """Where the config disagrees with the processes. Each rank can tell by itself."""
    sizes, processes = _sizes(config), world_size()
    fitted = fitted_sizes(config, processes)
    for name, shared in (_EP, "num_moe_experts"), (_ETP, "moe_ffn_hidden_size"):
        if (total := getattr(config, shared)) % sizes[name]:
            message = f"{name} is {sizes[name]}, which does not divide {shared} ({total})"
            yield finding(RANKS_DO_NOT_FIT, message, [name, shared], config, fitted)
    if given.ep is None and given.etp is None:
        if processes % (needed := math.prod(sizes.values())):
            message = (
                f"{_EP} {sizes[_EP]} and {_ETP} {sizes[_ETP]} need a multiple of {needed} "
                f"processes, but the world size is {processes}"
            )
            yield finding(RANKS_DO_NOT_FIT, message, sizes, config, fitted)
        return
    for name, argument, group in (_EP, "ep_group", given.ep), (_ETP, "etp_group", given.etp):
        if size_of(group) != sizes[name]:
            found = "was not given" if group is None else f"has {group.size()} ranks"
            message = f"{name} is {sizes[name]}, but {argument} {found}"
            hint = f"Pass an {argument} of {sizes[name]} ranks, or change {name}."
            yield RANKS_DO_NOT_FIT.diagnostic(message, [name], hint)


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
