import json

import pytest

from moeconf import Environment, validate
from moeconf.checking import check
from moeconf.cli import main
from moeconf.model.memory import GIB
from moeconf.model.phases.terms import largest_first
from tests.readers.helpers import codes, write
from tests.trainers.losses import estimated_peak, measured_rows
from tests.trainers.test_nemo_rl import FIELDS

CFG = "policy.megatron_cfg"
VLLM = "policy.generation.vllm_cfg"
MODEL = f"""\
  model_name: Qwen/Qwen3-30B-A3B
  precision: bfloat16
  train_global_batch_size: 64
  train_micro_batch_size: 1
  logprob_batch_size: 1
  max_total_sequence_length: 4096
  make_sequence_length_divisible_by: 2
  sequence_packing: {{enabled: false, train_mb_tokens: 8192, logprob_mb_tokens: 8192}}
  megatron_cfg:
    enabled: true
    activation_checkpointing: true
    defer_fp32_logits: false
    optimizer:
      optimizer: adam
      use_distributed_optimizer: true
      use_precision_aware_optimizer: true
      bf16: true
      fp16: false
    distributed_data_parallel_config: {{grad_reduce_in_fp32: false, overlap_grad_reduce: true}}
{FIELDS.replace("expert_model_parallel_size: 1", "expert_model_parallel_size: 8")}"""
GENERATION = """\
  generation:
    backend: vllm
    colocated: {enabled: true, resources: {gpus_per_node: 8, num_nodes: 2}}
    vllm_cfg:
      async_engine: false
      precision: bfloat16
      tensor_parallel_size: 4
      gpu_memory_utilization: 0.6
      max_model_len: ${policy.max_total_sequence_length}
loss_fn: {reference_policy_kl_penalty: 0.01, use_importance_sampling_correction: false}
"""
STEP = "{num_prompts_per_step: 8, num_generations_per_prompt: 8}"
START = f"cluster: {{num_nodes: 4, gpus_per_node: 8}}\npolicy:\n{MODEL}"
JOBS = {
    "sft": f"{START}sft: {{}}\n",
    "dpo": f"{START}dpo: {{}}\n",
    "rm": f"{START}rm: {{}}\n",
    "grpo": f"{START}{GENERATION}grpo: {STEP}\n",
    "ppo": f"{START}{GENERATION}ppo: {STEP}\nvalue:\n{MODEL}",
    "distillation": f"{START}{GENERATION}distillation: {STEP}\nteacher:\n{MODEL}",
}
APART = {"policy.generation.colocated.enabled": False}
PACKED = {"policy.sequence_packing.enabled": True}
LORA = {f"{CFG}.peft": {"enabled": True, "dim": 8}}


@pytest.fixture
def job(tmp_path):
    def checked(algorithm, overrides=None, **env):
        path = write(tmp_path, JOBS[algorithm])
        return check(path, env=Environment(**env), overrides=overrides)

    return checked


@pytest.fixture
def sized(job):
    def sizing(algorithm, overrides=None):
        checked = job(algorithm, overrides, device="h100")
        assert not checked.report.errors
        return checked.sizing()

    return sizing


def terms(sizing, place):
    """Bytes by part and name, for a phase or for the host."""
    if place == "host":
        return largest_first(sizing.host().terms)
    return largest_first(next(p for p in sizing.phases() if p.name == place).fullest.terms)


def names(sizing, place):
    return {name for _, name in terms(sizing, place)}


