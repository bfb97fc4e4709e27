"""Packed weights in the kernels, against the same kernels and the reference on decoded weights."""

import pytest
import torch

from moeconf_kernels import (
    Activation,
    PackedExperts,
    fused_experts,
    pack_experts,
    quantize_experts,
    reference_experts,
)
from moeconf_kernels.packed import FORMATS
from tests.fused.problems import (
    assert_close,
    assert_equal,
    make_problem,
    saved_by,
    with_adapters,
    with_packed,
)

pytestmark = pytest.mark.triton
ON_GPU = torch.cuda.is_available()
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# On a GPU, multiples of 64 but not of 128: the Hopper kernels, with partial tiles and blocks.
SHAPE = (
    {"tokens": 1000, "hidden": 448, "width": 320, "experts": 9, "top_k": 3, "dtype": BF16}
    if ON_GPU
    else {"tokens": 6, "hidden": 64, "width": 64, "experts": 3}
)
GPT_OSS = Activation("quick_gelu", interleaved=True, clamp=7.0, linear_offset=1.0)
VARIANTS = {
    "nf4": (("nf4", "nf4"), {"dtype": BF16}),
    "gpt-oss": (("mxfp4", "mxfp4"), {"activation": GPT_OSS, "bias": True}),
    "fp8": (("fp8", "fp8"), {}),
    "transposed": (("nf4", "fp8"), {"transposed": True, "dtype": FP16}),
    "ungated": (("mxfp4", None), {"activation": Activation("gelu", gated=False), "width": 64}),
    "two-steps": (
        ("nf4", "mxfp4"),
        {"hidden": 128, "width": 64, "dtype": BF16 if ON_GPU else FP32},
    ),
    "callable": ((None, "nf4"), {"activation": lambda h: h.chunk(2, 1)[0] * h.chunk(2, 1)[1]}),
    "odd": (("fp8", "fp8"), {"hidden": 134, "width": 71, "bias": True}),
    "odd-transposed": (("fp8", None), {"hidden": 30, "width": 133, "transposed": True}),
    "one-block": (("mxfp4", "mxfp4"), {"hidden": 32, "width": 96, "dtype": FP32}),
}
any_family = pytest.mark.filterwarnings("ignore:moeconf runs its portable kernels")


def packed(device, variant="nf4", **sizes):
    formats, of_problem = VARIANTS[variant]
    problem = with_adapters(make_problem(device, **SHAPE | of_problem | sizes))
    return with_packed(problem, *formats, parts=2)


@any_family
@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_packed_weights(device, variant):
    problem = packed(device, variant)
    problem.expert_ids[::7, 1] = -1
    problem.check()


