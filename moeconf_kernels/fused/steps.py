"""The grouped products that forward and backward are made of, each on the best kernel for it.

Weights are [experts, columns, depth] with any strides; everything else is contiguous. Rows that
have no expert are left unwritten.
"""

import torch

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hopper, rowwise
from moeconf_kernels.fused.portable import launch as portable
from moeconf_kernels.fused.portable.tiles import FEW_ROWS
from moeconf_kernels.fused.routing import Routing

if hopper.AVAILABLE:
    from moeconf_kernels.fused.hopper import launch as on_hopper


def product(
    source: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    *,
    gather: bool,
) -> torch.Tensor:
    """Each row times its expert's weight. With `gather`, `source` has one row for each token."""
    out = source.new_empty(routing.rows, weight.shape[1])
    launch = (
        on_hopper.row_product if _suits_hopper(routing, weight, source) else portable.row_product
    )
    launch(source, weight, bias, routing, gather, None, out, None)
    return out


def activated_product(
    x: torch.Tensor,
    w1: torch.Tensor,
    b1: torch.Tensor | None,
    routing: Routing,
    activation: Activation | None,
    hidden: torch.Tensor | None,
    activated: torch.Tensor | None,
) -> None:
    """Write the first product to `hidden` and its activation to `activated`, where given."""
    launch = (
        on_hopper.row_product if _suits_hopper(routing, w1, x, activated) else portable.row_product
    )
    launch(x, w1, b1, routing, True, activation, hidden, activated)


def hidden_gradient(
    grad_y: torch.Tensor,
    w2: torch.Tensor,
    hidden: torch.Tensor,
    weights: torch.Tensor,
    routing: Routing,
    activation: Activation | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Go back through the second product and the activation (None: the identity).

    Returns the gradient of `hidden`, the activation times the routing weight, and float32 shares
    [rows, any] that add up to the gradient of each row's routing weight.
    """
    if activation and not activation.interleaved and _suits_hopper(routing, w2.mT, grad_y, hidden):
        return on_hopper.hidden_gradient(grad_y, w2.mT, hidden, weights, routing, activation)
    unweighted = product(grad_y, w2.mT, None, routing, gather=True)
    return rowwise.activation_gradient(unweighted, hidden, weights, routing, activation)


def weight_gradient(
    by_token: torch.Tensor, by_row: torch.Tensor, routing: Routing, out: torch.Tensor
) -> None:
    """Write each expert's `by_token[its tokens].T @ by_row[its rows]` to `out`, which is dense."""
    if hopper.can_run(out, by_token, by_row):
        on_hopper.weight_gradient(by_token, by_row, routing, out)
    else:
        portable.weight_gradient(by_token, by_row, routing, out)


def _suits_hopper(routing: Routing, weight: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """With few rows, a product only streams weights, which many small tiles do better."""
    return routing.rows > FEW_ROWS * routing.experts and hopper.can_run(weight, *others)
