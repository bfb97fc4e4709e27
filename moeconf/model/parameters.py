"""The layers of Megatron's GPT and hybrid models, and their parameters, term by term."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from moeconf.config.subject import Subject, Unknown
from moeconf.model.blocks import Kind, Mixer, describe_layer, ends
from moeconf.model.blocks.sheet import Counts, Load, Sheet, Term
from moeconf.model.layers import (
    GATED_DELTA_NET,
    Chunk,
    linear_attention_layers,
    moe_layers,
    stages,
)

EMBEDDING = Term("embedding", "tp")
OUTPUT = Term("output layer", "tp")
Block = Kind | Callable[[Sheet], None]
"""A kind of layer, or one of the descriptions in `ends`."""

_SYMBOLS = {
    "M": Kind("mamba", None),
    "G": Kind("linear", None),
    "*": Kind("attention", None),
    "+": Kind("latent", None),
    "D": Kind("sparse", None),
    "C": Kind("compressed", None, ratio=4),
    "H": Kind("compressed", None, ratio=128),
    "W": Kind("compressed", None),
    "-": Kind(None, "dense"),
    "E": Kind(None, "moe"),
}
_VARIANTS: dict[str | None, Mixer] = {"dsa": "sparse", "dsv4_hybrid": "compressed"}


def why_uncountable(c: Subject) -> str | None:
    """What keeps the parameters from being counted, if anything does."""
    variant, pattern = c.experimental_attention_variant, c.hybrid_layer_pattern
    known = variant in (None, *GATED_DELTA_NET, *_VARIANTS)
    strays = pattern and "".join(sorted(set(pattern).difference(_SYMBOLS, "|/")))
    latent = c.multi_latent_attention or variant in _VARIANTS or set(pattern or "") & set("+DCHW")
    causes = {
        "a hybrid model needs its hybrid_layer_pattern": c.is_hybrid_model and not pattern,
        f"moeconf does not know the weights of the layers {strays}": strays,
        "heterogeneous blocks are described outside the config": c.heterogeneous_block_specs,
        f"moeconf does not know the weights of {variant} attention": not known,
        "moeconf does not know the weights of a wide residual": c.wide_residual is not None,
        "moeconf does not know the weights of shortcut MoE": c.moe_shortcut_connection,
        "the sizes of multi-latent attention are missing": latent and not c.mla,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


class Contents(NamedTuple):
    """What a chunk holds, whatever its place in the model."""

    layers: tuple[Kind, ...]
    embedding: bool
    final_norm: bool
    mtp_layers: int
    loss: bool


class Model:
    """Counts the parameters of any part of a model. Without `vocab_size`, embeddings count 0."""

    def __init__(self, c: Subject, load: Load = Load()) -> None:  # noqa: B008
        self._c, self._load = c, load
        self.kinds, self.mtp_kinds = _hybrid_kinds(c) if c.hybrid_layer_pattern else _kinds(c)
        """The kind of each layer of the decoder, and of each layer in one MTP depth."""
        self._sheets: dict[Block, Sheet] = {}

    def sheet(self, block: Block) -> Sheet:
        if block not in self._sheets:
            sheet = self._sheets[block] = Sheet(self._c, self._load)
            describe_layer(sheet, block) if isinstance(block, Kind) else block(sheet)
        return self._sheets[block]

    def layer(self, kind: Kind) -> Counts:
        """The parameters of one layer of a kind."""
        return Counts(self.sheet(kind).weights)

    def stages(self) -> list[list[Chunk]]:
        """The chunks of each pipeline rank. A hybrid model's pattern may mark them itself."""
        c = self._c
        segments = (c.hybrid_layer_pattern or "").partition("/")[0].split("|")
        if len(segments) == 1:
            return stages(c)
        if len(segments) % (ranks := c.pipeline_model_parallel_size):
            raise Unknown("layer split")
        start = 0
        chunks = [Chunk(range(start, start := start + len(segment))) for segment in segments]
        chunks[0] = chunks[0]._replace(embedding=True)
        chunks[-1] = chunks[-1]._replace(mtp_layers=c.mtp_num_layers or 0, loss=True)
        return [chunks[rank::ranks] for rank in range(ranks)]

    def contents(self, chunk: Chunk) -> Contents:
        layers = chunk.layers
        last = chunk.loss if self._c.mtp_num_layers is None else len(self.kinds) - 1 in layers
        kinds = self.kinds[layers.start : layers.stop]
        return Contents(kinds, chunk.embedding, last, chunk.mtp_layers, chunk.loss)

    def blocks(self, held: Contents) -> Counter[Block]:
        """The blocks that own the weights of a chunk, beside its tables."""
        found = Counter[Block](held.layers)
        if held.final_norm:
            found[ends.final_norm] = 1
        for _ in range(
            min(held.mtp_layers, 1) if self._c.mtp_use_repeated_layer else held.mtp_layers
        ):
            found.update((ends.mtp_projection, *self.mtp_kinds))
        return found

    def tables(self, held: Contents) -> list[Term]:
        """A chunk's copies of the embedding and of the output layer."""
        embeds = held.embedding or held.mtp_layers
        tied = held.embedding and self._c.share_embeddings_and_output_weights
        tables = [EMBEDDING] if embeds else []
        if held.loss and not tied:
            tables.append(OUTPUT)
        return tables

    def backbone(self) -> Counts:
        """One copy of everything but the MTP layers."""
        return self.held([Chunk(range(len(self.kinds)), embedding=True, loss=True)])

    def mtp(self) -> Counts:
        """The MTP layers, less the embedding and the output layer, which they borrow."""
        return self._weights(Contents((), False, False, self._c.mtp_num_layers or 0, False))

    def held(self, chunks: Iterable[Chunk]) -> Counts:
        """What these chunks allocate, with their copies of the embedding."""
        counts, table = Counts(), (self._c.vocab_size or 0) * self._c.hidden_size
        for held in map(self.contents, chunks):
            tables = dict.fromkeys(self.tables(held), table)
            counts[EMBEDDING] += tables.pop(EMBEDDING, 0)
            counts.update(self._weights(held))
            counts.update(tables)
        return +counts

    def active(self, counts: Counts) -> int:
        """How many of these parameters one token uses."""
        routed = sum(count for term, count in counts.items() if term.split in ("ep", "ep+etp"))
        used = routed * self._c.moe_router_topk // (self._c.num_moe_experts or 1)
        return counts.total() - routed + used

    def _weights(self, held: Contents) -> Counts:
        counts = Counts()
        for block, times in self.blocks(held).items():
            for term, count in self.sheet(block).weights.items():
                counts[term] += count * times
        return counts


