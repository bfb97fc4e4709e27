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
from moeconf.formats import reader_for
from moeconf.formats.limits import Refusal
from moeconf.formats.opening import open_file, read_model
from moeconf.formats.reading import MOST_FINDINGS, File, Place, Reading
from moeconf.formats.source import Source
from moeconf.releases import release, stated_version
from moeconf.rules import files
from moeconf.rules.values import unknown_ignored_codes

Input = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any] | argparse.Namespace

GPU_COUNT = "the GPU count"
_MOST_SPELLINGS = 4
_REQUIRED = frozenset(catalog_of(MoEConfig).required)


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

    def again(self, edit: Edit, gpus: int | None = None) -> "Checked":
        """With more overrides, or on other GPUs. The file is not opened again: it may be a pipe."""
        return self.opened.edited(edit, gpus).check() if self.opened else self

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
        gaps = {what: option for what, option in report.missing.items() if what != GPU_COUNT}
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
) -> Checked:
    """Read and check a file or mapping of any format."""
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
    sources: dict[str, Source] = {}
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else "<mapping>"
    try:
        file = open_file(given, env, overrides or {}, sources)
        file = file._replace(script_args=tuple(script_args))
        read = reader_for(file.document)
        if model is not None:
            file = file._replace(model=read_model(model, file))
    except Refusal as refusal:
        return _refused(path, refusal, env, sources)
    return _Opened(path, file, read, cls, ignore).check()


class _Opened(NamedTuple):
    path: str
    file: File
    read: Callable[[File], list[Reading]]
    cls: Any
    ignore: frozenset[str]

    def edited(self, edit: Edit, gpus: int | None = None) -> "_Opened":
        file = self.file
        env = dataclasses.replace(file.env, gpus=gpus) if gpus else file.env
        return self._replace(file=file._replace(overrides={**file.overrides, **edit}, env=env))

    def readings(self) -> list[Reading]:
        readings = self.read(self.file)
        for reading in readings:
            reading.settle_release(self.file.env)
        if (keys := max(len(reading.values) for reading in readings)) > 10 * MOST_FINDINGS:
            message = f"the file has {keys:,} keys, and few of them are fields"
            raise Refusal(files.NOT_A_CONFIG, message)
        return readings

    def reread(self, index: int, edit: Edit) -> Job:
        try:
            return _job(self.edited(edit).readings()[index], self.cls)
        except Refusal as refusal:
            return Job(MoEConfig, {}, findings=(refusal.diagnostic,))

    def check(self) -> Checked:
        path, file, _, cls, ignore = self
        env, sources = file.env, file.sources
        try:
            readings = self.readings()
        except Refusal as refusal:
            return _refused(path, refusal, env, sources)
        characters = sum(len(source.text) for source in sources.values())
        reports, targets = [], []
        for index, reading in enumerate(readings):
            variables = env.variables if reading.variables is None else reading.variables
            gpus = env.gpus or reading.gpus
            targets.append(dataclasses.replace(env, gpus=gpus, variables=variables))
            reread = functools.partial(self.reread, index)
            job = _job(reading, cls)._replace(reread=reread, characters=characters)
            reports.append(_judge(job, reading, cls, Target(targets[-1], ignore)))
        main = next((i for i, job in enumerate(readings) if not job.values.get("forward_only")), 0)
        report = _joined(readings, reports, main, file.path)
        findings = report.diagnostics + unknown_ignored_codes(ignore)
        missing = _missing(readings, targets)
        report = dataclasses.replace(report, diagnostics=findings, missing=missing)
        binding = ignore.intersection(found.code for found in report.errors)
        notes = list(dict.fromkeys(note for reading in readings for note in reading.notes))
        notes += [f"{code} cannot be ignored: only launch errors can" for code in sorted(binding)]
        if file.path not in (None, path):
            notes.append(f"of the folder {path}, only its config.json was checked")
        return Checked(
            file.path or path,
            report,
            targets[main],
            sources,
            notes,
            spell={reading.name: reading.spell for reading in readings},
            given=readings[main].values.keys() - readings[main].defaulted(),
            job=readings[main].name,
            stated=_assumed(readings[main]),
            opened=self,
        )


