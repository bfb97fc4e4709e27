"""Initial weights, and their scaling with width."""

from typing import Annotated

from moeconf.config.declare import (
    Affects,
    Architecture,
    Hook,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Since,
    topic,
)
from moeconf.config.init_methods import NormalInit

InitMethod = NormalInit | Hook


@topic
class InitializationFields:
    """Initialization and maximal update parameterization (muP)."""

    init_method: InitMethod | None = None
    """Fills most weights. Unset means a normal of `init_method_std`, narrowed under muP."""

    output_layer_init_method: InitMethod | None = None
    """Fills the last projection of each attention and MLP. Unset means that normal, narrowed by the
    root of the number of residual branches."""

    init_method_std: Annotated[NonNegativeFloat, Architecture] = 0.02
    """Spread from which the default init methods start."""

    embedding_init_method: InitMethod | None = None
    """Fills the embedding table. Unset means a normal of `embedding_init_method_std`, or your own
    `init_method` if the two spreads are equal."""

    embedding_init_method_std: Annotated[NonNegativeFloat | None, Affects.MODEL] = None
    """Spread of the initial embeddings. Unset means `init_method_std`."""

    init_model_with_meta_device: bool = False
    """Build the model without storage and let Megatron FSDP allocate its shards."""

    use_mup: Annotated[bool, Since("0.17"), Affects.MODEL] = False
    """Scale initial weights, logits and learning rates with width, so that settings tuned on a
    narrow model carry over."""

    mup_width_mult: Annotated[PositiveFloat, Since("0.17"), Affects.MODEL] = 1.0
    """How many times wider than the base model this one is. Worked out under muP."""

    mup_base_hidden_size: Annotated[PositiveInt | None, Since("0.17"), Affects.MODEL] = None
    """`hidden_size` of the model on which settings were tuned. Unset means this model's."""

    mup_embedding_mult: Annotated[PositiveFloat, Since("0.17"), Affects.MODEL] = 1.0
    """Factor on the looked-up embeddings."""

    mup_output_mult: Annotated[PositiveFloat, Since("0.17"), Affects.MODEL] = 1.0
    """Factor on the output logits. Under muP, 1 is replaced by one over `mup_width_mult`."""

    mup_base_head_dim: Annotated[PositiveFloat | None, Since("0.17"), Affects.MODEL] = None
    """Head width of the base model; its root multiplies muP's attention scale."""

    mup_attn_scale_power: Annotated[NonNegativeFloat, Since("0.17"), Affects.MODEL] = 1.0
    """muP divides attention logits by the head width to this power; 0.5 is the usual scaling."""
