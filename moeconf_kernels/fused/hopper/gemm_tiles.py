"""What the parts of `gemm` share: its arguments, and its tiles."""

from typing import NamedTuple

import triton.language as tl

from moeconf_kernels.fused import schedule
from moeconf_kernels.fused.decoding import Coding
from moeconf_kernels.fused.hopper import ring
from moeconf_kernels.fused.hopper.blocks import BLOCK, Descriptor
from moeconf_kernels.fused.hopper.compat import gl, gluon
from moeconf_kernels.fused.hopper.ring import Ring
from moeconf_kernels.fused.schedule import Tile
from moeconf_kernels.fused.tma import Coordinates, rows_at


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    experts: int
    columns: int
    across: int
    """Column tiles."""
    depth: int
    top_k: int
    gather: bool
    transposed: bool
    """The weight's rows in memory run along the depth."""
    activation: str | None
    """An `Activation`'s key."""
    gated: bool
    backward: bool
    """The GEMM gives the activation's gradient, to be taken back through it."""
    paired: bool
    """A tile alternates between blocks of gate columns and of their linear columns."""
    rank: int
    """Of the low-rank term; 0 without one."""
    shared_factor: bool
    steps: int
    """Of a tile: along the depth, and then along the rank."""
    coding: Coding | None
    """Of a packed weight."""


class Tensors(NamedTuple):
    """The kernel's arguments. Those that a form does not use are None."""

    source: Descriptor
    """A pointer, if it is gathered."""
    weight: Descriptor
    """Its codes, if it is packed."""
    places: tl.tensor
    scales: tl.tensor
    bias: tl.tensor
    out: Descriptor
    """Backward: the gradient of `preact`."""
    activated: Descriptor
    """Backward: times the routing weight."""
    preact: Descriptor
    weights: tl.tensor
    """Backward: the routing weights. Forward: a factor for each row."""
    shares: tl.tensor
    projected: Descriptor
    """With `factor`, the low-rank term."""
    factor: Descriptor
    slot_of_row: tl.tensor
    table: tl.tensor


@gluon.jit
def count_turns(t: Tensors, FORM: gl.constexpr) -> tl.tensor:
    return schedule.my_turns(schedule.count_row_tiles(t.table) * FORM.across)


@gluon.jit
def find_tile(t: Tensors, turn: tl.tensor, turns: tl.tensor, FORM: gl.constexpr) -> Tile:
    return schedule.row_tile(t.table, turn, turns, FORM.experts, FORM.across)


@gluon.jit
def first_block(across: tl.tensor, FORM: gl.constexpr) -> tl.tensor:
    """Of a column tile, within each part of the weight."""
    return across * (2 if FORM.paired else 4)


@gluon.jit
def place_of_block(
    across: tl.tensor, block: tl.tensor, FORM: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The part of the output that holds one of a tile's four blocks, and its column there."""
    if FORM.paired:
        return block % 2, (2 * across + block // 2) * BLOCK
    else:
        return 0, (4 * across + block) * BLOCK


@gluon.jit
def block_at(tile: Tile, HALF: gl.constexpr, part: tl.tensor, column: tl.tensor) -> Coordinates:
    """Part 1 is the linear half of a gated output. Copies skip what lies past a part's end."""
    return rows_at(tile.start, tile.count, part, HALF * BLOCK, column)


@gluon.jit
def multiply(
    stages: Ring,
    total: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    leg: tl.tensor,
    LEGS: gl.constexpr,
    FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> tl.tensor:
    return ring.multiply(
        stages, total, first, steps, leg, LEGS, HALF, False, FORM.transposed, FORM.gather
    )
