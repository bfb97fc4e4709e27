"""What the router and its losses add to the time of the experts, forward plus backward, on a GPU.

python -m benchmarks.layer_overhead [FILE] [--tokens N] [--compile] [--profile]
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

import moeconf
from moeconf_kernels.layer import build_moe_layer

ROUNDS, STEPS_PER_ROUND = 9, 10


def milliseconds(step: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()  # the host gets ahead of the GPU, as it is inside a model
    start.record()
    for _ in range(STEPS_PER_ROUND):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / STEPS_PER_ROUND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[1] / "configs" / "qwen3-30b-a3b.yaml"
    parser.add_argument("file", nargs="?", default=default)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--compile", action="store_true", help="also time the compiled layer")
    parser.add_argument("--profile", action="store_true", help="list the layer's kernels")
    args = parser.parse_args()

    config = copy.copy(moeconf.load(args.file))
    config.expert_model_parallel_size = config.expert_tensor_parallel_size = 1
    layer = build_moe_layer(config, "cuda")
    x, grad = (torch.randn(args.tokens, config.hidden_size).to(layer.experts.w1) for _ in range(2))
    ids, weights = (tensor.detach() for tensor in layer.router(x))
    of_experts = [x.requires_grad_(), weights.requires_grad_(), *layer.experts.parameters()]
    of_layer = [x, *layer.parameters()]
    steps: dict[str, Callable[[], object]] = {
        "experts alone": lambda: torch.autograd.grad(
            layer.experts(x, ids, weights), of_experts, grad
        ),
        "whole layer": lambda: torch.autograd.grad(layer(x), of_layer, grad),
    }
    if args.compile:
        compiled = torch.compile(layer, fullgraph=True)
        steps["whole layer, compiled"] = lambda: torch.autograd.grad(compiled(x), of_layer, grad)

    # The contenders take turns, so that a drifting clock speed meets them all alike.
    rounds = [{name: milliseconds(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in steps}
    print(f"{torch.cuda.get_device_name()}, {args.tokens} tokens, {layer.plan.backend}\n")
    print("| | ms | ratio |\n|---|---|---|")
    for name, time in times.items():
        print(f"| {name} | {time:.2f} | {time / times['experts alone']:.3f} |")
    if args.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            milliseconds(steps["whole layer"])
        for kernel in sorted(profile.key_averages(), key=lambda k: -k.self_device_time_total):
            each_step = kernel.self_device_time_total / (STEPS_PER_ROUND + 1)
            print(f"{each_step:8.1f} us  {kernel.key[:120]}")


if __name__ == "__main__":
    main()
