"""Megatron Bridge as it is launched: its programs, its recipes, and its live config."""

import dataclasses
import enum
import functools
import json
import sys
import types
from pathlib import Path
from typing import Any

import pytest

from moeconf import Environment, explain, load, validate
from moeconf.checking import check as checked
from moeconf.fixes import Patch
from moeconf.readers.values import FIELDS, takes
from moeconf.trainers.bridge import effects, tables
from moeconf.trainers.bridge.programs import Program
from scripts.compare_bridge import differences
from tests.readers.helpers import QWEN3_MOE, assert_values, check, codes, only_error, pasted, write

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
RUN = "torchrun --nproc_per_node 8 --nnodes 2 scripts/training/run_recipe.py"
QWEN = f"{RUN} --recipe qwen3_30b_a3b_pretrain_config"
SELECTOR = "-m qwen -mr qwen3_30b_a3b -g h100"
BENCHMARK = f"python scripts/performance/setup_experiment.py {SELECTOR} -ng 16"
RECORDED = (Path(__file__).parent / "recorded" / "bridge.jsonl").read_text().splitlines()


def launch(folder, command, **options):
    return check(folder, command, "job.sh", **options)


def test_the_recorded_launches_give_what_bridge_gave():
    records = [json.loads(line) for line in RECORDED]
    assert len(records) > 50
    assert not [(r["command"], d) for r in records if (d := differences(**r))]


def test_the_name_gives_the_model_and_the_rest_of_the_recipe_is_open(tmp_path):
    report = launch(tmp_path, f"{QWEN} model.{EP}=8")
    assert_values(report, num_moe_experts=128, num_layers=48, **{EP: 8, PP: "absent"})
    assert report.diagnostics == []
    assert list(report.missing) == ["what the recipe qwen3_30b_a3b_pretrain_config sets"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("", {"lora_expert_sharing": "both", "lora_dropout": None}),
        ("peft.dropout=0.1", {"lora_expert_sharing": "both", "lora_dropout": 0.1}),
        ("peft.share_expert_adapters=false", {"lora_expert_sharing": "none"}),
        ("peft.experts_shared_outer_loras=true", {"lora_expert_sharing": "outer"}),
        ("peft.dim=8 peft.share_expert_adapters=$SHARE", {"lora_expert_sharing": "absent"}),
    ],
)
def test_the_kind_of_adapters(tmp_path, override, expected):
    report = launch(tmp_path, f"{RUN} --recipe gpt_oss_20b_peft_config {override}")
    assert_values(report, **expected)


def test_what_the_launch_states_can_be_an_error(tmp_path):
    found = only_error(launch(tmp_path, f"{QWEN} \\\n  -ep 12", gpus=24))
    assert (found.code, found.location.line) == ("MOE503", 2)


def test_what_rests_on_the_recipes_values_is_a_warning(tmp_path):
    (found,) = launch(tmp_path, QWEN, gpus=8).diagnostics
    assert (found.code, found.severity, "EP 16" in found.message) == ("FIL011", "warning", True)


def test_a_config_is_built_with_the_recipes_values(tmp_path):
    config = launch(tmp_path, f"{RUN} --recipe deepseek_v3_pretrain_config", gpus=1024).config
    recipe = tables.training_recipe("deepseek_v3_pretrain_config")["values"]
    assert getattr(config, PP) == recipe[PP] > 1
    assert config.pipeline_model_parallel_layout


def test_a_launch_that_no_recipe_could_make_fit_is_an_error(tmp_path):
    command = f"{RUN} --recipe deepseek_v3_pretrain_config -tp 1 -pp 1 -ep 8 -etp 1"
    assert "MEM501" in codes(launch(tmp_path, command, device="h100").errors)


def test_memory_that_rests_on_the_recipes_values_is_a_warning(tmp_path):
    assert launch(tmp_path, QWEN, device="h100").diagnostics == []
    (found,) = launch(tmp_path, f"{QWEN} -mb 16", device="h100").diagnostics
    assert (found.code, found.severity, "MEM501" in found.message) == ("FIL011", "warning", True)


