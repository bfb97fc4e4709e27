"""The memory of a whole slime job, its engine, and slime's own flags in --set."""

import pytest

from moeconf import Environment
from moeconf.checking import check
from moeconf.model.memory import GIB
from moeconf.trainers.slime import losses, table
from moeconf.trainers.slime.view import SlimeView
from tests.readers.helpers import codes, pasted, write
from tests.trainers.losses import estimated_peak, measured_rows

JOB = """\
python3 train.py --actor-num-nodes 1 --hf-checkpoint /models/Qwen3-30B-A3B --ref-load /r \\
  --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32 \\
  --kv-channels 128 --group-query-attention --num-query-groups 4 --swiglu --disable-bias-linear \\
  --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope \\
  --rotary-base 1000000 --untie-embeddings-and-output-weights --vocab-size 151936 \\
  --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-grouped-gemm \\
  --moe-router-dtype fp32 --attention-dropout 0 --hidden-dropout 0 --attention-backend flash \\
  --expert-model-parallel-size 8 --optimizer-cpu-offload --use-precision-aware-optimizer \\
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 \\
  --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256 \\
  --rollout-max-prompt-len 1024 --rollout-max-response-len 4096 \\
  --use-dynamic-batch-size --max-tokens-per-gpu 8192 --rollout-num-gpus-per-engine 8 \\
  --sglang-mem-fraction-static 0.7"""
APART = "--rollout-num-gpus 8"
LOGIT = 8192 * 151936


@pytest.fixture
def job(tmp_path):
    def checked(more="", *, place="--colocate", overrides=None, text=JOB, **env):
        path = write(tmp_path, f"{text} {place} {more}\n", "train.sh")
        return check(path, env=Environment(**{"device": "h100", **env}), overrides=overrides)

    return checked


def phases(checked):
    return {phase.name: phase for phase in checked.sizing().phases()}


def terms(listed):
    found = {}
    for term in (each for each in listed if each.size):
        found[term.name] = found.get(term.name, 0) + term.size
    return found


def on_gpu(checked, phase="train"):
    return terms(phases(checked)[phase].fullest.terms)


def on_host(checked):
    return terms(checked.sizing().host().terms)


def finding(checked, code):
    (found,) = (each for each in checked.report.diagnostics if each.code == code)
    return found


@pytest.mark.parametrize("row", measured_rows("slime"))
def test_the_loss_is_as_measured(row):
    defaults = {name: table.declared()[flag].default for flag, name in table.READ.items()}
    slime = SlimeView(defaults | row["settings"])
    loss = losses.training_loss(slime) if row["trains"] else losses.scoring_loss(slime)
    assert estimated_peak(loss, row) == pytest.approx(row["peak_bytes"], rel=0.02)


def test_the_usual_job_fits(job):
    checked = job()
    assert (checked.report.diagnostics, checked.report.complete) == ([], True)
    assert checked.sizing().verdict == "fits"


@pytest.mark.parametrize(
    ("more", "further"),
    [
        ("", set()),
        ("--use-kl-loss", {"reference"}),
        ("--num-steps-per-rollout 2 --global-batch-size 128", {"log_probs"}),
        ("--global-batch-size 128 --use-rollout-logprobs", set()),
        ("--advantage-estimator ppo", {"log_probs", "critic"}),
        ("--use-opd --opd-type megatron --opd-teacher-load /t", {"reference", "log_probs"}),
        ("--save /s --save-interval 20", {"save"}),
    ],
)
def test_a_job_has_the_phases_that_it_runs(job, more, further):
    assert phases(job(more)).keys() == {"rollout", "weight_sync", "train"} | further


def test_sft_has_no_engine_and_no_limit_on_its_samples(job):
    sft = "--debug-train-only --loss-type sft_loss --disable-compute-advantages-and-returns"
    checked = job(sft)
    assert phases(checked).keys() == {"train"}
    assert (checked.sizing().verdict, checked.report.complete) == (None, False)
    assert job(sft, overrides={"seq_length": 8192}).sizing().verdict == "fits"


@pytest.mark.parametrize(("more", "size"), [("", 8), ("--rollout-temperature 0.8", 12)])
def test_the_bytes_of_a_logit(job, more, size):
    assert on_gpu(job(more))["logits"] == size * LOGIT


def test_a_long_sample_runs_alone_so_the_budget_is_no_fix(job):
    checked = job("--rollout-max-response-len 65536")
    found = finding(checked, "MEM501")
    assert found.severity == "warning"
    assert "a sample of 66,560 tokens" in found.message
    assert "max_tokens_per_gpu" not in (found.fix or {})
    assert "max_tokens_per_gpu" not in found.hint
    assert on_gpu(checked)["logits"] == 8 * 66560 * 151936


def test_a_budget_above_the_samples_is_lowered(job):
    checked = job("--max-tokens-per-gpu 65536")
    fix = finding(checked, "MEM501").fix
    assert pasted(checked, fix) == [f"--max-tokens-per-gpu {fix['max_tokens_per_gpu']}"]
    assert job("--max-tokens-per-gpu 65536", overrides=fix).sizing().verdict == "fits"


def test_episodes_of_many_turns_are_bounded_only_by_a_context(job):
    turns = "--custom-generate-function-path agent.generate"
    assert job(turns).sizing().verdict is None
    for limit in ("--rollout-max-context-len", "--sglang-context-length"):
        assert on_gpu(job(f"{turns} {limit} 16384"))["logits"] == 2 * 8 * LOGIT


