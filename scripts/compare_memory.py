"""Compare predicted with measured peak memory, and draw the chart of docs/memory.md.

    python -m scripts.compare_memory
    python -m scripts.compare_memory --nvidia RUNS.jsonl --checkout MEGATRON_LM --chart FILE.png

A line of RUNS.jsonl has the `path` of a functional test's model_config.yaml in the checkout, its
`device`, `gpus` and `vocab_size`, and the `allocated_bytes` and `peak_bytes` of its golden values.
"""

import argparse
import json
import shlex
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import moeconf
from moeconf.model.memory import GIB

MEASURED = Path(__file__).parents[1] / "tests" / "memory"
SMALL_ERROR = 200 * 2**20


class Run(NamedTuple):
    name: str
    predicted: int
    measured: int

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def rows_of(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def own_runs(name: str) -> Iterator[Run]:
    for row in rows_of(MEASURED / name):
        env = moeconf.Environment(row["gpus"], "h100")
        stages = moeconf.explain(shlex.split(row["flags"]), env=env)["memory"]["stages"]
        yield Run(row["id"], stages[row["stage"]]["peak"], row["peak_bytes"])


def nvidia_runs(runs: Path, checkout: Path) -> Iterator[Run]:
    for row in rows_of(runs):
        env, path = moeconf.Environment(row["gpus"], row["device"]), checkout / row["path"]
        summary = moeconf.explain(path, env=env, overrides={"vocab_size": row["vocab_size"]})
        last, name = summary["memory"]["stages"][-1], f"{path.parent.name} on {row['device']}"
        if row.get("gpus_guessed"):  # then the optimizer's share is not known
            above_state = last["activations"] + last["transient"]
            yield Run(name, above_state, row["peak_bytes"] - row["allocated_bytes"])
        else:
            yield Run(name, last["peak"], row["peak_bytes"])


def draw(sets: dict[str, list[Run]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    sizes, errors = figure.subplots(1, 2)
    for (label, runs), marker in zip(sets.items(), "s^o", strict=False):
        measured = [run.measured / GIB for run in runs]
        style = {"s": 22, "marker": marker, "alpha": 0.7}
        sizes.scatter(measured, [run.predicted / GIB for run in runs], label=label, **style)
        errors.scatter(measured, [100 * run.error for run in runs], **style)
    sizes.axline((1, 1), (2, 2), color="black", linewidth=0.6)
    sizes.set(yscale="log", ylabel="predicted peak (GiB)")
    sizes.yaxis.set_major_formatter("{x:g}")
    sizes.legend(frameon=False)
    errors.axhspan(-5, 5, color="#cbd2d9", alpha=0.4, zorder=0)
    errors.set(ylabel="error (%)", ylim=(-15, 15))
    for axes in (sizes, errors):
        axes.set(xscale="log", xlabel="measured peak (GiB)")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nvidia", type=Path, metavar="RUNS.jsonl")
    parser.add_argument("--checkout", type=Path, default=Path(), help="of NVIDIA/Megatron-LM")
    parser.add_argument("--chart", metavar="FILE.png")
    args = parser.parse_args()
    sets = {
        "one H100": list(own_runs("measured.jsonl")),
        "one H100, measured afterwards": list(own_runs("measured_afterwards.jsonl")),
    }
    if args.nvidia:
        sets["NVIDIA's functional tests"] = list(nvidia_runs(args.nvidia, args.checkout))
    for label, runs in sets.items():
        median = statistics.median(abs(run.error) for run in runs)
        close = [abs(r.error) <= 0.1 or abs(r.predicted - r.measured) <= SMALL_ERROR for r in runs]
        print(f"{label}: median error {median:.1%}")
        print(f"  {sum(abs(run.error) <= 0.05 for run in runs)} of {len(runs)} within 5%")
        print(f"  {sum(close)} of {len(runs)} within 10% or 200 MiB")
        for run in sorted(runs, key=lambda run: -abs(run.error))[:3]:
            print(f"  {run.error:+.1%} {run.name}")
    if args.chart:
        draw(sets, args.chart)


if __name__ == "__main__":
    main()
