"""The entry for rows that arrive sorted, with each expert's tensors at an address of their own."""

import pytest
import torch

from moeconf_kernels import Activation, LoRA
from moeconf_kernels.fused.passes import Linear, Wanted
from moeconf_kernels.fused.scattered import scattered
from tests.fused.problems import SWIGLU, TOLERANCE, assert_close, soil_memory

pytestmark = pytest.mark.triton
GAP = 7.0
"""What lies between the experts' tensors."""
BF16 = torch.bfloat16
# Multiples of 64 but not of 256: the Hopper kernels, with partial tiles.
LARGE = {"counts": (700, 0, 129, 1, 64, 1500), "hidden": 448, "width": 320, "dtype": BF16}
VARIANTS = {
    "swiglu": {},
    "bias": {"bias": True, "activation": Activation("quick_gelu", clamp=1.0, linear_offset=1.0)},
    "ungated": {"activation": Activation("squared_relu", gated=False, tanh_clamp=2.0)},
    "callable": {"activation": lambda h: h.chunk(2, 1)[0].tanh() * h.chunk(2, 1)[1]},
    "unaligned": {"unit": 1},
    "own-dtype": {"grad_dtype": None},
    "float16": {"dtype": torch.float16},
    "spare-rows": {"spare": 5, "bias": True},
    "lora": {"rank": 20, "spare": 5},
}


def in_a_bucket(stacked, unit):
    """Copies of the experts' tensors in one buffer, out of order and unevenly apart."""
    size = stacked[0].numel()
    bucket = stacked.new_full((len(stacked) * (size + 9 * unit),), GAP)
    views, start = {}, unit
    for expert in sorted(range(len(stacked)), key=lambda expert: (expert % 2, -expert)):
        views[expert] = bucket[start : start + size].view_as(stacked[0]).copy_(stacked[expert])
        start += size + (1 + expert) * unit
    return bucket, [views[expert] for expert in range(len(stacked))]


def check(
    device,
    counts=(9, 0, 21, 1),
    hidden=48,
    width=24,
    dtype=torch.float32,
    grad_dtype=torch.float32,
    activation=SWIGLU,
    bias=False,
    unit=64,
    spare=0,
    rank=0,
):
    from moeconf_kernels.fused import mlp
    from moeconf_kernels.fused.families import choose
    from moeconf_kernels.fused.sort import schedule_sorted

    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape, scale=1.0):
        return (scale * torch.randn(shape, device=device, generator=generator)).to(dtype)

    def as_kept(preact):
        """Rounded, since that decides on which side of a clamp a value falls."""
        return preact + (preact.to(dtype) - preact).detach()

    experts, rows = len(counts), sum(counts) + spare
    columns = width * (2 if getattr(activation, "gated", True) else 1)
    x, grad_y, probs = normal(rows, hidden), normal(rows, hidden), normal(rows).float()
    w1, w2 = normal(experts, columns, hidden, scale=0.1), normal(experts, hidden, width, scale=0.1)
    b1, b2 = (normal(*w.shape[:2], scale=float(bias)) for w in (w1, w2))

    # fc1 has an adapter for each expert, and fc2 one for all.
    shapes = (experts, rank, hidden), (experts, columns, rank), (1, rank, width), (1, hidden, rank)
    factors = [normal(*shape, scale=0.1) for shape in shapes]

    tensors = x, probs, w1, w2, b1, b2, *factors
    leaves = [each.detach().float().requires_grad_() for each in tensors]
    merged = leaves[2] + 2 * leaves[7] @ leaves[6], leaves[3] + 2 * leaves[9] @ leaves[8]
    *parts, rest = leaves[0].split([*counts, spare])
    outputs = [
        activation(as_kept(part @ first.T + first_bias)) @ second.T + second_bias
        for part, first, second, first_bias, second_bias in zip(
            parts, *merged, *leaves[4:6], strict=True
        )
    ]
    expected_y = torch.cat([*outputs, 0 * rest]) * leaves[1][:, None]
    expected = [expected_y.detach(), *torch.autograd.grad(expected_y, leaves, grad_y.float())]

    soil_memory(device)
    matrices = [in_a_bucket(w, unit)[1] for w in (w1, w2)]
    loras = (LoRA(*factors[:2], 2), LoRA(*factors[2:], 2)) if rank else (None, None)
    fc1, fc2 = (
        Linear(choose(scattered(w)).family, scattered(w), b if bias else None, lora)
        for w, b, lora in zip(matrices, (b1, b2), loras, strict=True)
    )
    routing = schedule_sorted(torch.tensor(counts, device=device if spare else "cpu"), rows, device)
    both_ways = fc1, fc2, routing, activation, Wanted(*[True] * (10 if rank else 6))
    y, kept = mlp.forward(x, probs, *both_ways)
    wgrads = []
    gradients = mlp.backward(grad_y, kept, *both_ways, wgrads.append, wgrads.append)
    second, first = wgrads
    found = [y, gradients.x, gradients.weights, *(gradients.factors if rank else ())]
    for each, reference in zip(found, expected[:3] + expected[7:], strict=False):
        assert_close(each, reference, TOLERANCE[dtype])

    writers = [first.of_weight, second.of_weight] + [first.of_bias, second.of_bias] * bias
    for write, reference in zip(writers, expected[3:], strict=False):
        written = torch.full_like(reference, torch.nan, dtype=dtype)
        write(written.view(*written.shape[:2], -1), False)
        assert_close(written, reference, TOLERANCE[dtype])

        before = torch.randn(reference.shape, device=device, generator=generator)
        bucket, buffers = in_a_bucket(before := before.to(grad_dtype or dtype), unit)
        for _ in range(2):
            write(scattered(buffers), True)
        found.append(torch.stack(buffers))
        assert_close(found[-1], before + 2 * reference, TOLERANCE[dtype])
        for each in buffers:
            each.fill_(GAP)
        assert (bucket == GAP).all()
    return found


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_and_gradients(device, variant):
    check(device, **VARIANTS[variant])


