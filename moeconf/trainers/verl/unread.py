"""Settings that verl takes without a word, and that its Megatron engine never reads."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Edit, Location
from moeconf.syntax.hydra.tree import path_of
from moeconf.trainers.verl import roles
from moeconf.trainers.verl.lookup import Lookup
from moeconf.trainers.verl.roles import ACTOR, CRITIC, MODEL_OVERRIDES, SFT, Role


class Unread(NamedTuple):
    key: str
    location: Location | None
    why: str
    """Completes "KEY has no effect: "."""
    fix: Edit | None = None


class _Twin(NamedTuple):
    """A key that looks as if it did what another does."""

    key: str
    read: str
    since: str
    """The first release that passes over `key`."""
    idle: Any = ...
    """A value of `key` that asks for nothing."""


_FOR_FSDP = ("enable_activation_offload", "use_liger", "tiled_mlp.enabled")


def unread_settings(verl: Lookup, role: Role) -> list[Unread]:
    found: list[Unread] = []
    for twin in _twins(verl, role):
        with contextlib.suppress(Unknown):
            found += _of_twin(verl, twin)
    for search in (_for_fsdp, _undone_fusion):
        with contextlib.suppress(Unknown):
            found += search(verl, role)
    return found


def _twins(verl: Lookup, role: Role) -> Iterator[_Twin]:
    padding = "use_remove_padding"
    yield _Twin(role.key(padding), f"{role.model}.{padding}", "0.7" if role is SFT else "0.8")
    yield _Twin(role.key("grad_offload"), role.key("param_offload"), "0.8", idle=False)
    if role is ACTOR:
        replay, fusion = "router_replay.mode", "use_fused_kernels"
        yield _Twin(f"{role.section}.{replay}", role.key(replay), "0.8", idle="disabled")
        yield _Twin(f"{role.section}.{fusion}", f"{role.model}.{fusion}", "0.8")
        frozen = role.key(f"{MODEL_OVERRIDES}.freeze_vision_model")
        yield _Twin(f"{role.section}.freeze_vision_tower", frozen, "0.5", idle=False)
    elif role is CRITIC and verl.keys.is_on(role.dynamic) and verl.keys.is_on("trainer.use_v1"):
        yield _Twin(role.tokens, roles.CRITIC_SCORING_TOKENS, "0.9", roles.CRITIC_SCORING_DEFAULT)


def _of_twin(verl: Lookup, twin: _Twin) -> Iterator[Unread]:
    if verl.is_before(twin.since) or not _is_stated(verl, twin.key):
        return
    value = verl.value(twin.key)
    if value not in (None, twin.idle, verl.value(twin.read)):
        when = f"from {twin.since} on, " if verl.version is None and twin.since > "0.5" else ""
        location = verl.keys.place_of(twin.key).location
        yield Unread(twin.key, location, f"{when}verl reads {twin.read}", {twin.read: value})


def _for_fsdp(verl: Lookup, role: Role) -> Iterator[Unread]:
    for name in _FOR_FSDP:
        key = f"{role.model}.{name}"
        if _is_stated(verl, key) and verl.switch(key):
            yield Unread(key, verl.keys.place_of(key).location, "only FSDP's engine reads it")


def _undone_fusion(verl: Lookup, role: Role) -> Iterator[Unread]:
    key = f"{role.model}.use_fused_kernels"
    if role is CRITIC or verl.is_before("0.8") or not verl.switch(key):
        return
    if obstacle := verl.obstacle_to_fusing(role):
        state = "on" if verl.switch(obstacle) else "off"
        why = f"verl keeps the whole logits while {obstacle} is {state}"
        yield Unread(key, verl.keys.place_of(key).location, why)


def _is_stated(verl: Lookup, key: str) -> bool:
    return key in verl.keys.edits or verl.keys.tree.written_at(path_of(key)) is not None
