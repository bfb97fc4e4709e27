"""What only a GPU can show. All tests share one shape, so that few kernels are compiled."""

import contextlib

import pytest
import torch

from moeconf_kernels.layer import build_moe_layer
from tests.layer import cases
from tests.layer.cases import assert_close, make_batch, make_config, make_layer, observed, step

pytestmark = [pytest.mark.gpu, pytest.mark.triton]
HIDDEN, INTERMEDIATE, SEQ, TOP_K = 256, 128, 170, 4
SHAPE = {
    "bf16": True,
    "hidden_size": HIDDEN,
    "moe_ffn_hidden_size": INTERMEDIATE,
    "moe_router_topk": TOP_K,
    "moe_router_dtype": "fp32",
    "init_method_std": 0.05,
}
DEEPSEEK = cases.DEEPSEEK | {"moe_shared_expert_intermediate_size": INTERMEDIATE}
ROUTERS = {
    "qwen": {},
    "deepseek": DEEPSEEK,
    "every loss": cases.FEATURES["per-token losses"] | {"moe_router_dtype": None},
    "quantiles": cases.QUANTILES,
    "hash": cases.HASHED,
    "capacity": cases.CAPACITY,
    "recomputed": DEEPSEEK | cases.recompute("moe"),
}


def build(*edits, backend="auto"):
    return make_layer(SHAPE, *edits, device="cuda", backend=backend)


def batch(seed=0, seq=SEQ, dtype=torch.bfloat16, masked=False):
    return make_batch(seed, "cuda", dtype, masked, seq, HIDDEN)


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_layer_goes_to_the_gpu_and_takes_triton_there():
    config = make_config(SHAPE, moe_grouped_gemm=True)
    layer = build_moe_layer(config)
    assert (layer.plan.backend, layer.experts.w1.is_cuda) == ("triton", True)
    assert len({float(expert.float().sum()) for expert in layer.experts.w1.detach()}) == 8
    moved = build_moe_layer(config, "cpu").cuda()
    assert moved.plan.backend == "triton"
    assert step(moved, batch())["x"].isfinite().all()


def test_the_plan_follows_the_weights_to_another_kernel_family():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    layer = build({"bf16": False})
    assert layer.plan.kernels == "portable"
    assert layer.bfloat16().plan.kernels == "hopper"
    assert "not 96" in build({"moe_ffn_hidden_size": 96}).plan.reasons["kernels"]


def test_an_fp32_router_matches_the_exact_gemm():
    layer, x = build(), batch()[0].flatten(0, 1)
    ids, weights = layer.router(x)
    exact = (x.double() @ layer.router.weight.double().T).gather(1, ids).softmax(1)
    assert_close({"weights": weights.detach()}, {"weights": exact.detach()}, 1e-5)


@pytest.mark.parametrize("router", ROUTERS)
def test_a_step_repeats_bit_for_bit_and_never_waits_for_the_host(router):
    layer, twin = build(ROUTERS[router]), build(ROUTERS[router])
    data = batch(masked=router != "quantiles")
    expected = step(twin, data)
    with no_host_sync():
        layer.set_loss_scale(1.0)
        found = step(layer, data)
        layer.statistics()
        layer.finish_step()
    assert_close(found, expected, 0)


@pytest.mark.parametrize("router", ["qwen", "deepseek", "recomputed"])
def test_a_training_step_can_be_captured(router):
    def train(layer, x, grad):
        y = layer(x)
        grads = torch.autograd.grad(y, [x, *layer.parameters()], grad)
        statistics = observed(layer)
        layer.finish_step()
        return {"y": y.detach(), **dict(enumerate(grads)), **statistics}

    layer, eager = build(ROUTERS[router]), build(ROUTERS[router])
    x, grad, _ = batch()
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for each in layer, eager:
            train(each, x.clone().requires_grad_(), grad)
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=warm_up):
        found = train(layer, x.requires_grad_(), grad)

    for seed in 1, 2:
        x.detach().copy_(batch(seed)[0])
        graph.replay()
        assert_close(found, train(eager, batch(seed)[0].requires_grad_(), grad), 1e-3)
    assert_close(layer.state_dict(), eager.state_dict(), 0)


def test_inductor_compiles_the_whole_layer_once():
    torch.compiler.reset()
    layer, eager = build(DEEPSEEK), build(DEEPSEEK)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for seq, stance in (SEQ, "default"), (SEQ + 20, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            found = step(layer, batch(seq=seq), compiled)
        assert_close(found, step(eager, batch(seq=seq)), 2e-2)
    assert_close(observed(layer), observed(eager), 1e-2)


def test_autocast_with_float32_weights():
    layer = build(DEEPSEEK, {"bf16": False})
    x, grad, extras = batch(dtype=torch.float32)
    mixed = torch.autocast("cuda", torch.bfloat16)(layer)
    found = step(layer, (x, grad.bfloat16(), extras), mixed)
    assert (found["y"].dtype, found["experts.w1"].dtype) == (torch.bfloat16, torch.float32)
    exact = build(DEEPSEEK, {"bf16": False}, backend="torch")
    assert_close(found, step(exact, (x, grad, extras)), 3e-2)


@pytest.mark.parametrize(
    ("module", "per_token"), [("expert_fc1", HIDDEN), ("moe_act", TOP_K * 2 * INTERMEDIATE)]
)
def test_offloading_frees_the_gpu_and_changes_no_result(module, per_token):
    def allocated_with_graph(layer):
        before = torch.cuda.memory_allocated()
        y = layer(data[0].clone())
        assert y.grad_fn is not None
        return torch.cuda.memory_allocated() - before

    plain, layer, data = build(), build(cases.offload(module)), batch()
    assert_close(step(layer, data), step(plain, data), 0)
    assert (
        allocated_with_graph(plain) - allocated_with_graph(layer)
        >= 2 * SEQ * cases.BATCH * per_token
    )
