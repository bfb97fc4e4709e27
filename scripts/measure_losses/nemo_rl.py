"""NeMo-RL's post-processors, which take a Megatron model's output to a loss or to scores."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from scripts.measure_losses.meter import Case, Head, start_one_rank
from scripts.trainer_tables.stand_ins import importing_from

_TRAIN = "nemo_rl.models.megatron.train"
_LOSSES = "nemo_rl.algorithms.loss"
_SAMPLING = "nemo_rl.algorithms.logits_sampling_utils"
_LOG_PROBS = "nemo_rl.distributed.model_utils"
_BATCHES = "nemo_rl.distributed.batched_data_dict"
_PRESENT = (_TRAIN, _LOSSES, _SAMPLING, _LOG_PROBS, _BATCHES, "nemo_rl.algorithms.utils")
_ABSENT = ("nemo_rl", "megatron", "transformers", "pydantic")

_PACKING = "policy.sequence_packing.enabled"
_FUSE_LOSS = "policy.sequence_packing.fuse_loss"
_LONGEST = "policy.max_total_sequence_length"
_DEFER = "policy.megatron_cfg.defer_fp32_logits"
_CHUNK = "policy.logprob_chunk_size"
_FUSED = "policy.megatron_cfg.use_fused_linear_logprobs"
_FUSED_CHUNK = "policy.megatron_cfg.fused_linear_logprobs_chunk_size"
_TOP_K = "policy.generation.top_k"
_TOP_P = "policy.generation.top_p"
_TEMPERATURE = "policy.generation.temperature"
_KL = "loss_fn.reference_policy_kl_penalty"
_WHOLE_VOCABULARY = "loss_fn.zero_outside_topk"
_DIRECTION = "loss_fn.kl_type"
_TEACHERS_BEST = 64
_SHORTEST = 16

Settings = Mapping[str, Any]


class NemoRl(NamedTuple):
    train: Any
    losses: Any
    sampling: Any
    log_probs: Any
    batches: Any


def cases(checkout: Path, megatron: Path) -> Iterator[Case]:
    with importing_from(checkout, _ABSENT, _PRESENT):
        _use_one_rank()
        nemo = NemoRl(*map(importlib.import_module, _PRESENT[: len(NemoRl._fields)]))
        for name, work, own in _all_cases():
            settings = own if work is _sft else {**own, _TEMPERATURE: 0.7}
            run = functools.partial(_quietly, work, nemo, settings)
            yield Case(name, name.endswith("train"), run, settings)


def _all_cases() -> Iterator[tuple[str, Any, Settings]]:
    deferred = {_DEFER: True}
    chunks = deferred | {_CHUNK: 512}
    packed = {_PACKING: True}
    short = packed | {_LONGEST: 512}
    fused = {_FUSED: True, _FUSED_CHUNK: 512}
    logits: dict[str, Settings] = {"float32": {}, "deferred": deferred, "chunked": chunks}
    for name, settings in logits.items():
        yield f"grpo {name} log_probs", _log_probs, {**settings, **packed}
        yield f"grpo {name} padded train", _grpo, settings
        yield f"grpo {name} packed train", _grpo, {**settings, **packed}
        yield f"grpo {name} short samples train", _grpo, {**settings, **short}
        yield f"grpo {name} fuse_loss train", _grpo, {**settings, **short, _FUSE_LOSS: True}
        yield f"distillation {name} teacher", _teacher, settings
    for name, settings in logits.items():
        yield f"grpo {name} top-p log_probs", _log_probs, {**settings, _TOP_P: 0.9}
    yield "grpo top-k log_probs", _log_probs, {_TOP_K: 50}
    yield "grpo top-k train", _grpo, {_TOP_K: 50}
    yield "grpo top-p train", _grpo, {_TOP_P: 0.9}
    yield "grpo deferred top-p train", _grpo, chunks | {_TOP_P: 0.9}
    yield "grpo top-p and KL train", _grpo, {_TOP_P: 0.9, _KL: 0.01}
    yield "grpo packed top-p train", _grpo, packed | {_TOP_P: 0.9}
    yield "grpo fused log_probs", _log_probs, fused
    yield "grpo fused train", _grpo, fused
    yield "sft float32 train", _sft, {}
    yield "sft chunked train", _sft, chunks
    yield "sft chunked packed train", _sft, chunks | packed
    whole = {_WHOLE_VOCABULARY: True, _DIRECTION: "forward"}
    entropy = whole | {_DIRECTION: "mixed"}
    yield "distillation float32 train", _distillation, {}
    yield "distillation deferred train", _distillation, deferred
    yield "distillation packed train", _distillation, packed
    yield "distillation deferred packed train", _distillation, deferred | packed
    yield "distillation short samples train", _distillation, short
    yield "distillation whole vocabulary train", _distillation, whole
    yield "distillation entropy train", _distillation, entropy
    yield "distillation packed entropy train", _distillation, entropy | packed


class _Defaults(SimpleNamespace):
    """In place of pydantic's model: the class holds the defaults, and nothing is validated."""

    def __init_subclass__(cls, **options: Any) -> None:
        pass


def _use_one_rank() -> None:
    """Answer what the real modules ask of those that are stood in for."""
    group = start_one_rank()
    state: Any = importlib.import_module("megatron.core.parallel_state")
    state.get_tensor_model_parallel_group = state.get_context_parallel_group = lambda: group
    state.get_tensor_model_parallel_rank = group.rank
    state.get_context_parallel_world_size = group.size
    pydantic: Any = importlib.import_module("pydantic")
    pydantic.BaseModel = _Defaults


