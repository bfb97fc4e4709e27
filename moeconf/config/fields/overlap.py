"""Hiding communication behind computation."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    Default,
    Deprecated,
    Since,
    Until,
    topic,
)


@topic
class OverlapFields:
    """Communication overlap."""

    tp_comm_overlap: bool = False
    """Run TP collectives at the same time as the linear layers' GEMMs. The other `tp_comm_` fields
    refine this."""

    tp_comm_bulk_wgrad: bool = True
    """With TP overlap, hide a whole collective behind the weight-gradient GEMM."""

    tp_comm_bulk_dgrad: bool = True
    """With TP overlap, hide a whole collective behind the input-gradient GEMM."""

    tp_comm_overlap_ag: bool = True
    """With TP overlap, feed the GEMM piece by piece as the all-gather arrives."""

    tp_comm_overlap_rs: bool = True
    """With TP overlap, reduce-scatter each piece as the GEMM finishes it."""

    tp_comm_overlap_rs_dgrad: bool = False
    """With TP overlap, do the same for the input-gradient GEMM."""

    tp_comm_split_ag: Annotated[bool, Deprecated("Use tp_comm_overlap_ag.")] = True
    """Piecewise all-gather overlap, for Transformer Engine before 1.6."""

    tp_comm_atomic_ag: Annotated[bool, Deprecated("Use tp_comm_overlap_ag.")] = False
    """All-gather overlap through an atomic GEMM, for Transformer Engine before 1.6."""

    tp_comm_split_rs: Annotated[bool, Deprecated("Use tp_comm_overlap_rs.")] = True
    """Piecewise reduce-scatter overlap, for Transformer Engine before 1.6."""

    tp_comm_atomic_rs: Annotated[bool, Deprecated("Use tp_comm_overlap_rs.")] = False
    """Reduce-scatter overlap through an atomic GEMM, for Transformer Engine before 1.6."""

    tp_comm_overlap_disable_qkv: bool = False
    """Leave the QKV projection out of TP overlap."""

    tp_comm_overlap_disable_fc1: bool = False
    """Leave the MLP's first projection out of TP overlap."""

    tp_comm_bootstrap_backend: Literal["nccl", "mpi", "gloo"] = "nccl"
    """Library through which ranks set up the buffers for TP overlap."""

    async_tensor_model_parallel_allreduce: Annotated[
        bool, Default(True, until="0.16"), Until("0.16")
    ] = False
    """Has no effect."""

    overlap_moe_expert_parallel_comm: bool = False
    """Hide one micro-batch's expert all-to-all behind another micro-batch's computation."""

    delay_wgrad_compute: bool = False
    """Postpone weight gradients so that there is more work to hide the expert all-to-all behind."""

    overlap_dispatch_backward_with_experts_wgrad: Annotated[bool, Since("0.18")] = False
    """Compute the experts' weight gradients on a side stream while their input gradients travel."""

    ep_overlap_early_attn_memory_release: bool = False
    """Under EP overlap, run attention's backward pass sooner: a lower memory peak, but less is
    hidden."""
