"""`validate` on folders."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from moeconf.cli import progress
from tests.cli.jobs import GOOD, LAUNCH, TP_3
from tests.fixes.formats import MODEL

JOBS = {"a.yaml": GOOD, "jobs/b.sh": LAUNCH, "jobs/c.yml": TP_3, "train": f"#!/bin/sh\n{LAUNCH}"}
OTHERS = {
    "data/large.json": json.dumps({"megatron": "x" * 3_000_000}),
    "data/set.yaml": "name: wiki\nsplit: train\n",
    "install.sh": "pip install megatron-core\n",
    "models/llama/config.json": json.dumps(MODEL),
    "old.sh": "# größe\nls\n".encode("latin-1"),
}
UNSEEN = {
    ".git/a.yaml": TP_3,
    "env/pyvenv.cfg": "",
    "env/lib/a.yaml": TP_3,
    "node_modules/a.yaml": TP_3,
    "README.md": LAUNCH,
}


def test_a_folder_is_searched_for_jobs(cli):
    result = cli("validate . --format json", JOBS | OTHERS | UNSEEN)
    assert result.status == 1
    assert list(result.files) == list(JOBS)
    assert json.loads(result.out)["skipped"] == list(OTHERS)
    last_line = cli("validate .").out.splitlines()[-1]
    assert last_line == "4 files checked, 1 failed, 5 passed over as no Megatron config"


def test_a_job_that_cannot_be_read_is_not_passed_over(cli):
    files = {"a.yaml": TP_3 + "bf16: [", "b.sh": f"# größe\n{LAUNCH}".encode("latin-1")}
    assert cli("validate .", files).out.endswith("2 files checked, 2 failed\n")


def test_a_failing_launch_that_names_no_field_is_not_passed_over(cli):
    launch = "python train.py --actor-num-nodes 1 --rollout-batch-size 8 --num-layers 0\n"
    assert cli("validate .", {"a.sh": launch}).out.endswith("1 file checked, 1 failed\n")


def test_a_script_without_a_launch_fails_only_if_it_seems_to_hide_a_job(cli):
    files = {
        "setup.sh": "source $CONDA/env.sh\npip install ./Megatron-LM\n",
        "train.sh": f"exit 1\n{LAUNCH}",
    }
    assert list(cli("validate . --format json", files).files) == ["train.sh"]


def test_a_parent_need_not_be_whole_and_its_child_is_a_job(cli):
    files = {"base.yaml": "tensor_model_parallel_size: 3", "alone.yaml": "context_parallel_size: 1"}
    files |= {"job.yaml": f"defaults: [base]\n{GOOD}", "rerun.yaml": "defaults: [job]"}
    assert list(cli("validate . --format json", files).files) == [
        "alone.yaml",
        "job.yaml",
        "rerun.yaml",
    ]


def test_a_parent_without_a_layout_need_not_fit(cli):
    model = "num_layers: 32\nhidden_size: 8192\nnum_attention_heads: 64\nbf16: true\n"
    job = "defaults: [base]\ntensor_model_parallel_size: 8\n"
    files = {"base.yaml": model, "alone.yaml": model, "job.yaml": job}
    checked = cli("validate . --gpus 8 --device h100 --format json", files).files
    assert {name: entry["ok"] for name, entry in checked.items()} == {
        "alone.yaml": False,
        "job.yaml": True,
    }


def test_a_file_that_is_named_or_has_a_comment_is_not_passed_over(cli):
    files = {"a.yaml": "name: wiki\n", "b.yaml": "# moeconf: --gpus 8\nname: wiki\n"}
    assert cli("validate . a.yaml", files).out.endswith("2 files checked, 2 failed\n")


def test_each_file_is_checked_once_and_links_make_no_loop(cli):
    cli("--version", {"jobs/b.yaml": GOOD})
    os.symlink("b.yaml", "jobs/a.yaml")
    os.symlink("..", "jobs/up")
    assert list(cli("validate . jobs --format json").files) == ["jobs/b.yaml"]


def test_a_folder_without_anything_to_check_fails(cli):
    status, out, _ = cli("validate docs", {"docs/a.md": ""})
    assert status == 1
    assert "the folder docs has no script, YAML or JSON file" in out


def test_a_models_folder_is_its_config_and_any_jobs_beside_it(cli):
    files = {"model/config.json": json.dumps(MODEL), "model/tokenizer.json": "{"}
    assert list(cli("validate model --format json", files).files) == ["model/config.json"]
    result = cli("validate model --format json", {"model/run.sh": LAUNCH})
    assert list(result.files) == ["model/config.json", "model/run.sh"]


def test_the_project_excludes_files(cli):
    files = JOBS | {"moeconf.toml": 'exclude = ["jobs", "/train"]'}
    assert list(cli("validate . --format json", files).files) == ["a.yaml"]
    assert list(cli("validate jobs/b.sh --format json").files) == ["jobs/b.sh"]


def test_quiet_prints_only_findings(cli):
    assert cli("validate . --quiet", {"a.yaml": GOOD}) == (0, "", "")
    assert "partial" in cli("validate . --quiet --require-complete").out
    out = cli("validate . --quiet", {"b.yaml": TP_3}).out
    assert out.startswith("b.yaml:")
    assert "a.yaml" not in out
    assert "failed" not in out


@pytest.mark.parametrize("is_a_terminal", [True, False])
def test_progress_is_shown_on_a_terminal_and_cleared(cli, monkeypatch, is_a_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_a_terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    err = cli("validate .", {"a.yaml": GOOD, "b.yaml": GOOD}).err
    shown = ["", "1 of 2: a.yaml", "", "2 of 2: b.yaml", ""] if is_a_terminal else [""]
    assert err.split("\r\x1b[K") == shown


def test_the_pre_commit_hook_takes_scripts(cli):
    [hook] = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    files = JOBS | OTHERS | {".github/ci.yml": "name: megatron"}
    names = [n for n in files if re.search(hook["files"], n) and not re.search(hook["exclude"], n)]
    out = cli(f"{hook['entry'].removeprefix('moeconf')} {' '.join(names)}", files).out
    assert out.endswith("3 files checked, 1 failed, 3 passed over as no Megatron config\n")
