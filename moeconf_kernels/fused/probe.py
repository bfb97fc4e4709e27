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

# Partial tiles in every direction, and more GEMM steps than the pipeline has stages.
_TOKENS, _HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K = 300, 448, 320, 3, 2
_TOLERANCE = 0.02
_VARIANTS = (
    (torch.bfloat16, Activation(), False),
    (torch.float16, Activation("quick_gelu", interleaved=True, clamp=7.0, linear_offset=1.0), True),
)
"""A dtype, an activation, and whether the weights are transposed and have biases."""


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
    def __init__(self, dtype: torch.dtype, activation: Activation, odd: bool, device: str) -> None:
        generator = torch.Generator().manual_seed(0)  # the caller's random state stays as it is
        draw = functools.partial(torch.randn, generator=generator, device="cpu")

        def weight(columns: int, depth: int) -> Tensor:
            values = (draw(_EXPERTS, columns, depth) * depth**-0.5).to(device, dtype)
            return values.mT.contiguous().mT if odd else values

        self.activation = activation
        self.x, self.grad_y = (draw(_TOKENS, _HIDDEN).to(device, dtype) for _ in range(2))
        self.w1, self.w2 = weight(2 * _INTERMEDIATE, _HIDDEN), weight(_HIDDEN, _INTERMEDIATE)
        self.b1, self.b2 = (
            draw(w.shape[:2]).to(device, dtype) if odd else None for w in (self.w1, self.w2)
        )
        self.weights, self.ids = (each.to(device) for each in draw(_TOKENS, _EXPERTS).topk(_TOP_K))

    def step(self, family: Family) -> list[Tensor]:
        routing = sort.sort_slots(self.ids, _EXPERTS)
        preact, activated = mlp.fc1(
            family, self.x, self.w1, self.b1, routing, self.activation, True
        )
        assert preact is not None
        assert activated is not None
        second = self.w2, self.b2, self.weights, routing
        y = mlp.fc2(family, activated, *second)
        grad_preact, *of_fc2 = mlp.fc2_backward(
            family, self.grad_y, preact, *second, self.activation, (True, True, False, True)
        )
        of_fc1 = mlp.fc1_backward(
            family, grad_preact, self.x, self.w1, routing, (True, True, False)
        )
        return [y, *of_fc1, *of_fc2]
