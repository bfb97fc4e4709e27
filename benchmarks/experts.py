"""The fused experts beside their peers and the cuBLAS bound, in bf16 on one GPU.

python -m benchmarks.experts [PART ...] [--shape NAME ...] [--contender NAME ...] [--chart FILE]

docs/performance.md says how to install the peers.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks.chart import draw_chart
from benchmarks.contenders import (
    CONTENDERS,
    MODEL_SHAPES,
    SHAPES,
    Experts,
    Inputs,
    Shape,
    bound_gemms,
    grouped_mm,
    make_inputs,
)
from benchmarks.measure import (
    Step,
    captured,
    hardware,
    kernel_milliseconds,
    kernel_times,
    milliseconds,
    parse_parts,
    print_header,
    print_row,
)
from moeconf_kernels import fused_experts

Shapes = dict[str, Shape]
Contenders = dict[str, Experts]
Times = dict[str, dict[str, float]]
"""Milliseconds, by shape and contender."""
MIB = 2**20
_OUR_GEMMS = ("gemm", "wgrad")


def speed(shapes: Shapes, contenders: Contenders) -> Times:
    wall: Times = {}
    in_kernels: Times = {}
    for name, shape in shapes.items():
        inputs = make_inputs(shape)
        _require_agreement(inputs, contenders)
        steps: dict[str, Step] = {"bound": partial(_run, bound_gemms(shape, inputs).values())}
        steps |= {each: partial(inputs.step, experts) for each, experts in contenders.items()}
        wall[name], in_kernels[name] = milliseconds(steps), kernel_milliseconds(steps)
    _print_times("Forward and backward, wall time", wall)
    _print_times("Forward and backward, summed kernel time", in_kernels)
    return wall


def _run(steps: Iterable[Step]) -> None:
    for step in steps:
        step()


def _require_agreement(inputs: Inputs, contenders: Contenders) -> None:
    ours = inputs.step(fused_experts)
    for name, experts in contenders.items():
        for mine, theirs in zip(ours, inputs.step(experts), strict=True):
            if not (mine - theirs).norm() < 0.02 * theirs.norm():
                sys.exit(f"moeconf and {name} do not compute the same")


def _print_times(title: str, times: Times) -> None:
    _, *contenders = next(iter(times.values()))
    print_header(f"{title}: ms (bound over time)", "shape", "bound", *contenders)
    for name, row in times.items():
        cells = (f"{row[each]:.2f} ({row['bound'] / row[each]:.2f})" for each in contenders)
        print_row([name, row["bound"], *cells])
    if MODEL_SHAPES.keys() <= times.keys():
        rows = [times[name] for name in MODEL_SHAPES]
        means = (geometric_mean(row["bound"] / row[each] for row in rows) for each in contenders)
        print_row([f"geometric mean of {len(rows)} models", "", *(f"{m:.3f}" for m in means)])


def skew(shapes: Shapes, _: Contenders) -> None:
    print_header("Experts drawn by Zipf's law", "shape", "time over that with even routing")
    for name, shape in shapes.items():
        even, skewed = make_inputs(shape), make_inputs(shape, skewed=True)
        steps = {
            "even": partial(even.step, fused_experts),
            "zipf": partial(skewed.step, fused_experts),
        }
        times = milliseconds(steps, each_ms=80)
        print_row([name, times["zipf"] / times["even"]])


@torch.no_grad()
def small(shapes: Shapes, _: Contenders) -> None:
    rate = _read_rate()
    title = f"Forward in a CUDA graph, microseconds; the GPU reads {rate / 1e9:.2f} TB/s"
    print_header(title, "shape", "tokens", "moeconf", "`grouped_mm`", "ratio", "of the read rate")
    for name, shape in shapes.items():
        for tokens in 1, 16, 256:
            inputs = make_inputs(shape._replace(tokens=tokens))
            graphs = {
                "ours": captured(partial(inputs.forward, fused_experts)),
                "theirs": captured(partial(inputs.forward, grouped_mm)),
            }
            ours, theirs = milliseconds(graphs, each_ms=20).values()
            chosen = len(inputs.expert_ids.unique()) * (inputs.w1[0].nbytes + inputs.w2[0].nbytes)
            absolute = round(1e3 * ours), round(1e3 * theirs)
            print_row([name, tokens, *absolute, theirs / ours, chosen / ours / rate])


def _read_rate() -> float:
    """Bytes a millisecond, in a sum over 4 GiB."""
    values = torch.randn(2**30, device="cuda")
    return values.nbytes / milliseconds({"sum": values.sum}, each_ms=20)["sum"]


def memory(shapes: Shapes, contenders: Contenders) -> None:
    title = "MiB besides the inputs: kept for backward / at the peak, gradients included"
    print_header(title, "shape", "pre-activation", *contenders)
    for name, shape in shapes.items():
        inputs = make_inputs(shape)
        used = ["{:.0f} / {:.0f}".format(*mebibytes(inputs, e)) for e in contenders.values()]
        print_row([name, round(shape.tokens * shape.top_k * shape.intermediate * 4 / MIB), *used])


def mebibytes(inputs: Inputs, experts: Experts) -> tuple[float, float]:
    inputs.step(experts)  # a peer tunes itself on the first call
    before = torch.cuda.memory_allocated()
    y = inputs.forward(experts)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    del y
    torch.cuda.reset_peak_memory_stats()
    inputs.step(experts)
    return kept / MIB, (torch.cuda.max_memory_allocated() - before) / MIB


def scaling(shapes: Shapes, _: Contenders) -> None:
    print_header("Ten times the tokens", "shape", "time", "kept memory", "peak memory")
    name, shape = next(iter(shapes.items()))
    few, many = (make_inputs(shape._replace(tokens=n * shape.tokens)) for n in (1, 10))
    steps = {"few": partial(few.step, fused_experts), "many": partial(many.step, fused_experts)}
    times = milliseconds(steps, each_ms=500)
    sizes = zip(mebibytes(many, fused_experts), mebibytes(few, fused_experts), strict=True)
    print_row([name, times["many"] / times["few"], *(large / small for large, small in sizes)])


def cold(shapes: Shapes, _: Contenders) -> None:
    print_header("First step of a new process with an empty Triton cache", "shape", "seconds")
    name, shape = next(iter(shapes.items()))
    code = f"from benchmarks.experts import first_step; print(first_step({tuple(shape)}))"
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TRITON_CACHE_DIR": cache}
        print_row([name, float(subprocess.check_output([sys.executable, "-c", code], env=env))])


def first_step(sizes: tuple[int, ...]) -> float:
    inputs = make_inputs(Shape(*sizes))
    start = time.perf_counter()
    inputs.step(fused_experts)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def profile(shapes: Shapes, _: Contenders) -> None:
    for index, (name, shape) in enumerate(shapes.items()):
        inputs = make_inputs(shape)
        gemms = bound_gemms(shape, inputs)
        if index == 0:
            title = "Each kernel / its cuBLAS GEMM, microseconds"
            print_header(title, "shape", *gemms, "sums over top-k", "the rest")
        # In one sequence, so that both run at the same clock speed.
        kernels = kernel_times(
            partial(_run, [partial(inputs.step, fused_experts), *gemms.values()])
        )
        ours = [us for kernel, us in kernels if kernel in _OUR_GEMMS]
        others = [(kernel, us) for kernel, us in kernels if kernel not in _OUR_GEMMS]
        floors = [us for kernel, us in others if "nvjet" in kernel or "gemm" in kernel]
        sums = sum(us for kernel, us in others if kernel == "_combine")
        rest = sum(us for _, us in others) - sum(floors) - sums
        pairs = (f"{mine:.0f} / {floor:.0f}" for mine, floor in zip(ours, floors, strict=True))
        print_row([name, *pairs, round(sums), round(rest)])


PARTS = {part.__name__: part for part in (speed, skew, small, memory, scaling, cold, profile)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--chart", metavar="FILE", help="draw the speeds")
    args = parse_parts(parser, PARTS)
    shapes = {name: SHAPES[name] for name in args.shape}
    contenders = {name: CONTENDERS[name] for name in args.contender}
    for part in args.parts:
        times = PARTS[part](shapes, contenders)
        if times and args.chart:
            draw_chart(times, hardware(), args.chart)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
