"""The experts in blockwise FP8 beside the same experts in bf16, on one Hopper GPU.

python -m benchmarks.fp8 [PART ...] [--shape NAME ...]
"""

import argparse
import contextlib
import io
import re
import sys
from functools import partial
from itertools import pairwise
from statistics import geometric_mean

import torch

from benchmarks.contenders import RANK_SHAPES, SHAPES, Experts, Inputs, Shape, make_inputs
from benchmarks.experts import Shapes, mebibytes
from benchmarks.measure import (
    kernel_milliseconds,
    kernel_times,
    milliseconds,
    parse_parts,
    print_header,
    print_row,
    relative_error,
)
from moeconf import MoEConfig, load
from moeconf_kernels import fused_experts, quantize_experts, reference_experts
from moeconf_kernels.trial import run_trial

TILING = {name: s for name, s in SHAPES.items() if s.hidden % 128 == s.intermediate % 128 == 0}
HEADLINE = ("Mixtral-8x7B", *RANK_SHAPES)
IN_FP8 = partial(fused_experts, fp8="blockwise")
STEPS = 200


def _contenders(inputs: Inputs) -> dict[str, Experts]:
    return {
        "bf16": fused_experts,
        "FP8, weights cached": partial(IN_FP8, quantized=quantize_experts(inputs.w1, inputs.w2)),
        "FP8, weights quantized in each pass": IN_FP8,
    }


def speed(shapes: Shapes) -> None:
    """Wall time, and the cached step's gain in summed kernel time."""
    gains = {}
    for name, shape in shapes.items():
        inputs = make_inputs(shape)
        steps = {each: partial(inputs.step, call) for each, call in _contenders(inputs).items()}
        if not gains:
            title = "Forward and backward: ms (times as fast as bf16)"
            print_header(title, "shape", *steps, "cached, in kernel time")
        base, *times = milliseconds(steps).values()
        steps.popitem()
        slow, fast = kernel_milliseconds(steps, rounds=2).values()
        gains[name] = [base / each for each in times] + [slow / fast]
        print_row([name, base, *(f"{ms:.2f} ({base / ms:.2f})" for ms in times), slow / fast])
    if gains.keys() >= set(HEADLINE):
        columns = zip(*(gains[name] for name in HEADLINE), strict=True)
        print_row([f"geometric mean of {', '.join(HEADLINE)}", "", *map(geometric_mean, columns)])


def profile(shapes: Shapes) -> None:
    columns = []
    for shape in shapes.values():
        inputs = make_inputs(shape)
        kernels = kernel_times(partial(inputs.step, _contenders(inputs)["FP8, weights cached"]))
        large = [us for kernel, us in kernels if re.search("gemm|quantize|activate|differ", kernel)]
        cells = [
            f"{us:.0f} ({work / us / 1e6:.{0 if name.startswith('fc') else 2}f})"
            for us, (name, work) in zip(large, _work(shape).items(), strict=True)
        ]
        columns.append([*cells, round(sum(us for _, us in kernels) - sum(large))])
    title = "Each kernel with cached weights: microseconds (TFLOP/s of a GEMM, TB/s of the others)"
    print_header(title, "kernel", *shapes)
    for row in zip([*_work(shape), "sort and sums over top-k"], *columns, strict=True):
        print_row(row)


def _work(shape: Shape) -> dict[str, int]:
    """In order of launch: a GEMM's operations, or the least bytes that another kernel moves."""
    rows = shape.tokens * shape.top_k
    outer, inner, by_token = (
        rows * shape.hidden,
        rows * shape.intermediate,
        shape.tokens * shape.hidden,
    )
    gemm = 2 * outer * shape.intermediate
    return {
        "quantize x": 2 * by_token + outer,
        "fc1": 2 * gemm,
        "activation": 5 * inner,
        "fc2": gemm,
        "quantize the output's gradient": 2 * by_token + 2 * outer,
        "fc2 dgrad": gemm,
        "back through the activation": 11 * inner,
        "fc2 wgrad": gemm,
        "fc1 dgrad": 2 * gemm,
        "quantize the transpose of x": 2 * by_token + outer,
        "fc1 wgrad": 2 * gemm,
    }


