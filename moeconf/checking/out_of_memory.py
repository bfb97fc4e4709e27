"""Set a job that ran out of memory beside its estimate, and the changes that would free some."""

import re
from collections.abc import Callable, Iterator, Sequence

from moeconf.config.plain import shorten
from moeconf.config.subject import Unknown
from moeconf.diagnostics import Diagnostic, Edit, Location, Report
from moeconf.jobs import FileJob
from moeconf.jobs.job import REQUIRED
from moeconf.model.memory import GIB
from moeconf.readers.spelling import spelt
from moeconf.rules.logs import OUT_OF_MEMORY
from moeconf.sizing.changes import Trials, previewed
from moeconf.sizing.runs import runs_among, sizing_of
from moeconf.sizing.whole import Sizing
from moeconf.syntax.logs.failures import Failure, device_in

_MOST_CHANGES = 3
_EXACT = 0.9
_LEAST_SAVING = 0.05
"""A change that saves a smaller share of the peak is not worth another launch."""
_UNCOUNTED = (
    "The estimate takes the experts to be evenly loaded and the device to be the job's alone, so "
    "look at the routing and at other processes too."
)


def beside_the_estimate(
    failure: Failure,
    at: Location,
    jobs: Sequence[FileJob],
    reports: Sequence[Report],
    reread: Callable[[Edit], list[FileJob]],
) -> Diagnostic:
    message = f"the job ran out of memory{_what_torch_says(failure.text)}"
    if not jobs:
        return OUT_OF_MEMORY.diagnostic(f"{message}; the log holds no job to estimate", location=at)
    runs = runs_among(jobs)
    trained = [run for run in runs if not jobs[run.lead].job.values.get("forward_only")]
    run = (trained or runs)[-1]
    lead = jobs[run.lead]
    if any(REQUIRED - jobs[index].assumed.keys() for index in run.by_role.values()):
        hint = "Name the model with --model, to get an estimate and the changes that free memory."
        return OUT_OF_MEMORY.diagnostic(message, (), hint, at)
    if any(reports[index].errors for index in run.by_role.values()):
        hint = "moeconf can estimate the job once its other errors are mended."
        return OUT_OF_MEMORY.diagnostic(message, (), hint, at)
    try:
        sizing = sizing_of(run, jobs, reports)
        message += f"; {_estimate(sizing)}"
        changes = list(_changes(sizing, lead, Trials(jobs, lead, reread, frozenset())))
    except Unknown:
        return OUT_OF_MEMORY.diagnostic(f"{message}; moeconf cannot estimate this job", location=at)
    sentences = [f"These free memory, the cheapest first: {'; '.join(changes)}."] if changes else []
    if sizing.verdict == "fits":
        sentences.append(_UNCOUNTED)
    hint = " ".join([*sentences, "`moeconf explain` shows what takes the memory."])
    return OUT_OF_MEMORY.diagnostic(message, (), hint, at)


def _what_torch_says(text: str) -> str:
    device = device_in(text)
    if device is None:
        return f" ({shorten(text, 200)})"
    wanted = re.search(r"Tried to allocate ([0-9.]{1,12} \w{1,5})", text)
    return f" on a device of {device[1]:g} GiB" + (
        f", asking for {wanted[1]} more" if wanted else ""
    )


def _estimate(sizing: Sizing) -> str:
    fullest = sizing.fullest()
    estimate = (
        f"moeconf estimates that a GPU needs about {fullest.needed / GIB:,.1f} GiB "
        f"in the {fullest.name} phase"
    )
    if sizing.verdict == "fits":
        return f"{estimate}, which should have fitted"
    if sizing.unbounded or sizing.peak("low") < _EXACT * sizing.peak("high"):
        return f"{estimate}, with defaults for what the log leaves open"
    return estimate


def _changes(sizing: Sizing, lead: FileJob, trials: Trials) -> Iterator[str]:
    """They are wanted even where the estimate says that the job fits."""
    place = sizing.fullest().name
    peak, count = sizing.peak_of(place), 0

    def saving(after: Sizing | None) -> int:
        return peak - after.peak_of(place) if after else 0

    for change in trials.changes(sizing):
        if change.lever is None and saving(previewed(sizing, change)) < _LEAST_SAVING * peak:
            continue
        written = " ".join(map(spelt, lead.changes(change.edit)))
        if written and (saved := saving(trials.after(change.edit))) >= _LEAST_SAVING * peak:
            yield f"{written} ({saved / GIB:,.1f} GiB)"
            count += 1
            if count == _MOST_CHANGES:
                return
