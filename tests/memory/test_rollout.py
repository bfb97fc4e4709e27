"""The roll-out engine: its layout, its weights and its cache. Expectations follow its source."""

from pathlib import Path

import pytest

from moeconf import Environment, explain, load, validate
from moeconf.config.subject import Subject
from moeconf.model.parameters import Model
from moeconf.model.rollout import Rollout
from moeconf.model.rollout.sizes import cache_bytes, weight_bytes
from moeconf.readers.huggingface.stored import stored_precision
from tests.memory.test_phases import FIELDS, GIB, H100, term

CONFIGS = Path(__file__).parents[2] / "configs"
MOE = {"num_moe_experts": 24, "moe_ffn_hidden_size": 768, "moe_token_dispatcher_type": "alltoall"}
MOE |= {"moe_grouped_gemm": True, "add_bias_linear": False}
SGLANG, FP8 = {"kind": "sglang"}, {"precision": "fp8"}


def settings(engine, fields=MOE):
    engine = {"tp": 8, "ep": 1, "share": 0.5} | engine  # the toy's file has no place for a fix
    return FIELDS | fields | {f"engine.{name}": value for name, value in engine.items()}


def findings(job, overrides, env=None):
    found = validate(job, env=env, overrides=overrides).diagnostics
    return [each for each in found if each.code.startswith(("ROL", "MEM"))]


@pytest.mark.parametrize(
    ("engine", "fields", "code", "severity"),
    [
        ({"tp": 16}, {}, "ROL501", "error"),
        ({"tp": 7}, {}, "ROL501", "error"),
        ({"tp": 4, "dp": 4}, {}, "ROL501", "error"),
        ({"tp": 8, "colocated": False, "gpus": 12}, {}, "ROL501", "error"),
        ({"tp": 8, "gpus": 12, "leaves_gpus_idle": True}, {}, "ROL501", "warning"),
        ({"tp": 8}, {"num_attention_heads": 20, "kv_channels": 64}, "ROL502", "error"),
        ({"tp": 4}, {"num_attention_heads": 24, "num_query_groups": 6}, "ROL502", "error"),
        ({**SGLANG, "tp": 8, "dp": 3}, {}, "ROL502", "error"),
        ({**SGLANG, "tp": 4, "ep": 8}, {}, "ROL503", "error"),
        ({**SGLANG, "ep": 8}, {"num_moe_experts": 12}, "ROL503", "error"),
        ({}, {"moe_ffn_hidden_size": 100}, "ROL503", "error"),
        ({**SGLANG, **FP8}, {}, "ROL504", "error"),
        (FP8, {}, "ROL504", "warning"),
        ({"model_length": 2048}, {}, "ROL505", "warning"),
        ({"model_length": 2048, "refuses_longer_samples": True}, {}, "ROL505", "error"),
    ],
)
def test_a_layout_that_does_not_start(job, engine, fields, code, severity):
    overrides = settings(engine, MOE | fields)
    (found,) = findings(job, overrides)
    assert (found.code, found.severity) == (code, severity)
    assert found.fields[0].startswith("engine.")
    assert findings(job, overrides | found.fix) == []


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ({"tp": 8}, {"num_query_groups": 4}),  # KV heads are repeated
        ({"ep": 8}, {"num_moe_experts": 12}),  # vLLM deals experts out unevenly
        ({**SGLANG, "dp": 2}, {"num_attention_heads": 20, "kv_channels": 64}),
        ({**SGLANG, **FP8, "ep": 4}, {}),
        ({"precision": "plain fp8"}, {}),
        ({"tp": 16, "colocated": False}, {}),  # its GPUs are not known
    ],
)
def test_a_layout_that_starts(job, engine, fields):
    assert findings(job, settings(engine, MOE | fields)) == []


