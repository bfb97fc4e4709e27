"""verl's actor, reference model, critic and SFT job, as its Megatron engine builds them."""

import functools
from typing import Any

from moeconf.readers.misplaced import is_unmistakable
from moeconf.readers.reading import File, Pin, Reading
from moeconf.syntax.hydra.tree import path_of
from moeconf.trainers.bridge.providers import add_provider
from moeconf.trainers.common.keys import HydraLaunch, Keys, edits_for
from moeconf.trainers.verl.engine import read_engine
from moeconf.trainers.verl.optimizer import read_adapters, read_optimizer, read_sharding
from moeconf.trainers.verl.resuming import checkpoint_of
from moeconf.trainers.verl.roles import ACTOR, CRITIC, GRID, REF, Role
from moeconf.trainers.verl.sizes import read_batches, read_gpus
from moeconf.trainers.verl.table import VERL
from moeconf.trainers.verl.translation import translate
from moeconf.trainers.verl.view import VerlView

_KL_SWITCHES = ("algorithm.use_kl_in_reward", "actor_rollout_ref.actor.use_kl_loss")
_ADAPTERS = [f"{ACTOR.model}.{key}" for key in ("lora.rank", "lora_rank", "lora_adapter_path")]
_TOP_SECTIONS = ("", "trainer", "actor_rollout_ref", "megatron", "actor_rollout_ref.megatron")


def read_jobs(file: File, launch: HydraLaunch, main: Role) -> list[Reading]:
    # Which jobs run, and so where a field's override goes, depends on the overrides of verl's keys.
    shared = Keys(file, launch, lambda field, value: {}, edits_for(file, []))
    roles, notes = _jobs_of_ppo(shared) if main is ACTOR else ([main], [])
    translators = [functools.partial(translate, shared, role) for role in roles]
    edits = edits_for(file, translators)
    readings: list[Reading] = []
    for role, translator in zip(roles, translators, strict=True):
        keys = Keys(file, launch, translator, edits)
        _read_job(keys, role)
        model = _add_model(keys, role, main)
        _find_strays(keys, role)
        keys.reading.notes += notes
        _add_view(keys, role, model, actor=readings[0] if readings else keys.reading)
        readings.append(keys.finish())
    return readings


def _jobs_of_ppo(keys: Keys) -> tuple[list[Role], list[str]]:
    """The jobs that run, and notes on those that do not."""
    roles, notes = [ACTOR], []
    # With adapters, the actor without them serves as the reference.
    if any(map(keys.maybe, _KL_SWITCHES)) and not any(map(keys.maybe, _ADAPTERS)):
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
    keys.reading.checkpoint = checkpoint_of(keys, role)
    VERL.note_version(keys.file, keys.reading)
    read_engine(keys, role)
    if role is REF or keys.is_on(role.key("forward_only")):
        keys.set("forward_only", True)
    else:
        read_sharding(keys, role)
    if role.model:
        read_batches(keys, role)
        read_gpus(keys, role)
        keys.read_packing(f"{role.model}.use_remove_padding")
    if role.optim:
        read_optimizer(keys, role)
        read_adapters(keys, role)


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
    sections = [role.model, role.engine.rpartition(".")[0], role.optim]
    if role is ACTOR:
        sections += _TOP_SECTIONS
    for section in dict.fromkeys(sections):
        for path, field in keys.strays(section):
            if is_unmistakable(field) or field in GRID:
                keys.idle.append((path, field))


def _add_view(keys: Keys, role: Role, model: Reading | None, actor: Reading) -> None:
    command = keys.launch.command
    if keys.has("async_training") or (command and "fully_async" in command.program):
        role = role._replace(prompts="")  # that trainer takes its batches from a queue
    facts: dict[str, Any] = {
        "role": role,
        "version": VERL.version(keys.file),
        "is_launch": command is not None,
        "actor_grid": {field: actor.values[field] for field in GRID if field in actor.values},
    }
    if model is not None:
        facts["has_mtp"] = bool(model.values.get("mtp_num_layers"))
    keys.read_view(VerlView, **facts)
