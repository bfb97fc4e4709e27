"""What only a GPU can show: 16-bit numerics on each kernel and tile, huge offsets, graphs."""

import pytest
import torch

from moeconf_kernels import Activation, fused_experts, reference_experts
from tests.fused.problems import assert_close, assert_equal, make_problem, with_adapters

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
# Every width a multiple of 64 but not of 256: the Hopper kernels, with partial tiles.
ALIGNED = {"tokens": 1500, "hidden": 448, "width": 320, "experts": 9, "top_k": 3, "dtype": BF16}
GPT_OSS = Activation("quick_gelu", interleaved=True, clamp=7.0, linear_offset=1.0)
VARIANTS = {
    "swiglu": {},
    "float16": {"dtype": torch.float16},
    "transposed": {"transposed": True, "bias": True},
    "gpt-oss": {"activation": GPT_OSS, "transposed": True, "bias": True},
    "situ": {"activation": Activation(tanh_clamp=2.0, linear_tanh_clamp=3.0)},
    "ungated": {"activation": Activation("gelu", gated=False), "bias": True},
    "callable": {"activation": lambda h: h[:, :320].tanh() * h[:, 320:]},
    "one-block": {"hidden": 64, "width": 64},
    "odd": {"hidden": 200, "width": 1025},
}


@pytest.fixture
def _hopper_for_few_rows(monkeypatch):
    monkeypatch.setattr("moeconf_kernels.fused.hopper.launch.FEW_ROWS", 0)


@pytest.mark.filterwarnings("ignore:moeconf runs its portable kernels")
@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_shapes_on_the_best_kernels(device, limit_gpu, variant):
    problem = make_problem(device, **ALIGNED | VARIANTS[variant])
    problem.expert_ids[::7, 1] = 9
    found = problem.check()
    assert not found["w1"][1].any()
    with torch.no_grad():
        assert torch.equal(problem.forward(), found["y"])
    limit_gpu("multiprocessors", 5)  # so that each program works through many tiles
    assert all(torch.equal(tensor, found[name]) for name, tensor in problem.check().items())


@pytest.mark.usefixtures("_hopper_for_few_rows")
@pytest.mark.parametrize("tokens", [0, 1, 63, 64, 65, 128, 129, 2560, 2561, 6000])
def test_awkward_row_counts_on_one_expert(device, limit_gpu, tokens):
    limit_gpu("multiprocessors", 5)
    problem = make_problem(device, **ALIGNED | {"tokens": tokens})
    problem.expert_ids[:, 0], problem.expert_ids[:, 1:] = 8, -1
    problem.check()


def test_awkward_nan_stays_with_its_experts(device):
    problem = make_problem(device, **ALIGNED)
    problem.tensors["x"].data[0] = torch.nan
    found = problem.run()
    for name in ("w1", "w2"):
        spoilt = found[name].isnan().flatten(1).any(dim=1).nonzero().flatten()
        assert spoilt.tolist() == sorted(problem.expert_ids[0].tolist())


@pytest.mark.usefixtures("portable_only")
@pytest.mark.parametrize("shared_memory", [99 * 1024, 227 * 1024])
@pytest.mark.parametrize("tokens", [10, 100, 1500])
def test_every_portable_tile(device, limit_gpu, tokens, shared_memory):
    limit_gpu("shared_memory", shared_memory)
    make_problem(device, **ALIGNED | {"tokens": tokens}).check()


@pytest.mark.usefixtures("portable_only")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize("variant", ["swiglu", "transposed", "gpt-oss", "ungated"])
def test_awkward_shapes_on_the_portable_kernels(device, limit_gpu, variant, capability):
    limit_gpu("capability", capability)
    limit_gpu("multiprocessors", 5)
    make_problem(device, **ALIGNED | VARIANTS[variant]).check()


def test_a_profiler_hears_every_launch(device):
    from triton import knobs

    problem, heard = make_problem(device, **ALIGNED), []
    problem.check()  # which leaves a recording
    knobs.runtime.launch_enter_hook.add(heard.append)
    try:
        problem.run()
    finally:
        knobs.runtime.launch_enter_hook.remove(heard.append)
    assert len(heard) == 12


def test_a_full_size_layer_is_accurate_and_repeats_bit_for_bit(device):
    problem = make_problem(device, 16384, 2048, 768, 128, 8, BF16)
    first = problem.check()
    for _ in range(20):
        assert all(torch.equal(tensor, first[name]) for name, tensor in problem.run().items())


@pytest.mark.parametrize("adapters", [False, True])
def test_a_step_makes_no_host_synchronisation_and_replays_as_a_graph(device, adapters):
    from moeconf_kernels.fused.replay import PLAIN_RUNS

    problem = make_problem(device, **ALIGNED, bias=not adapters)
    if adapters:
        with_adapters(problem)
    problem.run()
    graphs = []
    for _ in range(PLAIN_RUNS):  # so that one is captured as written, and one from its recording
        torch.cuda.set_sync_debug_mode("error")
        try:
            problem.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, problem.run()))
    problem.expert_ids.copy_((problem.expert_ids + 1) % 9)
    for graph, captured in graphs:
        graph.replay()
        assert_equal(captured, problem.run())


def test_the_first_call_compiles_all_that_a_step_needs_ahead(device, monkeypatch):
    def note(*, is_manual_warmup, **_):
        ahead.append(is_manual_warmup)

    ahead = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", note)
    make_problem(device, **ALIGNED | {"experts": 7}, bias=True).check()
    assert len(ahead) >= 6
    assert all(ahead)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one():
    with torch.cuda.device(0):
        make_problem(torch.device("cuda:1"), **ALIGNED).check()


@pytest.mark.usefixtures("_hopper_for_few_rows")
@pytest.mark.parametrize("kernels", ["best", "portable"])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((65536, 4096, 64, 16, 10), id="second-product-and-sum"),
        pytest.param((65536, 64, 4096, 16, 10), id="first-product"),
        pytest.param((540000, 4096, 64, 3, 1), id="tokens"),
        pytest.param((256, 4096, 2048, 264, 2), id="weights"),
    ],
)
def test_offsets_past_2_to_the_31(device, request, shape, kernels):
    """Only the last tokens, which go to the last expert, get a gradient and are compared."""
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GiB")
    if kernels == "portable":
        request.getfixturevalue("portable_only")
    problem = make_problem(device, *shape, BF16)
    problem.expert_ids[-64:] = shape[3] - 1
    problem.grad_y[:-64] = 0
    found = problem.run(fused_experts)

    def last(name, tensor):
        return tensor[-1:] if name in ("w1", "w2") else tensor[-64:]

    problem.tensors = {name: last(name, tensor) for name, tensor in problem.tensors.items()}
    problem.expert_ids, problem.grad_y = problem.expert_ids[-64:] * 0, problem.grad_y[-64:]
    for name, expected in problem.run(reference_experts, torch.float32).items():
        assert_close(last(name, found[name]), expected, 1e-2, name)
    del found, problem
    torch.cuda.empty_cache()
