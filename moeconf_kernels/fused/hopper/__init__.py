"""Grouped GEMMs for Hopper, in Gluon, Triton's lower-level language.

Each program stays on its multiprocessor and works through 128 x 256 tiles. One warp group loads
operands into a ring in shared memory. Two others multiply one half of the tile each. They keep a
finished tile in registers, and write it block by block between the MMAs of the next.

A tile that is half empty takes as long as a full one. That keeps the programs in step, so that
they find each other's operands in the L2 cache, which saves more than skipping the half would.

This module loads without Gluon. `launch` is the family, and `compat` holds all that differs
between Triton's releases.
"""

BLOCK = 64
"""Everything moves in squares of this side, so both sizes of a weight must be multiples of it."""
