"""Loading a tile of a packed weight.

A tile is cut into groups of `FORM.group` values that are neighbours in memory and share a scale.
One thread decodes a group.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moeconf_kernels.fused.decoding import WORD, decode, load_scales
from moeconf_kernels.fused.interpreter import INTERPRETED


class Groups(NamedTuple):
    """Where each of a tile's groups starts in an expert's matrix, as that lies in memory."""

    expert: tl.tensor
    row: tl.tensor
    """[groups, 1], like the others."""
    column: tl.tensor
    exists: tl.tensor


@triton.jit
def load_group_scales(scales: tl.tensor, groups: Groups, FORM: tl.constexpr) -> tl.tensor:
    block = groups.column // FORM.coding.block_columns
    return load_scales(scales, groups.expert, groups.row, block, groups.exists, FORM)


@triton.jit
def load_packed(
    codes: tl.tensor, scales: tl.tensor, groups: Groups, FORM: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[depth, columns], with zeros for what does not exist. `scales` are those of the groups."""
    GROUP: tl.constexpr = FORM.group
    COLUMNS: tl.constexpr = FORM.coding.columns
    line = groups.expert.to(tl.int64) * FORM.coding.rows + groups.row
    group = groups.column // GROUP  # so that the compiler sees how the loads are aligned
    if FORM.coding.codes_per_byte == 1:
        column = group * GROUP + tl.arange(0, GROUP)[None, :]
        found = tl.load(codes + line * COLUMNS + column, groups.exists & (column < COLUMNS), 0)
    else:
        word = group * (GROUP // WORD) + tl.arange(0, GROUP // WORD)[None, :]
        words = codes.to(tl.pointer_type(tl.int32))
        found = tl.load(words + line * (COLUMNS // WORD) + word, groups.exists, 0)
    values = decode(found, scales, FORM, dtype)
    if FORM.coding.transposed:
        return _sealed(values.reshape(FORM.tile_depth, FORM.tile_columns))
    else:
        return _sealed(values.reshape(FORM.tile_columns, FORM.tile_depth)).T


@triton.jit
def _sealed(values: tl.tensor) -> tl.tensor:
    """The same values. A compiler that sees their narrow origin moves them to the tensor cores
    one by one, and not eight at a time."""
    if INTERPRETED or values.dtype == tl.float32:
        return values
    else:
        return tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=2
        )
