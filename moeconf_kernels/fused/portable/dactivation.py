"""The epilogue that takes a GEMM's result back through the activation."""

import triton
import triton.language as tl

from moeconf_kernels.fused.activate import activate, parse
from moeconf_kernels.fused.interpreter import store


@triton.jit
def differentiate(
    grad: tl.tensor,
    weight: tl.tensor,
    preact: tl.tensor,
    grad_preact: tl.tensor,
    weighted: tl.tensor,
    row: tl.tensor,
    routed: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION_KEY: tl.constexpr,
) -> tl.tensor:
    """Take a block of the activation's gradient, from column `first` on, back through it.

    It writes that block of `grad_preact` and `weighted`, and returns a share of the
    gradient of `weight`.
    """
    ACTIVATION: tl.constexpr = parse(ACTIVATION_KEY)
    ROWS: tl.constexpr = grad.shape[0]
    COLUMNS: tl.constexpr = grad.shape[1]
    column = (first + tl.arange(0, COLUMNS))[None, :]
    start, mask = row[:, None] * WIDTH, routed[:, None] & (column < WIDTH)
    weight = weight.to(tl.float32)[:, None]

    if ACTIVATION is None or not ACTIVATION.gated:
        value = tl.load(preact + start + column, mask, other=0.0).to(tl.float32)
        slope = 1.0
        if ACTIVATION is not None:
            value, slope, _ = activate(value, value, ACTIVATION)
        store(grad_preact + start + column, grad * weight * slope, mask)
    elif ACTIVATION.interleaved:
        pair = (2 * first + tl.arange(0, 2 * COLUMNS))[None, :]
        pair_mask = routed[:, None] & (pair < 2 * WIDTH)
        both = tl.load(preact + 2 * start + pair, pair_mask, other=0.0).to(tl.float32)
        gate, linear = tl.split(tl.reshape(both, (ROWS, COLUMNS, 2)))
        value, along_gate, along_linear = activate(gate, linear, ACTIVATION)
        both = tl.join(grad * weight * along_gate, grad * weight * along_linear)
        store(grad_preact + 2 * start + pair, tl.reshape(both, (ROWS, 2 * COLUMNS)), pair_mask)
    else:
        at = 2 * start + column
        gate = tl.load(preact + at, mask, other=0.0).to(tl.float32)
        linear = tl.load(preact + at + WIDTH, mask, other=0.0).to(tl.float32)
        value, along_gate, along_linear = activate(gate, linear, ACTIVATION)
        store(grad_preact + at, grad * weight * along_gate, mask)
        store(grad_preact + at + WIDTH, grad * weight * along_linear, mask)

    store(weighted + start + column, value * weight, mask)
    return tl.sum(grad * value, 1)
