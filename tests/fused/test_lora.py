"""Adapters inside the kernels, against the merged weights in float32."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moeconf_kernels import Activation, LoRA, fused_experts, reference_experts
from moeconf_kernels.lora import FlatLoRA, flattened
from tests.fused.problems import (
    FACTORS,
    assert_close,
    assert_equal,
    make_problem,
    merged_experts,
    saved_by,
    with_adapters,
)

pytestmark = pytest.mark.triton
ON_GPU = torch.cuda.is_available()
BF16 = torch.bfloat16
# On a GPU, multiples of 64 but not of 256: the Hopper kernels, with partial tiles.
SHAPE = (
    {"tokens": 1500, "hidden": 448, "width": 320, "experts": 9, "top_k": 3, "dtype": BF16}
    if ON_GPU
    else {"tokens": 12, "hidden": 40, "width": 24, "experts": 3}
)
GPT_OSS = Activation("quick_gelu", interleaved=True, clamp=7.0, linear_offset=1.0)
VARIANTS = {
    "peft": ({"dtype": BF16}, {}),
    "ranks-4-and-24": ({"bias": True}, {"ranks": (4, 24), "layout": "dense"}),
    "ranks-128-and-40": ({"transposed": True}, {"ranks": (128, 40)}),
    "one-for-all": ({}, {"shared": FACTORS, "layout": "dense", "dtype": None}),
    "shared-outer": ({}, {"shared": ("lora1_a", "lora2_b"), "ranks": (64, 7)}),
    "fc1-alone": ({"activation": Activation("gelu", gated=False)}, {"ranks": (16, None)}),
    "fc2-alone": ({"dtype": torch.float16}, {"ranks": (None, 32), "dtype": BF16}),
    "gpt-oss": ({"activation": GPT_OSS, "transposed": True, "bias": True}, {"layout": "gaps"}),
    "callable": ({"activation": lambda h: h.chunk(2, 1)[0].tanh() * h.chunk(2, 1)[1]}, {}),
    "float32": ({"dtype": torch.float32, "hidden": 70, "width": 33}, {"ranks": (5, 17)}),
}


def adapted(device, variant="peft", frozen=True, **sizes):
    of_problem, of_adapters = VARIANTS[variant]
    problem = with_adapters(make_problem(device, **SHAPE | of_problem | sizes), **of_adapters)
    for name in problem.tensors.keys() & {"w1", "w2", "b1", "b2"}:
        problem.tensors[name].requires_grad_(not frozen)
    return problem


@pytest.mark.parametrize("variant", ["ranks-4-and-24", "shared-outer"])
def test_the_reference_equals_the_merged_weights(variant):
    problem = adapted(torch.device("cpu"), variant, frozen=False, tokens=12, dtype=torch.float32)
    found = problem.run(reference_experts)
    for name, expected in problem.run(merged_experts).items():
        assert_close(found[name], expected, 1e-5, name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_adapters(device, variant):
    problem = adapted(device, variant, frozen=variant not in ("ranks-4-and-24", "gpt-oss"))
    problem.expert_ids[::7, 1] = -1
    found = problem.check()
    for name in found.keys() & set(FACTORS):
        factor = problem.tensors[name]
        assert found[name].dtype == factor.dtype
        assert len(factor) == 1 or not found[name][1].any()  # expert 1 has no tokens


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["peft", "ranks-128-and-40", "one-for-all", "gpt-oss"])
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_awkward_adapters_on_the_portable_kernels(device, monkeypatch, variant, capability):
    from moeconf_kernels.fused import hardware

    gpu = hardware.gpu_of(device)
    gpu = gpu._replace(capability=min(capability, gpu.capability))
    monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)
    monkeypatch.setenv("MOECONF_KERNELS", "portable")
    adapted(device, variant).check()


@pytest.mark.parametrize("tokens", [0, 1, 100, 6000] if ON_GPU else [0, 140])
def test_awkward_token_counts_on_one_expert(device, tokens):
    problem = adapted(device, tokens=tokens)
    problem.expert_ids[:, 0], problem.expert_ids[:, 1:] = 2, -1
    problem.check(
        slack=3 if tokens == 1 else 1
    )  # its one routing weight's gradient is a single sum


def test_awkward_numbers_of_experts_are_transposed_and_summed_in_several_tiles(device):
    problem = make_problem(device, tokens=30, hidden=16, width=8, experts=35, dtype=BF16)
    with_adapters(problem, ranks=(None, 4), shared=("lora2_a",))
    problem.tensors["w1"].requires_grad_(False)
    problem.tensors["w2"].requires_grad_(False)
    problem.expert_ids[0] = torch.tensor([33, 34])
    problem.check()


def test_gradients_lie_in_memory_as_their_factors_do(device):
    problem = adapted(device)
    found = problem.run()
    assert all(found[name].stride() == problem.tensors[name].stride() for name in FACTORS)


@pytest.mark.parametrize("transposed", [False, True])
def test_flat_factors_change_no_bit(device, transposed):
    def with_flat_factors(lora2, **named):
        a, b = flattened(lora2.a, True, transposed), flattened(lora2.b, False, transposed)
        flat = FlatLoRA(a, b, lora2.scale, len(lora2.a), transposed)
        return fused_experts(**named, lora2=flat)

    problem = adapted(device, "fc2-alone")
    assert_equal(problem.run(with_flat_factors), problem.run())


@pytest.mark.parametrize("trained", FACTORS)
def test_any_one_factor_can_be_the_only_one_trained(device, trained):
    problem = adapted(device)
    for name, tensor in problem.tensors.items():
        tensor.requires_grad_(name == trained)
    assert problem.check().keys() == {"y", trained}


def test_a_new_adapter_changes_no_bit_of_the_output(device):
    problem = adapted(device)
    for name in "lora1_b", "lora2_b":
        problem.tensors[name].data.zero_()
    with torch.no_grad():
        plain = make_problem(device, **SHAPE | {"dtype": BF16}).forward()
        assert torch.equal(problem.forward(), plain)


@pytest.mark.parametrize("tokens", [12, 300])
def test_packed_factors_are_kept_only_where_they_are_small(device, tokens):
    def own_bytes(problem):
        given = {tensor.data_ptr() for tensor in problem.tensors.values()}
        return sum(
            each.nbytes for each in saved_by(problem.forward) if each.data_ptr() not in given
        )

    sizes = {"tokens": tokens, "hidden": 64, "width": 128, "experts": 3, "dtype": BF16}
    problem, frozen = adapted(device, **sizes), own_bytes(make_problem(device, **SHAPE | sizes))
    projected = 2 * problem.expert_ids.numel() * 16
    packed = sum(problem.tensors[name].numel() for name in FACTORS) if tokens == 300 else 0
    kept = own_bytes(problem)
    assert kept == frozen + (projected + packed) * BF16.itemsize
    assert kept < 1.6 * frozen


def test_kept_factors_may_come_back_from_a_hook_with_other_strides(device):
    def contiguous_if_packed(tensor):
        return tensor.contiguous() if tensor.dim() == 3 and 16 in tensor.shape else tensor

    sizes = {} if ON_GPU else {"tokens": 100, "hidden": 24, "width": 96, "experts": 2}
    problem = adapted(device, transposed=True, **sizes)
    assert any(
        t.dtype == BF16 and t.shape[1:2] == (16,) for t in saved_by(problem.forward) if t.dim() == 3
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, contiguous_if_packed):
        problem.check()


def test_frozen_weights_are_neither_copied_nor_differentiated(device, monkeypatch):
    def record(make):
        def recording(*args, **named):
            tensor = make(*args, **named)
            shapes.add(tuple(sorted(tensor.shape)))
            return tensor

        return recording

    problem, shapes = adapted(device), set()
    for name in "new_empty", "new_empty_strided", "clone", "contiguous", "to":
        monkeypatch.setattr(torch.Tensor, name, record(getattr(torch.Tensor, name)))
    problem.forward().backward(problem.grad_y)
    assert tuple(sorted(problem.tensors["lora1_a"].shape)) in shapes
    assert not shapes & {tuple(sorted(problem.tensors[name].shape)) for name in ("w1", "w2")}


def test_autocast_leaves_the_factors_in_float32(device):
    problem = adapted(device, dtype=torch.float32)
    found = problem.run(torch.autocast(device.type, BF16)(fused_experts))
    assert (found["y"].dtype, found["lora1_a"].dtype) == (BF16, torch.float32)
    for name, expected in problem.run(merged_experts).items():
        assert_close(found[name], expected, 1.2e-2, name)


def test_checkpointing_and_the_operators_change_no_bit(device):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return operator(*args, **kwargs or {})

    problem = adapted(device)
    problem.expert_ids[0, 0] = -1
    plain = problem.run()
    with Watch():
        assert_equal(problem.run(), plain)
    found = problem.run(lambda **named: checkpoint(fused_experts, **named, use_reentrant=False))
    assert_equal(found, plain)


def test_one_compiled_graph_serves_every_token_count(device):
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(fused_experts, fullgraph=True, dynamic=True, backend=backend)
    tokens = SHAPE["tokens"]
    adapted(device, tokens=tokens + 1).run(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        problem = adapted(device, tokens=tokens + 7)
        found = problem.run(compiled)
    assert_equal(found, problem.run())


@pytest.mark.parametrize("experts", [fused_experts, reference_experts])
@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda a, b: (a, b, 1.0), TypeError, "lora2 must be a LoRA, not tuple"),
        (lambda a, b: LoRA(a, None), TypeError, "lora2.b must be a tensor, not NoneType"),
        (lambda a, b: LoRA(a, b, a.sum()), TypeError, "lora2.scale must be a number"),
        (lambda a, b: LoRA(a.double(), b), TypeError, "lora2.a must be bfloat16, float16 or"),
        (lambda a, b: LoRA(a.to("meta"), b), ValueError, "lora2.a is on meta"),
        (lambda a, b: LoRA(a[0], b), ValueError, "lora2.a must have 3 dimensions, not 2"),
        (lambda a, b: LoRA(a[:2], b), ValueError, r"lora2.a .* must have \(5 or 1, 16, 24\)"),
        (lambda a, b: LoRA(a, b.mT), ValueError, r"lora2.b .* must have \(5 or 1, 48, 16\)"),
        (lambda a, b: LoRA(a[:, :0], b[..., :0]), ValueError, "a rank of 1 or more"),
        (lambda a, b: FlatLoRA(a[0], b[0], 1.0, 4, False), ValueError, "4 experts, which do not"),
        (lambda a, b: FlatLoRA(a[0], b[0], 1.0, 5, True), ValueError, "do not fit a weight"),
    ],
)
def test_wrong_adapters_are_named(device, experts, edit, error, message):
    arguments = with_adapters(make_problem(device)).arguments()
    with pytest.raises(error, match=message):
        experts(**arguments | {"lora2": edit(*arguments["lora2"][:2])})


@pytest.mark.parametrize("experts", [fused_experts, reference_experts])
def test_fp8_refuses_adapters_by_name(device, experts):
    problem = with_adapters(make_problem(device, hidden=128, width=128), ranks=(None, 8))
    with pytest.raises(ValueError, match="lora2 does not work with fp8"):
        experts(**problem.arguments(), fp8="blockwise")


@pytest.mark.gpu
def test_awkward_shapes_give_the_same_bits_on_few_programs(device, monkeypatch):
    from moeconf_kernels.fused import hardware

    problem = adapted(device, "ranks-128-and-40")
    found, gpu = problem.check(), hardware.gpu_of(device)._replace(multiprocessors=5)
    monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)
    assert_equal(problem.check(), found)


@pytest.mark.gpu
def test_awkward_nan_stays_with_its_experts(device):
    problem = adapted(device)
    problem.tensors["x"].data[0] = torch.nan
    found = problem.run()
    for name in FACTORS:
        spoilt = found[name].isnan().flatten(1).any(dim=1).nonzero().flatten()
        assert spoilt.tolist() == sorted(problem.expert_ids[0].tolist())


@pytest.mark.gpu
def test_a_full_size_layer_is_accurate_and_repeats_bit_for_bit(device):
    problem = adapted(device, tokens=16384, hidden=2048, width=768, experts=128, top_k=8)
    first = problem.check()
    for _ in range(20):
        assert_equal(problem.run(), first)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(device):
    """Only the last tokens, which go to the last expert, get a gradient and are compared."""
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GiB")
    problem = adapted(device, tokens=540000, hidden=4096, width=2048, experts=3, top_k=1)
    problem.expert_ids[-64:] = 2
    problem.grad_y[:-64] = 0

    def last(name, tensor):
        return tensor[-64:] if name in ("x", "y", "weights") else tensor[-1:]

    found = {name: last(name, tensor).clone() for name, tensor in problem.run().items()}
    problem.tensors = {name: last(name, tensor) for name, tensor in problem.tensors.items()}
    problem.expert_ids, problem.grad_y = problem.expert_ids[-64:] * 0, problem.grad_y[-64:]
    for name, expected in problem.run(merged_experts, torch.float32).items():
        assert_close(found[name], expected, 1e-2, name)
    del problem
    torch.cuda.empty_cache()
