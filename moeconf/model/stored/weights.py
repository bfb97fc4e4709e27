"""The weights of Megatron's models, by name and shape, in the order in which it makes them."""

from collections.abc import Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject, Unknown
from moeconf.model.blocks import Kind
from moeconf.model.layers import Chunk, qkv_width
from moeconf.model.parameters import Model, why_uncountable

EMBEDDING, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
EXPERTS = "mlp.experts."
_ROWS, _COLUMNS = 0, 1


class Weight(NamedTuple):
    name: str
    """Within its layer, if it is in one."""
    shape: tuple[int, ...]
    """Before tensor parallelism. That of one expert, for the experts' weights."""
    split: int | None = None
    """The axis that tensor parallelism cuts."""
    renamed: str | None = None
    """Its name in a distributed checkpoint, where that is another."""
    is_trained: bool = True
    is_named: bool = True
    """If not, it stands for all the weights of a module that moeconf can only count."""

    @property
    def of_experts(self) -> bool:
        return self.name.startswith(EXPERTS)


Weights = Iterator[Weight]


class Part(NamedTuple):
    """A layer, or the weights before or after the layers."""

    weights: list[Weight]
    block: str = ""
    number: int = 0
    """The layer's number in its block, `decoder` or `mtp`, over all stages."""


class ModelWeights:
    """`rows` is the padded vocabulary. Raises `Unknown` for layers that moeconf cannot tell."""

    def __init__(self, c: Subject, rows: int) -> None:
        if why_uncountable(c):
            raise Unknown("layers")
        self.c, self.rows, self.model = c, rows, Model(c)
        self._layers: dict[Kind, list[Weight]] = {}

    def whole(self) -> list[Part]:
        layers = range(len(self.model.kinds))
        return self.parts(Chunk(layers, True, self.c.mtp_num_layers or 0, True))

    def parts(self, chunk: Chunk) -> list[Part]:
        c, held = self.c, self.model.contents(chunk)
        parts = [Part(list(self._embeddings()))] if held.embedding or held.mtp_layers else []
        parts += [Part(self._layer(self.model.kinds[n]), "decoder", n) for n in chunk.layers]
        if held.final_norm:
            name = "final_norm" if c.is_hybrid_model else "final_layernorm"
            parts.append(Part(list(_norm(c, f"decoder.{name}."))))
        depths = min(held.mtp_layers, 1) if c.mtp_use_repeated_layer else held.mtp_layers
        parts += [Part(list(self._mtp_layer()), "mtp", depth) for depth in range(depths)]
        is_tied = c.share_embeddings_and_output_weights
        if held.loss and not (is_tied and held.embedding):
            table = Weight(OUTPUT_LAYER, (self.rows, c.hidden_size), _ROWS)
            parts.append(Part([table._replace(renamed=EMBEDDING) if is_tied else table]))
        return parts

    def _embeddings(self) -> Weights:
        c = self.c
        yield Weight(EMBEDDING, (self.rows, c.hidden_size), _ROWS)
        if c.position_embedding_type == "learned_absolute" and c.max_position_embeddings:
            shape = (c.max_position_embeddings, c.hidden_size)
            yield Weight("embedding.position_embeddings.weight", shape)

    def _layer(self, kind: Kind) -> list[Weight]:
        if kind not in self._layers:
            self._layers[kind] = [*self._mixer(kind), *_feed_forward(self.c, kind)]
        return self._layers[kind]

    def _mixer(self, kind: Kind) -> Weights:
        c = self.c
        is_named = kind.mixer in ("attention", "latent")
        if is_named:
            yield from _attention(c) if kind.mixer == "attention" else _latent_attention(c)
        if kind.mixer and (not is_named or c.enable_mhc_connections):
            for term, count in self.model.layer(kind._replace(mlp=None)).items():
                if not is_named or term.name == "hyper-connections":
                    split = _ROWS if term.split == "tp" else None
                    yield Weight(f"({term.name}, {term.split})", (count,), split, is_named=False)

    def _mtp_layer(self) -> Weights:
        c = self.c
        yield from _norm(c, "enorm.")
        yield from _norm(c, "hnorm.")
        yield Weight("eh_proj.weight", (c.hidden_size, 2 * c.hidden_size), _ROWS)
        for number, kind in enumerate(self.model.mtp_kinds):
            for weight in self._layer(kind):
                if c.is_hybrid_model:  # releases differ in how they name its layers
                    yield weight._replace(name=f"{weight.name} {number}", is_named=False)
                else:
                    yield weight
        yield from _norm(c, "final_layernorm.")


def _fuses_norms(c: Subject) -> bool:
    """Transformer Engine keeps a norm's weights in the linear layer that follows it."""
    return c.transformer_impl != "local"


def _norm(c: Subject, prefix: str, width: int | None = None, renamed: str | None = None) -> Weights:
    for kind in ("weight", "bias") if c.normalization == "LayerNorm" else ("weight",):
        yield Weight(prefix + kind, (width or c.hidden_size,), renamed=renamed and renamed + kind)


