"""The fused experts beside Transformer Engine's, inside Megatron, on one GPU.

python -m benchmarks.in_megatron [experts] [fp8] [layer] [step] [host]
"""

import argparse
import cProfile
import gc
import pstats
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import megatron.core
import torch
import transformer_engine
from megatron.core.fp8_utils import get_fp8_context
from torch import Tensor

from benchmarks import measure
from benchmarks import megatron_job as jobs
from benchmarks.measure import Step
from moeconf_kernels.megatron import cache_quantized_weights


class Sizes(NamedTuple):
    hidden_size: int
    moe_ffn_hidden_size: int
    num_moe_experts: int
    """Those of one rank."""


MANY, FEW, WIDE = "Qwen3-30B-A3B, 128", "Qwen3-30B-A3B, 16", "Qwen3-235B-A22B, 8"
SHAPES = {
    MANY: Sizes(2048, 768, 128),
    FEW: Sizes(2048, 768, 16),
    "Qwen3.5-35B-A3B, 32": Sizes(2048, 512, 32),
    WIDE: Sizes(4096, 1536, 8),
    "DeepSeek-V3, 8": Sizes(7168, 2048, 8),
}
TOKENS = 4096
ROWS = TOKENS * jobs.QWEN3_MOE["moe_router_topk"]
LAYERS, MICRO_BATCHES, VOCABULARY = 4, 4, 16384
TOLERANCE = {"bf16": 1e-2, "fp8": 6e-2}


class Pass:
    """Forward and backward through a MoE layer or its experts alone, under Megatron's DDP."""

    def __init__(
        self,
        shape: str,
        fused: bool,
        whole_layer: bool = False,
        overlap_grad_reduce: bool = False,
        **settings: Any,
    ) -> None:
        config = jobs.make_config(**SHAPES[shape]._asdict(), **settings)
        self.layer, self.whole_layer = jobs.build_layer(config, fused), whole_layer
        self.ddp = jobs.in_ddp(self.layer, overlap_grad_reduce=overlap_grad_reduce)
        self.layer.set_is_first_microbatch()  # has Transformer Engine keep its FP8 weights
        leading = (TOKENS, 1) if whole_layer else (ROWS,)
        self.x = torch.randn(*leading, config.hidden_size, device="cuda", dtype=torch.bfloat16)
        self.grad_y = torch.randn_like(self.x.requires_grad_())
        self.probs = torch.rand(ROWS, device="cuda", requires_grad=True)
        self.counts = torch.randint(config.num_moe_experts, (ROWS,)).bincount()

    def forward(self) -> Tensor:
        self.x.grad = self.probs.grad = None
        with get_fp8_context(self.layer.config):
            if self.whole_layer:
                return self.layer(self.x)[0]
            return self.layer.experts(self.x, self.counts, self.probs)[0]

    def __call__(self) -> None:
        with self.ddp.no_sync():  # as in all micro-batches of a step but the last
            self.forward().backward(self.grad_y)

    def results(self) -> list[Tensor]:
        self.ddp.zero_grad_buffer()
        self()
        weights = [each.main_grad for each in self.layer.experts.parameters()]
        return [self.x.grad, weights[0], weights[-1], self.forward().detach()]

    def kept_mib(self) -> int:
        """What a forward pass keeps for the backward pass, besides its input and output."""
        self.x.grad = self.probs.grad = None
        before = torch.cuda.memory_allocated()
        y = self.forward()
        return (torch.cuda.memory_allocated() - before - y.nbytes) >> 20


def experts() -> None:
    compare_passes("The experts of one rank", list(SHAPES))


def fp8() -> None:
    compare_passes("The experts of one rank in blockwise FP8", list(SHAPES), **jobs.FP8)


def layer() -> None:
    compare_passes("The MoE layer", [MANY, FEW, WIDE], whole_layer=True)


def compare_passes(title: str, shapes: list[str], **settings: Any) -> None:
    print_header(title, "fp8" not in settings, "kept, MiB", "difference")
    for shape in shapes:
        with cache_quantized_weights():  # as in all micro-batches of a step but the first
            cells = compare(Pass(shape, False, **settings), Pass(shape, True, **settings))
        measure.print_row([shape, *cells])
        gc.collect()


def compare(theirs: Pass, ours: Pass) -> list[object]:
    precision = "fp8" if ours.layer.config.fp8 else "bf16"
    difference = max(map(measure.relative_error, ours.results(), theirs.results()))
    if not difference < TOLERANCE[precision]:
        raise RuntimeError(f"the results differ by {difference:.1e}")
    kept = f"{theirs.kept_mib()} / {ours.kept_mib()}"
    steps = contenders(theirs, ours, with_cutlass=precision == "bf16")  # those have no FP8
    times = time_cells(steps, measure.milliseconds(steps), rounds=3, repeats=3)
    return [*times, kept, f"{difference:.1e}"]


def step() -> None:
    print_header(f"A training step of {LAYERS} layers and {MICRO_BATCHES} micro-batches", True)
    for shape in FEW, WIDE:
        steps = contenders(training_step(shape, False), training_step(shape, True), True)
        times = time_cells(steps, measure.wall_milliseconds(steps, rounds=7), rounds=1, repeats=1)
        measure.print_row([shape, *times])
        del steps
        gc.collect()


