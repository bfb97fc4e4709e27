"""What stops a job of verl's before its first step, and what its Hydra and its classes say."""

import functools
import shlex
import sys
from pathlib import Path

import pytest

from moeconf.config.layout import parse_layout
from scripts import real_hydra
from scripts.trainer_tables.verl import started_with
from tests.prerequisites import missing
from tests.readers.helpers import check, codes, pasted
from tests.trainers.verl_jobs import ACTOR, ENGINE, FIELDS, GRPO, MODEL, ROLLOUT, SFT, check_job

PP, VPP = "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"
LAYOUT, TWO_A_RANK = "pipeline_model_parallel_layout", "Et*12|(t*12|)*2t*12L"
PIPELINE = f"{ENGINE}.{PP}=2"
WITH_LAYOUT = f"""{PIPELINE} '+{FIELDS}.{LAYOUT}="{TWO_A_RANK}"'"""
WHEEL = Path(sys.prefix, "verl")

MISSPELT = {
    "trainer.nnode=4": "trainer.nnodes",
    "trainer.nnodse=4": "trainer.nnodes",
    "data.max_reponse_length=512": "data.max_response_length",
    "actor_rollout_ref.acter.use_kl_loss=False": f"{ACTOR}.use_kl_loss",
    f"{ROLLOUT}.gpu_memory_utilisation=0.6": f"{ROLLOUT}.gpu_memory_utilization",
    f"{ROLLOUT}.tensor_parallel_size=4": f"{ROLLOUT}.tensor_model_parallel_size",
    f"{ENGINE}.param_ofload=True": "param_offload",
    f"+{ROLLOUT}.max_model_length=9000": f"{ROLLOUT}.max_model_len",
    f"++{MODEL}.use_fused_kernel=True": f"{MODEL}.use_fused_kernels",
}
REFUSED = {
    f"{ROLLOUT}.expert_parallel_size=4": "VRL015",
    f"{ROLLOUT}.pipeline_model_parallel_size=2": "VRL015",
    f"+{ROLLOUT}.moe_tensor_parallel_size=2": "VRL015",
    f"{ROLLOUT}.mode=sync": "VRL016",
    f"{ENGINE}.dynamic_context_parallel=True": "VRL018",
    f"{ROLLOUT}.update_weights_bucket_megabytes=512": "HYD003",
    f"{ROLLOUT}.enable_sleep_mode=True": "HYD003",
    f"+{ROLLOUT}.of_a_fork=1": "VRL012",
    "+trainer.total_epochs=2": "HYD004",
}
TAKEN = [
    f"+{ROLLOUT}.enable_sleep_mode=True",
    f"+{ROLLOUT}.engine_kwargs.vllm.swap_space=4",
    f"+{MODEL}.override_config.max_position_embeddings=65536",
    f"{ROLLOUT}.data_parallel_size=2 {ROLLOUT}.expert_parallel_size=4",
    "+data.mine=1 data.mine=2",
    "+trainer.rollout_data_dir=out",
]


@pytest.fixture
def job(tmp_path):
    return functools.partial(check_job, tmp_path)


def ask_verl(*commands):
    """For the overrides of each, the engines' settings, or None if verl stops."""
    if not (WHEEL.is_dir() and real_hydra.is_installed()):
        missing("verl's wheel is not installed: run `make .venv/with-hydra .venv/with-verl`")
    start = shlex.split(" ".join(GRPO))[3:]
    return started_with(WHEEL, [[*start, *shlex.split(words)] for words in commands])


def test_verl_stops_at_what_is_refused_and_at_nothing_else():
    commands = [*MISSPELT, *REFUSED, *TAKEN]
    answers = dict(zip(commands, ask_verl(*commands), strict=True))
    assert [words for words, engines in answers.items() if engines] == TAKEN


@pytest.mark.parametrize("words", MISSPELT)
def test_a_misspelt_key_is_one_error_with_a_suggestion(job, words):
    (found,) = job(words).report.diagnostics
    assert (found.severity, found.location.line) == ("error", 7)
    assert found.hint.endswith(f"{MISSPELT[words]}?")


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_named_release_refuses_is_an_error(job, words):
    assert codes(job(words, versions={"verl": "0.9.1"}).report.errors) == [REFUSED[words]]


@pytest.mark.parametrize("words", TAKEN)
def test_what_verl_takes_draws_no_finding(job, words):
    assert job(words).report.diagnostics == []


@pytest.mark.parametrize(
    "words",
    [
        f"{ROLLOUT}.update_weights_bucket_megabytes=512",
        f"{ACTOR}.of_a_fork=1",
        "data.seed_offset=1",
    ],
)
def test_a_key_of_another_release_or_a_fork_is_a_warning(job, words):
    (found,) = job(words).report.diagnostics
    assert (found.code, found.severity) == ("VRL013", "warning")


def test_an_old_key_is_right_for_its_release(job):
    words = f"{ROLLOUT}.update_weights_bucket_megabytes=512"
    assert "verl 0.5.0 to 0.7.0 has it" in job(words).report.diagnostics[0].hint
    assert job(words, versions={"verl": "0.7.0"}).report.diagnostics == []


