"""Which kind each layer is, and on which pipeline stage it is built. Layers count from 0."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from moeconf.config.derive.parallelism import layout_of
from moeconf.config.subject import Subject, Unknown, exactly

GATED_DELTA_NET = ("gdn", "gated_delta_net")
"""Its name since Megatron 0.20, and before."""
LINEAR_ATTENTION = (*GATED_DELTA_NET, "gdn2")
EDGES = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
COUNTED = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")


class Chunk(NamedTuple):
    """The run of consecutive layers that one virtual stage holds."""

    layers: range
    embedding: bool = False
    mtp_layers: int = 0
    loss: bool = False


def is_plain_stack(c: Subject) -> bool:
    """Whether the config alone says what the layers are, and not a pattern or file beside it."""
    return not (c.is_hybrid_model or c.heterogeneous_block_specs)


def is_whole_job(c: Subject) -> bool:
    """Whether the config is that of a training job, and not of some modules in one's own code."""
    try:
        return c.seq_length is not None
    except Unknown:  # a trainer fills it in
        return True


def moe_layers(c: Any) -> Sequence[int]:
    """The layers that have experts."""
    if c.num_moe_experts is None:
        return []
    if isinstance(freq := c.moe_layer_freq, list):
        return [layer for layer, moe in enumerate(freq) if moe]
    return range(0, c.num_layers, freq) if freq else []


def dense_layers(c: Subject) -> Sequence[int]:
    """The layers that have a plain MLP in place of experts."""
    if c.num_moe_experts is None:
        return range(c.num_layers)
    freq = c.moe_layer_freq
    if freq == 1:
        return []
    if freq == 0 or (isinstance(freq, list) and len(freq) != c.num_layers):
        raise Unknown("layer pattern")
    return sorted(set(range(c.num_layers)).difference(moe_layers(c)))


def has_experts(c: Subject) -> bool:
    """Whether any MoE layer is built."""
    if c.num_moe_experts is None:
        return False
    try:
        return isinstance(c.moe_layer_freq, int) or any(c.moe_layer_freq) or c.is_hybrid_model
    except Unknown:  # whoever fills in the pattern of a model with experts gives it some
        return True


def linear_attention_layers(c: Subject) -> list[int]:
    if c.experimental_attention_variant not in LINEAR_ATTENTION:
        return []
    freq = c.linear_attention_freq
    if isinstance(freq, int):
        return [layer for layer in range(c.num_layers) if (layer + 1) % freq]
    if freq is None or len(freq) != c.num_layers:
        raise Unknown("layer pattern")
    return [layer for layer, linear in enumerate(freq) if linear == 1]


def qkv_width(c: Subject) -> int:
    """The outputs of the one projection that makes queries, keys, values and the output gate."""
    query_heads = c.num_attention_heads * (2 if c.attention_output_gate else 1)
    return (query_heads + 2 * c.num_query_groups) * c.kv_channels


def stages(c: Subject) -> list[list[Chunk]]:
    """The chunks of each pipeline rank. Tokens pass every rank's first chunk, then the second."""
    chunks, start = [], 0
    for letters in _letters(c):
        layers = range(start, start := start + letters.count("t"))
        chunks.append(Chunk(layers, "E" in letters, letters.count("m"), "L" in letters))
    ranks = c.pipeline_model_parallel_size
    if start != c.num_layers or len(chunks) % ranks:
        raise Unknown("layer split")
    return [chunks[rank::ranks] for rank in range(ranks)]


def _letters(c: Subject) -> tuple[str, ...] | list[str]:
    """Each chunk in the layout language."""
    if layout := layout_of(c):
        return layout.stages
    rounds = c.virtual_pipeline_model_parallel_size or 1
    depths = _stage_depths(c)
    if any(depth % rounds or depth < 0 for depth in depths) or not any(depths):
        raise Unknown("layer split")
    counts = [depth // rounds for depth in depths] * rounds
    counts[0] -= c.account_for_embedding_in_pipeline_split
    counts[-1] -= c.account_for_loss_in_pipeline_split
    letters = ["t" * count for count in counts]
    letters[0] = "E" + letters[0]
    letters[-1] += "m" * (c.mtp_num_layers or 0) + "L"
    return letters


class StageShares(NamedTuple):
    """How Megatron deals out the layers where there is no layout."""

    edges: dict[str, int]
    """The sizes that are given for the first and last stage, by field."""
    counted: list[str]
    """The fields that make the embedding or the loss count as a layer."""
    layers: int
    """What is left for the other stages, which share it evenly."""
    stages: int


def layer_split(c: Subject) -> StageShares:
    edges = {name: size for name in EDGES if (size := getattr(c, name))}
    counted = [] if edges else [name for name in COUNTED if getattr(c, name)]  # never both
    layers = c.num_layers - sum(edges.values()) + len(counted)
    return StageShares(edges, counted, layers, c.pipeline_model_parallel_size - len(edges))


def _stage_depths(c: Subject) -> list[int]:
    """The layers of each rank, counting the embedding and the loss where the config does."""
    edges, _, layers, middle = layer_split(c)
    head, tail = ([edges[name]] if name in edges else [] for name in EDGES)
    if middle < 0:
        return tail
    return head + ([exactly(layers, middle, "layer split")] * middle if middle else []) + tail
