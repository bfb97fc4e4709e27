"""LlamaFactory, whose files leave much to its two Megatron back ends."""

import pytest

from moeconf import ConfigError, load, validate
from moeconf.trainers.common.tables import load_table
from moeconf.trainers.llamafactory import names
from moeconf.trainers.llamafactory.view import LlamaFactoryView
from tests.readers.helpers import (
    ANSWERS,
    FILES,
    QWEN3_MOE,
    assert_values,
    check,
    codes,
    only_error,
    write,
)

FACTORY = "model_name_or_path: lab/own-model\nstage: sft\ncutoff_len: 2048\nbf16: true\n"


@pytest.fixture(autouse=True)
def no_back_end(monkeypatch):
    monkeypatch.delenv("USE_MCA", raising=False)
    monkeypatch.delenv("USE_MEGATRON_BRIDGE", raising=False)


@pytest.mark.parametrize("name", ["llamafactory/bridge.yaml", "llamafactory/mcore_adapter.yaml"])
def test_a_file_without_a_model_leaves_the_architecture_open(name):
    report = validate(FILES / name)
    assert_values(report, **ANSWERS[name]["values"])
    assert (report.diagnostics, report.config) == ([], None)
    assert "num_layers" not in report.values


@pytest.mark.parametrize("name", ["llamafactory/mcore_adapter.yaml"])
def test_a_file_with_its_model_builds_a_config(name):
    report = validate(FILES / name, model=FILES / "huggingface/qwen3_moe.json")
    assert (report.diagnostics, report.config.num_moe_experts) == ([], 18)


def test_without_a_model_the_report_says_what_was_not_checked(tmp_path):
    report = check(tmp_path, FACTORY + "expert_model_parallel_size: 16\n")
    assert report.ok
    assert "num_moe_experts" in report.unchecked
    with pytest.raises(ConfigError, match="FIL010"):
        load(tmp_path / "config.yaml")


def test_a_local_model_folder_is_read(tmp_path):
    write(tmp_path, QWEN3_MOE, "lab/own-model/config.json")
    found = only_error(check(tmp_path, FACTORY + "expert_model_parallel_size: 16\n"))
    assert found.location[:2] == (str(tmp_path / "config.yaml"), 5)
    write(tmp_path, {"model_type": "qwen2_vl"}, "lab/own-model/config.json")
    assert validate(tmp_path / "config.yaml").ok


@pytest.mark.parametrize(
    "line",
    [
        "tensor_model_parallel_size: 0",
        "pipeline_model_parallel_size: 0",
        "expert_model_parallel_size: -1",
        "context_parallel_size: 0",
        "virtual_pipeline_model_parallel_size: 0",
        "sequence_parallel: true",
        "sequence_parallel: true\ntensor_model_parallel_size: '1'",
        "recompute_granularity: partial",
        "recompute_method: even",
        "recompute_num_layers: 0",
        "moe_token_dispatcher_type: standard",
        "overlap_grad_reduce: maybe",
        "tensor_model_paralel_size: 2",
        "extra_config: '{not json}'",
        "extra_config: no/such/file.json",
        "extra_config: '{\"moe_router_topk\": 2}'",
        "extra_config: '{\"model.moe_router_topkk\": 2}'",
        "extra_config: '{\"model.hidden_dropout\": 2}'",
        "moe_router_dtype: fp32\nmixed_precision: bf16_mixed",
    ],
)
def test_llamafactorys_checks(tmp_path, line):
    assert only_error(check(tmp_path, f"{FACTORY}{line}\n")).location.line == 5


@pytest.mark.parametrize("model", [None, QWEN3_MOE])
@pytest.mark.parametrize(
    "lines",
    [
        "moe_token_dispatcher_type: null",
        "recompute_granularity: full",
        "tensor_model_parallel_size: 2\nexpert_model_parallel_size: 2",
        "pipeline_model_parallel_size: 2",
        "fp8: true\nmoe_aux_loss_coef: 0.1\nlora_rank: 8",
    ],
)
def test_what_the_trainer_may_fill_in_is_no_fault(tmp_path, lines, model):
    report = check(tmp_path, f"{FACTORY}{lines}\n", model=model)
    assert report.diagnostics == []
    assert (report.config is None) == (model is None)


def test_the_back_end_decides_what_is_filled_in(tmp_path):
    text = FACTORY + "sequence_parallel: true\nrecompute_granularity: full\n"
    report = check(tmp_path, text, model=QWEN3_MOE, variables={"USE_MCA": "1"})
    assert report.ok
    assert_values(report, sequence_parallel=False, recompute_method="uniform")
    text = FACTORY + "recompute_granularity: full\n"
    report = check(tmp_path, text, model=QWEN3_MOE, variables={"USE_MEGATRON_BRIDGE": "1"})
    assert set(codes(report.diagnostics)) == {"FIL011"}


@pytest.mark.parametrize("form", ["'{}'", "{}", "extra.json"])
def test_extra_config_overrides_the_model(tmp_path, form):
    extra = '{"model.moe_router_topk": 2, "train.global_batch_size": 32, "logger.log_interval": 1}'
    write(tmp_path, extra, "extra.json")
    report = check(tmp_path, f"{FACTORY}extra_config: {form.format(extra)}\n", model=QWEN3_MOE)
    assert report.diagnostics == []
    assert_values(report, moe_router_topk=2, global_batch_size=32, seq_length=2048)


