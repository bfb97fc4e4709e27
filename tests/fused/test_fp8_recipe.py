"""The blockwise recipe: known values in torch, and the same bits from the kernels."""

import pytest
import torch

from moeconf_kernels import blockwise, quantize_experts

FLOAT32_SCALES = "NVTE_FP8_BLOCK_SCALING_FP32_SCALES"


def block(*values):
    return torch.tensor([[*values] + [0.0] * (128 - len(values))])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param((448, 17, 19, -(2**-10)), (448, 16, 20, 0), id="ties go to even"),
        pytest.param((448, 2**-9), (448, 2**-9), id="448 keeps the scale 1"),
        pytest.param((449, 2**-9, 2**-8), (448, 0, 2**-8), id="449 halves it"),
        pytest.param((1.0, 0.3, 2**-17, 2**-18), (1.0, 0.3125, 2**-17, 0), id="a power of two"),
        pytest.param((0.0,), (0.0,), id="zeros"),
        pytest.param((2.0**-130, 2.0**-137), (2.0**-130, 0), id="the largest scale is 2^127"),
        pytest.param((torch.inf, 3.0), (448, 3.0), id="infinity saturates"),
    ],
)
def test_known_values(given, expected):
    assert torch.equal(blockwise.quantized(block(*given)), block(*expected))


def test_a_float32_scale_takes_the_largest_value_to_448(monkeypatch):
    monkeypatch.setenv(FLOAT32_SCALES, "1")
    found = blockwise.quantized(block(0.3, 0.1))
    torch.testing.assert_close(found, block(0.3, 0.3 * 144 / 448), rtol=1e-6, atol=0)


def test_an_outlier_costs_precision_in_its_own_block_only():
    matrix = torch.ones(256, 256)
    matrix[0, 0] = 2.0**30
    assert (blockwise.quantized(matrix) == 0).sum() == 127
    assert (blockwise.quantized(matrix, 128) == 0).sum() == 128 * 128 - 1


def test_each_gemm_quantizes_along_its_own_sum():
    rows, weight = torch.ones(2, 128), torch.eye(128).requires_grad_()
    rows[0, 0] = 2.0**30
    out = blockwise.linear(rows, weight)
    assert out[:, :2].tolist() == [[2.0**30, 0], [1, 1]]
    out.sum().backward()
    assert weight.grad[0, :2].tolist() == [2.0**30, 2]


@pytest.mark.triton
@pytest.mark.parametrize("float32_scales", ["0", "1"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_the_kernels_give_the_same_bits(device, float32_scales, monkeypatch):
    """Every bfloat16 below 1, and squares whose largest values lie on each side of every limit."""
    monkeypatch.setenv(FLOAT32_SCALES, float32_scales)
    small = torch.arange(2**14, dtype=torch.int16).view(torch.bfloat16).view(128, 128)
    small = small.float().where(small < 1, 0.0)
    limits = 0.0, 2.0**-130, 2.0**-119, 1.75, 1.7500001, -448.0, 3e38, torch.inf
    squares = [small * (limit if limit < torch.inf else 900) for limit in limits]
    for square, limit in zip(squares, limits, strict=True):
        square[0, 0] = limit
    weight = torch.cat([torch.cat(squares[:4], 1), torch.cat(squares[4:], 1)]).to(device)
    found = quantize_experts(weight[None], weight.T[None])
    for (values, scales), matrix in zip(found, (weight, weight.T, weight.T, weight), strict=True):
        decoded = (values.float() * scales[..., None])[0].permute(1, 2, 0, 3).reshape(matrix.shape)
        # The kernels multiply by a scale's reciprocal, where the recipe in torch divides.
        slack = 1e-6 if float32_scales == "1" else 0
        torch.testing.assert_close(
            decoded, blockwise.quantized(matrix, 128), rtol=slack, atol=slack * 1e-37
        )
