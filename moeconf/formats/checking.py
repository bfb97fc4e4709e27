"""Run the pipeline on what a reader found, and turn its findings back into the file's terms."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from moeconf import formats
from moeconf.config.base import SelfChecking, construct
from moeconf.config.catalog import catalog_of
from moeconf.config.classes import MoEConfig, class_for
from moeconf.config.plain import show
from moeconf.diagnostics import Diagnostic, Edit, Report
from moeconf.environment import Environment
from moeconf.formats.limits import Refusal
from moeconf.formats.reading import MOST_FINDINGS, Place, Reading
from moeconf.formats.source import Source
from moeconf.formats.spelling import as_yaml
from moeconf.pipeline import Request
from moeconf.rules import RULES, files

Input = str | os.PathLike[str] | Mapping[str, Any]

_MOST_SPELLINGS = 4


class Checked(NamedTuple):
    """A report, with what it takes to present it."""

    path: str
    report: Report
    env: Environment
    """The target, with the variables that the file sets."""
    sources: dict[str, Source]
    notes: list[str]
    spell: Callable[[str, Any], str] = as_yaml

    def complete(self) -> "Checked":
        """The same, but with an error if the file leaves too much open to build a config."""
        report = self.report
        if not report.ok or report.config is not None:
            return self
        missing = [name for name in catalog_of(MoEConfig).required if name not in report.values]
        what = ", ".join(missing) or "settings that its trainer fills in"
        found = files.INCOMPLETE.diagnostic(f"the file does not give {what}", missing)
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
) -> Checked:
    """Read and check a file or mapping of any format."""
    _check_arguments(cls, env, overrides)
    if isinstance(given, SelfChecking):
        cls, given = cls or type(given), given._given()
    env = env or Environment()
    sources: dict[str, Source] = {}
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else "<mapping>"
    try:
        job = formats.open_job(given, env, overrides or {}, sources)
        reader = formats.recognise(job.document)
        if model is not None:
            job = job._replace(model=formats.read_model(model, job))
        reading = formats.read(reader, job)
    except Refusal as refusal:
        return Checked(path, Report([refusal.diagnostic]), env, sources, [])
    variables = env.variables if reading.variables is None else reading.variables
    target = dataclasses.replace(env, variables=variables)
    report = _judge(reading, cls, target, ignore)

    def recheck(edit: Edit) -> list[Diagnostic]:
        edited = formats.read(reader, job._replace(overrides={**job.overrides, **edit}))
        return _judge(edited, cls, target, ignore).diagnostics

    diagnostics = report.diagnostics
    if reader != "flat":
        diagnostics = _with_verified_fixes(diagnostics, recheck)
    located = [_located(found, reading, job.path) for found in diagnostics]
    located.sort(key=lambda found: found.severity != "error")
    report = dataclasses.replace(report, diagnostics=located)
    binding = ignore.intersection(found.code for found in report.errors)
    notes = [f"{code} cannot be ignored: only launch errors can" for code in sorted(binding)]
    return Checked(path, report, target, sources, reading.notes + notes, reading.spell)


def _check_arguments(cls: Any, env: Any, overrides: Any) -> None:
    """A mistake in the calling code is no finding about the config."""
    for name, value, fits, wanted in (
        ("cls", cls, isinstance(cls, type) and issubclass(cls, SelfChecking), "a config class"),
        ("env", env, isinstance(env, Environment), "an Environment"),
        ("overrides", overrides, isinstance(overrides, Mapping), "a mapping"),
    ):
        if value is not None and not fits:
            raise TypeError(f"{name} must be {wanted}, not {show(value)}")


def _judge(reading: Reading, cls: Any, env: Environment, ignore: frozenset[str]) -> Report:
    if len(reading.values) > 10 * MOST_FINDINGS:
        message = f"the file has {len(reading.values):,} keys, and few of them are fields"
        return Report([files.NOT_A_CONFIG.diagnostic(message)])
    unknown = frozenset(reading.open | reading.spoiled).difference(reading.values)
    chosen = cls or (MoEConfig if "num_moe_experts" in unknown else class_for(reading.values))
    unknown = unknown.intersection(catalog_of(chosen).fields)
    request = Request(env, ignore | reading.inapplicable, unknown)
    report = construct(chosen, reading.values, request)
    findings, config = reading.findings + report.diagnostics, report.config
    if reading.open and Report(findings).ok and config is None:
        config, doubts = _build_with_assumptions(reading, cls, request)
        findings += doubts

    silenced = ignore.union(report.values.get("ignored_rules", ()))
    kept = [
        found
        for found in findings
        if not (found.code in silenced and RULES[found.code].ignorable)
        and not _blames_a_default(found, reading)
    ]
    unchecked = {
        cause: report.unchecked.get(cause, []) + reading.unchecked.get(cause, [])
        for cause in report.unchecked | reading.unchecked
        if cause not in reading.spoiled
    }
    return Report(kept, config if Report(kept).ok else None, report.values, unchecked)


def _blames_a_default(found: Diagnostic, reading: Reading) -> bool:
    about_a_setting = found.severity == "warning" and found.code.startswith("IGN")
    return about_a_setting and found.fields[0] in reading.implied


def _build_with_assumptions(
    reading: Reading, cls: Any, request: Request
) -> tuple[Any, list[Diagnostic]]:
    """Build a config as if the trainer left open fields alone. What fails then is a warning."""
    values = reading.assumed | reading.values
    if any(name not in values for name in catalog_of(MoEConfig).required):
        return None, []
    report = construct(cls or class_for(values), values, request._replace(unknown=frozenset()))
    doubts = [
        files.LEFT_TO_TRAINER.diagnostic(
            f"unless the trainer sets more than the file does, {found.message} ({found.code})",
            found.fields,
            found.hint,
        )
        for found in report.errors
    ]
    return report.config, doubts


def _with_verified_fixes(
    diagnostics: list[Diagnostic], recheck: Callable[[Edit], list[Diagnostic]]
) -> list[Diagnostic]:
    """Keep the fixes that also work through the reader, which has rules and derivations too."""
    before = Counter(found.code for found in diagnostics)

    def works(found: Diagnostic, fix: Edit) -> bool:
        after = Counter(
            other.code
            for other in recheck(fix)
            if other.severity == "error" or other.code == found.code
        )
        return after <= before - Counter([found.code])

    return [
        dataclasses.replace(found, fix=None) if found.fix and not works(found, found.fix) else found
        for found in diagnostics
    ]


def _located(found: Diagnostic, reading: Reading, path: str | None) -> Diagnostic:
    """Point a finding of the pipeline at the user's own lines and words."""
    if found.location is not None or found in reading.findings:
        return found
    places: list[Place] = [reading.places[name] for name in found.fields if name in reading.places]
    locations = [place.location for place in places if place.location]
    location = min(locations, key=lambda location: location.path != path, default=None)
    spellings = list(dict.fromkeys(place.spelling for place in places if place.spelling))
    suffix = f" ({', '.join(spellings[:_MOST_SPELLINGS])})" if spellings and path else ""
    return dataclasses.replace(found, message=found.message + suffix, location=location)
