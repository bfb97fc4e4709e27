"""Read a file, hand each of its jobs to the engine, and turn the findings into the file's terms."""

import argparse
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from moeconf.classes import MoEConfig, class_for, class_like
from moeconf.classes.base import SelfChecking, construct
from moeconf.classes.export import is_megatrons, megatron_values
from moeconf.config.catalog import catalog_of
from moeconf.config.plain import show
from moeconf.config.suggestions import misspelt_package
from moeconf.config.versions import Minor
from moeconf.diagnostics import Diagnostic, Edit, Report
from moeconf.engine import Job, Target, is_silenced
from moeconf.environment import Environment
from moeconf.gaps import Gap, Missing, described
from moeconf.jobs import FileJob, open_file, read_jobs
from moeconf.jobs.job import REQUIRED
from moeconf.readers.reading import File
from moeconf.readers.values import Place
from moeconf.releases import release, stated_version
from moeconf.rules import files
from moeconf.rules.values import unknown_ignored_codes
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.source import Source

Input = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any] | argparse.Namespace

_MOST_SPELLINGS = 4


class Checked(NamedTuple):
    """A report, with what it takes to present it."""

    path: str
    report: Report
    env: Environment
    """The target, with the variables that the file sets."""
    sources: dict[str, Source]
    notes: list[str]
    spell: Mapping[str | None, Callable[[str, Any], str]] = {}
    """For each job, how its file writes a field's value."""
    given: Collection[str] = ()
    """The fields that the file states for its main job."""
    job: str | None = None
    """The name of that job."""
    stated: Mapping[str, Any] = {}
    """That job as flat values, with what its trainer is taken to fill in."""
    opened: "_Opened | None" = None
    gaps: tuple[Gap, ...] = ()

    def again(self, edit: Edit, gpus: int | None = None) -> "Checked":
        """With more overrides, or on other GPUs. The file is not opened again: it may be a pipe."""
        return self.opened.edited(edit, gpus).check() if self.opened else self

    def jobs_with(self, edit: Edit, gpus: int | None = None) -> list[FileJob]:
        """The jobs that `again` would judge. Raises `Refusal`."""
        assert self.opened, "the file could not be read"
        return read_jobs(self.opened.edited(edit, gpus).file, self.opened.cls)

    @property
    def megatron(self) -> Minor:
        """The release by which the file was judged."""
        return release(stated_version(self.report.values, self.env)).minor

    def complete(self) -> "Checked":
        """The same, but with an error if the file leaves too much open to build a config."""
        report = self.report
        if not report.ok or report.config is not None:
            return self
        missing = [name for name in catalog_of(MoEConfig).required if name not in report.values]
        gaps = described(gap for gap in self.gaps if gap.kind is not Missing.GPU_COUNT)
        what = ", ".join(missing or gaps) or "settings that its trainer fills in"
        hint = None if missing or not gaps else f"Give {', '.join(dict.fromkeys(gaps.values()))}."
        found = files.INCOMPLETE.diagnostic(f"the file does not give {what}", missing, hint)
        return self._replace(
            report=dataclasses.replace(report, diagnostics=[*report.diagnostics, found])
        )


def check(
    given: Input | SelfChecking,
    cls: Any = None,
    env: Environment | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Input | None = None,
    ignore: frozenset[str] = frozenset(),
    script_args: Sequence[str] = (),
    loader: Loader | None = None,
) -> Checked:
    """Read and check a file or mapping of any format. `loader` may hold text that is not saved."""
    _check_arguments(cls, env, overrides)
    if isinstance(given, SelfChecking):
        cls, given = cls or type(given), given._given()
    elif is_megatrons(given):
        own = class_like(given)
        cls, given = cls or own, megatron_values(given, catalog_of(own))
    env = env or Environment()
    for package in env.versions or ():
        if meant := misspelt_package(package):
            warnings.warn(f"no rule asks about {package}; did you mean {meant}?", stacklevel=3)
    loader = loader or Loader()
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else "<mapping>"
    try:
        file = open_file(given, env, overrides or {}, loader, model, script_args)
    except Refusal as refusal:
        return _refused(path, refusal, env, loader.sources)
    return _Opened(path, file, cls, ignore).check()


