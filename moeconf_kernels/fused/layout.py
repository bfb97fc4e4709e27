"""The layout of a weight's gradient."""

import torch


def empty_like_weight(weight: torch.Tensor) -> torch.Tensor:
    """Dense, and transposed if the weight is, so that autograd takes it over without a copy."""
    if weight.stride(1) < weight.stride(2):
        return weight.new_empty(weight.mT.shape).mT
    return weight.new_empty(weight.shape)
