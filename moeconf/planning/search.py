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

from moeconf.config.catalog import OWNERS
from moeconf.config.subject import FACTS, Subject, Unknown
from moeconf.diagnostics import Diagnostic, Edit
from moeconf.planning.hardware import Rates
from moeconf.planning.job import SEARCHED, PlannedJob
from moeconf.planning.layouts import SPLIT_FIELDS, LayerSplit, Layout, Sizes
from moeconf.planning.reasons import BrokenRule, Misfit, Reason
from moeconf.planning.space import SearchSpace
from moeconf.planning.step_time import StepTime
from moeconf.rules import TRAINERS, all_rules
from moeconf.sizing.whole import Sizing


class Candidate(NamedTuple):
    """A layout that starts and fits."""

    layout: Layout
    overrides: dict[str, Any]
    memory: Sizing


class Concessions(NamedTuple):
    """What a search gives up for memory, beside the layout."""

    offloaded: float
    """The share of the optimizer that is kept in host memory."""
    levers: Edit
    """Changes to the trainer's own offload settings and token budgets."""


class _Failure(NamedTuple):
    """An error that every layout with these values and the same sizes would get."""

    values: dict[str, Any]
    code: str


class Search:
    def __init__(
        self,
        job: PlannedJob,
        space: SearchSpace,
        rates: Rates,
        gpus: int,
        concessions: Concessions,
        has_room: Callable[[Sizing], bool] = Sizing.is_within_bounds,
    ) -> None:
        self._job, self._space, self.gpus, self._has_room = job, space, gpus, has_room
        self.concessions = concessions
        self._offloaded, self._levers = concessions
        self.time = StepTime(job.alone, rates, gpus)
        self.capacity = job.alone.env.capacity or 0
        self.rejected = Counter[Reason]()
        self.nearest: Sizing | None = None
        """Of the layouts that were checked and do not fit, the one that trains in the least."""
        self.checks = 0
        self.settled: set[tuple[int, ...]] = set()
        """Families of which the caller wants no more."""
        self._failures: dict[Sizes, list[_Failure]] = {}
        self._failed_splits: dict[LayerSplit, str] = {}
        """Those that the trainer refuses whatever the other sizes are, each with the code."""
        self._may_fit = functools.cache(self._may_fit_uncached)

    def best_first(
        self, tick: Callable[[], None] = lambda: None, within: float = math.inf
    ) -> Iterator[Candidate]:
        """Every layout that starts and fits, the quickest first, up to a step of `within` seconds.

        Sizes wait in the queue at the least time that they could take, and then give way to their
        layouts.
        """
        order = itertools.count()
        queue: list[tuple[float, int, Sizes | Layout]] = [
            (self._least_time(sizes), next(order), sizes) for sizes in self.all_sizes()
        ]
        heapq.heapify(queue)
        while queue and queue[0][0] <= within:
            _, _, item = heapq.heappop(queue)
            if family(item if isinstance(item, Sizes) else item.sizes) in self.settled:
                continue
            tick()
            if isinstance(item, Layout):
                outcome = self._check(item)
                if isinstance(outcome, Candidate):
                    yield outcome
                else:
                    self.rejected[outcome] += 1
            elif (frugal := self.most_frugal(item)) and not self._may_fit(frugal):
                self.rejected[Misfit.MEMORY] += 1
            else:
                for layout in self.layouts(item):
                    heapq.heappush(queue, (self.time.seconds(layout), next(order), layout))

    def may_hold_the_job(self) -> bool:
        """A quick test, which assumes that larger sizes never need more memory."""
        too_small: list[Sizes] = []
        for sizes in sorted(self.all_sizes(), key=math.prod, reverse=True):
            if any(_is_no_larger(sizes, other) for other in too_small):
                continue
            if frugal := self.most_frugal(sizes):
                if self._may_fit(frugal):
                    return True
                too_small.append(sizes)
        return False

    def all_sizes(self) -> Iterator[Sizes]:
        """Those under which the weights and gradients alone leave some memory."""
        per_parameter = least_bytes(self._job.alone)
        for sizes in self._space.sizes(self.gpus, self.rejected):
            if self.time.parameters(sizes) * per_parameter < self.capacity:
                yield sizes
            else:
                self.rejected[Misfit.MEMORY] += 1

    def layouts(self, sizes: Sizes) -> Iterator[Layout]:
        space = self._space
        choices = self._splits(sizes), space.micro_batches(sizes, self.gpus), space.recomputes
        for split, micro_batch, recompute in itertools.product(*choices):
            if split.vpp > 1 and not self._fills_interleaving(sizes, micro_batch):
                self.rejected[Misfit.SCHEDULE] += 1
            else:
                yield Layout(sizes, split, micro_batch, recompute, self._offloaded)

    def most_frugal(self, sizes: Sizes) -> Layout | None:
        if not (splits := self._splits(sizes)):
            return None
        recompute = self._space.recomputes[-1]
        return Layout(sizes, splits[0], self._smallest_batch(sizes), recompute, self._offloaded)

    def _least_time(self, sizes: Sizes) -> float:
        micro_batches = self._space.micro_batches(sizes, self.gpus)
        return min(self.time.at_least(sizes, size) for size in micro_batches)

    def _fills_interleaving(self, sizes: Sizes, micro_batch: int) -> bool:
        if self._job.alone.max_tokens_per_gpu:  # the trainer then chooses the count
            return True
        return self.time.micro_batches(sizes, micro_batch) % sizes.pp == 0

    def _smallest_batch(self, sizes: Sizes) -> int:
        return self._space.micro_batches(sizes, self.gpus)[0]

    def _splits(self, sizes: Sizes) -> list[LayerSplit]:
        return self._space.splits(sizes.pp, self.time.tail)

    def _check(self, layout: Layout) -> Candidate | Reason:
        """The cheapest tests come first."""
        if code := self._known_failure(layout):
            return BrokenRule(code)
        # Neither virtual stages nor a larger micro-batch saves memory, and many share these two.
        plain = layout._replace(split=self._splits(layout.sizes)[0])
        smallest = plain._replace(micro_batch=self._smallest_batch(layout.sizes))
        if not all(map(self._may_fit, (smallest, plain, layout))):
            return Misfit.MEMORY
        self.checks += 1
        overrides, errors, memory = self._job.launched(layout, self._levers, self.gpus)
        if memory is None:
            self._record_failures(layout, errors)
            return BrokenRule(errors[0].code)
        return Candidate(layout, overrides, memory) if self._fits(memory) else Misfit.MEMORY

    def _record_failures(self, layout: Layout, errors: list[Diagnostic]) -> None:
        """Record a rejected layout, so as to skip others with the same failing values."""
        overrides = self._job.overrides(layout)
        for error in errors:
            fields = set(error.fields)
            if not fields or not fields <= OWNERS.keys() | FACTS:
                continue  # a trainer's own key may stand for any of the searched fields
            if fields.issubset(SPLIT_FIELDS) and all_rules()[error.code].scope in TRAINERS:
                self._failed_splits[layout.split] = error.code
            values = {name: overrides.get(name) for name in SEARCHED & fields}
            self._failures.setdefault(layout.sizes, []).append(_Failure(values, error.code))

    def _known_failure(self, layout: Layout) -> str | None:
        if self._failed_splits and (code := self._failed_splits.get(layout.split)):
            return code
        if failures := self._failures.get(layout.sizes):
            overrides = self._job.overrides(layout)
            for values, code in failures:
                if all(overrides.get(name) == value for name, value in values.items()):
                    return code
        return None

    def _may_fit_uncached(self, layout: Layout) -> bool:
        self.checks += 1
        try:
            return self._fits(self._job.previewed(layout, self._levers, self.gpus))
        except Unknown:  # it is invalid, as its own check will find
            return True

    def _fits(self, memory: Sizing) -> bool:
        if self._has_room(memory):
            return True
        least = self.nearest.training("high").needed if self.nearest else math.inf
        if memory.training("high").needed < least:
            self.nearest = memory
        return False


def _is_no_larger(sizes: Sizes, other: Sizes) -> bool:
    return all(map(operator.le, sizes, other)) and sizes.etp == other.etp


def family(sizes: Sizes) -> tuple[int, ...]:
    """Layouts count as really different if these differ."""
    return sizes.tp, sizes.cp, sizes.pp, sizes.ep


def least_bytes(c: Subject) -> float:
    """What a parameter's weight and gradient take on the GPU that holds it."""
    gathered = c.gtp_weight_remat_size * c.expert_gtp_weight_remat_size > 1
    if c.use_megatron_fsdp or c.use_torch_fsdp2 or gathered:
        return 0
    weight = 2.0
    if c.fp4_param:
        weight = 0.5
    elif c.fp8_param:
        weight = 1
    if c.forward_only or c.finetuning_type not in (None, "full"):
        return weight
    return weight + (2 if c.grad_reduce_in_bf16 or c.fp16 or c.use_precision_aware_optimizer else 4)
