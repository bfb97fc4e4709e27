"""Between them, the persistent programs visit every tile exactly once."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from moeconf_kernels.fused import schedule, sort  # noqa: E402

pytestmark = pytest.mark.triton
PROGRAMS, MOST_TURNS = 5, 40
COUNTS = [0, 130, 2561, 0, 128, 1]
STARTS = [sum(COUNTS[:expert]) for expert in range(len(COUNTS))]


@triton.jit
def visit_all(table, out, EXPERTS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr):
    if DOWN is None:
        turns = schedule.my_turns(schedule.count_row_tiles(table) * ACROSS)
    else:
        turns = schedule.my_turns(EXPERTS * DOWN * ACROSS)
    turn = 0
    while turn < turns:
        if DOWN is None:
            tile = schedule.row_tile(table, turn, turns, EXPERTS, ACROSS)
        else:
            tile = schedule.wgrad_tile(table, turn, turns, DOWN, ACROSS)
        for field in tl.static_range(5):
            tl.store(out + (turn * tl.num_programs(0) + tl.program_id(0)) * 5 + field, tile[field])
        turn += 1


@pytest.fixture(scope="module")
def visited(device):
    ids = torch.arange(len(COUNTS) + 1).repeat_interleave(torch.tensor([*COUNTS, 200]))
    table = sort.sort_slots(ids[:, None].to(device), len(COUNTS)).schedule

    def visited(down, across):
        out = table.new_full((MOST_TURNS * PROGRAMS, 5), -1)
        visit_all[(PROGRAMS,)](table, out, len(COUNTS), down, across)
        return [tuple(tile) for tile in out.tolist() if tile[0] >= 0]

    return visited


def test_row_tiles(visited):
    assert sorted(visited(None, 3)) == [
        (expert, STARTS[expert] + row, min(count - row, 128), 0, across)
        for expert, count in enumerate(COUNTS)
        for row in range(0, count, 128)
        for across in range(3)
    ]


def test_gradient_tiles_with_the_busiest_expert_first(visited):
    tiles = visited(10, 2)
    assert sorted(tiles) == [
        (expert, STARTS[expert], count, down, across)
        for expert, count in enumerate(COUNTS)
        for down in range(10)
        for across in range(2)
    ]
    assert [count for _, _, count, _, _ in tiles[::20]] == sorted(COUNTS, reverse=True)
