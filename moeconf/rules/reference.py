"""A rule as people read it, for `moeconf rule` and the rule reference."""

from collections.abc import Mapping
from typing import Any

import yaml

from moeconf.config.catalog import OWNERS, declared
from moeconf.config.versions import USUAL, Minor, closest
from moeconf.diagnostics import Edit
from moeconf.rules import all_rules
from moeconf.rules.declare import EXAMPLE_BASE, Rule

ORIGINS = {
    "schema": "a key, a value, a flag or the file is malformed",
    "megatron": "Megatron's own checks object, in the config's constructor or on the command line",
    "launch": "the config can be built, but the job fails or goes wrong",
}


def sorted_rules() -> list[Rule]:
    return sorted(all_rules().values(), key=lambda rule: rule.code)


def title(rule: Rule) -> str:
    return rule.name.replace("_", "-")


def reason(rule: Rule) -> str:
    return " ".join(rule.reason.split())


def examples(
    rule: Rule, minor: Minor | None = None
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The failing and the passing config, in full. Only a rule on fields has them.

    They are for the release `minor`, or by default for the one closest to the usual.
    """
    if rule.bad is None or isinstance(rule.bad, str) or minor not in (None, *releases_of(rule)):
        return None
    failing = _edited(EXAMPLE_BASE, rule.bad)
    if (minor := minor or closest(releases_of(rule))) != USUAL:
        failing = {"megatron_version": minor} | failing
    return failing, _edited(failing, rule.good or rule.fix or {})


def releases_of(rule: Rule) -> list[Minor]:
    """The releases in the rule's range that have all that its examples use."""
    minors = rule.span.minors
    if rule.check and isinstance(rule.bad, Mapping):
        for name, value in [*rule.bad.items(), *(rule.good or rule.fix or {}).items()]:
            if name in OWNERS and value is not ...:
                minors = [minor for minor in minors if declared(name).exists(value, minor)]
    return minors


def example_lines(rule: Rule) -> list[str]:
    """Both examples as one diff, less the lines of `EXAMPLE_BASE` that neither changes."""
    lines = [f"# on a target with {flow(rule.env)}"] if rule.env else []
    if (pair := examples(rule)) is None:
        return lines + [f"- {line}" for line in str(rule.bad or "").splitlines()]
    failing, passing = pair
    for name in failing | passing:
        before, after = failing.get(name, ...), passing.get(name, ...)
        if before != after:
            signed = (("-", before), ("+", after))
            lines += [f"{sign} {name}: {flow(value)}" for sign, value in signed if value is not ...]
        elif before != EXAMPLE_BASE.get(name, ...):
            lines.append(f"  {name}: {flow(before)}")
    return lines


def flow(value: Any) -> str:
    """A value as YAML on one line."""
    # Inside a list, a scalar gets no document end marker.
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6)[1:-2]


def _edited(values: Edit, edit: Edit) -> dict[str, Any]:
    return {name: value for name, value in {**values, **edit}.items() if value is not ...}
