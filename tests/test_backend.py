"""The table in docs/layer.md that says which backend a config gets."""

import pytest

from moeconf import Environment, validate
from moeconf.model.backend import choose_backend

MODEL = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_moe_experts": 4}
MIXED = {"cuda": "triton", "npu": "torch"}
NO_TRITON = {"versions": {"triton": None}}


def report_on(setting, grouped, target):
    values = MODEL | {"moe_backend": setting, "moe_grouped_gemm": grouped}
    return validate(values, env=Environment(**target))


@pytest.mark.parametrize(
    ("setting", "grouped", "target", "name", "reason", "settled"),
    [
        ("auto", True, {"device": "h100"}, "triton", "CUDA", False),
        ("auto", True, {}, "triton", "CUDA", False),
        ("auto", False, {"device": "h100"}, "torch", "moe_grouped_gemm is false", True),
        ("auto", True, {"device": "cuda"} | NO_TRITON, "torch", "not installed", True),
        ("auto", True, {"device": "v100"}, "torch", "Ampere", True),
        ("auto", True, {"device": "npu"}, "torch", "npu, not CUDA", False),
        ("torch", True, {"device": "h100"}, "torch", "asks for torch", False),
        ("triton", True, {"device": "a100"}, "triton", "asks for triton", False),
        (MIXED, True, {"device": "b200"}, "triton", "triton on cuda", False),
        (MIXED, True, {"device": "npu"}, "torch", "torch on npu", False),
        (MIXED, True, {"device": "cpu"}, "torch", "cpu, not CUDA", False),
    ],
)
def test_the_choice_and_its_reason(setting, grouped, target, name, reason, settled):
    backend = choose_backend(report_on(setting, grouped, target).config, Environment(**target))
    assert (backend.name, backend.settled) == (name, settled)
    assert reason in backend.reason


@pytest.mark.parametrize(
    ("setting", "grouped", "target", "cause"),
    [
        ("triton", True, {"device": "cpu"}, "cpu, not CUDA"),
        ("triton", True, {"device": "npu"}, "npu, not CUDA"),
        ("triton", True, NO_TRITON, "Triton is not installed"),
        ("triton", True, {"versions": {"triton": "3.2.0"}}, "3.2 is older than 3.6"),
        ("triton", False, {}, "moe_grouped_gemm is false"),
        ({"npu": "triton"}, True, {"device": "npu"}, "npu, not CUDA"),
    ],
)
def test_triton_is_refused_where_it_cannot_run(setting, grouped, target, cause):
    (error,) = (d for d in report_on(setting, grouped, target).diagnostics if d.severity == "error")
    assert error.code == "BKD001"
    assert cause in error.message
    assert all(way in error.hint for way in ("auto", "torch", "{cuda: triton, npu: torch}"))
