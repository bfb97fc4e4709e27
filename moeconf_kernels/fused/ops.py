"""The `torch.library` operators, and their gradients.

An expert is split where its activation stands: `expand` is fc1 and `contract` is fc2. A caller's
own function can run between the two, and autograd frees the pre-activation half-way through the
backward pass. An activation goes by its key; None is no activation. An adapter goes as its a, b
and scale, and a weight as `passes.weight_in_parts` gives it. Whoever watches an operator sees its
results, so their rows that have no expert are zeroed. An operator cannot return None, so a result
that is missing has no columns.

The kernels are imported on first use, so that this module loads without Triton.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.layout import empty_fc1_outputs, empty_like_weight
from moeconf_kernels.fused.lora import padded_rank
from moeconf_kernels.fused.passes import (
    Linear,
    Wanted,
    into_new_tensors,
    lora_of,
    trained,
    weight_of,
)
from moeconf_kernels.fused.routing import Routing, empty_routing
from moeconf_kernels.packed.matrices import PackedMatrices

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
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    scale: float,
    tables: Sequence[Tensor],
    activation: str | None,
    keep: bool,
    scales: Tensor | None,
    packing: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `mlp.fc1_forward`.

    Gradients flow through the pre-activation alone: `contract` differentiates the activation.
    """
    from moeconf_kernels.fused import families, mlp
    from moeconf_kernels.fused.lora.launch import pack

    routing, parsed = Routing(*tables), _parse(activation)
    with torch.cuda.device_of(x):
        weight = weight_of(w1, scales, packing, x.dtype)
        fc1 = Linear(
            families.family_for(weight, parsed), weight, b1, lora_of(lora_a, lora_b, scale)
        )
        outputs = mlp.fc1_forward(x, fc1, pack(fc1)[0], routing, parsed, keep)
        preact, activated, projected = (for_watchers(each, x, routing) for each in outputs)
    return preact, activated, projected


