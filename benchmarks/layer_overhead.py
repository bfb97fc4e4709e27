"""What the router and its losses add to the time of the experts, forward plus backward, on a GPU.

python -m benchmarks.layer_overhead [FILE] [--tokens N] [--compile] [--profile]
"""

import argparse
import copy
from pathlib import Path

import torch

import moeconf
from benchmarks.measure import Step, hardware, kernel_times, milliseconds, print_header, print_row
from moeconf_kernels.layer import build_moe_layer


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
    steps: dict[str, Step] = {
        "experts alone": lambda: torch.autograd.grad(
            layer.experts(x, ids, weights), of_experts, grad
        ),
        "whole layer": lambda: torch.autograd.grad(layer(x), of_layer, grad),
    }
    if args.compile:
        compiled = torch.compile(layer, fullgraph=True)
        steps["whole layer, compiled"] = lambda: torch.autograd.grad(compiled(x), of_layer, grad)

    times = milliseconds(steps, rounds=9, each_ms=80)
    print_header(f"{hardware()}, {args.tokens} tokens, {layer.plan.backend}", "", "ms", "ratio")
    for name, time in times.items():
        print_row([name, time, f"{time / times['experts alone']:.3f}"])
    if args.profile:
        for kernel, microseconds in kernel_times(steps["whole layer"]):
            print(f"{microseconds:8.1f} us  {kernel[:120]}")


if __name__ == "__main__":
    main()
