"""`fused_experts` in FP8 against the reference that quantizes alike."""

from functools import partial

import pytest
import torch

from moeconf_kernels import Activation, fused_experts, quantize_experts, reference_experts
from tests.fused.problems import assert_close, make_problem, soil_memory

pytestmark = pytest.mark.triton
ON_GPU = torch.cuda.is_available()
FUSED = partial(fused_experts, fp8="blockwise")
REFERENCE = partial(reference_experts, fp8="blockwise")
TOLERANCE = 1e-2 if ON_GPU else 4e-3
# On a GPU: odd numbers of squares, and sums both shorter and longer than the pipeline.
SHAPE = {"dtype": torch.bfloat16} | (
    {"tokens": 1500, "hidden": 640, "width": 384, "experts": 9, "top_k": 3}
    if ON_GPU
    else {"tokens": 20, "hidden": 128, "width": 128, "experts": 3}
)
GPT_OSS = Activation("quick_gelu", interleaved=True, clamp=7.0, linear_offset=1.0)
VARIANTS = {
    "swiglu": {} if ON_GPU else {"tokens": 150, "hidden": 256},
    "gpt-oss": {"activation": GPT_OSS, "transposed": True, "bias": True}
    | ({} if ON_GPU else {"width": 256}),
    "ungated": {
        "activation": Activation("gelu", gated=False),
        "dtype": torch.float16,
        "bias": True,
    },
    "float32": {"dtype": torch.float32, "hidden": 128, "width": 128},
}


def check(problem, slack=1):
    soil_memory(problem.grad_y.device)
    found = problem.run(FUSED)
    for name, expected in problem.run(REFERENCE).items():
        assert_close(found[name], expected.float(), slack * TOLERANCE, name)
    return found


def assert_equal(found, expected):
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


@pytest.fixture
def problem(device):
    return make_problem(device, **SHAPE)


@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_shapes(device, variant):
    problem = make_problem(device, **SHAPE | VARIANTS[variant])
    problem.expert_ids[::11, 1] = 99
    found = check(problem)
    assert not found["w1"][1].any()
    assert not found["w2"][1].any()
    for name, exact in problem.run(reference_experts, torch.float32).items():
        error = (found[name] - exact).norm() / exact.norm()
        assert error < 1e-2 if name == "b2" else 2e-2 < error < 9e-2, name


@pytest.mark.parametrize("tokens", [0, 1, 127, 128, 129, 257, 385, 2561] if ON_GPU else [0, 1])
def test_awkward_row_counts(device, tokens):
    problem = make_problem(device, **SHAPE | {"tokens": tokens})
    problem.expert_ids[:, 0], problem.expert_ids[:, 1:] = SHAPE["experts"] - 1, -1
    check(problem, slack=3 if tokens == 1 else 1)  # in one row, one value that tips over shows


def test_awkward_zeros_and_outliers_give_no_nan(problem):
    x, w1, w2 = (problem.tensors[name].data for name in ("x", "w1", "w2"))
    x[0], w1[0, :128], w2[2], problem.grad_y[1] = 0, 0, 0, 0
    x[2, 5], problem.grad_y[3, 7], x[4] = 1e6, -1e9, x[4] * 1e-37
    assert all(tensor.isfinite().all() for tensor in problem.run(FUSED).values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_with_its_token_and_its_experts(problem):
    problem.expert_ids[0, 1:] = -1
    problem.tensors["x"].data[0, 0] = torch.nan
    found = problem.run(FUSED)
    for name in "y", "x", "w1", "w2":
        spoilt = found[name].isnan().flatten(1).any(dim=1).nonzero().flatten().tolist()
        assert spoilt == [problem.expert_ids[0, 0] if name[0] == "w" else 0], name


def test_weights_are_quantized_in_every_call_unless_a_copy_is_given(problem):
    w1, w2 = problem.tensors["w1"], problem.tensors["w2"]
    before, quantized = problem.run(FUSED), quantize_experts(w1, w2)
    w2.data.mul_(2)
    assert torch.equal(problem.run(FUSED)["y"], 2 * before["y"])
    assert_equal(problem.run(partial(FUSED, quantized=quantized)), before)


@pytest.mark.parametrize("trained", ["x", "w1", "w2", "weights"])
def test_only_the_wanted_gradient(problem, trained):
    for name, tensor in problem.tensors.items():
        tensor.requires_grad_(name == trained)
    assert check(problem).keys() == {"y", trained}


def test_it_keeps_what_bfloat16_keeps(problem):
    def kept(experts):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            experts(**problem.tensors, expert_ids=problem.expert_ids)
        return sorted(sizes)

    assert kept(FUSED) == kept(fused_experts)


def test_autocast_casts_before_anything_is_quantized(device):
    problem = make_problem(device, **SHAPE | {"dtype": torch.float32})
    arguments = problem.tensors | {"expert_ids": problem.expert_ids}
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        y = FUSED(**arguments, quantized=quantize_experts(arguments["w1"], arguments["w2"]))
        expected = REFERENCE(**arguments)
    assert y.dtype == expected.dtype == torch.bfloat16
    assert_close(y, expected.float(), TOLERANCE)


@pytest.mark.parametrize("cached", [False, True])
def test_compiles_whole_and_once_for_any_number_of_tokens(device, cached):
    def experts(w1, w2, **rest):
        return FUSED(w1=w1, w2=w2, **rest, quantized=quantize_experts(w1, w2) if cached else None)

    torch.compiler.reset()
    backend = "inductor" if ON_GPU and cached else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in (21, "default"), (30, "fail_on_recompile"):
        problem = make_problem(device, **SHAPE | {"tokens": tokens})
        with torch.compiler.set_stance(stance):
            found = problem.run(compiled)
    assert_equal(found, problem.run(FUSED))


def test_bad_arguments_are_named(device, problem):
    def call(experts=fused_experts, problem=problem, **more):
        return experts(**problem.tensors, expert_ids=problem.expert_ids, **more)

    w1, w2 = problem.tensors["w1"], problem.tensors["w2"]
    narrow, fewer = make_problem(device, **SHAPE | {"width": 192}), quantize_experts(w1[:1], w2[:1])
    for experts in fused_experts, reference_experts:
        with pytest.raises(ValueError, match="not 'mxfp8'"):
            call(experts, fp8="mxfp8")
        with pytest.raises(ValueError, match="multiples of 128, not 192"):
            call(experts, narrow, fp8="blockwise")
    with pytest.raises(ValueError, match="need fp8='blockwise'"):
        call(quantized=fewer)
    with pytest.raises(ValueError, match=r"made from a w1 of shape \(1, "):
        call(FUSED, quantized=fewer)
    with pytest.raises(TypeError, match="from quantize_experts"):
        call(FUSED, quantized=(w1, w2))
    with pytest.raises(ValueError, match="must be an Activation"):
        call(FUSED, activation=torch.tanh)
    with pytest.raises(ValueError, match="w2 must have 3 dimensions"):
        quantize_experts(w1, w2[0])
    with pytest.raises(TypeError, match="w1 must be a tensor"):
        quantize_experts(None, w2)


def test_other_gpus_are_refused_by_name(problem, monkeypatch):
    from moeconf_kernels.fused import hardware

    monkeypatch.setattr("moeconf_kernels.fused.fp8.families.INTERPRETED", False)
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu((8, 0), 163 * 1024, 108))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(RuntimeError, match=r"need Hopper \(sm_90\), not NVIDIA A100"):
        problem.run(FUSED)


