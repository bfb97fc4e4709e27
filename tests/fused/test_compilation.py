"""The kernels compile for other GPUs than the one at hand, and only a few of them ever do."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}
ONE_COUNT_FOR_EACH_TILE = (16, 256, 16384)


def kernels_of(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.fused.ahead_of_time", *map(str, arguments)]
    output = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2], text=True)
    return json.loads(output)


@pytest.mark.parametrize(
    ("generation", "dtype"), [*((each, "bfloat16") for each in SHARED_MEMORY), (89, "float32")]
)
def test_every_tile_fits_the_shared_memory(generation, dtype):
    kernels = kernels_of(generation, *ONE_COUNT_FOR_EACH_TILE, "--dtype", dtype)
    assert 16 * 1024 < max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[generation]
    assert any("hopper" in kernel["module"] for kernel in kernels) == (generation == 90)


@pytest.mark.parametrize("generation", [80, 90])
def test_no_token_count_needs_more_kernels_than_three_of_them_do(generation):
    counts = [*range(1, 70), *range(70, 20000, 331), 2**14, 2**17 + 1]
    few = kernels_of(generation, *ONE_COUNT_FOR_EACH_TILE, "--list")
    assert len(kernels_of(generation, *counts, "--list")) == len(few) < 30