@pytest.mark.parametrize("counts", [(0, 0), (0, 70), (3,)])
def test_row_counts(device, counts):
    check(device, counts)


def test_the_portable_tiles_for_a_gpu_with_tma(device, monkeypatch):
    from moeconf_kernels.fused import hardware

    gpu = hardware.gpu_of(device)
    if device.type == "cpu":
        monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu._replace(capability=(10, 0)))
    monkeypatch.setenv("MOECONF_KERNELS", "portable")
    sizes = {"counts": (150, 0, 40), "hidden": 64, "width": 32, "dtype": BF16}
    check(device, **(LARGE if device.type == "cuda" else sizes), **VARIANTS["bias"])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_shapes_repeat_bit_for_bit_on_any_number_of_programs(device, monkeypatch, variant):
    from moeconf_kernels.fused import hardware

    found = check(device, **LARGE | VARIANTS[variant])
    gpu = hardware.gpu_of(device)._replace(multiprocessors=5)
    monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)
    assert all(map(torch.equal, found, check(device, **LARGE | VARIANTS[variant])))


@pytest.mark.parametrize("shape", [(16, 16), (192, 320)])
def test_float32_sums_are_not_rounded_on_their_way_into_float32(device, shape):
    from moeconf_kernels.fused.families import choose
    from moeconf_kernels.fused.sort import schedule_sorted

    left, right = (torch.randn(70, size, device=device).to(BF16) for size in shape)
    out = torch.ones(shape, device=device)
    family = choose(out.to(BF16)[None]).family
    family.wgrad(
        left, right, schedule_sorted(torch.tensor([70]), 70, device), scattered([out]), True
    )
    assert_close(out, (1 + left.double().T @ right.double()).float(), 1e-5)


@pytest.mark.parametrize("counts", [[3, 3], [-1, 5]])
def test_counts_that_do_not_fit_the_rows_are_refused(device, counts):
    from moeconf_kernels.fused.sort import schedule_sorted

    with pytest.raises(ValueError, match="there are 5 rows"):
        schedule_sorted(torch.tensor(counts), 5, device)


@pytest.mark.parametrize("other", [torch.ones(3, 4), torch.ones(4, 4).T, torch.ones(4, 4).half()])
def test_experts_that_differ_are_refused(other):
    with pytest.raises(ValueError, match="expert"):
        scattered([torch.ones(4, 4), other])
