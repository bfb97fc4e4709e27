"""The four config classes."""

from collections.abc import Mapping
from typing import Any, Literal

from moeconf.classes.base import SelfChecking
from moeconf.config.declare import topic
from moeconf.config.fields import MLAFields, ModelParallelFields, TransformerFields
from moeconf.model.grids import sequence_shards


@topic
class ModelParallelConfig(ModelParallelFields, SelfChecking):
    """How a model is spread over GPUs, and the precision in which it trains."""

    _scopes = frozenset({"parallel"})

    @property
    def gtp_remat_num_sequence_shards(self) -> int:
        """Pieces into which weight-sharing ranks cut a sequence, beyond sequence parallelism."""
        return sequence_shards(self)


@topic
class TransformerConfig(TransformerFields, ModelParallelConfig):
    """A transformer, dense or with experts, and how it is run."""

    _scopes = frozenset({"parallel", "transformer"})


@topic
class MLATransformerConfig(MLAFields, TransformerConfig):
    """A transformer with multi-latent attention."""

    _scopes = frozenset({"parallel", "transformer", "mla"})
    multi_latent_attention: bool = True
    normalization: Literal["LayerNorm", "RMSNorm"] = "RMSNorm"


@topic
class MoEConfig(MLAFields, TransformerConfig):
    """A transformer with experts.

    With `multi_latent_attention` it resolves and checks as `MLATransformerConfig` does.
    """

    _scopes = frozenset({"parallel", "transformer", "moe"})


def class_for(values: Mapping[str, Any]) -> type[TransformerConfig]:
    """The class that a mapping describes, where the caller names none."""
    if values.get("num_moe_experts") is not None:
        return MoEConfig
    # A flag that is no boolean is reported alone, not with every MLA key beside it.
    flag = values.get("multi_latent_attention", False)
    return TransformerConfig if flag is False else MLATransformerConfig


def class_like(config: Any) -> type[ModelParallelConfig]:
    """The class for one of Megatron's own configs."""
    if not hasattr(config, "num_layers"):
        return ModelParallelConfig
    if config.num_moe_experts is not None:
        return MoEConfig
    return MLATransformerConfig if hasattr(config, "kv_lora_rank") else TransformerConfig
