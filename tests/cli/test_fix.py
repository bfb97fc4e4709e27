"""`validate --fix` and `--diff`."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.jobs import GOOD, LAUNCH, TP_3, TP_4

ROOT = Path(__file__).parents[2]
TWO_FAULTS = TP_3 + "bf16: true\nfp16: true\n"


def test_it_says_what_was_fixed_and_what_is_left(cli):
    status, out, _ = cli("validate job.yaml --fix", {"job.yaml": TWO_FAULTS})
    assert status == 1
    assert Path("job.yaml").read_text() == TWO_FAULTS.replace(": 3", ": 4")
    assert "fixed PAR002" in out
    assert "  fix: fp16: false\n  not applied: it changes the precision (fp16)\n" in out
    assert out.endswith("1 error fixed, 1 left\n")


def test_a_second_run_does_not_touch_the_file(cli):
    script = f"#!/bin/bash\nTP=3\n{LAUNCH} --tensor-model-parallel-size $TP\n# the end"
    assert cli("validate run.sh --fix", {"run.sh": script}).status == 0
    assert Path("run.sh").read_text() == script.replace("TP=3", "TP=4")
    inode = os.stat("run.sh").st_ino
    assert cli("validate run.sh --fix").out.endswith("0 errors fixed, 0 left\n")
    assert os.stat("run.sh").st_ino == inode


def test_a_warning_is_not_fixed(cli):
    text = GOOD + "fp8_margin: 2\n"
    assert "fix:" in cli("validate job.yaml --fix --strict", {"job.yaml": text}).out
    assert Path("job.yaml").read_text() == text


def test_diff_prints_only_a_patch_and_writes_nothing(cli):
    status, out, err = cli("validate job.yaml --diff", {"job.yaml": TP_3})
    assert (status, Path("job.yaml").read_text()) == (1, TP_3)
    assert out.startswith("--- job.yaml\n+++ job.yaml\n@@")
    assert out.endswith("size: 3  # per node\n+tensor_model_parallel_size: 4  # per node\n")
    assert "would fix PAR002" in err
    assert cli("validate job.yaml --diff", {"job.yaml": TP_4})[:2] == (0, "")


def test_json_lists_both_kinds(cli):
    entry = cli("validate job.yaml --fix --format json", {"job.yaml": TWO_FAULTS}).files["job.yaml"]
    assert [fixed["code"] for fixed in entry["fixed"]] == ["PAR002"]
    assert [found["code"] for found in entry["diagnostics"]] == ["NUM001"]
    assert [why["kind"] for why in entry["not_fixed"][0]["reasons"]] == ["changes_precision"]


def test_a_value_from_an_option_is_not_written(cli):
    result = cli("validate job.yaml --fix --set tensor_model_parallel_size=3", {"job.yaml": GOOD})
    assert "not applied: the value comes from --set" in result.out
    assert Path("job.yaml").read_text() == GOOD


def test_a_fix_suits_every_release_that_is_named(cli):
    assert cli("validate a.yaml --fix --megatron 0.17 --megatron 0.20", {"a.yaml": TP_3})[0] == 0
    assert Path("a.yaml").read_text() == TP_4


def test_a_parent_or_a_link_is_edited_only_if_it_is_named(cli):
    files = {"jobs/base.yaml": TP_3, "jobs/child.yaml": "defaults: [base]\n", "far.yaml": TP_3}
    cli("--version", files)
    os.symlink("../far.yaml", "jobs/link.yaml")
    out = cli("validate jobs --fix").out
    assert "another file builds on this one" in out
    assert "this is a link" in out
    assert Path("jobs/base.yaml").read_text() == Path("far.yaml").read_text() == TP_3
    assert Path("jobs/child.yaml").read_text().endswith("tensor_model_parallel_size: 4\n")
    assert cli("validate jobs jobs/base.yaml jobs/link.yaml --fix").status == 0
    assert Path("jobs/base.yaml").read_text() == Path("far.yaml").read_text() == TP_4


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_read_only_file_fails_with_a_message_and_the_others_are_fixed(cli, form):
    cli("--version", {"a.yaml": TP_3, "b.yaml": TP_3})
    os.chmod("a.yaml", 0o444)
    status, _, err = cli(f"validate a.yaml b.yaml --fix --format {form}")
    assert (status, err) == (1, "moeconf: a.yaml was left as it is: it is read-only\n")
    assert (Path("a.yaml").read_text(), Path("b.yaml").read_text()) == (TP_3, TP_4)


def test_a_write_that_the_system_cuts_short_leaves_the_old_file(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(TP_3)
    result = subprocess.run(
        [sys.executable, "-B", "-m", "moeconf", "validate", path, "--fix"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20)),
    )
    assert result.returncode == 1
    assert "was left as it is: its new text could not be written (File too large)" in result.stderr
    assert "0 errors fixed, 1 left" in result.stdout
    assert (path.read_text(), os.listdir(tmp_path)) == (TP_3, ["job.yaml"])


def test_an_interrupt_leaves_the_old_file(cli, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    status, _, err = cli("validate job.yaml --fix", {"job.yaml": TP_3})
    assert status == 130
    assert "interrupted; every file is whole" in err
    assert (Path("job.yaml").read_text(), os.listdir()) == (TP_3, ["job.yaml"])
