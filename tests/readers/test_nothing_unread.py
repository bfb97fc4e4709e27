"""An "ok" means that the file was read and checked."""

import json

import pytest
import yaml

from moeconf import Environment, load, validate
from moeconf.cli import main
from moeconf.trainers.bridge.tables import RECIPES
from tests.readers.helpers import MOE, QWEN3_MOE, check, codes, only_error, write

EP = "expert_model_parallel_size"
SECTIONS = {"model": yaml.safe_load(MOE)}
LLAMAFACTORY = {"model_name_or_path": "lab/own-model"}
BRIDGE = {"USE_MEGATRON_BRIDGE": "1"}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "num_attention_heads": 16,
    "n_routed_experts": 64,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "vocab_size": 1024,
}


@pytest.fixture
def run(capsys):
    return lambda *words: (main([*map(str, words)]), capsys.readouterr().out)


@pytest.mark.parametrize(
    "stray",
    [{"parallelism": {EP: 7}}, {EP: 7}, {f"model.{EP}": 7}, {"train": {EP: 7}}, {"ddp": {EP: 7}}],
)
def test_a_setting_where_it_has_no_effect(stray, tmp_path):
    (found,) = check(tmp_path, yaml.safe_dump(SECTIONS | stray)).diagnostics
    assert (found.code, found.fields) == ("FIL020", (EP,))
    assert f"model.{EP}" in found.hint
    assert EP in (tmp_path / "config.yaml").read_text().splitlines()[found.location.line - 1]


def test_a_section_may_have_a_setting_named_like_a_field():
    assert validate(SECTIONS | {"dataset": {"seq_length": 4096}}).diagnostics == []


def test_llamafactory_reads_no_sections():
    assert codes(validate(LLAMAFACTORY | {"megatron": {EP: 7}}).diagnostics) == ["FIL020"]


def test_two_stated_numbers_are_an_error_whatever_else_is_open():
    assert codes(validate({"model": SECTIONS["model"] | {EP: 7}}).diagnostics) == ["MOE503"]
    assert codes(validate({"model": {"num_moe_experts": 8, EP: 7}}).errors) == ["MOE503"]


@pytest.mark.parametrize("values", [{"train": {"epochs": 3}}, {"model": {"name": "resnet"}}])
def test_a_file_in_which_nothing_was_read_fails(values):
    assert only_error(validate(values)).code == "FIL003"
    assert only_error(validate(values, model=QWEN3_MOE)).code == "FIL003"


def test_a_partial_check_says_so_and_can_be_failed(run, tmp_path):
    job, model = write(tmp_path, LLAMAFACTORY), write(tmp_path, QWEN3_MOE, "model.json")
    for options, wanted in (
        ([], "--model and --gpus"),
        (["--gpus", 8], "--model"),
        (["--model", model], "--gpus"),
        (["--model", model, "--gpus", 8], None),
    ):
        status, out = run("validate", job, *options)
        verdict = out.splitlines()[0]
        assert status == 0
        assert verdict.endswith(f" with {wanted}") if wanted else "is partial" not in verdict
        status, out = run("validate", job, *options, "--require-complete", "--format=json")
        assert (status, json.loads(out)["files"][0]["complete"]) == (bool(wanted), not wanted)


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("path: data/\nseq_length: 2048\nmicro_batch_size: 4\n", True),
        ("train:\n  epochs: 3\n", True),
        ("- a\n- b\n", True),
        ("kind: Pod\n---\nkind: Service\n", True),
        ("name: {{ .Release.Name }}: [\n", True),
        ("loader: !!python/name:os.getcwd\n", True),
        (MOE + f"{EP}: 7\n", False),
        (MOE + "\tbroken\n", False),
    ],
)
def test_the_hook_passes_over_other_files_only(text, passes, run, tmp_path):
    path = write(tmp_path, text)
    assert run("validate", path)[0] == 1
    assert (run("validate", "--skip-unrelated", path)[0] == 0) == passes


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ('/* x */ "head_dim"', "comment"),
        ('// x\n"head_dim"', "comment"),
        ("\u201chead_dim\u201d", "straight"),
        ('\xa0"head_dim"', "no-break"),
    ],
)
@pytest.mark.parametrize("name", ["config.json", "pasted.txt"])
def test_damaged_json_loses_no_key(key, hint, name, tmp_path):
    text = json.dumps(QWEN3_MOE | {"head_dim": 128}, indent=2).replace('"head_dim"', key)
    found = only_error(check(tmp_path, text, name))
    assert (found.code, found.location.line) == ("FIL002", len(QWEN3_MOE) + 2)
    assert hint in found.hint


def test_json_is_parsed_as_json(tmp_path):
    text = json.dumps({"note": '\U0001f600 "a": 1'} | QWEN3_MOE | {"num_experts": -1}, indent="\t")
    assert only_error(check(tmp_path, text, "config.json")).location[1:] == (9, 2)


