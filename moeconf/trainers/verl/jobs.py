"""verl's actor, reference model, critic and SFT job, as its Megatron engine builds them."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from moeconf.config.subject import Unknown
from moeconf.diagnostics import Edit
from moeconf.model import rollout
from moeconf.readers.changes import Change, SetOption, Writer
from moeconf.readers.reading import File, Pin, Reading
from moeconf.readers.values import Place
from moeconf.syntax.hydra.tree import path_of
from moeconf.trainers.bridge.providers import add_provider
from moeconf.trainers.common.keys import HydraLaunch, Keys, edits_for, is_key
from moeconf.trainers.verl.engine import is_stray_field, read_engine
from moeconf.trainers.verl.launch import spelling_for
from moeconf.trainers.verl.lookup import Lookup
from moeconf.trainers.verl.optimizer import read_adapters, read_optimizer, read_sharding
from moeconf.trainers.verl.resuming import checkpoint_of
from moeconf.trainers.verl.roles import (
    ACTOR,
    CRITIC,
    GRID,
    KL_SWITCHES,
    LOG_PROBS,
    REF,
    ROLLOUT,
    SFT,
    Role,
    sections_near,
)
from moeconf.trainers.verl.rollout import SHARE, read_rollout
from moeconf.trainers.verl.sizes import read_batches, read_gpus
from moeconf.trainers.verl.stages import with_virtual_stages
from moeconf.trainers.verl.table import VERL
from moeconf.trainers.verl.translation import translate
from moeconf.trainers.verl.unread import unread_settings
from moeconf.trainers.verl.view import VerlView

if TYPE_CHECKING:
    from moeconf.model.phases import Run

_ADAPTERS = [f"{ACTOR.model}.{key}" for key in ("lora.rank", "lora_rank", "lora_adapter_path")]


def read_jobs(file: File, launch: HydraLaunch, main: Role) -> list[Reading]:
    # Which jobs run, and so where a field's override goes, depends on the overrides of verl's keys.
    shared = Keys(file, launch, lambda field, value: {}, edits_for(file, []))
    roles, notes = _jobs_of_ppo(shared) if main is ACTOR else ([main], [])
    translators = [functools.partial(translate, shared, role) for role in roles]
    if file.overrides:
        file = file._replace(overrides=with_virtual_stages(shared, main, file.overrides))
    edits = edits_for(file, translators)
    readings: list[Reading] = []
    for role, translator in zip(roles, translators, strict=True):
        keys = Keys(file, launch, translator, edits)
        _read_job(keys, role)
        model = _add_model(keys, role, main)
        _find_strays(keys, role)
        keys.reading.notes += notes
        _add_view(keys, role, model, actor=readings[0] if readings else keys.reading)
        _add_whole_job(keys, role, roles, model)
        if write := keys.reading.write:
            keys.reading.write = functools.partial(_changes, keys, role, write)
        readings.append(keys.finish())
    _check_options(file, launch, main, readings[0])
    return readings


def _changes(keys: Keys, role: Role, write: Writer, edit: Edit) -> list[Change]:
    """What verl decides itself needs no option of ours, as long as it decides the same."""
    values = keys.reading.values
    return [
        change
        for change in write(with_virtual_stages(keys, role, edit))
        if not (isinstance(change, SetOption) and values.get(change.field, ...) == change.value)
    ]


def _check_options(file: File, launch: HydraLaunch, main: Role, reading: Reading) -> None:
    options = list(filter(is_key, file.overrides))
    if options and main in (ACTOR, SFT) and not launch.unread:
        spelling = spelling_for(launch.tree, main, file, is_verls_own=False)
        for key in options:
            spelling.check_option(key, launch.tree)
        reading.findings += spelling.findings


def _add_whole_job(keys: Keys, role: Role, roles: Sequence[Role], model: Reading | None) -> None:
    reading, verl = keys.reading, Lookup(keys)
    reading.role = role.part
    if role in (ACTOR, SFT):
        reading.phases = functools.partial(_phases, verl, roles)
        # A finding about a phase names these keys, and is shown at the first that has a place.
        sizes = [key for each in (*roles, LOG_PROBS) for key in (each.tokens, each.micro_batch)]
        for key in (*sizes, SHARE):
            if location := keys.place_of(key).location:
                reading.places[key] = Place(location)
    if role is ACTOR:
        reading.stored_precision = model.stored_precision if model else "model"
        with contextlib.suppress(Unknown):
            if engine := read_rollout(verl):
                reading.views[rollout.SCOPE] = engine


def _phases(verl: Lookup, roles: Sequence[Role]) -> "Run":
    from moeconf.trainers.verl.phases import declare  # only a check of memory needs it

    return declare(verl, roles)


def _jobs_of_ppo(keys: Keys) -> tuple[list[Role], list[str]]:
    """The jobs that run, and notes on those that do not."""
    roles, notes = [ACTOR], []
    # With adapters, the actor without them serves as the reference.
    if any(map(keys.maybe, KL_SWITCHES)) and not any(map(keys.maybe, _ADAPTERS)):
        roles.append(REF)
    elif keys.tree.written_at(path_of(REF.engine)):
        notes.append("no KL term needs a separate reference model, so ref went unchecked")
    needs_critic = keys.maybe("critic.enable")
    if needs_critic is None:
        needs_critic = keys.maybe("algorithm.adv_estimator") == "gae"
    if needs_critic and (keys.has(f"{CRITIC.model}.path") or keys.tree.written_at(("critic",))):
        roles.append(CRITIC)
    return roles, notes


def _read_job(keys: Keys, role: Role) -> None:
    keys.reading.name, keys.reading.pin = role.name, Pin("verl", "0.18")
    keys.reading.checkpoint = checkpoint_of(keys, role, any(map(keys.maybe, _ADAPTERS)))
    VERL.note_version(keys.file, keys.reading)
    read_engine(keys, role)
    if role is REF or keys.is_on(role.key("forward_only")):
        keys.set("forward_only", True)
    else:
        read_sharding(keys, role)
    if role.model:
        read_batches(keys, role)
        read_gpus(keys, role)
        _read_packing(keys, role)
    if role.optim:
        read_optimizer(keys, role)
        read_adapters(keys, role)


def _read_packing(keys: Keys, role: Role) -> None:
    verl = Lookup(keys)
    # Without a version, a job that turns only the older switch off may be for an older verl.
    if verl.version or keys.maybe(role.key("use_remove_padding")) is not False:
        keys.read_packing(verl.packing_key(role))


def _add_model(keys: Keys, role: Role, main: Role) -> Reading | None:
    name = keys.model_name(f"{role.model}.path") if role.model else None
    is_main = role.model == main.model or name in (None, keys.model_name(f"{main.model}.path"))
    model = add_provider(keys, name, _model_config_edits(keys, role), is_main)
    if role is CRITIC:
        keys.set("share_embeddings_and_output_weights", False)
    return model


def _model_config_edits(keys: Keys, role: Role) -> str | None:
    """The section that edits config.json. Only the older bridge builds the model from those."""
    if not keys.is_on(role.key("vanilla_mbridge")):
        return None
    section = f"{role.model}.override_config"
    return f"{section}.model_config" if keys.has(f"{section}.model_config") else section


def _find_strays(keys: Keys, role: Role) -> None:
    """Note Megatron's fields that stand near the job's sections, where nothing reads them."""
    if not role.model or role is REF:
        return
    for section in sections_near(role):
        for path, field in keys.strays(section):
            if is_stray_field(field):
                keys.idle.append((path, field))


def _add_view(keys: Keys, role: Role, model: Reading | None, actor: Reading) -> None:
    command = keys.launch.command
    has_a_queue = keys.has("async_training") or (command and "fully_async" in command.program)
    facts: dict[str, Any] = {
        "role": role._replace(prompts="") if has_a_queue else role,
        "version": VERL.version(keys.file),
        "is_launch": command is not None,
        "is_on_trtllm": keys.maybe(f"{ROLLOUT}.name") == "trtllm",
        "actor_grid": {field: actor.values[field] for field in GRID if field in actor.values},
    }
    verl = Lookup(keys)
    facts["unread"] = unread_settings(verl, role) if role.model else []
    with contextlib.suppress(Unknown):
        facts["is_packed"] = verl.switch(verl.packing_key(role), default=True)
    with contextlib.suppress(Unknown):
        facts["entropy_chunk_in_training"] = verl.entropy_chunk_in_training(role)
    if model is not None:
        facts["has_mtp"] = bool(model.values.get("mtp_num_layers"))
    keys.read_view(VerlView, **facts)
