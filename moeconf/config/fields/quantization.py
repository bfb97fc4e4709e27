"""Training in fewer than sixteen bits."""

from typing import Annotated, Any, Literal

from moeconf.config.declare import (
    Affects,
    Deprecated,
    NonNegativeInt,
    PositiveInt,
    Since,
    topic,
)


@topic
class QuantizationFields:
    """FP8 and FP4."""

    fp8: Annotated[Literal["e4m3", "hybrid"] | None, Affects.PRECISION] = None
    """Run GEMMs in FP8. `hybrid` holds gradients in the wider-ranged e5m2, and the rest in e4m3."""

    fp8_recipe: Annotated[
        Literal["tensorwise", "delayed", "mxfp8", "blockwise", "custom"] | None, Affects.PRECISION
    ] = "delayed"
    """Where FP8 scales come from: each tensor now (`tensorwise`), its history (`delayed`), blocks
    of 32 (`mxfp8`) or of 128 (`blockwise`), or your own factory."""

    fp8_recipe_attrs: Annotated[dict[str, Any] | None, Since("0.21"), Affects.PRECISION] = None
    """Attributes to assign on Transformer Engine's FP8 recipe object."""

    fp8_param: Annotated[bool, Affects.PRECISION] = False
    """Store GEMM weights in FP8 too."""

    fp8_quantizer_factory: Annotated[str | None, Affects.PRECISION] = None
    """Dotted path of the function that makes quantizers for the `custom` FP8 recipe."""

    fp8_margin: Annotated[NonNegativeInt, Affects.PRECISION] = 0
    """Powers of two left as headroom by delayed scaling."""

    fp8_interval: Annotated[
        PositiveInt, Deprecated("Remove it: scales are updated every step.")
    ] = 1
    """Steps between updates of the scales, for Transformer Engine before 1.8."""

    fp8_amax_history_len: Annotated[PositiveInt, Affects.PRECISION] = 1
    """Steps of largest magnitudes that delayed scaling remembers."""

    fp8_amax_compute_algo: Annotated[Literal["most_recent", "max"], Affects.PRECISION] = (
        "most_recent"
    )
    """Whether delayed scaling goes by the newest or the largest of those."""

    fp8_wgrad: Annotated[bool, Affects.PRECISION] = True
    """Compute weight gradients in FP8 as well."""

    fp8_output_proj: Annotated[bool, Since("0.18"), Affects.PRECISION] = False
    """Compute the vocabulary projection in MXFP8 as well."""

    cross_entropy_mxfp8_grad: Annotated[bool, Since("0.21"), Affects.PRECISION] = False
    """The fused cross entropy hands an MXFP8 output layer its gradient in that format."""

    fp8_dot_product_attention: Annotated[bool, Affects.PRECISION] = False
    """Compute the attention core in FP8."""

    fp8_multi_head_attention: Annotated[bool, Affects.PRECISION] = False
    """Stay in FP8 from the QKV projection to the output projection."""

    tp_only_amax_red: bool = False
    """Agree on FP8 scales within TP and CP groups only, not over data-parallel ranks."""

    first_last_layers_bf16: Annotated[bool, Affects.PRECISION] = False
    """Exempt the layers at both ends of the model from quantization."""

    num_layers_at_start_in_bf16: Annotated[NonNegativeInt, Affects.PRECISION] = 1
    """How many leading layers `first_last_layers_bf16` exempts."""

    num_layers_at_end_in_bf16: Annotated[NonNegativeInt, Affects.PRECISION] = 1
    """How many trailing layers `first_last_layers_bf16` exempts."""

    fp4: Annotated[Literal["e2m1"] | None, Affects.PRECISION] = None
    """Run GEMMs in FP4. Needs Blackwell."""

    fp4_recipe: Annotated[Literal["nvfp4", "custom"] | None, Affects.PRECISION] = "nvfp4"
    """Where FP4 scales come from: NVFP4's blocks, or your own factory."""

    fp4_recipe_attrs: Annotated[dict[str, Any] | None, Since("0.21"), Affects.PRECISION] = None
    """Attributes to assign on Transformer Engine's FP4 recipe object."""

    fp4_param: Annotated[bool, Affects.PRECISION] = False
    """Store GEMM weights in FP4 too."""

    fp4_quantizer_factory: Annotated[str | None, Affects.PRECISION] = None
    """Dotted path of the function that makes quantizers for the `custom` FP4 recipe."""

    use_kitchen: Annotated[bool, Affects.PRECISION] = False
    """Quantize linear layers with NVIDIA's Kitchen library."""

    use_kitchen_attention: Annotated[bool, Affects.PRECISION] = False
    """Take attention from Kitchen too."""

    kitchen_attention_backend: Literal["sdpa", "fa"] = "sdpa"
    """Kitchen's plain attention, or its FlashAttention."""

    quant_recipe: Annotated[object, Affects.PRECISION] = None
    """Megatron's `RecipeConfig`, which sets precision module by module."""

    disable_bf16_reduced_precision_matmul: Annotated[bool, Affects.PRECISION] = False
    """Have Megatron forbid cuBLAS to sum partial bfloat16 products in bfloat16."""
