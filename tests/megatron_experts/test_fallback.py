"""A layer that is not what the kernels compute runs Megatron's own forward, with one warning."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import moeconf_kernels
from moeconf.config.catalog import OWNERS
from moeconf.model.megatron_experts import OBSTACLES, why_not_our_experts
from tests.megatron_experts import stand_ins
from tests.megatron_experts.layers import (
    DEVICE,
    assert_same,
    build,
    gradients,
    is_fused,
    layer_with,
    megatron_config,
    one_rank,
    one_warning,
    pair,
    step,
)

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")), stand_ins.imported():
        yield


def last_mlp(experts):
    return experts.local_experts[-1] if hasattr(experts, "local_experts") else experts


def weight_name(experts):
    return "weight" if hasattr(experts, "local_experts") else "weight3"


def doubled(function):
    @functools.wraps(function)
    def patched(*args, **named):
        output, bias = function(*args, **named)
        return 2 * output, bias

    return patched


class Adapter(nn.Module):
    def __init__(self, to_wrap):
        super().__init__()
        self.to_wrap, self.scale = to_wrap, nn.Parameter(torch.tensor(2.0, device=DEVICE))

    def forward(self, *args):
        output, bias = self.to_wrap(*args)
        return self.scale * output, bias


class Tagged(torch.Tensor):
    pass


def add_adapter(experts, _):
    last_mlp(experts).linear_fc1 = Adapter(last_mlp(experts).linear_fc1)


def swap_class(experts, _):
    """As ModelOpt does."""
    linear = last_mlp(experts).linear_fc2
    linear.__class__ = type(
        "Quantized", (type(linear),), {"forward": doubled(type(linear).forward)}
    )


def patch_instance(experts, _):
    linear = last_mlp(experts).linear_fc2
    linear.forward = doubled(linear.forward)


def patch_class_of(find):
    def patch(experts, monkeypatch):
        cls = next(c for c in type(find(experts)).__mro__ if "forward" in vars(c))
        if not hasattr(cls.forward, "is_patched"):
            monkeypatch.setattr(cls, "forward", doubled(cls.forward))
            cls.forward.is_patched = True

    return patch


def hook(register, function):
    return lambda experts, _: getattr(last_mlp(experts).linear_fc1, register)(function)


def on_weight(apply):
    return lambda experts, _: apply(last_mlp(experts).linear_fc1, weight_name(experts))


def subclass_weight(linear, name):
    setattr(linear, name, nn.Parameter(getattr(linear, name).detach().as_subclass(Tagged)))


def transpose_storage(linear, name):
    weight = getattr(linear, name)
    weight.data = weight.data.T.contiguous().T


def change_activation(experts, _):
    last_mlp(experts).activation_func = torch.tanh


CHANGES = {
    "an adapter": (add_adapter, r"linear_fc1 is .*Adapter"),
    "another class": (swap_class, r"linear_fc2 is .*Quantized"),
    "a patched instance": (patch_instance, r"Linear\.forward is patched"),
    "a patched linear class": (
        patch_class_of(lambda experts: last_mlp(experts).linear_fc1),
        r"Linear\.forward is patched",
    ),
    "a patched class of experts": (patch_class_of(lambda each: each), r"MLP\.forward is patched"),
    "a forward hook": (
        hook("register_forward_hook", lambda _, __, out: (2 * out[0], out[1])),
        "has the hook",
    ),
    "a pre-hook": (
        hook("register_forward_pre_hook", lambda _, args: (2 * args[0], *args[1:])),
        "has the hook",
    ),
    "a backward hook": (
        hook("register_full_backward_pre_hook", lambda _, grads: (2 * grads[0], *grads[1:])),
        "has the hook",
    ),
    "a tensor subclass": (on_weight(subclass_weight), "weight is a Tagged"),
    "other strides": (on_weight(transpose_storage), "must be contiguous"),
    "another activation": (change_activation, "activation_func is not"),
}
SEQUENTIAL_ONLY = {
    "pruning": (on_weight(lambda *where: prune.l1_unstructured(*where, 0.5)), "has the hook"),
    "a parametrization": (
        on_weight(lambda *where: parametrize.register_parametrization(*where, nn.Tanh())),
        "linear_fc1 is .*Parametrized",
    ),
}


@pytest.mark.parametrize(
    ("grouped", "change"),
    [(False, each) for each in CHANGES | SEQUENTIAL_ONLY] + [(True, each) for each in CHANGES],
)
def test_a_change_after_the_build(grouped, change, monkeypatch):
    apply, reason = (CHANGES | SEQUENTIAL_ONLY)[change]
    spec = stand_ins.grouped_spec() if grouped else None
    config = megatron_config(gated_linear_unit=change != "another activation")
    own, ours = (build(config, fused, spec=spec) for fused in (False, True))
    for layer in own, ours:
        apply(layer.experts, monkeypatch)
    with one_warning(reason):
        for seed in 0, 1:
            assert_same(step(ours, seed), step(own, seed))
    assert_same(gradients(ours), gradients(own))
    assert not is_fused(ours)


def test_the_kernels_return_once_the_hook_is_gone():
    layer, fused = pair()[1], []
    for remove in False, True, False:
        if remove:
            handle = last_mlp(layer.experts).register_forward_hook(lambda *_: None)
        step(layer)
        fused.append(is_fused(layer))
        if remove:
            handle.remove()
    assert fused == [True, False, True]


def test_a_hook_on_the_experts_themselves_is_no_obstacle():
    own, ours = pair()
    for layer in own, ours:
        layer.experts.register_forward_hook(lambda _, __, out: (2 * out[0], None))
    assert_same(step(ours), step(own))
    assert is_fused(ours)


def test_a_hook_for_all_modules_sees_the_linear_layers():
    layer, seen = pair()[1], set()
    register = torch.nn.modules.module.register_module_forward_hook
    with register(lambda module, *_: seen.add(module)), one_warning("for all modules"):
        step(layer)
    assert last_mlp(layer.experts).linear_fc2 in seen


def test_a_patch_that_is_older_than_the_model(monkeypatch):
    from megatron.core.transformer.mlp import MLP

    monkeypatch.setattr(MLP, "forward", doubled(MLP.forward))
    with one_warning(r"MLP\.forward is patched"):
        own, ours = pair()
        assert_same(step(ours), step(own))


def test_fake_quantization_that_is_written_into_megatrons_class():
    """slime's image always has the method, and a variable turns it on."""
    own, ours = (build(megatron_config(), fused, spec=stand_ins.grouped_spec()) for fused in (0, 1))
    plain = step(ours)
    assert is_fused(ours)
    for layer in own, ours:
        layer.experts.linear_fc1.fake_quantizes = True
    with one_warning("_get_weight_tensors transforms the weights"):
        quantized = step(ours)
    assert_same(quantized, step(own))
    assert not torch.allclose(quantized["y"], plain["y"], atol=0.1)


