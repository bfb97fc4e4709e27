"""Softmax attention and its sparse and linear variants."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    Affects,
    Architecture,
    Default,
    DType,
    Expression,
    Fraction,
    Hook,
    NonNegativeFloat,
    NonNegativeInt,
    Only,
    PositiveFloat,
    PositiveInt,
    Range,
    Required,
    Since,
    topic,
)

AttentionVariant = Literal["gdn", "gdn2", "dsa", "dsv4_hybrid", "gated_delta_net"]
_MIN_MEMORY = ("min-memory-triton", "min-memory-torch", "reference")
SparseKernels = Literal[
    "none", "tilelang", "cudnn", "min-memory-triton", "min-memory-torch", "reference"
]
WindowReach = Annotated[int, Range(ge=-1)]


@topic
class AttentionFields:
    """Attention."""

    num_attention_heads: Annotated[PositiveInt, Required, Architecture] = 0
    """Query heads in each attention layer."""

    num_query_groups: Annotated[PositiveInt | None, Architecture] = None
    """Key and value heads, each serving a group of query heads. Unset means one for every query
    head."""

    kv_channels: Annotated[PositiveInt | None, Architecture] = None
    """Width of one head. Unset means `hidden_size // num_attention_heads`."""

    attention_backend: Literal["flash", "fused", "unfused", "local", "auto"] = "auto"
    """Attention kernel. `auto` leaves the choice to Transformer Engine; `local` is Megatron's plain
    torch code."""

    flash_attention_version: Annotated[Literal[2, 3, 4] | None, Since("0.19")] = None
    """Force one generation of FlashAttention for both training and inference."""

    softmax_scale: Annotated[PositiveFloat | None, Affects.MODEL] = None
    """Factor on the attention logits. Unset means one over the root of the head width, or muP's
    factor."""

    softmax_type: Annotated[Literal["vanilla", "off-by-one", "learnable"], Architecture] = "vanilla"
    """Adds an attention sink to the softmax's denominator: none, a constant 1, or one learnt for
    each head."""

    attn_logit_softcapping: Annotated[PositiveFloat | None, Since("0.20"), Affects.MODEL] = None
    """Soft limit `c` on attention logits, applied as `c * tanh(x / c)`."""

    attention_dropout: Annotated[Fraction, Architecture] = 0.1
    """Dropout rate on the attention probabilities."""

    add_qkv_bias: Annotated[bool, Architecture] = False
    """Give the QKV projection a bias even when `add_bias_linear` is off."""

    rotary_interleaved: Annotated[bool, Affects.MODEL] = False
    """RoPE pairs neighbouring channels, instead of channel `i` with its twin in the second half."""

    mrope_section: Annotated[list[NonNegativeInt] | None, Affects.MODEL] = None
    """Rotary channels given to time, height and width in multimodal RoPE."""

    no_rope_freq: Annotated[
        NonNegativeInt | list[NonNegativeInt] | None, Expression, Architecture
    ] = None
    """Layers without RoPE: every Nth, or a list with 1 for each such layer."""

    window_size: Annotated[tuple[WindowReach, WindowReach] | None, Architecture] = None
    """Sliding window as tokens seen to the left and to the right; -1 is unlimited."""

    window_attn_skip_freq: Annotated[
        PositiveInt | list[NonNegativeInt] | None, Expression, Architecture
    ] = None
    """Which layers use the window: all but every Nth, or a list with 1 for each windowed layer."""

    qk_layernorm: Annotated[bool, Architecture] = False
    """Pass queries and keys through a norm of the model's kind."""

    qk_l2_norm: Annotated[bool, Affects.MODEL] = False
    """Normalize queries and keys without a learnt gain, as Llama 4 does."""

    qk_clip: Annotated[bool, Affects.MODEL] = False
    """Shrink the query and key weights of heads whose logits grow too large (MuonClip)."""

    qk_clip_alpha: Annotated[Fraction, Affects.MODEL] = 0.5
    """The queries' share of that shrinking, as an exponent; the keys take the rest."""

    qk_clip_threshold: Annotated[PositiveFloat, Affects.MODEL] = 100
    """Largest attention logit that `qk_clip` leaves alone."""

    log_max_attention_logit: bool = False
    """Log the model's largest attention logit. `qk_clip` does so anyway."""

    attention_output_gate: Annotated[bool, Architecture] = False
    """Multiply attention's output by a learnt sigmoid gate."""

    multi_latent_attention: Annotated[bool, Architecture] = False
    """Use multi-latent attention (MLA), which passes queries, keys and values through low-rank
    projections."""

    apply_query_key_layer_scaling: Annotated[bool, Affects.PRECISION] = False
    """Divide logits by the layer's number before the softmax undoes it, to keep float16 in
    range."""

    attention_softmax_in_fp32: Annotated[bool, Affects.PRECISION] = True
    """Mask and normalize logits in float32. Forced on by `apply_query_key_layer_scaling`."""

    experimental_attention_variant: Annotated[
        AttentionVariant | None,
        Architecture,
        Only(("gdn", "gdn2", "dsv4_hybrid"), since="0.20", formerly="gated_delta_net"),
    ] = None
    """Another kind of attention: Gated DeltaNet (`gdn`, `gdn2`), DeepSeek sparse attention (`dsa`)
    or DeepSeek-V4's mix (`dsv4_hybrid`). `gated_delta_net` is the old name of `gdn`."""

    experimental_attention_variant_loss_scale_func: Annotated[Hook | None, Since("0.19")] = None
    """Told the loss scale, for variants that have a loss of their own."""


