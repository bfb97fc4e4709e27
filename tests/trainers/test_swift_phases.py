"""The memory of a whole ms-swift job, its engine, and ms-swift's own options in --set."""

import pytest

from moeconf import Environment
from moeconf.checking import check
from moeconf.trainers.swift import losses
from tests.readers.helpers import codes, pasted, write
from tests.trainers.losses import estimated_peak, measured_rows
from tests.trainers.test_slime_phases import finding, on_gpu, on_host, phases

JOB = """\
NPROC_PER_NODE=8 NNODES=4 megatron {} --model Qwen/Qwen3-30B-A3B --expert_model_parallel_size 8 \\
  --micro_batch_size 1 --global_batch_size 256 --max_length 2048 --moe_permute_fusion true \\
  --recompute_granularity full --recompute_method uniform --recompute_num_layers 1"""
DPO = "rlhf --rlhf_type dpo"
SERVER = "rlhf --rlhf_type grpo --vllm_mode server"
COLOCATED = (
    "rlhf --rlhf_type grpo --vllm_mode colocate --vllm_tensor_parallel_size 8 "
    "--vllm_gpu_memory_utilization 0.6"
)
OFFLOADED = "--sleep_level 1 --offload_model true --offload_optimizer true"
RAY = """\
rlhf_type: grpo
model: Qwen/Qwen3-8B
global_batch_size: 64
max_length: 1024
recompute_granularity: none
colocate_groups: [[train, rollout]]
train: {gpus: 8, tensor_model_parallel_size: 2}
rollout:
  gpus: 8
  vllm_tensor_parallel_size: 2
  vllm_gpu_memory_utilization: 0.6
"""
LOGIT = 2048 * 151936


@pytest.fixture
def job(tmp_path):
    def checked(command, more="", *, overrides=None, **env):
        path = write(tmp_path, f"{JOB.format(command)} {more}\n", "train.sh")
        return check(path, env=Environment(**{"device": "h100", **env}), overrides=overrides)

    return checked


def logits(checked):
    return on_gpu(checked).get("logits", 0)


@pytest.mark.parametrize("row", measured_rows("swift"))
def test_the_loss_is_as_measured(row):
    is_split = row["settings"]["tensor_model_parallel_size"] > 1
    loss = losses.scoring_loss(is_split)
    if row["trains"]:
        loss = losses.grpo_loss(is_split, "log_entropy" in row["settings"])
    assert estimated_peak(loss, row) == pytest.approx(row["peak_bytes"], rel=0.02)


@pytest.mark.parametrize(
    ("command", "further"),
    [
        ("sft", set()),
        ("rlhf --rlhf_type rm", set()),
        (DPO, {"reference"}),
        ("rlhf --rlhf_type kto", {"reference"}),
        (SERVER, {"rollout", "weight_sync", "reference", "log_probs"}),
        (f"{SERVER} --beta 0", {"rollout", "weight_sync", "log_probs"}),
    ],
)
def test_a_job_has_the_phases_that_it_runs(job, command, further):
    checked = job(command)
    assert phases(checked).keys() == {"train", "save"} | further
    assert (checked.sizing().verdict, checked.report.diagnostics) == ("fits", [])


def test_dpo_has_pairs_and_a_resident_reference_model(job):
    dpo = on_gpu(job(DPO))
    assert dpo["logits"] == 2 * logits(job("sft"))
    assert dpo["reference: routed experts"] > 0
    assert "reference: routed experts" not in on_gpu(job(DPO, "--tuner_type lora"))


def test_a_pack_holds_pairs_and_a_longer_pair_gets_its_own(job):
    assert logits(job(DPO, "--packing true --packing_length 8192")) == 4 * logits(job("sft"))
    assert logits(job(DPO, "--packing true")) == 2 * logits(job("sft"))


def test_only_packed_samples_are_certain(job):
    long = "--max_length 131072"
    assert finding(job("sft", long), "MEM501").severity == "warning"
    assert finding(job("sft", f"{long} --packing true"), "MEM501").severity == "error"


def test_a_reward_model_has_pairs_and_no_logits(job):
    reward = on_gpu(job("rlhf --rlhf_type rm"))
    assert "logits" not in reward
    assert reward["layer inputs"] == 2 * on_gpu(job("sft"))["layer inputs"]


def test_the_completion_comes_on_top_of_the_prompt_as_far_as_the_engine_goes(job):
    longer = "--max_completion_length 6144"
    assert logits(job(SERVER, longer)) == 12 * 4 * LOGIT
    checked = job(COLOCATED, f"{OFFLOADED} {longer} --vllm_max_model_len 4096")
    assert logits(checked) == 12 * 2 * LOGIT
    assert codes(checked.report.diagnostics) == ["ROL505"]


