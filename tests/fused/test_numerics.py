"""The kernels against the float32 reference: on a GPU if there is one, else interpreted."""

import pytest
import torch
from torch.nn import functional as F

from moeconf_kernels import Activation, reference_experts
from moeconf_kernels.activation import FUNCTIONS
from tests.fused.problems import TOLERANCE, assert_close, make_problem

pytestmark = pytest.mark.triton

ACTIVATIONS = [
    *(Activation(name, gated) for name in FUNCTIONS for gated in (True, False)),
    Activation("quick_gelu", interleaved=True, clamp=0.8, linear_offset=1.0),
    Activation(tanh_clamp=0.7, linear_tanh_clamp=1.5, linear_offset=0.5),
    Activation("squared_relu", gated=False, tanh_clamp=0.9),
]


def test_the_reference_is_the_sum_over_each_tokens_experts():
    problem = make_problem(torch.device("cpu"), tokens=9, bias=True)
    problem.expert_ids[0, 0], problem.expert_ids[1, 1] = 5, -1
    x, w1, w2, weights, b1, b2 = problem.tensors.values()
    expected = torch.zeros_like(x)
    for token, chosen in enumerate(problem.expert_ids.tolist()):
        for k, e in enumerate(chosen):
            if 0 <= e < 5:
                gate, linear = (w1[e] @ x[token] + b1[e]).chunk(2)
                expected[token] += weights[token, k] * (w2[e] @ (F.silu(gate) * linear) + b2[e])
    assert_close(problem.run(reference_experts)["y"], expected, 1e-6)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes_with_an_empty_expert_and_a_width_that_no_tile_divides(device, dtype):
    found = make_problem(device, tokens=70, hidden=72, width=100, dtype=dtype).check()
    assert found["y"].dtype == dtype
    assert not found["w1"][1].any()
    assert not found["w2"][1].any()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.key)
def test_activations(device, activation):
    make_problem(device, tokens=16, experts=3, activation=activation, bias=True).check()


def test_a_value_on_the_clamp_keeps_its_gradient():
    hidden = torch.tensor([[2.0, 2.5, 1.0, -2.0, 2.0, -2.5]], requires_grad=True)
    Activation("relu", clamp=2.0)(hidden).sum().backward()
    assert hidden.grad.tolist() == [[-2, 0, -2, 2, 2, 0]]


def test_large_inputs_saturate_the_activation_without_nan(device):
    problem = make_problem(device)
    problem.tensors["x"].data *= 200
    problem.check()


def test_an_activation_by_name_is_gated(device):
    make_problem(device, activation="gelu").check()


def test_a_callers_function_runs_between_the_products(device):
    def odd_gate(hidden):
        return hidden[:, 24:].sin() * hidden[:, :24]

    problem = make_problem(device, activation=odd_gate, bias=True)
    problem.expert_ids[::3, 0] = 5
    problem.check()


@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 1},
        {"experts": 1, "top_k": 1},
        {"experts": 3, "top_k": 3},
        {"tokens": 300, "experts": 3, "top_k": 1},
        {"tokens": 20, "experts": 40, "top_k": 10, "hidden": 16, "width": 8},
        {"tokens": 5, "hidden": 1, "width": 1},
        {"tokens": 5, "hidden": 17, "width": 1025, "experts": 3},
    ],
    ids=str,
)
def test_awkward_shapes(device, shape):
    make_problem(device, **shape).check()


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"transposed": True, "bias": True, "activation": Activation(interleaved=True)},
        {"hidden": 44, "width": 20},
    ],
    ids=["plain", "transposed", "unaligned"],
)
def test_the_portable_tiles_for_a_gpu_with_tma(device, monkeypatch, variant):
    from moeconf_kernels.fused import hardware

    gpu = hardware.gpu_of(device)._replace(multiprocessors=2)
    if device.type == "cpu":
        gpu = gpu._replace(capability=(10, 0))
    monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)
    monkeypatch.setenv("MOECONF_KERNELS", "portable")
    shape = {"tokens": 150, "hidden": 72, "width": 136, "experts": 3, "dtype": torch.float16}
    problem = make_problem(device, **shape | variant)
    problem.expert_ids[::9, 0] = 3
    problem.check()


def test_all_tokens_on_one_expert(device):
    problem = make_problem(device, tokens=150)
    problem.expert_ids.fill_(4)
    problem.check()


def test_no_tokens_give_zero_gradients(device):
    found = make_problem(device, tokens=0, bias=True).check()
    assert found["y"].shape == (0, 48)
    assert not any(found[name].any() for name in ("w1", "w2", "b1", "b2"))


@pytest.mark.parametrize("stray", [5, -1, 2**32, -(2**63)])
def test_ids_out_of_range_add_nothing_and_get_no_gradient(device, stray):
    problem = make_problem(device, bias=True)
    problem.expert_ids[::2, 0] = stray
    problem.expert_ids[3] = stray
    problem.tensors["weights"].data[3] = torch.nan
    found = problem.check()
    assert not found["weights"][problem.expert_ids == stray].any()
    assert not found["y"][3].any()


def test_every_id_out_of_range(device):
    problem = make_problem(device, bias=True)
    problem.expert_ids.fill_(5)
    assert not any(tensor.any() for tensor in problem.check().values())


def test_nan_in_one_token_stays_with_that_token_and_its_experts(device):
    problem = make_problem(device, activation=Activation("relu", clamp=2.0))
    problem.tensors["x"].data[7] = torch.nan
    found = problem.run()
    assert found["y"].isnan().any(dim=1).nonzero().flatten().tolist() == [7]
    spoilt = found["w2"].isnan().flatten(1).any(dim=1).nonzero().flatten()
    assert spoilt.tolist() == sorted(problem.expert_ids[7].tolist())


def test_transposed_weights_get_transposed_gradients(device):
    problem = make_problem(device, transposed=True)
    found = problem.check()
    assert all(found[name].stride() == problem.tensors[name].stride() for name in ("w1", "w2"))


def test_arguments_with_gaps(device):
    def with_gaps(tensor, filler):
        wide = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), filler)
        return wide[..., 1::2].copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    problem = make_problem(device, bias=True)
    problem.tensors = {name: with_gaps(t, torch.nan) for name, t in problem.tensors.items()}
    problem.expert_ids = with_gaps(problem.expert_ids.int(), 0)
    problem.grad_y = problem.grad_y[:1, :1].expand_as(problem.grad_y)
    problem.check()


@pytest.mark.parametrize("slots", [1, 255, 257, 1500])
def test_the_sort_is_stable(device, slots):
    generator = torch.Generator().manual_seed(slots)
    ids = torch.randint(-1, 38, (slots, 1), generator=generator).to(device)
    offsets, slot_of_row, row_of_slot, _ = torch.ops.moeconf.sort_slots(ids, 37)
    keys = torch.where(ids < 0, 37, ids).flatten()
    assert slot_of_row.tolist() == keys.argsort(stable=True).tolist()
    assert offsets.tolist() == [int((keys < expert).sum()) for expert in range(38)]
    assert row_of_slot.flatten().tolist() == slot_of_row.argsort().where(keys < 37, -1).tolist()
