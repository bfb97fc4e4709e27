"""The portable family. `interface.Family` says what each function computes."""

import math

import torch
from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.decoding import coding_of, scales_of
from moeconf_kernels.fused.interface import LowRank
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.layout import empty_fc1_outputs
from moeconf_kernels.fused.portable import gemm as gemm_kernel
from moeconf_kernels.fused.portable import tiles
from moeconf_kernels.fused.portable import wgrad as wgrad_kernel
from moeconf_kernels.fused.portable.descriptors import describe_rows, describe_weight
from moeconf_kernels.fused.routing import AnyRouting, gathers, most_tiles
from moeconf_kernels.fused.rowwise import dense
from moeconf_kernels.fused.scattered import AnyMatrices, Matrices, base_of, places_of
from moeconf_kernels.fused.tiling import ceil_div
from moeconf_kernels.packed.matrices import PackedMatrices


def gemm(
    source: Tensor,
    weight: AnyMatrices,
    bias: Tensor | None,
    routing: AnyRouting,
    gather: bool,
    scale: Tensor | None = None,
    low_rank: LowRank | None = None,
) -> Tensor:
    out = source.new_empty(routing.rows, weight.shape[1])
    _launch_gemm(source, weight, low_rank, bias, routing, gather, None, out, None, scale)
    return out


def gemm_activation(
    x: Tensor,
    weight: AnyMatrices,
    bias: Tensor | None,
    routing: AnyRouting,
    activation: Activation,
    keep: bool,
    low_rank: LowRank | None = None,
) -> tuple[Tensor | None, Tensor]:
    outputs = empty_fc1_outputs(x, weight.shape[1], routing.rows, activation, keep)
    _launch_gemm(x, weight, low_rank, bias, routing, gathers(routing), activation, *outputs)
    return outputs


