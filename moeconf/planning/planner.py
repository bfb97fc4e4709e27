"""From a file and a target to ranked layouts."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.config.catalog import OWNERS
from moeconf.config.subject import Subject, Unknown
from moeconf.config.suggestions import suggest
from moeconf.diagnostics import ConfigError
from moeconf.model.layers import EDGES
from moeconf.model.memory import GIB
from moeconf.model.phases.terms import largest_first
from moeconf.planning.concessions import Concession, Concessions, Ladder
from moeconf.planning.hardware import rates_of
from moeconf.planning.job import SEARCHED, PlannedJob, refusal
from moeconf.planning.layouts import (
    SIZE_FIELDS,
    SPLIT_FIELDS,
    LayerSplit,
    Layout,
    layout_of,
    recompute_of,
    sizes_of,
)
from moeconf.planning.reasons import BrokenRule, Misfit
from moeconf.planning.search import ABOUT_AS_QUICK, Search
from moeconf.planning.space import SearchSpace
from moeconf.planning.step_time import StepTime
from moeconf.planning.throughput import Throughput
from moeconf.rules.edits import LAYOUT, VPP
from moeconf.sizing.whole import FULL, Sizing

MUCH_FASTER = 1.1
"""A tight layout is mentioned where it is so many times as fast as the best that fits."""
MOST_GPUS = 16_384
"""Where the search for a larger job ends."""
_MAY_FOLLOW = ("batch_p2p_comm", "overlap_p2p_comm")
"""Command lines and some trainers work these out."""


class Ranked(NamedTuple):
    layout: Layout
    overrides: dict[str, Any]
    memory: Sizing
    parts: dict[str, float]
    throughput: Throughput
    checked: Checked

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def as_json(self, asked: Mapping[str, Any], tokens: float | None) -> dict[str, Any]:
        return {
            "overrides": {**asked, **self.overrides},
            "peak": self.memory.training().peak,
            "step_seconds": self.seconds,
            "seconds_by_part": self.parts,
            "estimate": self.throughput.as_json(tokens),
        }


class Plan(NamedTuple):
    job: PlannedJob
    layouts: list[Ranked]
    rejected: dict[str, int]
    own: Ranked | None
    """The file's own layout, if it has one that starts."""
    notes: list[str]
    obstacle: str | None = None
    smallest_gpus: int | None = None
    tight: Ranked | None = None
    """A much faster layout, which may run out of memory."""

    def as_json(self, asked: Mapping[str, Any], tokens: float | None = None) -> dict[str, Any]:
        """`asked` holds the caller's own overrides, without which a layout's are not complete."""
        return {
            "layouts": [ranked.as_json(asked, tokens) for ranked in self.layouts],
            "rejected": self.rejected,
            "own": self.own and self.own.as_json(asked, tokens),
            "notes": self.notes,
            "obstacle": self.obstacle,
            "smallest_gpus": self.smallest_gpus,
            "tight": self.tight and self.tight.as_json(asked, tokens),
        }


def make_plan(
    checked: Checked,
    top: int = 5,
    keep: Collection[str] = (),
    ignore: frozenset[str] = frozenset(),
    progress: Callable[[str], None] = lambda text: None,
) -> Plan:
    """Plan the file's main job. Raises `ConfigError`."""
    checked = checked.despite_memory()
    if not checked.stated:
        raise ConfigError(checked.report.errors)
    planner = _Planner(checked, keep, ignore, progress)
    gpus = checked.env.gpus or 0
    layouts, search = planner.best(gpus, top)
    rejected = {str(reason): count for reason, count in search.rejected.most_common()}
    notes = list(checked.notes)
    if errors := [found.code for found in checked.report.errors]:
        notes.append(f"the file's own layout does not start: {', '.join(dict.fromkeys(errors))}")
    plan = Plan(planner.job, layouts, rejected, planner.own(gpus), notes)
    best = layouts[0] if layouts else None
    tight = planner.tight(gpus, best)
    if best is None:
        if tight:
            notes.append(f"only a tight layout is left: {_described(tight)}")
        smallest = planner.smallest_job()
        return plan._replace(obstacle=_obstacle(search), smallest_gpus=smallest, tight=tight)
    notes += _remarks(best)
    added = [name for name in planner.job.sound if name in best.overrides]
    if added and checked.fixes.has_place:
        notes.append(f"the plan also sets what the file leaves open: {', '.join(added)}")
    if tight:
        speed = best.seconds / tight.seconds
        notes.append(f"a tight layout would be {speed:.2f} times as fast: {_described(tight)}")
    if smaller := planner.on_fewer_gpus(search, best.seconds / ABOUT_AS_QUICK):
        fewer = smaller.checked.env.gpus
        notes.append(
            f"fewer GPUs would be faster: on {fewer}, a step takes {smaller.seconds:.3g} s"
        )
    return plan._replace(tight=tight)


