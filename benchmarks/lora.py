"""One layer's frozen experts under PEFT's LoRA, forward plus backward, in bf16 on one GPU.

python -m benchmarks.lora [PART ...] [--rank N ...] [--shape NAME ...] [--unsloth WHEEL]

docs/performance.md says what each contender is.
"""

import argparse
import importlib
import os
import sys
import time
import types
import zipfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from benchmarks.contenders import Inputs, Shape, bound_gemms, make_inputs
from benchmarks.measure import (
    Step,
    gpu_loads,
    kernel_times,
    milliseconds,
    parse_parts,
    print_header,
    print_row,
    relative_error,
)
from moeconf_kernels import LoRA, fused_experts, register_transformers

SHAPES = {
    "Qwen3-30B-A3B, 4k": Shape(4096, 2048, 768, 128, 8),
    "Qwen3-30B-A3B, 16k": Shape(16384, 2048, 768, 128, 8),
    "Qwen3.5-35B-A3B, 8k": Shape(8192, 2048, 512, 256, 8),
    "gpt-oss-120b, 8k": Shape(8192, 2880, 2880, 128, 4),
}
FROZEN_GEMMS = ("fc1", "fc2", "fc2 dgrad", "fc1 dgrad")
TARGETS = ["experts.gate_up_proj", "experts.down_proj"]
MIB = 2**20


class Contender(NamedTuple):
    experts: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Takes x, the experts' ids and the routing weights."""
    factors: list[Tensor]

    def step(self, inputs: Inputs) -> tuple[Tensor, ...]:
        y = self.experts(inputs.x, inputs.expert_ids, inputs.weights)
        leaves = inputs.x, inputs.weights, *self.factors
        return y.detach(), *torch.autograd.grad(y, leaves, inputs.grad_y)

    def kept_mebibytes(self, inputs: Inputs) -> int:
        before = torch.cuda.memory_allocated()
        y = self.experts(inputs.x, inputs.expert_ids, inputs.weights)
        return round((torch.cuda.memory_allocated() - before - y.nbytes) / MIB)


class Result(NamedTuple):
    wall: float
    gpu: float
    kept: int | None


class Layer(nn.Module):
    """PEFT replaces a child, so the experts need a parent."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, *inputs: Tensor) -> Any:
        return self.experts(*inputs)


def through_peft(
    inputs: Inputs, rank: int | None, implementation: str, kind: type = Qwen3MoeExperts
) -> Contender:
    """All contenders share the weights, and draw the same float32 adapters."""
    layer = frozen_layer(inputs, implementation, kind)
    return Contender(layer, []) if rank is None else with_adapters(layer, rank, inputs.x.device)


def frozen_layer(inputs: Inputs, implementation: str, kind: type) -> Layer:
    experts, hidden, intermediate = inputs.w2.shape
    config = Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        num_experts=experts,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        layer = Layer(kind(config))
    layer.experts.gate_up_proj = nn.Parameter(inputs.w1.detach(), requires_grad=False)
    layer.experts.down_proj = nn.Parameter(inputs.w2.detach(), requires_grad=False)
    return layer


def with_adapters(layer: Layer, rank: int, device: torch.device) -> Contender:
    lora = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=[], target_parameters=TARGETS)
    with device:
        layer = peft.inject_adapter_in_model(lora, layer)
    factors = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    torch.manual_seed(1)
    for factor in factors:
        factor.data = 0.03 * torch.randn(factor.shape, device=factor.device)
    return Contender(layer, factors)


def direct(inputs: Inputs, factors: list[Tensor]) -> Contender:
    """`fused_experts` on views of PEFT's own parameters."""
    w1, w2, experts = inputs.w1.detach(), inputs.w2.detach(), len(inputs.w1)

    def adapter(a: Tensor, b: Tensor) -> LoRA:
        return LoRA(a.view(experts, -1, a.shape[1]), b.view(len(b), -1, experts).permute(2, 0, 1))

    def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        lora1, lora2 = adapter(*factors[:2]), adapter(*factors[2:])
        return fused_experts(x, w1, w2, expert_ids, weights, lora1=lora1, lora2=lora2)

    return Contender(run, factors)


def portable(contender: Contender) -> Contender:
    """The backward pass stays on the family that ran forward."""

    def run(*inputs: Tensor) -> Tensor:
        before = os.environ.get("MOECONF_KERNELS", "auto")
        os.environ["MOECONF_KERNELS"] = "portable"
        try:
            return contender.experts(*inputs)
        finally:
            os.environ["MOECONF_KERNELS"] = before

    return Contender(run, contender.factors)


def contenders_for(inputs: Inputs, rank: int) -> dict[str, Contender]:
    ours = through_peft(inputs, rank, "moeconf")
    return {
        "frozen": through_peft(inputs, None, "moeconf"),
        "moeconf": ours,
        "direct": direct(inputs, ours.factors),
        "portable": portable(ours),
        "`grouped_mm`": through_peft(inputs, rank, "grouped_mm"),
    }


@contextmanager
def unsloth_experts(wheel: Path) -> Iterator[type]:
    """It patches PEFT, so all other contenders must have run."""
    # It writes a cache into the current folder.
    with zipfile.ZipFile(wheel) as archive, TemporaryDirectory() as folder, chdir(folder):
        archive.extractall(folder)
        yield _import_unsloth(Path(folder))


