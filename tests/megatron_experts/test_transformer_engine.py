"""A MoE layer of Transformer Engine's modules, with the fused experts and without."""

import contextlib
import pickle

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from moeconf_kernels.megatron.notices import warn_of_fallback
from tests.megatron_experts.with_transformer_engine import (
    EXPERTS,
    HIDDEN,
    SEQUENCE,
    TOLERANCE,
    VOCABULARY,
    assert_all_close,
    assert_same_state,
    each_kind,
    each_precision,
    jobs,
    model_config,
    normal,
    one_rank,
    small_config,
)

pytestmark = pytest.mark.gpu
# Multiples of 16, which is how the flex dispatcher pads for FP8. One expert has no rows.
COUNTS = [48, 0, 176, 32]
ROWS = sum(COUNTS)


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    yield from one_rank(tmp_path_factory.mktemp("world"))


def in_precision_of(layer):
    from megatron.core.fp8_utils import get_fp8_context

    return get_fp8_context(layer.config)


def layer_in_ddp(config, fused, **ddp_settings):
    layer = jobs.build_layer(config, fused)
    for name, parameter in layer.named_parameters():
        if "bias" in name:
            parameter.data.normal_()
    ddp = jobs.in_ddp(layer, **ddp_settings)
    layer.set_is_first_microbatch()
    return layer, ddp


def main_grads(module):
    return {name: each.main_grad.clone() for name, each in module.named_parameters()}


def through_layer(layer, seed=0):
    """Forward and backward. Returns how many layers ran fused, and the results."""
    x, grad_y = normal(2, SEQUENCE, 2, HIDDEN, seed=seed)
    with in_precision_of(layer):
        y, _ = layer(x.requires_grad_())
    fused_layers = jobs.fused_layers(y)
    y.backward(grad_y)
    return fused_layers, {f"y{seed}": y.detach(), f"x{seed}": x.grad}


def make_rows(seed=0):
    x, grad_y = normal(2, ROWS, HIDDEN, seed=seed)
    probs = normal(ROWS, seed=seed + 1).float().sigmoid()
    return x.clone().requires_grad_(), probs.requires_grad_(), grad_y


def through_experts(layer, counts, x, probs, grad_y):
    x.grad = probs.grad = None
    with in_precision_of(layer):
        y, _ = layer.experts(x, counts, probs)
    y.backward(grad_y)
    return {"y": y.detach(), "x": x.grad, "probs": probs.grad}


@each_kind
@each_precision
def test_a_registered_model_is_the_unregistered_one(kind, precision):
    own, ours = (
        jobs.build_gpt(model_config(kind, precision), fused, VOCABULARY, SEQUENCE)
        for fused in (False, True)
    )

    def described(model):
        return (
            [(name, type(each)) for name, each in model.named_modules()],
            [(name, type(each), vars(each).keys()) for name, each in model.named_parameters()],
            [(key, type(each)) for key, each in model.sharded_state_dict().items()],
        )

    assert described(ours) == described(own)
    assert any("experts" in key and "_extra_state" in key for key in ours.state_dict())
    assert_same_state(ours.state_dict(), own.state_dict())


def compare_two_micro_batches(kind, precision, **settings):
    results = []
    for fused in False, True:
        layer, _ddp = layer_in_ddp(small_config(kind, precision, **settings), fused)
        (first, of_first), (second, of_second) = through_layer(layer, 0), through_layer(layer, 1)
        assert first == second == int(fused)
        results.append(of_first | of_second | main_grads(layer))
    assert_all_close(results[1], results[0], TOLERANCE[precision])


@each_kind
@each_precision
@pytest.mark.parametrize("in_kernel", [False, True], ids=["by autograd", "in the kernel"])
def test_outputs_and_accumulated_gradients(kind, precision, in_kernel):
    compare_two_micro_batches(kind, precision, gradient_accumulation_fusion=in_kernel)


