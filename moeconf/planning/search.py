"""Find the quickest layouts that start and fit.

Timing a layout is cheap and checking it is not, so layouts are checked in the order of their time.
"""

import functools
import heapq
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Diagnostic
from moeconf.model.memory import GIB, Estimate, estimate
from moeconf.planning.hardware import Rates
from moeconf.planning.job import SEARCHED, Judged, Planned
from moeconf.planning.layouts import Layout, Sizes, Split
from moeconf.planning.space import Space
from moeconf.planning.step_time import StepTime
from moeconf.rules import TRAINERS, all_rules
from moeconf.rules.edits import LAYOUT, VPP
from moeconf.rules.reference import title

TOO_LARGE = "does not fit in memory"


class Found(NamedTuple):
    layout: Layout
    seconds: float
    c: Subject
    memory: Estimate


class Search:
    def __init__(
        self, job: Planned, space: Space, rates: Rates, gpus: int, offloaded: float
    ) -> None:
        self._job, self._space, self.gpus, self._offloaded = job, space, gpus, offloaded
        self.time = StepTime(job.alone, rates, gpus)
        self.capacity = (job.alone.device.memory_gib or 0) * GIB
        self.rejected = Counter[str]()
        self.nearest: Found | None = None
        """Of the layouts that were checked and do not fit, the smallest."""
        self.checks = 0
        self.settled: set[tuple[int, ...]] = set()
        """Families of which the caller wants no more."""
        self._no_interleaving: str | None = None
        """Why the trainer takes no virtual stages at all."""
        self._refused: dict[Sizes, list[tuple[dict[str, Any], str]]] = {}
        self._may_fit = functools.cache(self._may_fit_uncached)

    def best_first(self, tick: Callable[[], None] = lambda: None) -> Iterator[Found]:
        """Every layout that starts and fits, the quickest first."""
        order = itertools.count()
        heap: list[tuple[float, int, Sizes | Layout]] = [
            (
                min(
                    self.time.at_least(sizes, n)
                    for n in self._space.micro_batches(sizes, self.gpus)
                ),
                next(order),
                sizes,
            )
            for sizes in self.all_sizes()
        ]
        heapq.heapify(heap)
        while heap:
            seconds, _, item = heapq.heappop(heap)
            if family(item if isinstance(item, Sizes) else item.sizes) in self.settled:
                continue
            tick()
            if isinstance(item, Layout):
                if found := self._check(item, seconds):
                    yield found
            elif (frugal := self.most_frugal(item)) and not self._may_fit(frugal):
                self.rejected[TOO_LARGE] += 1
            else:
                for layout in self.layouts(item):
                    heapq.heappush(heap, (self.time.seconds(layout), next(order), layout))

    def may_hold_the_job(self) -> bool:
        """A quick test, which takes it that larger sizes never need more memory."""
        too_small: list[Sizes] = []
        for sizes in sorted(self.all_sizes(), key=math.prod, reverse=True):
            if any(
                all(map(operator.le, sizes, other)) and sizes.etp == other.etp
                for other in too_small
            ):
                continue
            if (frugal := self.most_frugal(sizes)) and self._may_fit(frugal):
                return True
            too_small += [sizes] if frugal else []
        return False

    def all_sizes(self) -> Iterator[Sizes]:
        """Those under which the weights and gradients alone leave some memory."""
        per_parameter = least_bytes(self._job.alone)
        for sizes in self._space.sizes(self.gpus, self.rejected):
            if self.time.parameters(sizes) * per_parameter < self.capacity:
                yield sizes
            else:
                self.rejected[TOO_LARGE] += 1

    def layouts(self, sizes: Sizes) -> Iterator[Layout]:
        space = self._space
        choices = self._splits(sizes), space.micro_batches(sizes, self.gpus), space.recomputes
        for split, micro_batch, recompute in itertools.product(*choices):
            if (
                split.vpp > 1
                and not self._job.alone.max_tokens_per_gpu
                and self.time.micro_batches(sizes, micro_batch) % sizes.pp
            ):
                self.rejected["the micro-batches do not fill the interleaved schedule"] += 1
            else:
                yield Layout(sizes, split, micro_batch, recompute, self._offloaded)

    def most_frugal(self, sizes: Sizes) -> Layout | None:
        smallest, recompute = (
            self._space.micro_batches(sizes, self.gpus)[0],
            self._space.recomputes[-1],
        )
        splits = self._splits(sizes)
        return Layout(sizes, splits[0], smallest, recompute, self._offloaded) if splits else None

    def _splits(self, sizes: Sizes) -> list[Split]:
        return self._space.splits(sizes.pp, self.time.tail)

    def _check(self, layout: Layout, seconds: float) -> Found | None:
        if self._no_interleaving and layout.split.vpp > 1:
            self.rejected[self._no_interleaving] += 1
            return None
        if refused := self._refused.get(layout.sizes):
            overrides = self._job.overrides(layout)
            for values, reason in refused:
                if all(overrides.get(name) == value for name, value in values.items()):
                    self.rejected[reason] += 1
                    return None
        # Neither virtual stages nor a larger micro-batch saves memory, and many share these two.
        plain = layout._replace(split=self._splits(layout.sizes)[0])
        smallest = plain._replace(micro_batch=self._space.micro_batches(layout.sizes, self.gpus)[0])
        if not (self._may_fit(smallest) and self._may_fit(plain)):
            self.rejected[TOO_LARGE] += 1
            return None
        c, errors = self._judge(layout)
        if errors:
            self.refuse(layout, errors)
            return None
        found = Found(layout, seconds, c, estimate(c, self.gpus))
        if self._fits(found):
            return found
        self.rejected[TOO_LARGE] += 1
        return None

    def refuse(self, layout: Layout, errors: list[Diagnostic]) -> None:
        """Count a layout that does not start, and spare its like the check."""
        overrides = self._job.overrides(layout)
        reasons = [f"{error.code} {title(all_rules()[error.code])}" for error in errors]
        self.rejected.update(reasons[:1])
        for error, reason in zip(errors, reasons, strict=True):
            values = {name: overrides.get(name) for name in SEARCHED.intersection(error.fields)}
            if values.keys() == {VPP, LAYOUT} and all_rules()[error.code].scope in TRAINERS:
                self._no_interleaving = reason
            self._refused.setdefault(layout.sizes, []).append((values, reason))

    def _may_fit_uncached(self, layout: Layout) -> bool:
        try:
            c = self._judge(layout, rules=False).c
            return self._fits(Found(layout, 0, c, estimate(c, self.gpus)))
        except Unknown:  # it is invalid, as its own check will find
            return True

    def _fits(self, found: Found) -> bool:
        if found.memory.needed <= self.capacity:
            return True
        if self.nearest is None or found.memory.peak < self.nearest.memory.peak:
            self.nearest = found
        return False

    def _judge(self, layout: Layout, rules: bool = True) -> Judged:
        self.checks += 1
        return self._job.judge(self._job.overrides(layout), self.gpus, rules)


def family(sizes: Sizes) -> tuple[int, ...]:
    """Layouts count as really different if these differ."""
    return sizes[:4]


def least_bytes(c: Subject) -> float:
    """What a parameter's weight and gradient take on the GPU that holds it."""
    if (
        c.use_megatron_fsdp
        or c.use_torch_fsdp2
        or c.gtp_weight_remat_size * c.expert_gtp_weight_remat_size > 1
    ):
        return 0
    weight = 0.5 if c.fp4_param else 1 if c.fp8_param else 2
    if c.forward_only or c.finetuning_type not in (None, "full"):
        return weight
    return weight + (2 if c.grad_reduce_in_bf16 or c.fp16 or c.use_precision_aware_optimizer else 4)