_Kinds = tuple[tuple[Kind, ...], tuple[Kind, ...]]


def _kinds(c: Subject) -> _Kinds:
    plain: Mixer = "latent" if c.multi_latent_attention else "attention"
    mixer = _VARIANTS.get(c.experimental_attention_variant, plain)
    freq = c.moe_layer_freq
    if c.num_moe_experts and (freq == 0 or (isinstance(freq, list) and len(freq) != c.num_layers)):
        raise Unknown("layer pattern")
    kinds, with_experts = [Kind(mixer, "dense")] * c.num_layers, Kind(mixer, "moe")
    for layer in moe_layers(c):
        kinds[layer] = with_experts
    for layer in linear_attention_layers(c):
        kinds[layer] = Kind("linear", kinds[layer].mlp)
    if mixer == "compressed":
        ratios = [*(c.csa_compress_ratios or ()), *[0] * (c.num_layers + 1)]
        kinds = [k._replace(ratio=r) for k, r in zip([*kinds, kinds[-1]], ratios, strict=False)]
        return tuple(kinds[:-1]), (kinds[-1],)
    return _sharing_indices(c, kinds), (kinds[-1],)


def _hybrid_kinds(c: Subject) -> _Kinds:
    decoder, *depths = (c.hybrid_layer_pattern or "").replace("|", "").split("/")
    depth = depths[0] if depths else c.mtp_hybrid_override_pattern or ""
    if len(decoder) != c.num_layers or not _SYMBOLS.keys() >= set(depth):
        raise Unknown("layer pattern")
    return _sharing_indices(c, [_SYMBOLS[s] for s in decoder]), tuple(_SYMBOLS[s] for s in depth)


def _sharing_indices(c: Subject, kinds: list[Kind]) -> tuple[Kind, ...]:
    if (period := c.dsa_indexer_topk_freq) > 1:
        for layer in range(first := max(c.dsa_indexer_skip_topk_offset, 1), len(kinds)):
            if kinds[layer].mixer == "sparse" and (layer + 1 - first) % period:
                kinds[layer] = kinds[layer]._replace(indexed=False)
    return tuple(kinds)
