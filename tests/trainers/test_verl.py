import random
import re

import pytest

from moeconf import validate
from moeconf.checking import check as check_fully
from moeconf.rules import rules_in
from moeconf.trainers.verl.table import default_config
from tests.readers.helpers import QWEN3_MOE, assert_values, check, codes, only_error, pasted, write

TP, CP, EP = (f"{axis}_parallel_size" for axis in ("tensor_model", "context", "expert_model"))
ACTOR, REF, MODEL = (f"actor_rollout_ref.{name}" for name in ("actor", "ref", "model"))
ENGINE = f"{ACTOR}.megatron"
FIELDS = f"{ENGINE}.override_transformer_config"
PPO = "python3 -m verl.trainer.main_ppo"
MEGATRON = f"{PPO} model_engine=megatron {MODEL}.path=Qwen3-30B-A3B {ACTOR}.use_dynamic_bsz=True"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, QWEN3_MOE, "Qwen3-30B-A3B/config.json")

    def run(*overrides, command=MEGATRON, **options):
        return check(tmp_path, " \\\n  ".join([command, *overrides]) + "\n", "run.sh", **options)

    return run


def test_a_command_becomes_the_job_that_trains(run):
    report = run(
        f"{ENGINE}.{TP}=2 {ENGINE}.{EP}=4",
        f"{FIELDS}.recompute_granularity=selective '{FIELDS}.recompute_modules=[moe,layernorm]'",
        f"+{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload=True",
        f"{MODEL}.lora.rank=16 actor_rollout_ref.rollout.{TP}=8 actor_rollout_ref.rollout.n=4",
        "data.max_prompt_length=1024 data.max_response_length=3072 trainer.logger='[console]'",
    )
    assert ([found.code for found in report.diagnostics], report.complete) == (
        ["BUG301", "BUG302"],
        True,
    )
    assert_values(
        report,
        megatron_version="0.18",
        tensor_model_parallel_size=2,
        expert_tensor_parallel_size=2,
        sequence_parallel=True,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=True,
        recompute_modules=["moe", "layernorm"],
        params_dtype="bfloat16",
        seq_length=4096,
        max_tokens_per_gpu=16384,
        global_batch_size=1024,
        optimizer_cpu_offload=True,
        grad_reduce_in_bf16=False,
        lora_rank=16,
        lora_dropout=0.0,
        lora_expert_sharing="both",
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (f"{MODEL}.lora.dropout=0.1", {"lora_dropout": 0.1}),
        (f"+{MODEL}.lora.share_expert_adapters=False", {"lora_expert_sharing": "none"}),
        (f"+{MODEL}.lora.experts_shared_outer_loras=True", {"lora_expert_sharing": "outer"}),
    ],
)
def test_the_kind_of_adapters(run, override, expected):
    report = run(f"{MODEL}.lora.rank=16", override)
    assert report.complete
    assert_values(report, **expected)


def test_a_fault_of_actor_and_reference_stands_once(run):
    found = only_error(run(f"{ACTOR}.use_kl_loss=True", f"{ENGINE}.{EP}=16", "trainer.nnodes=2"))
    assert (found.code, found.location.line) == ("MOE503", 3)
    assert found.message.startswith("actor, ref: ")
    checked = check_fully("run.sh")
    assert pasted(checked, found.fix) == [f"{ENGINE}.{EP}=8"]
    assert pasted(checked, {"moe_router_dtype": "fp32"}) == [f"+{FIELDS}.moe_router_dtype=fp32"]


def test_a_fix_for_an_added_key_can_replace_it_or_follow_it(run):
    run(f"+{FIELDS}.moe_router_dtype=fp64")
    lines = pasted(check_fully("run.sh"), {"moe_router_dtype": "fp32"})
    assert lines == [f"++{FIELDS}.moe_router_dtype=fp32"]


def test_a_launch_behind_a_sites_wrapper(run):
    assert run(command=f"#!/bin/bash\nsubmit --queue fast {MEGATRON}").complete


def test_an_edited_copy_of_verls_config_is_opened(run, tmp_path):
    write(tmp_path, YAML.replace("ppo_megatron", "dapo_megatron"), "ours/ppo_trainer.yaml")
    report = run(command=f"{PPO} --config-path={tmp_path}/ours --config-name=ppo_trainer")
    assert only_error(report).code == "MOE503"


