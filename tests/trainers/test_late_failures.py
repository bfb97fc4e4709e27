"""Jobs rebuilt from public reports, in their trainers' own formats. The labels are model-labelled.

`clean` jobs ran. `tight` ones ran on a nearly full card, so they may get a warning.
"""

import json
from pathlib import Path

import pytest

from moeconf.cli import main
from tests.readers.helpers import write

LINES = Path(__file__).with_name("late_failures.jsonl").read_text().splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}
SEVERITIES = {"error": ("error",), "warning": ("error", "warning")}


@pytest.fixture
def findings(tmp_path, capsys):
    def findings(case, text):
        arguments = [str(write(tmp_path, text, case["filename"])), *case["args"]]
        if isinstance(case["model"], dict):
            arguments += ["--model", str(write(tmp_path, case["model"], "config.json"))]
        elif case["model"]:
            arguments += ["--model", case["model"].removesuffix(".json")]
        main(["validate", "--format", "json", *arguments])
        (result,) = json.loads(capsys.readouterr().out)["files"]
        return result["diagnostics"]

    return findings


def names(found, setting):
    text = json.dumps([found[part] for part in ("message", "hint", "fields", "fix")])
    return setting.replace("-", "_") in text.replace("-", "_")


@pytest.mark.parametrize("name", sorted(CASES))
def test_a_reported_job_gets_its_verdict(findings, name):
    case = CASES[name]
    found = findings(case, case["text"])
    if case["expect"] == "clean":
        assert found == []
    elif case["expect"] == "tight":
        assert [each for each in found if each["severity"] == "error"] == []
    else:
        fitting = [each for each in found if each["severity"] in SEVERITIES[case["expect"]]]
        assert any(names(each, setting) for each in fitting for setting in case["mentions"]), found
        if case["fixed_text"]:
            mended = findings(case, case["fixed_text"])
            assert [each for each in mended if each["severity"] == "error"] == []


def test_the_reshardable_format_alone_does_not_mend_a_resume_from_ep_1(findings):
    """That was the report's remedy. Megatron refuses it, so the fixed text saves with EP 2."""
    case = CASES["lm-resume-in-another-layout"]
    text = case["fixed_text"].replace(
        "expert-model-parallel-size 2", "expert-model-parallel-size 1"
    )
    assert [each["code"] for each in findings(case, text) if each["severity"] == "error"] == [
        "CKP046"
    ]
