"""Compare the memory of whole jobs with the figures that their authors give.

    python -m scripts.published_jobs ../ms-swift ../slime ../verl ../Megatron-Bridge

Each row of evidence/whole-jobs.jsonl names a recipe in one of these checkouts. None is ever run.
"""

import argparse
import contextlib
import functools
import operator
import statistics
import tempfile
from pathlib import Path
from typing import Any

import yaml

from moeconf import Environment
from moeconf.checking import check
from moeconf.config.subject import Unknown
from moeconf.model.memory import GIB
from scripts.evidence import EVIDENCE, rows_of

_LARGE_MISS = 0.2


def estimate(row: dict[str, Any], scratch: Path) -> float:
    """In GiB. `gpu` is all that the card shows, so it is compared with the peak and its allowance.

    Raises `Unknown` for a job that cannot be sized.
    """
    path = Path(row["path"])
    if "item" in row:  # a verification card holds its commands as text
        card = yaml.safe_load(path.read_text("utf-8"))
        path = scratch / "job.sh"
        path.write_text(functools.reduce(operator.getitem, row["item"], card)["command"], "utf-8")
    env = Environment(device=row.get("device", "h100"), variables=row.get("variables"))
    sizing = check(path, env=env, overrides=row.get("set")).sizing()
    if row["figure"] == "host":
        return sizing.host().peak / GIB
    if row["figure"] == "gpu":
        return sizing.fullest().needed / GIB
    return sizing.training().peak / GIB


def compare(rows: list[dict[str, Any]]) -> list[float]:
    """Print a line for each row, and return the errors."""
    errors = []
    for row in rows:
        name = " ".join([row["path"], *row.get("item", ())[1:]])
        try:
            with tempfile.TemporaryDirectory() as scratch:
                predicted = estimate(row, Path(scratch))
        except Unknown as unknown:
            print(f"| {name} | {row['figure']} | {row['gib']:,} | no {unknown.name} | |")
            continue
        errors.append(predicted / row["gib"] - 1)
        print(
            f"| {name} | {row['figure']} | {row['gib']:,} | {predicted:,.1f} | {errors[-1]:+.0%} |"
        )
    return errors


def summary(name: str, errors: list[float]) -> str:
    sizes = list(map(abs, errors))
    misses = sum(size > _LARGE_MISS for size in sizes)
    median = statistics.median(sizes)
    return (
        f"{name}: {len(sizes)} figures, median error {median:.1%}, {misses} over {_LARGE_MISS:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkouts", nargs="+", type=Path)
    rows = rows_of(EVIDENCE / "whole-jobs.jsonl")
    errors = {}
    print("| Recipe | Figure | Published (GiB) | Predicted (GiB) | Error |\n|---|---|--:|--:|--:|")
    for checkout in parser.parse_args().checkouts:
        own = [row for row in rows if (checkout / row["path"]).is_file()]
        if not own:
            parser.error(f"{checkout} has none of the recipes")
        with contextlib.chdir(checkout):
            errors[own[0]["repo"]] = compare(own)
    errors["all"] = [error for each in errors.values() for error in each]
    print("", *(summary(name, each) for name, each in errors.items() if each), sep="\n")


if __name__ == "__main__":
    main()
