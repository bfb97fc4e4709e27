"""`moeconf run`: train one layer on a fixed random batch, and say how it went."""

import contextlib
import copy
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moeconf import ConfigError, ModelParallelConfig
from moeconf.model.grids import expert_sizes_for
from moeconf_kernels.fused.interface import UnknownFamilyError
from moeconf_kernels.layer import (
    MoELayer,
    average_expert_gradients,
    build_moe_layer,
    exclude_experts_from_ddp,
)
from moeconf_kernels.layer.accuracy import expert_errors
from moeconf_kernels.layer.builder import with_experts
from moeconf_kernels.layer.machine import default_device
from moeconf_kernels.layer.parallel.collectives import summed
from moeconf_kernels.layer.parallel.groups import world_size

_GPU_TOKENS, _CPU_TOKENS = 16384, 256
_MOST_HALF_PRECISION_WORK = 2**25
"""Multiplications in one expert GEMM. Many CPUs are fifty times slower below float32."""
_AIMED_FALL = 0.2
"""The part of the loss that a step would remove if the loss were linear."""
_LONGEST_STEP, _LEAST_SIZE = 0.05, 1e-4
"""A weight moves by at most this part of its tensor's RMS, which counts as at least so large."""
_SMALLER = "Try fewer experts or tokens, such as --set num_moe_experts=16 --tokens 256."


class _CannotRunError(Exception):
    """The run cannot take place on this machine."""


class _Batch(NamedTuple):
    x: Tensor
    input_ids: Tensor
    target: Tensor
    """Noise as large as the layer's first output, so the loss starts near 2."""
    target_size: float


def run_trial(
    config: ModelParallelConfig, device_type: str | None, steps: int, tokens: int | None
) -> int:
    """Print the report. Return 0, or 1 if the layer could not be built or did not learn."""
    try:
        device = _device(device_type)
        with _process_group(device):
            tokens = tokens or (_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS)
            layer = _build(_fitted(config, device, tokens), device)
            _describe(layer, device, tokens)
            batch = _make_batch(layer, device, tokens)
            losses, seconds = _train(layer, batch, steps)
            _report(layer, batch, losses, seconds)
    except (ConfigError, UnknownFamilyError, _CannotRunError) as error:
        problem = str(error)
    except torch.OutOfMemoryError:
        problem = f"the device ran out of memory. {_SMALLER}"
    else:
        if losses[-1] < losses[0]:
            return 0
        problem = "the loss did not fall"
    print(f"moeconf run: {problem}", file=sys.stderr)
    return 1


def _say(topic: str, text: object) -> None:
    if world_size() == 1 or dist.get_rank() == 0:
        print(f"{topic:<12}{text}" if topic else text, flush=True)


def _device(kind: str | None) -> torch.device:
    kind = kind or default_device().type
    if kind == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        raise _CannotRunError(f"torch finds no {kind} device here; --device cpu runs without one")
    local_rank, found = int(os.environ.get("LOCAL_RANK", "0")), torch.accelerator.device_count()
    if local_rank >= found:
        raise _CannotRunError(
            f"there are more processes than the {found} {kind} devices here; start fewer, or "
            "pass --device cpu"
        )
    if local_rank:
        torch.accelerator.set_device_index(local_rank)
    return torch.device(kind, local_rank)


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        yield
        return
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield
    finally:
        dist.destroy_process_group()


def _fitted(given: ModelParallelConfig, device: torch.device, tokens: int) -> ModelParallelConfig:
    """Assigned, not checked again: the rules that tie other fields to these are about the rest of
    the model."""
    config = copy.copy(with_experts(given))
    unused = "tensor_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size"
    edits: dict[str, object] = {
        **dict.fromkeys(unused, 1),
        **expert_sizes_for(config, world_size()),
    }
    edits["perform_initialization"] = True
    work = tokens * config.moe_router_topk * config.hidden_size * (config.moe_ffn_hidden_size or 0)
    if device.type == "cpu" and work > _MOST_HALF_PRECISION_WORK:
        edits |= {"params_dtype": "float32", "bf16": False, "fp16": False}
    for name, value in edits.items():
        if (before := getattr(config, name)) != value:
            _say("changed", f"{name}: {before} -> {value}")
            setattr(config, name, value)
    config._resolved = {**config._resolved, **edits}
    return config


def _build(config: ModelParallelConfig, device: torch.device) -> MoELayer:
    torch.manual_seed(0)
    outline = build_moe_layer(config, "meta") if device.type == "cpu" else None
    if outline is not None and hasattr(os, "sysconf"):
        # A GPU raises when it is full. A host swaps, or has the process killed.
        needed = 3 * sum(parameter.nbytes for parameter in outline.parameters())
        needed *= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
            raise _CannotRunError(
                f"training this layer takes about {needed / 2**30:.0f} GiB, and the machine has "
                f"{memory / 2**30:.0f}. {_SMALLER}"
            )
    return build_moe_layer(config, device)


def _describe(layer: MoELayer, device: torch.device, tokens: int) -> None:
    config, dtype = layer.config, str(layer.router.weight.dtype).removeprefix("torch.")
    held = sum(parameter.numel() for parameter in layer.parameters())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    each = f" on each of {world_size()} processes" if world_size() > 1 else ""
    _say(
        "layer",
        f"{layer.layer_number} of {config.num_layers}: hidden size {config.hidden_size}, top "
        f"{config.moe_router_topk} of {config.num_moe_experts} experts of "
        f"intermediate size {config.moe_ffn_hidden_size}",
    )
    _say("device", f"{name}: {held:,} {dtype} parameters and {tokens} tokens{each}")
    _say("", layer.plan)


