"""The portable family. `interface.Family` says what each function computes."""

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.layout import empty_fc1_outputs
from moeconf_kernels.fused.portable import gemm as gemm_kernel
from moeconf_kernels.fused.portable import tiles
from moeconf_kernels.fused.portable import wgrad as wgrad_kernel
from moeconf_kernels.fused.portable.descriptors import describe_rows, describe_weight
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.tiling import ceil_div


def gemm(
    source: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, gather: bool
) -> Tensor:
    out = source.new_empty((routing.rows, weight.shape[1]))
    _launch_gemm(source, weight, bias, routing, gather, None, out, None)
    return out


def gemm_activation(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    activation: Activation,
    keep: bool,
) -> tuple[Tensor | None, Tensor]:
    outputs = empty_fc1_outputs(weight, routing.rows, activation, keep)
    _launch_gemm(x, weight, bias, routing, True, activation, *outputs)
    return outputs


def gemm_dactivation(
    grad_y: Tensor,
    weight: Tensor,
    preact: Tensor,
    weights: Tensor,
    routing: Routing,
    activation: Activation | None,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = routing.rows, weight.shape[1]
    tile = _gemm_tile(weight, routing, True)
    grad_preact, weighted = torch.empty_like(preact), preact.new_empty((rows, columns))
    shares = preact.new_empty((rows, ceil_div(columns, tile.columns)), dtype=torch.float32)
    backward = (preact, weights, shares)
    _launch_gemm(grad_y, weight, None, routing, True, activation, grad_preact, weighted, backward)
    return grad_preact, weighted, shares


def wgrad(by_token: Tensor, by_row: Tensor, routing: Routing, out: Tensor) -> None:
    if routing.rows == 0:  # a descriptor needs an address
        out.zero_()
        return
    experts, height, width = out.shape
    tile = tiles.wgrad_tile(height, width, out.itemsize, hardware.gpu_of(out.device))
    down, across = ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    form = wgrad_kernel.Form(
        height,
        width,
        out.stride(1),
        out.stride(2),
        routing.top_k,
        *tile[:3],
        down,
        across,
        _allows_tf32(out.dtype),
    )
    right = describe_rows(by_row, (tile.depth, tile.columns)) if tile.tma else by_row
    arguments = by_token, right, out, routing.slot_of_row, routing.schedule
    launch(wgrad_kernel.wgrad, experts * down * across, arguments, (form,), **_options(tile))


def _gemm_tile(weight: Tensor, routing: Routing, gather: bool) -> tiles.Tile:
    experts, columns, depth = weight.shape
    rows, gpu = tiles.tile_rows(routing.rows / experts), hardware.gpu_of(weight.device)
    return tiles.gemm_tile(rows, columns, depth, weight.itemsize, gpu, gather)


def _launch_gemm(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    gather: bool,
    activation: Activation | None,
    out: Tensor | None,
    activated: Tensor | None,
    backward: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    experts, columns, depth = weight.shape
    tile = _gemm_tile(weight, routing, gather)
    paired = (
        not backward and activation is not None and activation.gated and not activation.interleaved
    )
    form = gemm_kernel.Form(
        experts,
        columns,
        depth,
        weight.stride(0),
        weight.stride(1),
        weight.stride(2),
        routing.top_k,
        gather,
        None if activation is None else activation.key,
        paired,
        backward is not None,
        *tile[:3],
        ceil_div(columns, tile.columns),
        tile.persistent,
        _allows_tf32(source.dtype),
    )
    halves, programs = 2 if paired else 1, routing.most_tiles(tile.rows) * form.across
    if tile.tma:
        weight = describe_weight(weight, (tile.columns, tile.depth), halves)
    if tile.persistent:
        programs = min(programs, hardware.gpu_of(source.device).multiprocessors)
        source = describe_rows(source, (tile.rows, tile.depth))
        out = describe_rows(out, (tile.rows, tile.columns // 2), halves)
    arguments = (
        *(source, weight, bias, out, activated),
        *(backward or (None, None, None)),
        *(routing.slot_of_row, routing.offsets, routing.schedule),
    )
    launch(gemm_kernel.gemm, programs, arguments, (form,), **_options(tile))


def _options(tile: tiles.Tile) -> dict[str, int]:
    return {"num_warps": tile.warps, "num_stages": tile.stages + tile.index_stages}


def _allows_tf32(dtype: torch.dtype) -> bool:
    """float32 GEMMs use TF32 exactly when torch's own do."""
    return dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
