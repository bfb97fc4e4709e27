"""Bring tokens to the ranks that hold their experts, and the results back.

Each stage wraps a `Compute` and is one itself. An id that is out of range means no expert.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from moeconf_kernels.layer.parallel.collectives import Transfer
from moeconf_kernels.layer.parallel.groups import Groups

Compute = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From rows [T, H], expert ids [T, K] and weights [T, K] to the weighted sum [T, H]."""


def dispatcher(kind: str, groups: Groups, experts: Compute, held: int) -> Compute:
    """Make this rank's `held` experts act as the whole layer's."""
    compute = experts
    if groups.ep is not None and kind != "alltoall":
        first = groups.ep.rank() * held
        compute = partial(_own_slots, compute, first, held)
    if groups.etp is not None:
        compute = partial(_gathered, compute, groups.etp)
    if groups.ep is None:
        return compute
    if kind == "allgather":
        return partial(_gathered, compute, groups.ep)
    return partial(_once_per_rank if kind == "flex" else _once_per_expert, compute, groups.ep, held)


def _gathered(
    compute: Compute, group: ProcessGroup, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Every rank sees every token, and the partial results are summed."""
    most = ids.new_full((1,), max(len(x), 1))
    dist.all_reduce(most, dist.ReduceOp.MAX, group)
    # Ranks with nothing to pad do so too: all must build the same autograd graph.
    filler = (0, 0, 0, int(most) - len(x))
    padded = F.pad(x, filler), F.pad(ids, filler, value=-1), F.pad(weights, filler)
    return Transfer.gather(group).run(compute, *padded)[: len(x)]


def _once_per_expert(
    compute: Compute, group: ProcessGroup, held: int, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """A copy of the token travels for each of its experts."""
    wanted = _owned_by_rank(ids, held, group)
    _, tokens, columns = wanted.nonzero(as_tuple=True)
    transfer = Transfer.exchange(group, wanted.sum(dim=(1, 2)))
    slot_ids, slot_weights = ids[tokens, columns, None] % held, weights[tokens, columns, None]
    return _on_copies(partial(transfer.run, compute), x, tokens, slot_ids, slot_weights)


def _once_per_rank(
    compute: Compute, group: ProcessGroup, held: int, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """One copy travels to each rank that has any of the token's experts, and one sum returns."""
    wanted = _owned_by_rank(ids, held, group).any(dim=2)
    _, tokens = wanted.nonzero(as_tuple=True)
    transfer = Transfer.exchange(group, wanted.sum(dim=1))
    token_weights = _Spread.apply(weights, tokens)
    return _on_copies(partial(transfer.run, compute), x, tokens, ids[tokens], token_weights)


def _own_slots(
    compute: Compute, first: int, held: int, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Keep the slots of this rank's experts. The experts would skip the others by themselves, but
    would set memory aside for them."""
    tokens, columns = ((ids >= first) & (ids < first + held)).nonzero(as_tuple=True)
    slot_ids, slot_weights = ids[tokens, columns, None] - first, weights[tokens, columns, None]
    return _on_copies(compute, x, tokens, slot_ids, slot_weights)


def _owned_by_rank(ids: Tensor, held: int, group: ProcessGroup) -> Tensor:
    """[ranks, T, K]: whether that rank holds the slot's expert."""
    ranks = torch.arange(group.size(), device=ids.device)
    return ids // held == ranks[:, None, None]


def _on_copies(compute: Compute, x: Tensor, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Compute on the rows `x[tokens]`, and sum each token's results."""
    results = compute(_Spread.apply(x, tokens), ids, weights)
    total: Tensor = _Collect.apply(results, tokens, len(x))
    return total


class _Spread(torch.autograd.Function):
    """`x[tokens]`, with a gradient that repeats bit for bit."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.count = len(x)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Collect.apply(grad, *ctx.saved_tensors, ctx.count), None


class _Collect(torch.autograd.Function):
    """The transpose of `_Spread`: for each of `count` tokens, the sum of its rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(tokens)
        upcast = rows.to(torch.promote_types(rows.dtype, torch.float32))
        total = upcast.new_zeros(count, rows.shape[1])
        # Each of the two adds in a fixed order on one kind of device only.
        if rows.is_cuda:
            return total.index_put_((tokens,), upcast, accumulate=True).to(rows.dtype)
        return total.index_add_(0, tokens, upcast).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Spread.apply(grad, *ctx.saved_tensors), None, None
