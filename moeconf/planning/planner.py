"""From a file and a target to ranked layouts."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.config.catalog import OWNERS
from moeconf.config.subject import Subject, Unknown
from moeconf.config.suggestions import suggest
from moeconf.diagnostics import ConfigError
from moeconf.model.layers import EDGES
from moeconf.model.memory import GIB, Estimate, estimate
from moeconf.planning.hardware import rates_of
from moeconf.planning.job import SEARCHED, PlannedJob, refusal
from moeconf.planning.layouts import (
    OFFLOAD_FIELDS,
    SIZE_FIELDS,
    SPLIT_FIELDS,
    LayerSplit,
    Layout,
    layout_of,
    offloaded_share,
    recompute_of,
    sizes_of,
)
from moeconf.planning.reasons import BrokenRule, Misfit
from moeconf.planning.search import Search, family
from moeconf.planning.space import SearchSpace
from moeconf.planning.step_time import StepTime
from moeconf.rules.edits import LAYOUT, VPP

OFFLOADED_SHARES = (0.25, 0.5, 0.75, 1.0)
MOST_GPUS = 16_384
"""Where the search for a larger job ends."""
_MAY_FOLLOW = ("batch_p2p_comm", "overlap_p2p_comm", "recompute_method", "recompute_num_layers")
"""Some trainers work these out, and have no key for them."""


class Ranked(NamedTuple):
    layout: Layout
    overrides: dict[str, Any]
    memory: Estimate
    parts: dict[str, float]
    checked: Checked

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def as_json(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        figures = {"peak": self.memory.peak, "step_seconds": self.seconds}
        return {"overrides": {**asked, **self.overrides}, **figures, "seconds_by_part": self.parts}


class Plan(NamedTuple):
    layouts: list[Ranked]
    rejected: dict[str, int]
    own: Ranked | None
    """The file's own layout, if it has one that starts."""
    notes: list[str]
    obstacle: str | None = None
    smallest_gpus: int | None = None

    def as_json(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """`asked` holds the caller's own overrides, without which a layout's are not complete."""
        layouts = [ranked.as_json(asked) for ranked in self.layouts]
        return self._asdict() | {"layouts": layouts, "own": self.own and self.own.as_json(asked)}


def make_plan(
    checked: Checked,
    top: int = 5,
    keep: Collection[str] = (),
    ignore: frozenset[str] = frozenset(),
    progress: Callable[[str], None] = lambda text: None,
) -> Plan:
    """Plan the file's main job. Raises `ConfigError`."""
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
        notes += [f"the peak leaves out {what}" for what in layouts[0].memory.unmodelled]
        if layouts[0].layout.offloaded:
            notes.append("host memory is not checked; an offloaded parameter takes 16 bytes there")
        return Plan(layouts, rejected, own, notes)
    return Plan([], rejected, own, notes, _obstacle(search), planner.smallest_job())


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
        more = [] if {*OFFLOAD_FIELDS} & {*keep} else [n for n in OFFLOADED_SHARES if n > stated]
        self._shares = [stated, *more]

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
        """The optimizer is offloaded only where nothing else fits, and as little as will do."""
        stated, *more = self._shares
        found, search = self._first(gpus, stated, top)
        if found or not more:
            return found, search
        at_most, widest_search = self._first(gpus, more[-1], top)
        if at_most:
            for share in more[:-1]:
                found, search = self._first(gpus, share, top)
                if found:
                    return found, search
        return at_most, widest_search

    def _first(self, gpus: int, offloaded: float, top: int) -> tuple[list[Ranked], Search]:
        search = Search(self._job, self._space, self._rates, gpus, offloaded)
        return list(itertools.islice(self._confirmed(search), top)), search

    def _confirmed(self, search: Search) -> Iterator[Ranked]:
        """The best layout of each family, with its report and without needless overrides."""
        job = self._job

        def tick() -> None:
            self._progress(f"{search.checks:,} layouts checked")

        for layout, overrides, memory in search.best_first(tick):
            search.settled.add(family(layout.sizes))
            checked = job.checked.again(overrides, search.gpus)
            if (config := checked.report.config) is None:  # more is left open than a layout sets
                search.rejected[BrokenRule(checked.complete().report.errors[0].code)] += 1
                continue
            for name in _MAY_FOLLOW:
                if name in overrides:
                    fewer = {key: value for key, value in overrides.items() if key != name}
                    if job.checked.again(fewer, search.gpus).report.config == config:
                        overrides = fewer
            yield Ranked(layout, overrides, memory, search.time.parts(layout), checked)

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
        return Ranked(layout, {}, estimate(c, gpus), parts, checked)

    def smallest_job(self) -> int | None:
        """The first power of two that works, or else a count between it and the one before."""

        def works(gpus: int) -> bool:
            search = Search(self._job, self._space, self._rates, gpus, self._shares[-1])
            self._progress(f"nothing fits; trying {gpus:,} GPUs")
            return search.may_hold_the_job() and next(self._confirmed(search), None) is not None

        powers = (2**n for n in range(MOST_GPUS.bit_length()))
        if (enough := next(filter(works, powers), None)) is None:
            return None
        node = min(self._rates.gpus_per_node, 8)
        step = 1 if enough <= node else max(node, enough // 32)
        above_half = step * (enough // 2 // step + 1)
        return next(filter(works, range(above_half, enough, step)), enough)


def _obstacle(search: Search) -> str:
    """Why a search found nothing."""
    capacity = f"the device has {search.capacity / GIB:g} GiB"
    rules = [str(why) for why, _ in search.rejected.most_common() if isinstance(why, BrokenRule)]
    if rules:
        return f"the layouts that would fit do not start: {', '.join(rules[:3])}"
    if nearest := search.nearest:
        (part, name), size = next(iter(nearest.fullest.terms.items()))
        largest = f"{name} ({part}) take {size / GIB:,.1f} GiB"
        needed = f"{nearest.needed / GIB:,.1f} GiB"
        return f"the most frugal layout needs {needed}, but {capacity}; {largest}"
    if search.rejected[Misfit.MEMORY]:
        return f"the weights and gradients alone take more than a GPU holds: {capacity}"
    for misfit in Misfit.BATCH, Misfit.SCHEDULE, Misfit.GPUS:
        if search.rejected[misfit]:
            return str(misfit)
    return "no size divides the model"