def test_llamafactory_keys_keep_their_own_names(tmp_path):
    text = FACTORY + "context_parallel_size: 2\nuse_packed_sequences: false\n"
    assert (
        "cutoff_len: 1001"
        in only_error(
            check(tmp_path, text, model=QWEN3_MOE, overrides={"cutoff_len": 1001})
        ).message
    )
    assert_values(check(tmp_path, text), calculate_per_token_loss=True)


def test_precision_recipes(tmp_path):
    report = check(tmp_path, FACTORY + "mixed_precision: fp16-with-mxfp8-mixed\n")
    assert_values(report, fp16=True, bf16=False, fp8="e4m3", fp8_recipe="mxfp8")
    assert codes(check(tmp_path, FACTORY + "mixed_precision: int3\n").diagnostics) == ["BRG003"]


@pytest.mark.parametrize(
    ("line", "code"), [("export_hf_on_finish: 2", "LLF001"), ("extra_config: [1]", "LLF002")]
)
def test_llamafactorys_own_settings_have_their_own_codes(tmp_path, line, code):
    assert only_error(check(tmp_path, f"{FACTORY}{line}\n")).code == code


def test_each_mapped_key_is_llamafactorys():
    table = load_table("moeconf.trainers.llamafactory").sections
    known = {key for rows in table.values() for key in rows}
    viewed = {name for name in LlamaFactoryView.__annotations__ if not name.startswith("uses_")}
    assert {*names.FIELD_OF_KEY, *names.OWN, *names.NOT_MEGATRONS, *viewed} - known == set()
    assert names.BRIDGE_ONLY.isdisjoint([*table["common"], *table["mca"]])


def test_the_defaults_of_the_bridge_back_end(tmp_path):
    text = "model_name_or_path: m\nper_device_train_batch_size: 2\n"
    report = check(tmp_path, text, model=QWEN3_MOE, gpus=8, variables={"USE_MEGATRON_BRIDGE": "1"})
    assert report.diagnostics == []
    sizes = ("tensor_model", "pipeline_model", "context", "expert_model")
    assert_values(
        report,
        **{f"{axis}_parallel_size": 1 for axis in sizes},
        params_dtype="bfloat16",
        fp8=None,
        finetuning_type="lora",
        global_batch_size=16,
    )


@pytest.mark.parametrize(
    ("variable", "dispatcher"), [("USE_MCA", "allgather"), ("USE_MEGATRON_BRIDGE", "alltoall")]
)
def test_each_back_end_has_its_own_dispatcher(tmp_path, variable, dispatcher):
    report = check(tmp_path, FACTORY, model=QWEN3_MOE, variables={variable: "1"})
    assert report.config.moe_token_dispatcher_type == dispatcher


@pytest.mark.parametrize(
    ("variable", "dropout", "sharing"), [("USE_MCA", 0.1, None), ("USE_MEGATRON_BRIDGE", 0, "both")]
)
def test_only_one_back_end_applies_the_adapters_dropout(tmp_path, variable, dropout, sharing):
    text = "model_name_or_path: a/b\nlora_dropout: 0.1"
    values = check(tmp_path, text, variables={variable: "1"}).values
    assert (values["lora_dropout"], values.get("lora_expert_sharing")) == (dropout, sharing)


def test_its_defaults_count_where_the_file_is_silent(tmp_path):
    text = "model_name_or_path: a/b\n"
    on_bridge = check(tmp_path, text, variables={"USE_MEGATRON_BRIDGE": "1"}, gpus=8)
    assert_values(on_bridge, seq_length=2048, micro_batch_size=8, global_batch_size=64, lora_rank=8)
    assert_values(on_bridge, use_distributed_optimizer=True, overlap_param_gather=True)
    assert "use_distributed_optimizer" not in check(tmp_path, text).values
    assert check(tmp_path, text + "context_parallel_size: 3").errors


def test_fp8_reaches_megatron_only_where_the_back_end_lets_it(tmp_path):
    text = "model_name_or_path: a/b\n"
    assert_values(check(tmp_path, text + "fp8: hybrid", variables={"USE_MCA": "1"}), fp8="hybrid")
    overwritten = check(tmp_path, text + "extra_config: {model.fp8: hybrid}")
    assert (codes(overwritten.diagnostics), overwritten.values["fp8"]) == (["FIL020"], None)


@pytest.mark.parametrize(
    ("sizes", "code"),
    [
        ("pipeline_model_parallel_size: 3", "PAR501"),
        ("pipeline_model_parallel_size: 4\nexpert_model_parallel_size: 8", "PAR502"),
    ],
)
def test_sizes_that_cannot_tile_are_an_error_whatever_the_open_ones_are(tmp_path, sizes, code):
    text = FACTORY + "tensor_model_parallel_size: 2\nsequence_parallel: true\n"
    assert "expert_tensor_parallel_size" in check(tmp_path, text, gpus=16).unchecked
    assert only_error(check(tmp_path, text + sizes, gpus=16)).code == code
