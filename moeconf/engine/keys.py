"""The first phase: check each key and the type of its value."""

from collections.abc import Iterator, Mapping
from typing import Any

from moeconf.config.catalog import OWNERS, Catalog, Field
from moeconf.config.fields import MLAFields, TransformerFields
from moeconf.config.plain import show
from moeconf.config.suggestions import GATED_ACTIVATIONS, suggest
from moeconf.config.typecheck import Mismatch, admits
from moeconf.config.versions import Minor
from moeconf.diagnostics import Diagnostic
from moeconf.engine.foreign import foreign_choice, foreign_fields
from moeconf.engine.job import Finding
from moeconf.rules import values as rules

_MISMATCHES = {
    "type": rules.WRONG_TYPE,
    "choice": rules.UNKNOWN_CHOICE,
    "range": rules.OUT_OF_RANGE,
    "pattern": rules.BAD_PATTERN,
}
_MOST_SUGGESTIONS = 50
"""Guessing takes milliseconds a key, and a file with more unknown keys is of another kind."""
_WIDER_CLASSES: dict[type, str] = {
    TransformerFields: "Fields of the model need TransformerConfig or MoEConfig.",
    MLAFields: "Fields of multi-latent attention need multi_latent_attention: true, and in Python "
    "MLATransformerConfig or MoEConfig.",
}


def check_types(
    catalog: Catalog, given: Mapping[Any, Any], unknown: frozenset[str], minor: Minor
) -> tuple[dict[str, Any], list[Finding]]:
    """The values that can be relied on, defaults included, and findings about the others."""
    values = catalog.fresh_defaults()
    for name in unknown.difference(given) if unknown else ():
        # Nothing fills in a deprecated field, and leaving one open would leave its successor so.
        if name in catalog.fields and not catalog.fields[name].deprecated:
            del values[name]
    findings: list[Finding] = []
    interpolated: dict[str, str] = {}
    strays = []
    for name, value in given.items():
        if (field := catalog.fields.get(name)) is None:
            strays.append(name)
            continue
        if type(value) is str and value == "None" and (found := _none_as_text(field)):
            findings.append(Finding(found, [{name: None}]))
            if found.severity == "error":
                values.pop(name, None)
                continue
        try:
            values[name] = field.check(value)
        except Mismatch as mismatch:
            values.pop(name, None)
            if mismatch.kind == "interpolation":
                interpolated[name] = f"{name}{mismatch.path} {mismatch.message}"
            else:
                foreign = foreign_choice(name, value, minor, given)
                findings.append(foreign or _mismatch(name, value, mismatch))
    if interpolated:
        message = f"an interpolation was left unresolved: {', '.join(interpolated.values())}"
        findings.append(Finding(rules.INTERPOLATION.diagnostic(message, interpolated)))

    if lacking := [name for name in strays if name in catalog.lacking]:
        strays = [name for name in strays if name not in catalog.lacking]
        for finding, doubted in foreign_fields(lacking, given, catalog, minor):
            findings.append(finding)
            for name in doubted:
                values.pop(name, None)
    for diagnostic, meant in _unknown_keys(strays, catalog):
        findings.append(Finding(diagnostic))
        if meant and meant not in given:
            values.pop(meant, None)
    for name in catalog.required:
        if name not in given and values.pop(name, None) is not None:
            findings.append(Finding(rules.MISSING_KEY.diagnostic(f"{name} is missing", [name])))
    return values, findings


def _unknown_keys(keys: list[Any], catalog: Catalog) -> Iterator[tuple[Diagnostic, str | None]]:
    """Findings about keys that are no fields, each with the field that was probably meant."""
    names = [name for name in OWNERS if name not in catalog.lacking] if keys else []
    for index, key in enumerate(key for key in keys if key not in OWNERS):
        name = key if isinstance(key, str) else show(key)
        meant = suggest(name, names) if index < _MOST_SUGGESTIONS else None
        hint = meant and f"Did you mean {meant}?"
        if meant and meant not in catalog.fields:
            hint = f"{hint} {_WIDER_CLASSES[OWNERS[meant]]}"
        yield rules.UNKNOWN_KEY.diagnostic(f"{show(key)} is no field", [name], hint), meant
    for owner, hint in _WIDER_CLASSES.items():
        if misplaced := [key for key in keys if OWNERS.get(key) is owner]:
            message = f"this kind of config has no {', '.join(misplaced)}"
            yield rules.UNKNOWN_KEY.diagnostic(message, misplaced, hint), None


def _none_as_text(field: Field) -> Diagnostic | None:
    if not admits(field.shape, None):
        return None
    is_text = admits(field.shape, "None") and not admits(field.shape, object())
    rule = rules.NONE_AS_TEXT if is_text else rules.UNKNOWN_CHOICE
    message = f"{field.name} is the text 'None', not null"
    return rule.diagnostic(message, [field.name], rules.NONE_AS_TEXT.hint)


def _mismatch(name: str, value: Any, mismatch: Mismatch) -> Finding:
    message = f"{name}{mismatch.path} {mismatch.message}"
    hint, edit = mismatch.hint, {name: mismatch.meant}
    gated = GATED_ACTIVATIONS.get(value.lower()) if isinstance(value, str) else None
    if gated and name == "activation_func":
        hint = f"Set activation_func: {gated} and gated_linear_unit: true."
        edit = {name: gated, "gated_linear_unit": True}
    whole_value_guessed = edit[name] is not None and not mismatch.path
    diagnostic = _MISMATCHES[mismatch.kind].diagnostic(message, [name], hint)
    return Finding(diagnostic, [edit] if whole_value_guessed else [])
