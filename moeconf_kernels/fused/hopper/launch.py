"""Launchers of the Hopper products. `steps` says what each computes."""

import torch
import triton
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.hopper import BLOCK, schedule
from moeconf_kernels.fused.hopper import row_product as rows_kernel
from moeconf_kernels.fused.hopper import weight_gradient as gradient_kernel
from moeconf_kernels.fused.hopper.blocks import DESCRIBED, TILE_COLUMNS, TILE_ROWS
from moeconf_kernels.fused.routing import Routing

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
    _, columns, depth = weight.shape
    hidden, weights, shares = backward or (None, None, None)
    gated = activation is not None and activation.gated
    form = rows_kernel.Form(
        columns,
        depth,
        routing.top_k,
        gather,
        transposed=_transposed(weight),
        activation=None if activation is None else activation.key,
        gated=gated,
        backward=backward is not None,
        paired=gated and not (backward or (activation and activation.interleaved)),
    )
    table = schedule.row_tiles(routing)
    rows_kernel.row_product[_grid(len(table) * triton.cdiv(columns, TILE_COLUMNS.value), weight)](
        source if gather else _describe_rows(source),
        _describe_weight(weight),
        bias,
        _describe_rows(product),
        _describe_rows(activated),
        _describe_rows(hidden),
        weights,
        shares,
        routing.slot_of_row,
        table,
        routing.rows,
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
    tiles = triton.cdiv(width, TILE_COLUMNS.value)
    shares = hidden.new_zeros(tiles, routing.rows, dtype=torch.float32)
    backward = (hidden, weights, shares)
    row_product(grad_y, weight, None, routing, True, activation, grad_hidden, weighted, backward)
    return grad_hidden, weighted, shares


def weight_gradient(
    by_token: torch.Tensor, by_row: torch.Tensor, routing: Routing, out: torch.Tensor
) -> None:
    experts, height, width = out.shape
    down, across = triton.cdiv(height, TILE_ROWS.value), triton.cdiv(width, TILE_COLUMNS.value)
    gradient_kernel.weight_gradient[_grid(experts * down * across, out)](
        by_token,
        _describe_rows(by_row),
        _describe_weight(out),
        routing.slot_of_row,
        schedule.experts_by_size(routing),
        gradient_kernel.Form(height, down, across, routing.top_k, _transposed(out)),
        **_OPTIONS,
    )


def _grid(most_tiles: int, tensor: torch.Tensor) -> tuple[int]:
    return (min(most_tiles, hardware.gpu_of(tensor.device).multiprocessors),)


def _transposed(weight: torch.Tensor) -> bool:
    return weight.stride(2) != 1


def _describe_weight(weight: torch.Tensor) -> TensorDescriptor:
    stored = weight.mT if _transposed(weight) else weight
    shape, strides = [1, *stored.shape], [stored.stride(0), *stored.stride()]
    return TensorDescriptor(stored, shape, strides, [1, 1, BLOCK, BLOCK], DESCRIBED.value)


def _describe_rows(rows: torch.Tensor | None) -> TensorDescriptor | None:
    """A descriptor whose every access is bounded to one span of rows; see `blocks.rows_at`."""
    if rows is None:
        return None
    ragged = create_ragged_descriptor(rows, [BLOCK, BLOCK])
    return TensorDescriptor(rows, ragged.shape, ragged.strides, ragged.block_shape, DESCRIBED.value)
