"""The parameters of Megatron's GPT model, term by term."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.layers import GATED_DELTA_NET, Chunk, dense_layers, linear_attention_layers

Split = Literal["none", "tp", "ep", "ep+etp"]
"""The parallel sizes that share out a tensor."""


class Term(NamedTuple):
    name: str
    split: Split


Counts = Counter[Term]

EMBEDDING = Term("embedding", "tp")
OUTPUT = Term("output layer", "tp")
_NORMS = Term("norms", "none")
_SPLIT_ATTENTION, _WHOLE_ATTENTION = Term("attention", "tp"), Term("attention", "none")


def why_uncountable(c: Subject) -> str | None:
    """What keeps the parameters from being counted, if anything does."""
    variant = c.experimental_attention_variant
    known = variant in (None, *GATED_DELTA_NET)
    causes = {
        "a hybrid model's layers come from a pattern outside the config": c.is_hybrid_model,
        "heterogeneous blocks are described outside the config": c.heterogeneous_block_specs,
        f"moeconf does not know the weights of {variant} attention": not known,
        "moeconf does not know the weights of hyper-connections": c.enable_mhc_connections,
        "moeconf does not know the weights of a wide residual": c.wide_residual is not None,
        "moeconf does not know the weights of shortcut MoE": c.moe_shortcut_connection,
        "the sizes of multi-latent attention are missing": c.multi_latent_attention and not c.mla,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


class Model:
    """Counts the parameters of any part of a model. Without `vocab_size`, embeddings count 0."""

    def __init__(self, c: Subject) -> None:
        self._c = c
        dense, linear = set(dense_layers(c)), set(linear_attention_layers(c))
        self._kinds = tuple((layer in dense, layer in linear) for layer in range(c.num_layers))
        self._layer_counts: dict[tuple[bool, bool], Counts] = {}

    def backbone(self) -> Counts:
        """One copy of everything but the MTP layers."""
        return self.held([Chunk(range(self._c.num_layers), embedding=True, loss=True)])

    def mtp(self) -> Counts:
        """The MTP layers, less the embedding and the output layer, which they borrow."""
        c = self._c
        layers = min(c.mtp_num_layers or 0, 1) if c.mtp_use_repeated_layer else c.mtp_num_layers
        own = {Term("MTP projection", "tp"): 2 * c.hidden_size**2, _NORMS: 3 * _norm(c)}
        return _times(self._layer(*self._kinds[-1]) + Counter(own), layers or 0)

    def held(self, chunks: Iterable[Chunk]) -> Counts:
        """What these chunks allocate, with their copies of the embedding."""
        c, counts = self._c, Counts()
        table = (c.vocab_size or 0) * c.hidden_size
        for chunk in chunks:
            if chunk.embedding or chunk.mtp_layers:
                counts[EMBEDDING] += table
            for kind, layers in Counter(self._kinds_in(chunk)).items():
                counts += _times(self._layer(*kind), layers)
            if chunk.loss if c.mtp_num_layers is None else c.num_layers - 1 in chunk.layers:
                counts[_NORMS] += _norm(c)
            if chunk.mtp_layers:
                counts += self.mtp()
            if chunk.loss and not (chunk.embedding and c.share_embeddings_and_output_weights):
                counts[OUTPUT] += table
        return +counts

    def active(self, counts: Counts) -> int:
        """How many of these parameters one token uses."""
        routed = sum(count for term, count in counts.items() if term.split in ("ep", "ep+etp"))
        used = routed * self._c.moe_router_topk // (self._c.num_moe_experts or 1)
        return counts.total() - routed + used

    def signature(self, chunks: Iterable[Chunk]) -> Hashable:
        """Equal for stages that hold the same parameters."""
        last = self._c.num_layers - 1
        return tuple((self._kinds_in(chunk), last in chunk.layers, chunk[1:]) for chunk in chunks)

    def _kinds_in(self, chunk: Chunk) -> tuple[tuple[bool, bool], ...]:
        """For each layer, whether it is dense and whether its attention is linear."""
        return self._kinds[chunk.layers.start : chunk.layers.stop]

    def _layer(self, dense: bool, linear: bool) -> Counts:
        if (dense, linear) not in self._layer_counts:
            c, counts = self._c, Counts()
            mixer = _gated_delta_net(c) if linear else _attention(c)
            mlp = _mlp(c, "dense MLP", c.ffn_hidden_size) if dense else _moe(c)
            for term, count in [*mixer, *mlp, (_NORMS, 2 * _norm(c))]:
                counts[term] += count
            self._layer_counts[dense, linear] = counts
        return self._layer_counts[dense, linear]


_Terms = Iterator[tuple[Term, int]]


def _times(counts: Counts, factor: int) -> Counts:
    return +Counts({term: count * factor for term, count in counts.items()})


def _norm(c: Subject, width: int | None = None) -> int:
    return (width or c.hidden_size) * (2 if c.normalization == "LayerNorm" else 1)


def _attention(c: Subject) -> _Terms:
    yield from _latent_attention(c) if c.multi_latent_attention else _grouped_query_attention(c)
    if c.add_bias_linear:
        yield _WHOLE_ATTENTION, c.hidden_size
    if c.softmax_type == "learnable":
        yield Term("attention sinks", "tp"), c.num_attention_heads


def qkv_width(c: Subject) -> int:
    """The outputs of the one projection that makes queries, keys, values and the output gate."""
    query_heads = c.num_attention_heads * (2 if c.attention_output_gate else 1)
    return (query_heads + 2 * c.num_query_groups) * c.kv_channels


def _grouped_query_attention(c: Subject) -> _Terms:
    yield _SPLIT_ATTENTION, (qkv_width(c) + c.num_attention_heads * c.kv_channels) * c.hidden_size
    if c.add_bias_linear or c.add_qkv_bias:
        yield _SPLIT_ATTENTION, qkv_width(c)
    if c.qk_layernorm and not c.qk_l2_norm:
        yield _NORMS, 2 * _norm(c, c.kv_channels)


def _latent_attention(c: Subject) -> _Terms:
    heads, q_rank, kv_rank = c.num_attention_heads, c.q_lora_rank or 0, c.kv_lora_rank
    # Transformer Engine keeps a copy of the down projections on each TP rank, unless it fuses them.
    down = _SPLIT_ATTENTION if c.mla_down_proj_fusion else _WHOLE_ATTENTION
    yield down, c.hidden_size * (q_rank + kv_rank + c.qk_pos_emb_head_dim)
    queries = heads * (c.qk_head_dim + c.qk_pos_emb_head_dim)
    yield _SPLIT_ATTENTION, (q_rank or c.hidden_size) * queries
    yield _SPLIT_ATTENTION, kv_rank * heads * (c.qk_head_dim + c.v_head_dim)
    yield _SPLIT_ATTENTION, heads * c.v_head_dim * c.hidden_size
    if c.qk_layernorm:
        yield _NORMS, _norm(c, q_rank + kv_rank)


def _gated_delta_net(c: Subject) -> _Terms:
    value_heads, value_dim = c.linear_num_value_heads or 0, c.linear_value_head_dim or 0
    keys = (c.linear_num_key_heads or 0) * (c.linear_key_head_dim or 0)
    values = value_heads * value_dim
    split = Term("linear attention", "tp")
    yield split, (2 * keys + 2 * values + 2 * value_heads + values) * c.hidden_size
    yield split, (2 * keys + values) * (c.linear_conv_kernel_dim or 0)
    yield split, 2 * value_heads  # a decay rate and a step bias for each head
    yield _NORMS, _norm(c, value_dim)


def _mlp_sizes(c: Subject, outer: int, width: int) -> tuple[int, int]:
    """What tensor parallelism splits, and the output bias, which it does not."""
    inner = width * (2 if c.gated_linear_unit else 1)
    return outer * (inner + width) + inner * c.add_bias_linear, outer * c.add_bias_linear


def _mlp(c: Subject, name: str, width: int) -> _Terms:
    split, whole = _mlp_sizes(c, c.hidden_size, width)
    yield Term(name, "tp"), split
    yield Term(name, "none"), whole


def _moe(c: Subject) -> _Terms:
    experts, latent = c.num_moe_experts or 0, c.moe_latent_size
    yield Term("router", "none"), experts * (c.hidden_size + c.add_bias_linear)
    split, whole = _mlp_sizes(c, latent or c.hidden_size, c.moe_ffn_hidden_size or 0)
    yield Term("routed experts", "ep+etp"), experts * split
    yield Term("routed experts", "ep"), experts * whole
    if shared := c.moe_shared_expert_intermediate_size:
        yield from _mlp(c, "shared experts", shared)
        yield Term("shared experts", "none"), c.hidden_size * c.moe_shared_expert_gate
    if latent:
        biases = (latent + c.hidden_size) * c.add_bias_linear
        yield Term("latent projections", "none"), 2 * latent * c.hidden_size + biases
        yield _NORMS, _norm(c, latent) * c.moe_use_norm_before_up_proj
