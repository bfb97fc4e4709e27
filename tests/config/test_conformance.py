"""moeconf against the recorded verdicts of megatron-core 0.20.1."""

import re
from collections import Counter
from pathlib import Path

import pytest

import moeconf
from moeconf.engine import Job, Target, evaluate
from moeconf.releases import DEFAULT
from moeconf.rules import all_rules
from scripts.generate_reference import DOCS
from tests.config.corpus import BASE, CASES, ORACLE_TARGET, check, disagreements

WITHOUT_FIX = Path(__file__).parent / "conformance" / "without_fix.txt"
# Most cases are no jobs that could run, and launch rules are not under test here.
LAUNCH_ERRORS = frozenset(
    code
    for code, rule in all_rules().items()
    if rule.origin == "launch" and rule.severity == "error" and code != "DEP009"
)


@pytest.fixture(scope="module")
def judged():
    return [
        (case, check(case, ORACLE_TARGET if case.get("environment") else None, LAUNCH_ERRORS))
        for case in CASES
    ]


@pytest.mark.parametrize("kind", ["site", "derive", "crash", "random"])
def test_verdicts_fields_derived_values_and_warnings_agree(judged, kind):
    pairs = [(case, report) for case, report in judged if case["id"].startswith(kind)]
    assert pairs
    assert [
        (case["id"], why) for case, report in pairs for why in disagreements(case, report)
    ] == []


def test_breaking_one_of_megatrons_checks_gives_one_error(judged):
    counts = {
        case["id"]: len([found for found in report.errors if found.origin != "launch"])
        for case, report in judged
        if "fields" in case and "also" not in case
    }
    assert len(counts) == 396
    assert {name: count for name, count in counts.items() if count != 1} == {}


def test_resolving_is_a_fixed_point(judged):
    accepted = [(case, report) for case, report in judged if report.ok]
    stricter = [
        case["id"] for case, report in judged if case["verdict"] == "accept" and not report.ok
    ]
    assert stricter == ["derive/19", "random/498", "random/1132"]  # each for DEP009
    for case, report in accepted:
        again = check(case | {"config": report.config.to_dict()}, ignore=frozenset(all_rules()))
        assert again.config == report.config, case["id"]
        assert again.values == report.values == report.config.to_dict(), case["id"]


def test_every_fix_clears_its_finding_and_adds_no_error(judged):
    without_fix = []
    for case, report in judged:
        for found in report.errors if "fields" in case else ():
            if found.fix:
                edited = case | {"config": case["config"] | found.fix}
                after = check(
                    edited, ORACLE_TARGET if "environment" in case else None, LAUNCH_ERRORS
                )
                others = {other.code for other in report.errors if other is not found}
                assert {error.code for error in after.errors} <= others, case["id"]
            else:
                without_fix.append(f"{case['id']} {found.code}")
    assert without_fix == WITHOUT_FIX.read_text().splitlines()


def test_what_an_earlier_megatron_refused_is_an_error_there_alone(judged):
    lifted = [(case, report) for case, report in judged if case.get("snapshot_verdict") == "reject"]
    assert lifted
    for case, report in lifted:
        assert report.ok
        earlier = check(case, moeconf.Environment(versions={"megatron-core": "0.19"}))
        assert any("came in 0.20" in found.message for found in earlier.errors)


def test_the_docs_list_every_launch_error_on_what_megatron_accepts():
    accepted = [check(case) for case in CASES if case["verdict"] == "accept"]
    refused = [{found.code for found in report.errors} for report in accepted if not report.ok]
    page = (DOCS / "megatron-differences.md").read_text("utf-8")
    listed = re.findall(r"(?m)^\| ([A-Z]{3}[0-9]{3}) \| ([0-9]+) \|", page)
    assert {code: int(n) for code, n in listed} == Counter(c for codes in refused for c in codes)
    assert f"{len(refused)} of the {len(accepted):,}" in page


def test_an_unreadable_value_draws_no_finding_but_its_own():
    def codes(case, edit):
        cls, given = getattr(moeconf, case["class"]), case["config"] | edit
        return {
            found.diagnostic.code for found in evaluate(Job(cls, given), DEFAULT, Target()).findings
        }

    for case in CASES:
        if case["id"].endswith("/twin"):
            before = codes(case, {})
            for name in case["config"].keys() - BASE.keys():
                added = codes(case, {name: {1: object()}}) - before
                assert all(code.startswith("CFG") for code in added), (case["id"], name)
