"""Our experts inside Megatron's MoE layer, in blockwise FP8."""

import pytest
import torch

from moeconf_kernels import reference_experts
from tests.fused.problems import assert_close
from tests.megatron_experts.layers import DEVICE, build, in_ddp, megatron_config, one_rank

pytestmark = pytest.mark.triton
FP8 = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
SMALL = {
    "hidden_size": 128,
    "moe_ffn_hidden_size": 128,
    "num_moe_experts": 2,
    "init_method_std": 0.1,
    "bf16": True,
    "params_dtype": torch.bfloat16,
}
COUNTS = torch.tensor([9, 5])


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")):
        yield


def fp8_config(**edit):
    config = megatron_config(**SMALL)
    vars(config).update(FP8 | edit)  # the constructor wants Transformer Engine for FP8
    return config


def fp8_layer(number=1, **edit):
    return build(fp8_config(**edit), fused=True, number=number)


def make_rows():
    generator = torch.Generator().manual_seed(0)
    x, grad_y = torch.randn(2, 14, 128, generator=generator).to(DEVICE, torch.bfloat16)
    probs = torch.rand(14, generator=generator).to(DEVICE)
    return x.requires_grad_(), probs.requires_grad_(), grad_y


@torch.no_grad()
def output(layer):
    x, probs, _ = make_rows()
    return layer.experts(x, COUNTS, probs)[0]


@pytest.mark.parametrize("in_main_grad", [False, True])
def test_outputs_and_gradients(in_main_grad):
    layer, (x, probs, grad_y) = fp8_layer(add_bias_linear=True), make_rows()
    if in_main_grad:
        in_ddp(layer, grad_reduce_in_fp32=True)
        layer.set_is_first_microbatch()
    parts = {
        f"{kind[0]}{n}": [layer.experts.get_parameter(f"linear_fc{n}.{kind}{e}") for e in range(2)]
        for kind in ("weight", "bias")
        for n in (1, 2)
    }
    y = layer.experts(x, COUNTS, probs)[0]
    y.backward(grad_y)
    kind = "main_grad" if in_main_grad else "grad"
    found = [torch.stack([getattr(p, kind) for p in each]) for each in parts.values()]

    stacked = {name: torch.stack(each).detach().requires_grad_() for name, each in parts.items()}
    ids = torch.arange(2).repeat_interleave(COUNTS)[:, None].to(DEVICE)
    exact = reference_experts(x, **stacked, expert_ids=ids, weights=probs[:, None], fp8="blockwise")
    expected = exact, *torch.autograd.grad(exact, [x, probs, *stacked.values()], grad_y)
    for ours, theirs in zip((y, x.grad, probs.grad, *found), expected, strict=True):
        assert_close(ours.detach(), theirs.detach().float(), 1e-2)


def zero_fc2(layer):
    for parameter in layer.experts.linear_fc2.parameters():
        parameter.data.zero_()


@pytest.mark.parametrize(
    "ending",
    [
        lambda layer: layer.set_is_first_microbatch(),
        lambda layer: layer.load_state_dict(layer.state_dict()),
        lambda layer: layer.eval(),
    ],
    ids=["the next step", "a load", "evaluation"],
)
def test_weights_are_cached_from_the_first_micro_batch_until(ending):
    layer = fp8_layer()
    layer.set_is_first_microbatch()
    first = output(layer)
    zero_fc2(layer)
    assert first.any()
    assert torch.equal(output(layer), first)
    ending(layer)
    assert not output(layer).any()


@pytest.mark.parametrize("scheduled", [False, True])
def test_nothing_is_cached_without_a_schedule_or_against_the_config(scheduled):
    layer = fp8_layer(disable_parameter_transpose_cache=scheduled)
    if scheduled:
        layer.set_is_first_microbatch()
    assert output(layer).any()
    zero_fc2(layer)
    assert not output(layer).any()


def test_first_last_layers_bf16_exempts_the_ends():
    ends, exact = {"num_layers": 3, "first_last_layers_bf16": True}, output(fp8_layer(fp8=None))
    layers = [fp8_layer(number, **ends) for number in (1, 2, 3)]
    assert [torch.equal(output(layer), exact) for layer in layers] == [True, False, True]
    layers[0].experts.layer_number = None
    with pytest.raises(ValueError, match="does not know its layer"):
        output(layers[0])


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"fp8": "hybrid"}, "formats other than e4m3"),
        ({"fp8_recipe": "tensorwise"}, "recipes other than blockwise"),
        ({"fp8_param": True}, "parameters stored in FP8"),
        ({"moe_ffn_hidden_size": 192}, "no multiple of 128"),
        ({"activation_func": torch.tanh}, "cannot fuse this activation_func"),
    ],
)
def test_other_fp8_is_refused_by_name(edit, reason):
    from moeconf_kernels.megatron import FusedExperts

    with pytest.raises(ValueError, match=reason):
        FusedExperts(2, fp8_config(**edit))