def gemm_dactivation(
    grad_y: Tensor,
    weight: AnyMatrices,
    preact: Tensor,
    weights: Tensor,
    routing: AnyRouting,
    activation: Activation | None,
    low_rank: LowRank | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = routing.rows, weight.shape[1]
    tile = _gemm_tile(weight, routing, True)
    grad_preact, weighted = torch.empty_like(preact), preact.new_empty(rows, columns)
    shares = preact.new_empty(rows, ceil_div(columns, tile.columns), dtype=torch.float32)
    rest = grad_preact, weighted, weights, (preact, shares)
    _launch_gemm(grad_y, weight, low_rank, None, routing, gathers(routing), activation, *rest)
    return grad_preact, weighted, shares


def wgrad(
    by_token: Tensor, by_row: Tensor, routing: AnyRouting, out: Matrices, accumulate: bool = False
) -> None:
    if routing.rows == 0:  # a descriptor needs an address
        if not accumulate:
            base_of(out).zero_()
        return
    (experts, height, width), (by_expert, by_line, by_column) = out.shape, out.stride()
    gpu = hardware.gpu_of(out.device)
    tile = tiles.wgrad_tile(height, width, by_row.itemsize, gpu, gathers(routing))
    down, across = ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    form = wgrad_kernel.Form(
        height,
        width,
        by_expert,
        by_line,
        by_column,
        routing.top_k,
        *tile[:3],
        down,
        across,
        tiles.allows_tf32(by_row.dtype),
        accumulate,
    )
    right = describe_rows(by_row, (tile.depth, tile.columns)) if tile.tma else by_row
    arguments = by_token, right, base_of(out), places_of(out), routing.slot_of_row, routing.schedule
    launch(wgrad_kernel.wgrad, experts * down * across, arguments, (form,), **_options(tile))


def _gemm_tile(weight: AnyMatrices, routing: AnyRouting, gather: bool) -> tiles.Tile:
    experts, columns, depth = weight.shape
    rows, gpu = tiles.tile_rows(routing.rows / experts), hardware.gpu_of(weight.device)
    if isinstance(weight, PackedMatrices):
        return tiles.packed_tile(rows, columns, depth, weight.itemsize, gpu)
    return tiles.gemm_tile(rows, columns, depth, weight.itemsize, gpu, gather)


def _launch_gemm(
    source: Tensor,
    weight: AnyMatrices,
    low_rank: LowRank | None,
    bias: Tensor | None,
    routing: AnyRouting,
    gather: bool,
    activation: Activation | None,
    out: Tensor | None,
    activated: Tensor | None,
    weights: Tensor | None = None,
    backward: tuple[Tensor, Tensor] | None = None,
) -> None:
    if routing.rows == 0:  # a descriptor needs an address
        return
    experts, columns, depth = weight.shape
    # The epilogues of fc1 and of fc2's dgrad write through pointers, as the gathering tile does.
    # An adapter's steps would stall the pipeline that the persistent tile keeps between tiles.
    tile = _gemm_tile(weight, routing, gather or activated is not None or low_rank is not None)
    preact, shares = backward or (None, None)
    paired = (
        not backward and activation is not None and activation.gated and not activation.interleaved
    )
    halves = 2 if paired else 1
    if isinstance(weight, PackedMatrices):
        strides, coding, group = [0, 0, 0], coding_of(weight), _group(weight, tile, halves)
    else:
        strides, coding, group = [*weight.stride()], None, 0
    by_expert, by_column, by_depth = strides
    form = gemm_kernel.Form(
        experts,
        columns,
        depth,
        by_expert,
        by_column,
        by_depth,
        routing.top_k,
        gather,
        None if activation is None else activation.key,
        paired,
        backward is not None,
        *tile[:3],
        ceil_div(columns, tile.columns),
        tile.persistent,
        tiles.allows_tf32(source.dtype),
        *_low_rank_form(low_rank),
        coding,
        group,
    )
    programs = most_tiles(routing, tile.rows) * form.across
    if tile.persistent:
        programs = min(programs, hardware.gpu_of(source.device).multiprocessors)
        source = describe_rows(source, (tile.rows, tile.depth))
        out = describe_rows(out, (tile.rows, tile.columns // 2), halves)
    arguments = (
        source,
        *_weight_arguments(weight, tile, halves),
        *(bias, out, activated, preact, weights, shares),
        *(low_rank or (None, None)),
        *(routing.slot_of_row, routing.offsets, routing.schedule),
    )
    launch(gemm_kernel.gemm, programs, arguments, (form,), **_options(tile))


def _weight_arguments(weight: AnyMatrices, tile: tiles.Tile, halves: int) -> tuple[object, ...]:
    """The kernel's `weight`, `places` and `scales`."""
    if isinstance(weight, PackedMatrices):
        codes = weight.codes if weight.format == "fp8" else dense(weight.codes)  # read as words
        return codes, None, scales_of(weight)
    block = tile.columns, tile.depth
    matrices = describe_weight(weight, block, halves) if tile.tma else base_of(weight)
    return matrices, places_of(weight), None


def _group(weight: PackedMatrices, tile: tiles.Tile, halves: int) -> int:
    """32 values are MXFP4's block, and as many 4-bit codes as one thread loads at once."""
    if not weight.transposed:
        return min(32, tile.depth)
    return math.gcd(32, tile.columns // halves, weight.shape[1] // 2 if halves == 2 else 0)


def _low_rank_form(low_rank: LowRank | None) -> tuple[int, int, int, int]:
    """The rank, and the factor's strides."""
    if low_rank is None:
        return 0, 0, 0, 0
    (matrices, _, rank), (by_expert, by_column, by_rank) = (
        low_rank.factor.shape,
        low_rank.factor.stride(),
    )
    return rank, by_expert if matrices > 1 else 0, by_column, by_rank


def _options(tile: tiles.Tile) -> dict[str, int]:
    return {"num_warps": tile.warps, "num_stages": tile.stages + tile.index_stages}
