"""Add the verdict on memory to the reports of a file's jobs."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from moeconf.config.catalog import catalog_of
from moeconf.config.subject import Unknown
from moeconf.diagnostics import Edit, Report
from moeconf.gaps import Gap
from moeconf.jobs import FileJob
from moeconf.rules.launch.memory import MEMORY, MODEL_DOES_NOT_FIT
from moeconf.syntax.limits import Refusal


class WithMemory(NamedTuple):
    reports: list[Report]
    gaps: tuple[Gap, ...] = ()
    notes: tuple[str, ...] = ()


def with_memory(
    jobs: list[FileJob],
    reports: list[Report],
    reread: Callable[[Edit], list[FileJob]],
    ignore: frozenset[str],
) -> WithMemory:
    """`reread` gives the jobs with an edit, in the search for a fix."""
    env, reports = jobs[0].env, list(reports)
    if "num_layers" not in catalog_of(jobs[0].job.cls).fields:
        return WithMemory(reports)
    if env.accelerator is None:
        reports = [_unchecked(report, ["device"], ignore) for report in reports]
        if env.host_memory is None:
            return WithMemory(reports)
    from moeconf.sizing.findings import judge_memory  # only a check for a device pays for it

    runs = list(judge_memory(jobs, reports, reread, ignore))
    for run in runs:
        report = _unchecked(reports[run.lead], run.unchecked, ignore)
        findings = report.diagnostics + run.findings
        reports[run.lead] = dataclasses.replace(report, diagnostics=findings)
    if jobs[0].job.standing.may_be_patched:
        reports = _with_ignored_errors(jobs, reports, reread, ignore)
    gaps = tuple(gap for run in runs for gap in run.gaps)
    return WithMemory(reports, gaps, tuple(note for run in runs for note in run.notes))


def _with_ignored_errors(
    jobs: list[FileJob],
    reports: list[Report],
    reread: Callable[[Edit], list[FileJob]],
    ignore: frozenset[str],
) -> list[Report]:
    """Judge once more without ignoring memory, so that the verdict can list what was ignored."""
    from moeconf.sizing.findings import judge_memory

    listed = (code for report in reports for code in report.values.get("ignored_rules", ()))
    codes = ignore.union(listed) & MEMORY
    if not codes:
        return reports
    heeded = [dataclasses.replace(r, values=r.values | {"ignored_rules": []}) for r in reports]
    reports = list(reports)
    for run in judge_memory(jobs, heeded, reread, ignore - codes):
        errors = [f for f in run.findings if f.code in codes and f.severity == "error"]
        reports[run.lead] = dataclasses.replace(
            reports[run.lead], ignored=reports[run.lead].ignored + errors
        )
    return reports


def overflows(job: FileJob, reread: Callable[[Edit], list[FileJob]], edit: Edit) -> bool:
    """Whether a job does not fit once an edit has changed its layout."""
    if job.env.capacity is None or not any(name.endswith("_parallel_size") for name in edit):
        return False
    from moeconf.sizing.runs import sizing_of_job

    try:
        return sizing_of_job(job.name, reread(edit)).verdict in ("over", "tight")
    except (Refusal, Unknown):
        return False


def _unchecked(report: Report, wanting: list[str], ignore: frozenset[str]) -> Report:
    """List the rule as unchecked, for want of these facts or fields."""
    code = MODEL_DOES_NOT_FIT.code
    if code in ignore.union(report.values.get("ignored_rules", ())):
        return report
    more = {name: [*report.unchecked.get(name, ()), code] for name in wanting}
    return dataclasses.replace(report, unchecked=report.unchecked | more)
