"""The explanation of a job, with the changes that would help it fit."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from moeconf.checking import Checked
from moeconf.config.subject import Subject, Unknown
from moeconf.diagnostics import Edit, Report
from moeconf.environment import Environment
from moeconf.model.grids import fewest_gpus
from moeconf.model.memory import estimate
from moeconf.model.summary import Section, summarize
from moeconf.readers.spelling import spelt
from moeconf.rules.launch.memory import model_does_not_fit
from moeconf.rules.launch.savings import COSTS, Saving, savings

NEARLY_FULL = 0.9
"""The share of the device above which a job gets advice."""
_LEAST_SAVING = 0.01
"""A change that saves a smaller share of the peak is not worth naming."""


class _TriedSaving(NamedTuple):
    saving: Saving
    job: Subject
    peak: int
    needed: int


def explanation(checked: Checked) -> Section:
    """All that `moeconf explain` says of a job that has a config."""
    summary = summarize(checked.report.config.to_dict(), checked.env)
    memory = summary["memory"]
    if "unavailable" not in memory:
        has_verdict = memory["fits"] is not None
        tight = has_verdict and memory["needed"] > NEARLY_FULL * memory["device_bytes"]
        memory["advice"] = _advice(checked, summary["gpus"], memory) if tight else []
    return summary | {"notes": checked.notes}


def _advice(checked: Checked, gpus: int, memory: Section) -> list[Section]:
    """Each change that helps. Also several together, where that is the cheapest way to fit."""
    known, capacity = _codes(checked.report), memory["device_bytes"]

    def attempt(saving: Saving, peak: int) -> _TriedSaving | None:
        after = checked.again(saving.edit).report
        if after.config is None or not _codes(after) <= known:
            return None
        job = _subject(after, checked.env)
        try:
            if gpus % fewest_gpus(job):  # an assumed GPU count is no fact for the engine
                return None
            found = estimate(job, gpus)
        except Unknown:
            return None
        helps = found.peak < peak - _LEAST_SAVING * memory["peak"]
        return _TriedSaving(saving, job, found.peak, found.needed) if helps else None

    def cheapest_first(job: Subject, earlier: Edit, peak: int) -> list[_TriedSaving]:
        tried = (attempt(Saving(cost, {**earlier, **edit}), peak) for cost, edit in savings(job))
        return sorted(filter(None, tried), key=lambda o: (_price(o), o.peak))

    outcomes = cheapest_first(_subject(checked.report, checked.env), {}, memory["peak"])
    if outcomes and (together := _combined(outcomes[0], cheapest_first, capacity)):
        alone = [_price(outcome) for outcome in outcomes if outcome.needed <= capacity]
        if _price(together) < min(alone, default=len(COSTS)):
            outcomes = sorted([*outcomes, together], key=_price)
    return [
        {
            "overrides": dict(outcome.saving.edit),
            "written": list(map(spelt, checked.fixes.changes(outcome.saving.edit, checked.job))),
            "saves": memory["peak"] - outcome.peak,
            "fits": outcome.needed <= capacity,
            "cost": outcome.saving.cost,
        }
        for outcome in outcomes
    ]


def _combined(
    best: _TriedSaving, options: Callable[[Subject, Edit, int], list[_TriedSaving]], capacity: int
) -> _TriedSaving | None:
    """Add the cheapest change that is left, until the job fits."""
    while best.needed > capacity:
        if not (further := options(best.job, best.saving.edit, best.peak)):
            return None
        cost = COSTS[max(_price(best), _price(further[0]))]
        best = further[0]._replace(saving=Saving(cost, further[0].saving.edit))
    return best


def _price(outcome: _TriedSaving) -> int:
    return COSTS.index(outcome.saving.cost)


def _subject(report: Report, env: Environment) -> Subject:
    return Subject.resolved(report.config.to_dict(), env)


def _codes(report: Report) -> Counter[str]:
    codes = (found.code for found in report.diagnostics)
    return Counter(code for code in codes if code != model_does_not_fit.code)
