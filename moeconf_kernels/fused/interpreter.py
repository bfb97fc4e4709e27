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
