"""moeconf against the recorded verdicts of each release of megatron-core."""

import pytest

import moeconf
from moeconf.classes.export import plain_values
from moeconf.config.versions import MINORS
from moeconf.engine import Job, Target, evaluate
from moeconf.releases import release
from moeconf.rules import CONFIG, rules_in
from tests.config.corpus import disagreements, environment, recorded

# These cases are no jobs that could run, and launch rules are not under test here.
LAUNCH_RULES = frozenset(rule.code for rule in rules_in(CONFIG) if rule.origin == "launch")


def report_on(case, minor):
    target = Target(environment(case["target"], minor), LAUNCH_RULES)
    job = Job(getattr(moeconf, case["class"]), case["config"])
    findings, values, _ = evaluate(job, release(minor), target)
    return moeconf.Report([found.diagnostic for found in findings], None, plain_values(values))


@pytest.fixture(scope="module", params=MINORS)
def judged(request):
    minor = request.param
    return minor, [(case, report_on(case, minor)) for case in recorded(minor)]


def test_verdicts_derived_values_and_warnings_agree(judged):
    _, pairs = judged
    assert len(pairs) > 250
    assert [(case, why) for case, report in pairs for why in disagreements(case, report)] == []


def test_the_cases_reach_every_rule_that_has_a_range(judged):
    minor, pairs = judged
    ranged = {
        rule.code
        for rule in rules_in(CONFIG)
        if rule.origin == "megatron" and rule.span and minor in rule.span
    }
    assert ranged
    assert ranged - {found.code for _, report in pairs for found in report.diagnostics} == set()
