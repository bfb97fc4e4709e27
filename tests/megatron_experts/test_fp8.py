"""Our experts inside Megatron's MoE layer, in blockwise FP8."""

import weakref
from unittest import mock

import pytest
import torch

from moeconf_kernels import reference_experts
from moeconf_kernels.megatron import cache_quantized_weights
from tests.fused.problems import assert_close
from tests.megatron_experts import stand_ins
from tests.megatron_experts.layers import (
    DEVICE,
    build,
    in_ddp,
    is_fused,
    layer_with,
    megatron_config,
    one_rank,
    one_warning,
    parameters_of,
)
from tests.megatron_experts.training import AsIfOnCuda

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
ENDS = {"num_layers": 3, "first_last_layers_bf16": True}
COUNTS = torch.tensor([9, 5])


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")), stand_ins.imported():
        yield


def fp8_config(**edit):
    config = megatron_config(**SMALL)
    vars(config).update(FP8 | edit)  # the constructor wants Transformer Engine for FP8
    return config


def fp8_layer(number=1, spec=None, **edit):
    return build(fp8_config(**edit), fused=True, number=number, spec=spec)


def grouped_layer(**edit):
    """Megatron's constructor wants Transformer Engine's padding for FP8."""
    layer = fp8_layer(spec=stand_ins.grouped_spec(), **edit | {"fp8": None})
    layer.config.fp8 = "e4m3"
    return layer


def make_rows():
    generator = torch.Generator().manual_seed(0)
    x, grad_y = torch.randn(2, 14, 128, generator=generator).to(DEVICE, torch.bfloat16)
    probs = torch.rand(14, generator=generator).to(DEVICE)
    return x.requires_grad_(), probs.requires_grad_(), grad_y


@torch.no_grad()
def output(layer):
    x, probs, _ = make_rows()
    return layer.experts(x, COUNTS, probs)[0]


@pytest.mark.parametrize(("in_main_grad", "float32_scales"), [(False, "0"), (True, "1")])
def test_outputs_and_gradients(in_main_grad, float32_scales, monkeypatch):
    from moeconf_kernels.megatron import FusedExperts

    monkeypatch.setenv("NVTE_FP8_BLOCK_SCALING_FP32_SCALES", float32_scales)
    spec = layer_with(FusedExperts) if in_main_grad else None
    layer = fp8_layer(spec=spec, add_bias_linear=True, gradient_accumulation_fusion=in_main_grad)
    x, probs, grad_y = make_rows()
    _ddp = in_main_grad and in_ddp(layer, grad_reduce_in_fp32=True)  # its hooks live as long as it
    parameters = parameters_of(layer.experts)
    parts = {
        f"{kind[0]}{n}": [parameters[f"linear_fc{n}.{kind}{e}"] for e in range(2)]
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


def zero_weights(layer):
    """As optimizers write: autograd does not see it."""
    for parameter in layer.experts.parameters():
        parameter.data.zero_()


def run_schedule(layer, micro_batches=2):
    """One step under Megatron's own schedule."""
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward(_, model):
        x, probs, _ = make_rows()
        outputs.append(model.experts(x, COUNTS, probs)[0])
        return outputs[-1].float().sum(), lambda loss: (loss.clone(), {})

    layer.model_type, outputs = ModelType.encoder_or_decoder, []
    layer.set_input_tensor = lambda _: None
    sizes = {"num_microbatches": micro_batches, "seq_length": 14, "micro_batch_size": 1}
    with AsIfOnCuda():
        schedule = get_forward_backward_func()
        schedule(forward_step_func=forward, data_iterator=None, model=layer, **sizes)
    return outputs


@pytest.fixture
def copies(monkeypatch):
    """Weak references to the quantized weights, as they are made."""
    from moeconf_kernels.fused.fp8 import quantize

    def record(*args):
        weight = make(*args)
        made.append(weakref.ref(weight.values))
        return weight

    make, made = quantize.empty_weight, []
    monkeypatch.setattr(quantize, "empty_weight", record)
    return made


@pytest.mark.parametrize("disabled", [False, True])
def test_a_schedule_quantizes_each_weight_once_and_leaves_no_copy_behind(copies, disabled):
    layer = fp8_layer(disable_parameter_transpose_cache=disabled)
    first, second = run_schedule(layer)
    assert len(copies) == (8 if disabled else 4)  # both weights, and their transposes
    assert all(copy() is None for copy in copies)
    assert first.any()
    assert torch.equal(first, second)
    zero_weights(layer)
    assert not output(layer).any()


def test_nothing_is_cached_outside_a_schedule():
    layer = fp8_layer()
    layer.set_is_first_microbatch()
    assert output(layer).any()
    zero_weights(layer)
    assert not output(layer).any()


@pytest.mark.parametrize("change", ["in place", "moved"])
def test_a_change_that_can_be_seen_ends_a_copy_early(change):
    layer = fp8_layer()
    with cache_quantized_weights(), torch.no_grad():
        assert output(layer).any()
        for weight in layer.experts.parameters():
            if change == "moved":
                weight.data = torch.zeros_like(weight)
            else:
                weight.zero_()
        assert not output(layer).any()


@pytest.mark.parametrize("number", [1, 2], ids=["a layer in bf16", "a layer in FP8"])
def test_megatron_may_free_the_rows_after_the_forward_pass(number):
    """It does under EP overlap, up to 0.19, in every layer of a model with FP8."""

    def gradients(free):
        layer, (x, probs, grad_y) = fp8_layer(number, **ENDS), make_rows()
        rows = x.clone()
        y = layer.experts(rows, COUNTS, probs)[0]
        if free:
            rows.data.fill_(torch.nan)
        y.backward(grad_y)
        return [each.grad for each in (x, *layer.experts.parameters())]

    assert all(map(torch.equal, gradients(free=True), gradients(free=False)))


def test_transformer_engines_layers_follow_its_autocast():
    layer, in_fp8, exact = grouped_layer(), fp8_layer(), fp8_layer(fp8=None)
    for each in in_fp8, exact:
        each.load_state_dict(layer.state_dict())
    with stand_ins.autocast(stand_ins.Float8BlockScaling()):
        assert torch.equal(output(layer), output(in_fp8))
    assert layer.experts.linear_fc1.fp8  # its `_extra_state` depends on it
    assert torch.equal(output(layer), output(exact))
    assert is_fused(layer)


@pytest.mark.parametrize(
    "edit",
    [{"power_2_scale": False}, {"w_block_scaling_dim": 1}, {"backward_override": "dequantized"}],
    ids=str,
)
def test_another_recipe_is_left_to_transformer_engine(edit):
    layer, recipe = grouped_layer(), stand_ins.Float8BlockScaling(**edit)
    layer.experts.quantization_padding = lambda rows, counts: (rows, counts)
    layer.experts.quantization_unpadding = lambda rows, counts: rows
    with stand_ins.autocast(recipe), one_warning("lack Transformer Engine's recipe"):
        output(layer)


def test_float32_scales_are_followed():
    layer = grouped_layer()
    with stand_ins.autocast(stand_ins.Float8BlockScaling()):
        usual = output(layer)
    with (
        mock.patch.dict("os.environ", NVTE_FP8_BLOCK_SCALING_FP32_SCALES="1"),
        stand_ins.autocast(stand_ins.Float8BlockScaling(power_2_scale=False)),
    ):
        assert not torch.equal(output(layer), usual)
    assert is_fused(layer)


def test_first_last_layers_bf16_exempts_the_ends():
    exact = output(fp8_layer(fp8=None))
    layers = [fp8_layer(number, **ENDS) for number in (1, 2, 3)]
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
