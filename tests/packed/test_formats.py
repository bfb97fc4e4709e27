"""The formats' bits, against bitsandbytes and transformers themselves."""

import types

import pytest
import torch

from moeconf_kernels import PackedExperts, pack_experts
from moeconf_kernels.packed import FORMATS, matrices

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
E4M3 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(*shape[:-1], 1, generator=generator)
    return (0.05 * sizes * torch.randn(shape, generator=generator)).to(dtype)


def random_bytes(*shape, low=0, high=256):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=generator)


def finite_e4m3(*shape):
    codes = random_bytes(*shape)
    return codes.masked_fill(codes & 0x7F == 0x7F, 0).view(E4M3)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (found, expected)))


def transformers_fp8(codes, scales, dtype):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nf4_is_that_of_bitsandbytes(device, dtype):
    bitsandbytes = pytest.importorskip("bitsandbytes.functional")
    weight = normal(3, 40, 192, dtype=dtype)
    weight[1, 2] = 0
    codes, state = bitsandbytes.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    packed = pack_experts(weight.to(device), "nf4").cpu()
    assert_same_bits(packed.codes.view(-1, 1), codes)
    assert_same_bits(packed.scales.flatten(), state.absmax)
    assert_same_bits(
        packed.to(device).dequantize().cpu(), bitsandbytes.dequantize_4bit(codes, state)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_mxfp4_value_is_that_of_transformers(device, dtype):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(1, 253, 1, 1)
    scales = torch.arange(253, dtype=torch.uint8)[None, :, None].repeat(1, 1, 16)
    packed = PackedExperts("mxfp4", blocks.to(device), scales.to(device), dtype)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    assert_same_bits(packed.mT.dequantize().cpu(), expected)  # gpt-oss holds [experts, in, out]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale_dtype", FORMATS["fp8"].scale_dtypes)
def test_fp8_values_are_those_of_transformers(device, dtype, scale_dtype):
    codes = finite_e4m3(2, 256, 384)
    if scale_dtype.itemsize == 1:
        scales = random_bytes(2, 2, 3, low=105, high=125).view(scale_dtype)
    else:
        scales = normal(2, 2, 3, dtype=scale_dtype).abs()
    packed = PackedExperts("fp8", codes.to(device), scales.to(device), dtype)
    assert_same_bits(packed.dequantize().cpu(), transformers_fp8(codes, scales, dtype))


def test_fp8_packs_as_transformers_does():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    weight = normal(2, 256, 384)
    weight[1, :128, :128] = 0
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    expected, packed = quantizer.convert({"w": weight}), pack_experts(weight, "fp8")
    assert_same_bits(packed.codes.view(E4M3), expected["w"])
    assert_same_bits(packed.scales, expected["w_scale_inv"])


def test_fp8_blocks_are_cut_off_at_the_edges_and_restart_in_each_part():
    codes, scales = finite_e4m3(2, 2, 256, 256), normal(2, 2, 2, 2, dtype=torch.float32).abs()
    expected = transformers_fp8(codes, scales, torch.bfloat16)[:, :, :130, :201]
    joined = codes[:, :, :130, :201].flatten(1, 2), scales.flatten(1, 2)
    assert_same_bits(PackedExperts("fp8", *joined, parts=2).dequantize(), expected.flatten(1, 2))
    with pytest.raises(ValueError, match=r"scales of shape \(2, 3, 2\).*pass parts=2"):
        PackedExperts("fp8", *joined)

    weight = normal(2, 260, 201)
    apart = [pack_experts(half, "fp8").dequantize() for half in weight.chunk(2, dim=1)]
    assert_same_bits(pack_experts(weight, "fp8", parts=2).dequantize(), torch.cat(apart, dim=1))


def test_mxfp4_rounds_to_the_nearest_level_and_ties_to_even():
    values = [6, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, -0.74, -2.6]
    nearest = [6, 0, 0.5, 1, 1, 2, 2, 4, 4, 6, -0.5, -3]
    weight = torch.tensor([[values + [0] * 20]]) / 1024
    assert (1024 * pack_experts(weight, "mxfp4").dequantize())[0, 0, :12].tolist() == nearest


def test_packing_a_decoded_mxfp4_checkpoint_loses_nothing():
    codes = random_bytes(2, 64, 32) & random_bytes(2, 64, 1)  # so that some blocks stay small
    decoded = PackedExperts("mxfp4", codes, random_bytes(2, 64, 2, high=253)).dequantize()
    assert_same_bits(pack_experts(decoded, "mxfp4").dequantize(), decoded)


@pytest.mark.parametrize(("format", "most"), [("nf4", 0.1), ("mxfp4", 0.13), ("fp8", 0.03)])
def test_the_sizes_of_gpt_oss_pack_with_a_small_error(format, most):
    weight = normal(2, 70, 2880)
    error = pack_experts(weight, format).dequantize().float() - weight
    assert error.norm() < most * weight.float().norm()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_ends_of_a_dtypes_range_stay_finite(format, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([limits.max, -limits.max, limits.tiny, limits.tiny / 8, 0], dtype=dtype)
    weight = sizes[:, None, None].expand(-1, 2, 64)
    decoded = pack_experts(weight, format).dequantize()
    torch.testing.assert_close(decoded, weight, rtol=0.3, atol=limits.tiny)


@pytest.mark.parametrize("format", FORMATS)
def test_strides_and_the_number_of_experts_at_once_change_no_bit(monkeypatch, format):
    weight = normal(5, 140, 192)
    whole = pack_experts(weight, format)
    decoded = whole.dequantize()
    monkeypatch.setitem(matrices._VALUES_AT_ONCE, "cpu", 2 * 140 * 192)
    in_pieces = pack_experts(weight.mT.contiguous().mT, format)
    assert_same_bits(in_pieces.codes, whole.codes)
    assert_same_bits(in_pieces.dequantize(), decoded)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_packs_the_same_bits_in_little_memory(device, format):
    weight = normal(4, 1024, 2880)
    expected, found = pack_experts(weight, format), pack_experts(weight, format, device=device)
    assert_same_bits(found.codes.cpu(), expected.codes)
    assert_same_bits(found.scales.cpu(), expected.scales)

    many = weight[:1].to(device).expand(400, -1, -1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    packed = pack_experts(many, format)
    assert torch.cuda.max_memory_allocated() - before - packed.nbytes < 2**29