@pytest.mark.parametrize("row", measured_rows("nemo_rl"))
def test_losses_are_within_a_tenth_of_the_measured(tmp_path, row):
    algorithm, *_, work = row["case"].split()
    role = "teacher" if work == "teacher" else "policy"
    settings = {
        "policy.max_total_sequence_length": row["tokens"],
        "policy.hf_config_overrides.hidden_size": row["hidden"],
        "loss_fn.reference_policy_kl_penalty": 0,
        **{key.replace("policy.", f"{role}."): value for key, value in row["settings"].items()},
    }
    run = check(write(tmp_path, JOBS[algorithm]), overrides=settings).sizing().run
    phase = next(p for p in run.phases if p.name == work.replace("teacher", "reference"))
    assert estimated_peak(phase.work.loss, row) == pytest.approx(row["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "phases"),
    [
        ("sft", {}, "train"),
        ("sft", {"checkpointing.enabled": True}, "train save"),
        ("sft", {"sft.val_micro_batch_size": 4}, "train log_probs"),
        ("dpo", {}, "reference train"),
        ("grpo", {}, "rollout log_probs reference train weight_sync"),
        ("grpo", {"loss_fn.reference_policy_kl_penalty": 0}, "rollout log_probs train weight_sync"),
        ("grpo", {"loss_fn.force_on_policy_ratio": True}, "rollout reference train weight_sync"),
        ("ppo", {}, "rollout log_probs critic train weight_sync"),
        ("distillation", {}, "rollout reference train weight_sync"),
    ],
)
def test_the_phases_of_a_job(sized, algorithm, overrides, phases):
    sizing = sized(algorithm, overrides)
    assert [phase.name for phase in sizing.phases()] == phases.split()
    assert sizing.verdict == "fits"


def test_a_micro_batch_of_preferences_holds_pairs(sized):
    two_samples = sized("sft", {"policy.train_micro_batch_size": 2})
    assert sized("dpo").peak_of("train") == two_samples.peak_of("train")
    kept = ("activations", "attention")
    plain = {f"{CFG}.activation_checkpointing": False}
    rewards, single = (terms(sized(name, plain), "train") for name in ("rm", "sft"))
    assert rewards[kept] == pytest.approx(2 * single[kept])
    assert ("activations", "logits") in single.keys() - rewards.keys()


def test_the_reference_waits_on_the_host(sized):
    dpo, sft = sized("dpo"), sized("sft")
    weights = sum(size for (part, _), size in terms(sft, "train").items() if part == "weights")
    assert terms(dpo, "host")["weights", "reference weights"] == pytest.approx(8 * weights)
    assert "reference weights" not in names(sft, "host")


@pytest.mark.parametrize(
    ("overrides", "left"),
    [
        ({}, set()),
        ({f"{CFG}.optimizer.use_precision_aware_optimizer": False}, {"main weights"}),
        ({"policy.offload_optimizer_for_refit": False}, {"main weights", "moments"}),
        (LORA, {"routed experts"}),
    ],
)
def test_what_stays_beside_a_colocated_engine(sized, overrides, left):
    state = {"routed experts", "gradient buffers", "main weights", "moments"}
    assert names(sized("grpo", overrides), "rollout") & state == left


def test_frozen_weights_stay_while_the_reference_is_loaded(sized):
    short = {"policy.max_total_sequence_length": 128}
    assert "reference model, while it is loaded" in names(sized("grpo", LORA | short), "reference")


def test_apart_from_the_engine_the_optimizer_leaves_only_if_told(sized):
    assert "moments" in names(sized("grpo", APART), "log_probs")
    offloaded = sized("grpo", APART | {"policy.offload_optimizer_for_logprob": True})
    assert "moments" not in names(offloaded, "log_probs")
    assert offloaded.run.rollout.gpus == 16


def test_the_critic_and_the_policy_take_turns(sized):
    sizing = sized("ppo", APART)
    assert "critic: moments" in names(sizing, "critic") - names(sizing, "train")
    assert "moments" in names(sizing, "train") - names(sizing, "critic")


def test_a_teacher_is_priced_at_its_own_layout(sized):
    experts = ("weights", "teacher: routed experts")
    wider = sized("distillation", {"teacher.megatron_cfg.expert_model_parallel_size": 16})
    usual = terms(sized("distillation"), "reference")[experts]
    assert terms(wider, "reference")[experts] == usual / 2


def test_the_refit_buffer_can_be_fixed(sized):
    fixed = terms(sized("grpo", {"policy.refit_buffer_size_gb": 3}), "weight_sync")
    assert fixed["transient", "refit buffers"] == 3 * GIB


def test_scoring_has_its_own_budget_and_a_fix_that_works(job):
    overrides = PACKED | {"policy.sequence_packing.logprob_mb_tokens": 65536}
    (found,) = job("grpo", overrides, device="h100").report.diagnostics
    assert (found.code, found.severity) == ("MEM501", "warning")
    assert "in the log_probs phase" in found.message
    assert job("grpo", overrides | found.fix, device="h100").sizing().verdict == "fits"


@pytest.mark.parametrize("algorithm", JOBS)
@pytest.mark.parametrize("overrides", [{}, APART, PACKED], ids=["padded", "apart", "packed"])
def test_each_lever_lowers_a_phase_that_it_names(sized, algorithm, overrides):
    if algorithm == "dpo" and overrides is PACKED:
        overrides = {}
    overrides = overrides | {f"{CFG}.activation_checkpointing": False}
    before = sized(algorithm, overrides)
    for lever in before.run.levers:
        after = sized(algorithm, overrides | lever.edit)
        assert any(after.peak_of(place) < before.peak_of(place) for place in lever.lowers), lever


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("grpo", {"policy.generation.backend": "megatron"}),
        ("grpo", {"policy.draft.enabled": True}),
        ("ppo", {"value.megatron_cfg.enabled": False}),
        ("ppo", {f"{CFG}.enabled": False}),
        ("distillation", {f"{CFG}.enabled": False}),
        ("grpo", {f"{VLLM}.tensor_parallel_size": "${oc.env:RANKS}"}),
    ],
)
def test_what_is_not_modelled_never_fits(job, algorithm, overrides):
    checked = job(algorithm, overrides, device="h100")
    assert (checked.report.ok, checked.report.complete) == (True, False)
    assert checked.sizing().verdict is None


