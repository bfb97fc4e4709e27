"""Loading a tile of a packed weight."""

import triton
import triton.language as tl

from moeconf_kernels.fused.decoding import WORD, decode, load_scales
from moeconf_kernels.fused.interpreter import INTERPRETED


@triton.jit
def load_packed(
    codes: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
    FORM: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[groups, values]: each group from its `row` and `column` in memory on, or else zeros."""
    GROUP: tl.constexpr = FORM.group
    row, column, exists = row[:, None], column[:, None], exists[:, None]
    line = expert.to(tl.int64) * FORM.coding.rows + row
    if FORM.coding.codes_per_byte == 1:
        each = column + tl.arange(0, GROUP)[None, :]
        exist = exists & (each < FORM.coding.columns)
        found = tl.load(codes + line * FORM.coding.columns + each, exist, other=0)
    else:
        word = column // GROUP * (GROUP // WORD) + tl.arange(0, GROUP // WORD)[None, :]
        words = codes.to(tl.pointer_type(tl.int32)) + line * (FORM.coding.columns // WORD)
        found = tl.load(words + word, exists, other=0)
    factors = load_scales(scales, expert, row, column // FORM.coding.block_columns, exists, FORM)
    return _sealed(decode(found, factors, FORM, dtype).reshape(row.shape[0], GROUP))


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