def _remarks(best: Ranked) -> Iterator[str]:
    memory, layout = best.memory, best.layout
    for name, is_setting in memory.unbounded:
        if is_setting:
            yield f"the peak may be higher, since nothing gives {name}"
        else:
            yield f"the peak leaves out {name}"
    if memory.env.host_memory is None and (layout.offloaded or layout.levers or memory.run.rollout):
        host = f"{memory.host().peak / GIB:,.0f} GiB"
        yield f"the first layout takes {host} of host memory on a node; --host-memory checks that"
    if any(phase.name not in ("train", "save") for phase in memory.run.phases):
        yield "the estimates are of training alone, without generating, scoring or offloading"
    if memory.run.rollout or memory.models["actor"].stated.max_tokens_per_gpu:
        yield "the estimates take every sample to have the greatest length that the job allows"


def _described(tight: Ranked) -> str:
    sizes, split, micro_batch, recompute, offloaded, *_ = tight.layout
    listed = ", ".join(f"{name.upper()} {size}" for name, size in sizes._asdict().items())
    listed += f", VPP {split.vpp}, micro-batch {micro_batch}, recomputing {recompute}"
    if offloaded:
        listed += f", {offloaded:.0%} of the optimizer offloaded"
    needed = tight.memory.with_expandable_segments().fullest("high").needed / GIB
    return (
        f"{listed}. It needs {needed:,.1f} GiB with expandable segments, and may run out of memory"
    )


