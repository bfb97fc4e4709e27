"""Configs that Megatron's constructor accepts and that later kill or spoil a job."""

import json
from pathlib import Path

import pytest

from moeconf import Environment, validate

LINES = Path(__file__).with_name("late_failures.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])


def check(case, edit=None, env_edit=None):
    env = Environment(**case.get("env", {}) | (env_edit or {}))
    return validate(case["config"] | (edit or {}), env=env)


def finding(case):
    (found,) = (d for d in check(case).diagnostics if d.origin != "megatron")
    return found


@each_case
def test_one_fault_gives_one_finding(case):
    found = finding(case)
    misspelt = found.origin == "schema"
    assert found.severity == ("error" if misspelt else case["expect"])
    assert set(found.fields) & set(case["fields"])


@each_case
def test_fixed_form_is_silent(case):
    assert check(case, case["fixed"]["config"], case["fixed"].get("env")).diagnostics == []


def test_errors_carry_fixes_that_work():
    for case in CASES:
        if case["expect"] == "error":
            fix = finding(case).fix
            assert fix, case["id"]
            assert check(case, fix).diagnostics == [], case["id"]


@each_case
def test_a_launch_finding_can_be_silenced(case):
    found = finding(case)
    silenced = check(case, {"ignored_rules": [found.code]}).diagnostics
    assert (found.code in [d.code for d in silenced]) == (found.origin == "schema")