@pytest.mark.gpu
def test_awkward_shapes_give_the_same_bits_on_few_programs_and_hold_on_plain_triton(
    device, problem, monkeypatch
):
    from moeconf_kernels.fused import hardware

    problem.expert_ids[100:, 0] = 0  # so that a wgrad's sums take from none to a dozen steps
    problem.expert_ids[200:, 1:] = problem.expert_ids[200:, 1:].clamp(min=5)
    found, gpu = check(problem), hardware.gpu_of(device)._replace(multiprocessors=5)
    monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)
    assert_equal(check(problem), found)
    monkeypatch.setenv("MOECONF_KERNELS", "portable")
    check(problem)


@pytest.mark.gpu
def test_the_check_for_an_untested_triton_passes():
    from moeconf_kernels.fused.fp8 import families, hopper, portable

    families.require_agreement(hopper, portable)


@pytest.mark.gpu
def test_a_full_size_layer_is_accurate_and_repeats_bit_for_bit(device):
    problem = make_problem(device, 32768, 4096, 1536, 8, 1, torch.bfloat16)
    first = check(problem)
    for _ in range(20):
        assert_equal(problem.run(FUSED), first)


@pytest.mark.gpu
def test_a_step_makes_no_host_synchronisation_and_replays_as_a_graph(problem):
    problem.run(FUSED)
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.run(FUSED)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = problem.run(FUSED)
    problem.expert_ids.copy_((problem.expert_ids + 1) % 9)
    graph.replay()
    assert_equal(captured, problem.run(FUSED))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((65536, 4096, 128, 16, 10), id="rows"),
        pytest.param((65536, 128, 4096, 16, 10), id="activation"),
        pytest.param((256, 4096, 2048, 264, 2), id="weights"),
    ],
)
def test_offsets_past_2_to_the_31(device, shape):
    """Only the last tokens go to the last expert, get a gradient and are compared."""
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GiB")
    problem = make_problem(device, *shape, torch.bfloat16)
    problem.expert_ids.clamp_(max=shape[3] - 2)[-64:] = shape[3] - 1
    problem.grad_y[:-64] = 0

    def last(name, tensor):
        return tensor[-1:] if name in ("w1", "w2") else tensor[-64:]

    found = {name: last(name, tensor).clone() for name, tensor in problem.run(FUSED).items()}
    problem.tensors = {name: last(name, tensor) for name, tensor in problem.tensors.items()}
    problem.expert_ids, problem.grad_y = problem.expert_ids[-64:] * 0, problem.grad_y[-64:]
    for name, expected in problem.run(REFERENCE).items():
        assert_close(found[name], expected.float(), TOLERANCE, name)
    del problem
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_awkward_wgrads_add_into_scattered_buffers(device, dtype):
    from moeconf_kernels import blockwise
    from moeconf_kernels.fused.fp8.families import family_for
    from moeconf_kernels.fused.fp8.quantize import quantize_tokens
    from moeconf_kernels.fused.scattered import scattered
    from moeconf_kernels.fused.sort import schedule_sorted

    torch.manual_seed(0)
    counts, sizes = ([700, 0, 130, 1], (2176, 1152)) if ON_GPU else ([130, 0], (128, 256))
    rows = schedule_sorted(torch.tensor(counts), sum(counts), device)
    a, b = (torch.randn(sum(counts), size, device=device).bfloat16() for size in sizes)
    buffers = [torch.randn(sizes, device=device).to(dtype) for _ in counts]
    expected = [
        start + blockwise.quantized(left.T.float()) @ blockwise.quantized(right.T.float()).T
        for start, left, right in zip(buffers, a.split(counts), b.split(counts), strict=True)
    ]
    operands = [quantize_tokens(each, rows, False, True)[1] for each in (a, b)]
    family_for(device).wgrad(*operands, rows, scattered(buffers), True)
    assert_close(torch.stack(buffers), torch.stack(expected), 1e-3 if dtype.itemsize == 4 else 5e-3)
