"""Fused kernels."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    Since,
    topic,
)


@topic
class FusionFields:
    """Kernel fusions."""

    bias_activation_fusion: bool = False
    """Add the MLP's bias and apply its activation in one kernel."""

    masked_softmax_fusion: bool = False
    """Scale, mask and normalize attention logits in one kernel."""

    persist_layer_norm: bool = False
    """Use Apex's persistent LayerNorm, which exists for certain widths only."""

    memory_efficient_layer_norm: bool = False
    """Have Apex's LayerNorm keep its output for the backward pass instead of its input."""

    bias_dropout_fusion: bool = False
    """Add the bias, drop out and add the residual in one kernel."""

    apply_rope_fusion: bool = False
    """Rotate queries and keys with a fused kernel."""

    use_fused_weighted_squared_relu: bool = False
    """Fuse squared ReLU with the routing weight in experts, and with the soft clamp in dense
    MLPs."""

    fused_single_qkv_rope: bool = False
    """Apply RoPE to the packed QKV tensor without taking it apart."""

    fused_residual_rmsnorm: Annotated[bool, Since("0.17")] = False
    """Add the residual's gradient inside RMSNorm's backward kernel."""

    use_transformer_engine_op_fuser: Annotated[bool, Since("0.18")] = False
    """Build MLPs from Transformer Engine operations that it can merge. With grouped GEMM this turns
    on `moe_use_grouped_tensor`."""

    use_te_activation_func: bool = False
    """Take the MLP's activation from Transformer Engine."""

    use_grouped_gemm_for_dense_mlp: Annotated[bool, Since("0.18")] = False
    """Run dense MLPs as a group of one, to reach Blackwell's fused MXFP8 SwiGLU kernel."""

    disable_parameter_transpose_cache: bool = False
    """Transpose quantized weights anew each time instead of keeping a copy."""

    symmetric_ar_type: Literal["two_shot", "one_shot", "multimem_all_reduce"] | None = None
    """Algorithm for TP all-reduces through symmetric memory. Unset uses ordinary NCCL."""