def test_what_stays_on_the_gpu_under_each_offload_setting(job):
    assert "gradient buffers" not in on_gpu(job(), "rollout")
    assert "gradient buffers" in on_gpu(job("--no-offload-train"), "rollout")
    assert "engine's cache" not in on_gpu(job())
    assert "engine's process" not in on_gpu(job(place=APART))
    checked = job("--no-offload-rollout")
    assert "engine's cache" in on_gpu(checked)
    assert pasted(checked, {"offload_rollout": True}) == [
        "--offload-rollout",
        "remove --no-offload-rollout",
    ]


def test_the_reference_model_takes_turns_on_the_gpu_and_stays_on_the_host(job):
    plain, with_reference = job(), job("--use-kl-loss")
    assert phases(with_reference)["train"].peak == phases(plain)["train"].peak
    host = on_host(with_reference)
    assert host["backup of the reference's weights"] == host["backup of the actor's weights"]
    assert "backup of the reference's weights" not in on_host(plain)


def test_a_critic_trains_while_the_actor_sleeps(job):
    checked = job("--advantage-estimator ppo")
    critic = on_gpu(checked, "critic")
    assert "critic: gradient buffers" in critic
    assert not {"gradient buffers", "logits"} & critic.keys()
    assert "critic: offloaded optimizer" in on_host(checked)


def test_cpu_adam_gets_an_allowance_on_the_host(job):
    peak = job().sizing().host().peak / GIB
    assert finding(job(host_memory=1.2 * peak), "MEM502").severity == "warning"
    assert job(host_memory=1.5 * peak).report.diagnostics == []


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--rollout-num-gpus-per-engine 16", ["ROL501"]),
        ("--rollout-num-gpus-per-engine 4 --sglang-expert-parallel-size 8", ["ROL503"]),
        ("--rollout-num-gpus-per-engine 4 --sglang-ep-size 8 --sglang-moe-a2a-backend deepep", []),
        ("--hf-checkpoint /models/Qwen3-30B-A3B-FP8", ["ROL504"]),
        ("--hf-checkpoint /models/Qwen3-30B-A3B-FP8 --sglang-ep-size 8", []),
        ("--sglang-context-length 4k", ["ROL505"]),
        ("--sglang-mem-fraction-static 0.05", ["MEM503"]),
        ("--rollout-num-gpus-per-engine 16 --debug-train-only", []),
    ],
)
def test_an_engine_that_does_not_start(job, more, expected):
    found = codes(job(more).report.diagnostics)
    assert [code for code in found if code.startswith(("ROL", "MEM"))] == expected


def test_a_checkpoint_that_is_not_found_may_be_quantized(job):
    small = "--sglang-mem-fraction-static 0.05"
    assert job(f"{small} --hf-checkpoint /models/ours").report.ok


@pytest.mark.parametrize("key", ["rollout-max-response-len", "rollout_max_response_len"])
def test_set_takes_slimes_own_flags(job, key):
    checked = job(overrides={key: 32768, "eps-clip": 0.3, "use_kl_loss": True})
    assert checked.report.values["seq_length"] == 33792
    assert "reference" in phases(checked)
    assert checked.report.ok
    assert pasted(checked, {"rollout_max_response_len": 8}) == [f"--set {key}=8"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"max-tokens-per-gpu": 512, "actor_num_nodes": 2}, []),
        ({"rollout_max_response_len": "long"}, ["SLM001"]),
        ({"colocate": "sometimes"}, ["SLM001"]),
        ({"sglang_dp_size": 2}, ["SLM015"]),
    ],
)
def test_set_is_checked_as_the_flag_is(job, overrides, expected):
    assert codes(job(overrides=overrides, device=None).report.errors) == expected


def test_set_turns_a_switch_off(job):
    for overrides in ({"offload_train": False}, {"no-offload-train": True}):
        assert "gradient buffers" in on_gpu(job(overrides=overrides), "rollout")


def test_a_file_of_settings_replaces_slimes_own_flags(job, tmp_path):
    path = write(tmp_path, "rollout_temperature: 0.7\nmax_turns: 3\n", "more.yaml")
    assert on_gpu(job(f"--custom-config-path {path}"))["logits"] == 12 * LOGIT


def test_an_unknown_value_matters_only_where_it_is_needed(job):
    share = '--sglang-mem-fraction-static "$(share)"'
    assert job(share, device=None).report.complete
    assert not job(share).report.complete
    assert not job('--sglang-ep-size "$(size)"', device=None).report.complete


@pytest.mark.parametrize(
    ("more", "code", "severity", "hint"),
    [
        ("--rollout-max-respone-len 8", "ARG001", "error", "--rollout-max-response-len"),
        ("--eps-clip-hihg 0.28", "SLM002", "warning", "--eps-clip-high"),
        ("--sglang-mem-fracton-static 0.5", "SLM002", "warning", "--sglang-mem-fraction-static"),
        ("--advantage-estimator grpoo", "SLM001", "error", "grpo"),
        ("--advantage-estimator rloo", "SLM017", "warning", "ignore"),
        ("--use-slime-router --qkv-format bshd", "SLM011", "warning", "Remove"),
    ],
)
def test_flags_and_choices_that_slime_lacks(job, more, code, severity, hint):
    (found,) = job(more, device=None).report.diagnostics
    assert (found.code, found.severity) == (code, severity)
    assert hint in found.hint


def test_asynchronous_training_needs_an_engine_apart(job):
    text = JOB.replace("train.py", "train_async.py")
    assert codes(job(text=text).report.errors) == ["SLM013"]
    assert job(text=text, place=APART).report.diagnostics == []


@pytest.mark.parametrize(
    "more",
    [
        "--sglang-mem-fraction-static nan",
        "--sglang-mem-fraction-static 70",
        "--sglang-context-length infk",
        "--rollout-num-gpus -8",
        "--update-weight-buffer-size " + "9" * 30,
    ],
)
def test_a_number_out_of_range_is_an_error(job, more):
    assert codes(job(more).report.errors) == ["SLM001"]
