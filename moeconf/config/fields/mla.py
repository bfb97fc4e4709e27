"""Fields that only multi-latent attention has."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    Affects,
    Architecture,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Since,
    topic,
)


@topic
class MLAFields:
    """Multi-latent attention (MLA)."""

    use_fused_mla_q_uproj: Annotated[bool, Since("0.20")] = False
    """Expand, rotate and quantize the queries in one MXFP8 kernel. Blackwell only."""

    use_fused_mla_kv_rope_quant: Annotated[bool, Since("0.20")] = False
    """Split, rotate and quantize keys and values in one MXFP8 kernel. Blackwell only."""

    q_lora_rank: Annotated[PositiveInt | None, Architecture] = 512
    """Width of the queries' bottleneck. Null projects them directly."""

    kv_lora_rank: Annotated[PositiveInt, Architecture] = 512
    """Width of the latent from which keys and values are expanded. `dsv4_hybrid` works it out."""

    attention_latent_norm_epsilon: Annotated[
        NonNegativeFloat | None, Since("0.20"), Affects.MODEL
    ] = None
    """Epsilon of the norms on both latents. Unset means `layernorm_epsilon`."""

    qk_head_dim: Annotated[PositiveInt, Architecture] = 128
    """Channels of a query or key head that carry no position. `dsv4_hybrid` works it out."""

    qk_pos_emb_head_dim: Annotated[NonNegativeInt, Architecture] = 64
    """Channels of a query or key head that RoPE rotates."""

    v_head_dim: Annotated[PositiveInt, Architecture] = 128
    """Width of one value head."""

    rope_type: Annotated[Literal["rope", "yarn"], Architecture] = "yarn"
    """Plain RoPE, or YaRN's stretching of it to longer contexts."""

    rotary_scaling_factor: Annotated[PositiveFloat, Affects.MODEL] = 40
    """How many times YaRN lengthens the context."""

    original_max_position_embeddings: Annotated[PositiveInt, Affects.MODEL] = 4096
    """Context length before YaRN lengthens it."""

    beta_fast: Annotated[PositiveFloat, Affects.MODEL] = 32
    """YaRN leaves alone the channels that turn more often than this over the original context."""

    beta_slow: Annotated[PositiveFloat, Affects.MODEL] = 1
    """YaRN fully stretches the channels that turn less often than this."""

    mscale: Annotated[NonNegativeFloat, Affects.MODEL] = 1.0
    """Strength of YaRN's magnitude correction on the rotated channels."""

    mscale_all_dim: Annotated[NonNegativeFloat, Affects.MODEL] = 0.0
    """Strength of that correction on all channels."""

    output_projection_groups: Annotated[PositiveInt, Since("0.20"), Affects.MODEL] = 8
    """Groups of heads in the two-step output projection of `dsv4_hybrid`."""

    output_projection_lora_rank: Annotated[PositiveInt, Since("0.20"), Affects.MODEL] = 1024
    """Width to which each of those groups is first reduced."""

    cache_mla_latents: bool = False
    """In dynamic inference, cache the latents instead of keys and values. Needs FlashMLA."""

    mla_down_proj_fusion: Annotated[bool, Since("0.17"), Affects.LAYOUT] = False
    """Run the input norm and both down projections as one operation where possible."""

    mla_proj_use_quantization: Annotated[bool, Since("0.21"), Affects.PRECISION] = True
    """The GEMMs of absorbed latent attention follow the model into FP8 or FP4."""
