"""A file of a trainer that moeconf does not read gets one refusal. One of ours never does."""

import argparse
import re

import pytest
import yaml

from moeconf import ConfigError, validate
from moeconf.checking import check as checked
from moeconf.trainers import others
from tests.readers.helpers import DENSE, MOE, QWEN3_MOE, check, codes, only_error, write

EP = "expert_model_parallel_size"
SIZES = "num_layers: 8, hidden_size: 1024, num_attention_heads: 16"
FOREIGN = {
    "FlagScale": (
        "job.yaml",
        f"system: {{{EP}: 4}}\nmodel: {{{SIZES}, num_experts: 8, optimizer: {{lr: 1}}}}",
    ),
    "NeMo": (
        "job.yaml",
        f"trainer: {{devices: 8}}\nexp_manager: {{name: a}}\nmodel: {{{SIZES}, mcore_gpt: true}}",
    ),
    "Primus": ("job.yaml", f"work_group: ${{TEAM:a}}\nmodules:\n  overrides:\n    {EP}: ${{EP:8}}"),
    "ROLL": (
        "job.yaml",
        "defaults: [absent]\nexp_name: a\nmax_steps: 1\nbf16: true\npretrain: a/b\n"
        f"actor_train: {{strategy_args: {{{EP}: 8}}, device_mapping: all}}",
    ),
    "Axolotl": (
        "job.yml",
        "base_model: a/b\nmodel_type: llama\ndatasets: []\nadapter: lora\nmicro_batch_size: 1",
    ),
    "GPT-NeoX": (
        "job.yml",
        '{\n"pipe_parallel_size": 1, # one stage\n"num_layers": 8,\n"pos_emb": "rotary",\n'
        '"no_weight_tying": true,\n'
        '"zero_optimization": {"stage": 1, "reduce_scatter": true},\n}',
    ),
    "miles": ("run.py", f'"""A job."""\nimport miles.utils\nFLAGS = "--{EP} 8"\n'),
    "SkyRL": ("run.sh", f"uv run -m skyrl.train.main trainer.policy.megatron_config.{EP}=8"),
    "torchtitan": ("job.toml", '[job]\ndump_folder = "torchtitan"\n'),
}


@pytest.mark.parametrize("model", [None, QWEN3_MOE], ids=["alone", "with a model"])
@pytest.mark.parametrize("trainer", FOREIGN)
def test_one_refusal_names_the_trainer_and_a_way_on(trainer, model, tmp_path):
    name, text = FOREIGN[trainer]
    result = checked(write(tmp_path, text, name), model=model)
    (found,) = result.report.diagnostics
    assert found.code in ("FIL003", "FIL007")
    assert trainer in found.message
    assert "moeconf validate" in found.hint
    assert result.is_unrelated


@pytest.mark.parametrize("trainer", FOREIGN)
def test_the_refusal_does_not_depend_on_the_names(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(others, "_OTHERS", ())
    name, text = FOREIGN[trainer]
    result = checked(write(tmp_path, text, name))
    assert trainer not in only_error(result.report).message
    assert result.is_unrelated


@pytest.mark.parametrize(
    "text",
    [
        f"title: a card\nmodel: {{hf_id: a/b}}\nchecks: {{pretrain: {{{EP}: 7}}}}",
        f"experiment: {{name: a}}\ntrain: {{system: {{{EP}: 4}}, model: {{num_layers: 4}}}}",
        "model: a/b\nlr: 1\nrollouts: 4\nreward_fn: exact\nsampler: greedy\nworkers: {a: 1, b: 2}",
        "policy: {chunk: 1, vision: resnet, horizon: 2, n_obs: 1}",
        "model_name_or_path: a/b\ndataset_mixer: {a: 1, b: 2}\ntorch_dtype: auto\nvllm_mode: a",
    ],
    ids=["Bridge", "Bridge's train", "ms-swift", "NeMo-RL", "LlamaFactory"],
)
def test_one_familiar_key_does_not_make_a_file_a_trainers(text, tmp_path):
    for given in write(tmp_path, text), yaml.safe_load(text):
        assert re.search(r"knows (\d+|none) of", only_error(validate(given)).message)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("launch", "#!/usr/bin/env python3\nprint(1)\n"),
        ("launch", "# a job\nimport os\nFLAGS = {'a': 1}\nos.system(\n"),
        ("launch.txt", '"""A job."""\n\ndef main(a: int):\n    python = 1\n'),
        ("launch.py", "a = 1\n"),
    ],
)
def test_python_is_no_syntax_error(name, text, tmp_path):
    found = only_error(check(tmp_path, text, name))
    assert (found.code, "Python" in found.message) == ("FIL003", True)


