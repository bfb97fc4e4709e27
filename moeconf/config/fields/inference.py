"""Generation, and results that do not depend on the batch."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    Affects,
    Default,
    Only,
    PositiveInt,
    Since,
    topic,
)


@topic
class InferenceFields:
    """Inference and batch invariance."""

    flash_decode: bool = False
    """Decode with FlashAttention's kernel for cached keys and values."""

    inference_rng_tracker: bool = False
    """Use a random-state tracker that does nothing, which is enough for inference."""

    inference_sampling_seed: int = 42
    """Seed from which generated tokens are sampled."""

    nccl_all_reduce_for_prefill: Annotated[bool, Since("0.17")] = False
    """Keep prefill on NCCL even though `symmetric_ar_type` is set."""

    mlp_chunks_for_prefill: PositiveInt = 1
    """Run the MLP on this many slices of the prompt, to lower peak memory."""

    use_inference_optimized_layers: bool = False
    """Generate with the layers that are tuned for inference."""

    inference_fuse_tp_communication: bool = False
    """Merge the TP collectives on both sides of a norm with the norm and the residual add."""

    inference_disable_triton_nvls_kernels: Annotated[bool, Since("0.17")] = False
    """Do without the Triton collectives that reduce inside the NVLink switch."""

    inference_grouped_gemm_backend: Annotated[
        Literal["flashinfer", "torch", "vllm", "auto", "te"],
        Since("0.17"),
        Default("auto", since="0.17", until="0.17"),
        Only(("auto", "te"), until="0.17"),
        Only(("flashinfer", "vllm"), since="0.18"),
    ] = "vllm"
    """Whose kernels run the experts of `inference_optimized` layers."""

    inference_moe_disable_fused_quant_kernels: Annotated[bool, Since("0.17")] = False
    """Quantize expert inputs to MXFP8 in a launch of their own, for debugging."""

    inference_flashinfer_mxfp8_token_capacity: Annotated[PositiveInt | None, Since("0.20")] = None
    """Fixed number of token rows for FlashInfer's MXFP8 experts while decoding."""

    inference_moe_token_dispatcher_type: Annotated[Literal["nccl", "nvls"], Since("0.18")] = "nvls"
    """How `inference_optimized` layers move tokens: NCCL with equal counts, or NVLink multicast
    with any."""

    inference_moe_router_backend: Annotated[Literal["torch", "triton"], Since("0.21")] = "triton"
    """Whose kernels pick the experts in `inference_optimized` layers."""

    inference_moe_nvfp4_recipe: Annotated[
        Literal["per_token"] | None, Since("0.21"), Affects.PRECISION
    ] = None
    """Generate with experts in NVFP4, with one scale for each token."""

    batch_invariant_mode: bool = False
    """Give a sequence the same bits whatever it is batched with, at a cost in speed."""

    batch_invariant_backend: Annotated[
        Literal["te_native", "deepgemm", "triton"], Since("0.20")
    ] = "te_native"
    """Whose GEMMs provide batch invariance."""

    batch_invariant_collective: Annotated[Literal["ordered", "multimem"], Since("0.20")] = "ordered"
    """Whether batch-invariant expert outputs are summed rank by rank or inside the NVLink
    switch."""

    batch_invariant_peer_tp_size: Annotated[PositiveInt | None, Since("0.21")] = None
    """TP of the other side, trainer or generator, whose sums this model must repeat bit for bit."""

    moe_ep_invariant_combine: Annotated[bool, Since("0.21")] = False
    """Add up a token's expert outputs in an order that does not depend on EP."""

    moe_training_matches_inference: Annotated[bool, Since("0.21")] = False
    """Train with the generator's quantized expert kernels, so that both give the same bits."""
