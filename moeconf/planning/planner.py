"""From a file and a target to ranked layouts."""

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
from moeconf.model.memory.state import offloaded_share
from moeconf.model.phases import COSTS
from moeconf.model.phases.terms import largest_first
from moeconf.planning.hardware import rates_of
from moeconf.planning.job import SEARCHED, PlannedJob, refusal
from moeconf.planning.layouts import (
    OFFLOAD_FIELDS,
    SIZE_FIELDS,
    SPLIT_FIELDS,
    LayerSplit,
    Layout,
    layout_of,
    recompute_of,
    sizes_of,
)
from moeconf.planning.reasons import BrokenRule, Misfit
from moeconf.planning.search import Candidate, Concessions, Search, family
from moeconf.planning.space import SearchSpace
from moeconf.planning.step_time import StepTime
from moeconf.rules.edits import LAYOUT, VPP
from moeconf.sizing.whole import FULL, Sizing

OFFLOADED_SHARES = (0.25, 0.5, 0.75, 1.0)
MUCH_FASTER = 1.1
"""A tight layout is mentioned where it is so many times as fast as the best that fits."""
MOST_GPUS = 16_384
"""Where the search for a larger job ends."""
_MAY_FOLLOW = ("batch_p2p_comm", "overlap_p2p_comm", "recompute_method", "recompute_num_layers")
"""Some trainers work these out, and have no key for them."""


