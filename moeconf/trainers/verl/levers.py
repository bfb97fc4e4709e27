"""The settings of verl's own that free memory, and the phases in which they do."""

import math
from collections.abc import Iterator, Sequence

from moeconf.model.phases import Lever, MicroBatch, PhaseName, Run, halvings
from moeconf.rules.edits import CP
from moeconf.trainers.verl import roles
from moeconf.trainers.verl.lookup import Lookup
from moeconf.trainers.verl.roles import (
    ACTOR,
    CRITIC,
    CRITIC_SCORING_TOKENS,
    LOG_PROBS,
    REF,
    SFT,
    Role,
)
from moeconf.trainers.verl.rollout import FREES_CACHE

_SMALL_BUCKET = 512
_BUDGETS = {role.tokens for role in (ACTOR, LOG_PROBS, REF, CRITIC, SFT)} | {CRITIC_SCORING_TOKENS}


def levers(verl: Lookup, jobs: Sequence[Role], run: Run) -> Iterator[Lever]:
    names = tuple(dict.fromkeys(phase.name for phase in run.phases))
    yield from _of_the_loss(verl, jobs[0], names)
    batches: dict[MicroBatch, list[PhaseName]] = {}
    for phase in run.phases:
        if phase.work and phase.work.batch:
            batches.setdefault(phase.work.batch, []).append(phase.name)
    for batch, sized in batches.items():
        yield from _of_the_batch(verl, batch, sized)
    if jobs[0] is not SFT:
        for role in jobs:
            yield from _of_offloading(verl, role, names)
        yield from _of_the_engine(verl, run, names)


def _of_the_loss(verl: Lookup, role: Role, names: Sequence[PhaseName]) -> Iterator[Lever]:
    if verl.is_fused(role):
        return
    # Chunks of entropy have no backward pass that works, and came with 0.9.
    can_chunk = not (verl.trains_with_entropy(role) or verl.is_before("0.9"))
    if "log_probs" in names and can_chunk and not verl.entropy_chunk(role):
        key = f"{role.section}.entropy_from_logits_with_chunking"
        yield Lever({key: True}, "none", ("log_probs",))
    needs_logits = role is ACTOR and verl.switch(f"{role.section}.calculate_sum_pi_squared")
    if not (verl.obstacle_to_fusing(role) or needs_logits):
        lowers: tuple[PhaseName, ...] = ("log_probs", "reference", "train")
        yield Lever({f"{role.model}.use_fused_kernels": True}, "slight", lowers)


def _of_the_batch(verl: Lookup, batch: MicroBatch, sized: list[PhaseName]) -> Iterator[Lever]:
    size = verl.keys.maybe(batch.key, default=batch.budget)
    if type(size) is not int:
        return
    if batch.key not in _BUDGETS:
        if "train" not in sized:  # that one is the field micro_batch_size
            yield from halvings(batch.key, size, *sized)
        return
    if batch.key == ACTOR.tokens:  # the other passes follow, unless they have their own
        sized = [*sized, "log_probs", "reference"]
    ranks, lengths = verl.size_of_job(CP), [length.tokens for length in batch.sample]
    if ranks and None not in lengths:
        # verl stops at a sample that is longer than the budget of all its ranks.
        longest = math.ceil(sum(filter(None, lengths)) / ranks)
        yield from halvings(batch.key, size, *sized, least=longest)


def _of_offloading(verl: Lookup, role: Role, names: Sequence[PhaseName]) -> Iterator[Lever]:
    switches = ["param_offload"] if role is REF else ["optimizer_offload", "param_offload"]
    keys = [role.key(switch) for switch in switches]
    off = [key for key in keys if not verl.switch(key)]
    for key in keys:
        if key in off:
            yield Lever({key: True}, "slight", tuple(names), is_layout=True)
        else:
            yield Lever({key: False}, "none", ("host",), is_layout=True)
    if len(off) > 1:
        yield Lever(dict.fromkeys(off, True), "moderate", tuple(names), is_layout=True)


def _of_the_engine(verl: Lookup, run: Run, names: Sequence[PhaseName]) -> Iterator[Lever]:
    engine, bucket = run.rollout, roles.bucket_key(is_early=verl.is_before("0.7.1"))
    if verl.count(bucket) > _SMALL_BUCKET:
        yield Lever({bucket: _SMALL_BUCKET}, "slight", ("weight_sync",))
    if engine is None or not engine.colocated:
        return
    if not verl.switch(FREES_CACHE, default=True):
        yield Lever({FREES_CACHE: True}, "slight", tuple(names), is_layout=True)
    wider = {engine.keys["tp"]: 2 * verl.count(engine.keys["tp"])}
    if engine.ep == 1 and engine.sleep != "never":  # EP would have to follow, and a share stays
        yield Lever(wider, "moderate", ("weight_sync",))
