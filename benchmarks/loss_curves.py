"""Train a small language model with Transformer Engine's experts and with the fused ones.

python -m benchmarks.loss_curves train RESULTS.json [--text FILE]    on a Hopper GPU
python -m benchmarks.loss_curves show RESULTS.json [--chart FILE]

Every run starts from the same weights and reads the same bytes in the same order.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import sys
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import measure
from benchmarks.chart import draw_losses

MODEL = {
    "num_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "kv_channels": 64,
    "num_moe_experts": 16,
    "moe_router_topk": 4,
    "moe_ffn_hidden_size": 256,
    "moe_aux_loss_coeff": 1e-2,
}
VOCABULARY, SEQUENCE, BATCH = 256, 512, 16
STEPS, WARM_UP_STEPS, LAST_STEPS = 300, 30, 50
LEARNING_RATE = 1e-3


class Run(NamedTuple):
    precision: str
    experts: str

    def __str__(self) -> str:
        return f"{self.experts}, {self.precision}"


DEFAULT, CUTLASS, FUSED = "Transformer Engine", "its CUTLASS GEMMs", "moeconf"
RUNS = (
    Run("bf16", DEFAULT),
    Run("bf16", CUTLASS),
    Run("bf16", FUSED),
    Run("FP8", DEFAULT),
    Run("FP8", FUSED),
)
EXACT = Run("float32", DEFAULT)
"""It takes only the first step, to show how far rounding moves that step's gradients."""


def standard_library_source() -> bytes:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(file.read_bytes() for file in files)


def make_batches(text: bytes) -> torch.Tensor:
    """[steps, one micro-batch, batch, sequence + 1] bytes, shuffled. None is read twice."""
    needed = STEPS * BATCH * (SEQUENCE + 1)
    if len(text) < needed:
        sys.exit(f"The text has {len(text):,} bytes, and the runs need {needed:,}.")
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    windows = tokens.unfold(0, SEQUENCE + 1, SEQUENCE + 1)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order[: STEPS * BATCH]].view(STEPS, 1, BATCH, -1).long()


def learning_rate(step: int) -> float:
    """A linear warm-up, and a cosine down to a tenth."""
    warm_up = min(1.0, (step + 1) / WARM_UP_STEPS)
    return LEARNING_RATE * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def make_job(run: Run) -> Any:
    from benchmarks import megatron_job as jobs  # `show` needs no Megatron

    def build(fused: bool, **precision: Any) -> torch.nn.Module:
        return jobs.build_gpt(jobs.make_config(**MODEL, **precision), fused, VOCABULARY, SEQUENCE)

    precisions = {
        "bf16": {},
        "FP8": jobs.FP8,
        "float32": {"bf16": False, "params_dtype": torch.float32},
    }
    gpt = build(run.experts == FUSED, **precisions[run.precision])
    for parameter, start in zip(gpt.parameters(), build(False).parameters(), strict=True):
        parameter.data.copy_(start)
    return jobs.Job(jobs.in_ddp(gpt), lr=LEARNING_RATE, adam_beta2=0.95)


def train_one(run: Run, text: bytes, folder: Path) -> list[float]:
    """The losses. The first step's gradients go into `folder`."""
    from benchmarks import megatron_job as jobs

    batches = make_batches(text)
    with jobs.one_rank(), jobs.cutlass_gemms(run.experts == CUTLASS):
        job, losses = make_job(run), []
        fused_layers = jobs.watch_fused_layers(job.model)
        for step, tokens in enumerate(batches[:1] if run == EXACT else batches):
            for group in job.optimizer.param_groups:
                group["lr"] = learning_rate(step)
            losses.append(round(job.backward(tokens).item(), 4))
            if step == 0:
                torch.save(by_kind(job.gradients()), folder / str(run))
            job.update()
    if set(fused_layers) != {MODEL["num_layers"] if run.experts == FUSED else 0}:
        raise RuntimeError(f"{set(fused_layers)} layers ran fused in the run {run}")
    return losses


def by_kind(gradients: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    experts = [each.flatten() for name, each in gradients.items() if ".experts." in name]
    others = [each.flatten() for name, each in gradients.items() if ".experts." not in name]
    return {"experts": torch.cat(experts).cpu(), "others": torch.cat(others).cpu()}


def train(text: bytes) -> dict[str, Any]:
    """The runs share the GPU, each in a process of its own."""
    make_batches(text)  # a text that is too short is refused before they start
    runs, spawn = (*RUNS, EXACT), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(len(runs), spawn) as pool:
        started = {run: pool.submit(train_one, run, text, Path(name)) for run in runs}
        losses = {run: future.result() for run, future in started.items()}
        gradients = {run: torch.load(Path(name, str(run))) for run in runs}

    def distances(run: Run, other: Run) -> dict[str, float]:
        return {
            kind: measure.relative_error(found, gradients[other][kind])
            for kind, found in gradients[run].items()
        }

    results = {
        str(run): {
            "gradients from Transformer Engine's": distances(run, Run(run.precision, DEFAULT)),
            "gradients from float32": distances(run, EXACT),
            "losses": losses[run],
        }
        for run in RUNS
    }
    return {"hardware": measure.hardware(), "runs": results}


def show(results: dict[str, Any]) -> None:
    runs = results["runs"]
    means = {name: statistics.mean(each["losses"][-LAST_STEPS:]) for name, each in runs.items()}
    distances = "gradients from Transformer Engine's", "gradients from float32"
    columns = "run", f"mean loss of the last {LAST_STEPS} steps", "from Transformer Engine's"
    title = f"{results['hardware']}. The first step's gradients are of the experts / the rest."
    measure.print_header(title, *columns, *distances)
    for run in RUNS:
        mean, theirs = means[str(run)], means[str(Run(run.precision, DEFAULT))]
        errors = ["{experts:.1e} / {others:.1e}".format(**runs[str(run)][key]) for key in distances]
        measure.print_row([run, f"{mean:.4f}", f"{mean / theirs - 1:+.2%}", *errors])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["train", "show"])
    parser.add_argument("results", type=Path, help="the file that `train` writes")
    parser.add_argument("--text", type=Path, help="in place of the standard library's source")
    parser.add_argument("--chart", metavar="FILE", help="draw the curves there")
    args = parser.parse_args()
    if args.action == "train":
        if not torch.cuda.is_available():
            sys.exit("This benchmark needs a CUDA device.")
        text = args.text.read_bytes() if args.text else standard_library_source()
        args.results.write_text(json.dumps(train(text)) + "\n")
    results = json.loads(args.results.read_text())
    show(results)
    if args.chart:
        curves = {run: results["runs"][str(run)]["losses"] for run in RUNS}
        draw_losses(curves, results["hardware"], args.chart)


if __name__ == "__main__":
    main()
