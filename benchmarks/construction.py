"""Time the construction of valid configs, by moeconf and, where it is installed, by Megatron.

    python benchmarks/construction.py

Each figure is the median of 101 batches of 20 constructions, in CPU time. The constructors take
turns, so that a busy machine slows them alike.
"""

import dataclasses
import functools
import importlib.util
import statistics
import time
import timeit
import typing
import warnings
from collections.abc import Callable
from pathlib import Path

import yaml

from moeconf import MoEConfig

CONFIGS = Path(__file__).parents[1] / "configs"
ROUNDS, BATCH = 101, 20


def milliseconds(constructors: list[Callable[[], object]]) -> list[float]:
    timers = [timeit.Timer(construct, timer=time.process_time) for construct in constructors]
    rounds = [[timer.timeit(BATCH) for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(batches) / BATCH * 1000 for batches in zip(*rounds, strict=True)]


def megatron_constructor(config: MoEConfig, keys: set[str]) -> Callable[[], object]:
    """Megatron's constructor, with the same keys in the form that it wants."""
    if not hasattr(typing, "override"):  # Megatron needs only this from Python 3.12
        vars(typing)["override"] = importlib.import_module("typing_extensions").override
    # Megatron asks for Transformer Engine before it accepts these.
    theirs = config.with_overrides(moe_permute_fusion=False, apply_rope_fusion=False).to_megatron()
    names = keys.intersection(field.name for field in dataclasses.fields(theirs))
    cls: Callable[..., object] = theirs.__class__
    return functools.partial(cls, **{name: getattr(theirs, name) for name in names})


def main() -> None:
    warnings.simplefilter("ignore")
    print("| Config | moeconf (ms) | All fields given (ms) | Megatron (ms) | moeconf / Megatron |")
    print("|---|--:|--:|--:|--:|")
    for path in sorted(CONFIGS.glob("*.yaml")):
        values = yaml.safe_load(path.read_text(encoding="utf-8"))
        config = MoEConfig(**values)
        constructors: list[Callable[[], object]] = [
            functools.partial(MoEConfig, **given) for given in (values, config.to_dict())
        ]
        if importlib.util.find_spec("megatron"):
            constructors.append(megatron_constructor(config, set(values)))
        ours, resolved, *theirs = milliseconds(constructors)
        beside = f"{theirs[0]:.2f} | {ours / theirs[0]:.1f}" if theirs else "not installed |"
        print(f"| {path.stem} | {ours:.2f} | {resolved:.2f} | {beside} |")


if __name__ == "__main__":
    main()
