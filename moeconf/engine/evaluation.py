"""Check types, derive, run rules: the one path from values to findings."""

import dataclasses
import itertools
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.config.catalog import catalog_of
from moeconf.config.derive import DERIVED
from moeconf.config.derive.step import derive
from moeconf.config.plain import show
from moeconf.config.subject import Need, Subject, Unknown
from moeconf.config.versions import USUAL, version_text
from moeconf.diagnostics import Diagnostic
from moeconf.engine.job import Finding, Job, Target
from moeconf.engine.keys import check_types
from moeconf.engine.standing import Standing
from moeconf.releases import Release
from moeconf.rules import CONFIG, all_rules
from moeconf.rules.declare import Rule

MLA_DEFAULTS = {"normalization": "RMSNorm"}


class Evaluation(NamedTuple):
    findings: list[Finding]
    values: dict[str, Any]
    """The resolved fields, less those that could not be worked out."""
    unchecked: dict[str, list[str]]


def evaluate(job: Job, release: Release, target: Target, *, rules: bool = True) -> Evaluation:
    """The verdict on a job, without any search for fixes. Without `rules`, only its values."""
    catalog, given = release.catalog(job.cls), job.values
    unknown = job.open | job.spoiled
    if version := target.env.megatron:
        given = {**given, "megatron_version": version_text(version)}
    values, mistakes = check_types(catalog, given, unknown, release.minor)
    scopes: frozenset[str] = job.cls._scopes.union([CONFIG], job.views)
    defaults = catalog.defaults
    if "moe" in scopes and values.get("multi_latent_attention"):
        scopes |= {"mla"}
        defaults = defaults | MLA_DEFAULTS
        values |= {k: v for k, v in MLA_DEFAULTS.items() if k in values and k not in given}

    def differs(name: str, value: Any) -> bool:
        if value == defaults[name] or name not in DERIVED:
            return bool(value != defaults[name])
        return bool(value != getattr(resolve(values | {name: defaults[name]})[0], name))

    def resolve(values: dict[str, Any]) -> tuple[Subject, dict[str, Need]]:
        context: dict[str, Any] = {
            "views": job.views,
            "defaulted": job.defaulted,
            "_differs": differs,
        }
        context["may_be_patched"] = job.standing.may_be_patched
        mla = "mla" in scopes
        subject = Subject.to_derive(values, target.env, release=release.minor, mla=mla, **context)
        return subject, derive(subject, release.steps, scopes)

    subject, causes = resolve(values)
    resolved = subject.known_fields()
    # A value that was given stands, unless a mistake, not an open field, kept it from resolving.
    for name, cause in causes.items():
        if cause.name in unknown and name in given and values.get(name) is not None:
            resolved[name] = values[name]
    for name, off in catalog.lacking.items():
        resolved[name] = off.copy() if type(off) is list else off

    ignored, standing = target.ignore.union(values.get("ignored_rules", ())), job.standing
    findings = [
        _weighed(finding, standing)
        for finding in (*map(Finding, job.findings), *mistakes)
        if not is_silenced(finding.diagnostic, ignored, standing)
    ]
    if not rules:
        return Evaluation(findings, resolved, {})
    job = job._replace(values=given)
    broken, unchecked = _run_rules(job, release, scopes, subject, causes, ignored)
    return Evaluation(findings + broken, resolved, unchecked)


def _run_rules(
    job: Job,
    release: Release,
    scopes: frozenset[str],
    subject: Subject,
    causes: Mapping[str, Need],
    ignored: frozenset[str],
) -> tuple[list[Finding], dict[str, list[str]]]:
    """The findings, and the rules that each missing fact or open field kept from running."""
    given, standing = job.values, job.standing
    findings: list[Finding] = []
    unchecked: dict[str, list[str]] = {}
    covered: set[str] = set()
    # An error that became a warning must not keep the rules on sizes from running.
    for_sizes = subject
    for rule in release.rules(scopes):
        if standing.silences(rule, ignored):
            continue
        seen = for_sizes if standing.evidence and rule.about == "sizes" else subject
        try:
            for _ in rule.check(seen):  # type: ignore[misc]
                break
            else:
                continue
        except Unknown as missing:
            cause = causes.get(missing.name, missing.need)
            if cause.is_about_target or (cause.name in job.open and cause.name not in job.spoiled):
                unchecked.setdefault(cause.key, []).append(rule.code)
            continue
        if rule.code in covered:
            continue
        # The rule failed. Run it again, this time noting what it reads.
        for problem in rule.problems(seen):
            if standing.silences(rule, ignored, problem.topic):
                continue
            message = problem.message + _dependence(rule, problem.fields, given, release, job.cls)
            found = rule.diagnostic(message, problem.fields, problem.hint, problem.location)
            if problem.severity:
                found = dataclasses.replace(found, severity=problem.severity)
            fixes = itertools.chain(problem.fixes, filter(None, [rule.fix]))
            findings.append(_weighed(Finding(found, fixes), standing))
        if rule.spoils:
            subject = subject.without(rule.spoils)
        if standing.doubt(rule):
            covered.update(code for code in rule.covers if all_rules()[code].about != "sizes")
        else:
            covered.update(rule.covers)
            for_sizes = for_sizes.without(rule.spoils) if rule.spoils else for_sizes
    return findings, unchecked


def _weighed(finding: Finding, standing: Standing) -> Finding:
    softened = standing.softened(finding.diagnostic)
    return Finding(softened, finding.candidates, is_softened=softened is not finding.diagnostic)


def ignored_errors(
    job: Job, release: Release, target: Target, listed: Collection[str]
) -> list[Diagnostic]:
    """The errors that the target's codes and those `listed` in `ignored_rules` keep quiet."""
    codes = target.ignore.union(listed)
    job = job._replace(values={**job.values, "ignored_rules": []})
    remaining = evaluate(job, release, target._replace(ignore=codes)).findings if codes else []
    reported = [finding.diagnostic for finding in remaining]
    errors = []
    for code in sorted(codes & all_rules().keys()) if codes else ():
        findings = evaluate(job, release, target._replace(ignore=codes - {code})).findings
        errors += [
            found
            for found in (finding.diagnostic for finding in findings)
            if found.code == code and found.severity == "error" and found not in reported
        ]
    return errors


def _dependence(
    rule: Rule, fields: Iterable[str], given: Container[str], release: Release, cls: type
) -> str:
    """What a finding owes to the release: the rule's range, and defaults that differ."""
    if release.minor == USUAL and not rule.until:
        return ""
    catalog = release.catalog(cls)
    remarks = [f"in Megatron {rule.span}"] if rule.span else []
    for name in fields:
        unset = name in catalog.fields and name not in given
        if unset and (default := catalog.defaults[name]) != catalog_of(cls).defaults[name]:
            remarks.append(f"in {release.minor}, {name} defaults to {show(default)}")
    return f" ({'; '.join(remarks)})" if remarks else ""


def is_silenced(found: Diagnostic, ignored: Collection[str], standing: Standing) -> bool:
    return found.code in ignored and standing.silences(all_rules()[found.code], ignored)
