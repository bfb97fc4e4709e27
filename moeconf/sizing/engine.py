"""Whether a roll-out engine's own share of the card holds its weights and one sequence."""

import dataclasses
import math

from moeconf.diagnostics import Diagnostic, Edit
from moeconf.model.memory import GIB, in_gib
from moeconf.model.rollout import Rollout
from moeconf.model.rollout.pricing import Cache, engine_memory
from moeconf.rules.launch.memory import ENGINE_DOES_NOT_FIT
from moeconf.rules.rollout import engine_problem
from moeconf.sizing.whole import OVER, Sizing

_LARGEST_SHARE = 0.9


def engine_finding(sizing: Sizing) -> Diagnostic | None:
    """For an engine on an empty card. What the trainer leaves there is the roll-out phase's."""
    engine = sizing.run.rollout
    if engine is None or sizing.undecided or (cache := _cache(sizing, engine)) is None:
        return None
    if not _is_too_small(cache):
        return None
    share = f"its share of {cache.share:g} is {in_gib(cache.budget)}"
    message = f"{engine.name} needs {in_gib(cache.weights)} on each GPU for its weights"
    certain = cache.weights
    if cache.weights < cache.budget and cache.length:
        message += f" and {in_gib(cache.one_sequence)} for one sequence of {cache.length:,} tokens"
        # SGLang starts without that room, and no measurement stands behind the figure.
        certain += cache.one_sequence / 2 if engine.kind == "vllm" else 0
    problem = engine_problem(engine, f"{message}, but {share}", "share", "tp", "model_length")
    found = ENGINE_DOES_NOT_FIT.diagnostic(problem.message, problem.fields, None, problem.location)
    is_known = sizing.is_whole and not engine.precision_is_assumed
    is_certain = is_known and certain > OVER * cache.budget
    return dataclasses.replace(found, severity="error" if is_certain else "warning")


def engine_changes(sizing: Sizing) -> list[Edit]:
    """Those after which the engine would start. Whether the job then fits is yet to be seen."""
    engine = sizing.run.rollout
    if engine is None or (cache := _cache(sizing, engine)) is None:
        return []
    if not cache.budget:  # its process alone fills the card
        return []
    enough = cache.share * (cache.weights + cache.one_sequence + 4 * GIB) / cache.budget
    share = min(math.ceil(20 * enough) / 20, _LARGEST_SHARE)
    changed = [
        ("model_length", engine._replace(model_length=engine.longest_sample)),
        ("share", engine._replace(share=share)),
        *(("tp", engine._replace(tp=engine.tp * times)) for times in (2, 4, 8)),
    ]
    return [
        {engine.keys[name]: getattr(after, name)}
        for name, after in changed
        if name in engine.keys and would_start(sizing, after)
    ]


def would_start(sizing: Sizing, engine: Rollout) -> bool:
    """Whether another engine for this job's model has room on an empty card."""
    cache = _cache(sizing, engine)
    return cache is None or not _is_too_small(cache)


def _cache(sizing: Sizing, engine: Rollout) -> Cache | None:
    actor = sizing.priced_models("low")["actor"]
    return engine_memory(engine, actor, "awake", sizing.env.capacity, beside=0).cache


def _is_too_small(cache: Cache) -> bool:
    return cache.size == 0 or cache.size < cache.one_sequence