def test_the_reference_and_the_critic_count_only_where_they_run(run):
    ref, critic = f"{REF}.megatron.{EP}=7", f"critic.megatron.{EP}=7"
    assert run(ref, critic, "algorithm.adv_estimator=grpo").ok
    assert only_error(run(ref, "algorithm.use_kl_in_reward=True")).job == "ref"
    assert only_error(run(critic)).job == "critic"


def test_sft_takes_its_gpus_from_the_launcher(run):
    command = "torchrun --nproc_per_node=4 -m verl.trainer.sft_trainer engine=megatron"
    report = run("model.path=Qwen3-30B-A3B data.max_length=2048", f"engine.{EP}=8", command=command)
    assert "4 GPUs" in only_error(report).message
    assert_values(report, seq_length=2048, max_tokens_per_gpu=8192, global_batch_size=256)


@pytest.mark.parametrize(
    ("override", "code"),
    [
        (f"{ENGINE}.expert_model_paralel_size=8", "BRG002"),
        (f"+{FIELDS}.moe_router_dtpye=fp32", "BRG002"),
        (f"{FIELDS}.moe_router_dtype=fp32", "HYD003"),
        (f"+{FIELDS}.attention_backend=fused", "HYD004"),
        (f"+{ENGINE}.moe_router_dtype=fp32", "VRL002"),
        (f"+{FIELDS}.{CP}=2", "VRL003"),
        (f"+{FIELDS}.mtp_num_layers=1", "FIL020"),
        (f"+{FIELDS}.use_distributed_optimizer=False", "FIL020"),
        (f"+{ACTOR}.{EP}=8", "FIL020"),
        (f"{MODEL}.lora_rank=8", "FIL020"),
        (f"{ENGINE}.dtype=float32", "HYD005"),
        (f"{'a.' * 70}a=1", "FIL004"),
        ("model_engine=veomni", "FIL003"),
    ],
)
def test_mistakes(run, override, code):
    found = run(override).diagnostics
    assert codes(found) == [code]
    assert found[0].location.line == (1 if code == "FIL003" else 2)


def test_fsdp_is_no_megatron_job(run):
    found = only_error(run(f"{ACTOR}.fsdp_config.param_offload=True", command=PPO))
    assert (found.code, "FSDP" in found.message) == ("FIL003", True)


def test_a_command_that_forgets_the_engine_is_still_checked(run):
    report = run(f"{MODEL}.path=Qwen3-30B-A3B {ENGINE}.{EP}=16 trainer.nnodes=2", command=PPO)
    assert {"MOE503", "VRL001"} <= set(codes(report.diagnostics))


@pytest.mark.parametrize("rule", [r for r in rules_in("verl") if r.bad], ids=lambda r: r.code)
def test_examples_of_the_rules(run, rule):
    found = next(found for found in run(command=rule.bad).diagnostics if found.code == rule.code)
    fix = found.fix or {"data.train_batch_size": 256}
    assert rule.code not in codes(run(command=rule.bad, overrides=fix).diagnostics)


def test_an_unknown_word_leaves_its_field_open(run):
    overrides = f"{ENGINE}.{EP}=$RANKS trainer.experiment_name=$NAME"
    report = run(overrides)
    assert (report.ok, EP in report.values) == (True, False)
    assert [*report.missing.values()] == ["--var RANKS=..."]
    assert_values(run(overrides, variables={"RANKS": "4"}), **{EP: 4})


YAML = f"""\
defaults: [ppo_megatron_trainer, _self_]
actor_rollout_ref:
  model: {{path: Qwen3-30B-A3B}}
  actor:
    use_dynamic_bsz: true
    megatron:
      {EP}: 16
trainer: {{nnodes: 2}}
"""


def test_a_config_of_ones_own(run, tmp_path):
    path = write(tmp_path, YAML, "conf/job.yaml")
    command = f"{PPO} --config-dir conf --config-name=job"
    for report in (validate(path), run(command=command)):
        found = only_error(report)
        assert (found.code, found.location.line) == ("MOE503", 7)
    assert run(f"{ENGINE}.{EP}=8", command=command).complete