def test_fake_quantization_that_is_patched_in(monkeypatch):
    own, ours = (build(megatron_config(), fused, spec=stand_ins.grouped_spec()) for fused in (0, 1))
    cls = type(ours.experts.linear_fc1).__base__
    monkeypatch.setattr(cls, "_get_weight_tensors", lambda x: [w.tanh() for w in x._all("weight")])
    with one_warning("_get_weight_tensors is patched"):
        assert_same(step(ours), step(own))


def test_autocast_to_another_dtype():
    own, ours = pair()
    x, probs = torch.randn(8, 32, device=DEVICE), torch.rand(8, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16), one_warning("autocast"):
        found, expected = (each.experts(x, torch.full((4,), 2), probs)[0] for each in (ours, own))
    assert torch.equal(found, expected)


def test_calibration_in_transformer_engine():
    layer = build(megatron_config(), True, spec=stand_ins.grouped_spec())
    with mock.patch.object(stand_ins.STATE, "calibrating", True), one_warning("calibrating"):
        step(layer)


def test_a_setting_that_we_lack_is_named_once_as_the_model_is_built():
    config = megatron_config(activation_func_fp8_input_store=True)
    with one_warning("activation_func_fp8_input_store"):
        layers = [build(config, fused=True) for _ in range(2)]
    step(layers[0])
    assert not is_fused(layers[0])
    with pytest.raises(ValueError, match="activation_func_fp8_input_store"):
        moeconf_kernels.megatron.FusedExperts(4, config)


def test_a_config_that_changes_later_is_followed():
    own, ours = pair()
    step(ours)
    for layer in own, ours:
        layer.experts.config.activation_func_clamp_value = 0.5
    assert_same(step(ours), step(own))
    assert is_fused(ours)
    ours.experts.config.activation_func_fp8_input_store = True
    with one_warning("activation_func_fp8_input_store"):
        step(ours)


def test_somebody_elses_experts_stay():
    class Theirs(nn.Identity):
        pass

    with one_warning("the experts are Theirs"):
        experts = build(megatron_config(), True, spec=layer_with(Theirs)).experts
    assert vars(experts).keys() == vars(Theirs()).keys()


def test_every_obstacle_is_a_field_and_some_depend_on_the_release():
    assert {obstacle.field for obstacle in OBSTACLES} <= OWNERS.keys()
    config = megatron_config(bias_activation_fusion=True, activation_func_clamp_value=3.0)
    assert "activation_func_clamp_value" in why_not_our_experts(config, "0.19")
    assert why_not_our_experts(config, "0.20") is None


def test_the_sequential_experts_clamp_before_the_bias():
    edit = {"activation_func": "quick_gelu", "activation_func_clamp_value": 1.0}
    edit |= {"add_bias_linear": True, "bias_activation_fusion": True}
    config = megatron_config(**edit, moe_grouped_gemm=True)
    assert why_not_our_experts(config, "0.20") is None
    with one_warning("before the bias"):
        build(config, fused=True)  # the spec is a sequential one all the same


@pytest.mark.parametrize(
    "edit", [{}, {"delay_wgrad_compute": True}, {"glu_linear_offset": 1.0}], ids=str
)
def test_the_op_fuser_is_replaced_only_where_it_computes_the_same(edit):
    config = megatron_config()
    vars(config).update(edit, use_transformer_engine_op_fuser=True)
    assert bool(why_not_our_experts(config, "0.20")) == bool(edit)