def test_a_flat_file_may_still_be_loose_json(tmp_path):
    text = json.dumps(SECTIONS["model"]).replace("}", ",}")
    assert check(tmp_path, text, "job.json").config == load(SECTIONS["model"])


@pytest.mark.parametrize("values", [{"model": {EP: 8}}, LLAMAFACTORY | {EP: 8}])
def test_a_trainers_file_is_explained(values, run, tmp_path):
    model = write(tmp_path, QWEN3_MOE, "model.json")
    status, out = run("explain", write(tmp_path, values), "--model", model, "--format=json")
    assert status == 0
    for section in "grids", "pipeline", "parameters", "memory", "backend":
        assert "unavailable" not in json.loads(out)[section]


def test_plain_rope_resolves_as_plain_rope():
    model = QWEN3_MOE | {"rope_theta": 1e6}
    config = load(model)
    assert (config.rotary_base, config.rope_type) == (1e6, "rope")
    assert validate(config.to_dict()).diagnostics == validate(model).diagnostics == []


def test_of_a_folder_the_checked_file_is_named(run, tmp_path):
    write(tmp_path, QWEN3_MOE, "config.json")
    assert run("validate", tmp_path)[1].startswith(f"{tmp_path / 'config.json'}: ok")


@pytest.mark.parametrize("field", ["fp8", "quant_recipe", "moe_z_loss_coeff", "timers"])
def test_none_is_not_null(field, tmp_path):
    found = only_error(check(tmp_path, f"{MOE}{field}: None\n"))
    assert ("null" in found.hint, found.fix) == (True, {field: None})


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("nanov2_bf16_with_fp8_current_scaling_mixed", "fp8_recipe", "blockwise"),
        ("bf16_with_nvfp4_mixed", "fp4_param", True),
        ("bf16-with-fp8-current-scaling-mixed", "first_last_layers_bf16", True),
        ("fp16_with_mxfp8_mixed", "fp16", True),
    ],
)
def test_bridges_recipes(name, field, value):
    assert len(RECIPES) == 14
    assert validate(SECTIONS | {"mixed_precision": name}).values[field] == value
    assert only_error(validate(SECTIONS | {"mixed_precision": f"typo_{name}"})).code == "BRG003"


@pytest.mark.parametrize(("stage", "length"), [("sft", 1536), ("dpo", 1536), ("pt", 1504)])
def test_mcore_adapter_pads_sequences(stage, length):
    job = {"cutoff_len": 1500, "tensor_model_parallel_size": 8, "sequence_parallel": True}
    env = Environment(variables={"USE_MCA": "1"} | BRIDGE)
    report = validate(LLAMAFACTORY | job | {"stage": stage}, env=env)
    assert (report.errors, report.values["seq_length"]) == ([], length)


@pytest.mark.parametrize(
    ("job", "code"),
    [
        ({"tensor_model_parallel_size": 2, "sequence_parallel": True, EP: 8}, "LLF004"),
        ({"stage": "dpo"}, "LLF003"),
        ({"finetuning_type": "freeze"}, "LLF003"),
        ({"quantization_bit": 4}, "LLF003"),
        ({"deepspeed": "ds_z3.json"}, "LLF003"),
    ],
)
def test_what_llamafactorys_bridge_back_end_refuses(job, code):
    assert (
        only_error(validate(LLAMAFACTORY | job, env=Environment(8, variables=BRIDGE))).code == code
    )
    assert validate(LLAMAFACTORY | job, env=Environment(8, variables={"USE_MCA": "1"})).ok


def test_extra_config_may_set_variables():
    for extra in {"env_vars": {"NVTE_FUSED_ATTN": 0}}, {"env_vars.NVTE_FUSED_ATTN": 0}:
        assert validate(LLAMAFACTORY | {"extra_config": extra}).diagnostics == []


@pytest.mark.parametrize(
    ("edit", "differs"),
    [
        ({}, False),
        ({"topk_group": 8}, False),
        ({"topk_group": 2}, True),
        ({"num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}, True),
        ({"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}, True),
        ({"model_type": "deepseek_v2", "topk_method": "greedy"}, False),
    ],
)
def test_routing_that_megatron_does_otherwise(edit, differs):
    assert ("HFC003" in codes(validate(DEEPSEEK | edit).diagnostics)) == differs


def test_a_hub_id_is_found_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert "the architecture" in validate(LLAMAFACTORY).missing
    folder = tmp_path / "models--lab--own-model"
    write(folder, QWEN3_MOE | {"num_experts": 16}, "snapshots/old/config.json")
    write(folder, QWEN3_MOE, "snapshots/new/config.json")
    write(folder, "new", "refs/main")
    assert validate(LLAMAFACTORY).values["num_moe_experts"] == 24
    assert validate({EP: 2}, model="lab/own-model").values["num_moe_experts"] == 24
