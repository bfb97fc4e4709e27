"""Grouped GEMMs for Hopper, in Gluon, Triton's lower-level language.

Each program stays on its multiprocessor and works through 128 x 256 tiles. One warp group loads
operands into a ring in shared memory. Two others multiply one half of the tile each. They keep a
finished tile in registers, and write it block by block between the MMAs of the next.

A tile that is half empty takes as long as a full one. That keeps the programs in step, so that
they find each other's operands in the L2 cache, which saves more than skipping the half would.

For a packed weight, the loading warps decode it too: see `gemm_decoding`.

This module loads without Gluon. `launch` is the family, and `compat` holds all that differs
between Triton's releases.
"""

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import tma
from moeconf_kernels.fused.interface import Misfit
from moeconf_kernels.fused.scattered import AnyMatrices, lie_too_far_apart

BLOCK = 64
"""Everything moves in squares of this side, so both sizes of a weight must be multiples of it."""


def why_not(weight: AnyMatrices, activation: Activation | None) -> Misfit | None:
    if weight.itemsize != 2:
        reason = "the Hopper kernels need bfloat16 or float16, from the weights or from autocast"
        return Misfit(reason, unexpected=False)
    _, columns, depth = weight.shape
    for size in columns // 2 if activation and activation.gated else columns, depth:
        if size % BLOCK:
            reason = f"the hidden and intermediate sizes must be multiples of {BLOCK}"
            return Misfit(f"{reason} for the Hopper kernels, not {size}", unexpected=True)
    if lie_too_far_apart(weight):
        reason = "some layer's experts lie too far apart in memory for TMA, which affects no other"
        return Misfit(reason, unexpected=True)
    if not tma.can_address(weight):
        reason = f"TMA needs contiguous rows or columns at multiples of {tma.ALIGNMENT} bytes"
        return Misfit(f"{reason}, which the weights do not have", unexpected=True)
    return None
