"""Everything that `moeconf explain` shows, as plain JSON values."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from moeconf.config.catalog import completed
from moeconf.config.subject import Subject, Unknown, exactly
from moeconf.environment import Environment
from moeconf.model import grids, layers, memory
from moeconf.model.backend import choose_backend
from moeconf.model.dtype import working_dtype
from moeconf.model.memory import floor
from moeconf.model.parameters import Model, why_uncountable
from moeconf.model.support import refusals

Section = dict[str, Any]


def summarize(values: Mapping[str, Any], env: Environment) -> Section:
    """Explain the resolved `values` of a valid config.

    A section that cannot be worked out holds only `unavailable`, with the reason.
    """
    c = Subject(completed(values))
    gpus = env.gpus or grids.fewest_gpus(c)
    uncountable = why_uncountable(c)
    unplaced = "a hybrid model's layers come from a pattern outside the config"
    return {
        "gpus": gpus,
        "gpus_assumed": env.gpus is None,
        "grids": _section(lambda: _grids(c, gpus)),
        "batch": _section(lambda: _batch(c, gpus)),
        "pipeline": _section(lambda: _pipeline(c), unplaced if c.is_hybrid_model else None),
        "parameters": _section(lambda: _parameters(c), uncountable),
        "memory": _section(lambda: _memory(c, gpus, env), uncountable),
        "backend": _section(
            lambda: _backend(c, env), None if c.num_moe_experts else "the model has no experts"
        ),
    }


def _section(build: Callable[[], Section], obstacle: str | None = None) -> Section:
    if obstacle:
        return {"unavailable": obstacle}
    try:
        return build()
    except Unknown as unknown:  # the GPU count was assumed, or a launch error was ignored
        return {"unavailable": f"the {unknown.name} does not come out even"}


def _grids(c: Subject, gpus: int) -> Section:
    found = {"dense": _grid(grids.dense_grid(c), "DP", gpus)}
    if c.num_moe_experts:
        found["expert"] = _grid(grids.expert_grid(c), "expert DP", gpus)
    return found


def _grid(grid: grids.Grid, copies_label: str, gpus: int) -> Section:
    """The size of each axis, in the order in which ranks count through them."""
    copies = exactly(gpus, grid.gpus_per_copy, "rank grid")
    *inner, pipeline = ((axis.label, axis.size) for axis in grid.axes)
    return dict([*inner, (copies_label, copies), pipeline])


def _batch(c: Subject, gpus: int) -> Section:
    count = grids.micro_batches(c, gpus)
    if count is None:
        return {"unavailable": "micro_batch_size and global_batch_size are not both set"}
    return {
        "global_batch_size": c.global_batch_size,
        "micro_batch_size": c.micro_batch_size,
        "data_parallel_ranks": grids.batch_shards(c, gpus),
        "micro_batches": count,
        "pipeline_idle_share": grids.idle_share(c, count),
    }


def _pipeline(c: Subject) -> Section:
    dense = set(layers.dense_layers(c))

    def describe(chunk: layers.Chunk) -> Section:
        kinds = "".join("D" if layer in dense else "M" for layer in chunk.layers)
        return {
            "first_layer": chunk.layers.start + 1 if chunk.layers else None,
            "dense_layers": kinds.count("D"),
            "moe_layers": kinds.count("M"),
            "mtp_layers": chunk.mtp_layers,
            "picture": "E" * chunk.embedding + kinds + "P" * chunk.mtp_layers + "L" * chunk.loss,
        }

    return {"stages": [list(map(describe, chunks)) for chunks in layers.stages(c)]}


def _parameters(c: Subject) -> Section:
    model = Model(c)
    backbone, mtp = model.backbone(), model.mtp()
    terms: Counter[str] = Counter()
    for term, count in backbone.items():
        terms[term.name] += count
    counted = {"total": backbone.total(), "active": model.active(backbone)}
    # Without a vocabulary, no figure may pass for the whole model's.
    whole = counted if c.vocab_size else {"total": None, "active": None, "layers_only": counted}
    found: Section = {**whole, "terms": dict(terms)}
    if mtp:
        found["mtp"] = {"total": mtp.total(), "active": model.active(mtp)}
    return found


def _memory(c: Subject, gpus: int, env: Environment) -> Section:
    def lowest(stages: list[floor.Footprint]) -> Section:
        fullest = floor.fullest(stages)
        return fullest._asdict() | {"total": fullest.total}

    plain = floor.footprints(c, 1)
    capacity = env.accelerator and env.accelerator.memory_gib
    return {
        "dtype": working_dtype(c),
        "leaves_out": ["activations"] + ["embeddings"] * (c.vocab_size is None),
        "plain_optimizer": lowest(plain),
        "distributed_optimizer": lowest(floor.footprints(c, gpus)),
        "parameters_per_gpu": [stage.parameters for stage in plain],
        "device": env.device,
        "device_bytes": capacity and int(capacity * memory.GIB),
    }


def _backend(c: Subject, env: Environment) -> Section:
    backend = choose_backend(c, env)
    refused = " and ".join(refusal.message for refusal in refusals(c))
    return {
        "name": "none" if refused else backend.name,
        "reason": refused or backend.reason,
        "device": env.device or "cuda",
        "device_assumed": env.device is None,
    }
