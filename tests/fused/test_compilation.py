"""The kernels compile for other GPUs than the one at hand, and only a few of them ever do."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
ONE_COUNT_FOR_EACH_TILE = (16, 256, 16384)


def kernels_of(*arguments):
    return output_of("ahead_of_time", *arguments)


def output_of(script, *arguments):
    unset = "TRITON_INTERPRET", "MOECONF_KERNELS"
    env = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-m", f"tests.fused.{script}", *map(str, arguments)]
    done = subprocess.run(
        command, env=env, cwd=Path(__file__).parents[2], text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert not re.search("triton|nanobind|moeconf runs", done.stderr), done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("generation", "counts", "variants"),
    [
        *((each, ONE_COUNT_FOR_EACH_TILE, "swiglu") for each in (80, 89, 90, 100)),
        (89, ONE_COUNT_FOR_EACH_TILE, "float32"),
        (90, [16384], "float16 gpt-oss ungated"),
        (89, [16384], "lora-wide lora-float32"),
        (90, [16384], "lora lora-wide"),
        (100, [16384], "float16 lora"),
        (120, [16384], "gpt-oss"),
        (80, [16], "mxfp4-fp8"),
        (89, [16384], "mxfp4-fp8"),
        (90, [4096], "nf4"),
    ],
)
def test_every_tile_fits_the_shared_memory(generation, counts, variants):
    kernels = kernels_of(generation, *counts, "--variant", *variants.split())
    assert 16 * 1024 < max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[generation]
    assert any("hopper" in kernel["module"] for kernel in kernels) == (generation == 90)


@pytest.mark.parametrize("generation", [89, 90, 100])
def test_the_tiles_for_sorted_rows_fit_too(generation):
    kernels = kernels_of(generation, 16384, "--presorted")
    assert 16 * 1024 < max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[generation]
    assert any("hopper" in kernel["module"] for kernel in kernels) == (generation == 90)


def test_the_fp8_kernels_fit_too_and_serve_every_token_count():
    kernels = kernels_of(90, 16384, "--fp8")
    assert 16 * 1024 < max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[90]
    assert sum("fp8.hopper" in kernel["module"] for kernel in kernels) == 7
    assert len(kernels_of(90, 1, 16, 333, 2**17 + 1, "--fp8", "--list")) == len(kernels)


@pytest.mark.parametrize("generation", [80, 90])
def test_no_token_count_needs_more_kernels_than_three_of_them_do(generation):
    counts = [*range(1, 70), *range(70, 20000, 331), 2**14, 2**17 + 1]
    few = kernels_of(generation, *ONE_COUNT_FOR_EACH_TILE, "--list")
    assert len(kernels_of(generation, *counts, "--list")) == len(few) < 30


def test_both_families_are_launched_by_shortcuts_that_match_triton():
    assert output_of("shortcuts") == 2