SGLANG = {
    "policy.generation.backend": "sglang",
    "policy.generation.sglang_cfg": {
        "tp_size": 4,
        "sglang_server_config": {"needs_offload": True, "cpu_weight_backup": False},
    },
}
SHORT_BUDGET = PACKED | {"policy.sequence_packing.train_mb_tokens": 2048}
ONE_TURN = {"data.max_input_seq_length": 1024, "policy.generation.max_new_tokens": 1024}
FUSED = {f"{CFG}.use_fused_linear_logprobs": True, f"{CFG}.fused_linear_logprobs_chunk_size": 256}
ASYNC = {f"{VLLM}.async_engine": True, "loss_fn.use_importance_sampling_correction": True}


@pytest.mark.parametrize(
    ("algorithm", "overrides", "expected"),
    [
        *((algorithm, {}, "") for algorithm in JOBS),
        ("grpo", SHORT_BUDGET, "NRL014"),
        ("grpo", SHORT_BUDGET | ONE_TURN | {"grpo.max_rollout_turns": 1}, ""),
        ("grpo", SHORT_BUDGET | ONE_TURN | {"grpo.max_rollout_turns": 3}, "NRL014"),
        ("sft", SHORT_BUDGET | {"data.max_input_seq_length": 2048}, ""),
        ("grpo", PACKED | {"policy.sequence_packing.logprob_mb_tokens": 2048}, "NRL014"),
        ("sft", PACKED | {"policy.sequence_packing.logprob_mb_tokens": 2048}, ""),
        ("sft", {"policy.dynamic_batching": {"enabled": True, "train_mb_tokens": 9}}, "NRL014"),
        ("grpo", FUSED | PACKED, "NRL003"),
        ("sft", FUSED | PACKED, ""),
        ("grpo", FUSED | {"policy.generation.top_p": 0.9}, "NRL003"),
        ("grpo", {"grpo.num_prompts_per_step": 16}, ""),
        (
            "grpo",
            {"grpo.num_prompts_per_step": 16, "loss_fn.force_on_policy_ratio": True},
            "NRL016",
        ),
        ("ppo", {"value.train_global_batch_size": 128}, "NRL016"),
        ("grpo", {f"{VLLM}.pipeline_parallel_size": 2}, "NRL017"),
        ("grpo", {f"{VLLM}.expert_parallel_size": 8}, ""),
        ("grpo", ASYNC | {f"{VLLM}.expert_parallel_size": 8}, "NRL017"),
        ("grpo", {"policy.generation.vllm_kwargs.max_model_len": 4096}, "NRL017"),
        ("grpo", ASYNC | APART | {"grpo.async_grpo.enabled": True}, ""),
        ("ppo", ASYNC | {"ppo.async_ppo.enabled": True}, "NRL020"),
        ("grpo", SGLANG, ""),
        ("grpo", SGLANG | APART, "NRL021"),
        ("grpo", SGLANG | {"policy.generation.sglang_cfg.ep_size": 8}, "ROL503"),
        ("grpo", {f"{VLLM}.tensor_parallel_size": 7}, "ROL501"),
        ("grpo", APART | {f"{VLLM}.tensor_parallel_size": 32}, "ROL501"),
        ("grpo", {f"{VLLM}.max_model_len": 2048}, "ROL505"),
        ("grpo", {f"{VLLM}.gpu_memory_utilization": 0.05}, "MEM503"),
        ("grpo", {f"{CFG}.optimizer.adam_beta1": 0.9, f"{CFG}.scheduler.lr_warmup_iters": 1}, ""),
        ("grpo", {"policy.my_own_note": 1, "policy.generation.vllm_kwargs.max_num_seq": 1}, ""),
    ],
)
def test_what_stops_a_job(job, algorithm, overrides, expected):
    found = job(algorithm, overrides, device="h100").report.diagnostics
    assert codes(found) == expected.split()