def test_a_real_config_json_replaces_the_recipes_model(tmp_path):
    assert_values(launch(tmp_path, f"{QWEN} -ep 8", model=QWEN3_MOE), num_moe_experts=24)


@pytest.mark.parametrize(
    ("command", "recipe", "gpus"),
    [
        (f"{RUN} --model gpt_oss_20b --mode lora", "gpt_oss_20b_peft_config", 16),
        (
            "python scripts/training/setup_experiment.py --nodes 4 --gpus-per-node 8 --env A "
            "--recipe gpt_oss_20b_sft_config",
            "gpt_oss_20b_sft_config",
            32,
        ),
        (
            "python launch_with_nemo_run.py --local --script run_recipe.py --devices 2 "
            "--recipe llama32_1b_pretrain_config",
            "llama32_1b_pretrain_config",
            2,
        ),
        (f"{BENCHMARK} -c fp8_cs", "qwen3_30b_a3b_pretrain_16gpu_h100_fp8cs_config", 16),
        (f"{BENCHMARK} --num_gpus 48", "qwen3_30b_a3b_pretrain_16gpu_h100_bf16_config", 48),
        (f"{BENCHMARK} --use_recipes --task sft", "qwen3_30b_a3b_sft_config", 16),
        (
            f"torchrun --nproc_per_node 32 run_script.py {SELECTOR} -ng 16",
            "qwen3_30b_a3b_pretrain_16gpu_h100_bf16_config",
            32,
        ),
    ],
)
def test_each_program_names_its_recipe_and_its_gpus(command, recipe, gpus, tmp_path):
    result = checked(write(tmp_path, command, "job.sh"))
    assert result.report.ok
    assert ([gap.name for gap in result.gaps], result.env.gpus) == ([recipe], gpus)


@pytest.mark.parametrize(
    ("words", "code", "hint"),
    [
        ("model.expert_model_paralel_size=2", "BRG002", EP),
        ("train.global_batch_sze=2", "BRG002", "global_batch_size"),
        (f"{EP}=2", "HYD003", f"model.{EP}"),
        (f"modle.{EP}=2", "HYD003", f"model.{EP}"),
        ("-tp two", "BRG005", ""),
        ("-tp", "BRG005", ""),
        ("--global-batch-size 8", "BRG004", "--global_batch_size"),
        ("--mode finetune", "BRG004", "sft"),
        ("--recipe qwen3_30b_a3b_pretrain_confg", "BRG004", "qwen3_30b_a3b_pretrain_config"),
        ("model.seq_length=512", "FIL020", "dataset.seq_length"),
        ("model.fp8=hybrid", "FIL020", "mixed_precision.fp8"),
        (f"train.{EP}=2", "FIL020", f"model.{EP}"),
    ],
)
def test_a_slip_gets_one_finding(words, code, hint, tmp_path):
    (found,) = launch(tmp_path, f"{QWEN} {words}").diagnostics
    assert (found.code, hint in found.hint) == (code, True)


def test_a_recipe_of_another_version_still_has_its_model(tmp_path):
    report = launch(tmp_path, f"{RUN} --recipe qwen3_30b_a3b_finetune_config -ep 8")
    assert (codes(report.warnings), report.ok, report.config) == (["BRG004"], True, None)
    assert_values(report, num_moe_experts=128)


@pytest.mark.parametrize("words", ['-ep "$EP"', f'-ep 3 model.{EP}="$EP"'])
def test_an_unknown_value_is_open(words, tmp_path):
    report = launch(tmp_path, f"{QWEN} {words}")
    assert (report.diagnostics, EP in report.values) == ([], False)
    assert "--var EP=..." in report.missing.values()


@pytest.mark.parametrize(
    "command", ["python run_recipe.py --config a.yaml", "python run_script.py --name a"]
)
def test_a_program_of_the_same_name_is_not_bridges(command, tmp_path):
    assert only_error(launch(tmp_path, command)).code == "FIL007"


