"""The copies of the logits that NeMo-RL holds. evidence/losses-nemo_rl.jsonl has them measured."""

import math
from typing import Literal

from moeconf.model.phases import Logits, Loss
from moeconf.trainers.nemo_rl.view import NemoView

Moment = tuple[Logits, ...]

_SORTED_ROWS = 256
"""Top-p sorts this many tokens at a time."""
_DISTILLED_ROWS = 1024


class Losses:
    """Those of one model, for micro-batches of so many `sequences`. A pack counts as one."""

    def __init__(self, nemo: NemoView, sequences: int, hidden_size: int) -> None:
        self._nemo, self._sequences, self._hidden_size = nemo, sequences, hidden_size
        is_deferred = bool(nemo.defer_fp32_logits)
        self._output: Literal["model", "float32"] = "model" if is_deferred else "float32"
        self._chunk = max(0, nemo.logprob_chunk_size or 0) * sequences or None

    def scoring(self, filtered: bool) -> Loss:
        """For log-probabilities without gradients. The reference's are never `filtered`."""
        if self._nemo.use_fused_linear_logprobs:
            return _loss((), (Logits("float32", 3, rows=self._fused_rows),))
        output, rows = Logits(self._output), self._chunk
        if filtered:
            return _loss((output,), *self._filtering_in_chunks())
        # The softmax shifts the logits, and then takes their exponentials.
        return _loss((output,), (*self._widened(rows), Logits("float32", 2, rows)))

    def best_logits(self) -> Loss:
        """For a teacher, which keeps the largest logits of each token."""
        output = Logits(self._output)
        if self._output == "float32":
            return _loss((output,), (Logits("model"),))
        # One chunk is widened before the last is freed.
        return _loss((output,), (Logits("float32", 2 if self._chunk else 1, self._chunk),))

    def training(self) -> Loss:
        nemo = self._nemo
        if nemo.algorithm == "distillation":
            return self._distillation()
        if nemo.use_fused_linear_logprobs:
            return self._fused()
        if self._chunk and not nemo.filters_tokens:
            return self._chunked()
        return self._whole()

    def _whole(self) -> Loss:
        """The softmax is kept. With top-k or top-p, a mask is too, and no chunks are made."""
        nemo, rows = self._nemo, self._sample_rows
        kept = [Logits("float32")]
        temporary = 1
        if nemo.filters_tokens:
            kept.append(Logits("bool"))
            if nemo.kl_penalty:
                kept.append(Logits("float32"))  # the penalty takes the unfiltered softmax
            temporary = 3
        forward = (Logits(self._output), *self._widened(rows), Logits("float32", temporary, rows))
        if not self._takes_samples_singly:
            return _loss(tuple(kept), forward)
        # The gradient of the whole pack is there while a sample's own is made.
        summed = Logits(self._output)
        backward: list[Moment] = [(summed, summed)]
        if nemo.filters_tokens:
            backward.append((summed, Logits("int64", 1, rows), Logits("float32", 2, rows)))
        return _loss(tuple(kept), forward, *backward)

    def _chunked(self) -> Loss:
        """Only the logits are kept, and each chunk's softmax is computed again."""
        rows = min(filter(None, [self._chunk, self._sample_rows]))
        one_chunk = (Logits("float32", 2, rows), Logits("int64", 2, rows))
        gradient = Logits("model", rows=self._sample_rows)
        loss = self._with_gradient(Logits("model"), gradient, (gradient, *one_chunk))
        if self._nemo.generates and self._nemo.temperature not in (None, 1):
            # The logits are a view that is divided in place, so autograd copies their gradient.
            return loss._replace(moments=(*loss.moments, (Logits("model", 3),)))
        return loss

    def _distillation(self) -> Loss:
        nemo, rows = self._nemo, self._sample_rows
        gradient = Logits("float32", rows=rows)
        backward: Moment = (gradient,)
        if nemo.zero_outside_topk:
            chunk = min(_DISTILLED_ROWS * self._sequences, rows or math.inf)
            gradients = 1 if nemo.kl_type == "forward" else 2  # the others need the entropy too
            backward = (gradient._replace(copies=gradients), Logits("float32", 3, int(chunk)))
        if self._output == "model" and self._takes_samples_singly:
            # Each sample has a float32 copy of its own, which goes once its gradient is there.
            summed = (Logits("model"), *backward)
            return _loss((Logits("float32"),), summed, (Logits("model", 2),))
        return self._with_gradient(Logits("float32"), gradient, backward)

    def _with_gradient(self, kept: Logits, gradient: Logits, backward: Moment) -> Loss:
        """For a loss that keeps the logits themselves, and has one `gradient` for each sample."""
        if not self._takes_samples_singly:
            return _loss((kept,), backward)
        # Autograd pads each sample's gradient to the whole pack, and adds it to those before it.
        return _loss((kept,), (kept, *backward), (kept, kept, gradient))

    def _fused(self) -> Loss:
        """The gradient of the output layer is made in float32, once for each chunk."""
        rows, hidden = self._fused_rows, self._hidden_size
        return _loss(
            (),
            (Logits("float32", 5, rows), Logits("int64", 2, rows), _weights(1.5 * hidden)),
            (Logits("float32", 3, rows), Logits("int64", 1, rows), _weights(2.5 * hidden)),
        )

    def _filtering_in_chunks(self) -> list[Moment]:
        """TP exchanges the vocabulary for tokens, and the filter makes another copy and a mask."""
        rows = self._chunk
        filtered = (Logits(self._output, 2, rows), Logits("bool", 1, rows))
        last_chunk = (Logits("float32", 1, rows),) if rows else ()
        moments = [(*filtered, *last_chunk, *self._widened(rows), Logits("float32", 1, rows))]
        if self._nemo.top_p not in (None, 1):
            sorting = Logits("float32", 14, _SORTED_ROWS, gathered=True)
            moments.append((*filtered, *last_chunk, sorting))
        return moments

    def _widened(self, rows: int | None) -> Moment:
        return (Logits("float32", rows=rows),) if self._output == "model" else ()

    @property
    def _fused_rows(self) -> int:
        return self._nemo.fused_chunk_size * self._sequences

    @property
    def _takes_samples_singly(self) -> bool:
        return self._nemo.batching == "sequence_packing" and not self._nemo.fuse_loss

    @property
    def _sample_rows(self) -> int | None:
        """The tokens that the loss takes at once, where those are not the whole micro-batch."""
        if not self._takes_samples_singly:
            return None
        _, longest = self._nemo.longest_sample()
        return math.ceil(longest / self._nemo.context_parallel_size)


def _weights(rows: float) -> Logits:
    """A float32 matrix with as many columns as the logits, however few tokens there are."""
    return Logits("float32", copies=rows, rows=1)


def _loss(kept: Moment, *moments: Moment) -> Loss:
    return Loss(kept, moments, measured=True)
