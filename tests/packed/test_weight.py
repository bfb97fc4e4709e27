"""Packed experts as a tensor, in the reference, and the input that they refuse."""

import copy
import io

import pytest
import torch
from torch import nn

from moeconf_kernels import PackedExperts, pack_experts, reference_experts
from moeconf_kernels.packed import FORMATS
from moeconf_kernels.packed.matrices import PackedMatrices
from tests.fused.problems import assert_close, make_problem, saved_by, with_adapters, with_packed

CPU = torch.device("cpu")


def weight(seed=0):
    return torch.randn(3, 10, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()


def holder(packed):
    module = nn.Module()
    module.weight = nn.Parameter(packed, requires_grad=False)
    return module


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_and_casts_share_the_bits(format, mode):
    packed = pack_experts(weight().requires_grad_(), format)
    decoded = packed.dequantize()
    assert (packed.shape, packed.dtype, packed.requires_grad) == ((3, 10, 64), decoded.dtype, False)
    assert packed.nbytes < 0.6 * decoded.nbytes
    with mode():
        for view in torch.detach, lambda w: w.mT, lambda w: w.transpose(1, 2)[:2].mT:
            assert torch.equal(view(packed).dequantize(), view(decoded))
            assert view(packed).codes.data_ptr() == packed.codes.data_ptr()
        assert packed.float().codes is packed.codes
        assert torch.equal(packed.float().dequantize(), packed.dequantize(torch.float32))
        assert packed.clone().codes.data_ptr() != packed.codes.data_ptr()
        assert packed.to("meta").scales.is_meta


def test_a_module_moves_casts_copies_and_loads_them():
    module, other = holder(pack_experts(weight(), "nf4")), holder(pack_experts(weight(1), "nf4"))
    expected = module.weight.dequantize()
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in other, copy.deepcopy(module), module.half().bfloat16():
        assert isinstance(twin.weight, nn.Parameter)
        assert torch.equal(twin.weight.dequantize(), expected)
    module.weight.data = pack_experts(weight(2), "fp8").float()
    assert (module.weight.format, module.weight.dequantize().dtype) == ("fp8", torch.float32)
    assert module.to("meta").weight.codes.is_meta
    with pytest.raises(RuntimeError, match="packed alike"):
        other.load_state_dict({"weight": weight()})


def test_wrapping_copies_nothing():
    blocks, scales = torch.zeros(2, 5, 3, 16).byte(), torch.zeros(2, 5, 3).byte()
    packed = PackedExperts("mxfp4", blocks, scales)
    assert packed.shape == (2, 5, 96)
    assert (packed.codes.data_ptr(), packed.scales.data_ptr()) == (
        blocks.data_ptr(),
        scales.data_ptr(),
    )


@pytest.mark.parametrize(
    "ask",
    [
        lambda packed: packed.requires_grad_(),
        lambda packed: packed.requires_grad_(requires_grad=True),
        lambda packed: setattr(packed, "requires_grad", True),
        lambda packed: nn.Parameter(packed),
        lambda packed: holder(packed).requires_grad_(True),
        lambda packed: PackedExperts("nf4", packed.codes, packed.scales.requires_grad_()),
    ],
)
def test_a_gradient_is_refused(ask):
    with pytest.raises(RuntimeError, match="packed experts are frozen"):
        ask(pack_experts(weight(), "nf4"))


@pytest.mark.parametrize(
    "use",
    [
        lambda packed: packed + 1,
        lambda packed: packed.zero_(),
        lambda packed: weight().copy_(packed),
        lambda packed: packed[:, :2],
        lambda packed: packed.transpose(0, 1),
        lambda packed: torch.cat([packed, packed]),
    ],
)
def test_nothing_decodes_or_writes_them_silently(use):
    with pytest.raises(RuntimeError, match=r"Call dequantize\(\) first"):
        use(pack_experts(weight(), "mxfp4"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((weight(), "int4"), ValueError, "one of 'nf4', 'mxfp4', 'fp8', not 'int4'"),
        ((weight()[..., :32], "nf4"), ValueError, "multiple of 64, which 32 is not"),
        ((weight()[..., :48], "mxfp4"), ValueError, "multiple of 32, which 48 is not"),
        ((weight()[0], "fp8"), ValueError, r"must be \[experts, out, in\]"),
        ((weight()[:0], "fp8"), ValueError, "is empty"),
        ((weight().int(), "fp8"), TypeError, "not torch.int32"),
        ((pack_experts(weight(), "nf4"), "fp8"), TypeError, "already packed, as nf4"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        pack_experts(*arguments)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_refused(format, value):
    spoiled = weight()
    spoiled[2, 3, 4] = value
    with pytest.raises(ValueError, match="expert 2 has weights that are not finite"):
        pack_experts(spoiled, format)


@pytest.mark.parametrize(
    ("format", "part", "value"),
    [
        ("nf4", "scales", torch.inf),
        ("mxfp4", "scales", 255),
        ("fp8", "scales", torch.nan),
        ("fp8", "codes", 255),
    ],
)
def test_a_checkpoint_that_is_not_finite_is_refused(format, part, value):
    packed = pack_experts(weight(), format)
    getattr(packed, part)[1, 0, 0] = value
    with pytest.raises(ValueError, match="expert 1 has weights that are not finite"):
        PackedExperts(format, packed.codes, packed.scales)


def packed_problem(*formats):
    problem = make_problem(CPU, tokens=9, hidden=128, width=64, bias=True)
    return with_packed(with_adapters(problem, ranks=(4, 4)), *formats)


@pytest.mark.parametrize("formats", [("nf4", "mxfp4"), ("fp8", None), (None, "fp8")])
def test_the_reference_computes_with_the_decoded_weights(formats):
    problem = packed_problem(*formats)
    found = problem.run(reference_experts)
    for name, expected in problem.decoded().run(reference_experts).items():
        assert_close(found[name], expected, 1e-6, name)


def test_the_reference_decodes_one_busy_expert_at_a_time_and_keeps_none(monkeypatch):
    problem, decoded, decode = packed_problem("nf4", "nf4"), [], PackedMatrices.decode
    problem.expert_ids[:] = torch.tensor([0, 3])
    monkeypatch.setattr(
        PackedMatrices, "decode", lambda self: decoded.append(self.shape[0]) or decode(self)
    )
    saved = saved_by(lambda: problem.run(reference_experts))
    assert decoded == [1] * 8
    assert max(tensor.numel() for tensor in saved) < 128 * 64


def test_the_reference_follows_autocast_and_refuses_fp8():
    problem = packed_problem("nf4", "fp8")
    with torch.autocast("cpu", torch.bfloat16):
        found = reference_experts(**problem.arguments())
        assert torch.equal(found, reference_experts(**problem.decoded().arguments()))
    with pytest.raises(ValueError, match="w1 is packed, which does not work with fp8"):
        reference_experts(**problem.arguments() | {"lora1": None, "lora2": None}, fp8="blockwise")
