"""Decoding a packed weight into scratch memory, some experts at a time, for a GEMM to read.

Decoding inside a GEMM costs time for each tile of rows, and this costs time for each weight. So
it wins where experts have many rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.decoding import WORD, Coding, coding_of, decode, load_scales, scales_of
from moeconf_kernels.fused.launching import launch
from moeconf_kernels.fused.routing import AnyRouting
from moeconf_kernels.fused.scattered import Scattered
from moeconf_kernels.fused.tiling import ceil_div, expert_spans
from moeconf_kernels.packed.matrices import PackedMatrices

MANY_ROWS = 512
"""For each expert, on average. From here on decoding ahead is faster."""
MOST_SCRATCH = 2**29
"""Bytes."""
_GROUP = tl.constexpr(32)
"""Values that share a scale in every format."""
_GROUPS = tl.constexpr(256)
"""Of one program."""


class Form(NamedTuple):
    coding: Coding
    experts: int
    programs: int
    """For each expert."""


def pays(weight: PackedMatrices, routing: AnyRouting) -> bool:
    return routing.rows >= MANY_ROWS * routing.experts and _most_experts(weight) > 0


def in_turns(weight: PackedMatrices, routing: AnyRouting) -> Iterator[tuple[Scattered, AnyRouting]]:
    """Each turn's decoded weight, with a schedule that lists only its experts' tiles.

    A turn overwrites the last, so its GEMM must be launched before the next is asked for.
    """
    experts, rows, columns = weight.stored_shape
    at_once = ceil_div(experts, ceil_div(experts, _most_experts(weight)))
    scratch = weight.codes.new_empty(at_once, rows, columns, dtype=weight.dtype)
    places, table = torch.empty_like(routing.offsets), torch.empty_like(routing.schedule)
    decoded = Scattered(scratch, places, at_once, weight.stored_shape, (rows * columns, columns, 1))
    for first in range(0, experts, at_once):
        decode_into(scratch, weight, first, routing.offsets, places, table)
        yield decoded.mT if weight.transposed else decoded, routing._replace(schedule=table)


def _most_experts(weight: PackedMatrices) -> int:
    """Never more than half of them, so that a small layer saves memory too."""
    experts, rows, columns = weight.shape
    return min(experts // 2, MOST_SCRATCH // (rows * columns * weight.itemsize))


def decode_into(
    scratch: Tensor,
    weight: PackedMatrices,
    first: int,
    offsets: Tensor,
    places: Tensor,
    table: Tensor,
) -> None:
    """The experts from `first` on, as many as `scratch` holds. Those without rows are skipped."""
    experts, rows, columns = weight.stored_shape
    count = min(len(scratch), experts - first)
    form = Form(coding_of(weight), experts, ceil_div(rows * columns, _GROUP.value * _GROUPS.value))
    tensors = weight.codes, scales_of(weight), scratch, offsets, places, table
    programs = experts + 1 + count * form.programs
    launch(decode_ahead, programs, (*tensors, first, count, table.shape[0]), (form,))


@triton.jit(do_not_specialize=["first", "count", "entries"])
def decode_ahead(
    codes: tl.tensor,
    scales: tl.tensor,
    scratch: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """The first programs fill the turn's schedule and its places, and the others decode."""
    me = tl.program_id(0)
    if me <= FORM.experts:
        experts, starts, rows = expert_spans(offsets, FORM.experts)
        rows = tl.where((experts >= first) & (experts < first + count), rows, 0)
        schedule.fill((experts, starts, rows), table, entries, me, FORM.experts)
        tl.store(places + me, me - first)
    else:
        me -= FORM.experts + 1
        place = me // FORM.programs
        expert = first + place
        if tl.load(offsets + expert + 1) > tl.load(offsets + expert):
            _decode_groups(codes, scales, scratch, expert, place, me % FORM.programs, FORM)


@triton.jit
def _decode_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    scratch: tl.tensor,
    expert: tl.tensor,
    place: tl.tensor,
    part: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = FORM.coding.columns // _GROUP
    ALL: tl.constexpr = FORM.coding.rows * ACROSS
    ITEMS: tl.constexpr = _GROUP if FORM.coding.codes_per_byte == 1 else _GROUP // WORD
    if FORM.coding.codes_per_byte == 2:
        codes = codes.to(tl.pointer_type(tl.int32))
    group = part * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    exists, block = group < ALL, group % ACROSS * _GROUP // FORM.coding.block_columns
    source = codes + (expert.to(tl.int64) * ALL + group) * ITEMS + tl.arange(0, ITEMS)
    factors = load_scales(scales, expert, group // ACROSS, block, exists, FORM)
    values = decode(tl.load(source, exists), factors, FORM, scratch.dtype.element_ty)
    target = scratch + (place.to(tl.int64) * ALL + group) * _GROUP + tl.arange(0, _GROUP)
    tl.store(target, values.reshape(_GROUPS, _GROUP), exists)