@topic
class SparseAttentionFields:
    """DeepSeek sparse attention (DSA) and compressed sparse attention (CSA)."""

    dsa_indexer_n_heads: Annotated[PositiveInt | None, Affects.MODEL] = None
    """Heads of the indexer, the small attention that picks which tokens to attend to."""

    dsa_indexer_mode: Annotated[Literal["standard", "simplified"], Architecture, Since("0.21")] = (
        "standard"
    )
    """`simplified` scores keys with a single query head and nothing but a dot product."""

    dsa_indexer_head_dim: Annotated[PositiveInt | None, Affects.MODEL] = None
    """Width of one indexer head."""

    dsa_indexer_topk: Annotated[PositiveInt | None, Affects.MODEL] = None
    """Tokens that the indexer keeps for each query."""

    dsa_indexer_topk_freq: Annotated[PositiveInt, Since("0.19"), Affects.MODEL] = 1
    """Run the indexer in every Nth layer; those between reuse its picks."""

    dsa_indexer_skip_topk_offset: Annotated[NonNegativeInt, Since("0.19"), Affects.MODEL] = 0
    """Layer from which that reuse is counted."""

    dsa_indexer_loss_coeff: Annotated[NonNegativeFloat | None, Affects.MODEL] = None
    """Weight of the KL loss that teaches the indexer to imitate attention."""

    dsa_indexer_use_sparse_loss: Annotated[bool, Affects.MODEL] = False
    """Take that loss over the picked tokens only."""

    dsa_kernel_backend: Annotated[
        SparseKernels | None,
        Since("0.19"),
        Default("none", since="0.19", until="0.19"),
        Only((None,), since="0.20"),
        Only(_MIN_MEMORY, since="0.21"),
    ] = None
    """Fused sparse-attention kernels; `none` is plain torch. Unset means `cudnn` for `dsv4_hybrid`,
    else `none`."""

    dsa_indexer_rope_interleaved: Annotated[bool, Since("0.19"), Affects.MODEL] = False
    """The indexer's RoPE pairs channels the way MLA does."""

    dsa_indexer_rotate_activation: Annotated[bool, Since("0.19"), Affects.MODEL] = True
    """Put the indexer's queries and keys through a Hadamard transform."""

    dsa_indexer_scoring_relu: Annotated[bool, Since("0.19"), Affects.MODEL] = True
    """Zero the indexer's negative scores before its heads are summed."""

    dsa_indexer_k_norm_epsilon: Annotated[NonNegativeFloat | None, Since("0.19"), Affects.MODEL] = (
        None
    )
    """Epsilon of the norm on the indexer's keys. Unset means `layernorm_epsilon`."""

    dsa_indexer_k_norm_fp32: Annotated[bool, Since("0.19"), Affects.PRECISION] = False
    """Compute that norm in float32."""

    dsa_indexer_weights_proj_use_quantization: Annotated[bool, Since("0.20"), Affects.PRECISION] = (
        True
    )
    """The projection that weighs the indexer's heads runs in FP8 or FP4 when the model does."""

    dsa_indexer_weights_proj_output_dtype: Annotated[
        Literal["bf16", "fp32"], Since("0.20"), Affects.PRECISION
    ] = "bf16"
    """Element type which that projection returns."""

    dsa_indexer_qk_proj_use_quantization: Annotated[bool, Since("0.21"), Affects.PRECISION] = True
    """The indexer's query and key GEMMs follow the model into FP8 or FP4."""

    dsa_indexer_kpool: Annotated[PositiveInt, Architecture, Since("0.21")] = 1
    """The indexer picks keys in groups of this many neighbours."""

    dsa_indexer_kpool_use_quantization: Annotated[bool, Since("0.21"), Affects.PRECISION] = False
    """Score those groups in FP8."""

    dsa_indexer_kpool_always_select_tail: Annotated[bool, Since("0.21"), Affects.MODEL] = True
    """A query also attends to its own, unfinished group."""

    dsa_fwd_use_dense_attn: Annotated[bool, Since("0.21"), Affects.MODEL] = False
    """Attend to every key while the indexer warms up. For the `min-memory` backends."""

    dsa_reset_indexer_on_load: Annotated[bool, Since("0.21"), Affects.MODEL] = False
    """Start the indexer afresh instead of taking it from the checkpoint."""

    csa_window_size: Annotated[PositiveInt, Since("0.20"), Affects.MODEL] = 128
    """Recent tokens that CSA sees uncompressed."""

    csa_compress_ratios: Annotated[
        list[NonNegativeInt] | None, Expression, Since("0.20"), Affects.MODEL
    ] = None
    """Tokens merged into one key in each layer, MTP layers last: 4, 128, or 0 for none."""

    csa_compress_rotary_base: Annotated[PositiveFloat, Since("0.20"), Affects.MODEL] = 40000.0
    """RoPE base in layers that compress."""

    csa_dense_mode: Annotated[bool, Since("0.20"), Affects.MODEL] = False
    """Attend to every compressed key, without an indexer."""


