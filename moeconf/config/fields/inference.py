"""Generation, and results that do not depend on the batch."""

from typing import Literal

from moeconf.config.declare import PositiveInt, topic


@topic
class InferenceFields:
    """Inference and batch invariance."""

    flash_decode: bool = False
    """Decode with FlashAttention's kernel for cached keys and values."""

    inference_rng_tracker: bool = False
    """Use a random-state tracker that does nothing, which is enough for inference."""

    inference_sampling_seed: int = 42
    """Seed from which generated tokens are sampled."""

    nccl_all_reduce_for_prefill: bool = False
    """Keep prefill on NCCL even though `symmetric_ar_type` is set."""

    mlp_chunks_for_prefill: PositiveInt = 1
    """Run the MLP on this many slices of the prompt, to lower peak memory."""

    use_inference_optimized_layers: bool = False
    """Generate with the layers that are tuned for inference."""

    inference_fuse_tp_communication: bool = False
    """Merge the TP collectives on both sides of a norm with the norm and the residual add."""

    inference_disable_triton_nvls_kernels: bool = False
    """Do without the Triton collectives that reduce inside the NVLink switch."""

    inference_grouped_gemm_backend: Literal["flashinfer", "torch", "vllm"] = "vllm"
    """Whose kernels run the experts of `inference_optimized` layers."""

    inference_moe_disable_fused_quant_kernels: bool = False
    """Quantize expert inputs to MXFP8 in a launch of their own, for debugging."""

    inference_flashinfer_mxfp8_token_capacity: PositiveInt | None = None
    """Fixed number of token rows for FlashInfer's MXFP8 experts while decoding."""

    inference_moe_token_dispatcher_type: Literal["nccl", "nvls"] = "nvls"
    """How `inference_optimized` layers move tokens: NCCL with equal counts, or NVLink multicast
    with any."""

    batch_invariant_mode: bool = False
    """Give a sequence the same bits whatever it is batched with, at a cost in speed."""

    batch_invariant_backend: Literal["te_native", "deepgemm", "triton"] = "te_native"
    """Whose GEMMs provide batch invariance."""

    batch_invariant_collective: Literal["ordered", "multimem"] = "ordered"
    """Whether batch-invariant expert outputs are summed rank by rank or inside the NVLink
    switch."""