def test_an_added_slip_that_nothing_refuses_is_a_warning(job):
    (found,) = job("+data.max_reponse_length=512").report.diagnostics
    assert (found.severity, found.hint) == ("warning", "Did you mean data.max_response_length?")


def test_a_recipes_program_may_have_more_keys(job):
    dapo = (GRPO[0].replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo"), *GRPO[1:])
    assert job("reward_model.overlong_buffer.enable=True", command=dapo).report.diagnostics == []
    assert codes(job("trainer.nnode=2", command=dapo).report.errors) == ["HYD003"]


def test_slips_in_sft_in_yaml_and_in_options(job, tmp_path):
    assert codes(job("data.max_lenght=512", command=SFT).report.errors) == ["HYD003"]
    assert codes(job(overrides={"trainer.nnode": 2}).report.errors) == ["HYD003"]
    assert codes(job(overrides={"trainer.of_a_fork": 2}).report.diagnostics) == ["VRL013"]
    text = "defaults: [ppo_megatron_trainer, _self_]\n"
    text += "actor_rollout_ref:\n  actor: {use_kl_los: true}\n"
    (found,) = check(tmp_path, text).diagnostics
    assert (found.code, found.location.line) == ("VRL012", 3)


@pytest.mark.parametrize("tp", [7, 32])
def test_the_engine_must_tile_the_gpus(job, tp):
    (found,) = job(f"{ROLLOUT}.tensor_model_parallel_size={tp}").report.errors
    assert (found.code, found.location.line) == ("ROL501", 7)


@pytest.mark.parametrize(
    ("key", "value", "read"),
    [
        (f"{ACTOR}.router_replay.mode", "R3", f"{ENGINE}.router_replay.mode"),
        (f"{ACTOR}.use_fused_kernels", True, f"{MODEL}.use_fused_kernels"),
        (f"{ENGINE}.use_remove_padding", False, f"{MODEL}.use_remove_padding"),
        (f"{ENGINE}.grad_offload", True, f"{ENGINE}.param_offload"),
    ],
)
def test_a_key_that_only_an_older_verl_reads(job, key, value, read):
    (found,) = job(f"{key}={value}").report.diagnostics
    assert (found.code, found.fix) == ("VRL014", {read: value})
    assert job(f"{key}={value} {read}={value}").report.diagnostics == []
    assert job(f"{key}={value}", versions={"verl": "0.7"}).report.diagnostics == []


def test_the_budget_for_log_probabilities_must_hold_a_sample(job):
    key = f"{ROLLOUT}.log_prob_max_token_len_per_gpu"
    (found,) = job(f"{key}=4096").report.diagnostics
    assert (found.code, found.fix) == ("VRL007", {key: 8192})


@pytest.mark.parametrize(
    ("words", "stages"),
    [
        (WITH_LAYOUT, 2),
        (f"{WITH_LAYOUT} {ENGINE}.{VPP}=3", 2),
        (f"{PIPELINE} +{FIELDS}.{VPP}=2", 2),
        (f"{PIPELINE} +{FIELDS}.{VPP}=2 {ENGINE}.{VPP}=3", 2),
        (f"{PIPELINE} +{FIELDS}.{VPP}=null {ENGINE}.{VPP}=3", "null"),
    ],
)
def test_the_models_virtual_stages_must_be_the_engines(job, words, stages):
    checked = job(words)
    (found,) = checked.report.diagnostics
    assert found.severity == "error"
    lines = pasted(checked, found.fix)
    assert lines == [f"{ENGINE}.{VPP}={stages}"]
    assert job(words, *lines).report.diagnostics == []


def test_a_layout_of_one_stage_a_rank_needs_no_virtual_stages(job):
    assert job(f"""{PIPELINE} '+{FIELDS}.{LAYOUT}="Et*24|t*24L"'""").report.diagnostics == []


def test_a_written_layout_agrees_with_verls_own_keys(job):
    starts = [
        "",
        f"{ACTOR}.use_kl_loss=True actor_rollout_ref.ref.megatron.{PP}=1",
        f"{WITH_LAYOUT} {ENGINE}.{VPP}=2 +{FIELDS}.{VPP}=2",
    ]
    layouts = {"Et*8|(t*8|)*4t*8L": 3, "Et*24|t*24L": None}
    commands, expected = [], []
    for start in starts:
        for layout, stages in layouts.items():
            edit = {PP: 2, LAYOUT: layout, VPP: None, "micro_batch_size": 1}
            lines = pasted(job(start), edit | {"overlap_p2p_comm": stages is not None})
            assert not [line for line in lines if line.startswith("--set")]
            assert job(start, *lines).report.diagnostics == []
            commands.append(" ".join([start, *lines]))
            expected.append(stages)
    for engines, stages, words in zip(ask_verl(*commands), expected, commands, strict=True):
        for engine in engines if "use_kl_loss" in words else engines[:1]:
            overrides = engine["override_transformer_config"]
            assert (engine[PP], engine[VPP], overrides.get(VPP, stages)) == (2, stages, stages)
            assert len(parse_layout(overrides[LAYOUT]).stages) == 2 * (stages or 1)
