"""TMA descriptors on the host: what they can address, and making them cheaply.

A *view* is a descriptor of a meta tensor. It is built and validated once for each layout, and
`bind` points it at real memory.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from moeconf_kernels.fused.scattered import AnyMatrices, base_of
from moeconf_kernels.packed.matrices import PackedMatrices

View: TypeAlias = Any
Coordinates: TypeAlias = tl.tuple
ALIGNMENT = 16
"""Of every address and stride, in bytes."""


def can_address(weight: AnyMatrices) -> bool:
    """Whether each expert's matrix has contiguous rows or columns, all of them aligned."""
    if isinstance(weight, PackedMatrices):
        return can_address(weight.codes)
    by_expert, *strides = weight.stride()
    unit = ALIGNMENT // weight.itemsize
    return (
        min(strides) == 1
        and by_expert > 0
        and by_expert % unit == max(strides) % unit == base_of(weight).data_ptr() % ALIGNMENT == 0
    )


def is_transposed(weight: AnyMatrices) -> bool:
    if isinstance(weight, PackedMatrices):
        return weight.transposed
    return weight.stride()[2] != 1


def placeholder(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="meta")


class Bound(NamedTuple):
    """A view of real memory, as `launching.launch` takes it."""

    view: View
    tensor: Tensor

    def descriptor(self) -> View:
        """Triton's own kind, without validating it again."""
        descriptor = object.__new__(type(self.view))
        descriptor.__dict__.update(self.view.__dict__, base=self.tensor)
        return descriptor


def bind(view: View, tensor: Tensor) -> Bound:
    return tuple.__new__(Bound, (view, tensor))  # twice as fast as calling the class


def ragged_rows(columns: int, parts: int) -> tuple[list[int], list[int]]:
    """The shape and strides that `rows_at` indexes: any number of rows, cut into `parts`."""
    rows = torch.empty(2, parts, columns // parts, dtype=torch.bfloat16, device="meta")
    ragged = create_ragged_descriptor(rows.transpose(0, 1), [1, 16, 16], ragged_dim=1)
    return ragged.shape, ragged.strides


@triton.jit
def rows_at(
    start: tl.tensor, count: tl.tensor, part: tl.tensor, row: tl.tensor, column: tl.tensor
) -> Coordinates:
    """Within `count` rows from `start`. Past them TMA reads zeros and writes nothing."""
    first, second, shifted_row = to_ragged_indices(start, count, row)
    return first, second, part, shifted_row, column
