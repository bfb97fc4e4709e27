"""Launchers of the Hopper products. `steps` says what each computes."""

import torch

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.hopper import BLOCK
from moeconf_kernels.fused.hopper import row_product as rows_kernel
from moeconf_kernels.fused.hopper import weight_gradient as gradient_kernel
from moeconf_kernels.fused.hopper.descriptors import describe_rows, describe_weight, is_transposed
from moeconf_kernels.fused.hopper.row_tiles import Form
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.tiling import ceil_div

_OPTIONS = {"num_warps": 4, "maxnreg": 168}
"""Three warp groups share 64K registers; the loader hands most of its third to the other two."""


def row_product(
    source: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    gather: bool,
    activation: Activation | None,
    product: torch.Tensor | None,
    activated: torch.Tensor | None,
    backward: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None,
) -> None:
    experts, columns, depth = weight.shape
    hidden, weights, shares = backward or (None, None, None)
    gated = activation is not None and activation.gated
    halves = 2 if activation is not None and gated and not activation.interleaved else 1
    form = Form(
        experts,
        columns,
        ceil_div(columns, 4 * BLOCK),
        depth,
        routing.top_k,
        gather,
        transposed=is_transposed(weight),
        activation=None if activation is None else activation.key,
        gated=gated,
        backward=backward is not None,
        paired=halves == 2 and backward is None,
    )
    launch(rows_kernel.row_product, _programs(routing.most_tiles(2 * BLOCK) * form.across, weight))(
        source if gather else describe_rows(source, rows_a_copy=2 * BLOCK),
        describe_weight(weight, blocks_a_copy=4, halves=2 if form.paired else 1),
        bias,
        describe_rows(product, halves),
        describe_rows(activated),
        describe_rows(hidden, halves, parts_a_copy=halves, rows_a_copy=2 * BLOCK),
        weights,
        shares,
        routing.slot_of_row,
        routing.schedule,
        form,
        **_OPTIONS,
    )


def hidden_gradient(
    grad_y: torch.Tensor,
    weight: torch.Tensor,
    hidden: torch.Tensor,
    weights: torch.Tensor,
    routing: Routing,
    activation: Activation,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    width = weight.shape[1]
    grad_hidden, weighted = torch.empty_like(hidden), hidden.new_empty(routing.rows, width)
    shares = hidden.new_empty(routing.rows, ceil_div(width, 4 * BLOCK), dtype=torch.float32)
    backward = (hidden, weights, shares)
    row_product(grad_y, weight, None, routing, True, activation, grad_hidden, weighted, backward)
    return grad_hidden, weighted, shares


def weight_gradient(
    by_token: torch.Tensor, by_row: torch.Tensor, routing: Routing, out: torch.Tensor
) -> None:
    experts, height, width = out.shape
    down, across = ceil_div(height, 2 * BLOCK), ceil_div(width, 4 * BLOCK)
    launch(gradient_kernel.weight_gradient, _programs(experts * down * across, out))(
        by_token,
        describe_rows(by_row, width // BLOCK, parts_a_copy=4),
        describe_weight(out, blocks_a_copy=1),
        routing.slot_of_row,
        routing.schedule,
        gradient_kernel.Form(experts, height, down, across, routing.top_k, is_transposed(out)),
        **_OPTIONS,
    )


def _programs(most_tiles: int, tensor: torch.Tensor) -> int:
    return min(most_tiles, hardware.gpu_of(tensor.device).multiprocessors)