def _column(name: str, inputs: int, outputs: int, has_bias: bool = False) -> Weights:
    yield Weight(f"{name}.weight", (outputs, inputs), _ROWS)
    if has_bias:
        yield Weight(f"{name}.bias", (outputs,), _ROWS)


def _row(name: str, inputs: int, outputs: int, has_bias: bool) -> Weights:
    yield Weight(f"{name}.weight", (outputs, inputs), _COLUMNS)
    if has_bias:
        yield Weight(f"{name}.bias", (outputs,))


def _unsplit(weights: Weights) -> Weights:
    return (weight._replace(split=None) for weight in weights)


def _attention(c: Subject) -> Weights:
    hidden, heads, module = c.hidden_size, c.num_attention_heads, "self_attention"
    fused_norm = f"{module}.linear_qkv.layer_norm_"
    if not _fuses_norms(c):
        yield from _norm(c, "input_layernorm.", renamed=fused_norm)
    if c.softmax_type == "learnable":
        yield Weight(f"{module}.core_attention.softmax_offset", (heads,), _ROWS)
    yield from _row(f"{module}.linear_proj", heads * c.kv_channels, hidden, c.add_bias_linear)
    if _fuses_norms(c):
        yield from _norm(c, fused_norm)
    has_bias = c.add_bias_linear or c.add_qkv_bias
    yield from _column(f"{module}.linear_qkv", hidden, qkv_width(c), has_bias)
    if c.qk_layernorm and not c.qk_l2_norm:
        yield from _norm(c, f"{module}.q_layernorm.", c.kv_channels)
        yield from _norm(c, f"{module}.k_layernorm.", c.kv_channels)


def _latent_attention(c: Subject) -> Weights:
    hidden, heads, module = c.hidden_size, c.num_attention_heads, "self_attention"
    queries = heads * (c.qk_head_dim + c.qk_pos_emb_head_dim)
    yield from _norm(c, "input_layernorm.")
    yield from _row(f"{module}.linear_proj", heads * c.v_head_dim, hidden, c.add_bias_linear)
    latents = []
    if c.q_lora_rank:
        latents.append(("q", c.q_lora_rank, c.q_lora_rank, queries))
    else:
        yield from _column(f"{module}.linear_q_proj", hidden, queries)
    keys_and_values = heads * (c.qk_head_dim + c.v_head_dim)
    latents.append(("kv", c.kv_lora_rank + c.qk_pos_emb_head_dim, c.kv_lora_rank, keys_and_values))
    for name, projected, rank, outputs in latents:
        down = _column(f"{module}.linear_{name}_down_proj", hidden, projected)
        yield from _unsplit(down) if _fuses_norms(c) else down
        if c.qk_layernorm and _fuses_norms(c):
            yield from _norm(c, f"{module}.linear_{name}_up_proj.layer_norm_", rank)
        yield from _column(f"{module}.linear_{name}_up_proj", rank, outputs)
    if c.qk_layernorm and not _fuses_norms(c):
        for name, _, rank, _ in latents:
            yield from _norm(c, f"{module}.{name}_layernorm.", rank)


def _feed_forward(c: Subject, kind: Kind) -> Weights:
    if kind.mlp is None:
        return
    fused_norm = "mlp.linear_fc1.layer_norm_"
    if kind.mlp == "dense" and _fuses_norms(c):
        yield from _norm(c, fused_norm)
    else:
        # Megatron's own layers rename it even beside experts, unless their attention is latent.
        is_renamed = not _fuses_norms(c) and kind.mixer == "attention"
        yield from _norm(c, "pre_mlp_layernorm.", renamed=fused_norm if is_renamed else None)
    yield from _moe(c) if kind.mlp == "moe" else _mlp(c, "mlp.", c.hidden_size, c.ffn_hidden_size)


def _mlp(c: Subject, prefix: str, inputs: int, width: int) -> Weights:
    inner = 2 * width if c.gated_linear_unit else width
    yield from _column(f"{prefix}linear_fc1", inputs, inner, c.add_bias_linear)
    yield from _row(f"{prefix}linear_fc2", width, inputs, c.add_bias_linear)


def _moe(c: Subject) -> Weights:
    hidden, experts, has_bias = c.hidden_size, c.num_moe_experts or 1, c.add_bias_linear
    yield from _unsplit(_column("mlp.router", hidden, experts, has_bias))
    if c.moe_router_enable_expert_bias:
        yield Weight("mlp.router.expert_bias", (experts,), is_trained=False)
    if latent := c.moe_latent_size:
        yield from _unsplit(_column("mlp.fc1_latent_proj", hidden, latent, has_bias))
        yield from _unsplit(_column("mlp.fc2_latent_proj", latent, hidden, has_bias))
    yield from _mlp(c, EXPERTS, latent or hidden, c.moe_ffn_hidden_size or c.ffn_hidden_size)
    if shared := c.moe_shared_expert_intermediate_size:
        if c.moe_shared_expert_gate:
            yield Weight("mlp.shared_experts.gate_weight", (1, hidden))
        yield from _mlp(c, "mlp.shared_experts.", hidden, shared)
