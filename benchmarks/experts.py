"""The fused experts beside their peers and the cuBLAS bound, in bf16 on one GPU.

python -m benchmarks.experts [PART ...] [--shape NAME ...] [--chart FILE]

The peers need transformers, and `pip install --no-deps llamafactory==0.9.5`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

from benchmarks.chart import draw_chart
from benchmarks.contenders import (
    CONTENDERS,
    MAIN_SHAPES,
    PEERS,
    SHAPES,
    Experts,
    Inputs,
    Shape,
    bound_products,
    grouped_mm,
    make_inputs,
)
from benchmarks.measure import (
    Step,
    captured,
    hardware,
    kernel_times,
    milliseconds,
    print_header,
    print_row,
)
from moeconf_kernels import fused_experts

Shapes = dict[str, Shape]
MIB = 2**20


def speed(shapes: Shapes) -> dict[str, dict[str, float]]:
    """Returns each contender's share of the bound."""
    ratios = [f"{peer} / moeconf" for peer in PEERS]
    columns = "shape", "bound", *CONTENDERS, "bound / moeconf", *ratios, "Zipf / even"
    print_header("Forward and backward, ms", *columns)
    shares = {}
    for name, shape in shapes.items():
        times = _time_steps(shape)
        ours = times["moeconf"]
        shares[name] = {contender: times["bound"] / times[contender] for contender in CONTENDERS}
        absolute = (times[each] for each in ("bound", *CONTENDERS))
        relative = (times[each] / ours for each in ("bound", *PEERS, "skewed"))
        print_row([f"{name} {tuple(shape)}", *absolute, *relative])
    if MAIN_SHAPES.keys() <= shares.keys():
        print("\nBound over time, geometric mean of the first five shapes:")
        for contender in CONTENDERS:
            mean = statistics.geometric_mean(shares[name][contender] for name in MAIN_SHAPES)
            print(f"{contender} {mean:.3f}")
    return shares


def _time_steps(shape: Shape) -> dict[str, float]:
    inputs = make_inputs(shape)
    _require_agreement(inputs)
    products = bound_products(shape, inputs).values()
    steps = {name: partial(inputs.step, experts) for name, experts in CONTENDERS.items()}
    skewed = partial(make_inputs(shape, skewed=True).step, fused_experts)
    return milliseconds({"bound": lambda: [p() for p in products], **steps, "skewed": skewed})


def _require_agreement(inputs: Inputs) -> None:
    ours = inputs.step(fused_experts)
    for name, peer in PEERS.items():
        for mine, theirs in zip(ours, inputs.step(peer), strict=True):
            if not (mine - theirs).norm() < 0.02 * theirs.norm():
                sys.exit(f"moeconf and {name} do not compute the same")


@torch.no_grad()
def small(shapes: Shapes) -> None:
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


def memory(shapes: Shapes) -> None:
    title = "MiB besides the inputs: kept for backward / at the peak, gradients included"
    print_header(title, "shape", "first product", *CONTENDERS)
    for name, shape in shapes.items():
        inputs = make_inputs(shape)
        used = ["{:.0f} / {:.0f}".format(*_mebibytes(inputs, e)) for e in CONTENDERS.values()]
        print_row([name, round(shape.tokens * shape.top_k * shape.width * 4 / MIB), *used])


def _mebibytes(inputs: Inputs, experts: Experts) -> tuple[float, float]:
    inputs.step(experts)  # a peer tunes itself on the first call
    before = torch.cuda.memory_allocated()
    y = inputs.forward(experts)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    del y
    torch.cuda.reset_peak_memory_stats()
    inputs.step(experts)
    return kept / MIB, (torch.cuda.max_memory_allocated() - before) / MIB


def scaling(shapes: Shapes) -> None:
    print_header("Ten times the tokens", "shape", "time", "kept memory", "peak memory")
    name, shape = next(iter(shapes.items()))
    few, many = (make_inputs(shape._replace(tokens=n * shape.tokens)) for n in (1, 10))
    steps = {"few": partial(few.step, fused_experts), "many": partial(many.step, fused_experts)}
    times = milliseconds(steps, each_ms=500)
    sizes = zip(_mebibytes(many, fused_experts), _mebibytes(few, fused_experts), strict=True)
    print_row([name, times["many"] / times["few"], *(large / small for large, small in sizes)])


def cold(shapes: Shapes) -> None:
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


def profile(shapes: Shapes) -> None:
    for index, (name, shape) in enumerate(shapes.items()):
        inputs = make_inputs(shape)
        products = bound_products(shape, inputs)
        if index == 0:
            title = "Each kernel / its cuBLAS product, microseconds"
            print_header(title, "shape", *products, "sums over top-k", "the rest")
        # In one sequence, so that both run at the same clock speed.
        kernels = kernel_times(partial(_step_and_products, inputs, list(products.values())))
        ours = [us for kernel, us in kernels if kernel in ("row_product", "weight_gradient")]
        floors = [us for kernel, us in kernels if "nvjet" in kernel or "gemm" in kernel]
        sums = sum(us for kernel, us in kernels if kernel == "_combine")
        rest = sum(us for _, us in kernels) - sum(ours) - sum(floors) - sums
        pairs = (f"{mine:.0f} / {floor:.0f}" for mine, floor in zip(ours, floors, strict=True))
        print_row([name, *pairs, round(sums), round(rest)])


def _step_and_products(inputs: Inputs, products: list[Step]) -> None:
    inputs.step(fused_experts)
    for product in products:
        product()


PARTS = {part.__name__: part for part in (speed, small, memory, scaling, cold, profile)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--chart", metavar="FILE", help="draw the speeds")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    print(hardware())
    for part in args.parts or PARTS:
        shares = PARTS[part]({name: SHAPES[name] for name in args.shape})
        if shares and args.chart:
            draw_chart(shares, hardware(), args.chart)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
