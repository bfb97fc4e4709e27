"""Read a file, hand each of its jobs to the engine, and turn the findings into the file's terms."""

import argparse
import dataclasses
import functools
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from moeconf.checking.fixing import FileFixes
from moeconf.checking.memory import WithMemory, overflows, with_memory
from moeconf.checking.other_releases import notes_on_known_bugs
from moeconf.checking.reports import gaps_of, joined, judge_job, with_ends
from moeconf.classes import MoEConfig, class_like
from moeconf.classes.base import SelfChecking
from moeconf.classes.export import is_megatrons, megatron_values
from moeconf.config.catalog import catalog_of
from moeconf.config.plain import show
from moeconf.config.suggestions import misspelt_package
from moeconf.config.versions import Minor
from moeconf.diagnostics import Diagnostic, Edit, Report
from moeconf.engine import Job, Target
from moeconf.environment import Environment
from moeconf.gaps import ABOUT_A_CHECKPOINT, ABOUT_MEMORY, Gap, Missing, described
from moeconf.jobs import FileJob, open_file, read_jobs
from moeconf.jobs.foreign import mentions_megatron
from moeconf.readers.reading import File, ModelSource
from moeconf.releases import release, stated_version
from moeconf.rules import all_rules, files
from moeconf.rules.launch.memory import MEMORY
from moeconf.rules.values import unknown_ignored_codes
from moeconf.syntax.limits import Refusal, Unrelated
from moeconf.syntax.loader import Loader
from moeconf.syntax.source import LogText, Source

if TYPE_CHECKING:
    from moeconf.sizing.whole import Sizing

_BESIDE_THE_CONFIG = (Missing.GPU_COUNT, *ABOUT_MEMORY, *ABOUT_A_CHECKPOINT)

Input = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any] | argparse.Namespace


