"""One rank of Megatron's MoE layer computes the same with our experts as with its own."""

import runpy
import sys
import warnings
from unittest import mock

import pytest
import torch

import moeconf_kernels
from moeconf import load
from moeconf.config.catalog import OWNERS, completed
from moeconf.config.subject import Subject
from moeconf.model.blocks.mlp import ROUTED, moe
from moeconf.model.blocks.sheet import Load, Sheet
from moeconf.model.megatron_experts import OBSTACLES, why_not_our_experts
from tests.megatron_experts.layers import (
    BASE,
    DEVICE,
    assert_same,
    build,
    gradients,
    in_ddp,
    layer_with,
    megatron_config,
    moe_spec,
    one_rank,
    pair,
    parameters_of,
    registered,
    step,
)

pytestmark = pytest.mark.triton
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_dtype": "fp32"}
SEQUENTIAL = {"moe_grouped_gemm": False}
CASES = {
    "swiglu": {},
    "bf16": BF16 | {"hidden_size": 64, "moe_ffn_hidden_size": 64},
    "allgather": {"moe_token_dispatcher_type": "allgather", "moe_router_dtype": "fp64"},
    "fused swiglu": {"bias_activation_fusion": True},
    "gpt-oss": {
        "activation_func": "quick_gelu",
        "activation_func_clamp_value": 1.0,
        "glu_linear_offset": 1.0,
        "add_bias_linear": True,
    },
    "gelu": {"activation_func": "gelu", "gated_linear_unit": False, "add_bias_linear": True},
    "squared relu": {"activation_func": "squared_relu", "gated_linear_unit": False},
    "situ": {
        "activation_func_tanh_clamp_scale": 2.0,
        "activation_func_tanh_clamp_scale_linear": 3.0,
    },
    "own function": {"activation_func": "mish", "gated_linear_unit": False},
    "probs on input": {
        "moe_apply_probs_on_input": True,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
    },
    "padded": {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True},
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")):
        yield


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case):
    own, ours = pair(**CASES[case])
    dtype = own.config.params_dtype
    assert_same(step(ours), step(own), dtype)
    assert_same(gradients(ours), gradients(own), dtype)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_distributed_optimizer": True},
        {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "bucket_size": 2000},
    ],
    ids=["plain", "distributed", "padded buckets"],
)
def test_micro_batches_add_up_in_main_grad(settings):
    own, ours = pair(add_bias_linear=True, hidden_size=30, moe_ffn_hidden_size=21)
    step(ours), step(own)  # DDP then moves the weights, which the kernels must follow
    for layer in own, ours:
        layer.zero_grad()
        ddp = in_ddp(layer, grad_reduce_in_fp32=True, **settings)
        for parameter in layer.parameters():
            parameter.data.mul_(0.5)
        ddp.zero_grad_buffer()
        with ddp.no_sync():
            step(ddp, seed=1)
        step(ddp, seed=2)
        ddp.finish_grad_sync()
    assert_same(gradients(ours, "main_grad"), gradients(own, "main_grad"))
    assert all(p.grad is None and p.grad_added_to_main_grad for p in ours.experts.parameters())


def test_the_gradient_that_ddp_throws_away_is_one_tensor_for_all_experts():
    ours, seen = pair()[1], []
    for weight in ours.experts.linear_fc1.parameters():
        weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad))
    step(in_ddp(ours))
    assert [each.data_ptr() for each in seen] == [seen[0].data_ptr()] * 4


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


@pytest.mark.parametrize("ddp", [False, True])
def test_delayed_weight_gradients_come_in_backward_dw(ddp):
    config = megatron_config(add_bias_linear=True)
    own = build(config, fused=False)
    config.delay_wgrad_compute = True  # the constructor wants Transformer Engine for it
    ours, kind = build(config, fused=True), "main_grad" if ddp else "grad"
    if ddp:
        wrapper = in_ddp(ours, delay_wgrad_compute=True, overlap_grad_reduce=True)
    with wrapper.no_sync() if ddp else mock.MagicMock():
        step(ours, seed=1), step(ours, seed=2)
        assert not any(g is not None and g.any() for g in gradients(ours.experts, kind).values())
        for seed in 1, 2:
            step(own, seed)
            ours.experts.backward_dw()
            assert_same(gradients(ours.experts, kind), gradients(own.experts))
    assert not ddp or all(p.grad is None for p in ours.experts.parameters())


