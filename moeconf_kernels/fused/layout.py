"""The layout of results, which tracing needs to know without running a kernel."""

import torch

from moeconf_kernels.activation import Activation


def empty_first_product(
    w1: torch.Tensor, rows: int, activation: Activation | None, keep: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The product, without columns unless it is kept, and its activation, if there is one."""
    columns = w1.shape[1]
    width = 0 if activation is None else columns // 2 if activation.gated else columns
    return w1.new_empty(rows, columns if keep else 0), w1.new_empty(rows, width)


def empty_like_weight(weight: torch.Tensor) -> torch.Tensor:
    """Dense, and transposed if the weight is, so that autograd takes it over without a copy."""
    if weight.stride(1) < weight.stride(2):
        return weight.new_empty(weight.mT.shape).mT
    return weight.new_empty(weight.shape)
