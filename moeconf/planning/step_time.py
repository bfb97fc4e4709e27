"""An estimate of a step's time, for ranking layouts. docs/evidence.md gives its errors."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.layers import Chunk
from moeconf.model.parameters import Model
from moeconf.planning.hardware import Rates
from moeconf.planning.layer_time import ATTENTION, GEMM, LOSS, PARTS, BlockTime, BlockTimes, exposed
from moeconf.planning.layouts import LayerSplit, Layout, Sizes

OPTIMIZER_BYTES = 32
"""What Adam reads and writes for a parameter."""
OFFLOADED_SECONDS = 3e-9
"""For a parameter to go to the host, be stepped there and come back. torchrun gives a rank one
thread, which is taken to move Adam's bytes at about 10 GB/s. No run stands behind this."""


class _Rank(NamedTuple):
    blocks: tuple[int, ...]
    """How many of each of `BlockTimes.names` it runs."""
    dense: int
    routed: int
    """Its parameters, before TP and EP split them."""


class StepTime:
    """Times the layouts of one job."""

    def __init__(self, c: Subject, rates: Rates, gpus: int) -> None:
        self._c, self._rates, self._gpus = c, rates, gpus
        self._model = Model(c)
        self._steps_all_weights = not c.forward_only and c.finetuning_type != "lora"
        self.blocks = BlockTimes(c, self._model, rates)
        self._dealt = functools.cache(self._deal)
        self._fullest = functools.cache(self._fullest_rank)
        self._gathering = functools.cache(self._seconds_to_gather)
        self.at_least = functools.cache(self._at_least)
        self._whole = self._rank_of([chunk for rank in self._model.stages() for chunk in rank])
        spread = Sizes(ep=c.num_moe_experts or 1)
        *layers, loss = (w.parts[GEMM] + w.parts[ATTENTION] for w in self.blocks.work(spread, 1))
        mtp = c.mtp_num_layers or 0
        self.tail = mtp + (1 + mtp) * loss / max(layers)
        """The last stage's own work, in layers."""

    def micro_batches(self, sizes: Sizes, micro_batch: int) -> int:
        c, copies = self._c, self._gpus // (sizes.tp * sizes.cp * sizes.pp)
        tokens = (c.global_batch_size or 0) * (c.seq_length or 0) / (copies * sizes.cp)
        return math.ceil(tokens / self.blocks.tokens(sizes, micro_batch))

    def _at_least(self, sizes: Sizes, micro_batch: int) -> float:
        """With no recomputation, no idle stage and no work between steps."""
        each = (work.seconds for work in self.blocks.work(sizes, micro_batch))
        model: float = sum(map(operator.mul, self._whole.blocks, each))
        return model / sizes.pp * self.micro_batches(sizes, micro_batch)

    def parameters(self, sizes: Sizes) -> float:
        """Those of a GPU, if the stages were alike."""
        return sum(self._shards(self._whole, sizes)) / sizes.pp

    def offloading(self, sizes: Sizes, share: float) -> float:
        """The seconds that a step takes more with this share of the optimizer on the host."""
        if not self._steps_all_weights:
            return 0.0
        return self._stepped(self._whole, sizes) / sizes.pp * share * OFFLOADED_SECONDS

    def flops(self) -> float:
        """The model's operations in a step, as Megatron counts them: with no recomputation, and
        with half of causal attention."""
        c, model = self._c, self._model
        # The embedding multiplies nothing, and each MTP depth uses the output layer again.
        tables = (c.mtp_num_layers or 0) - (0 if c.share_embeddings_and_output_weights else 1)
        weights = model.active(model.backbone() + model.mtp())
        weights += tables * (c.vocab_size or 0) * c.hidden_size
        attention: float = sum(map(operator.mul, self._whole.blocks, self.blocks.attention_flops))
        per_token = 2 * weights + attention
        if not c.forward_only:
            per_token += 2 * attention + (4 if self._steps_all_weights else 2) * weights
        return per_token * (c.seq_length or 0) * (c.global_batch_size or 0)

    def seconds(self, layout: Layout) -> float:
        return sum(self.parts(layout, itemised=False).values())

    def parts(self, layout: Layout, itemised: bool = True) -> dict[str, float]:
        """Where a step's seconds go on the average GPU."""
        sizes, split, micro_batch, recompute, *_ = layout
        count, work = self.micro_batches(sizes, micro_batch), self.blocks.work(sizes, micro_batch)
        again = self.blocks.recomputation(sizes, micro_batch, recompute)
        each = [block.seconds + extra for block, extra in zip(work, again, strict=True)]
        ranks, largest_chunk = self._dealt(split)
        slowest = max(sum(map(operator.mul, rank.blocks, each)) for rank in ranks)
        mean = sum(map(operator.mul, self._whole.blocks, each)) / sizes.pp
        sends = self._sends(sizes, micro_batch, split.vpp, slowest)
        found = self._itemised(work, again, count / sizes.pp) if itemised else {"": mean * count}
        found |= {
            "uneven stages": (slowest - mean) * count,
            "pipeline bubble": (sizes.pp - 1) * (mean * largest_chunk + sends / split.vpp),
            "PP communication": sends * count,
        }
        if self._steps_all_weights:
            found |= self._between_steps(self._fullest(ranks, sizes), sizes, count, slowest)
            found["optimizer"] += self.offloading(sizes, layout.offloaded)
        return found

    def _itemised(
        self, work: list[BlockTime], again: list[float], times: float
    ) -> dict[str, float]:
        held = self._whole.blocks
        columns = {part: [block.parts[part] for block in work] for part in PARTS}
        columns["recomputation"] = again
        return {part: times * sum(map(operator.mul, held, each)) for part, each in columns.items()}

    def _sends(self, sizes: Sizes, micro_batch: int, vpp: int, busy: float) -> float:
        """Each chunk sends a micro-batch on, and its gradient back."""
        if sizes.pp == 1:
            return 0.0
        size = self.blocks.tokens(sizes, micro_batch) / sizes.tp * self._c.hidden_size * 2
        seconds = 2 * vpp * self.blocks.links.send(size, self._gpus)
        return exposed(seconds, busy) if vpp > 1 else seconds

    def _between_steps(
        self, rank: _Rank, sizes: Sizes, count: int, busy: float
    ) -> dict[str, float]:
        c, once = self._c, self._gathering(rank, sizes)
        gradient = 2 if c.grad_reduce_in_bf16 else 4
        if c.use_megatron_fsdp or c.use_torch_fsdp2:
            # Beside each micro-batch, weights are gathered twice and gradients scattered.
            moving = count * max(0, once * (2 + 2 + gradient) - busy)
        else:
            moving = once * (2 + gradient)
            moving = exposed(moving, busy) if c.overlap_grad_reduce else moving
        stepping = self._stepped(rank, sizes) * OPTIMIZER_BYTES / self._rates.memory
        return {"DP communication": moving, "optimizer": stepping}

    def _fullest_rank(self, ranks: frozenset[_Rank], sizes: Sizes) -> _Rank:
        return max(ranks, key=lambda rank: sum(self._shards(rank, sizes)))

    def _seconds_to_gather(self, rank: _Rank, sizes: Sizes) -> float:
        """One byte of each of a rank's parameters, from the GPUs that hold copies of them."""
        gather, per_stage = self.blocks.links.gather, self._gpus // sizes.pp
        dense, routed = self._shards(rank, sizes)
        tp, ep = sizes.tp, sizes.ep * sizes.etp
        return gather(dense, per_stage // tp, tp) + gather(routed, per_stage // ep, ep)

    def _stepped(self, rank: _Rank, sizes: Sizes) -> float:
        """The parameters that the optimizer of one of a stage's GPUs updates."""
        c = self._c
        if c.use_megatron_fsdp or c.use_torch_fsdp2 or c.use_distributed_optimizer is not False:
            return (rank.dense + rank.routed) / (self._gpus // sizes.pp)
        return sum(self._shards(rank, sizes))

    def _shards(self, rank: _Rank, sizes: Sizes) -> tuple[float, float]:
        return rank.dense / sizes.tp, rank.routed / (sizes.ep * sizes.etp)

    def _deal(self, split: LayerSplit) -> tuple[frozenset[_Rank], float]:
        """The kinds of rank, and the largest chunk as a share of the average rank's layers."""
        deepest = max(len(chunk.layers) for rank in split.ranks for chunk in rank)
        kinds = frozenset(map(self._rank_of, split.ranks))
        return kinds, deepest * len(split.ranks) / self._c.num_layers

    def _rank_of(self, chunks: Iterable[Chunk]) -> _Rank:
        model, blocks = self._model, Counter[Any]()
        for chunk in chunks:
            blocks.update(model.kinds[chunk.layers.start : chunk.layers.stop])
            blocks.update(model.mtp_kinds * chunk.mtp_layers)
            if chunk.loss:
                blocks[LOSS] += 1 + (self._c.mtp_num_layers or 0)
        counts = tuple(blocks[name] for name in self.blocks.names)
        dense = sum(map(operator.mul, counts, self.blocks.dense_parameters))
        routed = sum(map(operator.mul, counts, self.blocks.routed_parameters))
        return _Rank(counts, dense, routed)
