"""PEFT's adapters on the layer's experts, against the sum that PEFT builds."""

import copy
import io

import pytest
import torch

from moeconf_kernels.peft_lora import wrapper
from tests.layer import cases
from tests.layer.cases import adapt, assert_close, make_batch, make_layer, step

pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:moeconf leaves")


def trained(layer, batch):
    return {name: each for name, each in step(layer, batch).items() if each is not None}


def by_peft(layer, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wrapper, "_finders", [])
        return trained(layer, batch)


def record_calls(layer):
    """For each call, whether each projection got its adapter, and whether its weight is a sum."""
    experts, calls = layer.experts.get_base_layer(), []
    op = experts.op

    def record(x, w1, w2, *routing, **options):
        adapters = [options[name] is not None for name in ("lora1", "lora2")]
        calls.append((*adapters, w1.requires_grad or w2.requires_grad))
        return op(x, w1, w2, *routing, **options)

    experts.op = record
    return calls


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize(
    "edit",
    [{"add_bias_linear": True}, cases.recompute("moe_act") | cases.offload("expert_fc1")],
    ids=["biases", "saving memory"],
)
def test_adapters_are_not_merged(edit, backend, device):
    layer = adapt(make_layer(cases.FEW_EXPERTS, edit, device=device, backend=backend))
    calls, batch = record_calls(layer), make_batch(device=device)
    found = trained(layer, batch)
    assert_close(found, by_peft(layer, batch))
    assert [bool(found[name].any()) for name in found if "lora_" in name] == [True] * 4
    assert calls == [(True, True, False), (False, False, True)]


@pytest.mark.parametrize("target", ["experts.w1", "experts.w2"])
def test_one_projection_in_a_recomputed_layer(target):
    layer = adapt(make_layer(cases.recompute("moe")), [target])
    calls = record_calls(layer)
    assert_close(trained(layer, make_batch()), by_peft(layer, make_batch()))
    assert calls[:2] == [(target == "experts.w1", target == "experts.w2", False)] * 2


def test_fp8_is_left_to_peft(monkeypatch):
    monkeypatch.setattr(wrapper, "_reported", set())
    layer = adapt(make_layer(cases.FP8, {"num_moe_experts": 2, "bf16": True}))
    batch = make_batch(dtype=torch.bfloat16, hidden=128)
    with pytest.warns(UserWarning, match="FP8 kernels take no adapters") as caught:
        found = trained(layer, batch)
    assert len(caught) == 1
    assert_close(found, by_peft(layer, batch), 0)


def test_copies_and_pickles_keep_their_adapters():
    layer, file = adapt(make_layer()), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for other in copy.deepcopy(layer), torch.load(file, weights_only=False):
        calls = record_calls(other)
        assert_close(trained(other, make_batch()), trained(layer, make_batch()), 0)
        assert calls == [(True, True, False)]
