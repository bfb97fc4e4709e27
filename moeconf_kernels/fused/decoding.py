"""`packed.formats.decode` as device code, for the GEMMs of every family.

A GEMM decodes each value once for every tile of rows, so the instructions count. For 4-bit codes,
a thread scales and rounds a block's 16 levels once, and then looks four codes up at a time with
`prmt`, which picks bytes. It needs no 4-bit or 8-bit type of the GPU's.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeconf_kernels.fused.interpreter import INTERPRETED, permute, rounded, rounded_pair
from moeconf_kernels.packed import formats
from moeconf_kernels.packed.matrices import PackedMatrices

WORD = tl.constexpr(8)
"""4-bit codes in 32 bits."""


class Coding(NamedTuple):
    """What a kernel knows of a packed weight. Rows and columns are those in memory."""

    format: str
    codes_per_byte: int
    rows: int
    columns: int
    transposed: bool
    """Rows run along the GEMM's sum."""
    part_rows: int
    block_rows: int
    block_columns: int
    scales_by_expert: int
    scales_by_row: int
    scales_by_column: int


def coding_of(weight: PackedMatrices) -> Coding:
    return _coding(weight.codes.shape, weight.scales.stride(), *weight[2:5])


@functools.cache
def _coding(
    shape: tuple[int, ...], strides: tuple[int, int, int], format: str, parts: int, transposed: bool
) -> Coding:
    form, (_, rows, width) = formats.FORMATS[format], shape
    sizes = form.codes_per_byte, rows, width * form.codes_per_byte
    blocks = rows // parts, form.block_rows, form.block_columns
    return Coding(format, *sizes, transposed, *blocks, *strides)


def scales_of(weight: PackedMatrices) -> Tensor:
    """In a dtype that Triton knows."""
    scales = weight.scales
    return scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales


@triton.jit
def load_scales(
    scales: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Those of the values in `row` and in the `block`th block across, as they are stored."""
    if FORM.coding.block_rows > 1:
        BLOCKS: tl.constexpr = (
            FORM.coding.part_rows + FORM.coding.block_rows - 1
        ) // FORM.coding.block_rows
        row = (
            row // FORM.coding.part_rows * BLOCKS
            + row % FORM.coding.part_rows // FORM.coding.block_rows
        )
    matrix = scales + expert.to(tl.int64) * FORM.coding.scales_by_expert
    by_column = block.to(tl.int64) * FORM.coding.scales_by_column
    return tl.load(matrix + row.to(tl.int64) * FORM.coding.scales_by_row + by_column, mask, other=0)


@triton.jit
def decode(
    codes: tl.tensor, scales: tl.tensor, FORM: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The values, in order, for the caller to reshape. `scales` are broadcast over `codes`.

    Codes of 4 bits come as words of 32. FP8 codes come as bytes, or as E4M3 where the GPU has it.
    """
    FORMAT: tl.constexpr = FORM.coding.format
    if scales.dtype == tl.uint8:  # 2^-127 is subnormal
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    scales = scales.to(tl.float32)
    if codes.dtype == tl.float8e4nv:
        return rounded(codes.to(tl.float16).to(tl.float32) * scales, dtype)
    elif FORMAT == "fp8":
        return rounded(_e4m3_over_256(codes).to(tl.float32) * (scales * 256), dtype)
    elif dtype == tl.float32:
        return _levels(codes, FORMAT) * tl.expand_dims(scales, -1)
    elif FORMAT == "nf4":
        return _nf4(codes, scales, dtype)
    else:
        return _mxfp4(codes, scales, dtype)


@triton.jit
def _e4m3_over_256(codes: tl.tensor) -> tl.tensor:
    """A code's bits, set into a float16. That holds for subnormal ones too."""
    if INTERPRETED:  # it runs no assembly
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 7) & 0xBF80
        return bits.to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 first, second;
            prmt.b32 first, $2, 0, 0x9180;
            prmt.b32 second, $2, 0, 0xB3A2;
            shl.b32 first, first, 7;
            shl.b32 second, second, 7;
            and.b32 $0, first, 0xBF80BF80;
            and.b32 $1, second, 0xBF80BF80;
            }""",
            "=r,=r,r",
            [codes],
            tl.float16,
            is_pure=True,
            pack=4,
        )


@triton.constexpr_function
def _level(format: str, code: int) -> float:
    return (formats.NF4_LEVELS if format == "nf4" else formats.E2M1_LEVELS)[code]


@triton.jit
def _levels(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Each word's eight levels in float32, the plain and slow way."""
    nibble = tl.arange(0, WORD) ^ (1 if FORMAT == "nf4" else 0)
    codes = (tl.expand_dims(words, -1) >> (4 * nibble)) & 15
    levels = codes.to(tl.float32)
    for code in tl.static_range(16):
        levels = tl.where(codes == code, _level(FORMAT, code), levels)
    return levels


@triton.jit
def _nf4(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    below, above = _table(scales, "nf4", 0, dtype), _table(scales, "nf4", 8, dtype)
    pairs: tl.tuple = ()
    for half in tl.static_range(2):
        is_above = _fourth_bits(words, half)
        low, high = _look_up(below, words, half)
        low_above, high_above = _look_up(above, words, half)
        low = (low & ~is_above) | (low_above & is_above)
        high = (high & ~is_above) | (high_above & is_above)
        # The first of a byte's two values is in its high half.
        pairs += permute(low, high, 0x4051), permute(low, high, 0x6273)
    return _values_of(pairs, dtype)


@triton.jit
def _mxfp4(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    sizes = _table(scales, "mxfp4", 0, dtype)
    pairs: tl.tuple = ()
    for half in tl.static_range(2):
        low, high = _look_up(sizes, words, half)
        high |= _fourth_bits(words, half) & ~0x7F7F7F7F
        pairs += permute(low, high, 0x5140), permute(low, high, 0x7362)
    return _values_of(pairs, dtype)


@triton.jit
def _table(
    scales: tl.tensor, FORMAT: tl.constexpr, FIRST: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """Eight values of 16 bits: two words with their low bytes, and two with their high bytes."""
    pairs: tl.tuple = ()
    for code in tl.static_range(FIRST, FIRST + 8, 2):
        even, odd = scales * _level(FORMAT, code), scales * _level(FORMAT, code + 1)
        pairs += (rounded_pair(even, odd, dtype),)
    return (
        permute(pairs[0], pairs[1], 0x6420),
        permute(pairs[2], pairs[3], 0x6420),
        permute(pairs[0], pairs[1], 0x7531),
        permute(pairs[2], pairs[3], 0x7531),
    )


@triton.jit
def _look_up(table: tl.tuple, words: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high bytes for four of a word's codes, by three bits of each."""
    selectors = (words & 0x77777777) >> (16 * HALF)
    return permute(table[0], table[1], selectors), permute(table[2], table[3], selectors)


@triton.jit
def _fourth_bits(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """A byte for each of those codes, filled with its remaining bit."""
    return permute(words << 4, words, 0xFBEA if HALF else 0xD9C8)


@triton.jit
def _values_of(pairs: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Four words of two values each, in order along new last dimensions."""
    words = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)
