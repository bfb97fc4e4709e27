"""`blockwise.quantized` as device code."""

import triton
import triton.language as tl

from moeconf_kernels import blockwise
from moeconf_kernels.fused.interpreter import INTERPRETED

BLOCK = tl.constexpr(blockwise.BLOCK)
SQUARE = tl.constexpr(blockwise.BLOCK**2)


@triton.jit
def scales_for(largest: tl.tensor, POWERS_OF_TWO: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The factor that takes a block to E4M3, and the one that takes it back."""
    if POWERS_OF_TWO:
        return _powers_of_two(largest)
    else:
        return _quotients(largest)


@triton.jit
def _quotients(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Both are rounded to the nearest, which Triton's own division is not."""
    bits, one = largest.to(tl.int32, bitcast=True), tl.full(largest.shape, 1.0, tl.float32)
    largest = tl.where((bits > 0) & (bits < 0x7F800000), largest, 448.0)
    forth = tl.minimum(tl.div_rn(448 * one, largest), 3.4028234663852886e38)
    return forth, tl.div_rn(one, forth)


@triton.jit
def _powers_of_two(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = largest.to(tl.int32, bitcast=True)
    # E4M3 ends at 1.75 * 2^8. The sum carries into the exponent if the significand is above 1.75.
    exponent = tl.maximum(((bits + 0x1FFFFF) >> 23) - 8, 0)
    exponent = tl.where((bits > 0) & (bits < 0x7F800000), exponent, 127)
    back = tl.maximum(exponent << 23, 1 << 22)  # 2^-127 is subnormal
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), back.to(tl.float32, bitcast=True)


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """To the nearest E4M3, ties to even. It saturates, and keeps NaN."""
    if INTERPRETED:  # it would lose a carry, and round ties up
        size = tl.where(tl.abs(values) < 448, tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(values != values, 0x7F, tl.where(size < 2.0**-6, subnormal, normal))
        return (code | tl.where(values < 0, 0x80, 0)).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        return values.to(tl.float8e4nv)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it would take NaN for 480
        return tl.dot(_decode(left), _decode(right), input_precision="ieee")
    else:
        return tl.dot(left, right)


@triton.jit
def _decode(values: tl.tensor) -> tl.tensor:
    code = values.to(tl.uint8, bitcast=True).to(tl.int32)
    half = (((code & 0x80) << 8) | ((code & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where((code & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256)


@triton.jit
def store_lines(
    values: tl.tensor, scales: tl.tensor, first: tl.tensor, codes: tl.tensor, back: tl.tensor
) -> None:
    """A line is 128 values with one scale. Lines are counted through all squares."""
    line = first.to(tl.int64) + tl.arange(0, codes.shape[0])
    tl.store(scales + line, back)
    tl.store(values + line[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], codes)
