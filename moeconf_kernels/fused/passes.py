"""What the two passes take and give, in every precision. It loads without Triton."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from moeconf_kernels.fused.fp8.operands import Weight
from moeconf_kernels.fused.layout import empty_like_weight
from moeconf_kernels.fused.routing import AnyRouting
from moeconf_kernels.fused.scattered import AnyMatrices, Matrices
from moeconf_kernels.lora import FlatLoRA, LoRA
from moeconf_kernels.packed.matrices import PackedMatrices
from moeconf_kernels.packed.weight import PackedExperts, matrices_of


class Operands(NamedTuple):
    """The arguments of `fused_experts` that both passes may need. A packed weight is its codes."""

    x: Tensor
    w1: Tensor
    b1: Tensor | None
    w2: Tensor
    b2: Tensor | None
    weights: Tensor
    lora1_a: Tensor | None = None
    lora1_b: Tensor | None = None
    lora2_a: Tensor | None = None
    lora2_b: Tensor | None = None
    w1_scales: Tensor | None = None
    w2_scales: Tensor | None = None


class Wanted(NamedTuple):
    """Which of the operands need a gradient. Scales never do."""

    x: bool = False
    w1: bool = False
    b1: bool = False
    w2: bool = False
    b2: bool = False
    weights: bool = False
    lora1_a: bool = False
    lora1_b: bool = False
    lora2_a: bool = False
    lora2_b: bool = False


class Linear(NamedTuple):
    """One of the experts' two projections, for one pass."""

    family: Any
    """The GEMMs for this weight, as the precision's `family_for` chose them."""
    weight: AnyMatrices
    bias: Tensor | None = None
    """[experts, columns]"""
    lora: LoRA | None = None
    quantized: Weight | None = None
    """The weight in FP8, if it was made beforehand; for the backward pass, its transpose."""


class Wgrad(Protocol):
    """What is left to do for one projection's weight and bias. Its operands stay alive with it."""

    def of_weight(self, out: Matrices, accumulate: bool) -> None: ...

    def of_bias(self, out: Matrices, accumulate: bool) -> None:
        """`out` is [experts, columns, 1]."""


Deliver: TypeAlias = Callable[[Wgrad], Sequence[Tensor | None]]
"""The caller decides where a projection's gradients go, and when. It returns autograd's."""
Kept: TypeAlias = list[Any]
"""Tensors or None: x, the routing weights, the pre-activation, and then the precision's own."""


class Gradients(NamedTuple):
    x: Tensor | None
    fc1: Sequence[Tensor | None]
    """What its `Deliver` returned."""
    fc2: Sequence[Tensor | None]
    weights: Tensor | None
    factors: Sequence[Tensor | None]
    """Of fc1's a and b, and then of fc2's."""


class Passes(Protocol):
    """The experts in one precision. A module can be one.

    Under a `Routing`, a row of x and of the output is a token, whose experts are summed. Under
    `SortedRows`, row i of the output is `weights[i] * expert(x[i])`.
    """

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        fc1: Linear,
        fc2: Linear,
        routing: AnyRouting,
        activation: Any,
        wanted: Wanted,
    ) -> tuple[Tensor, Kept]:
        """The output, and what `backward` needs. That is nothing if nothing is wanted."""

    def backward(
        self,
        grad_y: Tensor,
        kept: Kept,
        fc1: Linear,
        fc2: Linear,
        routing: AnyRouting,
        activation: Any,
        wanted: Wanted,
        deliver_fc1: Deliver,
        deliver_fc2: Deliver,
    ) -> Gradients:
        """It empties `kept`, so that the pre-activation's memory can serve fc1's gradients."""


def trained(tensors: Iterable[Tensor | None]) -> list[bool]:
    return [tensor is not None and tensor.requires_grad for tensor in tensors]


def wanted_for(operands: Operands) -> Wanted:
    return Wanted(*trained(operands[: len(Wanted._fields)]))


def weight_in_parts(weight: Tensor) -> tuple[Tensor, Tensor | None, str | None]:
    """Autograd and operators take a packed weight as its codes, its scales and the rest as text."""
    if not isinstance(weight, PackedExperts):
        return weight, None, None
    packed = matrices_of(weight, weight.dtype)
    parts = operator.index(packed.parts)  # a constant, even under dynamic shapes
    return packed.codes, packed.scales, f"{packed.format} {parts} {packed.transposed}"


def weight_of(
    tensor: Tensor, scales: Tensor | None, packing: str | None, dtype: torch.dtype
) -> Tensor | PackedMatrices:
    """From those parts, for rows of `dtype`."""
    if scales is None or packing is None:
        return tensor
    format, parts, transposed = packing.split()
    codes = tensor.contiguous()  # they are, unless a hook on saved tensors has changed that
    return PackedMatrices(codes, scales, format, int(parts), transposed == "True", dtype)


def lora_of(a: Tensor | None, b: Tensor | None, scale: float) -> LoRA | None:
    """Autograd and operators take an adapter in parts."""
    return None if a is None or b is None else LoRA(a, b, scale)


def parts_of(lora: LoRA | FlatLoRA | None) -> tuple[Tensor | None, Tensor | None, float]:
    return (None, None, 1.0) if lora is None else (lora.a, lora.b, lora.scale)


def into_new_tensors(
    weight: AnyMatrices, for_weight: bool, for_bias: bool, wgrad: Wgrad
) -> tuple[Tensor | None, Tensor | None]:
    """Given all but `wgrad`, this is the `Deliver` of a stacked weight and its bias."""
    of_weight = of_bias = None
    if for_weight:
        assert isinstance(weight, Tensor)
        of_weight = empty_like_weight(weight)
        wgrad.of_weight(of_weight, accumulate=False)
    if for_bias:
        of_bias = torch.empty(weight.shape[:2], dtype=weight.dtype, device=weight.device)
        wgrad.of_bias(of_bias[:, :, None], accumulate=False)
    return of_weight, of_bias
