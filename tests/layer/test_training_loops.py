"""The layer inside the things that trainers wrap around it."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.layer import cases
from tests.layer.cases import (
    BATCH,
    HIDDEN,
    SEQ,
    assert_close,
    make_batch,
    make_layer,
    observed,
    step,
)

STATEFUL = cases.BIASED | cases.EVERY_LOSS | {"moe_input_jitter_eps": 0.1}


def checkpointed(layer, reentrant):
    return lambda x, **extras: checkpoint(partial(layer, **extras), x, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    "own", [{}, cases.recompute("moe"), cases.recompute("moe_act") | cases.offload("moe_act")]
)
@pytest.mark.parametrize("edit", [STATEFUL, cases.QUANTILES], ids=["losses", "quantiles"])
def test_recomputation_counts_each_micro_batch_once(edit, own, reentrant):
    plain, layer = make_layer(edit), make_layer(edit, own)
    call = None if reentrant is None else checkpointed(layer, reentrant)
    for seed in 0, 1:
        assert_close(step(layer, make_batch(seed), call), step(plain, make_batch(seed)))
    assert layer.statistics().tokens_per_expert.sum() == 2 * SEQ * BATCH * 2
    assert_close(observed(layer), observed(plain))
    layer.finish_step()
    plain.finish_step()
    assert_close(layer.state_dict(), plain.state_dict())
    assert not any(value.any() for value in observed(layer).values())


@pytest.mark.parametrize("edit", [STATEFUL, cases.QUANTILES], ids=["losses", "quantiles"])
def test_passes_that_do_not_train_leave_no_trace(edit):
    layer, x = make_layer(edit), make_batch()[0]
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not layer(x).requires_grad
    layer.eval()(x)
    assert not any(value.any() for value in observed(layer).values())
    layer.finish_step()
    assert_close(layer.state_dict(), before, 0)


def test_the_loss_scale_may_be_set_between_forward_and_backward():
    early, late = make_layer(), make_layer()
    early.set_loss_scale(5)

    def forward_then_set(x, **extras):
        y = late(x)
        late.set_loss_scale(torch.tensor([5.0]))
        return y

    assert_close(step(late, make_batch(), forward_then_set), step(early, make_batch()), 0)


@pytest.mark.parametrize("edit", [cases.DEEPSEEK, cases.HASHED, cases.CAPACITY | cases.BY_POSITION])
def test_batch_first_is_the_transpose(edit):
    batch, layer = make_batch(masked=True), make_layer(edit, batch_first=True)
    found = step(
        layer, batch, lambda x, **extras: layer(x.transpose(0, 1), **extras).transpose(0, 1)
    )
    assert_close(found, step(make_layer(edit), batch))


@pytest.mark.parametrize("edit", [cases.DEEPSEEK, cases.HASHED])
def test_a_matrix_of_tokens_is_one_sequence(edit):
    x, grad, extras = make_batch(masked=True)
    batch = x[:, 2:], grad[:, 2:], {name: values[2:] for name, values in extras.items()}
    layer = make_layer(edit)

    def flat(x, **extras):
        return layer(x[:, 0], **{name: values[0] for name, values in extras.items()})[:, None]

    assert_close(step(layer, batch, flat), step(layer, batch), 0)


@pytest.mark.parametrize("feature", cases.ROUTER_FEATURES)
def test_no_tokens_give_zero_gradients(feature):
    layer = make_layer(cases.FEATURES[feature])
    found = step(layer, make_batch(seq=0))
    assert found["y"].shape == (0, BATCH, HIDDEN)
    assert not any(value.any() for value in (found | observed(layer)).values())


def test_position_policy_fills_each_expert_to_its_capacity():
    layer = make_layer(cases.BY_POSITION, {"moe_expert_capacity_factor": 0.3})
    ids, _ = layer.router(make_batch()[0])
    assert ids[ids >= 0].bincount().tolist() == [2] * 8
    assert layer.statistics().tokens_per_expert.tolist() == [2] * 8


def test_a_fixed_skew_favours_the_same_experts_on_every_pass():
    layer = make_layer({"moe_router_force_biased": -100.0})
    first, second = (layer.router(make_batch(seed)[0]).expert_ids.unique() for seed in (0, 1))
    assert len(first) == 2
    assert torch.equal(first, second)


def test_dropless_hybridep_keeps_padding_from_the_experts():
    layer, (x, _, extras) = make_layer(), make_batch(masked=True)
    expected = layer(x, **extras).masked_fill(extras["padding_mask"].T[..., None], 0)
    layer.config.moe_token_dispatcher_type = "flex"
    layer.config.moe_flex_dispatcher_backend = "hybridep"
    assert_close({"y": layer(x, **extras).detach()}, {"y": expected.detach()})


def test_transformer_engines_activation_is_the_tanh_gelu():
    own = make_layer({"activation_func": partial(torch.nn.functional.gelu, approximate="tanh")})
    engine = make_layer({"activation_func": "gelu", "use_te_activation_func": True})
    assert_close(step(engine, make_batch()), step(own, make_batch()), 1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "edit", [cases.GATED_SHARED, cases.LATENT_NORM | {"add_bias_linear": True}]
)
def test_autocast(edit, dtype):
    layer = make_layer(edit, {"moe_router_dtype": "fp32"})
    x, grad, extras = make_batch(dtype=torch.bfloat16)
    expected = step(layer, (x.float(), grad.float(), extras))
    found = step(layer, (x.to(dtype), grad, extras), torch.autocast("cpu", torch.bfloat16)(layer))
    assert found["y"].dtype == torch.bfloat16
    assert found["experts.w1"].dtype == torch.float32
    assert_close(found, expected, 3e-2)


def test_an_fp32_router_does_not_round_its_logits():
    layer = make_layer({"bf16": True, "moe_router_dtype": "fp32"})
    x = make_batch(dtype=torch.bfloat16)[0].flatten(0, 1)
    ids, weights = layer.router(x)
    exact = (x.double() @ layer.router.weight.double().T).gather(1, ids).softmax(1)
    assert_close({"weights": weights.detach()}, {"weights": exact.detach()}, 1e-6)


def test_frozen_experts_get_no_gradient():
    layer = make_layer()
    expected = step(layer, make_batch())
    layer.experts.requires_grad_(False)
    found = step(layer, make_batch())
    assert (found.pop("experts.w1"), found.pop("experts.w2")) == (None, None)
    assert_close(found, {name: expected[name] for name in found}, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.zeros(4, 2, 31)}, ValueError, r"\[4, 2, 31\]; expected \[seq, batch, 32\]"),
        ({"x": torch.zeros(32)}, ValueError, r"or \[tokens, 32\]"),
        ({"x": torch.zeros(4, 2, 32).long()}, TypeError, "floating-point"),
        ({"x": torch.zeros(4, 2, 32).half()}, TypeError, "float16, but the layer's weights are"),
        ({"x": torch.zeros(4, 2, 32, device="meta")}, ValueError, "meta, but the layer is on cpu"),
        ({"padding_mask": torch.zeros(4, 2)}, ValueError, r"expected \[batch, seq\] = \[2, 4\]"),
        ({"input_ids": torch.zeros(8).long()}, ValueError, r"input_ids has shape \[8\]"),
        ({"input_ids": None}, ValueError, "needs input_ids"),
        ({"input_ids": torch.zeros(2, 4)}, ValueError, "int32 or int64"),
        ({"input_ids": torch.full((2, 4), -1)}, IndexError, "out of range"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    right = {"x": torch.zeros(4, 2, 32), "input_ids": torch.zeros(2, 4).long()}
    with pytest.raises(error, match=message):
        make_layer(cases.HASHED)(**right | arguments)


def test_quantile_balancing_takes_no_mask():
    with pytest.raises(ValueError, match="no padding_mask"):
        step(make_layer(cases.QUANTILES), make_batch(masked=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
def test_lora_on_the_stacked_weights_equals_the_merged_layer(backend, device):
    peft = pytest.importorskip("peft")
    targets = ["experts.w1", "experts.w2", "router.weight"]
    lora = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    layer = make_layer(cases.FEW_EXPERTS, cases.BIASED, device=device, backend=backend)
    adapted, batch = peft.get_peft_model(layer, lora), make_batch(device=device)
    found = step(adapted, batch)
    adapters = [grad for name, grad in found.items() if "lora_" in name]
    assert len(adapters) == 6
    assert all(grad.any() for grad in adapters)
    assert layer.statistics().tokens_per_expert.any()
    assert_close({"y": found["y"]}, {"y": adapted.merge_and_unload()(batch[0]).detach()})


def test_a_reentrant_checkpoint_under_no_grad_is_not_counted():
    layer = make_layer({})
    x = make_batch(0)[0].requires_grad_()
    with torch.no_grad():
        checkpointed(layer, reentrant=True)(x)
    assert layer.statistics().tokens_per_expert.sum() == 0
    checkpointed(layer, reentrant=True)(x)
    assert layer.statistics().tokens_per_expert.sum() > 0