def test_a_config_that_is_not_found_is_not_guessed(run):
    report = run(f"{ENGINE}.{EP}=8", command=f"{PPO} --config-name=elsewhere")
    assert (report.ok, TP in report.values) == (True, False)
    assert "the config elsewhere" in report.missing
    assert only_error(run(command=f"{PPO} --config-name=elsewhere")).code == "FIL001"


def test_the_engines_section_alone(tmp_path):
    text = f"_target_: verl.workers.config.McoreEngineConfig\n{EP}: 16\n"
    assert only_error(check(tmp_path, text, model=QWEN3_MOE)).code == "MOE503"
    assert only_error(check(tmp_path, text.replace("Mcore", "FSDP"))).code == "FIL003"


@pytest.mark.parametrize(
    "save",
    [lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: f"$ {text.rstrip()}"],
)
def test_as_saved_or_pasted(run, tmp_path, save):
    text = f"{MEGATRON} \\\n  {ENGINE}.{EP}=4\n"
    assert check(tmp_path, save(text), "pasted.txt").values == run(f"{ENGINE}.{EP}=4").values


def leaves(section, path=()):
    for key, value in section.items():
        yield ".".join((*path, key))
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))


def test_values_of_the_wrong_kind_never_raise(run):
    rng = random.Random(0)
    unread = re.compile(r"profiler|rollout\.\w\w|reward|distillation|queue|checkpoint|qat")
    keys = [key for key in leaves(default_config("ppo")) if not unread.search(key)]
    values = ["null", "[]", "[[1]]", "{a:{}}", "-1", "0", "x", "1.5", "True", "${critic}", ""]
    for _ in range(60):
        overrides = [f"'++{key}={rng.choice(values)}'" for key in rng.sample(keys, 6)]
        report = run(f"{ACTOR}.use_kl_loss=True", f"'~{rng.choice(keys)}'", *overrides)
        assert report.errors or report.values


@pytest.mark.parametrize(
    "override",
    [
        f"+{FIELDS}.moe_layer_freq=([0]*1+[1]*47)",
        f"+{FIELDS}.pipeline_model_parallel_layout=Et*48,L",
        f"{ENGINE}.{EP}=4,8",
        "data.train_files=~/train.parquet",
    ],
)
def test_a_value_that_hydra_refuses_is_one_error_whose_hint_works(run, override):
    report = run(f"'{override}'")
    assert (codes(report.diagnostics), report.missing) == (["HYD002"], {})
    in_quotes = report.diagnostics[0].hint.partition(": ")[2]
    assert "HYD002" not in codes(run(in_quotes).diagnostics)


def test_a_sweep_leaves_its_field_open(run):
    report = run("--multirun", f"{ENGINE}.{EP}=4,8")
    assert (report.ok, report.complete, EP in report.values) == (True, False, False)


def test_a_group_of_ones_own_is_chosen_on_the_command_line(run, tmp_path):
    defaults = "[ppo_megatron_trainer, _self_, grid: narrow]"
    write(tmp_path, YAML.replace("[ppo_megatron_trainer, _self_]", defaults), "conf/job.yaml")
    for name, size in (("narrow", 2), ("wide", 8)):
        write(tmp_path, f"# @package {ENGINE}\n{EP}: {size}\n", f"conf/grid/{name}.yaml")
    command = f"{PPO} --config-dir conf --config-name=job"
    assert_values(run(command=command), **{EP: 2})
    assert_values(run("grid=wide", command=command), **{EP: 8})
    assert "--var GRID=..." in only_error(run("grid=$GRID", command=command)).hint


def test_an_override_may_refer_to_any_default_of_verls(run):
    report = run(f"'{ENGINE}.{TP}=${{actor_rollout_ref.rollout.{TP}}}'")
    assert_values(report, **{TP: 2})


def test_the_references_overrides_are_no_section_until_they_are_added(run):
    key = f"{REF}.megatron.override_transformer_config.recompute_method"
    assert codes(run(f"{key}=uniform").errors) == ["HYD003"]
    assert run(f"+{key}=uniform").ok