def test_what_stays_on_the_gpu_under_each_offload_setting(job):
    assert "engine's cache" in on_gpu(job(COLOCATED))
    assert "engine's cache" not in on_gpu(job(COLOCATED, "--sleep_level 1"))
    state = {"gradient buffers", "reference: routed experts"}
    assert state <= on_gpu(job(COLOCATED, "--offload_optimizer true"), "rollout").keys()
    offloaded = job(COLOCATED, OFFLOADED)
    assert not state & on_gpu(offloaded, "rollout").keys()
    assert state <= on_gpu(offloaded, "weight_sync").keys()
    assert {"offloaded weights", "offloaded optimizer", "engine's weights"} <= on_host(
        offloaded
    ).keys()
    assert offloaded.sizing().verdict == "fits"


def test_the_fix_is_in_ms_swifts_own_options(job):
    checked = job(COLOCATED)
    fix = finding(checked, "MEM501").fix
    assert job(COLOCATED, " ".join(pasted(checked, fix))).sizing().verdict == "fits"


def test_a_teacher_is_sized_by_its_own_config(job):
    gkd = "rlhf --rlhf_type gkd --lmbda 0 --gkd_logits_topk 64"
    held = on_gpu(job(gkd, "--teacher_model Qwen/Qwen3-4B"))
    teacher = sum(size for name, size in held.items() if name.startswith("teacher"))
    assert teacher == pytest.approx(2 * 4.02e9, rel=0.01)
    offloaded = job(gkd, "--teacher_model Qwen/Qwen3-4B --offload_teacher_model true")
    assert not any(name.startswith("teacher") for name in on_gpu(offloaded))
    assert job(gkd, "--teacher_model /models/ours").sizing().verdict is None


def test_the_teachers_full_logits_leave_no_upper_bound(job):
    checked = job("rlhf --rlhf_type gkd --lmbda 0 --teacher_model Qwen/Qwen3-4B")
    assert (checked.sizing().verdict, checked.report.complete) == (None, False)


def test_a_vision_tower_has_state_only_if_it_trains(job):
    model = "--model Qwen/Qwen3-VL-30B-A3B-Instruct"
    frozen = on_gpu(job("sft", model))["vision tower"]
    assert on_gpu(job("sft", f"{model} --freeze_vit false"))["vision tower"] > 3 * frozen
    assert "vision tower" not in on_gpu(job("sft", f"{model} --language_model_only true"))


def test_on_ray_the_engine_has_a_group_of_its_own(tmp_path):
    checked = check(write(tmp_path, RAY), env=Environment(device="h100"))
    assert checked.sizing().verdict == "fits"
    assert "gradient buffers" not in on_gpu(checked, "rollout")
    wide = check(write(tmp_path, RAY.replace("size: 2\n", "size: 16\n")))
    found = finding(wide, "ROL501")
    assert pasted(wide, found.fix) == ["rollout:", "  vllm_tensor_parallel_size: 8"]


@pytest.mark.parametrize("key", ["max_completion_length", "max-completion-length"])
def test_set_takes_ms_swifts_own_options(job, key):
    checked = job(SERVER, overrides={key: 2048, "lr": 1e-6})
    assert checked.report.diagnostics == []
    assert logits(checked) == 12 * 2 * LOGIT
    assert pasted(checked, {"max_completion_length": 8}) == [f"--set {key}=8"]
    assert codes(job(SERVER, overrides={"sleep_level": 3}).report.errors) == ["SWF002"]


@pytest.mark.parametrize(
    ("more", "code", "severity", "hint"),
    [
        ("--lr_warmup_fracton 0.1", "SWF001", "error", "lr_warmup_fraction"),
        ("--max_lenght 8 --ignore_args_error true", "SWF003", "warning", "max_length"),
        ("--use_our_kernels true", "SWF016", "warning", "Remove"),
    ],
)
def test_options_that_ms_swift_lacks(job, more, code, severity, hint):
    (found,) = job("sft", more, device=None).report.diagnostics
    assert (found.code, found.severity) == (code, severity)
    assert hint in found.hint


@pytest.mark.parametrize("more", ["--vllm_gpu_memory_utilization 90", "--max_completion_length 0"])
def test_a_number_out_of_range_is_an_error(job, more):
    assert codes(job(COLOCATED, more).report.errors) == ["SWF002"]
