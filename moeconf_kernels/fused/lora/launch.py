"""The launchers of the adapters' kernels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moeconf_kernels.fused import tma
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.lora import SMALLEST_RANK, padded_rank, tiles
from moeconf_kernels.fused.lora import convert as convert_kernel
from moeconf_kernels.fused.lora import gradient as gradient_kernel
from moeconf_kernels.fused.lora import project as project_kernel
from moeconf_kernels.fused.passes import Linear
from moeconf_kernels.fused.portable.tiles import allows_tf32
from moeconf_kernels.fused.routing import SCHEDULED_ROWS, AnyRouting, gathers, most_tiles
from moeconf_kernels.fused.tiling import ceil_div
from moeconf_kernels.lora import LoRA

_JOBS = 4
_Layout = tuple[int, ...]
"""A factor's experts, rank and size, and then their strides. The size is a's in, or b's out."""


class Product(NamedTuple):
    """The operands of one factor's gradient."""

    factor: Tensor
    """As the caller gave it. The gradient gets its dtype and its order in memory."""
    is_a: bool
    wide: Tensor
    by_token: bool
    """`wide` has a row for each token."""
    thin: Tensor


class _Conversion(NamedTuple):
    source: Tensor
    target: Tensor
    layouts: tuple[_Layout, _Layout]


def pack(*linears: Linear) -> list[LoRA | None]:
    """Each one's adapter as the GEMMs read it. One launch serves two."""
    packed: list[LoRA | None] = []
    conversions: list[_Conversion] = []
    for linear in linears:
        if (lora := linear.lora) is None:
            packed.append(None)
            continue
        dtype, transposed = linear.weight.dtype, tma.is_transposed(linear.weight)
        a = _packed_factor(lora.a, True, dtype, transposed, conversions)
        b = _packed_factor(lora.b, False, dtype, transposed, conversions)
        packed.append(LoRA(a, b, lora.scale))
    _convert(conversions)
    return packed


def _packed_factor(
    factor: Tensor, is_a: bool, dtype: torch.dtype, transposed: bool, pending: list[_Conversion]
) -> Tensor:
    """The factor itself if it will do, or else a new tensor, which `pending` is to fill."""
    given = factor.shape, factor.stride()
    shape, strides, layouts = _packing(*given, is_a, transposed)
    fits = (shape, strides) == given and factor.dtype == dtype
    if fits and factor.data_ptr() % tma.ALIGNMENT == 0:
        return factor
    packed = factor.new_empty_strided(shape, strides, dtype=dtype)
    pending.append(_Conversion(factor, packed, layouts))
    return packed


@functools.cache
def _packing(
    shape: tuple[int, ...], strides: tuple[int, ...], is_a: bool, transposed: bool
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[_Layout, _Layout]]:
    """The packed factor's shape and strides, and the layouts before and after."""
    experts, height, width = shape
    if is_a:
        height = padded_rank(height)
    else:
        width = padded_rank(width)
    packed_shape = experts, height, width
    packed_strides = (height * width, 1, height) if transposed else (height * width, width, 1)
    layouts = _layout(shape, strides, is_a), _layout(packed_shape, packed_strides, is_a)
    return packed_shape, packed_strides, layouts


def _layout(shape: Sequence[int], strides: Sequence[int], is_a: bool) -> _Layout:
    if is_a:
        return (*shape, *strides)
    return shape[0], shape[2], shape[1], strides[0], strides[2], strides[1]


def _convert(conversions: list[_Conversion]) -> None:
    if not conversions:
        return
    jobs, programs = _conversion_jobs(*[each.layouts for each in conversions])
    tensors = [tensor for each in conversions for tensor in (each.source, each.target)]
    launch(convert_kernel.convert, programs, _filled(tensors, 2 * _JOBS), jobs)


@functools.cache
def _conversion_jobs(*pairs: tuple[_Layout, _Layout]) -> tuple[tuple[object, ...], int]:
    jobs, first = [], 0
    for source, target in pairs:
        (source_experts, source_rank, size, *source_strides) = source
        (experts, rank, _, *strides) = target
        # Where the experts lie side by side, a tile of only one would use a sliver of each access.
        across_experts = experts != source_experts or 1 in (source_strides[0], strides[0])
        tile = tiles.convert_tile(source_experts, across_experts)
        programs = (
            ceil_div(experts, tile[0]) * ceil_div(rank, SMALLEST_RANK) * ceil_div(size, tile[1])
        )
        sides = source_experts, source_rank, *source_strides, experts, rank, *strides
        jobs.append(convert_kernel.Job._make((first, programs, size, *sides, *tile)))
        first += programs
    return _filled(jobs, _JOBS), first