def _import_unsloth(folder: Path) -> type:
    packages = "unsloth_zoo", "unsloth_zoo.temporary_patches"
    for name in packages:  # their own `__init__` would patch every model
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
    utilities = importlib.import_module(f"{packages[1]}.moe_utils")
    utilities.patch_param_wrapper_for_moe()
    return type("Qwen3MoeExperts", (Qwen3MoeExperts,), {"forward": utilities.forward_moe_backend})


def measure(
    inputs: Inputs, contenders: dict[str, Contender], others: dict[str, Step]
) -> dict[str, Result]:
    _require_agreement(inputs, contenders)
    steps = others | {name: partial(each.step, inputs) for name, each in contenders.items()}
    wall, loads = milliseconds(steps, each_ms=60), gpu_loads(steps, rounds=1, repeats=5)
    kept = {name: each.kept_mebibytes(inputs) for name, each in contenders.items()}
    return {name: Result(wall[name], loads[name].milliseconds, kept.get(name)) for name in steps}


def _require_agreement(inputs: Inputs, contenders: dict[str, Contender]) -> None:
    for name, contender in contenders.items():
        if contender.factors:
            expected = direct(inputs, contender.factors).step(inputs)
            error = max(map(relative_error, contender.step(inputs), expected))
            if not error < 0.02:
                sys.exit(f"{name} and fused_experts do not compute the same: {error:.2g}")


def speed(args: argparse.Namespace) -> None:
    results: dict[int, dict[str, dict[str, Result]]] = {rank: {} for rank in args.rank}
    for name in args.shape:
        inputs = make_inputs(SHAPES[name])
        gemms = bound_gemms(SHAPES[name], inputs)
        bound = {"bound": partial(_run, [gemms[each] for each in FROZEN_GEMMS])}
        for rank in args.rank:
            results[rank][name] = measure(inputs, contenders_for(inputs, rank), bound)
    if args.unsloth:
        _add_unsloth(results, args.unsloth)
    for rank, rows in results.items():
        _print_times(f"Rank {rank}, wall time", rows, "wall")
        _print_times(f"Rank {rank}, GPU time", rows, "gpu")
        _, *names = next(iter(rows.values()))
        print_header(f"Rank {rank}, MiB kept for backward", "shape", *names)
        for shape, row in rows.items():
            print_row([shape, *(row[name].kept for name in names)])


def _add_unsloth(results: dict[int, dict[str, dict[str, Result]]], wheel: Path) -> None:
    with unsloth_experts(wheel) as kind:
        for rank, rows in results.items():
            for name, row in rows.items():
                inputs = make_inputs(SHAPES[name])
                theirs = through_peft(inputs, rank, "grouped_mm", kind)
                row |= measure(inputs, {"Unsloth": theirs}, {})


def _run(steps: list[Step]) -> None:
    for step in steps:
        step()


def _print_times(title: str, rows: dict[str, dict[str, Result]], field: str) -> None:
    times = {
        shape: {name: getattr(result, field) for name, result in row.items()}
        for shape, row in rows.items()
    }
    _, *names = next(iter(times.values()))
    print_header(f"{title}, ms", "shape", "bound", *names)
    for shape, row in times.items():
        print_row([shape, *row.values()])
    means = (geometric_mean(row["bound"] / row[name] for row in times.values()) for name in names)
    print_row(["bound over time, geometric mean", "", *means])


def profile(args: argparse.Namespace) -> None:
    groups = {"gemm": "GEMMs", "project": "project", "gradient": "gradient", "convert": "convert"}
    columns = "frozen GEMMs", *groups.values(), "the rest"
    print_header("Microseconds in each kind of kernel", "shape", "rank", *columns)
    for name in args.shape:
        inputs = make_inputs(SHAPES[name])
        frozen = through_peft(inputs, None, "moeconf")
        for rank in args.rank:
            adapted = direct(inputs, through_peft(inputs, rank, "moeconf").factors)
            without = kernel_times(partial(frozen.step, inputs))
            kernels = kernel_times(partial(adapted.step, inputs))
            sums = [sum(us for kernel, us in kernels if kernel == group) for group in groups]
            rest = sum(us for _, us in kernels) - sum(sums)
            plain = sum(us for kernel, us in without if kernel == "gemm")
            print_row([name, rank, *map(round, (plain, *sums, rest))])


def host(args: argparse.Namespace) -> None:
    name, rank = next(iter(args.shape)), args.rank[0]
    inputs = make_inputs(SHAPES[name])
    contenders = contenders_for(inputs, rank)
    steps = {
        each: partial(contenders[each].step, inputs) for each in ("frozen", "direct", "moeconf")
    }
    steps["autograd alone"] = lambda: torch.autograd.grad(-inputs.x, inputs.x, inputs.grad_y)
    print_header("The host's ms to launch a step", "shape", "rank", *steps)
    rounds = [[_launch_milliseconds(step) for step in steps.values()] for _ in range(15)]
    print_row([name, rank, *map(median, zip(*rounds, strict=True))])


def _launch_milliseconds(step: Step, steps: int = 8) -> float:
    """In so few steps that the host never waits for room in the GPU's queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    _run([step] * steps)
    return 1e3 * (time.perf_counter() - start) / steps


PARTS = {"profile": profile, "host": host, "speed": speed}
"""In this order, since Unsloth must come last."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--unsloth", type=Path, metavar="WHEEL", help="unsloth-zoo's, as a peer")
    args = parse_parts(parser, PARTS)
    register_transformers()
    for name, part in PARTS.items():
        if name in args.parts:
            part(args)


if __name__ == "__main__":
    main()
