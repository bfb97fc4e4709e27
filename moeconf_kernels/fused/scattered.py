"""The experts' matrices as tensors of their own, wherever each of them lies.

The kernels find an expert's matrix at `base + place * stride`. In a stacked tensor its place is
its number. Here the stride is a few hundred bytes, and a table holds the places.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from moeconf_kernels.packed.matrices import PackedMatrices

_LARGEST_STRIDE = 512
"""Bytes. torch aligns its allocations to as many."""
_MOST_PLACES = 2**31 - 1
"""TMA's coordinates have 32 bits."""
_MOST_TABLES = 4096

_Location: TypeAlias = tuple[int, Tensor, int, tuple[int, int, int], tuple[int, int, int]]
"""A `Scattered` with an index for its base, so that it keeps no weight alive."""
_located: dict[tuple[object, ...], _Location] = {}
"""By the matrices' addresses. One that moves gets a new table, and a new check."""
_read_by_graphs: dict[tuple[object, ...], _Location] = {}
"""A CUDA graph holds no reference to the tables that it reads, so these are never dropped."""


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
AnyMatrices: TypeAlias = Matrices | PackedMatrices
"""A weight that is only read may be packed."""


def scattered(matrices: Sequence[Tensor]) -> Scattered:
    """Contiguous matrices of one shape and dtype, or vectors, which count as one column each.

    The result is good until one of them moves, and the caller must keep them alive.
    """
    first = matrices[0]
    addresses = tuple(map(Tensor.data_ptr, matrices))
    key = addresses, first.shape, first.stride(), first.dtype, first.device
    found = _located.get(key) or _read_by_graphs.get(key)
    if found is None:
        _check_alike(matrices)
        found = _locate(addresses, first)
        if len(_located) >= _MOST_TABLES:
            _located.clear()
        if not is_capturing(first.device):  # a table made in a graph is empty until the replay
            _located[key] = found
    elif is_capturing(first.device):
        _read_by_graphs[key] = found
    return Scattered(matrices[found[0]], *found[1:])


def base_of(matrices: Matrices) -> Tensor:
    return matrices.base if isinstance(matrices, Scattered) else matrices


def places_of(matrices: Matrices) -> Tensor | None:
    return matrices.places if isinstance(matrices, Scattered) else None


def sizes_for_tma(matrices: Matrices) -> tuple[int, ...]:
    """The shape, with places in the stead of experts."""
    if isinstance(matrices, Scattered):
        return matrices.extent, *matrices.shape[1:]
    return matrices.shape


def lie_too_far_apart(matrices: AnyMatrices) -> bool:
    """For TMA, which reaches 1 TiB from the first. Nothing keeps CUDA's allocations together."""
    return isinstance(matrices, Scattered) and matrices.extent > _MOST_PLACES


def is_capturing(device: torch.device) -> bool:
    """Whether the work for `device` is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(table: Tensor, device: torch.device) -> Tensor:
    """CUDA queues a copy of up to 64 KB without waiting, so pinning it would only cost time."""
    if table.is_cpu and is_capturing(device):
        return _filled_in(table, device)
    return table.to(device, non_blocking=device.type == "cuda")


def _filled_in(table: Tensor, device: torch.device) -> Tensor:
    """A graph would replay a copy from host memory long freed, but it records a fill's value."""
    first, *_ = values = table.tolist()
    filled = torch.full_like(table, first, device=device)
    for index, value in enumerate(values):
        if value != first:
            filled[index].fill_(value)
    return filled


def _check_alike(matrices: Sequence[Tensor]) -> None:
    first = matrices[0]
    for each in matrices:
        if (each.shape, each.dtype, each.device) != (first.shape, first.dtype, first.device):
            raise ValueError(f"the experts differ: {_describe(first)}, and {_describe(each)}")
        if not each.is_contiguous():
            raise ValueError(
                f"an expert's tensor must be contiguous, not of strides {each.stride()}"
            )


def _locate(addresses: tuple[int, ...], first: Tensor) -> _Location:
    lowest, itemsize = min(addresses), first.itemsize
    distances = [address - lowest for address in addresses]
    stride = math.gcd(_LARGEST_STRIDE, *distances)
    if max(distances) // stride >= _MOST_PLACES:
        stride = itemsize  # TMA takes no such stride, so pointers are used
    places = [distance // stride for distance in distances]
    table = upload(torch.tensor(places, dtype=torch.int64, device="cpu"), first.device)
    columns, depth = first.shape if first.dim() == 2 else (first.shape[0], 1)
    shape, strides = (len(places), columns, depth), (stride // itemsize, depth, 1)
    return addresses.index(lowest), table, max(places) + 1, shape, strides


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
