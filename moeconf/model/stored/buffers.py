"""How the distributed optimizer lays a rank's parameters out, in buffers that are cut into buckets.

Its default format saves these buckets as they are, without the names of the parameters in them.
"""

from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.config.versions import Minor, Span
from moeconf.model.stored.tensors import Shard, shards_of
from moeconf.model.stored.weights import EMBEDDING, ModelWeights

_ALIGNMENT = 64
_ETP_SEPARATES_EXPERTS = Span(since="0.19")
_USUAL_BUCKET, _BUCKET_FOR_EACH_RANK = 40_000_000, 1_000_000


class Place(NamedTuple):
    """Which buffer of a job."""

    stage: int
    chunk: int
    of_experts: bool


Buffers = dict[Place, list[Shard]]


class Bucketing(NamedTuple):
    """The settings that cut the first buffers into buckets, for an overlapped reduction."""

    size: int | None
    buckets: int | None
    ranks: int
    """Those of data and context parallelism."""

    def limit(self, buffers: Buffers) -> int:
        """A bucket is closed once it holds this many parameters."""
        if self.buckets:
            of_first_stage = (shards for place, shards in buffers.items() if place.stage == 0)
            return sum(shard.size for shards in of_first_stage for shard in shards) // self.buckets
        return self.size or max(_USUAL_BUCKET, _BUCKET_FOR_EACH_RANK * self.ranks)


def has_optimizer_for_experts(c: Subject, release: Minor) -> bool:
    """If not, one optimizer has the experts and all other parameters."""
    if not c.num_moe_experts:
        return False
    is_sliced_otherwise = c.expert_tensor_parallel_size != c.tensor_model_parallel_size
    return c.expert_model_parallel_size > 1 or (
        is_sliced_otherwise and release in _ETP_SEPARATES_EXPERTS
    )


def buffers_of(model: ModelWeights, release: Minor) -> Buffers:
    buffers: Buffers = {}
    separates = has_optimizer_for_experts(model.c, release)
    for stage, chunks in enumerate(model.model.stages()):
        for number, chunk in enumerate(chunks):
            for shard in shards_of(model, chunk):
                if shard.weight.is_trained:
                    place = Place(stage, number, separates and shard.weight.of_experts)
                    buffers.setdefault(place, []).append(shard)
    return buffers


def bucket_sizes(
    c: Subject, buffers: Buffers, bucketing: Bucketing | None
) -> dict[Place, list[int]]:
    """Only the first chunk of the first stage is cut by size."""
    limit = bucketing and bucketing.limit(buffers)
    shares_embedding = c.pipeline_model_parallel_size > 1 and bool(
        c.share_embeddings_and_output_weights or c.mtp_num_layers
    )
    return {
        place: _cut(shards, limit if place.stage == place.chunk == 0 else None, shares_embedding)
        for place, shards in buffers.items()
    }


def _cut(shards: list[Shard], limit: int | None, shares_embedding: bool) -> list[int]:
    """Buckets fill from the last parameter. An embedding that stages share has one of its own."""
    sizes, filled = [], 0
    for shard in reversed(shards):
        filled += -filled % _ALIGNMENT
        stands_alone = shares_embedding and shard.holds[0] == EMBEDDING
        if stands_alone and filled:
            sizes.append(filled)
            filled = 0
        filled += shard.size
        if stands_alone or (limit is not None and filled >= limit):
            sizes.append(filled)
            filled = 0
    return [*sizes, filled] if filled else sizes