class Checked(NamedTuple):
    """A report, with what it takes to present it."""

    path: str
    report: Report
    env: Environment
    """The target, with the variables that the file sets."""
    sources: dict[str, Source]
    notes: list[str]
    fixes: FileFixes
    given: Collection[str] = ()
    """The fields that the file states for its main job."""
    job: str | None = None
    """The name of that job."""
    stated: Mapping[str, Any] = {}
    """That job as flat values, with what its trainer is taken to fill in."""
    opened: "_Opened | None" = None
    gaps: tuple[Gap, ...] = ()
    models: tuple[ModelSource, ...] = ()
    """Those that its jobs name, whether they were found or not."""
    jobs: Sequence[FileJob] = ()
    reports: Sequence[Report] = ()
    """Each job of the file, and its own report, which says nothing of memory."""
    refusal: Refusal | None = None
    """Why the file could not be read, if it could not."""
    failure: Sequence[Diagnostic] = ()
    """Those of the report's findings that tell how a log ends, and not what its job is like."""

    @property
    def is_unrelated(self) -> bool:
        """Whether the file fails because it is no job that moeconf reads, and not for a mistake."""
        if self.report.ok or not self.sources:
            return False
        if any(each.job.views for each in self.jobs):  # it was read as flags, or as a trainer's
            return False
        source = self.sources.get(self.path) or next(iter(self.sources.values()))
        if isinstance(source, LogText):
            return isinstance(self.refusal, Unrelated) and not self.failure
        return isinstance(self.refusal, Unrelated) or not mentions_megatron(source.text)

    def again(self, edit: Edit, gpus: int | None = None) -> "Checked":
        """With more overrides, or on other GPUs. The file is not opened again: it may be a pipe."""
        return self.opened.edited(edit, gpus).check() if self.opened else self

    def jobs_with(self, edit: Edit, gpus: int | None = None) -> list[FileJob]:
        """The jobs that `again` would judge. Raises `Refusal`."""
        assert self.opened, "the file could not be read"
        return self.opened.jobs_with(edit, gpus)

    @property
    def ignored(self) -> frozenset[str]:
        return self.opened.ignore if self.opened else frozenset()

    def sizing(self) -> "Sizing":
        """The memory of the main job, with all its models and phases."""
        from moeconf.sizing.runs import sizing_of_job

        return sizing_of_job(self.job, self.jobs, self.reports)

    def despite_memory(self) -> "Checked":
        """The same, but a job that is too large, or has failed, gets only a warning for that, and
        keeps its config. `again` then leaves both alone.
        """
        if self.opened is None:
            return self
        findings = [
            dataclasses.replace(found, severity="warning")
            if found.code in MEMORY or found in self.failure
            else found
            for found in self.report.diagnostics
        ]
        main = next(i for i, each in enumerate(self.jobs) if each.name == self.job)
        config = self.reports[main].config if Report(findings).ok else None
        return self._replace(
            report=dataclasses.replace(self.report, diagnostics=findings, config=config),
            opened=self.opened._replace(judges_memory=False),
        )

    @property
    def megatron(self) -> Minor:
        """The release by which the file was judged."""
        return release(stated_version(self.report.values, self.env)).minor

    @property
    def softened(self) -> set[str]:
        """The codes of errors that are warnings here, since the job may run on other code."""
        rules = [all_rules()[f.code] for f in self.report.warnings if f not in self.failure]
        return {rule.code for rule in rules if (rule.severity, rule.about) == ("error", "feature")}

    def complete(self) -> "Checked":
        """For those who need a config: with an error if the file leaves too much open to build
        one, and with none for memory."""
        checked = self.despite_memory()
        report = checked.report
        if not report.ok or report.config is not None:
            return checked
        missing = [name for name in catalog_of(MoEConfig).required if name not in report.values]
        gaps = described(gap for gap in self.gaps if gap.kind not in _BESIDE_THE_CONFIG)
        what = ", ".join(missing or gaps) or "settings that its trainer fills in"
        hint = None if missing or not gaps else f"Give {', '.join(dict.fromkeys(gaps.values()))}."
        found = files.INCOMPLETE.diagnostic(f"the file does not give {what}", missing, hint)
        return checked._replace(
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
    models: Mapping[str, str] = {},
    checkpoint: str | os.PathLike[str] | None = None,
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
        file = open_file(given, env, overrides or {}, loader, model, script_args, models)
    except Refusal as refusal:
        return refused(path, refusal, env, loader.sources)
    if checkpoint is not None:
        file = file._replace(checkpoint=os.fspath(checkpoint))
    return _Opened(path, file, cls, ignore).check()


class _Opened(NamedTuple):
    path: str
    file: File
    cls: Any
    ignore: frozenset[str]
    tries_text: bool = True
    """Whether fixes are tried in the file's text. A planner's trials have no use for that."""
    judges_memory: bool = True

    def edited(self, edit: Edit, gpus: int | None = None) -> "_Opened":
        file = self.file
        env = dataclasses.replace(file.env, gpus=gpus) if gpus else file.env
        file = file._replace(overrides={**file.overrides, **edit}, env=env)
        return self._replace(file=file, tries_text=False)

    def jobs_with(self, edit: Edit, gpus: int | None = None) -> list[FileJob]:
        return read_jobs(self.edited(edit, gpus).file, self.cls)

    def reread(self, index: int, edit: Edit) -> Job:
        try:
            return self.jobs_with(edit)[index].job
        except Refusal as refusal:
            return Job(MoEConfig, {}, findings=(refusal.diagnostic,))

    def check(self) -> Checked:
        checked = self._check_jobs()
        if not (isinstance(self.file.document.root, LogText) and self.judges_memory):
            return checked
        from moeconf.checking.failures import with_failure

        report, failure = with_failure(
            self.file.document.root, checked.report, checked.jobs, checked.reports, self.jobs_with
        )
        return checked._replace(report=report, failure=failure)

    def _check_jobs(self) -> Checked:
        path, file, cls, ignore = self.path, self.file, self.cls, self.ignore
        sources = file.loader.sources
        try:
            jobs = read_jobs(file, cls)
        except Refusal as refusal:
            return refused(path, refusal, file.env, sources)
        characters = sum(len(source.text) for source in sources.values())
        fixes, reports = FileFixes(file, jobs, cls, ignore), []
        for index, each in enumerate(jobs):
            job = each.job._replace(
                reread=functools.partial(self.reread, index),
                characters=characters,
                overflows=functools.partial(overflows, each, self.jobs_with),
            )
            if self.tries_text and each.has_text:
                job = job._replace(written=functools.partial(fixes.written, index))
            reports.append(judge_job(each._replace(job=job), cls, Target(each.env, ignore)))
        training = (i for i, each in enumerate(jobs) if not each.job.values.get("forward_only"))
        main = next(training, 0)
        memory = WithMemory(reports)
        if self.judges_memory:
            memory = with_memory(jobs, reports, self.jobs_with, ignore)
        judged = zip(jobs, reports, strict=True)
        gaps = tuple(gap for each, report in judged for gap in gaps_of(each, report, ignore))
        gaps += memory.gaps
        report, fixes.jobs_of = joined(jobs, memory.reports, main, file.path)
        findings = with_ends(report.diagnostics, sources) + unknown_ignored_codes(ignore)
        models = tuple(each.model for each in jobs if each.model)
        matches = {model.name: model.entry for model in models if model.entry}
        report = dataclasses.replace(
            report, diagnostics=findings, missing=described(gaps), matched_by_name=matches
        )
        binding = ignore.intersection(found.code for found in report.errors)
        notes = list(dict.fromkeys(note for each in jobs for note in each.notes))
        notes += notes_on_known_bugs(jobs[main], reports[main], ignore)
        notes += memory.notes
        why = "only launch errors can"
        if jobs[main].job.standing.may_be_patched:
            why = "errors of reading and of type never can"
        notes += [f"{code} cannot be ignored: {why}" for code in sorted(binding)]
        if file.path not in (None, path):
            notes.append(f"of the folder {path}, only its config.json was checked")
        return Checked(
            file.path or path,
            report,
            jobs[main].env,
            sources,
            notes,
            fixes,
            given=jobs[main].given,
            job=jobs[main].name,
            stated=jobs[main].assumed,
            opened=self,
            gaps=gaps,
            models=models,
            jobs=jobs,
            reports=reports,
        )


def refused(path: str, refusal: Refusal, env: Environment, sources: dict[str, Source]) -> Checked:
    gaps = (Gap(Missing.FILE),)
    report = Report(with_ends([refusal.diagnostic], sources), missing=described(gaps))
    return Checked(path, report, env, sources, [], FileFixes(), gaps=gaps, refusal=refusal)


def _check_arguments(cls: Any, env: Any, overrides: Any) -> None:
    """A mistake in the calling code is no finding about the config."""
    for name, value, fits, wanted in (
        ("cls", cls, isinstance(cls, type) and issubclass(cls, SelfChecking), "a config class"),
        ("env", env, isinstance(env, Environment), "an Environment"),
        ("overrides", overrides, isinstance(overrides, Mapping), "a mapping"),
    ):
        if value is not None and not fits:
            raise TypeError(f"{name} must be {wanted}, not {show(value)}")
