"""verl's whole job: what is where in each phase."""

import functools

import pytest

from moeconf.model.memory import GIB
from moeconf.model.phases.terms import largest_first
from tests.readers.helpers import QWEN3_MOE, codes, write
from tests.trainers.losses import estimated_peak, measured_rows
from tests.trainers.verl_jobs import (
    ACTOR,
    ENGINE,
    MODEL,
    OFFLOADED,
    REF,
    ROLLOUT,
    SFT,
    check_job,
)

VOCABULARY = 151936
FUSED = f"{MODEL}.use_fused_kernels=True"
KL = f"{ACTOR}.use_kl_loss=True"
CRITIC = "critic.enable=True critic.model.path=Qwen3-8B critic.megatron.param_offload=True"


@pytest.fixture
def job(tmp_path):
    return functools.partial(check_job, tmp_path, device="h100")


def phase(checked, name):
    return next(each for each in checked.sizing().phases("stated") if each.name == name)


def names(checked):
    return [each.name for each in checked.sizing().phases("stated")]


def logit_copies(checked, name, tokens):
    terms = phase(checked, name).fullest.terms
    logits = sum(term.size for term in terms if term.name.endswith("logits"))
    return round(logits / (tokens * VOCABULARY * 4), 1)


def held(checked, name):
    return {
        (each.role, part) for each in phase(checked, name).declared.on_gpu for part in each.parts
    }


@pytest.mark.parametrize(
    ("words", "others"),
    [
        ("", {"log_probs"}),
        (KL, {"log_probs", "reference"}),
        (f"{KL} {MODEL}.lora.rank=8", {"log_probs", "reference"}),
        (CRITIC, {"log_probs", "critic"}),
        ("trainer.save_freq=10", {"log_probs", "save"}),
        ("algorithm.rollout_correction.bypass_mode=True", set()),
    ],
)
def test_a_job_has_the_phases_that_it_runs(job, words, others):
    assert set(names(job(words))) == {"rollout", "train", "weight_sync", *others}


def test_the_pass_for_log_probabilities_has_its_own_budget_and_three_copies(job):
    key = f"{ROLLOUT}.log_prob_max_token_len_per_gpu"
    checked = job(OFFLOADED, f"{key}=40960")
    assert logit_copies(checked, "log_probs", 40960) == 3
    assert logit_copies(checked, "train", 8192) == 2
    (found,) = checked.report.diagnostics
    assert (found.code, found.location.line) == ("MEM501", 8)
    assert "in the log_probs phase" in found.message
    assert key in found.hint
    assert job(OFFLOADED, f"{key}=40960", overrides=found.fix).sizing().verdict == "fits"


def test_without_a_budget_each_pass_has_its_own_micro_batch(job):
    checked = job(
        f"{ACTOR}.use_dynamic_bsz=False {ACTOR}.ppo_micro_batch_size_per_gpu=1 {KL}",
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=2 {REF}.log_prob_micro_batch_size_per_gpu=4",
    )
    assert logit_copies(checked, "train", 8192) == 2
    assert logit_copies(checked, "log_probs", 2 * 8192) == 3
    assert logit_copies(checked, "reference", 4 * 8192) == 1.5


@pytest.mark.parametrize("row", measured_rows("verl"))
def test_each_loss_is_as_measured(job, tmp_path, row):
    sizes = {"vocab_size": row["vocabulary"], "hidden_size": row["hidden"]}
    model = write(tmp_path, QWEN3_MOE | sizes, "config.json")
    run = job(KL, overrides=row["settings"], model=model).sizing().run
    (loss,) = (each.work.loss for each in run.phases if each.name == row["case"].split()[-1])
    assert loss.measured
    # torch does not split off less than 1 MiB of a block, which shows in the fused forward pass.
    assert estimated_peak(loss, row) == pytest.approx(row["peak_bytes"], rel=0.1, abs=2**20)


def test_the_fused_loss_keeps_no_logits(job):
    budget = f"{ACTOR}.ppo_max_token_len_per_gpu=32768"
    assert "MEM501" in codes(job(OFFLOADED, budget).report.diagnostics)
    fused = job(OFFLOADED, budget, FUSED)
    assert (fused.report.diagnostics, fused.sizing().verdict) == ([], "fits")
    assert max(logit_copies(fused, name, 32768) for name in ("train", "log_probs")) < 0.2


@pytest.mark.parametrize(
    "words",
    [f"{MODEL}.path=MiMo-7B {MODEL}.mtp.enable=True", f"{MODEL}.use_remove_padding=False"],
)
def test_verl_turns_the_fused_loss_off_again(job, words):
    checked = job(FUSED, words, f"{ENGINE}.expert_model_parallel_size=1")
    assert "VRL014" in codes(checked.report.diagnostics)
    assert logit_copies(checked, "log_probs", 8192) > 2.9


def test_offloading_decides_what_waits_on_the_gpu(job):
    state = {("actor", part) for part in ("weights", "gradients", "optimizer")}
    assert held(job(KL), "rollout") == {*state, ("reference", "weights")}
    assert held(job(f"{ENGINE}.param_offload=True"), "rollout") == {("actor", "optimizer")}
    assert held(job(f"{ENGINE}.grad_offload=True"), "rollout") == state

    checked = job(KL, OFFLOADED, CRITIC)
    waiting = {("critic", "optimizer")}
    assert held(checked, "rollout") == waiting
    assert held(checked, "reference") == {*waiting, ("reference", "weights")}
    assert held(checked, "weight_sync") == {*waiting, ("actor", "weights")}
    assert held(checked, "train") == waiting | state


