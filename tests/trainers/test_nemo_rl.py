import json
import random

import pytest

from moeconf import validate
from moeconf.checking import check as check_fully
from moeconf.cli import main
from moeconf.rules import rules_in
from moeconf.trainers.nemo_rl import names, tables
from tests.readers.helpers import QWEN3_MOE, assert_values, check, codes, only_error, pasted, write

TP, CP, EP = (f"{axis}_parallel_size" for axis in ("tensor_model", "context", "expert_model"))
REQUIRED = [key for key in names.COPIED if key in tables.REQUIRED_KEYS]
FIELDS = "".join(f"    {key}: {json.dumps(tables.BASE_VALUES[key])}\n" for key in REQUIRED)
BASE = f"""\
cluster: {{num_nodes: 2, gpus_per_node: 8}}
policy:
  model_name: model
  precision: bfloat16
  train_global_batch_size: 64
  train_micro_batch_size: 2
  max_total_sequence_length: 4096
  make_sequence_length_divisible_by: ${{mul:2,${{policy.megatron_cfg.{CP}}}}}
  dtensor_cfg: {{enabled: false}}
  sequence_packing:
    enabled: true
    train_mb_tokens: ${{mul:${{policy.max_total_sequence_length}},${{..train_micro_batch_size}}}}
  megatron_cfg:
    enabled: true
    activation_checkpointing: false
    optimizer: {{optimizer: adam, use_distributed_optimizer: true, bf16: true, fp16: false}}
    distributed_data_parallel_config: {{grad_reduce_in_fp32: false, overlap_grad_reduce: true}}
{FIELDS}"""


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, QWEN3_MOE, "model/config.json")
    return write(tmp_path, BASE, "configs/base.yaml")


def recipe(megatron_cfg="", policy="", top=""):
    lines = ["defaults: configs/base.yaml", "policy:", f"  megatron_cfg: {{{megatron_cfg}}}"]
    return "\n".join([*lines, f"  {policy}", top, ""])


def fixes(path):
    checked = check_fully(path)
    found = checked.report.errors[0]
    return pasted(checked, found.fix, found.job)


def test_a_recipe_becomes_the_job_that_trains(tmp_path):
    megatron_cfg = (
        f"{CP}: 2, {EP}: 8, activation_checkpointing: true, "
        "peft: {enabled: true, dim: 8, dropout: 0.1}"
    )
    report = check(tmp_path, recipe(megatron_cfg))
    assert (report.diagnostics, report.complete) == ([], True)
    assert_values(
        report,
        megatron_version="0.20",
        num_moe_experts=24,
        moe_grouped_gemm=True,
        moe_router_load_balancing_type="none",
        calculate_per_token_loss=True,
        recompute_method="uniform",
        seq_length=4096,
        micro_batch_size=1,
        max_tokens_per_gpu=4096,
        global_batch_size=64,
        grad_reduce_in_bf16=True,
        use_distributed_optimizer=True,
        finetuning_type="lora",
        lora_rank=8,
        lora_dropout=0.1,
        lora_expert_sharing="both",
    )


def test_without_packing_the_micro_batch_counts_sequences(tmp_path):
    report = check(tmp_path, recipe(policy="sequence_packing: {enabled: false}"))
    assert_values(report, micro_batch_size=2, max_tokens_per_gpu=None)


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_findings_and_fixes_are_in_the_recipes_terms(tmp_path, save):
    write(tmp_path, save(BASE), "configs/base.yaml")
    path = write(tmp_path, save(recipe(f"{EP}: 16")))
    found = only_error(validate(path))
    assert (found.code, found.location[:2]) == ("MOE503", (str(path), 3))
    assert fixes(path) == ["policy:", "  megatron_cfg:", f"    {EP}: 8"]


def test_a_value_is_located_where_it_was_written(tmp_path):
    found = only_error(check(tmp_path, recipe(f"{EP}: '${{ranks}}'", top="ranks: 16")))
    assert found.location.line == 5


def test_overrides_reach_the_keys_that_depend_on_them(tmp_path):
    for name in (CP, f"policy.megatron_cfg.{CP}"):
        report = check(tmp_path, recipe(), overrides={name: 4})
        assert report.ok
        assert_values(report, **{CP: 4}, max_tokens_per_gpu=2048)


def test_a_section_can_replace_its_parent(tmp_path):
    report = check(tmp_path, recipe(top="cluster: {_override_: true, num_nodes: 2}"))
    assert "the GPU count" in report.missing


