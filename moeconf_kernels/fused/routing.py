"""The routing tables.

A *slot* is one of a token's top-k choices, numbered `token * top_k + k`. A *row* is a slot's place
once the slots are sorted by expert. Slots with an id out of range get the last rows, which belong
to no expert.
"""

from typing import NamedTuple, TypeAlias

import torch

SCHEDULED_ROWS, SCHEDULE_FIELDS = 128, 4


class Routing(NamedTuple):
    offsets: torch.Tensor
    """[experts + 1]: each expert's first row, then the number of rows that have an expert."""
    slot_of_row: torch.Tensor
    row_of_slot: torch.Tensor
    """[tokens, top_k]; -1 where the slot has no expert."""
    schedule: torch.Tensor
    """The tiles of the persistent kernels; see `schedule`."""

    @property
    def experts(self) -> int:
        return self.offsets.numel() - 1

    @property
    def rows(self) -> int:
        return self.slot_of_row.numel()

    @property
    def top_k(self) -> int:
        return self.row_of_slot.shape[1]


class SortedRows(NamedTuple):
    """Rows that arrived sorted. Each is a token and a slot of its own, so none is gathered."""

    offsets: torch.Tensor
    schedule: torch.Tensor
    experts: int
    rows: int
    all_routed: bool
    """It is known that every row has an expert."""
    slot_of_row: None = None
    top_k: int = 1


AnyRouting: TypeAlias = Routing | SortedRows


def gathers(routing: AnyRouting) -> bool:
    return routing.slot_of_row is not None


def most_tiles(routing: AnyRouting, tile_rows: int) -> int:
    """An upper bound on the row tiles, which spares reading their number back to the host."""
    return min(routing.rows, routing.rows // tile_rows + routing.experts)


def schedule_shape(rows: int, experts: int) -> tuple[int, int]:
    return 2 * experts + rows // SCHEDULED_ROWS, SCHEDULE_FIELDS


def empty_routing(expert_ids: torch.Tensor, experts: int) -> Routing:
    rows = expert_ids.numel()
    offsets = expert_ids.new_empty(experts + 1, dtype=torch.int32)
    empty = offsets.new_empty
    return Routing(
        offsets, empty(rows), empty(*expert_ids.shape), empty(*schedule_shape(rows, experts))
    )
