import json
from pathlib import Path

import pytest

from moeconf.cli import main

ROOT = Path(__file__).parents[2]
DEEPSEEK, TINY = str(ROOT / "configs/deepseek-v3.yaml"), str(ROOT / "configs/tiny.yaml")


@pytest.fixture
def explain(capsys):
    def run(path, *options, form="json", **overrides):
        settings = [f"--set={name}={json.dumps(value)}" for name, value in overrides.items()]
        assert main(["explain", path, "--format", form, *options, *settings]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if form == "json" else printed

    return run


def test_grids_and_batch(explain):
    summary = explain(DEEPSEEK, "--gpus", "2048")
    assert summary["grids"] == {
        "dense": {"TP": 2, "CP": 1, "DP": 64, "PP": 16},
        "expert": {"ETP": 1, "EP": 64, "expert DP": 2, "PP": 16},
    }
    assert summary["batch"]["micro_batches"] == 8192 // 64
    assert not summary["gpus_assumed"]


def test_stages_of_a_layout(explain):
    stages = explain(DEEPSEEK)["pipeline"]["stages"]
    pictures = [[chunk["picture"] for chunk in chunks] for chunks in stages]
    assert pictures == [["EDDD", "MM"], *[["MM", "MM"]] * 13, ["MM", "P"], ["MM", "L"]]
    assert [chunk["first_layer"] for chunk in stages[1]] == [4, 36]


def test_a_deep_stage_is_drawn_in_runs(explain):
    assert "E M*200 L" in explain(TINY, form="text", num_layers=200)


def state_bytes(summary):
    stage = summary["memory"]["stages"][0]
    return stage["weights"] + stage["gradients"] + stage["optimizer"]


@pytest.mark.parametrize(
    ("precision", "plain", "shared"),
    [
        ({}, 18, 12),
        ({"bf16": False, "fp16": True, "params_dtype": "float16"}, 16, 12),
        ({"bf16": False, "params_dtype": "float32"}, 16, 8),
        ({"fp8": "hybrid", "fp8_param": True}, 18, 12),  # one byte, and its transpose
    ],
)
def test_bytes_for_each_parameter(explain, precision, plain, shared):
    summary = explain(TINY, "--gpus", "4", **precision)
    count = summary["parameters"]["total"]
    assert state_bytes(summary) == (plain - shared + shared / 4) * count
    summary = explain(TINY, "--gpus", "4", use_distributed_optimizer=False, **precision)
    assert state_bytes(summary) == plain * count


def test_expert_state_is_shared_only_among_copies_of_the_expert(explain):
    summary = explain(TINY, "--gpus", "8", expert_model_parallel_size=4)
    experts = summary["parameters"]["terms"]["routed experts"]
    rest = summary["parameters"]["total"] - experts
    optimizer = summary["memory"]["stages"][0]["optimizer"]
    assert optimizer == 12 * (experts / 4 / 2 + rest / 8)


@pytest.mark.parametrize(
    "architecture",
    [
        {"is_hybrid_model": True},
        {"heterogeneous_block_specs": True},
    ],
)
def test_an_unknown_architecture_gets_no_number(explain, architecture):
    summary = explain(TINY, **architecture)
    assert list(summary["parameters"]) == list(summary["memory"]) == ["unavailable"]
    assert summary["parameters"]["unavailable"] in explain(TINY, form="text", **architecture)


def test_no_total_without_a_vocabulary(explain):
    whole, partial = (explain(TINY, vocab_size=size)["parameters"] for size in (1024, None))
    assert partial["total"] is None
    assert partial["layers_only"]["total"] == whole["total"] - 2 * 1024 * 128
    assert "Set vocab_size" in explain(TINY, form="text", vocab_size=None)


def test_an_ignored_error_leaves_out_only_what_it_spoils(explain):
    uneven = {"num_layers": 3, "pipeline_model_parallel_size": 2, "pipeline_dtype": "bfloat16"}
    summary = explain(TINY, "--ignore", "PIP501", **uneven)
    assert "unavailable" in summary["pipeline"]
    assert summary["parameters"]["total"] > 0


def test_backend_follows_the_device(explain):
    assert explain(TINY)["backend"]["name"] == "triton"
    assert explain(TINY, "--device", "npu")["backend"]["reason"].startswith("the device is npu")


@pytest.mark.parametrize(
    ("settings", "printed"),
    [
        ({}, None),
        ({"moe_backend": {"npu": "torch"}}, None),
        ({"moe_backend": "torch"}, "torch"),
        ({"moe_backend": "triton"}, "triton"),
        ({"moe_backend": {"cuda": "triton"}}, "triton"),
        ({"moe_backend": "triton", "moe_token_dispatcher_type": "flex"}, "triton"),
        ({"moe_backend": "triton", "fp4": "e2m1"}, None),
    ],
    ids=str,
)
def test_a_backend_is_printed_only_for_a_job_that_uses_it(explain, settings, printed):
    backend, text = (explain(DEEPSEEK, form=form, **settings) for form in ("json", "text"))
    assert backend["backend"].keys() == {"name", "reason", "device", "device_assumed", "used"}
    assert backend["backend"]["used"] is bool(printed) is ("Backend of" in text)
    assert not printed or f"{printed}, because moe_backend asks" in text


def test_only_a_job_that_gets_the_fused_experts_is_counted_with_them(explain):
    def memory(**settings):
        return explain(str(ROOT / "configs/qwen3-30b-a3b.yaml"), **settings)["memory"]

    own, ours = memory(), memory(moe_backend="triton")
    assert ours["stages"][1]["activations"] < own["stages"][1]["activations"]
    assert ours["parameters_per_gpu"] == own["parameters_per_gpu"]
    assert "register_megatron" in ours["assumed"][-1]
    refused = memory(moe_backend="triton", fp4="e2m1")
    assert refused["stages"] == memory(fp4="e2m1")["stages"]
    assert "Megatron's own experts, because fp4 is set" in refused["assumed"][-1]


def test_adapters_are_counted_with_the_fused_experts_where_those_take_them(explain):
    def memory(**settings):
        settings = {"finetuning_type": "lora", "lora_rank": 16} | settings
        return explain(str(ROOT / "configs/qwen3-30b-a3b.yaml"), **settings)["memory"]

    def activations(**settings):
        return memory(**settings)["stages"][1]["activations"]

    fused = {"moe_backend": "triton"}
    assert activations(**fused, finetuning_type="full") < activations(**fused) < activations()
    assert activations(**fused, lora_rank=4) == activations(**fused)
    assert activations(**fused, lora_rank=17) > activations(**fused)
    assert "adapters without dropout" in memory(**fused)["assumed"]
    assert "adapters without dropout" not in memory(**fused, lora_dropout=0.0)["assumed"]
    assert activations(**fused, lora_dropout=0.0) == activations(**fused)
    assert activations(**fused, lora_dropout=0.05) == activations(lora_dropout=0.05) > activations()
    assert "with lora_dropout above 0" in memory(**fused, lora_dropout=0.05)["assumed"][-1]
    in_fp8 = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
    assert memory(**fused, **in_fp8)["stages"] == memory(**in_fp8)["stages"]
    assert "no adapters in FP8" in memory(**fused, **in_fp8)["assumed"][-1]


def test_an_invalid_config_gets_its_findings(capsys):
    assert main(["explain", DEEPSEEK, "--gpus", "1000"]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "PAR501" in printed.err
