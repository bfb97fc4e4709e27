"""The experts' matrices as tensors of their own, wherever each of them lies.

The kernels find an expert's matrix at `base + place * stride`. In a stacked tensor its place is
its number. Here the stride is a few hundred bytes, and a table holds the places.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

_LARGEST_STRIDE = 512
"""Bytes. torch aligns its allocations to as many."""
_MOST_PLACES = 2**31 - 1
"""TMA's coordinates have 32 bits."""


class Scattered(NamedTuple):
    """It answers what the launchers ask of a stacked tensor [experts, columns, depth]."""

    base: Tensor
    """The matrix at the lowest address."""
    places: Tensor
    extent: int
    """The highest place, plus one."""
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]

    @property
    def mT(self) -> "Scattered":
        (experts, columns, depth), (by_place, by_column, by_depth) = self.shape, self.strides
        return Scattered(*self[:3], (experts, depth, columns), (by_place, by_depth, by_column))

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def itemsize(self) -> int:
        return self.base.itemsize

    def stride(self) -> tuple[int, int, int]:
        return self.strides


Matrices: TypeAlias = Tensor | Scattered


def scattered(matrices: Sequence[Tensor]) -> Scattered:
    """Contiguous matrices of one shape and dtype, or vectors, which count as one column each.

    The result is good until one of them moves, and the caller must keep them alive.
    """
    first = matrices[0]
    shape, dtype, device = first.shape, first.dtype, first.device
    for each in matrices:
        if (each.shape, each.dtype, each.device) != (shape, dtype, device):
            raise ValueError(f"the experts differ: {_describe(first)}, and {_describe(each)}")
        if not each.is_contiguous():
            raise ValueError(
                f"an expert's tensor must be contiguous, not of strides {each.stride()}"
            )
    addresses = tuple([each.data_ptr() for each in matrices])
    lowest, places, extent, stride = _locate(addresses, first.itemsize, device)
    columns, depth = shape if len(shape) == 2 else (shape[0], 1)
    sizes = len(matrices), columns, depth
    return Scattered(matrices[lowest], places, extent, sizes, (stride, depth, 1))


def base_of(matrices: Matrices) -> Tensor:
    return matrices.base if isinstance(matrices, Scattered) else matrices


def places_of(matrices: Matrices) -> Tensor | None:
    return matrices.places if isinstance(matrices, Scattered) else None


def sizes_for_tma(matrices: Matrices) -> tuple[int, ...]:
    """The shape, with places in the stead of experts."""
    if isinstance(matrices, Scattered):
        return matrices.extent, *matrices.shape[1:]
    return matrices.shape


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait, as a copy from pageable memory may."""
    if table.is_cpu and device.type == "cuda":
        table = table.pin_memory()
    return table.to(device, non_blocking=device.type == "cuda")


@functools.lru_cache(maxsize=4096)
def _locate(
    addresses: tuple[int, ...], itemsize: int, device: torch.device
) -> tuple[int, Tensor, int, int]:
    """It holds no weight, so it keeps none alive, and one that moves gets a new table."""
    lowest = min(addresses)
    distances = [address - lowest for address in addresses]
    stride = math.gcd(_LARGEST_STRIDE, *distances)
    if max(distances) // stride >= _MOST_PLACES:
        stride = itemsize  # TMA takes no such stride, so pointers are used
    places = [distance // stride for distance in distances]
    table = upload(torch.tensor(places, dtype=torch.int64, device="cpu"), device)
    return addresses.index(lowest), table, max(places) + 1, stride // itemsize


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