def test_frozen_experts_get_no_gradient():
    own, ours = pair()
    ours.experts.linear_fc1.requires_grad_(False)
    ours.experts.linear_fc2.weight1.requires_grad_(False)
    assert_same(step(ours), step(own))
    found = {name: each for name, each in gradients(ours).items() if each is not None}
    assert len(found) == 4
    assert_same(found, {name: gradients(own)[name] for name in found})


def test_a_rank_without_rows_gives_zero_gradients():
    experts = pair()[1].experts
    x, probs = torch.empty(0, 32, device=DEVICE), torch.empty(0, device=DEVICE)
    y, bias = experts(x.requires_grad_(), torch.zeros(4, dtype=torch.int64), probs)
    y.sum().backward()
    assert (y.shape, x.grad.shape, bias) == ((0, 32), (0, 32), None)
    assert not any(each.any() for each in gradients(experts).values())


def test_the_parameters_have_the_names_and_marks_of_megatrons():
    own, ours = (parameters_of(layer.experts) for layer in pair(add_bias_linear=True))
    assert list(ours)[:3] == ["linear_fc1.weight0", "linear_fc1.bias0", "linear_fc1.weight1"]
    for name, parameter in own.items():
        assert torch.equal(ours[name], parameter)
        for mark in "allreduce", "tensor_model_parallel", "partition_dim":
            assert getattr(ours[name], mark, None) == getattr(parameter, mark, None), (name, mark)


def test_the_hooks_that_wait_for_gathered_parameters_run():
    ours, called = pair()[1], []
    for linear in ours.experts.children():
        linear.register_forward_pre_hook(lambda module, _: called.append(module))
    step(ours)
    assert called == list(ours.experts.children())


def test_a_plain_state_dict_of_the_sequential_experts_loads():
    own, ours = (build(megatron_config(), fused, seed=fused) for fused in (False, True))
    ours.load_state_dict(own.state_dict())
    assert_same(parameters_of(ours), parameters_of(own))


