"""What an FP8 kernel family must offer."""

from typing import Protocol

import torch
from torch import Tensor

from moeconf_kernels.fused.fp8.operands import Squares, Weight
from moeconf_kernels.fused.routing import AnyRouting
from moeconf_kernels.fused.scattered import Matrices


class Family(Protocol):
    def gemm(
        self,
        rows: Squares,
        weight: Weight,
        bias: Tensor | None,
        bias_factors: Tensor | None,
        routing: AnyRouting,
        dtype: torch.dtype,
    ) -> Tensor:
        """Each row times its expert's weight, plus the bias times the row's factor.

        Rows that have no expert are left unwritten.
        """

    def wgrad(
        self,
        left: Squares,
        right: Squares,
        routing: AnyRouting,
        out: Matrices,
        accumulate: bool = False,
    ) -> None:
        """Write or add each expert's `a.T @ b` to `out`, given the transposes of a and b."""
