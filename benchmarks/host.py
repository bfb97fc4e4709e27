"""The host's time for an eager step of the experts, forward and backward, on a GPU.

python -m benchmarks.host [--beside CHECKOUT]

Each checkout of moeconf runs in a process of its own, and they take turns.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.contenders import Shape, make_inputs
from benchmarks.measure import hardware, print_header, print_row
from moeconf_kernels import fused_experts

SHAPES = ((2048, 2048, 768, 128, 8), (4096, 2048, 768, 128, 8), (32768, 2048, 768, 16, 1))
ROUNDS, BURSTS = 5, 5
STEPS = 8
"""So few that the host never waits for room in the GPU's queue."""


def measure(shape: Shape, layers: int) -> tuple[float, float]:
    """Milliseconds for each step of a burst: until it has been launched, and until it is done.

    As in a model, one call of autograd goes back through `layers` steps.
    """
    inputs, launched, done = make_inputs(shape), [], []
    trained = inputs.x, inputs.w1, inputs.w2, inputs.weights
    copies = [[tensor.detach().requires_grad_() for tensor in trained] for _ in range(layers)]
    leaves, grads = [leaf for copy in copies for leaf in copy], [inputs.grad_y] * layers
    for _ in range(BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS // layers):
            outputs = [fused_experts(*copy[:3], inputs.expert_ids, copy[3]) for copy in copies]
            torch.autograd.grad(outputs, leaves, grads)
        launched.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        done.append(time.perf_counter() - start)
    return 1e3 * statistics.median(launched) / STEPS, 1e3 * statistics.median(done) / STEPS


def _start(checkout: Path) -> "subprocess.Popen[str]":
    path = os.pathsep.join([str(checkout.resolve()), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, __file__, "--serve"],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(worker: "subprocess.Popen[str]", *question: object) -> list[float]:
    print(json.dumps(question), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="to compare with")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.beside and not (args.beside / "moeconf_kernels").is_dir():
        parser.error(f"{args.beside} is no checkout of moeconf")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    if args.serve:
        for line in sys.stdin:
            shape, layers = json.loads(line)
            print(json.dumps(measure(Shape(*shape), layers)), flush=True)
        return

    checkouts = [Path(__file__).parents[1], *filter(None, [args.beside])]
    others = ("host, other", "wall, other", "host over other") if args.beside else ()
    print_header(f"{hardware()}, ms", "layers", "shape", "host", "wall", *others)
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(_start(checkout)) for checkout in checkouts]
        for layers, shape in itertools.product((1, STEPS), SHAPES):
            rounds = [
                [ms for each in workers for ms in _ask(each, shape, layers)] for _ in range(ROUNDS)
            ]
            medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
            print_row(
                [layers, shape, *medians, *([medians[0] / medians[2]] if args.beside else [])]
            )


if __name__ == "__main__":
    main()