@topic
class LinearAttentionFields:
    """Gated DeltaNet (GDN), Gated DeltaProduct (GDP) and Mamba layers."""

    linear_attention_freq: Annotated[
        PositiveInt | list[NonNegativeInt] | None, Expression, Architecture
    ] = None
    """Which layers use linear attention: all but every Nth, or a list with 1 for each."""

    gdn_kernel_backend: Annotated[Literal["transformer_engine", "fla", "torch"], Since("0.20")] = (
        "fla"
    )
    """Whose GDN kernels to run. Only `torch` is deterministic."""

    linear_conv_kernel_dim: Annotated[PositiveInt | None, Architecture] = 4
    """Taps of GDN's causal convolution."""

    linear_key_head_dim: Annotated[PositiveInt | None, Architecture] = 128
    """Width of a GDN query or key head."""

    linear_value_head_dim: Annotated[PositiveInt | None, Architecture] = 128
    """Width of a GDN value head."""

    linear_num_key_heads: Annotated[PositiveInt | None, Architecture] = 16
    """GDN's query and key heads."""

    linear_num_value_heads: Annotated[PositiveInt | None, Architecture] = 32
    """GDN's value heads; a multiple of its key heads."""

    gdn_pre_gated_delta_rule_fusion: Annotated[bool, Since("0.20")] = False
    """Fuse the steps that prepare the delta rule's inputs."""

    gdn_gated_output_norm_fusion: Annotated[bool, Since("0.20")] = False
    """Run GDN's output norm and its gate as one kernel."""

    gdn_conv_pad_alignment: Annotated[PositiveInt | None, Since("0.21")] = None
    """Round packed tokens up to a multiple of this before Gated DeltaNet's convolution."""

    mamba_state_dim: Annotated[PositiveInt, Affects.MODEL] = 128
    """Size of Mamba's recurrent state for each channel."""

    mamba_head_dim: Annotated[PositiveInt, Affects.MODEL] = 64
    """Channels in one Mamba head."""

    mamba_num_groups: Annotated[PositiveInt, Affects.MODEL] = 8
    """Groups of Mamba heads that share their B and C projections."""

    mamba_num_heads: Annotated[PositiveInt | None, Affects.MODEL] = None
    """Mamba's heads. Unset, they fill its expanded width."""

    mamba_training_ssm_states_dtype: Annotated[DType | None, Since("0.19"), Affects.PRECISION] = (
        None
    )
    """Element type of the states that Mamba keeps between chunks. Unset means that of the
    activations."""

    use_mamba_mem_eff_path: bool = True
    """Run Mamba's convolution and scan as one memory-saving kernel."""

    mamba_kernel_backend: Annotated[Literal["triton", "cudnn"], Since("0.21")] = "triton"
    """Whose kernels train the Mamba layers. `cudnn` needs Blackwell."""

    gdp_num_householder: Annotated[PositiveInt, Since("0.20"), Affects.MODEL] = 3
    """Householder steps that GDP takes for each token."""

    gdp_cutedsl_kernel: Annotated[bool, Since("0.20")] = False
    """Run GDP on its CuTe DSL kernel."""

    gdp_num_chunk_states_to_recompute: Annotated[NonNegativeInt, Since("0.20")] = 2
    """Chunk states which that kernel rebuilds for each one that it stores, at most 64."""

    gdp_g_clamp_value: Annotated[PositiveFloat | None, Since("0.21"), Affects.MODEL] = None
    """Keep the logarithm of Gated DeltaProduct's decay above minus this."""
