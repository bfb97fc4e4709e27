"""What a roll-out engine holds on one of its GPUs. All of it rests on reading its source."""

from typing import Literal, NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.memory import GIB
from moeconf.model.parameters import Model
from moeconf.model.phases import Part, Unmodelled
from moeconf.model.rollout import Rollout

EngineState = Literal["asleep", "weights", "awake"]
_USUAL_SHARE = {"vllm": 0.9, "sglang": 0.85}
_BYTES = {"model": 2, "fp8": 1, "int4": 0.5, "fp4": 0.5}
_PROCESS = 1.5 * GIB
"""Its own CUDA context and NCCL buffers, which stay while it sleeps."""


class EngineMemory(NamedTuple):
    terms: dict[tuple[Part, str], float]
    """Bytes on one GPU. The engine reserves them itself, so they get no allowance."""
    certain: float
    """Of their sum, what the engine takes whatever the estimate has missed."""
    on_host: float = 0
    """For each of its GPUs."""
    sequences: float | None = None
    """How many of the full length a replica's cache holds, while it is awake."""
    unmodelled: tuple[Unmodelled, ...] = ()


def engine_memory(
    engine: Rollout, c: Subject, state: EngineState, capacity: float | None, beside: float
) -> EngineMemory:
    """`c` is the actor, and `beside` what the trainer leaves on the same GPU, in bytes.

    Without the device's `capacity`, the cache is taken to hold one sequence.
    """
    weights = _weights(engine, c)
    terms: dict[tuple[Part, str], float] = {("transient", "engine's process"): _PROCESS}
    if state == "asleep" and engine.sleep != "keeps weights":
        on_host = weights if engine.sleep == "weights to host" else 0
        return EngineMemory(terms, _PROCESS / 2, on_host)
    terms["weights", "engine's weights"] = weights
    if state != "awake":
        return EngineMemory(terms, weights)
    length = engine.model_length or engine.longest_sample or c.max_position_embeddings or 0
    one_sequence = length * _cache_per_token(engine, c)
    if capacity is None:
        terms["activations", "engine's cache"] = one_sequence
        return EngineMemory(terms, weights)
    # vLLM takes its share of the whole card, and SGLang of what it finds free.
    pool = capacity if engine.kind == "vllm" else max(0, capacity - beside)
    cache = max(0, (engine.share or _USUAL_SHARE[engine.kind]) * pool - weights)
    terms["activations", "engine's cache"] = cache
    sequences = engine.dp * cache / one_sequence if one_sequence else None
    return EngineMemory(terms, weights + cache, sequences=sequences)


def _weights(engine: Rollout, c: Subject) -> float:
    total = 0.0
    for term, count in Model(c).backbone().items():
        if term.split in ("ep", "ep+etp"):
            total += count * _BYTES[engine.precision] / (engine.tp * engine.dp)
        else:
            narrow = engine.precision == "fp8" and term.name not in ("embedding", "output layer")
            total += count * (1 if narrow else 2) / (engine.tp if term.split == "tp" else 1)
    return total / engine.pp


def _cache_per_token(engine: Rollout, c: Subject) -> float:
    values = 0.0
    for kind in Model(c).kinds:
        if kind.mixer == "attention":
            values += 2 * c.kv_channels * max(1, c.num_query_groups / engine.tp)
        elif kind.mixer in ("latent", "sparse"):
            values += c.kv_lora_rank + c.qk_pos_emb_head_dim
    return values * _BYTES[engine.cache_precision] / engine.pp
