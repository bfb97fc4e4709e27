"""The weights' gradients take the way that Megatron's own would."""

import contextlib

import pytest
import torch

import moeconf_kernels
from tests.megatron_experts import stand_ins
from tests.megatron_experts.layers import (
    DEVICE,
    assert_same,
    build,
    gradients,
    in_ddp,
    is_fused,
    layer_with,
    megatron_config,
    one_rank,
    pair,
    parameters_of,
    step,
)

pytestmark = pytest.mark.triton
SPECS = {
    "grouped": stand_ins.grouped_spec,
    "sequential": stand_ins.sequential_spec,
    "FusedExperts": lambda: layer_with(moeconf_kernels.megatron.FusedExperts),
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")), stand_ins.imported():
        yield


def plain_and_ours(kind, fusion, delay=False, **edit):
    """The first gives its gradients to autograd at once."""
    config = megatron_config(add_bias_linear=True, **edit)
    vars(config).update(gradient_accumulation_fusion=fusion, delay_wgrad_compute=delay)
    ours = build(config, True, spec=SPECS[kind]())
    plain = build(megatron_config(add_bias_linear=True, **edit), False)
    for name, parameter in parameters_of(plain).items():
        parameter.data.copy_(parameters_of(ours)[name])
    return plain, ours


def weights_of(layer):
    return [each for name, each in parameters_of(layer.experts).items() if "weight" in name]


@pytest.mark.parametrize(
    ("kind", "fusion", "settings"),
    [
        ("grouped", False, {}),
        ("grouped", True, {}),
        ("sequential", True, {"use_distributed_optimizer": True}),
        ("FusedExperts", True, {"use_distributed_optimizer": True, "overlap_grad_reduce": True}),
        ("grouped", True, {"use_distributed_optimizer": True, "overlap_grad_reduce": True}),
    ],
)
def test_micro_batches_add_up_in_main_grad(kind, fusion, settings):
    plain, ours = plain_and_ours(kind, fusion, hidden_size=30, moe_ffn_hidden_size=21)
    step(ours)  # DDP then moves the weights, which the kernels must follow
    for layer in plain, ours:
        layer.zero_grad()
        ddp = in_ddp(layer, grad_reduce_in_fp32=True, bucket_size=2000, **settings)
        for parameter in layer.parameters():
            parameter.data.mul_(0.5)
        ddp.zero_grad_buffer()
        with ddp.no_sync():
            step(ddp, seed=1)
        step(ddp, seed=2)
        ddp.finish_grad_sync()
    assert is_fused(ours)
    assert_same(gradients(ours, "main_grad"), gradients(plain, "main_grad"))
    assert all(w.grad is None and w.grad_added_to_main_grad == fusion for w in weights_of(ours))


def with_a_penalty(y, x, weights):
    (y + sum(weight.square().sum() for weight in weights)).backward()


def masked_by_a_hook(y, x, weights):
    weights[1].register_hook(torch.zeros_like)
    y.backward()


def only_for_the_input(y, x, weights):
    torch.autograd.grad(y, x)


def only_for_the_weights(y, x, weights):
    for weight, gradient in zip(weights, torch.autograd.grad(y, weights), strict=True):
        weight.main_grad -= gradient


@pytest.mark.parametrize("kind", ["sequential", "FusedExperts"])
@pytest.mark.parametrize(
    "backward", [with_a_penalty, masked_by_a_hook, only_for_the_input, only_for_the_weights]
)
def test_without_fusion_they_go_through_autograd(kind, backward):
    plain, ours = plain_and_ours(kind, fusion=False)
    rows = torch.randn(5, 2, 32, device=DEVICE)
    for layer in plain, ours:
        x, named = rows.clone().requires_grad_(), sorted(parameters_of(layer.experts).items())
        backward(in_ddp(layer)(x)[0].sum(), x, [parameter for _, parameter in named])
    for name, expected in gradients(plain, "main_grad").items():
        torch.testing.assert_close(
            gradients(ours, "main_grad")[name], expected, rtol=1e-3, atol=1e-3
        )


def test_the_gradient_that_ddp_throws_away_is_one_tensor_for_all_experts():
    ours, seen = plain_and_ours("grouped", fusion=True)[1], []
    for weight in weights_of(ours)[:4]:
        weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad))
    step(in_ddp(ours))
    assert [each.data_ptr() for each in seen] == [seen[0].data_ptr()] * 4