def _make_batch(layer: MoELayer, device: torch.device, tokens: int) -> _Batch:
    torch.manual_seed(1 + (dist.get_rank() if world_size() > 1 else 0))
    config = layer.config
    x = torch.randn(tokens, config.hidden_size, device=device).to(layer.router.weight.dtype)
    input_ids = torch.randint(config.hash_moe_vocab_size or 1, (tokens,), device=device)
    with torch.no_grad():
        size = float(_rms(layer(x, input_ids=input_ids))) or 1.0
    return _Batch(x.requires_grad_(), input_ids, torch.randn_like(x) * size, size)


def _train(layer: MoELayer, batch: _Batch, steps: int) -> tuple[list[float], list[float]]:
    """The loss before each step and after the last, and the time of each forward and backward."""
    model: nn.Module = layer
    if world_size() > 1:
        model = DistributedDataParallel(
            exclude_experts_from_ddp(layer), gradient_as_bucket_view=True
        )
    # This loss scale keeps the output's gradient near 1/16, where float16 holds it well.
    scale = batch.x.numel() * batch.target_size / 32
    per_token = layer.config.calculate_per_token_loss
    layer.set_loss_scale(scale / len(batch.x) if per_token else scale)
    losses, seconds = [], []
    for step in range(steps + 1):
        start = _now(batch.x.device)
        y = model(batch.x, input_ids=batch.input_ids)
        error = (y.detach() - batch.target).div_(batch.target_size)
        y.backward(error / 16)
        average_expert_gradients(layer)
        seconds.append(_now(batch.x.device) - start)
        losses.append(float(_mean_over_ranks(layer, _rms(error).square())))
        own = layer.statistics(all_ranks=True).losses.items()
        shown = "".join(f"  {name} {float(value):.4f}" for name, value in own)
        _say(f"step {step}", f"loss {losses[-1]:.4f}{shown}")
        if step < steps:
            _descend(layer, losses[-1] * scale)
        layer.finish_step()
        layer.zero_grad()
        batch.x.grad = None
    return losses, seconds


@torch.no_grad()
def _descend(layer: MoELayer, loss: float) -> None:
    """Sign descent with Polyak's step length. It keeps no state, so the largest layers fit, it
    needs no tuning, and its steps are long enough to survive rounding to bfloat16."""
    moves, slope = [], torch.zeros((), device=layer.router.weight.device)
    for name, weight in layer.named_parameters():
        if weight.grad is not None:
            size, spread = _rms(weight).clamp(min=_LEAST_SIZE), name.startswith("experts.")
            if spread:  # every rank must hold the same idea of a step
                size = _mean_over_ranks(layer, size)
            slope += size * _norm(weight.grad, 1) * (layer.groups.shards if spread else 1)
            moves.append((weight, weight.grad, size))
    length = (_AIMED_FALL * loss / _mean_over_ranks(layer, slope)).clamp(max=_LONGEST_STEP)
    for weight, grad, size in moves:
        weight.sub_(grad.sign_(), alpha=float(length * size))


def _report(layer: MoELayer, batch: _Batch, losses: list[float], seconds: list[float]) -> None:
    step = statistics.median(seconds[1:])  # the first one compiles kernels
    peak = torch.cuda.max_memory_allocated(batch.x.device) if batch.x.is_cuda else None
    arrived: list[Tensor] = []
    watch = layer.experts.register_forward_pre_hook(lambda _, args: arrived.extend(args))
    with watch, torch.no_grad():
        layer(batch.x, input_ids=batch.input_ids)
    x, ids, weights = arrived
    errors = expert_errors(layer.experts, x, ids, weights)
    output = errors.pop("output")
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])

    rate = _flops(layer, len(batch.x), ids) / step / 1e12
    _say("loss", f"{losses[0]:.4f} -> {losses[-1]:.4f}")
    _say("step time", f"{step * 1e3:.2f} ms, forward and backward (median of {len(seconds) - 1})")
    _say("throughput", f"{rate:.3g} TFLOP/s" + (" on rank 0" if world_size() > 1 else ""))
    if peak is not None:
        _say("memory", f"{peak / 2**30:.1f} GiB at the peak")
    _say(
        "error",
        f"output {output:.1e}, worst gradient {errors[worst]:.1e} ({worst}), relative to the "
        "routed experts in float32",
    )


def _flops(layer: MoELayer, tokens: int, ids: Tensor) -> int:
    """Each use of a matrix's entry costs 2 operations forward and 4 backward."""
    experts, held = layer.experts, layer.experts.share.held
    routed = (experts.w1.numel() + experts.w2.numel()) // held
    dense = sum(
        weight.numel()
        for name, weight in layer.named_parameters()
        if weight.dim() == 2 and not name.startswith("experts.")
    )
    return 6 * (int(((ids >= 0) & (ids < held)).sum()) * routed + tokens * dense)


def _norm(tensor: Tensor, order: int) -> Tensor:
    # Piece by piece, because a CPU makes a float32 copy of all that it is given.
    pieces = tensor.detach().flatten().split(2**26)
    norms = [torch.linalg.vector_norm(piece, order, dtype=torch.float32) for piece in pieces]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
    return norm


def _rms(tensor: Tensor) -> Tensor:
    return _norm(tensor, 2) / math.sqrt(tensor.numel())


def _mean_over_ranks(layer: MoELayer, value: Tensor) -> Tensor:
    return summed(value, *layer.groups.holders) / layer.groups.ranks


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
