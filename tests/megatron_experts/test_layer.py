"""One rank of Megatron's MoE layer computes the same with our experts as with its own."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch

import moeconf_kernels
from moeconf import load
from moeconf.config.catalog import completed
from moeconf.config.subject import Subject
from moeconf.model.blocks.mlp import ROUTED, moe
from moeconf.model.blocks.sheet import Load, Sheet
from tests.megatron_experts import stand_ins
from tests.megatron_experts.layers import (
    BASE,
    DEVICE,
    assert_same,
    build,
    gradients,
    in_ddp,
    is_fused,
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
    with one_rank(tmp_path_factory.mktemp("world")), stand_ins.imported():
        yield


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case):
    own, ours = pair(**CASES[case])
    dtype = own.config.params_dtype
    assert_same(step(ours), step(own), dtype)
    assert_same(gradients(ours), gradients(own), dtype)
    assert is_fused(ours)
    assert not is_fused(own)


@pytest.mark.parametrize("case", ["swiglu", "gpt-oss", "probs on input"])
def test_the_grouped_experts(case):
    config = megatron_config(**CASES[case])
    own, ours = (build(config, fused, spec=stand_ins.grouped_spec()) for fused in (False, True))
    assert_same(step(ours), step(own))
    assert_same(gradients(ours), gradients(own))
    assert is_fused(ours)


@pytest.mark.parametrize("spec", [moe_spec, stand_ins.grouped_spec], ids=["sequential", "grouped"])
def test_a_registered_layer_has_the_modules_and_state_of_an_unregistered_one(spec):
    def facts(fused):
        layer = build(megatron_config(add_bias_linear=True), fused, spec=spec())
        step(layer)
        modules = [(name, type(module)) for name, module in layer.named_modules()]
        marks = [(name, vars(parameter)) for name, parameter in layer.named_parameters()]
        state = [(k, v if v is None else v.tolist()) for k, v in layer.state_dict().items()]
        return modules, marks, state, torch.get_rng_state().tolist()

    assert facts(fused=True) == facts(fused=False)


def test_a_compiled_layer_runs_the_kernels_outside_its_graph():
    own, ours = (layer.experts for layer in pair())
    inputs = torch.randn(8, 32, device=DEVICE), torch.full((4,), 2), torch.rand(8, device=DEVICE)
    with torch.compiler.set_stance("default"):
        y = torch.compile(lambda *each: 2 * ours(*each)[0], backend="eager")(*inputs)
    assert_same({"y": y}, {"y": 2 * own(*inputs)[0]})
    assert ours.ran_fused


def as_megatrons(function):
    function.__module__ = "megatron.core.distributed.fsdp"
    return function


def test_megatrons_hooks_fire_around_the_kernels():
    """They are those of FSDP: parameters come first, and go after each pass."""
    (own, ours), events = pair(), []
    linear = ours.experts.local_experts[2].linear_fc2
    values, linear.weight.data = linear.weight.data, torch.empty(0, device=DEVICE)

    def gather(module, args, kwargs):
        module.weight.data = values
        args[0].register_hook(lambda _: events.append("input's gradient"))
        return args, kwargs

    def release(module, args, output):
        module.weight.data = torch.full_like(values, torch.nan)
        return output.view_as(output)

    def gather_again(module, _):
        module.weight.data = values.clone()

    linear.register_forward_pre_hook(as_megatrons(gather), with_kwargs=True)
    linear.register_forward_hook(as_megatrons(release))
    linear.register_full_backward_pre_hook(as_megatrons(gather_again))
    linear.register_full_backward_hook(as_megatrons(lambda *_: events.append("backward")))
    assert_same(step(ours), step(own))
    assert_same(gradients(ours), gradients(own))
    assert is_fused(ours)
    assert events == ["backward", "input's gradient"]


def pickled(module, shared):
    """Process groups cannot be pickled."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.persistent_id = lambda each: id(each) if id(each) in shared else None
    pickler.dump(module)
    unpickler = pickle.Unpickler(io.BytesIO(stream.getvalue()))
    unpickler.persistent_load = shared.get
    return unpickler.load()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_computes_with_its_own_weights(duplicate):
    experts = pair()[1].experts
    attributes = [value for module in experts.modules() for value in vars(module).values()]
    shared = {id(x): x for x in attributes if isinstance(x, torch.distributed.ProcessGroup)}
    for module in experts.modules():  # Megatron's lambdas
        if module is not experts:
            module._load_state_dict_pre_hooks.clear()
    twin = duplicate(experts, shared)
    inputs = torch.ones(8, 32, device=DEVICE), torch.full((4,), 2), torch.ones(8, device=DEVICE)
    expected = experts(*inputs)[0]
    for parameter in experts.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(*inputs)[0], expected)
    assert twin.ran_fused


def test_a_deleted_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        layer = build(megatron_config(), True, spec=stand_ins.grouped_spec())
        step(layer)
        weight = weakref.ref(layer.experts.linear_fc1.weight0)
        del layer.experts
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("into_grouped", [False, True])
def test_a_plain_state_dict_of_the_other_kind_of_experts_loads(into_grouped):
    specs = [stand_ins.grouped_spec(), moe_spec()][:: -1 if into_grouped else 1]
    config = megatron_config(add_bias_linear=True)
    saver, loader = (build(config, bool(seed), seed, spec) for seed, spec in enumerate(specs))
    loader.load_state_dict(saver.state_dict())
    assert_same(parameters_of(loader), parameters_of(saver))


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


def test_only_layers_built_after_the_registration_are_fused():
    from megatron.core.transformer.moe.moe_layer import MoELayer

    before = build(megatron_config(), False)
    with registered():
        first = MoELayer.__init__
        moeconf_kernels.register_megatron()
        assert MoELayer.__init__ is first
        step(before)
    assert moeconf_kernels.megatron.ran_fused(before) == {"experts": False}


def test_the_class_refuses_wrong_arguments_and_adapters():
    spec = layer_with(moeconf_kernels.megatron.FusedExperts)
    experts, x = (
        build(megatron_config(), False, spec=spec).experts,
        torch.ones(4, 32, device=DEVICE),
    )
    counts = torch.ones(4, dtype=torch.int64)
    with pytest.raises(ValueError, match="4 counts"):
        experts(x, counts[:3], x[:, 0])
    with pytest.raises(TypeError, match="float16"):
        experts(x.half(), counts, x[:, 0])
    experts.linear_fc2 = torch.nn.Sequential(experts.linear_fc2)
    with pytest.raises(TypeError, match="replaced by Sequential"):
        experts(x, counts, x[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("counts_on", ["cpu", "cuda"])
def test_a_step_makes_no_host_synchronisation(counts_on):
    config = megatron_config(**CASES["bf16"], gradient_accumulation_fusion=True)
    experts = in_ddp(build(config, True, spec=stand_ins.grouped_spec()).experts)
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