def _quietly(work: Any, nemo: NemoRl, settings: Settings, head: Head) -> torch.Tensor:
    with contextlib.redirect_stdout(sys.stderr):  # NeMo-RL prints its warnings
        result: torch.Tensor = work(nemo, settings, head)
    return result


def _policy(settings: Settings) -> dict[str, Any]:
    packing = {"enabled": settings.get(_PACKING, False), "fuse_loss": settings.get(_FUSE_LOSS)}
    return {
        "sequence_packing": packing,
        "logprob_chunk_size": settings.get(_CHUNK),
        "megatron_cfg": {"context_parallel_size": 1},
    }


def _sampling(nemo: NemoRl, settings: Settings) -> Any:
    return nemo.sampling.TrainingSamplingParams(
        top_k=settings.get(_TOP_K),
        top_p=settings.get(_TOP_P, 1.0),
        temperature=settings.get(_TEMPERATURE, 1.0),
    )


def _lengths(settings: Settings, tokens: int) -> list[int]:
    """The pack that takes the most memory: the longest samples, between two short ones."""
    if not settings.get(_PACKING):
        return [tokens]
    longest = settings.get(_LONGEST, tokens)
    whole, rest = divmod(tokens - 2 * _SHORTEST, longest)
    return [_SHORTEST, *[longest] * whole, rest, _SHORTEST]


def _batch(nemo: NemoRl, settings: Settings, head: Head) -> tuple[Any, torch.Tensor]:
    """The samples of the micro-batch, and where each starts once they are packed."""
    lengths = _lengths(settings, head.labels.shape[1])
    ids = torch.nn.utils.rnn.pad_sequence(list(head.labels[0].split(lengths)), batch_first=True)
    ones = torch.ones_like(ids, dtype=torch.float32)
    scores = ("prev_logprobs", "generation_logprobs", "reference_policy_logprobs")
    data = nemo.batches.BatchedDataDict(
        input_ids=ids,
        input_lengths=ids.new_tensor(lengths),
        token_mask=ones,
        sample_mask=ones[:, 0],
        advantages=ones,
        **dict.fromkeys(scores, -ones),
    )
    return data, ids.new_tensor([0, *lengths]).cumsum(0)


def _output(nemo: NemoRl, settings: Settings, head: Head) -> torch.Tensor:
    """What the model returns, after the temperature."""
    if settings.get(_FUSED):
        log_probs: torch.Tensor = nemo.log_probs.from_parallel_hidden_states_to_logprobs(
            head.hidden,
            head.weight,
            None,
            head.labels,
            vocab_start_index=0,
            vocab_end_index=len(head.weight),
            tp_group=torch.distributed.group.WORLD,
            chunk_size=settings[_FUSED_CHUNK],
        )
        return log_probs
    output = head.logits(torch.bfloat16 if settings.get(_DEFER) else torch.float32)
    nemo.train.apply_temperature_scaling(output, _sampling(nemo, settings))
    return output


def _log_probs(nemo: NemoRl, settings: Settings, head: Head) -> Any:
    data, starts = _batch(nemo, settings, head)
    processor = nemo.train.LogprobsPostProcessor(
        _policy(settings), _sampling(nemo, settings), settings.get(_FUSED, False)
    )
    _, results = processor(data, head.labels, starts)(_output(nemo, settings, head))
    return results["logprobs"]


def _teacher(nemo: NemoRl, settings: Settings, head: Head) -> Any:
    data, starts = _batch(nemo, settings, head)
    processor = nemo.train.TopkLogitsPostProcessor(_policy(settings), _TEACHERS_BEST)
    _, results = processor(data, starts)(_output(nemo, settings, head))
    return results["topk_logits"]


def _train(nemo: NemoRl, settings: Settings, head: Head, loss: Any) -> Any:
    data, starts = _batch(nemo, settings, head)
    best = data["input_ids"].unsqueeze(-1).repeat(1, 1, _TEACHERS_BEST)
    data.update(teacher_topk_indices=best, teacher_topk_logits=torch.zeros_like(best).float())
    pack = SimpleNamespace(cu_seqlens_q=starts, cu_seqlens_q_padded=starts)
    processor = nemo.train.LossPostProcessor(
        loss, _policy(settings), sampling_params=_sampling(nemo, settings)
    )
    counts = data["sample_mask"].sum(), data["token_mask"].sum()
    value, _ = processor(data, pack, *counts)(_output(nemo, settings, head))
    return value


def _grpo(nemo: NemoRl, settings: Settings, head: Head) -> Any:
    config = nemo.losses.ClippedPGLossConfig(reference_policy_kl_penalty=settings.get(_KL, 0))
    loss = nemo.losses.ClippedPGLossFn(config, use_fused_linear_logprobs=_FUSED in settings)
    return _train(nemo, settings, head, loss)


def _sft(nemo: NemoRl, settings: Settings, head: Head) -> Any:
    return _train(nemo, settings, head, nemo.losses.NLLLossFn())


def _distillation(nemo: NemoRl, settings: Settings, head: Head) -> Any:
    config = nemo.losses.DistillationLossConfig(
        kl_type=settings.get(_DIRECTION, "mixed"),
        zero_outside_topk=settings.get(_WHOLE_VOCABULARY, False),
    )
    return _train(nemo, settings, head, nemo.losses.DistillationLossFn(config))
