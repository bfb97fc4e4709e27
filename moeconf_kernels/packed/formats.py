"""The three formats. In each, a value is its code's level times its block's scale.

That product is taken in float32, and rounded once to the dtype in which the experts compute.
Everything here takes stacked matrices, [matrices, rows, columns].
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FormatName = Literal["nf4", "mxfp4", "fp8"]

NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
"""The NormalFloat quantiles of the QLoRA paper (Dettmers et al., 2023)."""
E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""A code's low three bits. The fourth is its sign."""
E2M1_LEVELS = (*E2M1_SIZES, *[-size for size in E2M1_SIZES])
E8M0_BIAS = 127
_E4M3 = torch.float8_e4m3fn
_E4M3_LARGEST = torch.finfo(_E4M3).max
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Format(NamedTuple):
    codes_per_byte: int
    block_rows: int
    block_columns: int
    largest_level: float
    code_dtypes: tuple[torch.dtype, ...]
    """In which checkpoints hold the codes."""
    scale_dtypes: tuple[torch.dtype, ...]
    """The first is the one that packing gives. A scale of one byte is a power of two, in E8M0."""
    encode: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From whole blocks of values to their bytes and scales."""
    levels: Callable[[Tensor], Tensor]
    """From bytes to float32 values without their scales."""

    def scales_shape(self, shape: tuple[int, ...], parts: int) -> tuple[int, int, int]:
        """Each of the `parts` of a matrix's rows starts new blocks."""
        matrices, rows, columns = shape
        down = parts * -(-(rows // parts) // self.block_rows)
        return matrices, down, -(-columns // self.block_columns)


def encode(form: Format, values: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes and scales of finite values."""
    _, rows, columns = values.shape
    if rows % form.block_rows or columns % form.block_columns:
        values = F.pad(values, (0, -columns % form.block_columns, 0, -rows % form.block_rows))
    codes, scales = form.encode(values)
    return codes[:, :rows, : columns // form.codes_per_byte], scales


def decode(form: Format, codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 values."""
    levels = form.levels(codes)
    _, rows, columns = levels.shape
    if columns % form.block_columns:
        levels = F.pad(levels, (0, -columns % form.block_columns))
    by_row = as_float32(scales).repeat_interleave(form.block_rows, dim=1)[:, :rows]
    blocks = levels.unflatten(2, (-1, form.block_columns))
    values: Tensor = blocks.mul_(by_row[..., None])
    return values.flatten(2)[:, :, :columns]


def as_float32(scales: Tensor) -> Tensor:
    if scales.dtype not in _E8M0:
        return scales.float()
    bits = scales.view(torch.uint8).int() << 23
    return bits.clamp(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal


def _encode_nf4(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = values.float().unflatten(2, (-1, 64))
    largest = blocks.abs().amax(3, keepdim=True)
    scaled = blocks * largest.clamp(min=1e-38).reciprocal()
    levels = torch.tensor(NF4_LEVELS, dtype=torch.float32, device=values.device)
    codes = _nearest(scaled.flatten(2), (levels[:-1] + levels[1:]) / 2)
    return codes[:, :, 0::2] << 4 | codes[:, :, 1::2], largest.squeeze(3)


def _encode_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = values.float().unflatten(2, (-1, 32))
    # The least power of two that clips nothing. The levels end at 1.5 * 2^2, and the sum carries
    # into the exponent if the significand is above 1.5.
    bits = blocks.abs().amax(3, keepdim=True).view(torch.int32)
    exponent = ((bits + 0x3FFFFF) >> 23) - 2
    # Near the end of the dtype's range, clip instead of rounding up to infinity.
    highest = E8M0_BIAS + math.floor(math.log2(torch.finfo(values.dtype).max)) - 2
    scales = exponent.clamp(0, highest).to(torch.uint8)
    scaled = (blocks / as_float32(scales)).flatten(2)

    sizes = torch.tensor(E2M1_SIZES, dtype=torch.float32, device=values.device)
    bounds = (sizes[:-1] + sizes[1:]) / 2
    bounds[1::2] = bounds[1::2].nextafter(sizes[0])  # so that ties go to the even code
    codes = _nearest(scaled.abs(), bounds) | scaled.signbit().to(torch.uint8) << 3
    return codes[:, :, 1::2] << 4 | codes[:, :, 0::2], scales.squeeze(3)


def _encode_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = values.float().unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    largest = blocks.abs().amax((2, 4), keepdim=True)
    factor = torch.where(largest > 0, _E4M3_LARGEST / largest.clamp(min=1e-35), 1.0)
    codes = (blocks * factor).clamp_(-_E4M3_LARGEST, _E4M3_LARGEST).to(_E4M3)
    return codes.view(torch.uint8).reshape(values.shape), factor.reciprocal().squeeze((2, 4))


def _nearest(values: Tensor, bounds: Tensor) -> Tensor:
    return torch.bucketize(values.contiguous(), bounds, out_int32=True).to(torch.uint8)


def _nf4_levels(codes: Tensor) -> Tensor:
    """The first of a byte's two values is in its high half."""
    return _look_up(NF4_LEVELS, codes >> 4, codes & 15)


def _mxfp4_levels(codes: Tensor) -> Tensor:
    """The first of a byte's two values is in its low half."""
    return _look_up(E2M1_LEVELS, codes & 15, codes >> 4)


def _fp8_levels(codes: Tensor) -> Tensor:
    return codes.view(_E4M3).float()


def _look_up(levels: tuple[float, ...], even: Tensor, odd: Tensor) -> Tensor:
    table = torch.tensor(levels, dtype=torch.float32, device=even.device)
    codes = torch.stack([even, odd], dim=3).flatten(2)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


FORMATS: dict[str, Format] = {
    "nf4": Format(2, 1, 64, 1.0, (torch.uint8,), _FLOATS, _encode_nf4, _nf4_levels),
    "mxfp4": Format(2, 1, 32, 6.0, (torch.uint8,), _E8M0, _encode_mxfp4, _mxfp4_levels),
    "fp8": Format(
        1, 128, 128, _E4M3_LARGEST, (_E4M3, torch.uint8), _FLOATS + _E8M0, _encode_fp8, _fp8_levels
    ),
}


def format_named(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(map(repr, FORMATS))}, not {name!r}")
    return FORMATS[name]