class _Opened(NamedTuple):
    path: str
    file: File
    cls: Any
    ignore: frozenset[str]

    def edited(self, edit: Edit, gpus: int | None = None) -> "_Opened":
        file = self.file
        env = dataclasses.replace(file.env, gpus=gpus) if gpus else file.env
        return self._replace(file=file._replace(overrides={**file.overrides, **edit}, env=env))

    def reread(self, index: int, edit: Edit) -> Job:
        try:
            return read_jobs(self.edited(edit).file, self.cls)[index].job
        except Refusal as refusal:
            return Job(MoEConfig, {}, findings=(refusal.diagnostic,))

    def check(self) -> Checked:
        path, file, cls, ignore = self
        sources = file.loader.sources
        try:
            jobs = read_jobs(file, cls)
        except Refusal as refusal:
            return _refused(path, refusal, file.env, sources)
        characters = sum(len(source.text) for source in sources.values())
        reports = []
        for index, each in enumerate(jobs):
            reread = functools.partial(self.reread, index)
            job = each.job._replace(reread=reread, characters=characters)
            reports.append(_judge(each._replace(job=job), cls, Target(each.env, ignore)))
        training = (i for i, each in enumerate(jobs) if not each.job.values.get("forward_only"))
        main = next(training, 0)
        gaps = tuple(gap for each in jobs for gap in each.gaps)
        report = _joined(jobs, reports, main, file.path)
        findings = report.diagnostics + unknown_ignored_codes(ignore)
        report = dataclasses.replace(report, diagnostics=findings, missing=described(gaps))
        binding = ignore.intersection(found.code for found in report.errors)
        notes = list(dict.fromkeys(note for each in jobs for note in each.notes))
        notes += [f"{code} cannot be ignored: only launch errors can" for code in sorted(binding)]
        if file.path not in (None, path):
            notes.append(f"of the folder {path}, only its config.json was checked")
        return Checked(
            file.path or path,
            report,
            jobs[main].env,
            sources,
            notes,
            spell={each.name: each.spell for each in jobs},
            given=jobs[main].given,
            job=jobs[main].name,
            stated=jobs[main].assumed,
            opened=self,
            gaps=gaps,
        )


def _refused(path: str, refusal: Refusal, env: Environment, sources: dict[str, Source]) -> Checked:
    gaps = (Gap(Missing.FILE),)
    report = Report([refusal.diagnostic], missing=described(gaps))
    return Checked(path, report, env, sources, [], gaps=gaps)


def _check_arguments(cls: Any, env: Any, overrides: Any) -> None:
    """A mistake in the calling code is no finding about the config."""
    for name, value, fits, wanted in (
        ("cls", cls, isinstance(cls, type) and issubclass(cls, SelfChecking), "a config class"),
        ("env", env, isinstance(env, Environment), "an Environment"),
        ("overrides", overrides, isinstance(overrides, Mapping), "a mapping"),
    ):
        if value is not None and not fits:
            raise TypeError(f"{name} must be {wanted}, not {show(value)}")


def _judge(read: FileJob, cls: Any, target: Target) -> Report:
    """Where only open fields keep a config from being built, build it as if the trainer left them
    alone. What fails then is a warning."""
    report = construct(read.job, target)
    values = read.assumed
    if not report.ok or report.config or not values.keys() >= REQUIRED:
        return report
    if any(gap.kind not in (Missing.GPU_COUNT, Missing.ARCHITECTURE) for gap in read.gaps):
        return report  # the file sets more than was read
    assumed = construct(Job(cls or class_for(values), values), target)
    doubts = [
        files.LEFT_TO_TRAINER.diagnostic(
            f"unless the trainer sets more than the file does, {found.message} ({found.code})",
            found.fields,
            found.hint,
        )
        for found in assumed.errors
    ]
    ignored = target.ignore.union(report.values.get("ignored_rules", ()))
    findings = report.diagnostics + [found for found in doubts if not is_silenced(found, ignored)]
    return dataclasses.replace(report, diagnostics=findings, config=assumed.config)


def _joined(jobs: list[FileJob], reports: list[Report], main: int, path: str | None) -> Report:
    """One report for the file. A finding that several jobs share stands once, and names them."""
    jobs_of: dict[Diagnostic, list[str | None]] = {}
    unchecked: dict[str, list[str]] = {}
    for job, report in zip(jobs, reports, strict=True):
        for found in report.diagnostics:
            jobs_of.setdefault(_located(found, job, path), []).append(job.name)
        for cause, codes in report.unchecked.items():
            unchecked[cause] = list(dict.fromkeys(unchecked.get(cause, []) + codes))
    findings = []
    for found, names in jobs_of.items():
        named = f"{', '.join(map(str, names))}: " if len(jobs) > 1 else ""
        findings.append(dataclasses.replace(found, message=named + found.message, job=names[0]))
    findings.sort(key=lambda found: found.severity != "error")
    config = reports[main].config if Report(findings).ok else None
    return Report(findings, config, reports[main].values, unchecked)


def _located(found: Diagnostic, read: FileJob, path: str | None) -> Diagnostic:
    """Point a finding of the engine at the user's own lines and words."""
    if found.location is not None or found in read.job.findings:
        return found
    places: list[Place] = [read.places[name] for name in found.fields if name in read.places]
    locations = [place.location for place in places if place.location]
    location = min(locations, key=lambda location: location.path != path, default=None)
    spellings = list(dict.fromkeys(place.spelling for place in places if place.spelling))
    suffix = f" ({', '.join(spellings[:_MOST_SPELLINGS])})" if spellings and path else ""
    return dataclasses.replace(found, message=found.message + suffix, location=location)
