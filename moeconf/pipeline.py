"""Check types, derive, run rules: the one path from values to findings."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.config.catalog import OWNERS, Catalog, catalog_of
from moeconf.config.derive import DERIVED, derive
from moeconf.config.fields import MLAFields, TransformerFields
from moeconf.config.plain import show
from moeconf.config.subject import Scope, Subject, Unknown
from moeconf.config.suggestions import GATED_ACTIVATIONS, suggest
from moeconf.config.typecheck import Mismatch
from moeconf.diagnostics import Diagnostic, Edit
from moeconf.environment import Environment, find_device
from moeconf.rules import RULES, Rule
from moeconf.rules.registry import Check
from moeconf.rules.values import INTERPOLATION, MISMATCHES, MISSING_KEY, UNKNOWN_KEY

MLA_DEFAULTS = {"normalization": "RMSNorm"}
_BESIDE_FIELDS = ("given", "mla", "env", "gpus", "device", "_differs")
_MOST_SUGGESTIONS = 50
"""Guessing takes milliseconds a key, and a file with more unknown keys is of another kind."""
_WIDER_CLASSES: dict[type, str] = {
    TransformerFields: "Fields of the model need TransformerConfig or MoEConfig.",
    MLAFields: "Fields of multi-latent attention need multi_latent_attention: true, and in Python "
    "MLATransformerConfig or MoEConfig.",
}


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
    resolved = vars(subject).copy()
    for name in _BESIDE_FIELDS:
        resolved.pop(name, None)
    # A value that was given stands, unless a mistake, not an open field, kept it from resolving.
    for name, cause in causes.items():
        if cause in request.unknown and name in given and values.get(name) is not None:
            resolved[name] = values[name]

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
            findings.extend(_explain(rule, subject))
            if rule.spoils:
                subject = _without(subject, rule.spoils)
    return Evaluation(findings, resolved, unchecked)


def _check_types(
    catalog: Catalog, given: Mapping[Any, Any], unknown: frozenset[str]
) -> tuple[dict[str, Any], list[Finding]]:
    """The values that can be relied on, defaults included, and findings about the others."""
    values = catalog.fresh_defaults()
    for name in unknown.difference(given) if unknown else ():
        # Nothing fills in a deprecated field, and leaving one open would leave its successor so.
        if name in values and not catalog.fields[name].deprecated:
            del values[name]
    findings: list[Finding] = []
    interpolated: dict[str, str] = {}
    strays = []
    for name, value in given.items():
        if (field := catalog.fields.get(name)) is None:
            strays.append(name)
            continue
        try:
            values[name] = field.check(value)
        except Mismatch as mismatch:
            values.pop(name, None)
            if mismatch.kind == "interpolation":
                interpolated[name] = f"{name}{mismatch.path} {mismatch.message}"
            else:
                findings.append(_mismatch(name, value, mismatch))
    if interpolated:
        message = f"an interpolation was left unresolved: {', '.join(interpolated.values())}"
        findings.append(Finding(INTERPOLATION.diagnostic(message, interpolated)))

    for diagnostic, meant in _unknown_keys(strays, catalog):
        findings.append(Finding(diagnostic))
        if meant and meant not in given:
            values.pop(meant, None)
    for name in catalog.required:
        if name not in given and values.pop(name, None) is not None:
            findings.append(Finding(MISSING_KEY.diagnostic(f"{name} is missing", [name])))
    return values, findings


def _unknown_keys(keys: list[Any], catalog: Catalog) -> Iterator[tuple[Diagnostic, str | None]]:
    """Findings about keys that are no fields, each with the field that was probably meant."""
    for index, key in enumerate(key for key in keys if key not in OWNERS):
        name = key if isinstance(key, str) else show(key)
        meant = suggest(name, OWNERS) if index < _MOST_SUGGESTIONS else None
        hint = meant and f"Did you mean {meant}?"
        if meant and meant not in catalog.fields:
            hint = f"{hint} {_WIDER_CLASSES[OWNERS[meant]]}"
        yield UNKNOWN_KEY.diagnostic(f"{show(key)} is no field", [name], hint), meant
    for owner, hint in _WIDER_CLASSES.items():
        if misplaced := [key for key in keys if OWNERS.get(key) is owner]:
            message = f"this kind of config has no {', '.join(misplaced)}"
            yield UNKNOWN_KEY.diagnostic(message, misplaced, hint), None


def _mismatch(name: str, value: Any, mismatch: Mismatch) -> Finding:
    message = f"{name}{mismatch.path} {mismatch.message}"
    hint, edit = mismatch.hint, {name: mismatch.meant}
    gated = GATED_ACTIVATIONS.get(value.lower()) if isinstance(value, str) else None
    if gated and name == "activation_func":
        hint = f"Set activation_func: {gated} and gated_linear_unit: true."
        edit = {name: gated, "gated_linear_unit": True}
    whole_value_guessed = edit[name] is not None and not mismatch.path
    diagnostic = MISMATCHES[mismatch.kind].diagnostic(message, [name], hint)
    return Finding(diagnostic, [edit] if whole_value_guessed else [])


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


def _explain(rule: Rule, subject: Subject) -> Iterator[Finding]:
    """Run a failed rule again, this time noting what it reads."""
    for problem in rule.problems(subject):
        diagnostic = rule.diagnostic(problem.message, problem.fields, problem.hint)
        yield Finding(diagnostic, itertools.chain(problem.fixes, filter(None, [rule.fix])))


def _without(subject: Subject, names: tuple[str, ...]) -> Subject:
    """A copy in which `names` are unknown. Fixes that are yet to be proposed read the original."""
    copy = object.__new__(Subject)
    copy.__dict__ = {name: value for name, value in vars(subject).items() if name not in names}
    if "given" in vars(subject):
        copy.given = _without(subject.given, names)
    return copy
