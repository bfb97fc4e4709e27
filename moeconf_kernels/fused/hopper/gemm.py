"""Rows times their expert's weight: the kernel, which gives each warp group its part."""

import triton.language as tl

from moeconf_kernels.fused.hopper import gemm_decoding, ring
from moeconf_kernels.fused.hopper.blocks import Descriptor, Shared
from moeconf_kernels.fused.hopper.compat import gl, gluon, tma
from moeconf_kernels.fused.hopper.gemm_backward import write_gradients
from moeconf_kernels.fused.hopper.gemm_decoding import Inbox, allocate_inbox, load_and_decode
from moeconf_kernels.fused.hopper.gemm_forward import write_outputs
from moeconf_kernels.fused.hopper.gemm_loading import load
from moeconf_kernels.fused.hopper.gemm_tiles import Tensors
from moeconf_kernels.fused.hopper.ring import (
    LOADER_REGISTERS,
    LOADER_WARPS,
    MULTIPLIER_REGISTERS,
    Ring,
)


@gluon.jit
def gemm(
    source: Descriptor,
    weight: Descriptor,
    places: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: Descriptor,
    activated: Descriptor,
    preact: Descriptor,
    weights: tl.tensor,
    shares: tl.tensor,
    projected: Descriptor,
    factor: Descriptor,
    slot_of_row: tl.tensor,
    table: tl.tensor,
    FORM: gl.constexpr,
) -> None:
    t = Tensors(
        source,
        weight,
        places,
        scales,
        bias,
        out,
        activated,
        preact,
        weights,
        shares,
        projected,
        factor,
        slot_of_row,
        table,
    )
    PACKED: gl.constexpr = scales is not None
    LENT: gl.constexpr = gemm_decoding.LENT_REGISTERS if PACKED else 0
    DTYPE: gl.constexpr = source.dtype.element_ty if FORM.gather else source.dtype
    stages = ring.allocate(DTYPE, FORM.gather, gemm_decoding.STAGES if PACKED else ring.STAGES)
    upper, lower = ring.allocate_staging(DTYPE), ring.allocate_staging(DTYPE)
    inbox = allocate_inbox(weight, FORM) if PACKED else ()
    gl.warp_specialize(
        [
            (_multiply, (t, stages, upper, FORM, gl.constexpr(0))),
            (_multiply, (t, stages, lower, FORM, gl.constexpr(1))),
            (_load, (t, stages, inbox, FORM)),
        ],
        [4, LOADER_WARPS if FORM.gather or PACKED else 1],
        [MULTIPLIER_REGISTERS - LENT, LOADER_REGISTERS + 2 * LENT],
    )


@gluon.jit
def _multiply(
    t: Tensors, stages: Ring, staging: Shared, FORM: gl.constexpr, HALF: gl.constexpr
) -> None:
    if FORM.backward:
        write_gradients(t, stages, staging, FORM, HALF)
    else:
        write_outputs(t, stages, staging, FORM, HALF)
    tma.store_wait(0)


@gluon.jit
def _load(t: Tensors, stages: Ring, inbox: Inbox, FORM: gl.constexpr) -> None:
    if t.scales is None:
        load(t, stages, FORM)
    else:
        load_and_decode(t, stages, inbox, FORM)
