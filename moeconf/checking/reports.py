"""From the jobs of a file to one report, in the file's own lines and words."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from moeconf.classes import class_for
from moeconf.classes.base import construct
from moeconf.diagnostics import Diagnostic, Location, Report
from moeconf.engine import Job, Target, ignored_errors, is_silenced
from moeconf.gaps import ABOUT_A_CHECKPOINT, Gap, Missing
from moeconf.jobs import FileJob
from moeconf.jobs.job import REQUIRED
from moeconf.readers.values import FIELDS, Place
from moeconf.releases import release, stated_version
from moeconf.rules import all_rules, files
from moeconf.rules.declare import COMPARES_WITH_MODEL
from moeconf.syntax.commands import inputs_among
from moeconf.syntax.source import Source
from moeconf.syntax.spans import end_of

_MOST_SPELLINGS = 4
_ABOUT_THE_TARGET = (
    Missing.GPU_COUNT,
    Missing.PERMISSION,
    Missing.RELEASE,
    Missing.TRAINER_RELEASE,
    *ABOUT_A_CHECKPOINT,
)
_LEAVE_A_CONFIG = (*_ABOUT_THE_TARGET, Missing.ARCHITECTURE, Missing.RECIPE, Missing.UNREAD_KEYS)
"""Gaps despite which the values that a job is likely to have are known."""


def judge_job(read: FileJob, cls: Any, target: Target) -> Report:
    report, job = _with_a_config(read, cls, target), read.job
    if not job.standing.may_be_patched:
        return report
    judged_by = release(stated_version(job.values, target.env))
    ignored = ignored_errors(job, judged_by, target, report.values.get("ignored_rules", ()))
    return dataclasses.replace(report, ignored=ignored)


def gaps_of(read: FileJob, report: Report, ignore: frozenset[str]) -> list[Gap]:
    """Those that the user has not waived, and one for values that an ignored error left unknown."""
    ignored = ignore.union(report.values.get("ignored_rules", ()))
    gaps = [gap for gap in read.gaps if gap.waived_by not in ignored]
    if report.ok and (report.ignored or read.job.standing.evidence):
        involved = {field for found in report.ignored for field in found.fields} & FIELDS.keys()
        unknown = (involved & read.job.open | read.job.spoiled) - report.values.keys()
        is_explained = any(gap.kind not in _ABOUT_THE_TARGET for gap in gaps)
        if unknown or not (report.config or is_explained):
            gaps.append(Gap(Missing.UNRESOLVED))
    return gaps


def _with_a_config(read: FileJob, cls: Any, target: Target) -> Report:
    """Where only open fields keep a config from being built, build it as if the trainer left them
    alone. What fails then is a warning."""
    report = construct(read.job, target)
    ignored = target.ignore.union(report.values.get("ignored_rules", ()))
    disagreements = [found for found in report.errors if _disagrees_with_a_match(found, read)]
    if disagreements:
        report = _with_warnings_for(disagreements, report, ignored)
    values = read.assumed
    if not report.ok or report.config or read.job.spoiled or not values.keys() >= REQUIRED:
        return report
    if any(gap.kind not in _LEAVE_A_CONFIG for gap in read.gaps):
        return report  # the file sets more than was read
    standing = read.job.standing
    as_assumed = Job(cls or class_for(values), values, standing=standing)
    assumed = construct(as_assumed, target, fixes_warnings=False)
    doubts = [
        files.LEFT_TO_TRAINER.diagnostic(
            f"unless the trainer sets more than the file does, {found.message} ({found.code})",
            found.fields,
            found.hint,
        )
        for found in assumed.errors
        if not _disagrees_with_a_match(found, read)
    ]
    findings = report.diagnostics + [
        found for found in doubts if not is_silenced(found, ignored, standing)
    ]
    return dataclasses.replace(report, diagnostics=findings, config=assumed.config)


def _disagrees_with_a_match(found: Diagnostic, read: FileJob) -> bool:
    """Whether the job contradicts a model that was only matched by name, and fails for that."""
    model = read.model
    if model is None or not model.matched_by_name:
        return False
    if model.contradicted.intersection(found.fields) and model.supplied.intersection(found.fields):
        return True
    rule = all_rules().get(found.code)
    return rule is not None and COMPARES_WITH_MODEL in rule.tags


def _with_warnings_for(
    disagreements: list[Diagnostic], report: Report, ignored: frozenset[str]
) -> Report:
    """The job may well be right about its model, so these come without a fix too."""
    findings = [found for found in report.diagnostics if found not in disagreements]
    for found in disagreements:
        if found.code not in ignored:
            message = f"{found.message}, if the model is the one matched by name"
            hint = f"{found.hint} If the model is another, give its config.json with --model."
            findings.append(
                dataclasses.replace(found, severity="warning", message=message, hint=hint, fix=None)
            )
    return dataclasses.replace(report, diagnostics=findings)


def joined(
    jobs: list[FileJob], reports: list[Report], main: int, path: str | None
) -> tuple[Report, dict[Diagnostic, list[str | None]]]:
    """One report for the file, and the jobs that each of its findings is about.

    A finding that several jobs share stands once, and names them.
    """
    shared: dict[Diagnostic, list[str | None]] = {}
    unchecked: dict[str, list[str]] = {}
    ignored: dict[Diagnostic, None] = {}
    for job, report in zip(jobs, reports, strict=True):
        ignored |= dict.fromkeys(_located(found, job, path) for found in report.ignored)
        for found in report.diagnostics:
            shared.setdefault(_located(found, job, path), []).append(job.name)
        for cause, codes in report.unchecked.items():
            unchecked[cause] = list(dict.fromkeys(unchecked.get(cause, []) + codes))
    jobs_of = {}
    for found, names in shared.items():
        named = f"{', '.join(map(str, names))}: " if len(jobs) > 1 else ""
        jobs_of[dataclasses.replace(found, message=named + found.message, job=names[0])] = names
    findings = sorted(jobs_of, key=lambda found: found.severity != "error")
    config = reports[main].config if Report(findings).ok else None
    return Report(findings, config, reports[main].values, unchecked, ignored=list(ignored)), jobs_of


def _located(found: Diagnostic, read: FileJob, path: str | None) -> Diagnostic:
    """Point a finding of the engine at the user's own lines and words."""
    if found.location is not None or found in read.job.findings:
        return found
    places: list[Place] = [read.places[name] for name in found.fields if name in read.places]
    locations = [place.location for place in places if place.location]
    location = min(locations, key=lambda location: location.path != path, default=None)
    spellings = list(dict.fromkeys(place.spelling for place in places if place.spelling))
    suffix = f" ({', '.join(spellings[:_MOST_SPELLINGS])})" if spellings and path else ""
    hint = " ".join(filter(None, [found.hint, _defaults_behind(found, locations, read)]))
    return dataclasses.replace(found, message=found.message + suffix, hint=hint, location=location)


def _defaults_behind(found: Diagnostic, locations: list[Location], read: FileJob) -> str | None:
    """A scheduler or a caller may set the variables that a script has defaults for."""
    if read.launch is None or found.severity != "error":
        return None
    counts_gpus = "gpus" in found.fields and "gpus" in read.places
    defaults = read.launch.started.defaults_behind(locations, counts_gpus)[:_MOST_SPELLINGS]
    if not defaults:
        return None
    listed = ", ".join(map(str, defaults))
    options = inputs_among(default.cause for default in defaults).options()
    return f"This rests on the script's default for {listed}. Give {options} for another value."


def with_ends(findings: list[Diagnostic], sources: Mapping[str, Source]) -> list[Diagnostic]:
    paths = {found.location.path for found in findings if found.location}
    lines = {path: sources[path].lines() for path in paths & sources.keys()}

    def with_end(found: Diagnostic) -> Diagnostic:
        if (start := found.location) is None:
            return found
        line = "".join(lines.get(start.path, [])[start.line - 1 : start.line])
        return dataclasses.replace(found, end=end_of(line, start))

    return list(map(with_end, findings))
