"""The Hopper family. `interface.Family` says what each function computes."""

import functools

import torch
from torch import Tensor
from triton import JITFunction

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import decoding_ahead, hardware
from moeconf_kernels.fused.decoding import Coding, coding_of, scales_of
from moeconf_kernels.fused.hopper import BLOCK, gemm_tiles
from moeconf_kernels.fused.hopper import gemm as gemm_kernel
from moeconf_kernels.fused.hopper import wgrad as wgrad_kernel
from moeconf_kernels.fused.hopper.descriptors import describe_codes, describe_rows, describe_weight
from moeconf_kernels.fused.interface import LowRank
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.layout import empty_fc1_outputs
from moeconf_kernels.fused.portable import launch as portable
from moeconf_kernels.fused.portable.tiles import FEW_ROWS
from moeconf_kernels.fused.routing import AnyRouting, gathers, most_tiles
from moeconf_kernels.fused.scattered import AnyMatrices, Matrices, base_of, places_of
from moeconf_kernels.fused.tiling import ceil_div
from moeconf_kernels.fused.tma import can_address, is_transposed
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
    if _has_few_rows(routing):
        return portable.gemm(source, weight, bias, routing, gather, scale, low_rank)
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
    if _has_few_rows(routing):
        return portable.gemm_activation(x, weight, bias, routing, activation, keep, low_rank)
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
    if activation is None or activation.interleaved or _has_few_rows(routing):
        return portable.gemm_dactivation(
            grad_y, weight, preact, weights, routing, activation, low_rank
        )
    rows, columns = routing.rows, weight.shape[1]
    grad_preact, weighted = torch.empty_like(preact), preact.new_empty(rows, columns)
    shares = preact.new_empty(rows, ceil_div(columns, 4 * BLOCK), dtype=torch.float32)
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
    if not _can_write(out, by_row.dtype):
        portable.wgrad(by_token, by_row, routing, out, accumulate)
        return
    experts, height, width = out.shape
    down, across = ceil_div(height, 2 * BLOCK), ceil_div(width, 4 * BLOCK)
    arguments = (
        by_token if gathers(routing) else describe_rows(by_token, height // BLOCK, parts_a_copy=2),
        describe_rows(by_row, width // BLOCK, parts_a_copy=4),
        describe_weight(out, blocks_a_copy=1),
        places_of(out),
        routing.slot_of_row,
        routing.schedule,
    )
    form = wgrad_kernel.Form(
        experts, height, down, across, routing.top_k, is_transposed(out), accumulate
    )
    launch_persistent(wgrad_kernel.wgrad, experts * down * across, by_row.device, arguments, form)


def _can_write(out: Matrices, dtype: torch.dtype) -> bool:
    """A gradient in its owner's buffer need not lie as the weight does, or have its dtype."""
    wide = out.dtype == torch.float32 and not is_transposed(out)
    return (wide or out.dtype == dtype) and can_address(out)


def _has_few_rows(routing: AnyRouting) -> bool:
    """Then a GEMM only streams the weights, which the portable family's small tiles do better."""
    return routing.rows <= FEW_ROWS * routing.experts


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
    if isinstance(weight, PackedMatrices) and decoding_ahead.pays(weight, routing):
        for decoded, turn in decoding_ahead.in_turns(weight, routing):
            rest = gather, activation, out, activated, weights, backward
            _launch_gemm(source, decoded, low_rank, bias, turn, *rest)
        return
    preact, shares = backward or (None, None)
    key = None if activation is None else activation.key
    projected, factor = low_rank or (None, None)
    shapes = weight.shape, None if factor is None else factor.shape
    coding = coding_of(weight) if isinstance(weight, PackedMatrices) else None
    form, halves = _gemm_form(
        *shapes, is_transposed(weight), coding, routing.top_k, gather, key, backward is not None
    )
    weight_halves = 2 if form.paired else 1
    arguments = (
        source if gather else describe_rows(source, rows_a_copy=2 * BLOCK),
        *_weight_arguments(weight, weight_halves),
        bias,
        describe_rows(out, halves),
        describe_rows(activated),
        describe_rows(preact, halves, parts_a_copy=halves, rows_a_copy=2 * BLOCK),
        weights,
        shares,
        describe_rows(projected, rows_a_copy=2 * BLOCK),
        None if factor is None else describe_weight(factor, blocks_a_copy=4, halves=weight_halves),
        routing.slot_of_row,
        routing.schedule,
    )
    tiles = most_tiles(routing, 2 * BLOCK) * form.across
    launch_persistent(gemm_kernel.gemm, tiles, source.device, arguments, form)


def _weight_arguments(weight: AnyMatrices, halves: int) -> tuple[object, ...]:
    """The kernel's `weight`, `places` and `scales`."""
    if isinstance(weight, PackedMatrices):
        return describe_codes(weight, halves), None, scales_of(weight)
    return describe_weight(weight, blocks_a_copy=4, halves=halves), places_of(weight), None


@functools.cache
def _gemm_form(
    shape: tuple[int, ...],
    factor_shape: tuple[int, ...] | None,
    transposed: bool,
    coding: Coding | None,
    top_k: int,
    gather: bool,
    key: str | None,
    backward: bool,
) -> tuple[gemm_tiles.Form, int]:
    """With the number of halves in a row of the pre-activation."""
    (experts, columns, depth), activation = shape, Activation.from_key(key) if key else None
    gated = activation is not None and activation.gated
    halves = 2 if activation is not None and gated and not activation.interleaved else 1
    sizes = experts, columns, ceil_div(columns, 4 * BLOCK), depth, top_k
    paired = halves == 2 and not backward
    matrices, _, rank = factor_shape or (0, 0, 0)
    low_rank = rank, matrices == 1, depth // BLOCK + ceil_div(rank, BLOCK)
    form = gemm_tiles.Form(
        *sizes, gather, transposed, key, gated, backward, paired, *low_rank, coding
    )
    return form, halves


def launch_persistent(
    kernel: JITFunction,
    tiles: int,
    device: torch.device,
    arguments: tuple[object, ...],
    form: object,
) -> None:
    """At most one program for each multiprocessor."""
    programs = min(tiles, hardware.gpu_of(device).multiprocessors)
    # Three warp groups share 64K registers; the loader hands most of its third to the other two.
    launch(kernel, programs, arguments, (form,), num_warps=4, maxnreg=168)