class Ranked(NamedTuple):
    layout: Layout
    overrides: dict[str, Any]
    memory: Sizing
    parts: dict[str, float]
    checked: Checked

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def as_json(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        figures = {"peak": self.memory.training().peak, "step_seconds": self.seconds}
        return {"overrides": {**asked, **self.overrides}, **figures, "seconds_by_part": self.parts}


class Plan(NamedTuple):
    layouts: list[Ranked]
    rejected: dict[str, int]
    own: Ranked | None
    """The file's own layout, if it has one that starts."""
    notes: list[str]
    obstacle: str | None = None
    smallest_gpus: int | None = None
    tight: Ranked | None = None
    """A much faster layout, which may run out of memory."""

    def as_json(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """`asked` holds the caller's own overrides, without which a layout's are not complete."""
        layouts = [ranked.as_json(asked) for ranked in self.layouts]
        own, tight = (each and each.as_json(asked) for each in (self.own, self.tight))
        return self._asdict() | {"layouts": layouts, "own": own, "tight": tight}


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
    own, notes = planner.own(gpus), list(checked.notes)
    if errors := [found.code for found in checked.report.errors]:
        notes.append(f"the file's own layout does not start: {', '.join(dict.fromkeys(errors))}")
    if layouts:
        tight = planner.tight(gpus, search.concessions, layouts[0].seconds / MUCH_FASTER)
        return Plan(layouts, rejected, own, [*notes, *_remarks(layouts[0], tight)], tight=tight)
    if tight := planner.tight(gpus, search.concessions, math.inf):
        notes.append(f"only a tight layout is left: {_described(tight)}")
    return Plan([], rejected, own, notes, _obstacle(search), planner.smallest_job(), tight)


def _remarks(best: Ranked, tight: Ranked | None) -> Iterator[str]:
    memory = best.memory
    for name, is_setting in memory.unbounded:
        if is_setting:
            yield f"the peak may be higher, since nothing gives {name}"
        else:
            yield f"the peak leaves out {name}"
    if memory.env.host_memory is None and (best.layout.offloaded or memory.run.rollout):
        host = f"{memory.host().peak / GIB:,.0f} GiB"
        yield f"the first layout takes {host} of host memory on a node; --host-memory checks that"
    if tight:
        speed = best.seconds / tight.seconds
        yield f"a tight layout would be {speed:.2f} times as fast: {_described(tight)}"


def _described(tight: Ranked) -> str:
    sizes, split, micro_batch, recompute, _ = tight.layout
    listed = ", ".join(f"{name.upper()} {size}" for name, size in sizes._asdict().items())
    needed = tight.memory.with_expandable_segments().fullest("high").needed / GIB
    return (
        f"{listed}, VPP {split.vpp}, micro-batch {micro_batch}, recomputing {recompute}. It needs "
        f"{needed:,.1f} GiB with expandable segments, and may run out of memory"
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
        self._job = job = PlannedJob(checked, keep, ignore)
        self._space = SearchSpace(job.alone, self._stated_layout(), keep, rates.gpus_per_node)
        stated = offloaded_share(job.alone)
        others = [] if {*OFFLOAD_FIELDS} & {*keep} else [0.0, *OFFLOADED_SHARES]
        self._shares = [stated, *(share for share in others if share > stated)]
        self._smaller_shares = [share for share in others if share < stated]
        self._levers = job.layout_levers()

    def _stated_layout(self) -> Layout:
        """The file's own, as far as it can be worked out."""
        c = self._job.resolved({}, None)
        try:
            return layout_of(c, self._job.stated)
        except Unknown:
            if not {*SPLIT_FIELDS}.isdisjoint(self._job.kept):
                raise refusal(
                    "the file's split of the layers is invalid, so it cannot be kept"
                ) from None
            plain = self._job.resolved(dict.fromkeys((VPP, LAYOUT, *EDGES)), None)
            return Layout(
                sizes_of(plain), LayerSplit(((),)), c.micro_batch_size or 1, recompute_of(plain)
            )

    def best(self, gpus: int, top: int) -> tuple[list[Ranked], Search]:
        """Concessions are made only where nothing else fits, and as few as will do."""
        stated, *more = self._shares
        lever_sets = self._lever_sets()
        for levers in lever_sets:
            found, search = self._first(gpus, Concessions(stated, levers), top)
            if found:
                return found, search
        if self._job.checked.env.host_memory:  # then more offloading is not always more frugal
            shares = [*more, *self._smaller_shares]
            ladder = [Concessions(share, levers) for share in shares for levers in lever_sets]
        elif more:
            found, search = self._first(gpus, Concessions(more[-1], lever_sets[-1]), 1)
            ladder = [Concessions(share, lever_sets[-1]) for share in more] if found else []
        else:
            ladder = []
        for concessions in ladder:
            found, further = self._first(gpus, concessions, top)
            if found:
                return found, further
        return [], search

    def _lever_sets(self) -> list[dict[str, Any]]:
        """No lever, then all that free the GPU, and on a host with a limit, fewer or others."""
        for_gpu: dict[str, Any] = {}
        for_host: dict[str, Any] = {}
        for lever in self._levers:
            (for_host if "host" in lever.lowers else for_gpu).update(lever.edit)
        sets = [{}, for_gpu]
        if self._job.checked.env.host_memory:
            sets += [_without(for_gpu, key) for key in for_gpu] + [for_gpu | for_host]
        return [levers for index, levers in enumerate(sets) if levers not in sets[:index]]

    def tight(self, gpus: int, concessions: Concessions, within: float) -> Ranked | None:
        """The quickest layout that could just run, if its step takes at most so many seconds."""
        capacity = self._job.alone.env.capacity or 0

        def may_run(memory: Sizing) -> bool:
            has_room = memory.with_expandable_segments().is_within(capacity)
            return has_room and memory.host_is_within_bounds()

        for share in dict.fromkeys([self._shares[0], concessions.offloaded]):
            fewer = concessions._replace(offloaded=share)
            search = Search(self._job, self._space, self._rates, gpus, fewer, may_run)
            for ranked in self._confirmed(search, within):
                if ranked.memory.verdict == "tight":
                    return ranked
        return None

    def _first(self, gpus: int, concessions: Concessions, top: int) -> tuple[list[Ranked], Search]:
        search = Search(self._job, self._space, self._rates, gpus, concessions)
        return list(itertools.islice(self._confirmed(search), top)), search

    def _confirmed(self, search: Search, within: float = math.inf) -> Iterator[Ranked]:
        """The best layout of each family, with its report and without needless overrides."""
        job = self._job

        def tick() -> None:
            self._progress(f"{search.checks:,} layouts checked")

        for candidate in search.best_first(tick, within):
            layout, overrides, memory = self._with_fewest_levers(candidate, search)
            search.settled.add(family(layout.sizes))
            checked = job.checked.again(overrides, search.gpus)
            if (config := checked.report.config) is None:  # more is left open than a layout sets
                search.rejected[BrokenRule(checked.complete().report.errors[0].code)] += 1
                continue
            for name in _MAY_FOLLOW:
                if name in overrides:
                    fewer = _without(overrides, name)
                    if job.checked.again(fewer, search.gpus).report.config == config:
                        overrides = fewer
            yield Ranked(layout, overrides, memory, search.time.parts(layout), checked)

    def _with_fewest_levers(self, candidate: Candidate, search: Search) -> Candidate:
        """Take back each lever that this layout can do without, or pull it less far."""
        levers = dict(search.concessions.levers)
        dearest_first = sorted(self._levers, key=lambda lever: -COSTS.index(lever.cost))
        for key in dict.fromkeys(key for lever in dearest_first for key in lever.edit):
            if key not in levers:
                continue
            values = [lever.edit[key] for lever in self._levers if key in lever.edit]
            milder = [levers | {key: value} for value in values[: values.index(levers[key])]]
            for fewer in (_without(levers, key), *milder):
                overrides, _, memory = self._job.launched(candidate.layout, fewer, search.gpus)
                if memory and memory.is_within_bounds():
                    levers, candidate = fewer, Candidate(candidate.layout, overrides, memory)
                    break
        return candidate

    def own(self, gpus: int) -> Ranked | None:
        checked = self._job.checked
        if checked.report.config is None or {*SIZE_FIELDS}.isdisjoint(checked.given):
            return None
        # What the file leaves to a recipe is taken to be sound there too.
        left_open = {k: v for k, v in self._job.sound.items() if k not in checked.report.values}
        if left_open and (assumed := checked.again(left_open)).report.config:
            checked = assumed
        c = Subject.resolved(checked.report.config.to_dict(), checked.env)
        layout = layout_of(c, self._job.stated)
        parts = StepTime(c, self._rates, gpus).parts(layout)
        return Ranked(layout, {}, checked.sizing(), parts, checked)

    def smallest_job(self) -> int | None:
        """The first power of two that works, or else a count between it and the one before."""

        utmost = Concessions(self._shares[-1], self._lever_sets()[:2][-1])

        def works(gpus: int) -> bool:
            search = Search(self._job, self._space, self._rates, gpus, utmost)
            self._progress(f"nothing fits; trying {gpus:,} GPUs")
            return search.may_hold_the_job() and next(self._confirmed(search), None) is not None

        powers = (2**n for n in range(MOST_GPUS.bit_length()))
        if (enough := next(filter(works, powers), None)) is None:
            return None
        node = min(self._rates.gpus_per_node, 8)
        step = 1 if enough <= node else max(node, enough // 32)
        above_half = step * (enough // 2 // step + 1)
        return next(filter(works, range(above_half, enough, step)), enough)


def _without(edit: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in edit.items() if name != key}


def _too_large(memory: Sizing, capacity: float) -> str:
    phase = memory.fullest("high")
    if phase.needed > FULL * capacity:
        terms, needed, holder = phase.fullest.terms, phase.needed, "device"
        where = "" if phase.name == "train" else f" in the {phase.name} phase"
    else:
        node, capacity = memory.host("high"), (memory.env.host_memory or 0) * GIB
        terms, needed, holder, where = node.terms, node.peak, "node", " of host memory"
    (part, name), size = next(iter(largest_first(terms).items()))
    limit = f"the {holder} has {capacity / GIB:g} GiB"
    if needed <= capacity:
        limit += f", of which a layout may take {FULL:.0%}"
    largest = f"{name} ({part}) take {size / GIB:,.1f} GiB"
    return f"the most frugal layout needs {needed / GIB:,.1f} GiB{where}, but {limit}; {largest}"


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
    for misfit in Misfit.BATCH, Misfit.SCHEDULE, Misfit.GPUS:
        if search.rejected[misfit]:
            return str(misfit)
    return "no size divides the model"