class _Planner:
    def __init__(
        self,
        checked: Checked,
        keep: Collection[str],
        ignore: frozenset[str],
        progress: Callable[[str], None],
    ) -> None:
        for name in set(keep) - OWNERS.keys():
            hint = (meant := suggest(name, SEARCHED)) and f"Did you mean {meant}?"
            raise refusal(f"{name} is no field, so it cannot be kept", hint=hint)
        env, rates = checked.env, rates_of(checked.env)
        if env.gpus is None or rates is None:
            hint = "Give them as in --gpus 64 --device h100."
            raise refusal("planning needs the GPU count and the model of the GPU", hint=hint)
        self._rates, self._progress = rates, progress
        self.job = job = PlannedJob(checked, keep, ignore)
        self._space = SearchSpace(job.alone, self._stated_layout(), keep, rates.gpus_per_node)
        self._step_time = functools.cache(self._step_time_uncached)
        self._concessions = Concessions(job)
        self._ladders = list(self._concessions.ladders())

    def _stated_layout(self) -> Layout:
        """The file's own, as far as it can be worked out."""
        c = self.job.resolved({}, None)
        try:
            return layout_of(c, self.job.stated)
        except Unknown:
            if not {*SPLIT_FIELDS}.isdisjoint(self.job.kept):
                raise refusal(
                    "the file's split of the layers is invalid, so it cannot be kept"
                ) from None
            plain = self.job.resolved(dict.fromkeys((VPP, LAYOUT, *EDGES)), None)
            return Layout(
                sizes_of(plain), LayerSplit(((),)), c.micro_batch_size or 1, recompute_of(plain)
            )

    def _step_time_uncached(self, gpus: int, tokens: int | None) -> StepTime:
        """All searches on so many GPUs share it, and so what it has worked out."""
        return StepTime(self.job.alone.replacing({"max_tokens_per_gpu": tokens}), self._rates, gpus)

    def _search(self, gpus: int, ladder: Ladder) -> Search:
        return Search(self.job, self._space, self._step_time, gpus, ladder)

    def best(self, gpus: int, top: int) -> tuple[list[Ranked], Search]:
        if lasting := self._search(gpus, self._ladders[0]).lasting_errors():
            raise self.job.error_for(lasting)
        for ladder in self._ladders:
            search = self._search(gpus, ladder)
            if found := list(itertools.islice(self._confirmed(search), top)):
                return found, search
        return [], search

    def tight(self, gpus: int, best: Ranked | None) -> Ranked | None:
        """A layout that could just run, if it is much faster than `best` or there is no `best`."""
        capacity, ladder = self.job.alone.env.capacity or 0, self._ladders[0]
        within = math.inf
        if best:  # it concedes no more than the best one does
            within = best.seconds / MUCH_FASTER
            same = Concession(best.layout.offloaded, best.layout.levers)
            rungs = sorted({ladder.rungs[0], same}, key=lambda rung: (rung[0], len(rung.levers)))
            ladder = Ladder(rungs, rungs[-1], ladder.budgets)

        def may_run(memory: Sizing) -> bool:
            return memory.with_expandable_segments().is_within(capacity)

        search = Search(self.job, self._space, self._step_time, gpus, ladder, may_run)
        found = self._confirmed(search, within)
        return next((ranked for ranked in found if ranked.memory.verdict == "tight"), None)

    def on_fewer_gpus(self, done: Search, within: float) -> Ranked | None:
        """The best layout for the next smaller power of two, if its step takes no longer."""
        if done.gpus == 1:
            return None
        fewer = 2 ** ((done.gpus - 1).bit_length() - 1)
        is_out_of_reach = done.gpus == 2 * fewer and 2 * done.least_seconds > within
        if is_out_of_reach:
            return None
        return next(self._confirmed(self._search(fewer, self._ladders[0]), within), None)

    def _confirmed(self, search: Search, within: float = math.inf) -> Iterator[Ranked]:
        """The best layout of each family, with its report and without needless overrides."""
        job, gpus = self.job, search.gpus

        def tick() -> None:
            self._progress(f"{search.checks:,} layouts checked")

        for layout, overrides, memory in search.best_first(tick, within):
            if (milder := self._concessions.with_fewest_levers(layout, gpus)) != layout:
                launched = job.launched(milder, gpus)
                layout, overrides, memory = milder, launched.overrides, launched.memory or memory
            overrides = job.without_needless(overrides, _MAY_FOLLOW)
            checked = job.checked.again(overrides, gpus)
            if errors := checked.report.errors:
                search.rejected[BrokenRule(errors[0].code)] += 1
                continue
            if checked.report.config is None:  # more is left open than any layout sets
                raise ConfigError(checked.complete().report.errors)
            yield self._ranked(layout, overrides, memory, search.time_of(layout), checked)

    def _ranked(
        self,
        layout: Layout,
        overrides: dict[str, Any],
        memory: Sizing,
        time: StepTime,
        checked: Checked,
    ) -> Ranked:
        c, parts = self.job.alone, time.parts(layout)
        seconds, tokens = sum(parts.values()), (c.global_batch_size or 0) * (c.seq_length or 0)
        peak_rate = self._rates.flops * (checked.env.gpus or 0)
        throughput = Throughput(tokens / seconds, time.flops() / seconds / peak_rate)
        return Ranked(layout, overrides, memory, parts, throughput, checked)

    def own(self, gpus: int) -> Ranked | None:
        checked = self.job.checked
        if checked.report.config is None or {*SIZE_FIELDS}.isdisjoint(checked.given):
            return None
        # What the file leaves to a recipe is taken to be sound there too.
        left_open = {k: v for k, v in self.job.sound.items() if k not in checked.report.values}
        if left_open and (assumed := checked.again(left_open)).report.config:
            checked = assumed
        c = Subject.resolved(checked.report.config.to_dict(), checked.env)
        layout = layout_of(c, self.job.stated)
        return self._ranked(layout, {}, checked.sizing(), StepTime(c, self._rates, gpus), checked)

    def smallest_job(self) -> int | None:
        """The first power of two that works, or else a count between it and the one before."""
        ladder = self._ladders[0]
        if not self.job.checked.env.host_memory:
            ladder = ladder._replace(rungs=[ladder.utmost])

        def works(gpus: int) -> bool:
            search = self._search(gpus, ladder)
            self._progress(f"nothing fits; trying {gpus:,} GPUs")
            if not search.may_hold_the_job() or search.lasting_errors():
                return False
            return next(self._confirmed(search), None) is not None

        powers = (2**n for n in range(MOST_GPUS.bit_length()))
        if (enough := next(filter(works, powers), None)) is None:
            return None
        node = min(self._rates.gpus_per_node, 8)
        step = 1 if enough <= node else max(node, enough // 32)
        above_half = step * (enough // 2 // step + 1)
        return next(filter(works, range(above_half, enough, step)), enough)


def _too_large(memory: Sizing, capacity: float) -> str:
    phase = memory.fullest("high")
    if phase.needed > FULL * capacity:
        terms, needed, holder = phase.fullest.terms, phase.needed, "device"
        where = "" if phase.name == "train" else f" in the {phase.name} phase"
    else:
        node, capacity = memory.host("high"), (memory.env.host_memory or 0) * GIB
        terms, needed, holder, where = node.terms, node.needed, "node", " of host memory"
    (part, name), size = next(iter(largest_first(terms).items()))
    limit = f"the {holder} has {capacity / GIB:g} GiB"
    if needed <= capacity:
        limit += f", of which a layout may take {FULL:.0%}"
    largest = f"{name} ({part}) take {size / GIB:,.1f} GiB"
    layout = "most frugal layout" if holder == "device" else "layout that spares the GPUs most"
    return f"the {layout} needs {needed / GIB:,.1f} GiB{where}, but {limit}; {largest}"


def _obstacle(search: Search) -> str:
    """Why a search found nothing."""
    capacity = f"the device has {search.capacity / GIB:g} GiB"
    rules = [str(why) for why, _ in search.rejected.most_common() if isinstance(why, BrokenRule)]
    if rules:
        return f"the layouts that would fit do not start: {', '.join(rules[:3])}"
    if search.nearest:
        return _too_large(search.nearest, search.capacity)
    if search.rejected[Misfit.MEMORY]:
        return f"the weights and gradients alone take more than a GPU holds: {capacity}"
    for misfit in Misfit.NO_PLACE, Misfit.BATCH, Misfit.SCHEDULE, Misfit.GPUS:
        if search.rejected[misfit]:
            return str(misfit)
    return "no size divides the model"
