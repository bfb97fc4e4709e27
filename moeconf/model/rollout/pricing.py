"""What a roll-out engine holds on one of its GPUs. All of it rests on reading its source.

vLLM takes its share of the whole card for its weights, its activations and its cache, and stops if
that much is not free. SGLang takes its share of what it finds free for its weights and its cache,
and runs in the rest.
"""

from typing import Literal, NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.memory import GIB
from moeconf.model.parameters import Model
from moeconf.model.phases import Part
from moeconf.model.phases.models import PricedModel
from moeconf.model.rollout import Rollout
from moeconf.model.rollout.sizes import cache_bytes, weight_bytes

EngineState = Literal["asleep", "weights", "awake"]
WEIGHTS: tuple[Part, str] = ("weights", "engine's weights")
CACHE: tuple[Part, str] = ("activations", "engine's cache")
_AT_WORK: tuple[Part, str] = ("transient", "engine's activations")
_PROCESS: tuple[Part, str] = ("transient", "engine's process")

_PROCESS_BYTES = 1 * GIB
"""Its own CUDA context and NCCL buffers, which stay while it sleeps."""
_WORKING_BYTES = 3 * GIB
"""The activations of a chunk of prompts, and the CUDA graphs of decoding."""
_VLLM_SHARE = 0.9
_SGLANG_LEAVES = 0.125
"""Without a share, SGLang leaves 10 GiB of an 80 GiB card."""


class Cache(NamedTuple):
    """The room that an engine's share leaves for its cache on a GPU, in bytes."""

    share: float
    budget: float
    """That share of the card, or of what is free."""
    weights: float
    size: float
    length: int | None
    one_sequence: float
    """The length that the engine must be able to hold, and what that takes."""
    sequences: float | None
    """How many of the job's longest samples one replica holds."""


class EngineMemory(NamedTuple):
    terms: dict[tuple[Part, str], float]
    """Bytes on one GPU. The engine reserves them itself, so they get no allowance."""
    certain: float
    """Of their sum, what the engine takes whatever the estimate has missed."""
    on_host: float = 0
    """For each of its GPUs."""
    cache: Cache | None = None
    """Only while it is awake, on a device whose memory is known."""


def engine_memory(
    engine: Rollout, actor: PricedModel, state: EngineState, capacity: float | None, beside: float
) -> EngineMemory:
    """`beside` is what the trainer leaves on the same GPU, in bytes.

    Without the device's `capacity`, the cache is taken to hold one sequence.
    """
    c, model = actor.c, actor.model
    weights = weight_bytes(engine, c, model)
    terms: dict[tuple[Part, str], float] = {_PROCESS: _PROCESS_BYTES}
    if state == "asleep" and engine.sleep != "keeps weights":
        on_host = weights if engine.sleep == "weights to host" else 0
        return EngineMemory(terms, _PROCESS_BYTES / 2, on_host)
    terms[WEIGHTS] = weights
    least = weights / 4 if engine.precision_is_assumed else weights
    if state != "awake":
        return EngineMemory(terms, least)
    terms[_AT_WORK] = _WORKING_BYTES
    if capacity is None:
        terms[CACHE] = cache_bytes(engine, c, model, _length_to_hold(engine, c) or 0)
        return EngineMemory(terms, least)
    cache = _cache(engine, c, model, weights, capacity, beside)
    terms[CACHE] = cache.size
    if engine.kind == "vllm":
        return EngineMemory(terms, max(least, cache.budget), cache=cache)
    if cache.size < cache.one_sequence and weights < cache.share * capacity:
        # It would start on an empty card. So show how much it has to find free.
        terms[CACHE] = cache.one_sequence
        whole = (weights + cache.one_sequence) / cache.share
        terms[_AT_WORK] = max(_WORKING_BYTES, whole * (1 - cache.share))
    return EngineMemory(terms, max(least / cache.share, cache.budget), cache=cache)


def _cache(
    engine: Rollout, c: Subject, model: Model, weights: float, capacity: float, beside: float
) -> Cache:
    if engine.kind == "vllm":
        share = engine.share or _VLLM_SHARE
        budget = share * capacity
        size = max(0, budget - weights - _WORKING_BYTES)
    else:
        share = engine.share or 1 - _SGLANG_LEAVES
        budget = share * max(0, capacity - beside - _PROCESS_BYTES)
        size = max(0, budget - weights)
    length = _length_to_hold(engine, c)
    longest = min(filter(None, [engine.longest_sample, length]), default=0)
    one_sample = cache_bytes(engine, c, model, longest) if longest else 0
    sequences = engine.dp * (size // one_sample) if one_sample else None
    one_sequence = cache_bytes(engine, c, model, length) if length else 0
    return Cache(share, budget, weights, size, length, one_sequence, sequences)


def _length_to_hold(engine: Rollout, c: Subject) -> int | None:
    """vLLM asks for room for its whole model length. SGLang refuses only the requests that it
    has no room for."""
    if engine.kind == "vllm":
        return engine.model_length or c.max_position_embeddings or engine.longest_sample
    return min(filter(None, [engine.model_length, engine.longest_sample]), default=None)
