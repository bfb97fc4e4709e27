"""What `validate` and `explain` make of the estimate."""

import io
import json
import sys
from pathlib import Path

import pytest
import yaml

from moeconf import ConfigError, Environment, MoEConfig, explain, validate
from moeconf.cli import main
from moeconf.config.subject import Subject
from moeconf.engine import Job, Target, evaluate
from moeconf.model.memory import PARTS, estimate
from moeconf.releases import release

MIXTRAL = Path(__file__).parents[2] / "configs/mixtral-8x7b.yaml"
H100S = Environment(32, "h100")
LONG = {"seq_length": 8192}


def warning(overrides, env=H100S, job=MIXTRAL):
    report = validate(job, env=env, overrides=overrides)
    assert report.errors == []
    return next((found for found in report.warnings if found.code == "MEM501"), None)


def memory(overrides, env=H100S, job=MIXTRAL):
    return explain(job, env=env, overrides=overrides)["memory"]


def test_the_function_returns_what_the_command_prints(capsys):
    assert main(["explain", str(MIXTRAL), "--gpus=32", "--device=h100", "--format=json"]) == 0
    assert json.loads(capsys.readouterr().out) == explain(MIXTRAL, env=H100S)
    with pytest.raises(ConfigError, match="PAR501"):
        explain(MIXTRAL, env=Environment(gpus=7))


def test_parts_and_terms_add_up():
    found = memory({})
    assert [stage["stage"] for stage in found["stages"]] == [0, 1, 2, 3]
    assert all(stage["peak"] == sum(map(stage.get, PARTS)) for stage in found["stages"])
    assert sum(term["bytes"] for term in found["terms"]) == pytest.approx(found["peak"], abs=50)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_distributed_optimizer": False},
        {"grad_reduce_in_bf16": True},
        {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5},
        {"finetuning_type": "lora"},
    ],
)
def test_both_commands_use_one_number(settings):
    needed = memory(settings)["needed"] / 2**30
    for size, fits in ((needed + 0.01, True), (needed - 0.01, False)):
        env = Environment(32, "h100", memory_gib=size)
        assert memory(settings, env)["fits"] is fits
        assert (warning(settings, env) is None) is fits


def test_the_fix_clears_the_warning():
    assert warning(LONG | warning(LONG).fix) is None


def test_no_verdict_rests_on_what_is_not_modelled():
    frozen = LONG | {"finetuning_type": "freeze"}
    assert warning(frozen) is None
    assert memory(frozen)["unmodelled"] == ["which weights are frozen"]
    assert memory(frozen)["fits"] is None


def test_a_lower_bound_can_say_no_but_not_yes():
    unsized = {"seq_length": None}
    assert memory(unsized)["peak_leaves_out"] == ["activations"]
    assert memory(unsized)["fits"] is None
    assert memory(unsized, Environment(32, "a10"))["fits"] is False


def test_each_change_is_valid_and_saves_what_it_says():
    before = memory(LONG)
    assert len(before["advice"]) >= 3
    for change in before["advice"]:
        after = memory(LONG | change["overrides"])
        assert (before["peak"] - after["peak"], after["fits"]) == (change["saves"], change["fits"])
    assert memory({})["advice"] == []


def test_changes_are_combined_where_none_is_enough():
    small = Environment(32, "a10")
    (together,) = (change for change in memory(LONG, small)["advice"] if change["fits"])
    assert {"optimizer_cpu_offload", "recompute_granularity"} <= together["overrides"].keys()
    assert warning(LONG | together["overrides"], small) is None


def test_advice_for_a_pipe_is_in_its_own_words(monkeypatch, capsys):
    flags = """--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 --bf16
        --max-position-embeddings 4096 --micro-batch-size 2 --vocab-size 32000"""
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(flags.encode())))
    assert main(["explain", "-", "--gpus=8", "--device=h100"]) == 0
    assert "--use-distributed-optimizer" in capsys.readouterr().out


def test_imbalance_is_the_last_load_that_fits():
    found = memory({})
    job = Subject.resolved(validate(MIXTRAL).config.to_dict(), H100S)
    most = found["imbalance"]["fits_up_to"]
    assert 1 < most < found["imbalance"]["worst"] == 4
    fitting, overflowing = (estimate(job, 32, load).needed for load in (most, most + 0.01))
    assert fitting <= found["device_bytes"] < overflowing


def test_a_setting_left_to_the_trainer_does_not_silence_the_warning():
    def judged(values, left_open):
        job = Job(MoEConfig, {k: v for k, v in values.items() if k != left_open}, {left_open})
        return evaluate(job, release(None), Target(H100S))

    values = yaml.safe_load(MIXTRAL.read_text(encoding="utf-8"))
    (finding,) = judged(values | LONG, "global_batch_size").findings
    assert finding.diagnostic.code == "MEM501"
    assert "MEM501" in judged(values, "seq_length").unchecked["seq_length"]
