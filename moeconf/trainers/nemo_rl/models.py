"""One of a NeMo-RL job's models: its passes, and what it can move off the GPU."""

import math
from typing import Any

from moeconf.model.phases import (
    STATE,
    Held,
    Length,
    Loss,
    MicroBatch,
    Pass,
    Pinning,
    Role,
    StatePart,
)
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.nemo_rl.losses import Losses
from moeconf.trainers.nemo_rl.view import ROLES, NemoView

_USUAL_HIDDEN_SIZE = 8192


class Model:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.nemo: NemoView = keys.reading.views[NemoView.scope]
        self.role: Role = ROLES[self.nemo.role]
        self._values: dict[str, Any] = keys.reading.values
        self._pairs = self.nemo.algorithm in ("dpo", "rm")

    @property
    def moves_weights(self) -> bool:
        """Only the distributed optimizer's flat buffers move, and they hold no frozen weight."""
        if self.role == "teacher":
            return True
        is_whole = self._values.get("finetuning_type") == "full"
        return is_whole and self._values.get("use_distributed_optimizer") is True

    @property
    def moves_optimizer(self) -> bool:
        """What `optimizer_cpu_offload` leaves on the GPU stays there."""
        return self.role != "teacher" and not self._values.get("optimizer_cpu_offload")

    def at_work(self) -> Held:
        return Held(self.role, STATE)

    def on_gpu(self, *, weights: bool, optimizer: bool) -> Held:
        """What stays without the gradients, where NeMo-RL keeps or tries to offload the others."""
        parts: list[StatePart] = ["weights"] if weights or not self.moves_weights else []
        if self.role != "teacher":
            stays_whole = optimizer or not self.moves_optimizer
            parts.append("optimizer" if stays_whole else "main weights")
        return Held(self.role, tuple(parts))

    def on_host(self, *, weights: bool, optimizer: bool) -> tuple[Held, ...]:
        """What has left the GPU, for the same arguments."""
        moved = []
        if self.moves_weights and not weights:
            pinned: Pinning = "each tensor" if self.role == "teacher" else "each buffer"
            moved.append(Held(self.role, pinned=pinned, name="offloaded"))
        if self.moves_optimizer and not optimizer:
            moved.append(Held(self.role, ("optimizer state",), name="offloaded"))
        return tuple(moved)

    def training(self) -> Pass:
        nemo = self.nemo
        key = nemo.key("train_mb_tokens" if nemo.batching else "train_micro_batch_size")
        batch = MicroBatch(self._sample(), key=key, pairs=self._pairs)
        if self.role == "critic" or nemo.algorithm == "rm":
            return Pass(self.role, True, batch, Loss())
        samples = 0 if nemo.batching else nemo.train_micro_batch_size
        budget = nemo.train_mb_tokens if nemo.batching == "dynamic_batching" else 0
        return Pass(self.role, True, batch, self._losses(samples, budget).training())

    def scoring(self, size: str = "logprob_batch_size", filtered: bool = False) -> Pass:
        """`size` is the view's attribute for the samples of a micro-batch without a budget."""
        nemo, samples, budget = self.nemo, 0, 0
        if nemo.batching:
            budget, key = nemo.logprob_mb_tokens, nemo.key("logprob_mb_tokens")
            per_gpu = math.ceil(budget / nemo.context_parallel_size)
            batch = MicroBatch(self._sample(), budget=per_gpu, key=key)
        else:
            size = size if getattr(nemo, size) else "train_micro_batch_size"
            samples = getattr(nemo, size)
            batch = MicroBatch(self._sample(), samples, key=nemo.key(size), pairs=self._pairs)
        if self.role == "critic":
            return Pass(self.role, batch=batch, loss=Loss())
        losses = self._losses(samples, budget)
        loss = losses.best_logits() if self.role == "teacher" else losses.scoring(filtered)
        return Pass(self.role, batch=batch, loss=loss)

    def _sample(self) -> tuple[Length, ...]:
        """Samples are padded only to the longest of their batch, so the limit is a cap."""
        limit, tokens = self.nemo.longest_sample()
        padded = self._values.get("seq_length")
        if limit == "total_length" and isinstance(padded, int):
            tokens = padded
        return (Length(self.nemo.key(limit), tokens),)

    def _losses(self, samples: int, budget: int) -> Losses:
        """A chunk has rows of each sequence, and dynamic batching may take many short ones."""
        sequences = 1
        if self.nemo.batching == "dynamic_batching":
            sequences = budget
        elif not self.nemo.batching:
            sequences = samples * (2 if self._pairs else 1)
        return Losses(self.nemo, sequences, self._values.get("hidden_size") or _USUAL_HIDDEN_SIZE)