def _refused(path: str, refusal: Refusal, env: Environment, sources: dict[str, Source]) -> Checked:
    report = Report([refusal.diagnostic], missing={"the file": "a readable one"})
    return Checked(path, report, env, sources, [])


def _check_arguments(cls: Any, env: Any, overrides: Any) -> None:
    """A mistake in the calling code is no finding about the config."""
    for name, value, fits, wanted in (
        ("cls", cls, isinstance(cls, type) and issubclass(cls, SelfChecking), "a config class"),
        ("env", env, isinstance(env, Environment), "an Environment"),
        ("overrides", overrides, isinstance(overrides, Mapping), "a mapping"),
    ):
        if value is not None and not fits:
            raise TypeError(f"{name} must be {wanted}, not {show(value)}")


def _job(reading: Reading, cls: Any) -> Job:
    unknown = (reading.open.keys() | reading.spoiled) - reading.values.keys()
    cls = cls or (MoEConfig if "num_moe_experts" in unknown else class_for(reading.values))
    unknown &= catalog_of(cls).fields.keys() - {"megatron_version"}
    left_open, spoiled = frozenset(unknown - reading.spoiled), frozenset(unknown & reading.spoiled)
    beside = (reading.defaulted(), reading.views, tuple(reading.findings))
    fields = catalog_of(cls).fields
    unused = (reading.implied & reading.defaulted()) - fields.keys()
    values = {key: value for key, value in reading.values.items() if key not in unused}
    return Job(cls, values, left_open, spoiled, *beside)


def _assumed(reading: Reading) -> dict[str, Any]:
    return {k: v for k, v in reading.open.items() if v is not ...} | reading.values


def _judge(job: Job, reading: Reading, cls: Any, target: Target) -> Report:
    """Where only open fields keep a config from being built, build it as if the trainer left them
    alone. What fails then is a warning."""
    report = construct(job, target)
    values = _assumed(reading)
    if not report.ok or report.config or not values.keys() >= _REQUIRED:
        return report
    if any(gap.what != GPU_COUNT for gap in reading.gaps):  # the file sets more than was read
        return report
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


def _joined(readings: list[Reading], reports: list[Report], main: int, path: str | None) -> Report:
    """One report for the file. A finding that several jobs share stands once, and names them."""
    jobs_of: dict[Diagnostic, list[str | None]] = {}
    unchecked: dict[str, list[str]] = {}
    for reading, report in zip(readings, reports, strict=True):
        for found in report.diagnostics:
            jobs_of.setdefault(_located(found, reading, path), []).append(reading.name)
        for cause, codes in report.unchecked.items():
            unchecked[cause] = list(dict.fromkeys(unchecked.get(cause, []) + codes))
    findings = []
    for found, jobs in jobs_of.items():
        named = f"{', '.join(map(str, jobs))}: " if len(readings) > 1 else ""
        findings.append(dataclasses.replace(found, message=named + found.message, job=jobs[0]))
    findings.sort(key=lambda found: found.severity != "error")
    config = reports[main].config if Report(findings).ok else None
    return Report(findings, config, reports[main].values, unchecked)


def _missing(readings: list[Reading], targets: list[Environment]) -> dict[str, str]:
    missing = {}
    for reading, env in zip(readings, targets, strict=True):
        if any(name in reading.open for name in _REQUIRED - reading.values.keys()):
            missing["the architecture"] = "--model"
        if env.gpus is None:
            missing[GPU_COUNT] = "--gpus"
        missing |= dict(reading.gaps)
    return missing


def _located(found: Diagnostic, reading: Reading, path: str | None) -> Diagnostic:
    """Point a finding of the engine at the user's own lines and words."""
    if found.location is not None or found in reading.findings:
        return found
    places: list[Place] = [reading.places[name] for name in found.fields if name in reading.places]
    locations = [place.location for place in places if place.location]
    location = min(locations, key=lambda location: location.path != path, default=None)
    spellings = list(dict.fromkeys(place.spelling for place in places if place.spelling))
    suffix = f" ({', '.join(spellings[:_MOST_SPELLINGS])})" if spellings and path else ""
    return dataclasses.replace(found, message=found.message + suffix, location=location)