@pytest.mark.parametrize(
    ("obstacle", "visited"), [(None, 2), ("overlap", 8), ("a tensor hook", 5), ("CUDA graphs", 8)]
)
def test_autograd_visits_each_weight_only_where_a_hook_has_work(obstacle, visited):
    plain, ours = plain_and_ours("grouped", fusion=True)
    ddp = in_ddp(ours, overlap_grad_reduce=obstacle == "overlap")
    if obstacle == "a tensor hook":
        weights_of(ours)[2].register_hook(lambda _: None)
    if obstacle == "CUDA graphs":
        ours.config.cuda_graph_impl = "local"
    inputs = torch.randn(8, 32, device=DEVICE), torch.full((4,), 2), torch.rand(8, device=DEVICE)
    y, expected = (layer.experts(*inputs)[0] for layer in (ours, plain))
    leaves = [node.variable for node, _ in y.grad_fn.next_functions if node is not None]
    assert sum(each.dim() == 2 for each in leaves) == visited
    with ddp.no_sync():
        (y + expected).sum().backward()
    assert_same(gradients(ours.experts, "main_grad"), gradients(plain.experts))


@pytest.mark.parametrize("overwrite", [False, True])
def test_fsdp_lends_main_grad_on_demand(overwrite):
    plain, ours = plain_and_ours("grouped", fusion=True)
    for weight in weights_of(ours):
        lent = torch.ones_like(weight)
        weight.__dict__.update(__fsdp_param__=True, grad_added_to_main_grad=False)
        weight.get_main_grad, weight.overwrite_main_grad = lambda lent=lent: lent, overwrite
    step(ours), step(plain)
    found = {
        name: p.main_grad for name, p in parameters_of(ours.experts).items() if "weight" in name
    }
    before = 0 if overwrite else 1
    assert_same(found, {name: gradients(plain.experts)[name] + before for name in found})


@pytest.mark.parametrize("kind", SPECS)
@pytest.mark.parametrize("fusion", [False, True])
def test_delayed_gradients_come_in_backward_dw(kind, fusion):
    plain, ours = plain_and_ours(kind, fusion, delay=True)
    with in_ddp(ours, delay_wgrad_compute=True).no_sync():
        step(ours, seed=1), step(ours, seed=2)
        assert not any(each.any() for each in gradients(ours.experts, "main_grad").values())
        for seed in 1, 2:
            step(plain, seed)
            ours.experts.backward_dw()
            assert_same(gradients(ours.experts, "main_grad"), gradients(plain.experts))
    assert is_fused(ours)
    assert all(each.grad is None for each in ours.experts.parameters())


@pytest.mark.parametrize("kind", SPECS)
def test_delayed_gradients_without_ddp(kind):
    plain, ours = plain_and_ours(kind, fusion=False, delay=True)
    step(plain), step(ours)
    ours.experts.backward_dw()
    assert_same(gradients(ours), gradients(plain))


def test_transformer_engine_learns_that_the_first_micro_batch_has_run():
    """Otherwise a fallback later in the step would overwrite `main_grad`."""
    ours = plain_and_ours("grouped", fusion=True)[1]
    linears = ours.experts.linear_fc1, ours.experts.linear_fc2
    linears[0]._fp8_workspaces["weight0"] = "of the step before"
    step(ours)
    assert [(each.is_first_microbatch, each._fp8_workspaces) for each in linears] == [
        (False, {})
    ] * 2


@pytest.mark.parametrize("registered", [False, True])
def test_a_weight_that_changes_in_place_between_the_passes_is_an_error(registered):
    layer = build(megatron_config(), registered)
    y = layer(torch.randn(20, 2, 32, device=DEVICE, requires_grad=True))[0]
    with torch.no_grad():
        weights_of(layer)[-1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_weights_may_move_between_the_two_passes():
    own, ours = pair()

    def move(_):
        for weight in ours.experts.parameters():
            left.append(weight.data)
            weight.data = weight.data.clone()
            left[-1].fill_(torch.nan)

    left = []
    ours.experts.register_forward_hook(lambda _, __, out: out[0].register_hook(move) and None)
    assert_same(step(ours), step(own))
    assert len(left) == 8


@pytest.mark.parametrize("fusion", [False, True])
def test_frozen_experts_get_no_gradient(fusion):
    plain, ours = plain_and_ours("grouped", fusion)
    ours.experts.linear_fc1.requires_grad_(False)
    ours.experts.linear_fc2.weight1.requires_grad_(False)
    with in_ddp(ours).no_sync() if fusion else contextlib.nullcontext():
        assert_same(step(ours), step(plain))
    kind = "main_grad" if fusion else "grad"
    found = {name: getattr(each, kind, None) for name, each in parameters_of(ours.experts).items()}
    found = {name: each for name, each in found.items() if each is not None}
    assert len(found) == 7
    assert_same(found, {name: gradients(plain.experts)[name] for name in found})


def test_a_rank_without_rows_gives_zero_gradients():
    experts = pair()[1].experts
    x, probs = torch.empty(0, 32, device=DEVICE), torch.empty(0, device=DEVICE)
    y, bias = experts(x.requires_grad_(), torch.zeros(4, dtype=torch.int64), probs)
    y.sum().backward()
    assert (y.shape, x.grad.shape, bias) == ((0, 32), (0, 32), None)
    assert not any(each.any() for each in gradients(experts).values())
