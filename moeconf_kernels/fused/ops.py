"""The `torch.library` operators, and their gradients.

An expert is split where its activation stands: `expand` is fc1 and `contract` is fc2. A caller's
own function can run between the two, and autograd frees the pre-activation half-way through the
backward pass. An activation goes by its key; None is no activation.
Whoever watches an operator sees its results, so their rows that have no expert are zeroed.

The kernels are imported on first use, so that this module loads without Triton.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.layout import empty_fc1_outputs, empty_like_weight
from moeconf_kernels.fused.routing import Routing, empty_routing

Gradients = tuple[Tensor | list[None] | None, ...]


@torch.library.custom_op("moeconf::sort_slots", mutates_args=())
def sort_slots(expert_ids: Tensor, experts: int) -> list[Tensor]:
    """The tables of a `Routing`."""
    from moeconf_kernels.fused import sort

    with torch.cuda.device_of(expert_ids):
        return list(sort.sort_slots(expert_ids, experts))


@sort_slots.register_fake
def _(expert_ids: Tensor, experts: int) -> list[Tensor]:
    return list(empty_routing(expert_ids, experts))


@torch.library.custom_op("moeconf::expand", mutates_args=())
def expand(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    tables: Sequence[Tensor],
    activation: str | None,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """The pre-activation (empty unless `keep`) and the activation (empty if there is none).

    Gradients flow through the pre-activation alone: `contract` differentiates the activation.
    """
    from moeconf_kernels.fused import families, mlp, rowwise

    routing, parsed = Routing(*tables), _parse(activation)
    with torch.cuda.device_of(x):
        outputs = mlp.fc1(families.family_for(w1, parsed), x, w1, b1, routing, parsed, keep)
        preact, activated = _as_tensors(outputs, w1, routing.rows)
        rowwise.clear_unrouted(preact, routing)
        rowwise.clear_unrouted(activated, routing)
    return preact, activated


@expand.register_fake
def _(x: Tensor, w1: Tensor, b1: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    tables, activation, keep = rest
    rows = Routing(*tables).rows
    if (parsed := _parse(activation)) is None:
        return _as_tensors((w1.new_empty(rows, w1.shape[1]), None), w1, rows)
    return _as_tensors(empty_fc1_outputs(w1, rows, parsed, keep), w1, rows)


def _as_tensors(outputs: Iterable[Tensor | None], w1: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so a missing output has no columns."""
    preact, activated = (w1.new_empty(rows, 0) if each is None else each for each in outputs)
    return preact, activated


@torch.library.custom_op("moeconf::expand_backward", mutates_args=())
def expand_backward(
    grad_preact: Tensor,
    x: Tensor | None,
    w1: Tensor,
    tables: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The `wanted` ones among the gradients of x, w1 and b1."""
    from moeconf_kernels.fused import families, mlp

    with torch.cuda.device_of(w1):
        return mlp.fc1_backward(
            families.family_for(w1), grad_preact, x, w1, Routing(*tables), wanted
        )


@expand_backward.register_fake
def _(
    grad_preact: Tensor,
    x: Tensor | None,
    w1: Tensor,
    tables: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor]:
    tokens = Routing(*tables).row_of_slot.shape[0]
    gradients = (
        w1.new_empty(tokens, w1.shape[2]),
        empty_like_weight(w1),
        w1.new_empty(w1.shape[:2]),
    )
    return [gradient for gradient, asked in zip(gradients, wanted, strict=True) if asked]


def _keep_for_expand(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, w1, b1, tables, _, _ = inputs
    ctx.wanted = _wanted(x, w1, b1)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if w1.requires_grad else None, w1, *tables)


def _expand_gradients(ctx: Any, grad_preact: Tensor | None, _: Tensor | None) -> Gradients:
    x, w1, *tables = ctx.saved_tensors
    gradients: Gradients = (None, None, None)
    if grad_preact is not None:
        gradients = spread(expand_backward(grad_preact, x, w1, tables, ctx.wanted), ctx.wanted)
    return *gradients, [None] * len(tables), None, None


expand.register_autograd(_expand_gradients, setup_context=_keep_for_expand)


@torch.library.custom_op("moeconf::contract", mutates_args=())
def contract(
    preact: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    weights: Tensor,
    activated: Tensor,
    tables: Sequence[Tensor],
    activation: str | None,
) -> Tensor:
    """fc2 of `activated`, which is `activation(preact)`, summed for each token."""
    from moeconf_kernels.fused import families, mlp

    with torch.cuda.device_of(w2):
        return mlp.fc2(families.family_for(w2), activated, w2, b2, weights, Routing(*tables))


@contract.register_fake
def _(preact: Tensor, w2: Tensor, b2: Tensor | None, weights: Tensor, *_: Any) -> Tensor:
    return w2.new_empty(weights.shape[0], w2.shape[1])


@torch.library.custom_op("moeconf::contract_backward", mutates_args=())
def contract_backward(
    grad_y: Tensor,
    preact: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    weights: Tensor,
    tables: Sequence[Tensor],
    activation: str | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The `wanted` ones among the gradients of preact, w2, b2 and weights."""
    from moeconf_kernels.fused import families, mlp, rowwise

    routing = Routing(*tables)
    with torch.cuda.device_of(w2):
        gradients = mlp.fc2_backward(
            families.family_for(w2),
            grad_y,
            preact,
            w2,
            b2,
            weights,
            routing,
            _parse(activation),
            wanted,
        )
        if wanted[0]:
            rowwise.clear_unrouted(gradients[0], routing)
    return gradients


@contract_backward.register_fake
def _(
    grad_y: Tensor, preact: Tensor, w2: Tensor, b2: Tensor | None, weights: Tensor, *rest: Any
) -> list[Tensor]:
    gradients = (
        preact.new_empty(preact.shape),
        empty_like_weight(w2),
        w2.new_empty(w2.shape[:2]),
        weights.new_empty(weights.shape),
    )
    return [gradient for gradient, asked in zip(gradients, rest[-1], strict=True) if asked]


def _keep_for_contract(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    preact, w2, b2, weights, _, tables, ctx.activation = inputs
    ctx.wanted = _wanted(preact, w2, b2, weights)
    ctx.save_for_backward(preact, w2, b2, weights, *tables)


def _contract_gradients(ctx: Any, grad_y: Tensor) -> Gradients:
    preact, w2, b2, weights, *tables = ctx.saved_tensors
    found = contract_backward(grad_y, preact, w2, b2, weights, tables, ctx.activation, ctx.wanted)
    return *spread(found, ctx.wanted), None, [None] * len(tables), None


contract.register_autograd(_contract_gradients, setup_context=_keep_for_contract)


def _parse(key: str | None) -> Activation | None:
    return None if key is None else Activation.from_key(key)


def _wanted(*inputs: Tensor | None) -> list[bool]:
    return [tensor is not None and tensor.requires_grad for tensor in inputs]


def spread(found: Iterable[Tensor], wanted: Sequence[bool]) -> Gradients:
    remaining = iter(found)
    return tuple(next(remaining) if asked else None for asked in wanted)