@pytest.mark.parametrize(
    ("nodes", "resources", "training"),
    [(1, "gpus_per_node: 2", "6 train"), (4, "gpus_per_node: 8, num_nodes: 1", "24 train")],
)
def test_generation_takes_its_gpus(tmp_path, nodes, resources, training):
    generation = f"generation: {{colocated: {{enabled: false, resources: {{{resources}}}}}}}"
    report = check(tmp_path, recipe(f"{TP}: 16", generation, f"cluster: {{num_nodes: {nodes}}}"))
    assert any(training in found.message for found in report.errors)


def test_a_teacher_is_a_job_of_its_own(tmp_path):
    teacher = f"teacher: {{model_name: model, megatron_cfg: {{enabled: true, {EP}: 16}}}}"
    found = only_error(check(tmp_path, recipe(top=teacher)))
    assert (found.code, found.job) == ("MOE503", "teacher")


def test_the_model_is_edited(tmp_path):
    text = recipe("model_overrides: {moe_router_topk: 2}", "hf_config_overrides: {num_experts: 16}")
    assert_values(check(tmp_path, text), moe_router_topk=2, num_moe_experts=16)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (recipe("enabled: false"), "FIL003"),
        (recipe("expert_model_paralel_size: 8"), "BRG002"),
        (recipe("virtual_pipeline_model_parallel_size: 2"), "FIL020"),
        (recipe(policy=f"{EP}: 8"), "FIL020"),
        (recipe(top=f"policy.megatron_cfg.{EP}: 8"), "FIL020"),
        (recipe(f"model_overrides: {{{EP}: 8}}"), "NRL011"),
        (recipe(policy="generation: {colocated: {enabled: false}}"), "NRL012"),
        (recipe(policy="precision: bf16"), "HYD005"),
        (recipe(f"{EP}: '${{div:8,0}}'"), "FIL006"),
    ],
)
def test_mistakes(tmp_path, text, code):
    assert codes(check(tmp_path, text).diagnostics) == [code]


@pytest.mark.parametrize("rule", [r for r in rules_in("nemo_rl") if r.bad], ids=lambda r: r.code)
def test_examples_of_the_rules(tmp_path, rule):
    report = check(tmp_path, f"defaults: configs/base.yaml\n{rule.bad}\n")
    found = next(found for found in report.diagnostics if found.code == rule.code)
    if rule.code in ("NRL015", "NRL020", "NRL021"):  # these take another back end or more GPUs
        assert found.fix is None
        return
    fixed = validate(tmp_path / "config.yaml", overrides=found.fix)
    assert rule.code not in codes(fixed.diagnostics)


def test_model_overrides_may_set_a_key_that_nemo_rl_reads_but_does_not_declare(tmp_path):
    report = check(tmp_path, recipe("model_overrides: {layernorm_epsilon: 0.01}"))
    assert (report.diagnostics, report.values["layernorm_epsilon"]) == ([], 0.01)
    both = recipe("layernorm_epsilon: 0.1, model_overrides: {layernorm_epsilon: 0.01}")
    assert codes(check(tmp_path, both).errors) == ["NRL011"]


@pytest.mark.parametrize(
    ("precision", "flags", "wrong"),
    [
        ("bfloat16", "bf16: false, use_precision_aware_optimizer: true", ["optimizer.bf16"]),
        ("bfloat16", "bf16: false", []),
        ("float16", "use_precision_aware_optimizer: true", ["optimizer.fp16"]),
        ("float32", "fp16: true", ["optimizer.bf16", "optimizer.fp16"]),
    ],
)
def test_the_optimizers_precision(tmp_path, precision, flags, wrong):
    report = check(tmp_path, recipe(f"optimizer: {{{flags}}}", f"precision: {precision}"))
    assert [found.fields[0] for found in report.errors if found.code == "NRL010"] == wrong


@pytest.mark.parametrize(
    ("sharing", "training"),
    [("", "24 train"), (", deduplicate_shared_teacher_checkpoints: false", "16 train")],
)
def test_teachers_take_a_node_each(tmp_path, sharing, training):
    teachers = "teacher_model_by_agent_name: {a: big, b: big}"
    switches = "enabled: true, non_colocated_teachers: {enabled: true}"
    top = f"cluster: {{num_nodes: 4}}\non_policy_distillation: {{{switches}, {teachers}{sharing}}}"
    report = check(tmp_path, recipe(f"{TP}: 32", top=top))
    assert any(training in found.message for found in report.errors)


