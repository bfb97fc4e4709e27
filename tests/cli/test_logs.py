"""The commands on a log that ends in a failure."""

import io
import json
import os
import threading
from pathlib import Path

import pytest

from tests.logs.helpers import GRID, NO_MEMORY, steps, table, traceback

BAD_GRID = "\n".join(table(num_experts=16, expert_model_parallel_size=16) + traceback(GRID))
OUT_OF_MEMORY = "\n".join(table() + traceback(NO_MEMORY))
LARGE = ("\n".join(steps(30_000)) + "\n" + BAD_GRID).encode()


def test_the_exception_and_the_row_are_shown(cli):
    result = cli("validate job.log", {"job.log": BAD_GRID})
    assert result.status == 1
    assert f"| {GRID[:60]}" in result.out
    assert "|   expert_model_parallel_size ..." in result.out
    assert "fix: --expert-model-parallel-size" in result.out


def test_standard_input_is_scanned_once_for_all_releases(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LARGE)))
    files = json.loads(cli("validate - --megatron 0.19 --megatron 0.20 --format json").out)["files"]
    lines = [each["diagnostics"][0]["location"]["line"] for each in files]
    assert lines == [LARGE.count(b"\n") + 1] * 2


def test_a_named_pipe(cli):
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_bytes, args=[LARGE], daemon=True)
    writer.start()
    assert "PAR502 explains it" in cli("validate pipe").out
    writer.join()


@pytest.mark.parametrize("log", [BAD_GRID, "\n".join(traceback(GRID))], ids=["job", "no job"])
@pytest.mark.parametrize("option", ["--fix", "--diff", "--skip-unrelated", "--ignore LOG001"])
def test_nothing_edits_a_log_or_makes_it_pass(option, log, cli):
    assert cli(f"validate job.log {option}", {"job.log": log}).status == 1
    assert Path("job.log").read_text() == log


def test_a_folders_logs_are_left_alone(cli):
    files = {"logs/job.log": BAD_GRID, "logs/slurm-7.out": BAD_GRID, "logs/stdout": BAD_GRID}
    files["job.yaml"] = "num_layers: 8\nhidden_size: 1024\nnum_attention_heads: 16\n"
    assert "1 file checked, 0 failed" in cli("validate .", files).out


def test_explain_and_diff_work_on_a_failed_job(cli):
    files = {"a.log": OUT_OF_MEMORY, "b.log": "\n".join(table(seed=7, num_layers=12))}
    explained = cli("explain a.log --format json", files)
    assert (explained.status, json.loads(explained.out)["memory"]["verdict"]) == (0, "fits")
    compared = cli("diff a.log b.log")
    assert (compared.status, "num_layers" in compared.out) == (0, True)
