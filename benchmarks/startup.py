"""Time `moeconf validate` as a whole process, beside Megatron or beside another checkout.

    python benchmarks/startup.py                   # needs megatron-core and torch
    python benchmarks/startup.py --against PATH    # PATH holds another commit of moeconf

The commands take turns, so that a busy machine slows them alike, and each ratio is the median of
the ratios within a round. CPU time leaves out the wait for a core, so it is the steadier one.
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
CONFIG = "configs/deepseek-v3.yaml"
VALIDATE = [sys.executable, "-m", "moeconf", "validate"]
CLUSTER = ["--gpus", "2048", "--device", "h100"]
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


class Command(NamedTuple):
    words: list[str]
    checkout: Path = ROOT


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure(command: Command, variables: dict[str, str]) -> Cost:
    env = os.environ | variables | {"PYTHONPATH": str(command.checkout)}
    # Installed packages have their bytecode on disk, so the checkout is allowed it too.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command.words, cwd=command.checkout, env=env, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read().decode())
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(wall, usage.ru_utime + usage.ru_stime, megabytes)


def compare(commands: dict[str, Command], rounds: int, **variables: str) -> list[list[Cost]]:
    """Print a table of the commands' costs, and return each one's cost in every round."""
    for command in commands.values():
        measure(command, variables)  # warms the caches
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    order = list(commands)
    for _ in range(rounds):
        for name in order:
            costs[name].append(measure(commands[name], variables))
        order.reverse()  # so that none gains from its place in the round

    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, median of {rounds} runs\n")
    print("| Process | Wall time (ms) | CPU time (ms) | Peak memory (MB) |\n|---|--:|--:|--:|")
    for name, runs in costs.items():
        wall, cpu, megabytes = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {wall * 1000:,.0f} | {cpu * 1000:,.0f} | {megabytes:.0f} |")
    print()
    return list(costs.values())


def print_ratio(label: str, above: list[Cost], below: list[Cost]) -> None:
    pairs = list(zip(above, below, strict=True))
    clocks = {
        "CPU": [a.cpu / b.cpu for a, b in pairs],
        "wall": [a.wall / b.wall for a, b in pairs],
    }
    for clock, ratios in clocks.items():
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        print(f"{label}, {clock} time: {median:.3f} (quartiles {low:.3f} to {high:.3f})")


def beside_checkout(other: Path, rounds: int) -> None:
    words = [*VALIDATE, CONFIG]
    commands = {"this checkout": Command(words), str(other): Command(words, other)}
    # Both get fresh bytecode, and nothing is written into the other checkout.
    with tempfile.TemporaryDirectory() as cache:
        ours, theirs = compare(commands, rounds, PYTHONPYCACHEPREFIX=cache)
    print_ratio(f"this checkout / {other}", ours, theirs)


def beside_megatron(rounds: int) -> None:
    given = subprocess.check_output([sys.executable, "-c", GIVEN_VALUES, CONFIG], cwd=ROOT)
    # Without Transformer Engine, Megatron's constructor refuses to fuse these.
    values = json.loads(given) | dict.fromkeys(["moe_permute_fusion", "apply_rope_fusion"], False)
    with tempfile.TemporaryDirectory() as folder:
        copies = [shutil.copy(ROOT / CONFIG, f"{folder}/{n}.yaml") for n in range(FILES)]
        commands = {
            "Python doing nothing": [sys.executable, "-c", ""],
            "`moeconf validate`, 1 file": [*VALIDATE, CONFIG],
            f"`moeconf validate`, {FILES} files": [*VALIDATE, *copies],
            "`moeconf plan`, 2,048 GPUs": [*VALIDATE[:-1], "plan", CONFIG, *CLUSTER],
            "Megatron, import and construct": [sys.executable, "-c", MEGATRON, json.dumps(values)],
        }
        _, one, many, plan, megatron = compare({k: Command(v) for k, v in commands.items()}, rounds)
    print_ratio("Megatron / moeconf", megatron, one)
    print_ratio("planning / Megatron", plan, megatron)
    print_ratio(f"{FILES} files / 1 file", many, one)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--against", type=Path, metavar="PATH", help="another checkout of moeconf")
    parser.add_argument("--runs", type=int, help="default: 9, or 61 with --against")
    args = parser.parse_args()
    if args.runs is not None and args.runs < 2:
        parser.error("--runs must be at least 2")
    if args.against is None:
        beside_megatron(args.runs or 9)
    elif (args.against / "moeconf" / "__main__.py").is_file():
        beside_checkout(args.against.resolve(), args.runs or 61)
    else:
        parser.error(f"{args.against} is no checkout of moeconf")


if __name__ == "__main__":
    main()
