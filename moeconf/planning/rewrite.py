"""A planned layout as changes to the user's file, and what to know before making them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.checking.hazards import Risk, hazards_of_edits
from moeconf.checking.repair import with_patch
from moeconf.config.plain import shorten
from moeconf.diagnostics import Edit
from moeconf.fixes import NoEdits, Obstacle, Patch
from moeconf.jobs import read_jobs
from moeconf.planning.job import PlannedJob
from moeconf.planning.planner import Ranked
from moeconf.readers.changes import Change, without_repeats
from moeconf.rules.edits import ETP
from moeconf.sizing.runs import runs_among

_WORTH_A_WARNING = (
    Risk.ASSUMED_VARIABLE,
    Risk.ASSUMED_RELEASE,
    Risk.ASSUMED_MODEL,
    Risk.UNCOMPARED_CHECKPOINT,
    Risk.BREAKS_RESUMING,
)


class Rewrite(NamedTuple):
    edits: dict[str | None, Edit]
    """By the names of the jobs."""
    changes: list[Change]
    patch: Patch | NoEdits
    """Its text was checked: the job starts, fits, and has the planned peak."""


def rewrite(job: PlannedJob, best: Ranked) -> Rewrite:
    """The models beside the one that trains, such as a reference, change only if they must."""
    checked, edit = job.checked, _what_changes(job, best)
    names = [checked.jobs[index].name for index in _jobs_of_the_run(checked)]
    for chosen in dict.fromkeys([(checked.job,), tuple(names)]):
        edits: dict[str | None, Edit] = dict.fromkeys(chosen, edit)
        patch = checked.fixes.patch(edits)
        if isinstance(patch, Patch):
            if _gives(with_patch(checked, patch), best):
                break
            patch = NoEdits(Obstacle.NOT_VERIFIED)
    changes = (change for name in edits for change in checked.fixes.changes(edit, name))
    return Rewrite(edits, without_repeats(changes), patch)


def _what_changes(job: PlannedJob, best: Ranked) -> dict[str, Any]:
    """A value that the job has already is repeated only if it would move with the others."""
    same = [name for name, value in best.overrides.items() if job.is_stated(name, value)]
    if job.is_stated(ETP, None):  # then it follows TP
        same.append(ETP)
    return job.without_needless(best.overrides, same)


def _jobs_of_the_run(checked: Checked) -> list[int]:
    main = next(index for index, job in enumerate(checked.jobs) if job.name == checked.job)
    runs = (list(run.by_role.values()) for run in runs_among(checked.jobs))
    return next(members for members in runs if main in members)


def _gives(edited: Checked, best: Ranked) -> bool:
    if not edited.jobs or not edited.report.ok:
        return False
    memory = edited.sizing()
    return memory.is_within_bounds() and memory.training().peak == best.memory.training().peak


def warnings_of(checked: Checked, rewritten: Rewrite) -> Iterator[str]:
    """What the edited file rests on, beyond its own text."""
    if not isinstance(rewritten.patch, Patch) or not rewritten.patch.edits:
        return
    for hazard in hazards_of_edits(checked, rewritten.edits, rewritten.patch):
        if hazard.risk in _WORTH_A_WARNING:
            yield f"check this plan before you launch: {hazard}"
    assert checked.opened
    file = checked.opened.file
    if file.overrides:
        names = shorten(", ".join(map(str, file.overrides)), 200)
        yield f"the plan is for the values that --set gives to {names}, which are not written"
    as_written = read_jobs(file._replace(env=dataclasses.replace(file.env, gpus=None)), None)
    gpus = next((job.env.gpus for job in as_written if job.name == checked.job), None)
    if gpus not in (None, checked.env.gpus):
        yield f"the plan is for {checked.env.gpus} GPUs, and the file still starts {gpus}"
