"""The fused experts inside Megatron: python -m benchmarks.in_megatron [experts] [model]"""

import argparse
import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import moeconf_kernels
from benchmarks import measure
from moeconf_kernels.megatron import FusedExperts

ROWS = 32768
RANKS = {
    "Qwen3-30B-A3B/rank": (2048, 768, 16),
    "Qwen3-235B-A22B/rank": (4096, 1536, 8),
    "DeepSeek-V3/rank": (7168, 2048, 8),
}
"""Hidden size, intermediate size and local experts."""
SWIGLU = {
    "activation_func": torch.nn.functional.silu,
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "bf16": True,
    "params_dtype": torch.bfloat16,
}
QWEN3_30B = SWIGLU | {
    "num_layers": 2,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_query_groups": 4,
    "kv_channels": 128,
    "qk_layernorm": True,
    "bias_activation_fusion": True,
    "normalization": "RMSNorm",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "num_moe_experts": 128,
    "moe_ffn_hidden_size": 768,
    "moe_router_topk": 8,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 1e-3,
    "moe_token_dispatcher_type": "alltoall",
}
VOCABULARY, SEQUENCE, BATCH, MICRO_BATCHES, STEPS = 8192, 2048, 2, 4, 50
TIMED_STEPS = 5


def experts() -> None:
    """Forward and backward of the module alone, adding to float32 `main_grad`s."""
    columns = "shape", "bound", "wall", "bound, kernels", "kernels", "bound, 4 layers", "4 layers"
    measure.print_header("The experts module, ms (bound over time)", *columns)
    ratios = []
    for name, shape in RANKS.items():
        steps = {"bound": _bound(*shape), "ours": (ours := _ours(*shape))}
        chained = {"bound": lambda: [steps["bound"]() for _ in range(4)], "ours": lambda: ours(4)}  # noqa: B023
        times = (
            measure.milliseconds(steps),
            measure.kernel_milliseconds(steps),
            measure.milliseconds(chained),
        )
        ratios.append([each["bound"] / each["ours"] for each in times])
        cells = [(t["bound"], f"{t['ours']:.2f} ({t['bound'] / t['ours']:.2f})") for t in times]
        measure.print_row([name, *(cell for pair in cells for cell in pair)])
    means = [f"{statistics.geometric_mean(each):.3f}" for each in zip(*ratios, strict=True)]
    measure.print_row(["geometric mean", *(cell for mean in means for cell in ("", mean))])


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _bound(hidden: int, width: int, count: int) -> measure.Step:
    """The six GEMMs alone, on even experts. The wgrads add to float32 in place."""
    x, grad_y, activated, grad_preact = (
        _normal(count, ROWS // count, size) for size in (hidden, hidden, width, 2 * width)
    )
    w1, w2 = 0.02 * _normal(count, 2 * width, hidden), 0.02 * _normal(count, hidden, width)
    sums = [torch.zeros_like(w, dtype=torch.float32) for w in (w1, w2)]

    def step() -> None:
        for left, right in (x, w1.mT), (activated, w2.mT), (grad_y, w2), (grad_preact, w1):
            torch.bmm(left, right)
        for total, left, right in (sums[0], grad_preact, x), (sums[1], grad_y, activated):
            torch.baddbmm(total, left.mT, right, out_dtype=torch.float32, out=total)

    return step


def _ours(hidden: int, width: int, count: int) -> Any:
    sizes = {"hidden_size": hidden, "moe_ffn_hidden_size": width, "num_moe_experts": count}
    config = TransformerConfig(num_layers=1, num_attention_heads=1, **sizes, **SWIGLU)
    module = _in_ddp(config, FusedExperts(count, config))
    counts = torch.randint(count, (ROWS,)).bincount()
    x, grad_y = _normal(ROWS, hidden).requires_grad_(), _normal(ROWS, hidden)
    probs = torch.rand(ROWS, device="cuda", requires_grad=True)

    def step(layers: int = 1) -> None:
        inputs = [
            (x.detach().requires_grad_(), probs.detach().requires_grad_()) for _ in range(layers)
        ]
        outputs = [module(rows, counts, each)[0] for rows, each in inputs]
        torch.autograd.backward(outputs, [grad_y] * layers)

    return step


def _in_ddp(config: Any, module: Any) -> Any:
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    return DistributedDataParallel(config, ddp, module)


def model() -> None:
    """Train from the same weights on the same batches, with Megatron's experts and then ours."""
    columns = "experts", "step, ms", "peak, GiB", "peak above the resting state, GiB"
    measure.print_header("Two layers of Qwen3-30B-A3B", *columns)
    own = _train()
    gc.collect()
    moeconf_kernels.register_megatron()
    ours = _train()
    measure.print_header("Loss", "step", "sequential", "fused")
    for step in sorted({0, *range(9, STEPS, 10)}):
        measure.print_row([step + 1, f"{own[step]:.4f}", f"{ours[step]:.4f}"])
    print(
        f"\nLargest difference: {max(abs(b / a - 1) for a, b in zip(own, ours, strict=True)):.3%}"
    )


def _train() -> list[float]:
    """The losses. Time and memory are those of a few further steps."""
    before = torch.cuda.memory_allocated()
    name, step = _trainer()
    losses, seconds = [step() for _ in range(STEPS)], []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    peak, resting = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    sizes = (peak - before) / 2**30, (peak - resting) / 2**30
    measure.print_row([name, 1e3 * statistics.median(seconds), *sizes])
    return losses


def _trainer() -> tuple[str, Callable[[], float]]:
    """The experts' class, and a training step that returns its loss."""
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(**QWEN3_30B)
    spec = get_gpt_decoder_block_spec(config, False, "RMSNorm")
    gpt = GPTModel(config, spec, VOCABULARY, SEQUENCE, position_embedding_type="rope")
    gpt.model_type = ModelType.encoder_or_decoder
    for parameter in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    ddp = _in_ddp(config, Float16Module(config, gpt.cuda()))
    settings = OptimizerConfig(
        lr=3e-4, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    fused_adam = functools.partialmethod(torch.optim.AdamW.__init__, fused=True)
    with mock.patch.object(torch.optim.AdamW, "__init__", fused_adam):
        optimizer = get_megatron_optimizer(settings, [ddp], use_gloo_process_groups=False)
    generator = torch.Generator().manual_seed(0)
    positions = torch.arange(SEQUENCE, device="cuda").expand(BATCH, -1)
    mask = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool, device="cuda").triu(1)

    def forward(batches: Iterator[torch.Tensor], module: Any) -> Any:
        tokens = next(batches)
        # Each token has one right label, which the experts can learn.
        each = module(tokens, positions, mask, labels=(7 * tokens + 1) % VOCABULARY)
        return each, lambda each: (each.float().mean(), each.detach().float().mean())

    def step() -> float:
        batches = torch.randint(VOCABULARY, (MICRO_BATCHES, BATCH, SEQUENCE), generator=generator)
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        each = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches.cuda()),
            model=[ddp],
            num_microbatches=MICRO_BATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=BATCH,
            forward_only=False,
        )
        ddp.finish_grad_sync()
        optimizer.step()
        return torch.stack(each).mean().item()

    return type(gpt.decoder.layers[0].mlp.experts).__name__, step


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield
    torch.distributed.destroy_process_group()


def main() -> None:
    parts = {"experts": experts, "model": model}
    chosen = measure.parse_parts(argparse.ArgumentParser(description=__doc__), parts).parts
    with one_rank():
        for name in chosen:
            gc.collect()
            parts[name]()


if __name__ == "__main__":
    main()
