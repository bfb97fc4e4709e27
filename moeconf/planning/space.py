"""The layouts that the search considers."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator

from moeconf.config.subject import Subject
from moeconf.model.layers import dense_layers, has_experts
from moeconf.planning.layouts import (
    FULL,
    MICRO,
    RECOMPUTE_FIELDS,
    SIZE_FIELDS,
    SPLIT_FIELDS,
    LayerSplit,
    Layout,
    Recompute,
    Sizes,
    balanced_depths,
    split_into,
)
from moeconf.planning.reasons import Misfit, Reason
from moeconf.rules.edits import CP, PP, VPP

MOST_VIRTUAL_STAGES = 16
MOST_TOKENS = 32_768
"""In a GPU's micro-batch of several sequences."""
FEWEST_TOKENS = 1024
"""Of a sequence, on a context-parallel rank."""
LARGEST_MICRO_BATCH = 64
LARGEST_ETP = 8
_MODULES_BY_COST = (("moe_act", "layernorm", "mla_up_proj"), ("mlp", "shared_experts"), ("moe",))


class SearchSpace:
    """`c` is the job on one GPU, and `own` the layout whose `kept` fields must stay."""

    def __init__(self, c: Subject, own: Layout, kept: Collection[str], node: int) -> None:
        self._c, self._own, self._node = c, own, node
        marked = "|" in (c.hybrid_layer_pattern or "")  # the pattern fixes the stages
        self._keeps_split = marked or not {*SPLIT_FIELDS}.difference([VPP]).isdisjoint(kept)
        self._kept = {*kept, PP} if self._keeps_split else {*kept}
        self.recomputes = list(self._recomputes())
        """From the quickest to the most frugal."""
        self.splits = functools.cache(self._splits)
        self._micro_batches = functools.cache(self._micro_batches_uncached)

    def sizes(self, gpus: int, rejected: Counter[Reason]) -> Iterator[Sizes]:
        """Those that tile the GPUs and divide the model and the batch."""
        c, experts = self._c, self._c.num_moe_experts if has_experts(self._c) else 0
        divisors, length = _divisors(gpus), c.seq_length or 0
        width = (c.moe_ffn_hidden_size or 1) if experts else 1
        tp = [n for n in divisors if n <= self._node and c.num_attention_heads % n == 0]
        cp = [n for n in divisors if n == 1 or _splits_sequence(length, n)]
        pp = [n for n in divisors if n <= c.num_layers]
        ep = [n for n in divisors if (experts or 1) % n == 0]
        etp = [n for n in divisors if n <= min(self._node, LARGEST_ETP) and width % n == 0]
        choices = tp, cp, pp, ep, etp
        choices_or_kept = (
            [own] if name in self._kept else free
            for name, own, free in zip(SIZE_FIELDS, self._own.sizes, choices, strict=True)
        )
        for sizes in itertools.starmap(Sizes, itertools.product(*choices_or_kept)):
            dense = sizes.tp * sizes.cp * sizes.pp
            if gpus % dense or gpus % (sizes.ep * sizes.etp * sizes.pp):
                rejected[Misfit.GPUS] += 1
            elif not self.micro_batches(sizes, gpus):
                rejected[Misfit.BATCH] += 1
            else:
                yield sizes

    def micro_batches(self, sizes: Sizes, gpus: int) -> list[int]:
        """The sizes of a micro-batch, the smallest first."""
        return self._micro_batches(gpus // (sizes.tp * sizes.cp * sizes.pp), sizes.cp)

    def _micro_batches_uncached(self, copies: int, cp: int) -> list[int]:
        c = self._c
        share, left_over = divmod(c.global_batch_size or 0, copies)
        choices: Collection[int] = [self._own.micro_batch]
        if not (MICRO in self._kept or c.max_tokens_per_gpu):
            most = MOST_TOKENS * cp // (c.seq_length or 1)
            choices = range(1, max(1, min(most, LARGEST_MICRO_BATCH)) + 1)
            if CP not in self._kept:  # a rank runs one whole sequence faster than two halves
                choices = [size for size in choices if math.gcd(size, cp) == 1]
        return [] if left_over else [size for size in choices if share % size == 0]

    def _splits(self, ranks: int, tail: float) -> list[LayerSplit]:
        """The ways to deal out the layers, with the fewest virtual stages first."""
        c = self._c
        if self._keeps_split:
            return [self._own.split]
        depths = balanced_depths(c.num_layers, ranks, tail)
        # Every chunk gets a layer, except perhaps the one with the loss.
        deepest = min([*depths[:-1], depths[-1] + 1, MOST_VIRTUAL_STAGES]) if ranks > 1 else 1
        if c.is_hybrid_model:  # only its pattern could spell another split
            if c.num_layers % ranks:
                return []
            depths, deepest = [c.num_layers // ranks] * ranks, 1
        counts = [
            n for n in range(1, deepest + 1) if VPP not in self._kept or n == self._own.split.vpp
        ]
        return [split_into(depths, vpp, c.mtp_num_layers or 0) for vpp in counts]

    def _recomputes(self) -> Iterator[Recompute]:
        c = self._c
        if not self._kept.isdisjoint(RECOMPUTE_FIELDS):
            yield self._own.recompute
            return
        yield Recompute()
        if c.forward_only:
            return
        experts, unfused = has_experts(c), c.attention_backend in ("unfused", "local")
        present = {
            "moe_act": experts and c.moe_grouped_gemm,
            "layernorm": experts or c.multi_latent_attention,
            "mla_up_proj": c.multi_latent_attention,
            "mlp": bool(dense_layers(c)),
            "shared_experts": experts
            and c.moe_shared_expert_intermediate_size
            and not c.moe_shared_expert_overlap,
            "moe": experts,
        }
        modules = ["core_attn"] if unfused or c.transformer_impl == "local" else []
        for tier in _MODULES_BY_COST:
            if added := [name for name in tier if present[name]]:
                inside_moe = ("moe_act", "shared_experts") if "moe" in added else ()
                modules = [name for name in modules if name not in inside_moe] + added
                yield Recompute("selective", tuple(modules))
        yield FULL


def _splits_sequence(length: int, ranks: int) -> bool:
    """Each context-parallel rank takes two equal pieces."""
    return length % (2 * ranks) == 0 and length >= ranks * FEWEST_TOKENS


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