def test_a_recipe_of_bridges_is_told_to_hand_over_its_config(tmp_path):
    found = only_error(check(tmp_path, "from megatron.bridge import AutoBridge\n", "recipe.py"))
    assert "ConfigContainer" in found.hint


def test_the_line_of_python_in_the_hint_works(tmp_path):
    hint = only_error(check(tmp_path, *reversed(FOREIGN["Primus"]))).hint
    (line,) = re.findall(r"`(import .*?)`", hint)
    sizes = yaml.safe_load(DENSE) | {"seq_length": 64, "max_position_embeddings": 64}
    exec(line, {"config": argparse.Namespace(**sizes, micro_batch_size=1)})
    with pytest.raises(ConfigError, match="MOE503"):
        exec(line, {"config": argparse.Namespace(**sizes, num_experts=8, **{EP: 3})})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (MOE + "lr: 1\ntrain_iters: 5\ndata_path: a\nmoe_router_topkk: 2\n", ["CFG001"] * 4),
        ("num-layers: 8\nhidden-size: 64\nnum-attention-heads: 4\nkv-channels: 8", ["CFG001"] * 4),
        (f"model: {{{EP}: 2, tensor_model_paralel_size: 2, num_experts: 8}}", ["BRG002"] * 2),
        (f"config: {{{SIZES}, {EP}: 1}}", ["FIL003"]),
    ],
    ids=["stray keys", "dashes", "Bridge", "indented"],
)
def test_a_config_with_slips_gets_its_findings(text, expected, tmp_path):
    result = checked(write(tmp_path, text + f"\n# {EP}"))
    assert codes(result.report.errors) == expected
    assert not result.is_unrelated


def test_a_provider_of_bridges_may_have_sections_of_its_own(tmp_path):
    teacher = {f"option_{number}": 1 for number in range(20)}
    assert check(tmp_path, yaml.safe_dump({"model": {EP: 2, "teacher": teacher}})).ok


def test_helpers_are_not_strange(tmp_path):
    helpers = "".join(f"{name}: 1\n" for name in "abcde")
    uses = "config_logger_dir: ${a}/${b}/${c}/${d}/${e}\nbase: &base {fp16: false}\n<<: *base\n"
    assert check(tmp_path, DENSE + helpers + uses).diagnostics == []


FLAGS = "{--num-layers: 8, --hidden-size: 64, --num-attention-heads: 4}"


@pytest.mark.parametrize(
    ("text", "unread"),
    [
        (f"MODEL_ARGS: {FLAGS}\nMODEL_ARGS_2: {{--num-layers: 3}}", "MODEL_ARGS_2"),
        (f"MODEL_ARGS: {FLAGS}\nMOE_ARGS: {{--num-experts: 3}}", "MOE_ARGS"),
        (f"BASE: &base {FLAGS}\nMODEL_ARGS: {{<<: *base, --num-layers: 4}}", None),
        (f"{MOE}grid: {{cp: 1, {EP}: 3}}\ncontext_parallel_size: ${{grid.cp}}", "grid"),
        (f"{MOE}grid: {{{EP}: 2}}\n{EP}: ${{grid.{EP}}}", None),
        (f"model: {{{SIZES}}}\nparallelism: {{{EP}: 3}}", f"parallelism.{EP}"),
    ],
)
def test_settings_that_were_not_read_keep_the_check_partial(text, unread, tmp_path):
    report = check(tmp_path, text, gpus=8)
    assert report.ok
    if unread:
        assert any(what.endswith(f" in {unread}") for what in report.missing)
    else:
        assert report.complete


@pytest.mark.parametrize(
    ("script", "is_unrelated"),
    [
        ("python tools/megatron_to_hf.py a b", True),
        ("torchrun pretrain_gpt.py $MEGATRON_FLAGS", False),
        ("source megatron_job.sh", False),
    ],
)
def test_a_script_is_unrelated_only_if_no_job_can_hide_in_it(script, is_unrelated, tmp_path):
    assert checked(write(tmp_path, script, "run.sh")).is_unrelated == is_unrelated


def test_a_bad_model_is_no_reason_to_skip_the_file(tmp_path):
    job = write(tmp_path, MOE)
    assert not checked(job, model=write(tmp_path, "", "empty.json")).is_unrelated
