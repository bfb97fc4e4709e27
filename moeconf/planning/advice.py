"""The changes that would help a job fit, each checked by reading the file again with it."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from moeconf.checking import Checked
from moeconf.diagnostics import Edit
from moeconf.model.memory import GIB
from moeconf.model.phases import COSTS, Cost
from moeconf.model.summary import Section
from moeconf.readers.spelling import spelt
from moeconf.sizing.changes import Trials, previewed
from moeconf.sizing.whole import FULL, Sizing

NEARLY_FULL = 0.9
"""The share of the device, or of the node, above which a job gets advice."""
_LEAST_SAVING = 0.01
"""A change that saves a smaller share of a peak is not worth naming."""


class _Outcome(NamedTuple):
    cost: Cost
    edit: Edit
    job: Sizing
    place: str
    """The fullest phase that it lowers, or `host`."""

    @property
    def price(self) -> int:
        return COSTS.index(self.cost)


def advice(checked: Checked, gpus: int) -> list[Section]:
    """Each change that helps. Also several together, where that is the cheapest way to fit."""
    job = checked.sizing()
    if not _fuller_than(job, NEARLY_FULL):
        return []
    lead = next(each for each in checked.jobs if each.name == checked.job)
    if job.env.gpus is None:  # a change must not make the job that was assumed any larger
        job = job.edited({}, gpus)
    reread = functools.partial(checked.jobs_with, gpus=gpus)
    trials = Trials(reread({}), lead, reread, checked.ignored)
    outcomes = _cheapest_first(trials, job, {}, _fuller_than(job, NEARLY_FULL))
    if together := _combined(trials, job):
        alone = [outcome.price for outcome in outcomes if outcome.job.is_within_bounds()]
        if together.price < min(alone, default=len(COSTS)):
            outcomes = sorted([*outcomes, together], key=lambda outcome: outcome.price)
    return [
        {
            "overrides": dict(edit),
            "written": list(map(spelt, checked.fixes.changes(edit, checked.job))),
            "phase": place,
            "saves": job.peak_of(place) - after.peak_of(place),
            "fits": not _fuller_than(after, 1),
            "verdict": after.verdict,
            "cost": cost,
        }
        for cost, edit, after, place in outcomes
    ]


def _fuller_than(job: Sizing, share: float) -> list[str]:
    """The phases that need more than a share of the device, the fullest first, and the host."""
    capacity, host = job.env.capacity, job.env.host_memory
    phases = sorted(job.phases(), key=lambda phase: -phase.needed)
    places: list[str] = [p.name for p in phases if capacity and p.needed > share * capacity]
    if host and job.host().needed > share * host * GIB:
        places.append("host")
    return places


def _cheapest_first(
    trials: Trials, job: Sizing, earlier: Edit, places: list[str]
) -> list[_Outcome]:
    def lowered(after: Sizing | None, meant: Collection[str] = ()) -> str | None:
        for place in sorted(places, key=lambda place: place not in meant):
            if after and after.peak_of(place) < (1 - _LEAST_SAVING) * job.peak_of(place):
                return place
        return None

    outcomes = []
    for change in trials.changes(job):
        if change.lever is None and not lowered(previewed(job, change)):
            continue
        edit = {**earlier, **change.edit}
        after = trials.after(edit)
        place = lowered(after, change.lever.lowers if change.lever else ())
        if after and place and not _overflows_elsewhere(job, after):
            outcomes.append(_Outcome(change.cost, edit, after, place))
    return sorted(outcomes, key=lambda o: (o.price, places.index(o.place), o.job.peak_of(o.place)))


def _overflows_elsewhere(before: Sizing, after: Sizing) -> bool:
    """Whether a change only moves the trouble, as offloading does to a small host."""
    return not set(_fuller_than(after, FULL)) <= set(_fuller_than(before, FULL))


def _combined(trials: Trials, job: Sizing) -> _Outcome | None:
    """Add the cheapest change that is left, until the job fits."""
    if not (places := _fuller_than(job, FULL)):
        return None
    best, tried = _Outcome("none", {}, job, places[0]), []
    while places := _fuller_than(best.job, FULL):
        further = _cheapest_first(trials, best.job, best.edit, places[:1])
        if not further or further[0].edit in tried:
            return None
        tried.append(further[0].edit)
        cost = COSTS[max(best.price, further[0].price)]
        best = further[0]._replace(cost=cost, place=best.place)
    return best if len(tried) > 1 else None
