"""The layer with its routed experts in blockwise FP8."""

import pytest
import torch

from moeconf import ConfigError, Environment
from moeconf_kernels import build_moe_layer
from tests.layer import cases
from tests.layer.cases import assert_close, make_batch, make_config, make_layer, step

SMALL = cases.FP8 | {"num_moe_experts": 2, "init_method_std": 0.1, "bf16": True}


@pytest.fixture
def batch(device):
    return make_batch(device=device, dtype=torch.bfloat16, hidden=128)


@pytest.fixture
def layer(device):
    return make_layer(SMALL, device=device, backend="triton")


@pytest.mark.triton
@pytest.mark.parametrize(
    "edit", [{"add_bias_linear": True}, cases.SHARED | cases.recompute("moe_act")]
)
def test_both_backends_quantize_alike(device, batch, edit):
    fused, plain = (make_layer(SMALL, edit, device=device, backend=b) for b in ("triton", "torch"))
    assert fused.plan.fp8 == plain.plan.fp8 == "blockwise"
    assert_close(step(fused, batch), step(plain, batch), 2e-2)
    assert "emulates FP8" in str(plain.plan)


def test_first_last_layers_bf16_exempts_the_ends():
    batch = make_batch(dtype=torch.bfloat16, hidden=128)
    ends = {"num_layers": 5, "first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 2}
    exact = step(make_layer(SMALL, ends, {"fp8": None}), batch)["y"]
    for number in range(1, 6):
        layer = make_layer(SMALL, ends, layer_number=number)
        exempt = number not in (2, 3)
        assert torch.equal(step(layer, batch)["y"], exact) == exempt
        assert ("fp8         none (first_last_layers_bf16" in str(layer.plan)) == exempt


@pytest.mark.triton
@torch.no_grad()
@pytest.mark.parametrize(
    "ending",
    [
        lambda layer: layer.finish_step(),
        lambda layer: layer.load_state_dict(layer.state_dict()),
        lambda layer: layer.load_megatron_state_dict(layer.megatron_state_dict()),
        lambda layer: layer.cache_quantized_weights(),
        lambda layer: setattr(layer.experts, "w2", torch.nn.Parameter(layer.experts.w2.clone())),
    ],
    ids=["finish_step", "load", "load from Megatron", "another request", "another tensor"],
)
def test_weights_are_cached_on_request_and_until(layer, batch, ending):
    layer.cache_quantized_weights()
    layer.experts.w2.data.zero_()
    assert layer(batch[0]).any()
    ending(layer)
    assert not layer(batch[0]).any()


@pytest.mark.triton
@torch.no_grad()
def test_nothing_is_cached_unasked(layer, batch):
    assert layer(batch[0]).any()
    layer.experts.w2.data.zero_()
    assert not layer(batch[0]).any()


@pytest.mark.triton
def test_compiles_whole_with_cached_weights(layer, batch):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for stance in "default", "fail_on_recompile":
        layer.experts.w2.data.mul_(2)
        layer.cache_quantized_weights()
        with torch.compiler.set_stance(stance):
            found = step(layer, batch, compiled)
    layer.finish_step()
    assert_close(found, step(layer, batch), 1e-2)


@pytest.mark.triton
def test_the_plan_says_where_fp8_may_not_pay(device):
    for size, pays in (768, False), (1024, True):
        edit = {"hidden_size": 4096, "moe_ffn_hidden_size": size}
        plan = make_layer(SMALL, edit, device=device, backend="triton").plan
        assert ("FP8 may not pay" not in str(plan)) == pays


def test_other_gpus_are_refused_by_name_unless_the_backend_is_torch(monkeypatch):
    target = Environment(device="sm_80", versions={"triton": "3.6.0"})
    monkeypatch.setattr("moeconf_kernels.layer.builder.environment_of", lambda _: target)
    with pytest.raises(ConfigError, match=r"need Hopper \(sm_90\), not sm_80"):
        build_moe_layer(make_config(SMALL, moe_grouped_gemm=True), "cpu")
    assert make_layer(SMALL, backend="torch").plan.fp8 == "blockwise"
