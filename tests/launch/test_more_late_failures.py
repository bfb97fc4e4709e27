"""Late failures outside the transformer config, as configs or command lines, and false alarms."""

import json
from pathlib import Path

import pytest

from moeconf import Environment, validate

LINES = Path(__file__).with_name("more_late_failures.jsonl").read_text("utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]


def cases(*verdicts):
    chosen = [case for case in CASES if case["expect"] in verdicts]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


@pytest.fixture
def findings(case, tmp_path):
    def check(fixed=False, overrides=None):
        if "text" in case:
            source = tmp_path / "command.txt"
            source.write_text(case["fixed_text" if fixed else "text"], encoding="utf-8")
        else:
            source = case["config"] | (case["fixed"] if fixed else {})
        return validate(source, env=Environment(**case["env"]), overrides=overrides).diagnostics

    return check


@cases("error", "warning")
def test_one_fault_gives_one_finding(case, findings):
    (found,) = findings()
    assert found.severity == case["expect"]
    assert set(found.fields) & set(case["fields"])


@cases("error", "warning")
def test_fixed_form_is_silent(findings):
    assert findings(fixed=True) == []


@cases("error", "warning")
def test_the_printed_fix_works(findings):
    (found,) = findings()
    assert found.fix
    assert findings(overrides=found.fix) == []


@cases("ok")
def test_false_alarm_is_silent(findings):
    assert findings() == []