@pytest.mark.parametrize(
    ("command", "edit", "line"),
    [
        (f"{QWEN} -ep 12", {EP: 8}, "-ep 8"),
        (f"{QWEN} model.{EP}=12", {EP: 8}, f"model.{EP}=8"),
        (QWEN, {"micro_batch_size": 2}, "train.micro_batch_size=2"),
        (QWEN, {"seq_length": 512}, "--seq_length 512"),
        (QWEN, {"fp8": "hybrid"}, "--set fp8=hybrid"),
        (f"{BENCHMARK} -vp 2", {f"virtual_{PP}": None}, "-vp None"),
    ],
)
def test_a_fix_is_written_where_the_launch_takes_it(command, edit, line, tmp_path):
    result = checked(write(tmp_path, command, "job.sh"))
    assert pasted(result, edit) == [line]
    assert isinstance(result.fixes.patch({None: edit}), Patch) != line.startswith("--set")


def test_the_table_holds_fields_and_the_options_that_are_read():
    for name in tables.TRAINING_RECIPES:
        values = tables.training_recipe(name).get("values", {})
        assert values.keys() <= FIELDS.keys()
    assert all(takes(*pair) for pair in values.items())
    declared = tables.options_of(Program.PERFORMANCE.value)
    assert {f"--{dest}" for dest in effects.HEEDED} <= declared.keys()


def of_bridge(name, module="megatron.bridge.training.config", **values):
    """An object with the class name and the fields of one of Bridge's."""
    cls = dataclasses.make_dataclass(name, [(key, Any) for key in values])
    cls.__module__ = module
    return cls(**values)


def container(**model):
    def silu(x): ...
    def normal_(x): ...

    dtype = type("dtype", (), {"__module__": "torch", "__str__": lambda _: "torch.bfloat16"})()
    sizes = {"num_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 1024}
    experts = {"num_moe_experts": 8, "moe_ffn_hidden_size": 64, "add_bias_linear": False}
    objects = {
        "activation_func": silu,
        "attention_backend": enum.Enum("AttnBackend", "flash fused").fused,
        "init_method": functools.partial(normal_, mean=0.0, std=0.01),
        "transformer_layer_spec": object(),
    }
    values = sizes | experts | objects | {"seq_length": 128, "kv_channels": None} | model
    return of_bridge(
        "ConfigContainer",
        model=of_bridge("GPTModelProvider", **values),
        train=of_bridge("TrainingConfig", micro_batch_size=1, global_batch_size=8),
        optimizer=of_bridge("OptimizerConfig", use_distributed_optimizer=True),
        mixed_precision=of_bridge("MixedPrecisionConfig", bf16=True, params_dtype=dtype),
        peft=None,
    )


def test_a_live_config_is_read_whole():
    env = Environment(gpus=8, device="h100")
    report = validate(container(**{EP: 4}), env=env)
    assert (report.errors, report.complete) == ([], True)
    assert_values(report, activation_func="silu", attention_backend="fused", global_batch_size=8)
    assert_values(report, params_dtype="bfloat16", init_method={"std": 0.01}, kv_channels=64)
    assert load(container(**{EP: 4})).use_distributed_optimizer
    assert explain(container(**{EP: 4}), env=env)["memory"]["fits"]
    assert only_error(validate(container(**{EP: 3}))).code == "MOE503"


def test_a_live_config_is_left_as_it_was():
    config = container(sequence_parallel=True, **{TP: 1})
    assert validate(config).values["sequence_parallel"] is False
    assert config.model.sequence_parallel is True


def test_a_finalized_config_has_no_false_error():
    assert validate(container(wgrad_deferral_limit=-1)).ok


def test_a_live_config_is_judged_by_the_megatron_beside_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core", types.SimpleNamespace(__version__="0.17.1"))
    assert load(container()).megatron_version == "0.17"


def test_a_class_of_that_name_from_elsewhere_is_refused():
    assert only_error(validate(of_bridge("ConfigContainer", "other", model=None))).code == "FIL003"
