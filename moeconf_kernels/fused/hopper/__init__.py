"""Grouped products for Hopper, in Gluon, Triton's lower-level language.

Each program stays on its multiprocessor and works through 128 x 256 tiles. One warp group loads
operands into a ring in shared memory. Two others multiply one half of the tile each. They keep a
finished tile in registers, and write it block by block between the products of the next.

A tile that is half empty takes as long as a full one. That keeps the programs in step, so that
they find each other's operands in the L2 cache, which saves more than skipping the half would.
"""

import torch
import triton

from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.interpreter import INTERPRETED

BLOCK = 64
"""Everything moves in squares of this side, so every width must be a multiple of it."""

# Gluon's interface still changes between releases. Others get the portable kernels.
AVAILABLE = triton.__version__.startswith(("3.6.", "3.7.")) and not INTERPRETED


def can_run(weight: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether the GPU is a Hopper, and its copy engine can address these tensors."""
    if not AVAILABLE or hardware.gpu_of(weight.device).capability != (9, 0):
        return False
    matrices = [matrix for matrix in others if matrix is not None]
    expert_stride, *strides = weight.stride()
    return (
        weight.itemsize == 2
        and min(strides) == 1
        and all(stride > 0 and stride % 8 == 0 for stride in (expert_stride, max(strides)))
        and all(size % BLOCK == 0 for size in (*weight.shape[1:], *(m.shape[1] for m in matrices)))
        and all(tensor.numel() and tensor.data_ptr() % 16 == 0 for tensor in (weight, *matrices))
    )
