"""A small training step on two kernel families, to find out whether one of them can be trusted."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import mlp, sort
from moeconf_kernels.fused.interface import Family
from moeconf_kernels.fused.launching import rehearse
from moeconf_kernels.fused.passes import Linear, Wanted, into_new_tensors
from moeconf_kernels.fused.scattered import AnyMatrices
from moeconf_kernels.lora import LoRA
from moeconf_kernels.packed import pack_experts
from moeconf_kernels.packed.weight import matrices_of

# Partial tiles in every direction, and more GEMM steps than the pipeline has stages.
_TOKENS, _HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K = 300, 448, 320, 3, 2
_RANK = 16
_TOLERANCE = 0.02
_VARIANTS = (
    (torch.bfloat16, Activation(), False, False),
    (
        torch.float16,
        Activation("quick_gelu", interleaved=True, clamp=7.0, linear_offset=1.0),
        True,
        False,
    ),
    (torch.bfloat16, Activation(), False, True),
)
"""A dtype, an activation, whether the weights are transposed and have biases and adapters, and
whether they are packed."""


def require_agreement(candidate: Family, trusted: Family, device: str = "cuda") -> None:
    """Raise whatever keeps `candidate` from compiling, or an error if its results differ."""
    with unobserved():
        problems = [_Problem(*variant, device) for variant in _VARIANTS]
        if device == "cuda":
            twins = [_Problem(*variant, "meta") for variant in _VARIANTS]
            rehearse(lambda: [twin.step(each) for twin in twins for each in (candidate, trusted)])
        for problem in problems:
            require_close(problem.step(candidate), problem.step(trusted))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with _disable_current_modes(), torch.no_grad():
        yield


def require_close(results: list[Tensor], trusted: list[Tensor]) -> None:
    for found, expected in zip(results, trusted, strict=True):
        error = (found.float() - expected.float()).norm() / expected.float().norm()
        if not error < _TOLERANCE:
            raise ArithmeticError(f"a small problem came out with an error of {error:.2g}")


class _Problem:
    def __init__(
        self, dtype: torch.dtype, activation: Activation, odd: bool, packed: bool, device: str
    ) -> None:
        generator = torch.Generator().manual_seed(0)  # the caller's random state stays as it is
        draw = functools.partial(torch.randn, generator=generator, device="cpu")

        def weight(columns: int, depth: int) -> Tensor:
            values = (draw(_EXPERTS, columns, depth) * depth**-0.5).to(device, dtype)
            return values.mT.contiguous().mT if odd else values

        def adapter(columns: int, depth: int) -> LoRA | None:
            return LoRA(weight(_RANK, depth), weight(columns, _RANK)) if odd else None

        self.activation = activation
        self.x, self.grad_y = (draw(_TOKENS, _HIDDEN).to(device, dtype) for _ in range(2))
        w1, w2 = weight(2 * _INTERMEDIATE, _HIDDEN), weight(_HIDDEN, _INTERMEDIATE)
        self.w1: AnyMatrices = matrices_of(pack_experts(w1, "mxfp4"), dtype) if packed else w1
        self.w2: AnyMatrices = matrices_of(pack_experts(w2, "fp8"), dtype) if packed else w2
        self.wanted = Wanted(x=True, w1=not packed, w2=not packed, weights=True)
        self.lora1, self.lora2 = adapter(*self.w1.shape[1:]), adapter(*self.w2.shape[1:])
        self.b1, self.b2 = (
            draw(w.shape[:2]).to(device, dtype) if odd else None for w in (self.w1, self.w2)
        )
        self.weights, self.ids = (each.to(device) for each in draw(_TOKENS, _EXPERTS).topk(_TOP_K))

    def step(self, family: Family) -> list[Tensor]:
        fc1 = Linear(family, self.w1, self.b1, self.lora1)
        fc2 = Linear(family, self.w2, self.b2, self.lora2)
        wanted = self.wanted
        both_ways = fc1, fc2, sort.sort_slots(self.ids, _EXPERTS), self.activation, wanted
        y, kept = mlp.forward(self.x, self.weights, *both_ways)
        deliver_fc1 = functools.partial(into_new_tensors, self.w1, wanted.w1, False)
        deliver_fc2 = functools.partial(into_new_tensors, self.w2, wanted.w2, False)
        found = mlp.backward(self.grad_y, kept, *both_ways, deliver_fc1, deliver_fc2)
        results = y, found.x, *found.fc1, *found.fc2, found.weights
        return [result for result in results if result is not None]
