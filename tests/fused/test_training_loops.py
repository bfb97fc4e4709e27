"""What real training loops ask of the op: autocast, freezing, checkpointing, compiling."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moeconf_kernels import Activation, fused_experts, reference_experts
from tests.fused.problems import assert_close, make_problem, saved_by, soil_memory, with_adapters

pytestmark = pytest.mark.triton


def test_only_the_preactivation_and_the_tables_are_kept(device):
    problem = make_problem(device, bias=True)
    arguments = {tensor.data_ptr() for tensor in problem.tensors.values()}
    own = {t.data_ptr(): t for t in saved_by(problem.forward) if t.data_ptr() not in arguments}
    assert sorted((tuple(t.shape), str(t.dtype)) for t in own.values()) == [
        ((6,), "torch.int32"),
        ((10, 4), "torch.int32"),
        ((37, 2), "torch.int32"),
        ((74,), "torch.int32"),
        ((74, 48), "torch.float32"),
    ]


def test_no_grad_keeps_nothing_and_gives_the_same_output(device):
    problem = make_problem(device)
    with torch.no_grad():
        assert saved_by(problem.forward) == []
        y = problem.forward()
    assert torch.equal(y, problem.forward())


@pytest.mark.parametrize("trained", ["x", "w1", "w2", "b1", "b2", "weights"])
def test_any_one_argument_can_be_the_only_one_trained(device, trained):
    problem = make_problem(device, tokens=9, bias=True)
    for name, tensor in problem.tensors.items():
        tensor.requires_grad_(name == trained)
    assert set(problem.check()) == {"y", trained}


def test_frozen_experts_do_no_weight_gradient_work(device, monkeypatch):
    from moeconf_kernels.fused.portable import launch

    monkeypatch.setattr(launch, "wgrad", lambda *_: pytest.fail("it was computed"))
    problem = make_problem(device)
    problem.tensors["w1"].requires_grad_(False)
    problem.tensors["w2"].requires_grad_(False)
    assert set(problem.check()) == {"y", "x", "weights"}


def test_autocast_with_float32_weights(device):
    problem = make_problem(device, bias=True)
    problem.tensors["x"] = problem.tensors["x"].detach().bfloat16().requires_grad_()
    found = problem.run(torch.autocast(device.type, torch.bfloat16)(fused_experts))
    assert (found["y"].dtype, found["w1"].dtype) == (torch.bfloat16, torch.float32)
    for name, expected in problem.run(reference_experts, torch.float32).items():
        assert_close(found[name], expected, 1e-2, name)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(device, reentrant):
    problem = make_problem(device)
    x, w1, w2, weights = problem.tensors.values()
    y = checkpoint(fused_experts, x, w1, w2, problem.expert_ids, weights, use_reentrant=reentrant)
    y.backward(problem.grad_y)
    plain = problem.run()
    assert all(torch.equal(tensor.grad, plain[name]) for name, tensor in problem.tensors.items())


def test_steps_on_dirty_memory_repeat_bit_for_bit(device):
    problem = make_problem(device, bias=True)
    problem.expert_ids[::4] = 5
    first = problem.run()
    soil_memory(device)
    assert all(torch.equal(tensor, first[name]) for name, tensor in problem.run().items())


def test_a_retained_graph_gives_the_same_gradients_twice(device):
    problem = make_problem(device, tokens=9)
    y, leaves = problem.forward(), list(problem.tensors.values())
    first = torch.autograd.grad(y, leaves, problem.grad_y, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(y, leaves, problem.grad_y)))


def test_a_dispatch_mode_sees_the_operators_and_changes_no_bit(device):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "moeconf":
                seen.append(operator.name().removeprefix("moeconf::"))
            return operator(*args, **kwargs or {})

    problem, seen = make_problem(device, tokens=9, bias=True), []
    problem.expert_ids[0, 0] = 5
    with Watch():
        found = problem.run()
    assert seen == ["sort_slots", "expand", "contract", "contract_backward", "expand_backward"]
    assert all(torch.equal(found[name], tensor) for name, tensor in problem.run().items())


def test_a_second_derivative_is_refused(device):
    problem = make_problem(device, tokens=9)
    x = problem.tensors["x"]
    (grad,) = torch.autograd.grad(problem.forward().square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize("adapted", [False, True])
def test_operators_pass_opcheck(device, adapted):
    def detached(*tensors):
        return [None if each is None else each.detach() for each in tensors]

    problem = make_problem(device, tokens=5, hidden=16, width=8, experts=3, bias=True)
    problem.expert_ids[0, 0] = 3
    x, w1, w2, weights, b1, b2, *factors = with_adapters(problem, ranks=(4, 4)).tensors.values()
    lora1, lora2 = (factors[:2], factors[2:]) if adapted else ([None] * 2, [None] * 2)
    ops, key = torch.ops.moeconf, Activation().key
    tables = ops.sort_slots(problem.expert_ids, 3)
    first = (x, w1, b1, *lora1, 2.0, tables, key, True, None, None)
    hidden, activated, projected1 = detached(*ops.expand(*first))
    second = (hidden.clone().requires_grad_(), weights, w2, b2, *lora2, 2.0, activated, tables, key)
    second += None, None
    projected2 = ops.contract(*second)[1]
    back1 = detached(hidden, x, w1, *lora1, projected1)
    back2 = detached(problem.grad_y, hidden, weights, w2.mT.contiguous().mT, b2, *lora2, projected2)
    calls = {
        ops.sort_slots: (problem.expert_ids, 3),
        ops.expand: first,
        ops.contract: second,
        ops.expand_backward: (*back1, 2.0, tables, [True] * 3 + [adapted] * 2, None, None),
        ops.contract_backward: (*back2, 2.0, tables, key, [True] * 4 + [adapted] * 2, None, None),
    }
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_token_count(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(fused_experts, fullgraph=True, dynamic=True, backend=backend)
    activation = Activation("quick_gelu", clamp=0.8, linear_offset=1.0)
    make_problem(device, tokens=7, activation=activation).run(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        problem = make_problem(device, tokens=19, activation=activation)
        found = problem.run(compiled)
    assert all(torch.equal(found[name], tensor) for name, tensor in problem.run().items())
