"""A trainer's own version, and ignoring rules in a trainer's file."""

import pytest

from moeconf import Environment
from moeconf.checking import check
from moeconf.cli import main
from moeconf.trainers.common.tables import load_releases
from moeconf.trainers.swift.table import SWIFT
from moeconf.trainers.verl.table import VERL
from tests.readers.helpers import QWEN3_MOE, codes, write

ENGINE = "actor_rollout_ref.actor.megatron"
VERL_JOB = (
    "python3 -m verl.trainer.main_ppo --config-name=ppo_megatron_trainer "
    "actor_rollout_ref.actor.use_dynamic_bsz=True trainer.nnodes=1 trainer.n_gpus_per_node=8"
)
NO_BRIDGE = f"{VERL_JOB} {ENGINE}.use_mbridge=False"
SWIFT_JOB = "NPROC_PER_NODE=8 megatron sft --model a/b"
SLIME_JOB = (
    "python train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 --rollout-batch-size 32 "
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --micro-batch-size 1"
)


def report_of(folder, command, ignore=(), name="job.sh", **versions):
    env = Environment(versions=versions)
    return check(
        write(folder, command, name), env=env, model=QWEN3_MOE, ignore=frozenset(ignore)
    ).report


def found(report):
    return [f"{each.severity} {each.code}" for each in report.diagnostics]


@pytest.mark.parametrize(
    ("version", "findings"),
    [
        (None, ["warning VRL009"]),
        ("0.7", []),
        ("0.6.1", []),
        ("0.8.0", ["error VRL009"]),
        ("1.0", ["error VRL009"]),
    ],
)
def test_what_an_older_verl_allows_is_a_warning_unless_the_version_is_known(
    tmp_path, version, findings
):
    assert found(report_of(tmp_path, NO_BRIDGE, verl=version)) == findings


@pytest.mark.parametrize(
    ("version", "findings"), [("0.7.0", []), ("0.8.0.dev", []), ("0.10.0.dev", ["error VRL009"])]
)
def test_a_checkout_of_verl_gives_its_version(tmp_path, version, findings):
    write(tmp_path, f"{version}\n", "verl/version/version")
    assert found(report_of(tmp_path, NO_BRIDGE, name="examples/job.sh")) == findings


@pytest.mark.parametrize("release", load_releases(VERL.package))
def test_a_plain_job_is_complete_in_every_release_of_verl(tmp_path, release):
    report = report_of(
        tmp_path, f"{VERL_JOB} actor_rollout_ref.actor.use_kl_loss=True", verl=release
    )
    assert (report.errors, report.missing) == ([], {})


def test_the_text_none_that_verl_shipped_for_the_reference_is_no_error(tmp_path):
    added = "actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.ref.megatron."
    assert report_of(tmp_path, f"{VERL_JOB} {added}expert_tensor_parallel_size=None").ok


@pytest.mark.parametrize(
    ("command", "code", "early", "known"),
    [
        (
            f"{VERL_JOB} actor_rollout_ref.model.mtp.enable=True",
            "VRL010",
            {"verl": "0.3"},
            {"verl": "0.9"},
        ),
        (f"{SLIME_JOB} --balance-by-flops", "SLM005", {"slime": "0.1"}, {"slime": "0.3.1"}),
        (f"{SWIFT_JOB} --tp_comm_overlap true", "SWF006", {"ms_swift": "2.6"}, {"swift": "4.5"}),
    ],
)
def test_a_trainers_rule_binds_unless_ignored_or_its_version_is_not_modelled(
    tmp_path, command, code, early, known
):
    assert code in codes(report_of(tmp_path, command).errors)
    assert code in codes(report_of(tmp_path, command, **known).errors)
    report = report_of(tmp_path, command, **early)
    assert code in codes(report.warnings)
    assert not report.complete
    ignored = report_of(tmp_path, command, ignore=[code])
    assert (code in codes(ignored.diagnostics), codes(ignored.ignored)) == (False, [code])


def test_a_pin_counts_as_named_and_slime_passes_over_unknown_flags(tmp_path):
    experts = "--num-experts 8 --moe-ffn-hidden-size 64 --moe-router-topk 1 --disable-bias-linear"
    command = f"{SLIME_JOB} --swiglu {experts} --my-forks-flag --use-mpi"
    path = write(tmp_path, command, "job.sh")
    assert codes(check(path).report.errors) == ["RTR001"]
    report = check(path, ignore=frozenset(["RTR001"])).report
    assert (report.ok, report.complete, codes(report.ignored)) == (True, True, ["RTR001"])
    assert check(path, env=Environment(versions={"megatron-core": "0.12"})).report.ok


def test_an_error_of_type_in_a_trainers_file_cannot_be_ignored(tmp_path):
    command = f"{SWIFT_JOB} --micro_batch_size two"
    assert codes(report_of(tmp_path, command, ignore=["CFG002"]).errors) == ["CFG002"]


def test_options_are_judged_by_the_ms_swift_that_they_fit(tmp_path):
    command = f"{SWIFT_JOB} --save out --max_epochs 1"
    report = report_of(tmp_path, command)
    assert found(report) == ["warning SWF015"]
    assert report.values["cross_entropy_loss_fusion"] is False
    assert found(report_of(tmp_path, command, ms_swift="3.12")) == []
    assert found(report_of(tmp_path, command, ms_swift="4.5")) == ["error SWF001"] * 2


def test_train_type_alone_is_of_ms_swift_4_0(tmp_path):
    report = report_of(tmp_path, f"{SWIFT_JOB} --train_type lora")
    assert "4.0.4" in report.warnings[0].message
    assert (report.values["finetuning_type"], report.values["megatron_version"]) == ("lora", "0.18")


@pytest.mark.parametrize("release", list(load_releases(SWIFT.package))[::8])
def test_a_plain_job_passes_in_the_releases_of_ms_swift(tmp_path, release):
    assert report_of(tmp_path, SWIFT_JOB, ms_swift=release).errors == []


def test_ms_swift_takes_the_unambiguous_start_of_an_option(tmp_path):
    added = "--fp8_format e4m3 --fp8_param true --tuner_typ lora"
    report = report_of(tmp_path, f"{SWIFT_JOB} {added}")
    assert report.errors == []
    assert (report.values["fp8_param"], report.values["finetuning_type"]) == (True, "lora")


def test_a_verl_job_with_fsdp_keys_is_unrelated_even_with_unknown_words(tmp_path, capsys):
    command = (
        "# also runs with megatron\npython3 -m verl.trainer.main_ppo "
        "actor_rollout_ref.actor.fsdp_config.param_offload=True $(cat $MORE)"
    )
    assert main(["validate", "--skip-unrelated", str(write(tmp_path, command, "job.sh"))]) == 0
    assert "1 passed over" in capsys.readouterr().out
