"""Time the construction of valid configs, by moeconf and, where it is installed, by Megatron.

    python benchmarks/construction.py

Each figure is the fastest of 101 batches of 20 constructions, in CPU time.
"""

import dataclasses
import functools
import importlib.util
import time
import timeit
import typing
import warnings
from collections.abc import Callable
from pathlib import Path

import yaml

from moeconf import MoEConfig

CONFIGS = Path(__file__).parents[1] / "configs"


def milliseconds(construct: Callable[[], object]) -> float:
    construct()
    batches = timeit.repeat(construct, timer=time.process_time, repeat=101, number=20)
    return min(batches) / 20 * 1000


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
    print("| config | moeconf, ms | all fields given, ms | Megatron, ms |\n|---|---|---|---|")
    for path in sorted(CONFIGS.glob("*.yaml")):
        values = yaml.safe_load(path.read_text(encoding="utf-8"))
        config = MoEConfig(**values)
        ours = milliseconds(functools.partial(MoEConfig, **values))
        resolved = milliseconds(functools.partial(MoEConfig, **config.to_dict()))
        theirs = "not installed"
        if importlib.util.find_spec("megatron"):
            theirs = f"{milliseconds(megatron_constructor(config, set(values))):.2f}"
        print(f"| {path.stem} | {ours:.2f} | {resolved:.2f} | {theirs} |")


if __name__ == "__main__":
    main()