@expand.register_fake
def _(x: Tensor, w1: Tensor, b1: Any, lora_a: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    *_, tables, activation, keep, scales, packing = rest
    rows, columns = Routing(*tables).rows, weight_of(w1, scales, packing, x.dtype).shape[1]
    projected = _empty_projected(x, rows, lora_a)
    if (parsed := _parse(activation)) is None:
        return x.new_empty(rows, columns), x.new_empty(rows, 0), projected
    preact, activated = empty_fc1_outputs(x, columns, rows, parsed, keep)
    return x.new_empty(rows, 0) if preact is None else preact, activated, projected


@torch.library.custom_op("moeconf::expand_backward", mutates_args=())
def expand_backward(
    grad_preact: Tensor,
    x: Tensor | None,
    w1: Tensor,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    projected: Tensor,
    scale: float,
    tables: Sequence[Tensor],
    asked: Sequence[bool],
    scales: Tensor | None,
    packing: str | None,
) -> list[Tensor]:
    """The `asked` ones among the gradients of x, w1, b1, lora_a and lora_b."""
    from moeconf_kernels.fused import families, mlp
    from moeconf_kernels.fused.lora.launch import gradients, pack

    routing = Routing(*tables)
    wanted = Wanted(x=asked[0], w1=asked[1], b1=asked[2], lora1_a=asked[3], lora1_b=asked[4])
    with torch.cuda.device_of(w1):
        weight = weight_of(w1, scales, packing, grad_preact.dtype)
        fc1 = Linear(families.family_for(weight), weight, None, lora_of(lora_a, lora_b, scale))
        low_rank, wgrad, products = mlp.fc1_backward(
            grad_preact, x, projected, fc1, pack(fc1)[0], routing, wanted
        )
        grad_x = mlp.fc1_dgrad(wgrad.grad_preact, fc1, low_rank, routing) if wanted.x else None
        of_fc1 = into_new_tensors(weight, wanted.w1, wanted.b1, wgrad)
        return only([grad_x, *of_fc1, *gradients(products, routing)], asked)


@expand_backward.register_fake
def _(grad_preact: Tensor, x: Any, w1: Tensor, *rest: Any) -> list[Tensor]:
    lora_a, lora_b, _, _, tables, asked, scales, packing = rest
    weight = weight_of(w1, scales, packing, grad_preact.dtype)
    grad_x = grad_preact.new_empty(Routing(*tables).row_of_slot.shape[0], weight.shape[2])
    return only([grad_x, *empty_gradients(weight, lora_a, lora_b)], asked)


def _keep_for_expand(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w1, b1, lora_a, lora_b, ctx.scale, tables, _, _, scales, ctx.packing = inputs
    _, activated, projected = output
    ctx.asked = trained([x, w1, b1, lora_a, lora_b])
    ctx.mark_non_differentiable(activated, projected)
    ctx.set_materialize_grads(False)
    x_if_needed = x if any(trained([w1, lora_a])) else None
    ctx.save_for_backward(x_if_needed, w1, scales, lora_a, lora_b, projected, *tables)


def _expand_gradients(ctx: Any, grad_preact: Tensor | None, *_: Tensor | None) -> Gradients:
    x, w1, scales, lora_a, lora_b, projected, *tables = ctx.saved_tensors
    gradients: Gradients = (None,) * len(ctx.asked)
    if grad_preact is not None:
        adapter = lora_a, lora_b, projected, ctx.scale
        found = expand_backward(
            grad_preact, x, w1, *adapter, tables, ctx.asked, scales, ctx.packing
        )
        gradients = spread(found, ctx.asked)
    return *gradients, None, [None] * len(tables), None, None, None, None


expand.register_autograd(_expand_gradients, setup_context=_keep_for_expand)


@torch.library.custom_op("moeconf::contract", mutates_args=())
def contract(
    preact: Tensor,
    weights: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    scale: float,
    activated: Tensor,
    tables: Sequence[Tensor],
    activation: str | None,
    scales: Tensor | None,
    packing: str | None,
) -> tuple[Tensor, Tensor]:
    """The results of `mlp.fc2_forward` for `activated`, which is `activation(preact)`."""
    from moeconf_kernels.fused import families, mlp
    from moeconf_kernels.fused.lora.launch import pack

    routing = Routing(*tables)
    with torch.cuda.device_of(w2):
        weight = weight_of(w2, scales, packing, activated.dtype)
        fc2 = Linear(families.family_for(weight), weight, b2, lora_of(lora_a, lora_b, scale))
        y, projected = mlp.fc2_forward(
            activated, weights, fc2, pack(fc2)[0], routing, for_lora_b=True
        )
        return y, for_watchers(projected, y, routing)


@contract.register_fake
def _(
    preact: Tensor, weights: Tensor, w2: Tensor, b2: Any, lora_a: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    *_, scales, packing = rest
    y = preact.new_empty(weights.shape[0], weight_of(w2, scales, packing, preact.dtype).shape[1])
    return y, _empty_projected(y, weights.numel(), lora_a)


@torch.library.custom_op("moeconf::contract_backward", mutates_args=())
def contract_backward(
    grad_y: Tensor,
    preact: Tensor,
    weights: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    projected: Tensor,
    scale: float,
    tables: Sequence[Tensor],
    activation: str | None,
    asked: Sequence[bool],
    scales: Tensor | None,
    packing: str | None,
) -> list[Tensor]:
    """The `asked` ones among the gradients of preact, weights, w2, b2, lora_a and lora_b."""
    from moeconf_kernels.fused import families, mlp
    from moeconf_kernels.fused.lora.launch import gradients, pack

    routing, parsed = Routing(*tables), _parse(activation)
    wanted = Wanted(weights=asked[1], w2=asked[2], b2=asked[3], lora2_a=asked[4], lora2_b=asked[5])
    with torch.cuda.device_of(w2):
        weight = weight_of(w2, scales, packing, grad_y.dtype)
        fc2 = Linear(families.family_for(weight), weight, b2, lora_of(lora_a, lora_b, scale))
        grad_preact, grad_weights, wgrad, products = mlp.fc2_backward(
            grad_y, preact, projected, weights, fc2, pack(fc2)[0], routing, parsed, wanted
        )
        grad_preact = for_watchers(grad_preact, grad_y, routing)
        of_fc2 = into_new_tensors(weight, wanted.w2, wanted.b2, wgrad)
        return only([grad_preact, grad_weights, *of_fc2, *gradients(products, routing)], asked)


@contract_backward.register_fake
def _(grad_y: Tensor, preact: Tensor, weights: Tensor, w2: Tensor, *rest: Any) -> list[Tensor]:
    _, lora_a, lora_b, *_, asked, scales, packing = rest
    weight = weight_of(w2, scales, packing, grad_y.dtype)
    of_inputs = preact.new_empty(preact.shape), weights.new_empty(weights.shape)
    return only([*of_inputs, *empty_gradients(weight, lora_a, lora_b)], asked)


def _keep_for_contract(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *differentiable, ctx.scale, _, tables, ctx.activation, scales, ctx.packing = inputs
    ctx.asked = trained(differentiable)
    ctx.mark_non_differentiable(projected := output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*differentiable, projected, scales, *tables)


def _contract_gradients(ctx: Any, grad_y: Tensor | None, _: Tensor | None) -> Gradients:
    saved = ctx.saved_tensors
    operands, scales, tables = saved[:-5], saved[-5], list(saved[-4:])
    gradients: Gradients = (None,) * len(ctx.asked)
    if grad_y is not None:
        rest = ctx.scale, tables, ctx.activation, ctx.asked, scales, ctx.packing
        found = contract_backward(grad_y, *operands, *rest)
        gradients = spread(found, ctx.asked)
    return *gradients, None, None, [None] * len(tables), None, None, None


contract.register_autograd(_contract_gradients, setup_context=_keep_for_contract)


def _parse(key: str | None) -> Activation | None:
    return None if key is None else Activation.from_key(key)


def _empty_projected(like: Tensor, rows: int, lora_a: Tensor | None) -> Tensor:
    return like.new_empty(rows, 0 if lora_a is None else padded_rank(int(lora_a.shape[1])))


def for_watchers(rows: Tensor | None, like: Tensor, routing: Routing) -> Tensor:
    """A result with a row for each slot, as an operator returns it."""
    from moeconf_kernels.fused import rowwise

    if rows is None:
        return like.new_empty(routing.rows, 0)
    rowwise.clear_unrouted(rows, routing)
    return rows


def empty_gradients(
    weight: Tensor | PackedMatrices, *factors: Tensor | None
) -> list[Tensor | None]:
    """Those of a weight, of its bias, and of its adapter's factors."""
    of_factors = [None if factor is None else torch.empty_like(factor) for factor in factors]
    of_weight = empty_like_weight(weight) if isinstance(weight, Tensor) else None
    of_bias = torch.empty(weight.shape[:2], dtype=weight.dtype, device=weight.device)
    return [of_weight, of_bias, *of_factors]


def only(gradients: Iterable[Any], asked: Sequence[bool]) -> list[Tensor]:
    return [gradient for gradient, is_asked in zip(gradients, asked, strict=True) if is_asked]


def spread(found: Iterable[Tensor], asked: Sequence[bool]) -> Gradients:
    """The inverse of `only`."""
    remaining = iter(found)
    return tuple(next(remaining) if is_asked else None for is_asked in asked)