@pytest.mark.parametrize(
    ("program", "config"),
    [
        ("examples/run_grpo.py", "examples/configs/grpo_math_1B.yaml"),
        ("examples/run_sft.py", "examples/configs/sft.yaml"),
        ("examples/run_vlm_sft.py", "examples/configs/sft.yaml"),
        (
            "examples/nemo_gym/run_distillation_nemo_gym.py",
            "examples/configs/distillation_math.yaml",
        ),
    ],
)
def test_a_program_without_a_config_loads_its_usual_one(tmp_path, program, config):
    write(tmp_path, BASE, config)
    assert check(tmp_path, f"#!/bin/bash\nuv run {program}\n", "run.sh").complete


def test_what_is_not_known_is_asked_for(tmp_path):
    text = recipe(f"{EP}: '${{oc.env:RANKS}}'")
    report = check(tmp_path, text)
    assert (report.ok, [*report.missing.values()]) == (True, ["--var RANKS=..."])
    assert_values(check(tmp_path, text, variables={"RANKS": "4"}), **{EP: 4})
    fragment = check(tmp_path, f"policy:\n  model_name: model\n  megatron_cfg: {{{EP}: 8}}\n")
    assert (fragment.ok, fragment.complete, TP in fragment.values) == (True, False, False)


def test_the_command(tmp_path):
    command = "#!/bin/bash\nuv run examples/run_grpo.py --config configs/base.yaml "
    path = write(tmp_path, f"{command}\\\n  policy.megatron_cfg.{EP}=16\n", "run.sh")
    assert only_error(validate(path)).location[:2] == (str(path), 3)
    assert fixes(path) == [f"policy.megatron_cfg.{EP}=8"]
    for override, code in [
        ("policy.megatron_cfg.moe_grouped_gemm=true", "HYD003"),
        (f"policy.megatron_cgf.{EP}=8", "HYD003"),
        (f"+policy.megatron_cfg.{EP}=8", "HYD004"),
        ("policy.precision", "HYD002"),
    ]:
        assert codes(check(tmp_path, command + override, "run.sh").errors) == [code]


def test_the_command_as_pasted(tmp_path):
    text = "\ufeff$ uv run python examples/run_grpo.py \\\r\n --config=configs/base.yaml\r\n"
    assert check(tmp_path, text, "pasted.txt").complete


def test_a_command_whose_config_is_elsewhere(tmp_path):
    command = "#!/bin/bash\nuv run examples/run_sft.py --config absent.yaml "
    assert codes(check(tmp_path, command, "run.sh").errors) == ["FIL001"]
    report = check(tmp_path, f"{command} policy.megatron_cfg.{EP}=8", "run.sh")
    assert (report.ok, "the config absent.yaml" in report.missing) == (True, True)


def test_values_of_the_wrong_kind_never_raise(tmp_path):
    rng, lines = random.Random(0), BASE.splitlines()
    values = ["null", "[]", "[[1]]", "{a: {}}", "-1", "0", "x", "1.5", "true", "???", "${policy}"]
    for _ in range(60):
        damaged = list(lines)
        for at in rng.sample(range(len(lines)), 3):
            if not lines[at].endswith(":"):
                damaged[at] = f"{lines[at].partition(':')[0]}: {rng.choice(values)}"
        report = check(tmp_path, "\n".join(damaged))
        assert report.errors or report.values


def test_a_plan_has_no_virtual_stages_and_can_be_pasted(tmp_path, capsys):
    path = write(tmp_path, recipe(f"{EP}: 2"), "config.yaml")
    assert main(["plan", str(path), "--device=h100", "--device-memory=5", "--format=json"]) == 0
    for layout in json.loads(capsys.readouterr().out)["layouts"]:
        assert validate(path, overrides=layout["overrides"]).ok
        assert layout["overrides"].keys().isdisjoint(["recompute_method", "overlap_p2p_comm"])


def test_a_value_and_its_switch_are_spelt_on_a_line_each(tmp_path):
    checked = check_fully(write(tmp_path, recipe(f"{EP}: 2"), "config.yaml"))
    lines = pasted(checked, {"recompute_granularity": "full"})
    assert [line.strip() for line in lines[2:]] == [
        "activation_checkpointing: true",
        "recompute_granularity: full",
    ]
