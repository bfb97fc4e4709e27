"""Registration, and what happens where the kernels cannot run."""

import subprocess
import sys

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moeconf_kernels.fused import experts as fused
from moeconf_kernels.hf import forward, register_transformers
from tests.hf.models import (
    EXPERTS,
    assert_like_eager,
    assert_same,
    make_experts,
    make_inputs,
    make_model,
    make_tokens,
    one_warning,
    real_experts,
    run_experts,
    run_model,
)


@pytest.fixture
def _no_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_importing_leaves_transformers_alone():
    code = "import sys, moeconf_kernels.hf; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.integrations.moe", None)
    with pytest.raises(ImportError, match=r"pip install '.\[transformers\]'"):
        register_transformers()


def test_registering_twice():
    before = dict(ALL_EXPERTS_FUNCTIONS)
    register_transformers()
    assert "moeconf" in before
    assert dict(ALL_EXPERTS_FUNCTIONS) == before


@pytest.mark.usefixtures("_no_interpreter")
def test_off_cuda_a_model_runs_grouped_mm():
    model, tokens = make_model("gpt_oss", "cpu"), make_tokens("cpu")
    with one_warning("need CUDA"):
        found, _ = (run_model(model, "moeconf", tokens) for _ in range(2))
    assert_same(found, run_model(model, "grouped_mm", tokens), 0)


def test_without_triton(device, monkeypatch):
    monkeypatch.setattr(fused, "HAS_TRITON", False)
    with one_warning("Triton is not installed"):
        assert_like_eager(make_experts(device), make_inputs(device))


@pytest.mark.usefixtures("_no_interpreter")
@pytest.mark.parametrize("layout", [{}, {"intermediate": 25}, {"is_concatenated": False}], ids=str)
def test_off_cuda_with_sentinels(layout):
    with one_warning("need CUDA"):
        experts = make_experts("cpu", has_bias=True, **layout)
        experts._is_expert_parallel = True  # later releases expect sentinels only then
        assert_like_eager(experts, make_inputs("cpu", sentinels=True))


@pytest.mark.usefixtures("_no_interpreter")
def test_the_warning_breaks_no_graph():
    experts, inputs = real_experts(MixtralExperts, "cpu"), make_inputs("cpu")
    expected = run_experts(experts, "eager", *inputs)
    experts.compile(fullgraph=True, backend="eager")
    with one_warning("need CUDA"):
        assert_same(run_experts(experts, "moeconf", *inputs), expected)


@pytest.mark.triton
def test_float64_in_a_subclass_with_sentinels(device):
    class Halved(MixtralExperts):
        def forward(self, *inputs):
            return super().forward(*inputs) / 2

    experts = real_experts(Halved, device).double()
    _, ids, _ = inputs = make_inputs(device, torch.float64, sentinels=True)
    with one_warning("float64"):
        found = run_experts(experts, "moeconf", *inputs)
    assert not found["weights"][ids == EXPERTS].any()
    expected = run_experts(experts.float(), "moeconf", *make_inputs(device, sentinels=True))
    assert_same({name: tensor.float() for name, tensor in found.items()}, expected)


@pytest.mark.triton
def test_weights_that_wrap_other_tensors(device):
    experts, inputs = make_experts(device), make_inputs(device)
    expected = run_experts(experts, "eager", *inputs)["y"]
    weight = experts.down_proj.detach()
    experts.down_proj = torch.nn.Parameter(TwoTensor(weight, weight.clone()))
    experts.config._experts_implementation = "moeconf"
    with one_warning("TwoTensor"):
        assert_same({"y": experts(*inputs).a}, {"y": expected})


@pytest.mark.triton
def test_a_feature_that_a_later_interface_declares(device, monkeypatch, calls):
    monkeypatch.setitem(forward._OTHER_FEATURES, "has_something_new", False)
    experts = make_experts(device)
    experts.has_something_new = True
    with one_warning("has_something_new"):
        assert_like_eager(experts, make_inputs(device))
    assert not calls


def test_fp8_experts_keep_their_default(monkeypatch):
    monkeypatch.setitem(ALL_FP8_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", lambda *all_: all_)
    function = ALL_FP8_EXPERTS_FUNCTIONS.get_interface("moeconf", None)
    with one_warning("FP8"):
        assert function("module", "x", "ids", "weights") == ("module", "x", "ids", "weights")
