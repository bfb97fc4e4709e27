"""Every registered rule: its declaration, and its failing and passing example."""

import re

import pytest

from moeconf import Environment, MoEConfig, validate
from moeconf.classes import class_for
from moeconf.classes.base import construct
from moeconf.config.catalog import OWNERS
from moeconf.engine import Job, Target
from moeconf.rules import all_rules
from moeconf.rules.launch.memory import MEMORY
from moeconf.rules.layer import Processes
from moeconf.rules.reference import examples

WITH_EXAMPLES = [rule for rule in all_rules().values() if examples(rule)]


def check(rule, values):
    if rule.code in MEMORY:  # it is judged for a whole file
        return validate(values, env=Environment(**rule.env))
    cls = MoEConfig if rule.scope == "moe" else class_for(values)
    views = {"layer": Processes()} if rule.scope == "layer" else {}
    return construct(Job(cls, values, views=views), Target(Environment(**rule.env or {})))


def test_declarations_are_complete():
    assert len({rule.name for rule in all_rules().values()}) == len(all_rules())
    for rule in all_rules().values():
        assert re.fullmatch("[A-Z]{3}[0-9]{3}", rule.code)
        assert rule.reason.strip(), rule.code
        assert rule.hint, rule.code
        assert set(rule.spoils) <= OWNERS.keys(), rule.code
        has_examples = isinstance(rule.bad, str) or (
            rule.bad is not None and (rule.good or rule.fix)
        )
        assert rule.check is None or has_examples, rule.code


@pytest.mark.parametrize("rule", WITH_EXAMPLES, ids=lambda rule: rule.code)
def test_the_rule_tells_its_examples_apart(rule):
    failing, passing = (check(rule, values) for values in examples(rule))
    own = [found for found in failing.diagnostics if found.code == rule.code]
    assert own, failing.diagnostics
    if rule.severity == "error":
        assert failing.errors == own
    assert all(found.fields for found in own)
    assert passing.errors == []
    assert rule.code not in [found.code for found in passing.diagnostics]