def accuracy(shapes: Shapes) -> None:
    title = "Relative error against the quantizing reference / against float32"
    print_header(title, "shape", "output", "x", "w1", "w2", "routing weights")
    for name, shape in shapes.items():
        inputs = make_inputs(shape)
        found, alike = inputs.step(IN_FP8), inputs.step(partial(reference_experts, fp8="blockwise"))
        exact = inputs.step(_in_float32)
        rows = zip(found, alike, exact, strict=True)
        errors = [(relative_error(a, b), relative_error(a, c)) for a, b, c in rows]
        print_row([name, *(f"{quantizing:.1e} / {exact:.1e}" for quantizing, exact in errors)])


def _in_float32(*tensors: torch.Tensor) -> torch.Tensor:
    x, w1, w2, expert_ids, weights = tensors
    return reference_experts(x.float(), w1.float(), w2.float(), expert_ids, weights)


def memory(shapes: Shapes) -> None:
    for index, (name, shape) in enumerate(shapes.items()):
        inputs = make_inputs(shape)
        contenders = _contenders(inputs)
        if index == 0:
            title = "MiB besides the inputs and cached weights: kept for backward / at the peak"
            print_header(title, "shape", *contenders)
        used = ["{:.0f} / {:.0f}".format(*mebibytes(inputs, each)) for each in contenders.values()]
        print_row([name, *used])


def training(_: Shapes) -> None:
    """`moeconf run --steps 200`. The torch backend, which emulates FP8, needs a smaller layer."""
    layer, in_fp8 = load("configs/qwen3-30b-a3b.yaml"), {"fp8": "e4m3", "fp8_recipe": "blockwise"}
    runs = {"bf16": {}, "FP8": in_fp8}
    _compare_losses("Qwen3-30B-A3B's layer", layer, None, runs)
    runs["FP8 in torch"] = in_fp8 | {"moe_backend": "torch"}
    eighth = layer.with_overrides(num_moe_experts=16)
    _compare_losses("an eighth of its experts and tokens", eighth, 2048, runs)


def _compare_losses(
    title: str, config: MoEConfig, tokens: int | None, runs: dict[str, dict[str, str]]
) -> None:
    losses = [_losses(config.with_overrides(**edit), tokens) for edit in runs.values()]
    print_header(f"The loss of moeconf run on {title}", "step", *runs)
    for step in 0, 5, 10, 20, 50, 100, STEPS:
        print_row([step, *(f"{each[step]:.4f}" for each in losses)])
    pairs = [list(zip(before, after, strict=True)) for before, after in pairwise(losses)]
    ratios = (max(abs(b / a - 1) for a, b in pair) for pair in pairs)
    print_row(["widest gap to the column before", "", *(f"{each:.1%}" for each in ratios)])
    gaps = (max(abs(b - a) for a, b in pair) for pair in pairs)
    print_row(["widest in absolute terms", "", *(f"{each:.4f}" for each in gaps)])


def _losses(config: MoEConfig, tokens: int | None) -> list[float]:
    with contextlib.redirect_stdout(report := io.StringIO()):
        if run_trial(config, "cuda", STEPS, tokens):
            sys.exit(report.getvalue())
    found = re.findall(r"^step \d+ +loss (\S+)", report.getvalue(), re.MULTILINE)
    return [float(loss) for loss in found]


PARTS = {part.__name__: part for part in (speed, profile, accuracy, memory, training)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=TILING, default=TILING)
    args = parse_parts(parser, PARTS)
    for part in args.parts:
        PARTS[part]({name: TILING[name] for name in args.shape})
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
