"""The shape of the model."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    MAX_LAYERS,
    ActivationName,
    Affects,
    Architecture,
    Deprecated,
    Fraction,
    Hook,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Range,
    Required,
    Since,
    topic,
)

Normalization = Literal["LayerNorm", "RMSNorm"]


@topic
class ArchitectureFields:
    """Model architecture."""

    num_layers: Annotated[int, Range(ge=1, le=MAX_LAYERS), Required, Architecture] = 0
    """Depth of the decoder, not counting MTP layers."""

    hidden_size: Annotated[PositiveInt, Required, Architecture] = 0
    """Width of the residual stream."""

    ffn_hidden_size: Annotated[PositiveInt | None, Architecture] = None
    """Inner width of a dense MLP. Unset means four times `hidden_size`."""

    hidden_dropout: Annotated[Fraction, Architecture] = 0.1
    """Dropout rate on each branch's output before it joins the residual stream."""

    fp32_residual_connection: Annotated[bool, Affects.PRECISION] = False
    """Carry the residual stream in float32, also between pipeline stages."""

    apply_residual_connection_post_layernorm: Annotated[bool, Affects.MODEL] = False
    """Take the residual from the norm's output instead of its input, as BERT does."""

    normalization: Annotated[Normalization, Architecture] = "LayerNorm"
    """Kind of every norm. With multi-latent attention the default is `RMSNorm`."""

    rmsnorm_impl: Annotated[Literal["te", "liger"], Since("0.21")] = "te"
    """Whose kernels run the free-standing norms of a hybrid model."""

    layernorm_epsilon: Annotated[NonNegativeFloat, Architecture] = 1e-5
    """Added to the variance inside every norm."""

    layernorm_zero_centered_gamma: Annotated[bool, Architecture] = False
    """Store each norm's gain as its distance from 1."""

    add_bias_linear: Annotated[bool, Architecture] = True
    """Give every linear layer a bias, experts included."""

    gated_linear_unit: Annotated[bool, Architecture] = False
    """Multiply the MLP's activation by a second projection; with `silu` that makes SwiGLU."""

    activation_func: Annotated[ActivationName | Hook, Architecture] = "gelu"
    """Non-linearity of dense MLPs and experts: a name, or in Python any callable."""

    activation_func_fp8_input_store: Annotated[bool, Affects.PRECISION] = False
    """Keep SwiGLU's input for the backward pass in FP8, which saves memory."""

    glu_linear_offset: Annotated[float, Architecture] = 0.0
    """Constant added to the linear half of a gated unit before the product."""

    activation_func_clamp_value: Annotated[PositiveFloat | None, Architecture] = None
    """Hard limit on the inputs of gated `quick_gelu`, or of SwiGLU in an MoE model."""

    activation_func_tanh_clamp_scale: Annotated[
        PositiveFloat | None, Architecture, Since("0.20")
    ] = None
    """Soft limit `s` on the activation's input, applied as `s * tanh(x / s)`. It turns SwiGLU into
    SiTU-GLU."""

    activation_func_tanh_clamp_scale_linear: Annotated[
        PositiveFloat | None, Architecture, Since("0.20")
    ] = None
    """The same soft limit for the linear half of SiTU-GLU."""

    calculate_per_token_loss: Annotated[bool, Affects.MODEL] = False
    """Average the loss over the real tokens of the whole global batch, leaving out padding."""

    is_hybrid_model: Annotated[bool, Architecture] = False
    """The stack mixes kinds of layer, such as Mamba and attention, each with a single residual
    branch."""

    heterogeneous_block_specs: Annotated[bool, Affects.MODEL] = False
    """Layers may differ from each other in shape, as in searched architectures."""

    hetereogenous_dist_checkpoint: bool = False
    """Save each layer under its own checkpoint key. The spelling is Megatron's."""

    transformer_impl: Annotated[
        Literal["local", "transformer_engine", "inference_optimized"], Affects.LAYOUT
    ] = "transformer_engine"
    """Whose modules make up a layer: Megatron's own, Transformer Engine's, or those tuned for
    inference."""

    mlp_chunks_for_training: Annotated[PositiveInt, Since("0.18")] = 1
    """Run the MLP on this many slices of the sequence in training, to lower peak memory."""

    clone_scatter_output_in_embedding: bool = True
    """Copy a rank's slice of the embeddings so that the full tensor can be freed."""

    test_mode: bool = False
    """Run Megatron's self-checks during training."""

    config_logger_dir: str = ""
    """Folder to which modules write the configs that they were built with. Empty writes nothing."""


@topic
class MultiTokenPredictionFields:
    """Multi-token prediction (MTP)."""

    mtp_num_layers: Annotated[Annotated[int, Range(ge=0, le=MAX_LAYERS)] | None, Architecture] = (
        None
    )
    """Extra prediction depths after the decoder, each looking one token further ahead."""

    mtp_loss_scaling_factor: Annotated[NonNegativeFloat | None, Affects.MODEL] = 0.1
    """Weight of the mean MTP loss in the training loss."""

    mtp_ce_loss_weight: Annotated[NonNegativeFloat, Since("0.21"), Affects.MODEL] = 1.0
    """Share of the MTP loss that comes from predicting the true tokens."""

    mtp_kl_loss_weight: Annotated[NonNegativeFloat, Since("0.21"), Affects.MODEL] = 0.0
    """Share of the MTP loss that comes from imitating the main model."""

    mtp_kd_logit_temperature: Annotated[PositiveFloat, Since("0.21"), Affects.MODEL] = 1.0
    """Softens both distributions before MTP imitates the main model."""

    mtp_kd_loss_scale: Annotated[NonNegativeFloat | None, Since("0.21"), Affects.MODEL] = None
    """Further factor on that imitation loss. Unset means the square of the temperature."""

    mtp_normalize_loss_by_main_tokens: Annotated[bool, Since("0.21"), Affects.MODEL] = False
    """Divide the MTP loss by the whole step's token count, and not by each micro-batch's own."""

    mtp_loss_early_backward: Annotated[bool, Since("0.21")] = False
    """Take each MTP head's gradient at once, so that its logits need not be kept."""

    mtp_use_repeated_layer: Annotated[bool, Since("0.17"), Affects.MODEL] = False
    """All MTP depths share one set of weights."""

    freeze_base_model_for_mtp: Annotated[bool, Since("0.20"), Affects.MODEL] = False
    """Train the MTP layers alone."""

    keep_mtp_in_bf16: Annotated[bool, Since("0.20"), Affects.PRECISION] = False
    """Exempt the MTP layers from FP8 and FP4."""

    mtp_detach_heads: Annotated[bool, Since("0.19"), Affects.MODEL] = False
    """Stop the MTP loss's gradient at the decoder's output."""

    mtp_hsm: Annotated[bool, Since("0.20"), Affects.MODEL] = False
    """Hidden state mixing: in training, each token's MTP input comes from a randomly chosen earlier
    depth."""

    mtp_hybrid_override_pattern: Annotated[
        str | None,
        Deprecated("Put the MTP layers in the model's hybrid layer pattern."),
        Since("0.17"),
        Affects.MODEL,
    ] = None
    """Layer pattern of a hybrid model's MTP block, as old checkpoints record it."""
