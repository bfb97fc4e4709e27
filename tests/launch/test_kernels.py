"""Transformer Engine's choice of an attention kernel. The expectations come from its source."""

from pathlib import Path

import pytest

from moeconf import Environment, validate
from moeconf.config.subject import Subject
from moeconf.model.kernel_limits import choices
from moeconf.rules.declare import EXAMPLE_BASE
from moeconf.rules.edits import CP
from moeconf.rules.launch.examples import BF16, DSA, FP8, MLA

GPT_OSS = Path(__file__).parents[2] / "configs" / "gpt-oss-20b.yaml"
BASE = EXAMPLE_BASE | BF16 | {"attention_dropout": 0.0}
FLASH, FUSED = {"attention_backend": "flash"}, {"attention_backend": "fused"}
FLASH_4 = {**FLASH, "flash_attention_version": 4}
SINKS, WINDOW = {"softmax_type": "learnable"}, {"window_size": [127, 0]}
A2A = {CP: 2, "cp_comm_type": "a2a"}
FLOAT32 = {"bf16": False, "params_dtype": "float32"}
FP8_ATTENTION = {**FP8, "fp8_dot_product_attention": True, "kv_channels": 128}
DETERMINISTIC = {"deterministic_mode": True}


def check(edit, device=None, version=None):
    env = Environment(device=device, versions=version and {"transformer_engine": version})
    return validate(BASE | edit, env=env), env


@pytest.mark.parametrize(
    ("edit", "device", "version", "code"),
    [
        ({**FLASH, **FLOAT32}, "h100", None, "KRN503"),
        ({**FLASH, **FLOAT32}, None, None, None),
        ({CP: 2, **FLOAT32, "seq_length": 4096}, None, None, "KRN503"),
        ({CP: 2, **FLOAT32}, None, None, None),
        ({"attention_backend": "local"}, None, None, "KRN503"),
        ({"attention_backend": "local", "transformer_impl": "local"}, None, None, None),
        ({**FLASH, "qk_clip": True}, None, None, "KRN503"),
        (FLASH, "v100", None, "KRN503"),
        ({**FLASH, **SINKS, "forward_only": True}, None, None, None),
        ({**FLASH, "kv_channels": 512}, None, None, "KRN503"),
        ({**FUSED, "kv_channels": 256}, "a100", None, "KRN503"),
        ({**FUSED, "kv_channels": 256}, "h100", None, None),
        ({**FUSED, "kv_channels": 256}, "b200", None, "KRN504"),
        ({**FUSED, "kv_channels": 256}, "b200", "2.18", None),
        ({**FUSED, **WINDOW, "attention_dropout": 0.1}, None, None, "KRN503"),
        ({**FUSED, **DETERMINISTIC}, "a100", None, "KRN503"),
        ({**FUSED, **DETERMINISTIC}, "b200", "2.11", "KRN503"),
        ({**FUSED, **DETERMINISTIC}, "b200", "2.12", None),
        ({**SINKS, **A2A, **DETERMINISTIC}, "h100", "2.11", None),
        ({**SINKS, **A2A, **DETERMINISTIC}, "h100", "2.12", "KRN503"),
        ({**SINKS, CP: 2, "cp_comm_type": ["a2a"] * 7 + ["p2p"]}, None, None, "KRN503"),
        ({**MLA, **FLASH}, "a100", "2.16.1", "KRN503"),
        ({**MLA, **FLASH}, "a100", "2.17", None),
        ({**MLA, **FLASH}, "h100", "2.14", None),
        ({**MLA, **FLASH, "variable_seq_lengths": True}, "a100", "2.14", None),
        ({**MLA, **A2A}, None, None, "KRN504"),
        ({**MLA, **A2A}, None, "2.14", "KRN503"),
        ({**MLA, **A2A}, None, "2.15", None),
        ({**MLA, **DSA, **FLASH}, "v100", None, None),
        ({**FLASH, "flash_attention_version": 3}, "b200", "2.18", "KRN503"),
        ({**FLASH_4, CP: 2}, "h100", "2.20", "KRN503"),
        ({**FLASH_4, CP: 2}, "h100", "2.21", None),
        ({**FLASH_4, CP: 2}, "h100", None, "KRN504"),
        (FP8_ATTENTION, "h100", None, None),
        ({**FP8_ATTENTION, "kv_channels": 64}, "h100", None, "KRN503"),
        ({**FP8_ATTENTION, "fp8_recipe": "tensorwise"}, "h100", None, "KRN503"),
        ({**FP8_ATTENTION, "fp8_recipe": "tensorwise"}, "b200", None, None),
    ],
)
def test_verdict_and_fix(edit, device, version, code):
    report, _ = check(edit, device, version)
    assert [found.code for found in report.diagnostics] == ([code] if code else [])
    for found in report.diagnostics:
        assert check(edit | found.fix, device, version)[0].diagnostics == []


def test_what_fails_on_some_gpus_waits_for_the_device():
    report, _ = check({**FUSED, "kv_channels": 256})
    assert report.diagnostics == []
    assert "KRN503" in report.unchecked["device"]


def test_message_gives_a_cause_for_each_kernel():
    (found,) = check({**SINKS, CP: 2})[0].diagnostics
    assert found.message == (
        "no attention kernel is left: softmax_type learnable rules out flash; softmax_type "
        "learnable with cp_comm_type p2p rules out fused; context parallelism rules out unfused"
    )


def test_warning_names_the_versions():
    (found,) = check({**MLA, **A2A})[0].diagnostics
    assert "in Transformer Engine 2.9 to 2.14:" in found.message


@pytest.mark.parametrize(
    ("edit", "device", "kernels"),
    [
        ({}, "h100", {"fused"}),
        ({}, "a100", {"flash"}),
        ({}, None, {"flash", "fused"}),
        ({}, "v100", {"unfused"}),
        ({**FLOAT32, "seq_length": 4096}, None, {"unfused"}),
        ({**SINKS, **DETERMINISTIC}, "h100", {"fused", "unfused"}),
        ({**MLA, **DSA}, None, set()),
    ],
)
def test_kernel_that_a_job_gets(edit, device, kernels):
    report, env = check(edit, device)
    assert {choice.kernel for choice in choices(Subject(report.values, env))} - {None} == kernels


@pytest.mark.parametrize("exchange", ["a2a", "p2p", "all_gather"])
@pytest.mark.parametrize("ranks", [2, 16])
def test_gpt_oss_is_led_to_the_one_exchange_that_carries_sinks(ranks, exchange):
    overrides = {CP: ranks, "cp_comm_type": exchange}
    for found in validate(GPT_OSS, overrides=overrides).diagnostics:
        overrides |= found.fix
    assert overrides == {CP: min(ranks, 8), "cp_comm_type": "a2a"}
    assert validate(GPT_OSS, overrides=overrides).diagnostics == []


def test_gpt_oss_takes_context_parallelism_as_it_is():
    assert validate(GPT_OSS, overrides={CP: 2}).diagnostics == []