def every_code(device, format, dtype, rows, columns):
    """Random codes, so that each level meets many scales."""
    form, generator = FORMATS[format], torch.Generator().manual_seed(0)
    codes = torch.randint(256, (2, rows, columns // form.codes_per_byte), generator=generator)
    if format == "fp8":
        codes[codes & 0x7F == 0x7F] = 1
    shape = form.scales_shape((2, rows, columns), parts=2)
    if dtype == torch.uint8:
        scales = torch.randint(100, 130, shape, generator=generator)
    else:
        scales = torch.rand(shape, generator=generator) ** 8
    return PackedExperts(format, codes.byte().to(device), scales.to(device, dtype), parts=2)


@pytest.mark.parametrize("kernels", ["auto", "portable"] if ON_GPU else ["portable"])
@pytest.mark.parametrize(
    ("format", "scale_dtype", "dtype"),
    [
        ("nf4", FP32, BF16),
        ("nf4", BF16, FP16),
        ("nf4", FP32, FP32),
        ("mxfp4", torch.uint8, BF16),
        ("mxfp4", torch.uint8, FP16),
        ("fp8", FP32, BF16),
        ("fp8", BF16, FP32),
        ("fp8", torch.uint8, FP16),
    ],
)
def test_a_gemm_decodes_every_value_exactly(
    device, monkeypatch, kernels, format, scale_dtype, dtype
):
    """The identity times a weight is that weight, both ways round."""
    from moeconf_kernels.fused import families, sort
    from moeconf_kernels.packed.weight import matrices_of

    monkeypatch.setenv("MOECONF_KERNELS", kernels)
    weight = every_code(device, format, scale_dtype, *((384, 320) if ON_GPU else (20, 64)))
    for view in weight, weight.mT:
        matrices, depth = matrices_of(view, dtype), view.shape[2]
        routing = sort.schedule_sorted(torch.tensor([0, depth]), depth, device)
        identity = torch.eye(depth, dtype=dtype, device=device)
        found = families.family_for(matrices).gemm(identity, matrices, None, routing, False)
        assert torch.equal(found, view.dequantize(dtype)[1].T)


@pytest.mark.parametrize(("format", "transposed"), [("mxfp4", False), ("fp8", True)])
def test_decoding_ahead_takes_turns_and_skips_experts_without_rows(device, format, transposed):
    from moeconf_kernels.fused import decoding_ahead, sort
    from moeconf_kernels.fused.portable import launch as portable
    from moeconf_kernels.packed.weight import matrices_of

    weight = pack_experts(torch.randn(5, 32, 96, device=device, dtype=BF16), format)
    weight = weight.mT if transposed else weight
    counts, ranges = torch.tensor([3, 140, 100, 0, 9]), [(0, 143), (143, 243), (243, 252)]
    routing = sort.schedule_sorted(counts, 252, device)
    rows = torch.randn(252, weight.shape[2], device=device, dtype=BF16)
    expected = portable.gemm(rows, weight.dequantize(), None, routing, False)
    turns = decoding_ahead.in_turns(matrices_of(weight, BF16), routing)
    for (decoded, turn), (start, end) in zip(turns, ranges, strict=True):
        found = portable.gemm(rows, decoded, None, turn, False)
        assert torch.equal(found[start:end], expected[start:end])
        assert turn.schedule[:5, 2].sum() == end - start
    scratch = decoded.base.mT if transposed else decoded.base
    assert torch.equal(scratch, weight.dequantize()[[4, 1]])  # expert 3 has not replaced 1


def test_e8m0_scales_and_scales_with_gaps(device):
    problem = packed(device, "fp8")
    w1, w2 = problem.tensors["w1"], problem.tensors["w2"]
    with_gaps = torch.stack([w2.scales, w2.scales * torch.nan], dim=3)[..., 0]
    powers = w1.scales.to(torch.float8_e8m0fnu)
    problem.tensors["w1"] = PackedExperts("fp8", w1.codes, powers, w1.dtype, parts=2)
    problem.tensors["w2"] = PackedExperts("fp8", w2.codes, with_gaps, w2.dtype, parts=2)
    problem.check()


def test_they_decode_to_the_dtype_of_x(device):
    problem = packed(device, "fp8", dtype=BF16)
    expected = problem.forward()
    problem.tensors |= {name: problem.tensors[name].float() for name in ("w1", "w2")}
    assert torch.equal(problem.forward(), expected)
    problem.tensors["x"] = problem.tensors["x"].float()
    with torch.autocast(device.type, BF16):
        assert torch.equal(problem.forward(), expected)


def test_nothing_decoded_is_kept(device):
    problem = packed(device, "fp8")
    with_bits, with_values = saved_by(problem.forward), saved_by(problem.decoded().forward)
    weights = [problem.tensors[name] for name in ("w1", "w2")]
    saving = sum(weight.dequantize().nbytes - weight.nbytes for weight in weights)
    assert (
        sum(each.nbytes for each in with_bits) == sum(each.nbytes for each in with_values) - saving
    )


def test_no_tokens(device):
    found = packed(device, tokens=0).check()
    assert not found["lora1_a"].any()


@pytest.mark.parametrize("transposed", [False, True])
def test_compiled_experts_give_the_same(device, transposed):
    def experts(w1, w2, **rest):
        if transposed:  # as a model that holds [experts, in, out] calls them
            w1, w2 = w1.mT, w2.mT
        return fused_experts(w1=w1, w2=w2, **rest)

    problem = with_packed(with_adapters(make_problem(device, **SHAPE, bias=True)), "mxfp4", "fp8")
    expected = problem.run()
    if transposed:
        problem.tensors |= {name: problem.tensors[name].mT for name in ("w1", "w2")}
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, dynamic=transposed, backend=backend)
    assert_equal(problem.run(compiled), expected)


def test_what_packed_weights_refuse(device):
    problem = with_packed(make_problem(device, 2, 128, 128, 3), None, "nf4")
    arguments = problem.arguments()
    with pytest.raises(ValueError, match="w2 is packed, which does not work with fp8"):
        fused_experts(**arguments, fp8="blockwise")
    with pytest.raises(ValueError, match="w2 is packed"):
        quantize_experts(arguments["w1"], arguments["w2"])
    with pytest.raises(ValueError, match=r"w2 has shape \(2, 128, 128\), but must have"):
        fused_experts(**arguments | {"w1": arguments["w1"], "w2": arguments["w2"][:2]})
    torch.Tensor.requires_grad_(arguments["w2"])  # behind its back
    for experts in fused_experts, reference_experts:
        with pytest.raises(RuntimeError, match="packed experts are frozen"):
            experts(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["nf4", "gpt-oss", "fp8", "ungated", "transposed"])
@pytest.mark.parametrize("tokens", [1000, 4000], ids=["inside", "ahead"])
def test_awkward_tiles_give_what_the_decoded_weights_do(device, limit_gpu, variant, tokens):
    problem = packed(device, variant, tokens=tokens)
    found = problem.run()
    for name, expected in problem.decoded().run().items():
        assert_close(found[name], expected.float(), 1e-3, name)
    limit_gpu("multiprocessors", 5)  # so that each program works through many tiles
    assert_equal(problem.run(), found)


@pytest.mark.gpu
@pytest.mark.usefixtures("portable_only")
@pytest.mark.parametrize("variant", ["nf4", "gpt-oss", "fp8"])
@pytest.mark.parametrize(
    ("tokens", "shared_memory"), [(10, 99), (100, 99), (1500, 99), (1500, 227)]
)
def test_every_portable_tile(device, limit_gpu, variant, tokens, shared_memory):
    limit_gpu("shared_memory", shared_memory * 1024)
    packed(device, variant, tokens=tokens).check()


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_full_size_layer_repeats_bit_for_bit_in_no_more_memory(device, format):
    def peak(step):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    problem = with_adapters(make_problem(device, 4096, 2048, 768, 128, 8, BF16))
    decoded = with_packed(problem, format, format).decoded()
    first = problem.run()
    for name, expected in decoded.run().items():
        assert_close(first[name], expected.float(), 1e-3, name)
    for _ in range(20):
        assert_equal(problem.run(), first)
    assert peak(problem.run) < peak(decoded.run) + 2**24


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1000, 4000], ids=["inside", "ahead"])
def test_a_step_makes_no_host_synchronisation_and_replays_as_a_graph(device, tokens):
    problem = packed(device, tokens=tokens)
    problem.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = problem.run()
    problem.expert_ids.copy_((problem.expert_ids + 1) % 9)
    graph.replay()
    assert_equal(captured, problem.run())


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["inside", "ahead", "portable"])
@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_offsets_past_2_to_the_31(device, monkeypatch, kernels, format):
    """All tokens go to the last expert, whose codes lie beyond 2^31 bytes."""
    monkeypatch.setattr("moeconf_kernels.fused.hopper.launch.FEW_ROWS", 0)
    if kernels == "ahead":
        monkeypatch.setattr("moeconf_kernels.fused.decoding_ahead.MANY_ROWS", 0)
    elif kernels == "portable":
        monkeypatch.setenv("MOECONF_KERNELS", "portable")
    alone = with_packed(make_problem(device, 200, 4096, 2048, 1, 1, BF16), format, format)
    expected = alone.run(reference_experts, FP32)
    experts = 2**31 // alone.tensors["w1"].codes.numel() + 2
    for name in "w1", "w2":
        last = alone.tensors[name]
        codes, scales = (
            part.new_zeros(experts, *part.shape[1:]) for part in (last.codes, last.scales)
        )
        alone.tensors[name] = PackedExperts(format, codes, scales, check_values=False)
        alone.tensors[name][-1:].copy_(last)
    alone.expert_ids += experts - 1
    for name, found in alone.run().items():
        assert_close(found, expected[name], 1e-2, name)
