"""Launchers of the portable products. `steps` says what each computes."""

import torch

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.portable import kernels
from moeconf_kernels.fused.portable.tiles import gradient_tile, product_tile
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.tiling import ceil_div


def row_product(
    source: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    gather: bool,
    activation: Activation | None,
    product: torch.Tensor | None,
    activated: torch.Tensor | None,
) -> None:
    experts, columns, depth = weight.shape
    gpu = hardware.gpu_of(source.device)
    tile = product_tile(routing.rows / experts, columns, depth, source.itemsize, gpu)
    halves = 2 if activation is not None and activation.gated else 1
    launch(kernels.row_product, routing.most_tiles(tile.rows) * ceil_div(columns, tile.columns))(
        source,
        weight,
        bias,
        product,
        activated,
        routing.offsets,
        routing.slot_of_row if gather else None,
        *weight.stride(),
        EXPERTS=experts,
        TOP_K=routing.top_k,
        WIDTH=columns // halves,
        DEPTH=depth,
        ACTIVATION_KEY=activation and activation.key,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns // halves,
        TILE_DEPTH=tile.depth,
        PRECISION=_precision(source.dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def weight_gradient(
    by_token: torch.Tensor, by_row: torch.Tensor, routing: Routing, out: torch.Tensor
) -> None:
    experts, height, width = out.shape
    tile = gradient_tile(height, width, out.itemsize, hardware.gpu_of(out.device))
    tiles = ceil_div(height, tile.rows) * ceil_div(width, tile.columns)
    launch(kernels.weight_gradient, experts * tiles)(
        by_token,
        by_row,
        out,
        routing.offsets,
        routing.slot_of_row,
        *out.stride()[1:],
        TOP_K=routing.top_k,
        HEIGHT=height,
        WIDTH=width,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        TILE_DEPTH=tile.depth,
        PRECISION=_precision(out.dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _precision(dtype: torch.dtype) -> str:
    """float32 products use TF32 exactly when torch's own do."""
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else "tf32"