def training_step(shape: str, fused: bool) -> Step:
    config = jobs.make_config(**SHAPES[shape]._asdict(), num_layers=LAYERS)
    gpt = jobs.build_gpt(config, fused, VOCABULARY, TOKENS)
    job = jobs.Job(jobs.in_ddp(gpt), lr=1e-7)  # so small that the routing stays alike for all
    tokens = torch.randint(VOCABULARY, (MICRO_BATCHES, 1, TOKENS + 1))
    return lambda: job.step(tokens)


def contenders(theirs: Step, ours: Step, with_cutlass: bool) -> dict[str, Step]:
    steps = {"default": jobs.cutlass_gemms(False)(theirs)}
    if with_cutlass:
        steps["CUTLASS"] = jobs.cutlass_gemms(True)(theirs)
    return steps | {"moeconf": ours}


def print_header(title: str, with_cutlass: bool, *more: str) -> None:
    names = "default / CUTLASS / moeconf" if with_cutlass else "default / moeconf"
    columns = "shape", "wall time", "gain", "GPU time", "gain", "launches", *more
    measure.print_header(f"{title}, ms, as {names}", *columns)


def time_cells(
    steps: dict[str, Step], wall: dict[str, float], rounds: int, repeats: int
) -> list[object]:
    """Each gain is over the faster of Transformer Engine's two ways."""
    loads = measure.gpu_loads(steps, rounds, repeats)
    if len({load.kernels for load in loads.values()}) < len(loads):
        raise RuntimeError("two contenders ran the same kernels")
    cells: list[object] = []
    for times in wall, {name: load.milliseconds for name, load in loads.items()}:
        *theirs, ours = times.values()
        cells += [" / ".join(f"{ms:.2f}" for ms in times.values()), min(theirs) / ours]
    return [*cells, " / ".join(str(load.launches) for load in loads.values())]


def host() -> None:
    """Whether the host's cost follows the number of experts, and whose cost that is."""
    for overlap in False, True:
        few, many = (Pass(shape, True, overlap_grad_reduce=overlap) for shape in (FEW, MANY))
        passes = {FEW: few, MANY: many}
        idle = {f"{shape}, idle": without_computing(each) for shape, each in passes.items()}
        wall, loads = measure.milliseconds(passes | idle, rounds=5), measure.gpu_loads(passes)
        columns = "shape", "wall time", "GPU time", "autograd and DDP's hook for every weight"
        measure.print_header(f"The fused experts, ms, overlap_grad_reduce={overlap}", *columns)
        for shape, load in loads.items():
            measure.print_row([shape, wall[shape], load.milliseconds, wall[f"{shape}, idle"]])
        ratio = wall[MANY] / max(loads[MANY].milliseconds, wall[FEW])
        print(
            f"\nWall time with 128, over the larger of its GPU time and that with 16: {ratio:.2f}"
        )

    of_few, of_many = host_profile(few), host_profile(many)
    measure.print_header(
        "With overlap_grad_reduce under cProfile, ms",
        "function, without its callees",
        "16 experts",
        "128 experts",
    )
    for name, milliseconds in of_many.most_common(15):
        measure.print_row([name, float(of_few[name]), milliseconds])
    measure.print_row(["all", of_few.total(), of_many.total()])


class _Idle(torch.autograd.Function):
    """Computes nothing, and hands autograd the placeholder gradients that DDP expects."""

    @staticmethod
    def forward(ctx: Any, placeholders: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.placeholders = placeholders
        return parameters[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(Tensor.detach, ctx.placeholders)


def without_computing(real: Pass) -> Step:
    parameters = list(real.layer.experts.parameters())
    placeholders = [each.detach() for each in parameters]
    real()  # which marks the gradients as added to `main_grad`

    def run() -> None:
        with real.ddp.no_sync():
            _Idle.apply(placeholders, *parameters).backward()

    return run


def host_profile(run: Callable[[], object], repeats: int = 20) -> Counter[str]:
    """Each function's own milliseconds in a pass."""
    profile = cProfile.Profile()
    with torch.autograd.set_multithreading_enabled(False):  # backward runs in the profiled thread
        for _ in range(repeats):
            torch.cuda.synchronize()
            profile.runcall(run)
    times: Counter[str] = Counter()
    for (file, _, function), (_, _, seconds, *_) in pstats.Stats(profile).stats.items():
        times[f"{'/'.join(Path(file).parts[-2:])}: {function}"] += 1e3 * seconds / repeats
    return times


def main() -> None:
    parts = {"experts": experts, "fp8": fp8, "layer": layer, "step": step, "host": host}
    chosen = measure.parse_parts(argparse.ArgumentParser(description=__doc__), parts).parts
    versions = megatron.core.__version__, transformer_engine.__version__
    print("megatron-core {}, Transformer Engine {}".format(*versions))
    with jobs.one_rank():
        for name in chosen:
            parts[name]()
            gc.collect()


if __name__ == "__main__":
    main()
