"""Turn a reason not to build the layer into a diagnostic."""

import dataclasses
from collections.abc import Iterable

from moeconf import Diagnostic, TransformerConfig, validate
from moeconf.config.plain import show
from moeconf.diagnostics import Edit
from moeconf.rules.registry import Rule


def finding(
    rule: Rule, message: str, fields: Iterable[str], config: TransformerConfig, edit: Edit
) -> Diagnostic:
    """A diagnostic whose hint spells out `edit`, which is also its fix if it adds no error."""
    spelled = ", ".join(f"{name}: {show(value)}" for name, value in edit.items())
    diagnostic = rule.diagnostic(message, fields, f"{rule.hint} It builds with {spelled}.")
    if _error_codes(config, edit) <= _error_codes(config, {}):
        return dataclasses.replace(diagnostic, fix=dict(edit))
    return rule.diagnostic(message, fields, f"{rule.hint} Start from {spelled}.")


def _error_codes(config: TransformerConfig, edit: Edit) -> set[str]:
    return {error.code for error in validate(config.to_dict() | dict(edit), type(config)).errors}
