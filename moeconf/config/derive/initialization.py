"""muP's factors and the init methods."""

import math

from moeconf.config.derive.step import derives
from moeconf.config.fields.initialization import InitMethod
from moeconf.config.init_methods import NormalInit
from moeconf.config.subject import Subject, Unknown


@derives("mup_base_hidden_size", "mup_width_mult")
def mup_width(c: Subject) -> None:
    if c.use_mup:
        c.mup_base_hidden_size = c.mup_base_hidden_size or c.hidden_size
        c.mup_width_mult = c.hidden_size / c.mup_base_hidden_size


@derives("softmax_scale")
def mup_attention_scale(c: Subject) -> None:
    if c.softmax_scale is None and c.use_mup:
        if (scale := mup_softmax_scale(c)) == 0:
            raise Unknown("mup_attn_scale_power")
        c.softmax_scale = scale


def mup_softmax_scale(c: Subject) -> float:
    """The factor on attention logits under muP; 0 where no float is small enough."""
    try:
        return float((c.mup_base_head_dim or 1.0) ** 0.5 / c.kv_channels**c.mup_attn_scale_power)
    except OverflowError:
        return 0.0


@derives("mup_output_mult")
def mup_logit_scale(c: Subject) -> None:
    if c.mup_output_mult == 1 and c.use_mup:
        c.mup_output_mult = 1 / c.mup_width_mult


@derives("embedding_init_method_std")
def embedding_spread(c: Subject) -> None:
    if c.embedding_init_method_std is None:
        c.embedding_init_method_std = c.init_method_std


@derives("embedding_init_method")
def embedding_init(c: Subject) -> None:
    if c.embedding_init_method is None:
        c.embedding_init_method = default_embedding_init(c, c.init_method)


@derives("init_method")
def weight_init(c: Subject) -> None:
    if c.init_method is None:
        c.init_method = default_init(c)


@derives("output_layer_init_method")
def output_init(c: Subject) -> None:
    if c.output_layer_init_method is None:
        c.output_layer_init_method = default_output_init(c)


def default_embedding_init(c: Subject, own_init: InitMethod | None) -> InitMethod:
    """Embeddings are not narrowed by muP, but they share an init method of the user's own."""
    if own_init is not None and c.embedding_init_method_std == c.init_method_std:
        return own_init
    return NormalInit(c.embedding_init_method_std)


def default_init(c: Subject) -> NormalInit:
    return NormalInit(c.init_method_std / _width_factor(c))


def default_output_init(c: Subject) -> NormalInit:
    branches = c.num_layers * (1 if c.is_hybrid_model else 2)
    return NormalInit(c.init_method_std / (math.sqrt(branches) * _width_factor(c)))


def _width_factor(c: Subject) -> float:
    return math.sqrt(c.mup_width_mult) if c.use_mup else 1.0
