import pytest
import torch

from moeconf_kernels import Activation, fused_experts
from moeconf_kernels.fused import experts
from tests.fused.problems import make_problem


def call(device, **edits):
    problem = make_problem(device, bias=True)
    arguments = problem.tensors | {"expert_ids": problem.expert_ids}
    return fused_experts(**arguments | {k: edit(arguments.get(k)) for k, edit in edits.items()})


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "edit", "error", "message"),
    [
        ("x", lambda x: x[None], ValueError, "x must have 2 dimensions, not 3"),
        ("x", lambda x: x[:, :40], ValueError, r"w2 has shape \(5, 48, 24\), but must have"),
        ("x", lambda x: x.double(), TypeError, "x must be bfloat16, float16 or float32"),
        ("w1", lambda w: w[:, :24], ValueError, r"w1 .* must have \(5, 48, 48\)"),
        ("w1", lambda w: w.half(), TypeError, "w1 is torch.float16, but x is torch.float32"),
        ("w2", lambda w: w[:4], ValueError, "w2 has shape"),
        ("w2", lambda w: w.to("meta"), ValueError, "w2 is on meta, but x is on"),
        ("b2", lambda b: b[:, :3], ValueError, "b2 has shape"),
        ("expert_ids", lambda ids: ids.float(), TypeError, "expert_ids must hold integers"),
        ("expert_ids", lambda ids: ids[1:], ValueError, "expert_ids has shape"),
        ("weights", lambda w: w[:, :1], ValueError, "weights has shape"),
        ("weights", lambda w: w.long(), TypeError, "weights must hold floats"),
        (
            "expert_ids",
            lambda ids: ids.tolist(),
            TypeError,
            "expert_ids must be a tensor, not list",
        ),
        ("w2", lambda _: None, TypeError, "w2 must be a tensor, not NoneType"),
        ("activation", lambda _: None, TypeError, "activation must be a name or a function"),
        ("activation", lambda _: "swish", ValueError, "'swish' is none of silu"),
        ("activation", lambda _: torch.relu, ValueError, "the activation's output has shape"),
    ],
)
def test_wrong_arguments_are_named(device, name, edit, error, message):
    with pytest.raises(error, match=message):
        call(device, **{name: edit})


def test_the_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match=r"on cpu: .*TRITON_INTERPRET=1.*reference_experts"):
        call(torch.device("cpu"))


def test_missing_triton_is_named(device, monkeypatch):
    monkeypatch.setattr(experts, "HAS_TRITON", False)
    with pytest.raises(RuntimeError, match="Triton is not installed"):
        call(device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gated": False, "clamp": 7.0}, "clamp applies to gated activations only"),
        ({"function": "gelu", "tanh_clamp": 4.0}, "tanh_clamp needs silu"),
        ({"clamp": 0.0}, "clamp must be finite and above 0"),
    ],
)
def test_an_activation_refuses_options_that_it_would_ignore(options, message):
    with pytest.raises(ValueError, match=message):
        Activation(**options)
