"""`Activation` as device code, shared by every kernel that applies or differentiates one."""

import triton
import triton.language as tl

from moeconf_kernels.fused.interpreter import reciprocal, sigmoid


@triton.constexpr_function
def parse(key: str | None) -> object:
    """Kernels are handed an `Activation`'s key, as Triton's compilation hooks need plain values."""
    from moeconf_kernels.activation import Activation  # Triton refuses globals it cannot hash

    return None if key is None else Activation.from_key(key)


@triton.jit
def activate(
    gate: tl.tensor, linear: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The value, and its slopes along `gate` and `linear`. Without a gate `linear` is not read.

    The compiler drops what a caller leaves unused. Selections keep NaN, as torch does.
    """
    if not ACTIVATION.gated:
        inner, inner_slope = _soft_clamp(gate, ACTIVATION.tanh_clamp)
        value, slope = _function(inner, ACTIVATION)
        return value, slope * inner_slope, slope
    else:
        return _gated(gate, linear, ACTIVATION)


@triton.jit
def _gated(
    gate: tl.tensor, linear: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    if ACTIVATION.clamp is not None:
        gate_capped = gate > ACTIVATION.clamp
        linear_capped = tl.abs(linear) > ACTIVATION.clamp
        gate = tl.where(gate_capped, ACTIVATION.clamp, gate)
        linear = tl.where(linear > ACTIVATION.clamp, ACTIVATION.clamp, linear)
        linear = tl.where(linear < -ACTIVATION.clamp, -ACTIVATION.clamp, linear)
    linear, linear_slope = _soft_clamp(linear, ACTIVATION.linear_tanh_clamp)
    if ACTIVATION.linear_offset != 0:
        linear += ACTIVATION.linear_offset

    if ACTIVATION.tanh_clamp is None:
        opened, opened_slope = _function(gate, ACTIVATION)
    else:
        bounded, bounded_slope = _soft_clamp(gate, ACTIVATION.tanh_clamp)
        share = sigmoid(gate)
        opened = bounded * share
        opened_slope = share * bounded_slope + opened * (1 - share)

    along_gate = opened_slope * linear
    along_linear = opened * linear_slope
    if ACTIVATION.clamp is not None:
        along_gate = tl.where(gate_capped, 0.0, along_gate)
        along_linear = tl.where(linear_capped, 0.0, along_linear)
    return opened * linear, along_gate, along_linear


@triton.jit
def _function(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    NAME: tl.constexpr = ACTIVATION.function
    if NAME == "silu":
        value, slope = _self_gated(x, x, 1.0)
    elif NAME == "quick_gelu":
        value, slope = _self_gated(x, 1.702 * x, 1.702)
    elif NAME == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and 1.5957... is 2 * sqrt(2 / pi).
        argument = 1.5957691216057308 * x * (1 + 0.044715 * x * x)
        value, slope = _self_gated(x, argument, 1.5957691216057308 * (1 + 0.134145 * x * x))
    elif NAME == "gelu":
        value, slope = _gelu(x)
    elif NAME == "relu":
        value = tl.where(x < 0, 0.0, x)
        slope = (x > 0).to(tl.float32)
    else:
        tl.static_assert(NAME == "squared_relu")
        positive = tl.where(x < 0, 0.0, x)
        value = positive * positive
        slope = 2 * positive
    return value, slope


@triton.jit
def _gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By Abramowitz and Stegun's 26.2.17, good to 1e-7. `tl.erf` is far slower to compile."""
    density = 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)
    t = reciprocal(1 + 0.2316419 * tl.abs(x))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


@triton.jit
def _self_gated(
    x: tl.tensor, argument: tl.tensor, argument_slope: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    share = sigmoid(argument)
    value = x * share
    return value, share + value * (1 - share) * argument_slope


@triton.jit
def _soft_clamp(x: tl.tensor, SCALE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if SCALE is None:
        return x, 1.0
    else:
        tanh = 2 * sigmoid(x * (2 / SCALE)) - 1
        return SCALE * tanh, 1 - tanh * tanh
