"""The layout of results, which tracing needs without running a kernel."""

from torch import Tensor

from moeconf_kernels.activation import Activation


def empty_fc1_outputs(
    x: Tensor, columns: int, rows: int, activation: Activation, keep: bool
) -> tuple[Tensor | None, Tensor]:
    """The pre-activation, if it is kept, and the activation."""
    activated = x.new_empty(rows, columns // 2 if activation.gated else columns)
    return x.new_empty(rows, columns) if keep else None, activated


def empty_like_weight(weight: Tensor) -> Tensor:
    """Dense, and transposed if the weight is, so that autograd takes it over without a copy."""
    (experts, columns, depth), (_, by_column, by_depth) = weight.shape, weight.stride()
    if by_column < by_depth:
        return weight.new_empty(experts, depth, columns).mT
    return weight.new_empty(experts, columns, depth)
