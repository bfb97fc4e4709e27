"""Time `moeconf validate` as a whole process, against asking Megatron the same question.

    python benchmarks/startup.py [--runs N]        # needs megatron-core and torch

The commands take turns, so that a busy machine slows them alike. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
CONFIG = ROOT / "configs" / "deepseek-v3.yaml"
MOECONF = [sys.executable, "-m", "moeconf"]
FILES = 100

# What a user would write: import the class, turn two kinds of name into objects, construct.
MEGATRON = """
import dataclasses, json, sys, typing, typing_extensions
typing.override = typing_extensions.override
import torch
from megatron.core.transformer import MLATransformerConfig
known = {field.name for field in dataclasses.fields(MLATransformerConfig)}
values = {key: value for key, value in json.loads(sys.argv[1]).items() if key in known}
values["activation_func"] = getattr(torch.nn.functional, values["activation_func"])
for key in values.keys() & {"params_dtype", "pipeline_dtype"}:
    values[key] = getattr(torch, values[key])
MLATransformerConfig(**values)
"""
# The values as the file gives them, but for patterns, which Megatron's class takes only as lists.
GIVEN_VALUES = """
import json, sys, yaml, moeconf
resolved = moeconf.load(sys.argv[1]).to_dict()
print(json.dumps({key: resolved[key] for key in yaml.safe_load(open(sys.argv[1]))}))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(command: list[str]) -> Cost:
    # Installed packages have their bytecode on disk, so the checkout is allowed it too.
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read().decode())
    return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def compare(commands: dict[str, list[str]], runs: int) -> dict[str, Cost]:
    """Median time and largest memory of each command, after one run to warm the caches."""
    rounds = [[measure(command) for command in commands.values()] for _ in range(runs + 1)][1:]
    return {
        name: Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs))
        for name, costs in zip(commands, zip(*rounds, strict=True), strict=True)
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    runs = parser.parse_args().runs
    given = subprocess.check_output([sys.executable, "-c", GIVEN_VALUES, CONFIG], cwd=ROOT)
    # Without Transformer Engine, Megatron's constructor refuses to fuse these.
    values = json.loads(given) | dict.fromkeys(["moe_permute_fusion", "apply_rope_fusion"], False)
    with tempfile.TemporaryDirectory() as folder:
        copies = [shutil.copy(CONFIG, f"{folder}/{number}.yaml") for number in range(FILES)]
        commands = {
            "Python doing nothing": [sys.executable, "-c", ""],
            "`moeconf validate`, 1 file": [*MOECONF, "validate", str(CONFIG)],
            f"`moeconf validate`, {FILES} files": [*MOECONF, "validate", *copies],
            "Megatron, import and construct": [sys.executable, "-c", MEGATRON, json.dumps(values)],
        }
        costs = compare(commands, runs)

    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, median of {runs} runs\n")
    print("| Process | Time (ms) | Peak memory (MB) |\n|---|---:|---:|")
    for name, cost in costs.items():
        print(f"| {name} | {cost.seconds * 1000:,.0f} | {cost.megabytes:.0f} |")
    _, one, many, megatron = costs.values()
    speedup, calls = megatron.seconds / one.seconds, many.seconds / one.seconds
    print(
        f"\n{speedup:.0f} times as fast as Megatron (target: 30), in {one.megabytes:.0f} MB (40)."
    )
    print(f"{FILES} files in one call cost as much as {calls:.1f} separate calls (under 10).")
    return 0 if speedup >= 30 and one.megabytes < 40 and calls < 10 else 1


if __name__ == "__main__":
    sys.exit(main())
