"""Codes and scales that stand for a stacked weight."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moeconf_kernels.packed import formats
from moeconf_kernels.packed.formats import FORMATS

_VALUES_AT_ONCE = {"cpu": 2**20, "cuda": 2**24}
"""Few enough for a CPU's caches, and enough to keep a GPU busy between launches."""
Index = tuple[slice, slice]


class PackedMatrices(NamedTuple):
    """It answers what the passes ask of a stacked tensor [experts, columns, depth]."""

    codes: Tensor
    """uint8 [experts, rows, bytes]"""
    scales: Tensor
    format: str
    parts: int
    """Each of so many equal parts of a matrix's rows starts new blocks."""
    transposed: bool
    """It stands for the transposes of the matrices that `codes` holds."""
    dtype: torch.dtype
    """What it decodes to."""

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        experts, rows, width = self.codes.shape
        return experts, rows, width * FORMATS[self.format].codes_per_byte

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, columns = self.stored_shape
        return (experts, columns, rows) if self.transposed else (experts, rows, columns)

    @property
    def mT(self) -> "PackedMatrices":
        return PackedMatrices(*self[:4], not self.transposed, self.dtype)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def of_experts(self, experts: slice) -> "PackedMatrices":
        return self._replace(codes=self.codes[experts], scales=self.scales[experts])

    def decode(self) -> Tensor:
        """It needs little memory beside the result."""
        form, values = (
            FORMATS[self.format],
            self.codes.new_empty(self.stored_shape, dtype=self.dtype),
        )
        for of_values, of_scales in self.pieces():
            values[of_values] = formats.decode(form, self.codes[of_values], self.scales[of_scales])
        return values.mT if self.transposed else values

    def pieces(self) -> Iterator[tuple[Index, Index]]:
        """A few experts at a time, and one part of their rows: where its codes and scales lie."""
        experts, rows, columns = self.stored_shape
        height, down = rows // self.parts, self.scales.shape[1] // self.parts
        values = _VALUES_AT_ONCE.get(self.device.type, _VALUES_AT_ONCE["cuda"])
        at_once = max(1, values // (height * columns))
        for first in range(0, experts, at_once):
            some = slice(first, first + at_once)
            for part in range(self.parts):
                of_codes = some, slice(part * height, (part + 1) * height)
                yield of_codes, (some, slice(part * down, (part + 1) * down))


def check_sizes(format: str, shape: Sequence[int], parts: int) -> None:
    form, (experts, rows, columns) = FORMATS[format], shape
    if experts * rows * columns == 0:
        raise ValueError(f"a weight of shape {tuple(shape)} is empty")
    if form.codes_per_byte == 2 and columns % form.block_columns:
        raise ValueError(
            f"{format} needs a weight's last size to be a multiple of {form.block_columns}, "
            f"which {columns} is not. 'fp8' takes any size"
        )
    if not isinstance(parts, int) or parts < 1 or rows % parts:
        raise ValueError(f"{rows} rows cannot be cut into {parts!r} equal parts")


def require_finite(finite: Tensor) -> None:
    """`finite` has a flag for each expert."""
    if not finite.all():
        expert = int(finite.logical_not().nonzero()[0])
        raise ValueError(f"expert {expert} has weights that are not finite")
