"""Collectives over rows, and their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moeconf_kernels.layer.parallel.groups import Group

Move = Callable[[Tensor], Tensor]


def summed(tensor: Tensor, *groups: Group) -> Tensor:
    """The sum over the ranks of each group in turn. It has no gradient."""
    for group in groups:
        if group is not None:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor, group=group)
    return tensor


def all_gather(rows: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank's rows, in the order of the ranks. All must have as many."""
    gathered = rows.new_empty(group.size() * rows.shape[0], *rows.shape[1:])
    _collective("all_gather")(gathered, rows.contiguous(), group=group)
    return gathered


def reduce_scatter(rows: Tensor, group: ProcessGroup) -> Tensor:
    """This rank's part of the sum of all ranks' rows."""
    part = rows.new_empty(rows.shape[0] // group.size(), *rows.shape[1:])
    _collective("reduce_scatter")(part, rows.contiguous(), group=group)
    return part


def all_to_all(rows: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


def _collective(name: str) -> Callable[..., Any]:
    # torch 2.13 renames these two, and warns of the old names.
    old = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    function: Callable[..., Any] = getattr(dist, f"{name}_single", None) or getattr(dist, old[name])
    return function


class Transfer:
    """A way to move rows to other ranks, and its transpose, which brings results back."""

    def __init__(self, there: Move, back: Move) -> None:
        self.there, self.back = there, back

    @classmethod
    def gather(cls, group: ProcessGroup) -> "Transfer":
        return cls(partial(all_gather, group=group), partial(reduce_scatter, group=group))

    @classmethod
    def exchange(cls, group: ProcessGroup, counts: Tensor) -> "Transfer":
        """Send `counts[r]` consecutive rows to rank r."""
        one_each = [1] * group.size()
        arriving = all_to_all(counts, group, one_each, one_each)
        sent, received = torch.stack([counts, arriving]).tolist()
        return cls(
            partial(all_to_all, group=group, sent=sent, received=received),
            partial(all_to_all, group=group, sent=received, received=sent),
        )

    def run(
        self, compute: Callable[..., Tensor], x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Tensor:
        """Compute on the rows that arrive here, and return the results for those that left."""
        x, weights = _Moved.apply(self.there, self.back, x, weights)
        results = compute(x, self.there(expert_ids), weights)
        returned: Tensor = _Moved.apply(self.back, self.there, results)[0]
        return returned


class _Moved(torch.autograd.Function):
    """Moves all its tensors in one node, so that ranks agree on the collectives of the backward
    pass even where the input of one needs no gradient."""

    @staticmethod
    def forward(ctx: Any, move: Move, transpose: Move, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transpose = transpose
        return tuple(map(move, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(ctx.transpose, grads)
