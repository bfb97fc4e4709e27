"""verl's way from the output layer to log-probabilities. Its losses only read one value a token."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from scripts.measure_losses.meter import Case, Head, start_one_rank
from scripts.trainer_tables.stand_ins import importing_from

_ENGINE = "verl.workers.engine.megatron.transformer_impl"
_ENTROPY = "verl.utils.megatron.tensor_parallel"
_KERNELS = "verl.utils.kernel.kernels"
_FUSED = "verl.utils.kernel.linear_cross_entropy"
_CROSS_ENTROPY = "megatron.core.tensor_parallel.cross_entropy"
_VOCABULARY = "megatron.core.tensor_parallel.utils"
_PRESENT = (_ENGINE, _ENTROPY, _KERNELS, _FUSED, _CROSS_ENTROPY, _VOCABULARY)
_ABSENT = ("verl", "megatron", "tensordict", "omegaconf")

_ACTOR = "actor_rollout_ref.actor"
_CHUNK = 512


def cases(checkout: Path, megatron: Path) -> Iterator[Case]:
    with importing_from(checkout, _ABSENT, _PRESENT), importing_from(megatron, _ABSENT, _PRESENT):
        group = _use_one_rank()
        engine = importlib.import_module(_ENGINE).MegatronEngineWithLMHead
        importlib.import_module(_KERNELS)
        fused = functools.partial(_fused, importlib.import_module(_FUSED), group)
        plain = functools.partial(_unfused, engine)
        entropy = functools.partial(plain, entropy=True)
        chunked = functools.partial(entropy, chunk=_CHUNK)
        squares = functools.partial(entropy, squares=True)

        bonus = {f"{_ACTOR}.entropy_coeff": 0.01}
        chunks = {
            f"{_ACTOR}.entropy_from_logits_with_chunking": True,
            f"{_ACTOR}.entropy_from_logits_chunk_size": _CHUNK,
        }
        with_squares = {f"{_ACTOR}.calculate_sum_pi_squared": True, "trainer.use_v1": False}
        fusion = {"actor_rollout_ref.model.use_fused_kernels": True}
        yield Case("plain reference", False, plain)
        yield Case("plain train", True, plain)
        yield Case("entropy log_probs", False, entropy)
        yield Case("entropy train", True, entropy, bonus)
        yield Case("entropy in chunks log_probs", False, chunked, chunks)
        # Entropy in chunks cannot train: verl's backward pass raises at the second chunk.
        yield Case("entropy and squares log_probs", False, squares, with_squares)
        yield Case("fused log_probs", False, fused, fusion)
        yield Case("fused train", True, fused, fusion)


def _use_one_rank() -> torch.distributed.ProcessGroup:
    """Answer what the real modules ask of those that are stood in for."""
    group = start_one_rank()
    state: Any = importlib.import_module("megatron.core.parallel_state")
    state.get_tensor_model_parallel_group = lambda: group
    state.get_tensor_model_parallel_rank = group.rank
    state.get_tensor_model_parallel_world_size = group.size
    utils: Any = importlib.import_module("megatron.core.utils")
    utils.get_pg_rank = torch.distributed.get_rank
    utils.get_pg_size = torch.distributed.get_world_size
    utils.divide = int.__floordiv__
    parallel: Any = importlib.import_module("megatron.core.tensor_parallel")
    cross_entropy = importlib.import_module(_CROSS_ENTROPY)
    parallel.vocab_parallel_cross_entropy = cross_entropy.vocab_parallel_cross_entropy
    device: Any = importlib.import_module("verl.utils.device")
    device.is_cuda_available = torch.cuda.is_available()
    device.get_device_capability = torch.cuda.get_device_capability
    device.get_device_name = lambda: "cuda"
    device.get_torch_device = lambda: torch.cuda
    return group


def _unfused(
    engine: Any, head: Head, entropy: bool = False, chunk: int = 0, squares: bool = False
) -> torch.Tensor:
    config = SimpleNamespace(
        entropy_from_logits_with_chunking=bool(chunk), entropy_from_logits_chunk_size=chunk
    )
    logits = head.logits()
    results = engine._lm_head_logits_processor(
        SimpleNamespace(engine_config=config),
        logits,
        head.labels,
        torch.ones_like(head.labels, dtype=torch.float32),
        calculate_sum_pi_squared=squares,
        calculate_entropy=entropy,
        distillation_use_topk=False,
        distillation_only=False,
        logits_processor_func=None,
        batch=None,
        data_format="thd",
    )
    return torch.stack(list(results.values()))


def _fused(module: Any, group: torch.distributed.ProcessGroup, head: Head) -> torch.Tensor:
    log_probs, entropy = module.linear_cross_entropy(
        head.hidden, head.weight, head.labels, 1.0, "none", group
    )
    # The kernel wants gradients that are contiguous, which those of a bare sum are not.
    result: torch.Tensor = log_probs * 2 + entropy * 2
    return result