UNFUSED_BIAS = {"bias_activation_fusion": False, "bias_dropout_fusion": False}


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("bf16", {"add_bias_linear": True, **UNFUSED_BIAS}),
        ("fp8", {"add_bias_linear": True, **UNFUSED_BIAS}),
        ("bf16", {"moe_token_dispatcher_type": "allgather"}),
        ("bf16", {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}),
        ("bf16", {"moe_shared_expert_intermediate_size": 128}),
        ("bf16", {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]}),
        ("fp8", {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]}),
        ("fp8", {"moe_router_padding_for_quantization": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_other_settings(precision, settings):
    compare_two_micro_batches("grouped", precision, **settings)


@each_kind
@each_precision
def test_without_ddp_the_gradients_are_in_grad(kind, precision):
    results = []
    for fused in False, True:
        config = small_config(kind, precision, gradient_accumulation_fusion=False)
        layer = jobs.build_layer(config, fused)
        fused_layers, found = through_layer(layer)
        assert fused_layers == int(fused)
        results.append(found | {name: each.grad for name, each in layer.named_parameters()})
    assert_all_close(results[1], results[0], TOLERANCE[precision])


@each_kind
def test_fp8_is_on_only_inside_transformer_engines_context(kind):
    outputs = []
    for precision, inside in ("bf16", False), ("fp8", False), ("fp8", True):
        layer, _ddp = layer_in_ddp(small_config(kind, precision), fused=True)
        x, probs, _ = make_rows()
        with in_precision_of(layer) if inside else contextlib.nullcontext():
            outputs.append(layer.experts(x, torch.tensor(COUNTS), probs)[0])
    assert [jobs.fused_layers(each) for each in outputs] == [1, 1, 1]
    assert [torch.equal(each, outputs[0]) for each in outputs] == [True, True, False]


def test_float32_scales(monkeypatch):
    from megatron.core import fp8_utils
    from transformer_engine.common.recipe import Float8BlockScaling

    monkeypatch.setenv("NVTE_FP8_BLOCK_SCALING_FP32_SCALES", "1")
    recipe = Float8BlockScaling(use_f32_scales=True)  # it has read the variable at its import
    monkeypatch.setattr(fp8_utils, "get_fp8_recipe", lambda config: recipe)
    compare_two_micro_batches("grouped", "fp8")


def test_delayed_scaling_runs_transformer_engines_experts_and_keeps_their_state(monkeypatch):
    """Of the FP8 recipes, only this one puts anything into `_extra_state`."""

    def amax_history(layer):
        state = layer.state_dict()["experts.linear_fc1._extra_state"]
        return pickle.loads(state.numpy().tobytes())["amax_history_fwd"]

    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    recipe = {"fp8": "hybrid", "fp8_recipe": "delayed", "fp8_amax_history_len": 4}
    own, _own_ddp = layer_in_ddp(small_config(**recipe), fused=False)
    expected = through_layer(own)[1]
    history = amax_history(own)
    assert history.any()

    warn_of_fallback.cache_clear()
    with pytest.warns(UserWarning, match="moeconf.*(fp8|FP8)"):
        ours, _ddp = layer_in_ddp(small_config(**recipe), fused=True)
    fused_layers, found = through_layer(ours)
    assert fused_layers == 0
    assert_same_state(found, expected)
    assert torch.equal(amax_history(ours), history)

    resumed = jobs.build_layer(small_config(**recipe), fused=True, seed=1)
    with in_precision_of(resumed):
        resumed.load_state_dict(ours.state_dict())
    assert torch.equal(amax_history(resumed), amax_history(ours))


@contextlib.contextmanager
def no_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_kind
@each_precision
@pytest.mark.parametrize("counts_on", ["cpu", "cuda"])
def test_the_host_never_waits(kind, precision, counts_on):
    counts = torch.tensor(COUNTS, device=counts_on)
    own, _own_ddp = layer_in_ddp(small_config(kind, precision), fused=False)
    ours, ddp = layer_in_ddp(small_config(kind, precision), fused=True)
    expected = through_experts(own, counts, *make_rows()) | main_grads(own.experts)

    rows = make_rows()
    through_experts(ours, counts, *rows)  # compiles the kernels
    ddp.zero_grad_buffer()
    ours.set_is_first_microbatch()
    with no_waiting_for_the_gpu():
        found = through_experts(ours, counts, *rows)
    assert_all_close(found | main_grads(ours.experts), expected, TOLERANCE[precision])


def test_transformer_engine_does_wait_for_counts_on_the_gpu():
    """Which shows that the test above can fail."""
    own, _ddp = layer_in_ddp(small_config(), fused=False)
    counts, rows = torch.tensor(COUNTS, device="cuda"), make_rows()
    with no_waiting_for_the_gpu(), pytest.raises(RuntimeError, match="synchronizing"):
        through_experts(own, counts, *rows)


@each_kind
@each_precision
def test_a_cuda_graph_follows_new_counts_rows_and_weights(kind, precision):
    """As under a flex dispatcher with a fixed buffer, whose last rows belong to no expert."""
    own, _own_ddp = layer_in_ddp(small_config(kind, precision), fused=False)
    counts, rows = torch.tensor(COUNTS, device="cuda"), make_rows()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # DDP's hooks run on the stream on which they were made
        ours, ddp = layer_in_ddp(small_config(kind, precision), fused=True)
        through_experts(ours, counts, *rows)
    with torch.cuda.graph(graph, stream=stream):
        found = through_experts(ours, counts, *rows)

    new_counts = torch.tensor([0, 144, 16, 64])
    used = int(new_counts.sum())
    new_rows = [each.detach()[:used] for each in make_rows(seed=5)]
    counts.copy_(new_counts)
    for buffer, values in zip(rows, new_rows, strict=True):
        buffer.data.fill_(torch.nan)[:used] = values
    for parameter in *own.experts.parameters(), *ours.experts.parameters():
        parameter.data.mul_(-2)
    ddp.zero_grad_buffer()
    graph.replay()

    x, probs, grad_y = new_rows
    expected = through_experts(own, new_counts, x.requires_grad_(), probs.requires_grad_(), grad_y)
    found = {name: each[:used] for name, each in found.items()} | main_grads(ours.experts)
    assert_all_close(found, expected | main_grads(own.experts), TOLERANCE[precision])


@each_precision
@pytest.mark.parametrize("in_kernel", [False, True], ids=["by autograd", "in the kernel"])
def test_delayed_weight_gradients_come_in_backward_dw(precision, in_kernel):
    results = []
    for fused in False, True:
        config = small_config("grouped", precision, gradient_accumulation_fusion=in_kernel)
        config.delay_wgrad_compute = True  # the constructor wants expert parallelism for it
        layer, _ddp = layer_in_ddp(config, fused, delay_wgrad_compute=True)
        assert [through_layer(layer, seed)[0] for seed in (0, 1)] == [fused, fused]
        found = main_grads(layer.experts)
        assert len(found) == 2 * EXPERTS
        assert not any(each.any() for each in found.values())
        for micro_batch in 0, 1:
            layer.backward_dw()
            found |= {(micro_batch, name): each for name, each in main_grads(layer).items()}
        results.append(found)
    assert_all_close(results[1], results[0], TOLERANCE[precision])


@each_kind
@each_precision
@pytest.mark.parametrize("in_kernel", [False, True], ids=["by autograd", "in the kernel"])
def test_megatron_fsdp(kind, precision, in_kernel):
    """Even on one rank, it frees the weights after each pass and lends `main_grad`s on demand."""
    from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard_model

    mesh = init_device_mesh("cuda", (1, 1), mesh_dim_names=("dp", "tp"))
    meshes = {"device_mesh": mesh, "expt_device_mesh": mesh, "dp_shard_dim": "dp", "tp_dim": "tp"}
    results = []
    for fused in False, True:
        config = small_config(kind, precision, gradient_accumulation_fusion=in_kernel)
        layer = jobs.build_layer(config, fused)
        unit = [type(layer)]
        model = fully_shard_model(torch.nn.Sequential(layer), fsdp_unit_modules=unit, **meshes)
        model.config = config
        (first, _), (second, found) = through_layer(model, 0), through_layer(model, 1)
        assert first == second == int(fused)
        torch.cuda.synchronize()
        gradients = {name: each.grad.to_local().clone() for name, each in model.named_parameters()}
        assert all(each.any() for each in gradients.values())
        results.append(found | gradients)
    assert_all_close(results[1], results[0], TOLERANCE[precision])