def test_a_setting_that_we_lack_keeps_megatrons_experts_with_one_warning():
    config = megatron_config(activation_func_fp8_input_store=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layers = [build(config, fused=True) for _ in range(2)]
    assert {type(layer.experts).__name__ for layer in layers} == {"SequentialMLP"}
    (message,) = [str(each.message) for each in caught if "moeconf" in str(each.message)]
    assert "activation_func_fp8_input_store" in message
    with pytest.raises(ValueError, match="activation_func_fp8_input_store"):
        moeconf_kernels.megatron.FusedExperts(4, config)


def test_every_obstacle_is_a_field_and_some_depend_on_the_release():
    assert {obstacle.field for obstacle in OBSTACLES} <= OWNERS.keys()
    config = megatron_config(bias_activation_fusion=True, activation_func_clamp_value=3.0)
    assert "activation_func_clamp_value" in why_not_our_experts(config, "0.19")
    assert why_not_our_experts(config, "0.20") is None


def test_the_sequential_experts_stay_where_they_clamp_before_the_bias():
    edit = CASES["gpt-oss"] | {"bias_activation_fusion": True}
    assert "before the bias" in why_not_our_experts(megatron_config(**edit, **SEQUENTIAL), "0.20")
    assert why_not_our_experts(megatron_config(**edit, moe_grouped_gemm=True), "0.20") is None


@pytest.mark.parametrize("gated", [True, False])
def test_the_memory_estimate_counts_what_autograd_keeps(gated):
    sizes = {"hidden_size": 128, "moe_ffn_hidden_size": 96, "gated_linear_unit": gated}
    experts, kept = pair(**sizes)[1].experts, []
    x, probs = torch.ones(16, 128, device=DEVICE), torch.ones(16, device=DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        experts(x, torch.full((4,), 4), probs)
    config = load(BASE | sizes | {"moe_backend": "triton", "moe_grouped_gemm": True})
    sheet = Sheet(Subject(completed(config.to_dict())), Load(tokens=8))
    moe(sheet)
    assert sheet.kept[ROUTED.name] == sum(each.nbytes for each in kept) - probs.nbytes


def test_the_class_can_stand_in_a_spec_without_registration():
    spec = layer_with(moeconf_kernels.megatron.FusedExperts)
    assert_same(step(build(megatron_config(), False, spec=spec)), step(pair()[0]))


def test_somebody_elses_experts_stay():
    class Theirs(torch.nn.Identity):
        pass

    with pytest.warns(UserWarning, match="the spec's experts are Theirs"):
        assert type(build(megatron_config(), True, spec=layer_with(Theirs)).experts) is Theirs


def test_registration_leaves_the_spec_alone_and_happens_once():
    from megatron.core.transformer.moe.moe_layer import MoELayer

    spec = moe_spec()
    build(megatron_config(), True, spec=spec)
    assert type(build(megatron_config(), False, spec=spec).experts).__name__ == "SequentialMLP"
    with registered():
        first = MoELayer.__init__
        moeconf_kernels.register_megatron()
        assert MoELayer.__init__ is first


@pytest.mark.parametrize("version", ["0.15.3", "0.22.0rc0"])
def test_another_release_is_refused_by_name(megatron, monkeypatch, version):
    monkeypatch.setattr(megatron, "__version__", version)
    with pytest.raises(ImportError, match=f"0.16 to 0.21, but {version} is installed"):
        moeconf_kernels.register_megatron()


def test_wrong_arguments_and_adapters_are_refused():
    experts, x = pair()[1].experts, torch.ones(4, 32, device=DEVICE)
    counts = torch.ones(4, dtype=torch.int64)
    with pytest.raises(ValueError, match="4 counts"):
        experts(x, counts[:3], x[:, 0])
    with pytest.raises(TypeError, match="float16"):
        experts(x.half(), counts, x[:, 0])
    experts.linear_fc2 = torch.nn.Sequential(experts.linear_fc2)
    with pytest.raises(TypeError, match="replaced by Sequential"):
        experts(x, counts, x[:, 0])


def test_the_launcher_runs_a_script_as_python_would(tmp_path, monkeypatch, capsys):
    from megatron.core.transformer.moe.moe_layer import MoELayer

    (script := tmp_path / "pretrain.py").write_text(
        "import sys\nfrom tests.megatron_experts.layers import build, megatron_config\n"
        "experts = build(megatron_config(), fused=False).experts\n"
        "print(__name__, sys.path[0], *sys.argv, type(experts).__name__)"
    )
    monkeypatch.setattr(MoELayer, "__init__", MoELayer.__init__)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["launcher", str(script), "--help", "--", "x"])
    runpy.run_module("moeconf_kernels.megatron", run_name="__main__")
    assert capsys.readouterr().out == f"__main__ {tmp_path} {script} --help -- x FusedExperts\n"


@pytest.mark.gpu
@pytest.mark.parametrize("counts_on", ["cpu", "cuda"])
def test_a_step_makes_no_host_synchronisation(counts_on):
    experts = in_ddp(pair(**CASES["bf16"])[1].experts, grad_reduce_in_fp32=True)
    x = torch.randn(400, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    counts, probs = torch.full((4,), 100, device=counts_on), torch.rand(400, device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        experts(x, counts, probs)[0].backward(x.detach())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.any() for each in gradients(experts, "main_grad").values())

    # The driver can wait too, where torch does not notice. Then it would have ended this kernel.
    torch.cuda._sleep(2 * 10**9)
    slept = torch.cuda.current_stream().record_event()
    experts(x, counts, probs)[0].backward(x.detach())
    assert not slept.query()