def project(
    source: Tensor,
    by_token: bool,
    factor: Tensor,
    scale: float,
    routing: AnyRouting,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """[rows, rank]: `scale` times each row times its expert's packed factor [rank, depth].

    With the routing `weights`, the second result is the first times those.
    """
    form, options = _project_form(
        factor.shape,
        factor.stride(),
        source.itemsize,
        routing.experts,
        routing.top_k,
        by_token and gathers(routing),
        allows_tf32(source.dtype),
    )
    out = source.new_empty(routing.rows, form.rank)
    weighted = None if weights is None else torch.empty_like(out)
    programs = most_tiles(routing, SCHEDULED_ROWS) * (form.rank // form.tile_ranks)
    tables = routing.slot_of_row, routing.schedule
    arguments = source, factor, out, weights, weighted, *tables, float(scale)
    launch(project_kernel.project, programs, arguments, (form,), **options)
    return out, weighted


@functools.cache
def _project_form(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    experts: int,
    top_k: int,
    gather: bool,
    tf32: bool,
) -> tuple[project_kernel.Form, dict[str, int]]:
    (matrices, rank, depth), (by_expert, by_rank, by_depth) = shape, strides
    tile = tiles.project_tile(rank, itemsize)
    form = project_kernel.Form(
        experts=experts,
        rank=rank,
        depth=depth,
        by_expert=by_expert if matrices > 1 else 0,
        by_rank=by_rank,
        by_depth=by_depth,
        top_k=top_k,
        gather=gather,
        tile_ranks=tile.ranks,
        tile_depth=tile.depth,
        tf32=tf32,
    )
    return form, {"num_warps": tile.warps, "num_stages": tile.stages}


def gradients(products: Sequence[Product | None], routing: AnyRouting) -> list[Tensor | None]:
    """The gradient of each of up to four factors, in two launches at most."""
    found: list[Tensor | None] = []
    tensors: list[Tensor] = []
    kinds: list[tuple[_Layout, bool]] = []
    conversions: list[_Conversion] = []
    for product in products:
        if product is None:
            found.append(None)
            continue
        out = gradient = torch.empty_like(product.factor)
        layout = _layout(gradient.shape, gradient.stride(), product.is_a)
        matrices, rank, size, by_expert = layout[:4]
        # A shared factor needs a sum, and one whose experts lie side by side a transposition.
        if matrices != routing.experts or by_expert == 1:
            out = gradient.new_empty(routing.experts, size, rank, dtype=torch.float32)
            final, layout = layout, (routing.experts, rank, size, size * rank, 1, rank)
            conversions.append(_Conversion(out, gradient, (layout, final)))
        found.append(gradient)
        tensors += product.wide, product.thin, out
        kinds.append((layout, product.by_token and gathers(routing)))
    if kinds:
        dtype = tensors[0].dtype
        jobs, programs, warps = _gradient_jobs(
            tuple(kinds), dtype.itemsize, routing.top_k, allows_tf32(dtype)
        )
        arguments = *_filled(tensors, 3 * _JOBS), routing.slot_of_row, routing.schedule
        launch(gradient_kernel.gradient, programs, arguments, jobs, num_warps=warps)
        _convert(conversions)
    return found


@functools.cache
def _gradient_jobs(
    kinds: tuple[tuple[_Layout, bool], ...], itemsize: int, top_k: int, tf32: bool
) -> tuple[tuple[object, ...], int, int]:
    """With the number of all their programs, and the warps of each."""
    jobs, first, warps = [], 0, 0
    for (experts, rank, size, by_expert, by_rank, by_size), gather in kinds:
        padded = padded_rank(rank)
        tile = tiles.gradient_tile(padded, itemsize)
        job = gradient_kernel.Job(
            first_program=first,
            programs=experts * ceil_div(size, tile.size) * (padded // tile.ranks),
            experts=experts,
            rank=rank,
            size=size,
            by_expert=by_expert,
            by_rank=by_rank,
            by_size=by_size,
            padded_rank=padded,
            top_k=top_k,
            gather=gather,
            tile_ranks=tile.ranks,
            tile_size=tile.size,
            tile_rows=tile.depth,
            stages=tile.stages + (tiles.INDEX_STAGES if gather else 0),
            tf32=tf32,
        )
        jobs.append(job)
        first, warps = first + job.programs, max(warps, tile.warps)
    return _filled(jobs, _JOBS), first, warps


def _filled(values: Sequence[object], count: int) -> tuple[object, ...]:
    """With None for the jobs that a launch does not have."""
    return (*values, *[None] * (count - len(values)))
