import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moeconf.cli import main
from moeconf_kernels import trial
from moeconf_kernels.layer.accuracy import expert_errors
from tests.layer import cases
from tests.layer.cases import make_batch, make_layer
from tests.layer.worlds import LOOPBACK

ROOT = Path(__file__).parents[2]
TINY = str(ROOT / "configs" / "tiny.yaml")
QUICK = ["--device", "cpu", "--steps", "3", "--tokens", "32"]


def settings(**values):
    return [word for name, value in values.items() for word in ("--set", f"{name}={value}")]


def losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+ +loss (\S+)", output, re.MULTILINE)]


def assert_learns(output):
    found = losses(output)
    assert len(found) == 4
    assert found == sorted(found, reverse=True)
    assert found[-1] < 0.8 * found[0]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_each_model_learns_in_bfloat16_when_shrunk(path, capsys):
    assert main(["run", str(path), *QUICK, *settings(hidden_size=128, moe_ffn_hidden_size=16)]) == 0
    output = capsys.readouterr().out
    assert_learns(output)
    for words in "bfloat16 parameters", "backend     torch", "step time", "TFLOP/s":
        assert words in output
    assert 0 < float(re.search(r"error +output (\S+),", output)[1]) < 2e-2
    assert bool(re.search(r"expert_model_parallel_size: \d+ -> 1", output)) == (path.stem != "tiny")


@pytest.mark.triton
def test_a_misspelt_kernel_family_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv("MOECONF_KERNELS", "fast")
    assert main(["run", TINY, *settings(moe_backend="triton")]) == 1
    assert "moeconf run: MOECONF_KERNELS must be 'auto' or 'portable'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "edit",
    [
        {"bf16": "false", "fp16": "true", "params_dtype": "float16"},
        {"moe_num_hash_layers": 1, "hash_moe_vocab_size": 100},
        {"moe_token_dispatcher_type": "flex", "expert_model_parallel_size": 2},
        {"moe_latent_size": 32, "perform_initialization": "false"},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_other_layers_learn(edit, capsys):
    assert main(["run", TINY, *QUICK, *settings(**edit)]) == 0
    assert_learns(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (settings(moe_router_topk=0), "moe_router_topk"),
        (settings(fp8="hybrid"), "fix: fp8=None"),
        (settings(hidden_size=2**20, moe_ffn_hidden_size=2**20), "GiB, and the machine has"),
        (["--device", "npu"], "no npu device here"),
    ],
)
def test_what_cannot_run_says_why(arguments, message, capsys):
    assert main(["run", TINY, *QUICK, *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_loss_that_does_not_fall_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(trial, "_AIMED_FALL", 0)
    assert main(["run", TINY, *QUICK]) == 1
    assert "did not fall" in capsys.readouterr().err


def test_without_torch_it_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["run", TINY]) == 1
    assert "[kernels]" in capsys.readouterr().err


def test_the_error_report_sees_a_wrong_backend():
    layer, x = make_layer(cases.FEATURES["gpt-oss"], cases.CAPACITY), make_batch()[0].flatten(0, 1)
    routing = layer.router(x)
    assert max(expert_errors(layer.experts, x, *routing).values()) < 1e-6
    right = layer.experts.op
    layer.experts.op = lambda *args, **kwargs: 1.25 * right(*args, **kwargs)
    errors = expert_errors(layer.experts, x, *routing)
    assert len(errors) == 7
    torch.testing.assert_close(list(errors.values()), [0.25] * 7, atol=1e-5, rtol=0)


def test_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = ["-m", "moeconf", "run", TINY, *QUICK, *settings(expert_model_parallel_size=8)]
    done = subprocess.run(
        [*launcher, *meeting, *command],
        cwd=ROOT,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("expert_model_parallel_size: 8 -> 2") == 1
    assert_learns(done.stdout)


def test_a_run_leaves_the_collector_free_to_take_triton_apart(monkeypatch):
    frozen = []
    monkeypatch.setattr("gc.freeze", lambda: frozen.append(sys.argv[1]))
    monkeypatch.setattr("atexit.register", lambda function: function)
    for words in ["run", TINY, *QUICK], ["validate", TINY]:
        monkeypatch.setattr(sys, "argv", ["moeconf", *words])
        assert main() == 0
    assert frozen == ["validate"]