def test_a_model_length_beyond_the_models_own(job):
    overrides = settings({"model_length": 8192}, {"max_position_embeddings": 4096})
    assert [found.code for found in findings(job, overrides)] == ["ROL506"]
    allowed = Environment(variables={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"})
    assert findings(job, overrides, allowed) == []


@pytest.mark.parametrize(
    ("engine", "severity"),
    [
        ({"tp": 1, "share": 0.05}, "error"),
        ({**SGLANG, "tp": 1, "share": 0.05}, "error"),
        ({"tp": 1, "share": 0.1}, "warning"),
        ({"tp": 1, "share": 0.3, "model_length": 2**20}, "error"),
    ],
)
def test_a_share_that_is_too_small(job, engine, severity):
    overrides = settings(engine, {})
    (found,) = findings(job, overrides, H100)
    assert (found.code, found.severity) == ("MEM503", severity), found.message
    assert findings(job, overrides | found.fix, H100) == []
    assert explain(job, env=H100, overrides=overrides)["phases"]


def test_sglang_needs_no_room_for_its_whole_model_length(job):
    assert findings(job, settings({**SGLANG, "tp": 1, "model_length": 2**20}, {}), H100) == []


def test_vllm_takes_its_share_of_the_card_and_sglang_of_what_is_free(job):
    (found,) = findings(job, settings({"share": 0.8}, {}), H100)
    assert found.message.startswith("in the rollout phase")
    assert "engine.share" in found.hint
    assert findings(job, settings({**SGLANG, "share": 0.8}, {}), H100) == []
    # On a card that the trainer nearly fills, its weights go beyond its share of the rest.
    crowded = Environment(device="h100", memory_gib=40)
    overrides = settings({**SGLANG, "tp": 1, "share": 0.3}, {})
    assert explain(job, env=crowded, overrides=overrides)["phases"][0]["needed"] > 40 * GIB


def test_an_engine_that_runs_apart_or_never_sleeps(job):
    def phases(**engine):
        return explain(job, env=H100, overrides=settings(engine, {}))["phases"]

    rollout, *others = phases(colocated=False, share=0.9)
    assert all(each["name"].startswith("engine") for each in rollout["terms"])
    assert not any(term(phase, "engine's process") for phase in others)
    assert all(term(phase, "engine's cache") for phase in phases(sleep="never"))


def sized(name):
    c = Subject.resolved(load(CONFIGS / f"{name}.yaml").to_dict())
    return c, Model(c)


@pytest.mark.parametrize(
    ("name", "engine", "per_token"),
    [
        ("qwen3-30b-a3b", {}, 48 * 2 * 4 * 128 * 2),
        ("qwen3-30b-a3b", {"tp": 8}, 48 * 2 * 128 * 2),
        ("qwen3-30b-a3b", {"tp": 2, "pp": 2, "cache_precision": "fp8"}, 24 * 2 * 2 * 128),
        ("deepseek-v3", {"tp": 8}, 61 * 576 * 2),
        ("gpt-oss-20b", {}, 12 * (1 + 128 / 8192) * 2 * 8 * 64 * 2),
    ],
)
def test_the_cache_of_a_sequence(name, engine, per_token):
    assert cache_bytes(Rollout("vllm", True, **engine), *sized(name), 8192) == 8192 * per_token


def test_the_weights_at_the_engines_own_layout():
    def gib(name, kind="vllm", **engine):
        return weight_bytes(Rollout(kind, True, **engine), *sized(name)) / GIB

    whole = 2 * 30_532_122_624 / GIB
    assert gib("qwen3-30b-a3b") == pytest.approx(whole)
    assert gib("qwen3-30b-a3b", tp=4) == pytest.approx(whole / 4, rel=0.01)
    # With DP attention, each rank has all that is no expert.
    experts = 2 * 48 * 128 * 3 * 2048 * 768 / GIB
    with_dp = gib("qwen3-30b-a3b", "sglang", tp=8, dp=8, ep=8)
    assert with_dp == gib("qwen3-30b-a3b", dp=8, ep=8) == pytest.approx(whole - experts * 7 / 8)
    assert gib("deepseek-v3", tp=8, precision="fp8") == pytest.approx(671e9 / 8 / GIB, rel=0.02)


@pytest.mark.filterwarnings("ignore::moeconf.ConfigWarning")
def test_4_bit_experts_beside_fp8_weights():
    c = Subject.resolved(load({}, model="DeepSeek-V4-Flash").to_dict())
    engine = Rollout("vllm", True, dp=4, ep=4, precision="fp4 and fp8")
    experts = 43 * 64 * 3 * 4096 * 2048 * (1 / 2 + 1 / 32)  # a scale of one byte for 32 values
    attention = 43 * (4096 * (1024 + 512) + 1024 * 32768 + 2 * 4096 * 8192)
    shared_experts, both_ends = 43 * 3 * 4096 * 2048, 2 * 129280 * 4096 * 2
    large_parts = experts + attention + shared_experts + both_ends
    assert large_parts < weight_bytes(engine, c, Model(c)) < large_parts + GIB


@pytest.mark.parametrize(
    ("stored", "precision"),
    [
        (None, "model"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "plain fp8"),
        ({"quant_method": "mxfp4"}, "fp4"),
        ({"quant_method": "compressed-tensors"}, "int4"),
    ],
)
def test_the_precision_of_a_checkpoint(stored, precision):
    assert stored_precision({"quantization_config": stored}) == precision
