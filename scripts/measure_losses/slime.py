"""slime's losses, and its pass that only takes log-probabilities."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from scripts.measure_losses.meter import Case, Head, start_one_rank
from scripts.trainer_tables.stand_ins import importing_from

_LOSS = "slime.backends.megatron_utils.loss"
_PRESENT = (_LOSS, "slime.backends.megatron_utils.cp_utils", "slime.utils.ppo_utils")
_ABSENT = ("slime", "megatron")

_DEFAULTS = {
    "advantage_estimator": "grpo",
    "allgather_cp": False,
    "calculate_per_token_loss": False,
    "entropy_coef": 0.0,
    "eps_clip": 0.2,
    "eps_clip_c": None,
    "eps_clip_high": 0.2,
    "get_mismatch_metrics": False,
    "log_probs_chunk_size": -1,
    "loss_type": "policy_loss",
    "recompute_loss_function": False,
    "rollout_temperature": 1.0,
    "rollout_top_p": 1.0,
    "use_kl_loss": False,
    "use_opsm": False,
    "use_rollout_entropy": False,
    "use_rollout_logprobs": False,
    "use_tis": False,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "sft": {"loss_type": "sft_loss"},
    "temperature": {"rollout_temperature": 0.8},
    "entropy": {"entropy_coef": 0.01, "use_rollout_entropy": True},
    "top-p": {"rollout_top_p": 0.9},
    "chunks": {"log_probs_chunk_size": 512},
    "recompute": {"recompute_loss_function": True},
}
_TRAINING = (
    *_SETTINGS,
    "temperature, entropy",
    "temperature, chunks",
    "temperature, recompute",
    "temperature, top-p",
    "entropy, chunks",
    "entropy, top-p",
    "entropy, recompute",
    "top-p, chunks",
    "chunks, recompute",
    "temperature, entropy, top-p, chunks, recompute",
)
_SCORING = ("plain", "temperature", "entropy", "top-p", "chunks", "entropy, top-p")
_RESPONSE = 16
"""The loss takes the logits of the prompt too, so a short response costs as much as a long one."""


def cases(checkout: Path, megatron: Path) -> Iterator[Case]:
    # Only functions of one value a token are compiled.
    uncompiled = mock.patch.object(torch, "compile", return_value=lambda function: function)
    with importing_from(checkout, _ABSENT, _PRESENT), uncompiled:
        _use_one_rank()
        loss = importlib.import_module(_LOSS)
    for phase, names, run in (("train", _TRAINING, _train), ("log_probs", _SCORING, _score)):
        for name in names:
            settings = {key: v for part in name.split(", ") for key, v in _SETTINGS[part].items()}
            args = SimpleNamespace(**(_DEFAULTS | settings))
            work = functools.partial(run, loss, args)
            yield Case(f"{name} {phase}", phase == "train", work, settings)


def _use_one_rank() -> None:
    group = start_one_rank()
    state: Any = importlib.import_module("megatron.core").mpu
    state.get_tensor_model_parallel_group = lambda: group
    state.get_tensor_model_parallel_rank = lambda: 0
    state.get_context_parallel_world_size = lambda: 1
    state.get_data_parallel_world_size = lambda **_: 1


def _one_sample(head: Head) -> dict[str, Any]:
    ones = torch.ones(_RESPONSE, device=head.labels.device)
    return {
        "unconcat_tokens": [head.labels[0]],
        "total_lengths": [head.labels.numel()],
        "response_lengths": [_RESPONSE],
        "loss_masks": [ones],
        "rollout_mask_sums": [ones.sum()],
        "advantages": [ones],
        "rollout_top_p_token_ids": [list(range(_RESPONSE))],
        "rollout_top_p_token_offsets": [list(range(_RESPONSE + 1))],
    }


def _train(loss: Any, args: SimpleNamespace, head: Head) -> torch.Tensor:
    result: torch.Tensor = loss.loss_function(args, _one_sample(head), 1, 1, head.logits())[0]
    return result


def _score(loss: Any, args: SimpleNamespace, head: Head) -> torch.Tensor:
    batch, logits = _one_sample(head), head.logits()
    _, results = loss.get_log_probs_and_entropy(
        logits,
        args=args,
        unconcat_tokens=batch["unconcat_tokens"],
        total_lengths=batch["total_lengths"],
        response_lengths=batch["response_lengths"],
        with_entropy=args.use_rollout_entropy,
        **loss.get_rollout_top_p_logprob_kwargs(args, batch),
    )
    return torch.cat(results["log_probs"])
