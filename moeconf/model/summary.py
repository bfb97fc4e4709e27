"""What `moeconf explain` shows of one config, as plain JSON values."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from moeconf.config.subject import Subject, Unknown, exactly
from moeconf.environment import Environment
from moeconf.model import grids, layers
from moeconf.model.backend import choose_backend, has_our_experts, named_backend
from moeconf.model.blocks import Kind
from moeconf.model.blocks.sheet import ways
from moeconf.model.dtype import working_dtype
from moeconf.model.parameters import Model, why_uncountable
from moeconf.model.support import refusals

Section = dict[str, Any]


def summarize(values: Mapping[str, Any], env: Environment) -> Section:
    """Explain the resolved `values` of a valid config.

    A section that cannot be worked out holds only `unavailable`, with the reason.
    """
    c = Subject.resolved(values, env)
    gpus = env.gpus or grids.fewest_gpus(c)
    uncountable = why_uncountable(c)
    unplaced = uncountable if c.is_hybrid_model or c.hybrid_layer_pattern else None
    return {
        "gpus": gpus,
        "gpus_assumed": env.gpus is None,
        "grids": _section(lambda: _grids(c, gpus)),
        "batch": _section(lambda: _batch(c, gpus)),
        "pipeline": _section(lambda: _pipeline(c), unplaced),
        "parameters": _section(lambda: _parameters(c), uncountable),
        "memory": _section(lambda: _memory(c, env), uncountable),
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
    model = Model(c)

    def describe(chunk: layers.Chunk) -> Section:
        kinds = "".join(map(_letter, model.contents(chunk).layers))
        embedding, loss = "E" if chunk.embedding else "", "L" if chunk.loss else ""
        return {
            "first_layer": chunk.layers.start + 1 if chunk.layers else None,
            "dense_layers": kinds.count("D"),
            "moe_layers": kinds.count("M"),
            "mtp_layers": chunk.mtp_layers,
            "picture": embedding + kinds + "P" * chunk.mtp_layers + loss,
        }

    return {"stages": [list(map(describe, chunks)) for chunks in model.stages()]}


def _letter(kind: Kind) -> str:
    if kind.mlp:
        return "D" if kind.mlp == "dense" else "M"
    return "S" if kind.mixer in ("mamba", "linear") else "A"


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


def _memory(c: Subject, env: Environment) -> Section:
    """The peaks depend on the whole job, and are added to this."""
    model, shards = Model(c), ways(c)
    held = [model.held(chunks) for chunks in model.stages()]
    return {
        "dtype": working_dtype(c),
        "parameters_per_gpu": [
            sum(count // shards[term.split] for term, count in counts.items()) for counts in held
        ],
        "device": env.device,
        "device_bytes": env.capacity and int(env.capacity),
    }


def _backend(c: Subject, env: Environment) -> Section:
    """Under `auto` the job is taken to be plain Megatron's, which uses none of ours."""
    backend, in_megatron = choose_backend(c, env), has_our_experts(c)
    # What only our own layer refuses does not keep our experts out of Megatron's.
    refused = "" if in_megatron else " and ".join(refusal.message for refusal in refusals(c, env))
    return {
        "used": in_megatron or (named_backend(c, env) == "torch" and not refused),
        "name": "none" if refused else backend.name,
        "reason": refused or backend.reason,
        "device": env.device or "cuda",
        "device_assumed": env.device is None,
    }
