"""Operations that Triton's interpreter gets wrong, in forms that are right there and on a GPU."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # it would multiply bfloat16's bit patterns
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32" if TF32 else "ieee")


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 values, rounded to the nearest of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # it would truncate
        bits = value.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
        value = nearest.to(tl.bfloat16, bitcast=True)
    return value.to(dtype)


@triton.jit
def rounded_pair(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Two float32 values, rounded to a dtype of 16 bits, in one int32."""
    if INTERPRETED:  # it runs no assembly
        first = rounded(low, dtype).to(tl.uint16, bitcast=True).to(tl.int32)
        return first | rounded(high, dtype).to(tl.uint16, bitcast=True).to(tl.int32) << 16
    else:
        ROUND: tl.constexpr = "cvt.rn.bf16x2.f32" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32"
        return tl.inline_asm_elementwise(
            ROUND + " $0, $2, $1;", "=r,f,f", [low, high], tl.int32, is_pure=True, pack=1
        )


@triton.jit
def permute(first: tl.tensor, second: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two int32, each chosen by three of a selector's four bits.

    A selector whose fourth bit is set gives its byte's sign, eight times over.
    """
    selectors = tl.cast(selectors, tl.int32)
    if INTERPRETED:  # it runs no assembly
        place = tl.arange(0, 4)
        selector = tl.expand_dims(selectors, -1) >> (4 * place)
        word = tl.where((selector & 4) == 0, tl.expand_dims(first, -1), tl.expand_dims(second, -1))
        on_top = word << (24 - 8 * (selector & 3))
        byte = (on_top >> tl.where((selector & 8) == 0, 24, 31)) & 255
        return tl.sum(byte << (8 * place), -1)
    else:
        operands = [first, second, selectors]
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1
        )


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, rounded(value, pointer.dtype.element_ty), mask)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it runs no assembly
        return 1 / x
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it warns of an overflow that does no harm
        x = tl.where(x < -80, -80.0, x)
    return reciprocal(1 + tl.exp2(x * -1.4426950408889634))


if INTERPRETED:

    def loop_bound(scalar: tl.tensor) -> int:
        # Triton 3.6 cannot hand a scalar to `range` under numpy 2.4.
        return int(scalar.handle.data.item())

else:

    @triton.jit
    def loop_bound(scalar: tl.tensor) -> int:
        return scalar