@pytest.mark.parametrize(
    ("key", "code", "severity", "meant"),
    [
        (f"{CFG}.optimizer.weight_decy", "NRL023", "error", "weight_decay"),
        (f"{CFG}.scheduler.lr_warmup_iter", "NRL023", "error", "lr_warmup_iters"),
        (f"{CFG}.optimizer.of_a_later_release", "NRL023", "warning", ""),
        ("policy.max_total_sequence_lenght", "NRL024", "warning", "max_total_sequence_length"),
        (f"{VLLM}.tensor_model_parallel_size", "NRL024", "warning", "tensor_parallel_size"),
        ("policy.sequence_packing.fuse_los", "NRL024", "warning", "fuse_loss"),
        ("cluster.num_node", "NRL024", "warning", "num_nodes"),
    ],
)
def test_keys_that_are_refused_or_not_read(job, key, code, severity, meant):
    (found,) = job("grpo", {key: 2}).report.diagnostics
    assert (found.code, found.severity) == (code, severity)
    assert meant in found.hint


@pytest.mark.parametrize(
    ("program", "override", "expected"),
    [
        ("dpo", "'policy.train_global_batch_size=${mul:8,8}'", ["NRL025"]),
        ("sft", "'policy.train_global_batch_size=${mul:8,8}'", []),
        ("sft", f"'~{CFG}.optimizer.use_distributed_optimizer'", ["NRL026"]),
    ],
)
def test_what_stops_a_program(tmp_path, program, override, expected):
    config = write(tmp_path, JOBS[program])
    text = f"#!/bin/bash\nuv run examples/run_{program}.py --config {config} {override}\n"
    assert codes(validate(write(tmp_path, text, "run.sh")).errors) == expected


def test_explain_shows_the_phases_and_the_host(tmp_path, capsys):
    path = write(tmp_path, JOBS["ppo"])
    assert main(["explain", str(path), "--device=h100", "--format=json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert "critic" in [phase["name"] for phase in found["phases"]]
    assert found["host"]["peak"] > 0


def test_the_engines_share_is_a_fraction(job):
    key = f"{VLLM}.gpu_memory_utilization"
    assert [found.fields for found in job("grpo", {key: 85}).report.errors] == [(key,)]
