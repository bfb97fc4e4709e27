"""Findings about fields and choices that belong to another release."""

from collections.abc import Iterator, Mapping
from typing import Any

from moeconf.config.catalog import Catalog, declared, other_names
from moeconf.config.declare import Only
from moeconf.config.plain import plain, show
from moeconf.config.typecheck import Mismatch
from moeconf.config.versions import Minor, Span, closest
from moeconf.engine.job import Finding
from moeconf.rules.values import CHOICE_OF_ANOTHER_RELEASE, FIELD_OF_ANOTHER_RELEASE

_MOST_IDLE = 5
"""More fields than this that are given and off come from a dump, and share one finding."""


def foreign_fields(
    names: list[str], given: Mapping[Any, Any], catalog: Catalog, minor: Minor
) -> Iterator[tuple[Finding, list[str]]]:
    """Findings about fields that the release lacks, each with the fields that it puts in doubt."""
    idle = [name for name in names if _is(given[name], name, catalog.lacking[name])]
    if given.keys() >= catalog.defaults.keys():
        # `dataclasses.replace` and OmegaConf pass every attribute, whether it was set or not.
        names, idle = [name for name in names if name not in idle], []
    if len(idle) > _MOST_IDLE:
        names = [name for name in names if name not in idle]
        listed = f"{', '.join(idle[:_MOST_IDLE])} and {len(idle) - _MOST_IDLE} more"
        message = f"Megatron {minor} lacks {len(idle)} fields that are given and off: {listed}"
        yield Finding(FIELD_OF_ANOTHER_RELEASE.diagnostic(message, idle)), []
    for name in names:
        span = declared(name).span
        others = [other for other in other_names(name) if other in catalog.fields]
        if others and given[name] is None:
            continue  # an edit cannot remove a key, so the fix of a renamed field leaves it null
        message = f"Megatron {span.absence(name, minor)}"
        advice = f"Use {' and '.join(others)} in its place" if others else "Remove the key"
        hint = advice + _other_release(span, minor, given)
        fixes = [{name: None} | dict.fromkeys(others, given[name])] if others else []
        found = FIELD_OF_ANOTHER_RELEASE.diagnostic(message, [name], hint)
        yield Finding(found, fixes), [] if name in idle else others


def foreign_choice(name: str, value: Any, minor: Minor, given: Mapping[Any, Any]) -> Finding | None:
    """The finding about a value that the release refuses, if another release takes it."""
    try:
        value = declared(name).check(value)
    except Mismatch:
        return None
    for only in declared(name).all_of(Only):
        span = Span(only.since, only.until)
        for choice in value if isinstance(value, list) else [value]:
            if choice in only.choices and minor not in span:
                message = f"Megatron {span.absence(f'{show(choice)} for {name}', minor)}"
                renamed = only.formerly is not None and value == only.choices[0]
                advice = f"Use {only.formerly}" if renamed else "Choose another value"
                hint = advice + _other_release(span, minor, given)
                found = CHOICE_OF_ANOTHER_RELEASE.diagnostic(message, [name], hint)
                return Finding(found, [{name: only.formerly}] if renamed else [])
    return None


def _other_release(span: Span, minor: Minor, given: Mapping[Any, Any]) -> str:
    other = closest(span.minors, minor)
    if given.get("megatron_version") is not None:
        return f", or run the job on Megatron {other}."
    return f". If the job runs on {other}, pass --megatron {other} or set megatron_version."


def _is(value: Any, name: str, off: Any) -> bool:
    try:
        return bool(plain(declared(name).check(value)) == off)
    except Mismatch:
        return False
