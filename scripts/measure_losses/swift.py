"""The log-probabilities of ms-swift's GRPO. Its SFT, DPO and KTO use Megatron's cross entropy."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from scripts.measure_losses.meter import Case, Head, start_one_rank
from scripts.trainer_tables.stand_ins import importing_from

_FUNCTIONS = "swift.megatron.trainers.vocab_parallel_utils"


def cases(checkout: Path, megatron: Path) -> Iterator[Case]:
    """Under TP it takes another path. The vocabulary is then one rank's share."""
    with importing_from(checkout, ("swift", "megatron"), (_FUNCTIONS,)):
        functions = importlib.import_module(_FUNCTIONS)
    group = start_one_rank()
    functions.mpu.get_tensor_model_parallel_group = lambda: group
    functions.mpu.get_tensor_model_parallel_rank = lambda: 0
    for ranks in (1, 2):
        layout = {"tensor_model_parallel_size": ranks}
        plain = functools.partial(_log_probs, functions, ranks, False)
        entropy = functools.partial(_log_probs, functions, ranks, True)
        yield Case(f"TP {ranks} log_probs", False, plain, layout)
        yield Case(f"TP {ranks} train", True, plain, layout)
        yield Case(f"TP {ranks}, entropy train", True, entropy, layout | {"log_entropy": True})


def _log_probs(functions: Any, ranks: int, entropy: bool, head: Head) -> torch.Tensor:
    functions.mpu.get_tensor_model_parallel_world_size = lambda: ranks
    logits = head.logits().div_(0.9)  # the default temperature
    log_probs: torch.Tensor
    log_probs, _ = functions.compute_logps_and_entropy_from_logits(logits, head.labels, entropy)
    return log_probs
