"""Compare predicted with measured peak memory, and draw the chart of docs/evidence.md.

    python -m scripts.compare_memory
    python -m scripts.compare_memory --checkout ../Megatron-LM --chart docs/memory.png

NVIDIA's runs need a checkout of NVIDIA/Megatron-LM at d98e8a6, which has their configs.
"""

import argparse
import itertools
import shlex
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import moeconf
from moeconf.model.memory import GIB
from scripts.evidence import EVIDENCE, rows_of

OWN_RUNS = {
    "One H100, first set": ("measured.jsonl", "h100", None),
    "One H100, held out": ("measured-afterwards.jsonl", "h100", None),
    "One H200 with Transformer Engine, held out": ("measured-te.jsonl", "h200", "2.21"),
}
"""Each set's file, its GPU, and its version of Transformer Engine."""


class Run(NamedTuple):
    name: str
    predicted: int
    measured: int

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def own_runs(label: str) -> Iterator[Run]:
    name, device, engine = OWN_RUNS[label]
    for row in rows_of(EVIDENCE / name):
        env = moeconf.Environment(row["gpus"], device, engine and {"transformer_engine": engine})
        overrides = {"moe_backend": "triton"} if row.get("fused") else {}
        summary = moeconf.explain(shlex.split(row["flags"]), env=env, overrides=overrides)
        yield Run(row["id"], summary["memory"]["stages"][row["stage"]]["peak"], row["peak_bytes"])


def nvidia_runs(checkout: Path) -> Iterator[Run]:
    for row in rows_of(EVIDENCE / "nvidia.jsonl"):
        env, path = moeconf.Environment(row["gpus"], row["device"]), checkout / row["path"]
        summary = moeconf.explain(path, env=env, overrides={"vocab_size": row["vocab_size"]})
        last, name = summary["memory"]["stages"][-1], f"{path.parent.name} on {row['device']}"
        if row.get("gpus_guessed"):  # then the optimizer's share is not known
            above_state = last["activations"] + last["transient"]
            yield Run(name, above_state, row["peak_bytes"] - row["allocated_bytes"])
        else:
            yield Run(name, last["peak"], row["peak_bytes"])


def table_row(label: str, runs: list[Run]) -> str:
    median = statistics.median(abs(run.error) for run in runs)
    close = sum(abs(run.error) <= 0.05 for run in runs)
    worst = max(runs, key=lambda run: abs(run.error))
    return f"| {label} | {len(runs)} | {median:.1%} | {close} | {worst.error:+.1%} |"


def draw(sets: dict[str, list[Run]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    sizes, errors = figure.subplots(1, 2)
    for (label, runs), marker in zip(sets.items(), "s^Do", strict=False):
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
    parser.add_argument("--checkout", type=Path, help="of NVIDIA/Megatron-LM")
    parser.add_argument("--chart", metavar="FILE.png")
    args = parser.parse_args()
    if args.checkout and not (args.checkout / "tests/functional_tests").is_dir():
        parser.error(f"{args.checkout} is no checkout of NVIDIA/Megatron-LM")
    sets = {label: list(own_runs(label)) for label in OWN_RUNS}
    if args.checkout:
        sets["NVIDIA's functional tests"] = list(nvidia_runs(args.checkout))
    print("| Runs | Count | Median error | Within 5% | Largest error |\n|---|--:|--:|--:|--:|")
    for label, runs in sets.items():
        print(table_row(label, runs))
    print("\nThe largest errors:")
    for run in sorted(itertools.chain(*sets.values()), key=lambda run: -abs(run.error))[:5]:
        print(f"  {run.error:+.1%} {run.name}")
    if not args.checkout:
        print("\nNVIDIA's runs were left out. Give --checkout for them.")
    if args.chart:
        draw(sets, args.chart)


if __name__ == "__main__":
    main()
