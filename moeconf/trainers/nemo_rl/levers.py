"""NeMo-RL's own settings that free memory."""

import math
from collections.abc import Iterator

from moeconf.model.phases import Lever, PhaseName, halvings
from moeconf.trainers.nemo_rl.models import Model
from moeconf.trainers.nemo_rl.view import NemoView

_SCORING: tuple[PhaseName, ...] = ("log_probs", "reference")
_WITH_LOGITS: tuple[PhaseName, ...] = ("train", *_SCORING)
_CHUNK = 1024
_FUSED_CHUNK = 256


def levers_of(policy: Model, other: Model | None) -> Iterator[Lever]:
    nemo = policy.nemo
    yield from _of_logits(nemo, _WITH_LOGITS)
    yield from _of_training_batch(nemo, "train")
    if not nemo.generates:
        return
    if nemo.rescores or nemo.runs_reference:
        yield from _of_scoring_batch(nemo, *_SCORING)
    yield from _of_offloading(policy)
    if other and other.role == "teacher":
        yield from _of_logits(other.nemo, ("reference",))
        yield from _of_scoring_batch(other.nemo, "reference")
    elif other:
        yield from _of_training_batch(other.nemo, "critic")
        yield from _of_scoring_batch(other.nemo, "critic")


def _of_logits(nemo: NemoView, phases: tuple[PhaseName, ...]) -> Iterator[Lever]:
    if nemo.use_fused_linear_logprobs or nemo.algorithm == "rm":
        return
    if nemo.algorithm == "distillation" and nemo.role == "policy":  # its loss makes no chunks
        if nemo.batching == "sequence_packing" and not nemo.defer_fp32_logits:
            yield Lever({nemo.key("defer_fp32_logits"): True}, "none", ("train",))
        return
    if not 0 < (nemo.logprob_chunk_size or 0) <= _CHUNK:
        edit = {nemo.key("logprob_chunk_size"): _CHUNK, nemo.key("defer_fp32_logits"): True}
        yield Lever(edit, "slight", phases)
    if nemo.algorithm not in ("grpo", "dpo", "sft"):  # the others have no fused loss
        return
    if nemo.batching != "sequence_packing":
        fused = {"use_fused_linear_logprobs": True, "fused_chunk_size": _FUSED_CHUNK}
        yield Lever({nemo.key(name): value for name, value in fused.items()}, "moderate", phases)
    elif nemo.logprob_chunk_size and not nemo.fuse_loss:
        yield Lever({nemo.key("fuse_loss"): True}, "none", ("train",))


def _of_training_batch(nemo: NemoView, phase: PhaseName) -> Iterator[Lever]:
    """Without a budget, the policy's micro-batch is one of Megatron's own fields."""
    if nemo.batching:
        yield from _of_budget(nemo, "train_mb_tokens", phase)
    elif nemo.role != "policy":
        name = "train_micro_batch_size"
        yield from halvings(nemo.key(name), nemo.train_micro_batch_size, phase)


def _of_scoring_batch(nemo: NemoView, *phases: PhaseName) -> Iterator[Lever]:
    if nemo.batching:
        yield from _of_budget(nemo, "logprob_mb_tokens", *phases)
    elif nemo.logprob_batch_size:
        yield from halvings(nemo.key("logprob_batch_size"), nemo.logprob_batch_size, *phases)


def _of_budget(nemo: NemoView, name: str, *phases: PhaseName) -> Iterator[Lever]:
    """A budget has to hold the longest sample or pair, once that is padded."""
    _, longest = nemo.longest_sample()
    multiple = nemo.padding if nemo.batching == "sequence_packing" else 1
    least = math.ceil(longest / multiple) * multiple * (2 if nemo.algorithm == "rm" else 1)
    yield from halvings(nemo.key(name), getattr(nemo, name), *phases, least=least)


def _of_offloading(policy: Model) -> Iterator[Lever]:
    nemo = policy.nemo
    if not policy.moves_optimizer or nemo.algorithm == "distillation":
        return
    if not (nemo.colocated or nemo.algorithm == "ppo"):
        key = nemo.key("offloads_for_logprob")
        if nemo.offloads_for_logprob:
            yield Lever({key: False}, "none", ("host",), is_layout=True)
        else:
            yield Lever({key: True}, "moderate", _SCORING, is_layout=True)
    elif nemo.offloads_for_refit:
        yield Lever({nemo.key("offloads_for_refit"): False}, "none", ("host",), is_layout=True)
    else:
        lowers: tuple[PhaseName, ...] = ("rollout", "weight_sync", "critic", *_SCORING)
        yield Lever({nemo.key("offloads_for_refit"): True}, "moderate", lowers, is_layout=True)
