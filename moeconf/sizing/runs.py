"""Gather a file's jobs into whole runs: an actor with its reference model and its critic is one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from moeconf.classes import class_for
from moeconf.config.catalog import builtin_class, catalog_of
from moeconf.config.subject import Unknown
from moeconf.diagnostics import Report
from moeconf.engine import Job
from moeconf.gaps import Missing
from moeconf.jobs import FileJob
from moeconf.model.phases import Role, Run, Unmodelled, plain_run
from moeconf.rules import TRAINERS
from moeconf.sizing.ranges import ModelRange
from moeconf.sizing.whole import Sizing

_MAY_HIDE_ANY_SETTING = (
    Missing.FLAGS,
    Missing.WORDS,
    Missing.OTHER_RECIPE,
    Missing.CONFIG_NAME,
    Missing.CONFIG_FILE,
    Missing.PROGRAM_CONFIG,
    Missing.SETTINGS_FILE,
)


class Members(NamedTuple):
    """The jobs of one run, by their places among the file's."""

    lead: int
    by_role: dict[Role, int]


def runs_among(jobs: Sequence[FileJob]) -> list[Members]:
    """A job with a role belongs to the last one before it that declares phases."""
    runs: list[Members] = []
    for index, job in enumerate(jobs):
        last = runs[-1] if runs else None
        if last and jobs[last.lead].phases and job.role not in last.by_role:
            last.by_role[job.role] = index
        else:
            runs.append(Members(index, {"actor": index}))
    return runs


def sizing_of(members: Members, jobs: Sequence[FileJob], reports: Sequence[Report] = ()) -> Sizing:
    """`reports`, one for each job, spare deriving their values again."""
    models = {
        role: _model(jobs[index], reports[index] if reports else None)
        for role, index in members.by_role.items()
    }
    gaps = (gap for index in members.by_role.values() for gap in jobs[index].gaps)
    is_whole = not any(gap.kind in _MAY_HIDE_ANY_SETTING for gap in gaps)
    lead = jobs[members.lead]
    run = _run(lead)
    run = run._replace(gpus_per_node=run.gpus_per_node or lead.gpus_per_node)
    return Sizing(run, models, is_whole)


def sizing_of_job(
    name: str | None, jobs: Sequence[FileJob], reports: Sequence[Report] = ()
) -> Sizing:
    """That of the run to which the job of this name belongs."""
    runs = runs_among(jobs)
    own = (run for run in runs if any(jobs[i].name == name for i in run.by_role.values()))
    return sizing_of(next(own), jobs, reports)


def _model(read: FileJob, report: Report | None) -> ModelRange:
    job = read.job
    unknown = job.open | job.spoiled
    resolved = report.values if report and report.config and not unknown else None
    cls = class_for(read.assumed) if "num_moe_experts" in unknown else builtin_class(job.cls)
    fields = catalog_of(cls).fields
    values = {name: value for name, value in read.assumed.items() if name in fields}
    if resolved is not None and job.cls is not builtin_class(job.cls):
        values = dict(resolved)  # a subclass may have edited them
    return ModelRange(Job(cls, values, unknown.intersection(fields)), read.env, resolved)


def _run(read: FileJob) -> Run:
    if read.phases is None:
        return _plain_run(read)
    try:
        run = read.phases()
    except Unknown as unknown:
        left_out = (Unmodelled("the trainer's other phases", setting=unknown.name),)
        return _plain_run(read)._replace(unmodelled=left_out, unmodelled_on_host=left_out)
    if run.vision is None or read.tower_parameters is None:
        return run._replace(vision=None)
    return run._replace(vision=run.vision._replace(parameters=read.tower_parameters))


def _plain_run(read: FileJob) -> Run:
    views = read.job.views
    saves = read.saves or ("flags" in views and _is_given(views["flags"], "save"))
    has_samples = read.assumed.get("variable_seq_lengths") or TRAINERS.keys() & views.keys()
    return plain_run(saves=saves, lengths_are_caps=bool(has_samples))


def _is_given(flags: Any, name: str) -> bool:
    try:
        return bool(flags.has(name))
    except Unknown:
        return True
