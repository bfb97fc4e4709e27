"""The `if` and `then` of each rule whose failures a schema can tell."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, get_args

from moeconf.config.subject import Scope
from moeconf.rules.declare import Rule
from moeconf.rules.reference import reason, sorted_rules, title
from moeconf.schema.cases import Case, Recording, holds_if_absent, record
from moeconf.schema.fields import Schema
from moeconf.schema.kinds import Kinds
from moeconf.schema.values import either, meeting


class _Term(NamedTuple):
    """A condition on one key."""

    name: str
    required: bool
    """A validator applies no defaults, so a key is required exactly where its default fails."""
    alternatives: tuple[str, ...]
    """Schemas, as JSON so that terms can be hashed."""


_Terms = list[_Term]


def exported_rules(kinds: Kinds) -> Iterator[tuple[Rule, Recording]]:
    """The errors that need no target, and of which at least the failing example is recorded."""
    for rule in sorted_rules():
        about_a_config = rule.scope in get_args(Scope) and not rule.env
        if rule.severity == "error" and about_a_config and (recording := record(rule, kinds)):
            yield rule, recording


def conditionals(rule: Rule, cases: list[Case], kinds: Kinds) -> Iterator[Schema]:
    """One for each key that the rule may be reported at."""
    by_culprit: dict[str, list[_Terms]] = defaultdict(list)
    for terms in (_terms(case, kinds) for case in cases):
        by_culprit[_culprit(rule, terms)].append(terms)
    for culprit, own in by_culprit.items():
        yield {
            "$comment": f"{rule.code} {title(rule)}",
            "if": _any_of(_merged(own)),
            # Unlike a `const` or a `not`, this puts the message on the key and offers no value.
            "then": {
                "properties": {culprit: False},
                "errorMessage": f"{rule.code}: {reason(rule)} {rule.hint}",
            },
        }


def _terms(case: Case, kinds: Kinds) -> _Terms:
    return [
        _Term(
            name,
            not holds_if_absent(kinds, name, wanted),
            (*map(json.dumps, meeting(name, kinds.of(name), wanted)),),
        )
        for name, wanted in case.items()
    ]


def _culprit(rule: Rule, terms: _Terms) -> str:
    """A key that such a file must have, at best one that the examples alter, or else set."""
    altered, example = rule.good or rule.fix or {}, rule.bad or {}
    return min(
        (term.name for term in terms if term.required),
        key=lambda name: (name not in altered, name not in rule.hint, name not in example),
    )


def _merged(cases: list[_Terms]) -> list[_Terms]:
    """Join the cases that differ in one key alone."""
    for name in dict.fromkeys(term.name for terms in cases for term in terms):
        alike: dict[tuple[frozenset[_Term], bool], list[_Terms]] = defaultdict(list)
        for terms in cases:
            others = frozenset(term for term in terms if term.name != name)
            alike[others, len(others) == len(terms)].append(terms)
        cases = [
            [_joined(name, group) if term.name == name else term for term in group[0]]
            for group in alike.values()
        ]
    return cases


def _joined(name: str, cases: list[_Terms]) -> _Term:
    own = [term for terms in cases for term in terms if term.name == name]
    alternatives = dict.fromkeys(schema for term in own for schema in term.alternatives)
    return _Term(name, all(term.required for term in own), tuple(alternatives))


def _any_of(cases: list[_Terms]) -> Schema:
    """The condition that some case holds, with what cases share stated once."""
    if not all(cases):
        return {}
    branches = []
    while cases:
        commonest, _ = Counter(term for terms in cases for term in terms).most_common(1)[0]
        group = [terms for terms in cases if commonest in terms]
        cases = [terms for terms in cases if commonest not in terms]
        shared = [term for term in group[0] if all(term in terms for terms in group)]
        rest = _any_of([[term for term in terms if term not in shared] for terms in group])
        branches.append(_all_of(shared) | rest)
    return either(branches)


def _all_of(terms: _Terms) -> Schema:
    required = [term.name for term in terms if term.required]
    properties = {
        name: either([*map(json.loads, alternatives)]) if alternatives else False
        for name, _, alternatives in terms
    }
    return ({"required": required} if required else {}) | {"properties": properties}