def test_what_is_offloaded_lies_on_the_host(job):
    before, after = (job(KL, words).sizing().host("stated") for words in ("", OFFLOADED))
    on_a_gpu = phase(job(), "train").fullest
    expected = 8 * (2 * on_a_gpu.size_of("weights") + on_a_gpu.size_of("optimizer"))
    rounding = largest_first(after.terms)["transient", "rounding of pinned memory"]
    assert after.peak - before.peak - rounding == pytest.approx(expected, rel=0.01)
    assert "MEM502" in codes(job(KL, OFFLOADED, host_memory=256).report.diagnostics)


def test_a_trainer_that_stays_on_the_gpu_leaves_the_engine_no_room(job):
    (found,) = job().report.diagnostics
    assert "in the rollout phase" in found.message
    assert found.fix == {f"{ENGINE}.optimizer_offload": True}


def test_an_engine_with_too_small_a_share_does_not_start(job):
    (found,) = job(OFFLOADED, f"{ROLLOUT}.gpu_memory_utilization=0.05").report.errors
    assert (found.code, found.location.line) == ("MEM503", 8)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"kind": "vllm", "tp": 2, "share": 0.5, "sleep": "drops weights"}),
        (f"{ROLLOUT}.free_cache_engine=False", {"sleep": "never"}),
        (f"{MODEL}.lora.rank=8", {"sleep": "weights to host"}),
        (f"{MODEL}.lora.rank=8 {MODEL}.lora.merge=True", {"sleep": "drops weights"}),
        (f"{ROLLOUT}.quantization=fp8", {"precision": "fp8"}),
        (f"{MODEL}.path=DeepSeek-V3", {"precision": "fp8"}),
        (f"{MODEL}.path=DeepSeek-V4-Flash", {"precision": "fp4 and fp8"}),
        (f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype=fp8_e4m3", {"cache_precision": "fp8"}),
        (f"+{ROLLOUT}.engine_kwargs.vllm.max_model_len=9000", {"model_length": 9000}),
        (
            f"{ROLLOUT}.name=sglang {ROLLOUT}.data_parallel_size=2",
            {"tp": 4, "dp": 1, "sleep": "weights to host"},
        ),
        (
            "actor_rollout_ref.hybrid_engine=False +rollout.nnodes=3",
            {"colocated": False, "gpus": 24},
        ),
    ],
)
def test_the_engine_as_verl_starts_it(job, words, expected):
    engine = job(words, overrides={"megatron_version": "0.20"}).sizing().run.rollout
    assert {name: getattr(engine, name) for name in expected} == expected


@pytest.mark.parametrize(
    "words",
    [
        f"{ROLLOUT}.name=trtllm",
        f'{ROLLOUT}.gpu_memory_utilization="$(cat share)"',
        "reward.reward_model.enable=True",
        "distillation.enabled=True",
        f"{MODEL}.use_remove_padding=False",
    ],
)
def test_what_is_not_modelled_never_fits(job, words):
    assert job(OFFLOADED).sizing().verdict == "fits"
    checked = job(OFFLOADED, words)
    assert (checked.sizing().verdict, checked.report.complete) == (None, False)


def test_a_vision_tower_trains_unless_it_is_frozen(job):
    def tower(*words):
        terms = phase(job(f"{MODEL}.path=Qwen3-VL-30B-A3B", *words), "train").gpus[0].terms
        return {term.part for term in terms if term.name == "vision tower" and term.size}

    assert tower() == {"weights", "gradients", "optimizer"}
    assert tower(f"+{ENGINE}.override_transformer_config.freeze_vision_model=True") == {"weights"}


@pytest.mark.parametrize(
    "words",
    [
        f"{KL} {CRITIC} {ACTOR}.ppo_max_token_len_per_gpu=32768 {ROLLOUT}.free_cache_engine=False",
        f"{OFFLOADED} {ROLLOUT}.log_prob_max_token_len_per_gpu=32768",
    ],
)
def test_each_lever_is_a_key_of_verls_that_frees_memory(job, words):
    sizing = job(words).sizing()
    places = {"host", *(each.name for each in sizing.run.phases)}
    assert len(sizing.run.levers) > 5
    for lever in sizing.run.levers:
        after = job(words, overrides=dict(lever.edit))
        assert not {"HYD003", "VRL013", "VRL014", "VRL007"} & set(codes(after.report.diagnostics))
        lowered = places.intersection(lever.lowers)
        assert any(after.sizing().peak_of(name) < sizing.peak_of(name) for name in lowered), lever


def test_no_advice_names_megatrons_own_loss(job):
    assert "cross_entropy_loss_fusion" in job().sizing().run.ignores


def test_sft_trains_with_verls_loss_and_saves(job):
    checked = job(command=SFT)
    assert names(checked) == ["train", "save"]
    assert logit_copies(checked, "train", 8192) == 2
    fused = job("model.use_fused_kernels=True", command=SFT)
    assert phase(checked, "train").peak - phase(fused, "train").peak > 6 * GIB


@pytest.mark.parametrize(
    ("word", "is_refused"),
    [
        ("gpu_memory_utilization=85", True),
        ("gpu_memory_utilization=0", True),
        ("gpu_memory_utilization=1", False),
        ("name=vLLM", True),
        ("name=sglnag", True),
        ("name=trtllm", False),
        ("name=vllm2", False),
    ],
)
def test_a_value_with_which_no_engine_starts(tmp_path, word, is_refused):
    errors = check_job(tmp_path, f"{ROLLOUT}.{word}").report.errors
    key = f"{ROLLOUT}.{word.partition('=')[0]}"
    assert [found.fields for found in errors] == ([(key,)] if is_refused else [])
