"""Check types, derive, run rules: the one path from values to findings."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.config.catalog import Catalog, catalog_of
from moeconf.config.derive import DERIVED, derive
from moeconf.config.plain import show
from moeconf.config.subject import Recorder, Scope, Subject, Unknown
from moeconf.config.suggestions import suggest
from moeconf.config.typecheck import Mismatch
from moeconf.diagnostics import Diagnostic, Edit
from moeconf.environment import Environment, find_device
from moeconf.rules import RULES, Rule
from moeconf.rules.registry import Check, Problem
from moeconf.rules.values import INTERPOLATION, MISMATCHES, MISSING_KEY, UNKNOWN_KEY

MLA_DEFAULTS = {"normalization": "RMSNorm"}
_MOST_SUGGESTIONS = 50
"""Guessing takes milliseconds a key, and a file with more unknown keys is of another kind."""


class Request(NamedTuple):
    """Everything besides the values that a check depends on."""

    env: Environment = Environment()
    ignore: frozenset[str] = frozenset()
    """Codes to silence, beside those in `ignored_rules`."""
    unknown: frozenset[str] = frozenset()
    """Fields that something else will fill in: where not given they are open, not defaults."""


class Finding(NamedTuple):
    """A diagnostic, with the edits that might clear it."""

    diagnostic: Diagnostic
    candidates: Iterable[Edit] = ()


class Evaluation(NamedTuple):
    findings: list[Finding]
    values: dict[str, Any]
    """The resolved fields, less those that could not be worked out."""
    unchecked: dict[str, list[str]]


def evaluate(cls: Any, given: Mapping[str, Any], request: Request) -> Evaluation:
    """Run the pipeline on the values `given` for the config class `cls`."""
    catalog = catalog_of(cls)
    values, findings = _check_types(catalog, given, request.unknown)
    scopes: frozenset[Scope] = cls._scopes
    defaults = catalog.defaults
    if "moe" in scopes and values.get("multi_latent_attention"):
        scopes |= {"mla"}
        defaults = defaults | MLA_DEFAULTS
        values |= {k: v for k, v in MLA_DEFAULTS.items() if k in values and k not in given}

    subject = _subject(values, defaults, scopes, request.env)
    causes = derive(subject, scopes)
    state = vars(subject)
    resolved = {name: state[name] for name in catalog.fields if name in state}

    ignored = request.ignore.union(values.get("ignored_rules", ()))
    unchecked: dict[str, list[str]] = {}
    for check, rule in _rules_for(scopes, len(RULES)):
        try:
            for _ in check(subject):
                break
            else:
                continue
        except Unknown as unknown:
            cause = causes.get(unknown.name, unknown.name)
            is_fact = cause in ("gpus", "device") or cause.startswith(("version of", "variable "))
            if is_fact or (cause in request.unknown and cause not in given):
                unchecked.setdefault(cause, []).append(rule.code)
            continue
        if not (rule.code in ignored and rule.ignorable):
            findings.extend(_explain(rule, check, subject, catalog))
            for name in rule.spoils:
                state.pop(name, None)
                vars(subject.given).pop(name, None)
    return Evaluation(findings, resolved, unchecked)


def _check_types(
    catalog: Catalog, given: Mapping[str, Any], unknown: frozenset[str]
) -> tuple[dict[str, Any], list[Finding]]:
    values = catalog.fresh_defaults()
    findings: list[Finding] = []
    for name in unknown:
        values.pop(name, None)
    interpolated = []
    for name, value in given.items():
        field = catalog.fields.get(name)
        if field is None:
            findings.append(_unknown_key(name, catalog, guess=len(findings) < _MOST_SUGGESTIONS))
        elif isinstance(value, str) and "${" in value:
            values.pop(name, None)
            interpolated.append(name)
        else:
            try:
                values[name] = field.shape.check(value)
            except Mismatch as mismatch:
                values.pop(name, None)
                findings.append(_mismatch(name, mismatch))
    if interpolated:
        listed = ", ".join(f"{name} is {show(given[name])}" for name in interpolated)
        message = f"an interpolation was left unresolved: {listed}"
        findings.append(Finding(INTERPOLATION.diagnostic(message, interpolated)))
    for name in catalog.required:
        if name not in given and name not in unknown:
            del values[name]
            findings.append(Finding(MISSING_KEY.diagnostic(f"{name} is missing", [name])))
    return values, findings


def _unknown_key(key: Any, catalog: Catalog, guess: bool) -> Finding:
    meant = suggest(str(key), catalog.fields) if guess else None
    hint = f"Did you mean {meant}?" if meant else None
    return Finding(UNKNOWN_KEY.diagnostic(f"{show(key)} is no field", [str(key)], hint))


def _mismatch(name: str, mismatch: Mismatch) -> Finding:
    message = f"{name}{mismatch.path} {mismatch.message}"
    diagnostic = MISMATCHES[mismatch.kind].diagnostic(message, [name], mismatch.hint)
    whole_value_guessed = mismatch.meant is not None and not mismatch.path
    return Finding(diagnostic, [{name: mismatch.meant}] if whole_value_guessed else [])


def _subject(
    values: dict[str, Any], defaults: dict[str, Any], scopes: frozenset[Scope], env: Environment
) -> Subject:
    def differs(name: str, value: Any) -> bool:
        if value == defaults[name]:
            return False
        if name not in DERIVED:
            return True
        left_out = _subject(values | {name: defaults[name]}, defaults, scopes, env)
        derive(left_out, scopes)
        return bool(value != getattr(left_out, name))

    given, subject = object.__new__(Subject), object.__new__(Subject)
    given.__dict__ = values.copy()
    subject.__dict__ = values | {"given": given, "mla": "mla" in scopes, "env": env}
    subject._differs = differs
    if env.gpus is not None:
        subject.gpus = env.gpus
    if env.device is not None:
        subject.device = find_device(env.device)
    return subject


@functools.cache
def _rules_for(scopes: frozenset[Scope], registered: int) -> list[tuple[Check, Rule]]:
    # `registered` only renews the cache when a rule is added.
    return [(rule.check, rule) for rule in RULES.values() if rule.check and rule.scope in scopes]


def _explain(rule: Rule, check: Check, subject: Subject, catalog: Catalog) -> Iterator[Finding]:
    """Run a failed rule again, this time noting what it reads."""
    reads: dict[str, None] = {}
    try:
        for yielded in check(Recorder(subject, reads)):
            problem = Problem(yielded) if isinstance(yielded, str) else yielded
            read = [name for name in reads if name in catalog.fields or name in ("gpus", "device")]
            diagnostic = rule.diagnostic(problem.message, problem.fields or read, problem.hint)
            yield Finding(diagnostic, itertools.chain(problem.fixes, filter(None, [rule.fix])))
    except Unknown:
        return
