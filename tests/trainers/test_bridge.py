"""Megatron Bridge's dumps, and its files of overrides."""

import pytest

from moeconf import validate
from moeconf.readers.huggingface.families import FAMILIES
from moeconf.readers.values import FIELDS, takes
from moeconf.trainers.bridge import tables
from moeconf.trainers.bridge.paths import FIELD_OF_KEY, section_of
from moeconf.trainers.common.tables import load_table
from tests.readers.families import sizes_alone
from tests.readers.helpers import (
    ANSWERS,
    FILES,
    QWEN3_MOE,
    assert_values,
    check,
    codes,
    only_error,
)

DUMP = """\
_target_: megatron.bridge.training.config.ConfigContainer
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  num_layers: 8
  tensor_model_parallel_size: 1
  hidden_size: 1024
  num_attention_heads: 16
  activation_func: {_call_: false, _target_: torch.nn.functional.silu}
  attention_backend: {_args_: [1], _target_: megatron.core.transformer.enums.AttnBackend}
  init_method: {_partial_: true, _target_: torch.nn.init.normal_, mean: 0.0, std: 0.01}
  grad_scale_func: {_call_: false, _target_: no.such.module.scale}
  fp8: null
  rotary_base: 500000.0
  inference_grouped_gemm_backend: auto
  hf_model_id: someone/something
mixed_precision:
  fp8: hybrid
  bf16: true
  params_dtype: {_call_: false, _target_: torch.bfloat16}
comm_overlap: {tp_comm_overlap: true, overlap_p2p_comm: null}
train: {global_batch_size: 16, micro_batch_size: 2, train_iters: 5}
"""


def test_a_dump_is_read_as_bridge_would_start_it():
    report = validate(FILES / "bridge/dump.yaml")
    assert_values(report, **ANSWERS["bridge/dump.yaml"]["values"])
    assert "moe_hybridep_num_sms" in only_error(report).fields
    assert validate(FILES / "bridge/dump.yaml", overrides=report.errors[0].fix).config is not None


def test_a_file_without_a_model_leaves_the_architecture_open():
    name = "bridge/overrides.yaml"
    report = validate(FILES / name)
    assert_values(report, **ANSWERS[name]["values"])
    assert (report.diagnostics, report.config) == ([], None)
    assert "num_layers" not in report.values


def test_a_file_with_its_model_builds_a_config():
    name = "bridge/overrides.yaml"
    report = validate(FILES / name, model=FILES / "huggingface/qwen3_moe.json")
    assert (report.diagnostics, report.config.num_moe_experts) == ([], 18)


def test_a_dump_is_read_as_bridge_starts_it(tmp_path):
    report = check(tmp_path, DUMP)
    assert report.diagnostics == []
    assert report.config.init_method.std == 0.01
    assert_values(
        report,
        activation_func="silu",
        attention_backend="flash",
        fp8="hybrid",
        pipeline_dtype="bfloat16",
        tp_comm_overlap=False,
        global_batch_size=16,
    )


def test_a_dump_is_overridden_by_field_or_by_path(tmp_path):
    report = check(tmp_path, DUMP, overrides={"model.num_layers": 4, "fp8": None})
    assert_values(report, num_layers=4, fp8=None)


def test_an_override_file_is_checked_where_it_speaks(tmp_path):
    text = "model:\n  sequence_parallel: true\n  seq_length: ${dataset.seq_length}\n"
    report = check(tmp_path, text + "dataset: {seq_length: 64, path: '${oc.env:NOT_SET}'}\n")
    assert (report.diagnostics, report.values["seq_length"]) == ([], 64)
    assert "tensor_model_parallel_size" not in report.values
    assert only_error(check(tmp_path, "model:\n  hidden_dropout: 2\n")).location[1:] == (2, 3)
    assert only_error(check(tmp_path, "model:\n  num_experts: 8\n")).code == "BRG002"
    assert only_error(check(tmp_path, "model: [1]\ntrain: {}\n")).code == "BRG001"


def test_a_fault_that_the_recipe_could_mend_is_a_warning(tmp_path):
    report = check(tmp_path, "model:\n  pipeline_model_parallel_size: 5\n", model=QWEN3_MOE)
    assert codes(report.diagnostics) == ["FIL011"]
    assert not check(tmp_path, "model:\n  expert_model_parallel_size: 5\n", model=QWEN3_MOE).ok


def test_llama_3s_rotary_scaling_is_read():
    values = validate({"model": {"rope_scaling": True, "rope_scaling_factor": 32.0}}).values
    assert (values["use_rope_scaling"], values["rope_scaling_factor"]) == (True, 32.0)


def test_each_mapped_key_is_bridges():
    moved = [field for field in FIELDS if section_of(field) != "model"]
    lacking = [field for field in moved if f"{section_of(field)}.{field}" not in tables.KEYS]
    assert lacking == ["grad_reduce_in_bf16", "ddp_average_in_collective"]  # they have other names
    assert {"ddp.grad_reduce_in_fp32", "ddp.average_in_collective", "peft.dim"} <= {*tables.KEYS}
    for key in FIELD_OF_KEY:
        assert {f"model.{key}", f"mixed_precision.{key}"} & tables.KEYS.keys()


@pytest.mark.parametrize("name", tables.RECIPES)
def test_a_recipe_is_what_its_name_says(name):
    report = validate({"model": {"num_layers": 32}, "mixed_precision": name})
    assert report.diagnostics == []
    dtype = "float16" if name.startswith("fp16") else "bfloat16"
    assert_values(report, params_dtype=dtype, pipeline_dtype=dtype, fp16=dtype == "float16")
    assert bool(report.values["fp8"]) == ("fp8" in name)
    assert bool(report.values["fp4"]) == ("fp4" in name)


def test_a_recipe_overwrites_what_it_is_silent_on():
    model = {"fp8_recipe": "delayed", "fp8_wgrad": False}
    report = validate({"model": model, "mixed_precision": "bf16_with_fp8_current_scaling_mixed"})
    assert_values(report, fp8_recipe="tensorwise", fp8_wgrad=True, fp8_param=True)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_moe", {"moe_permute_fusion": True, "bias_activation_fusion": False}),
        ("qwen3_5_moe", {"attention_softmax_in_fp32": True, "bias_activation_fusion": True}),
        ("deepseek_v3", {"moe_shared_expert_overlap": True, "deallocate_pipeline_outputs": False}),
        ("minimax_m2", {"moe_grouped_gemm": True, "persist_layer_norm": False}),
        ("llama", {"moe_grouped_gemm": False, "persist_layer_norm": True}),
        ("mixtral", {"moe_grouped_gemm": True, "cross_entropy_loss_fusion": True}),
    ],
)
def test_each_family_has_its_own_provider(tmp_path, family, expected):
    text = "actor_rollout_ref: {actor: {strategy: megatron, megatron: {use_mbridge: true}}}\n"
    assert_values(check(tmp_path, text, model=sizes_alone(family)), **expected)


def test_the_providers_are_of_known_families_and_set_valid_values():
    providers = load_table("moeconf.trainers.bridge").sections["providers"]
    assert providers.keys() <= FAMILIES.keys()
    for family, fields in providers.items():
        assert [name for name, value in fields.items() if not takes(name, value)] == [], family
