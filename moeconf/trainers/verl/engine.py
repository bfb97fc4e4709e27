"""The model's fields, from the section of verl's Megatron engine."""

from typing import Any, Literal

from moeconf.config.plain import shorten
from moeconf.model.trainer_stack import BUILT_BY_BRIDGE, MASKS_PADDING, OWN_MTP_RECOMPUTE
from moeconf.readers.misplaced import is_unmistakable
from moeconf.readers.values import FIELDS, PRECISION, precision_fields
from moeconf.rules.edits import TP, VPP
from moeconf.rules.files import MISPLACED_SETTING
from moeconf.trainers.bridge.providers import read_model_fields
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.common.settings import meant_by
from moeconf.trainers.verl.roles import ACTOR, GRID, MODEL_OVERRIDES, REF, Role
from moeconf.trainers.verl.rules import NO_ENGINE_KEY, SIZE_IN_TWO_PLACES
from moeconf.trainers.verl.table import VERL, engine_choices, engine_keys

_SET_BY_THE_ENGINE = {
    "batch_p2p_comm": False,
    "variable_seq_lengths": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
}
"""Its code sets these on every model, before the user's overrides."""
_OFTEN_OVERRIDDEN = (
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "recompute_modules",
    "moe_token_dispatcher_type",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
"""These stay open while a config that the command names is unread."""
_MTP_FACTOR = "mtp_loss_scaling_factor"


def read_engine(keys: Keys, role: Role) -> None:
    _report_foreign_keys(keys, role)
    _read_own_keys(keys, role)
    _read_model_overrides(keys, role)
    keys.reading.views[OWN_MTP_RECOMPUTE] = True
    if not keys.is_on(role.key("vanilla_mbridge")):
        keys.reading.views[BUILT_BY_BRIDGE] = True
    if keys.is_on(role.key("dynamic_context_parallel")):
        keys.set("calculate_per_token_loss", True)
        keys.reading.views[MASKS_PADDING] = True
    if keys.reading.values.get(TP) == 1:
        keys.set("sequence_parallel", False)
    elif TP in keys.unknown:
        keys.unknown.add("sequence_parallel")
        keys.reading.leave_open(["sequence_parallel"])


def is_stray_field(name: str) -> bool:
    """Whether a key outside the engine's section can only have been meant for Megatron."""
    return name in FIELDS and (is_unmistakable(name) or name in GRID)


def is_meant_for_the_engine(name: str) -> bool:
    """Whether `read_engine` reports this key, if the engine does not have it."""
    return name in FIELDS or meant_by(shorten(name), engine_keys()) is not None


def _report_foreign_keys(keys: Keys, role: Role) -> None:
    keys.section(role.engine)  # reports a value that is no mapping
    version = VERL.version(keys.file)
    known = engine_keys(version and version.recorded)
    if version and not version.is_named:  # a checkout may lie between two releases
        known |= engine_keys()
    for path, field in keys.strays(role.engine, known):
        if path[-1] in engine_keys() and keys.tree.written_at(path) is None:
            continue  # the default of a later release
        proper = list(keys.translate(field, 1))
        hint = f"Move it to {proper[0]}." if proper else None
        message = f"verl's engine has no key {path[-1]}"
        keys.reading.report(NO_ENGINE_KEY, message, keys.tree.written_at(path), [field], hint)


def _read_own_keys(keys: Keys, role: Role) -> None:
    reading = keys.reading
    for field in (*GRID, "sequence_parallel"):
        is_only_misspelt = field in reading.spoiled and keys.place_of(role.key(field)).by_default
        if role is REF and field in GRID and keys.maybe(role.key(field)) == "None":
            keys.copy(field, ACTOR.key(field))  # verl 0.5 ships this text, and never reads it
        elif not is_only_misspelt:
            keys.copy(field, role.key(field))
    for field, value in _SET_BY_THE_ENGINE.items():
        keys.set(field, value)
    with keys.making("overlap_p2p_comm"):
        virtual_stages = keys.get(role.key(VPP), quiet=True)
        keys.set("overlap_p2p_comm", virtual_stages not in (None, 1))
    with keys.making(*PRECISION):
        dtypes: Any = Literal[engine_choices("dtype")]
        for field, value in precision_fields(keys.get(role.key("dtype"), dtypes)).items():
            keys.set(field, value, role.key("dtype"))
    if keys.is_on(role.key("vanilla_mbridge")):
        keys.set("sequence_parallel", True)
        reading.notes.append("vanilla_mbridge was taken to build the model as Megatron Bridge does")
        del reading.values["moe_router_load_balancing_type"]
    replay = role.key("router_replay.mode")
    if keys.maybe(replay, default="disabled") != "disabled":
        keys.set("moe_enable_routing_replay", True, replay)


def _read_model_overrides(keys: Keys, role: Role) -> None:
    reading, section = keys.reading, role.key(MODEL_OVERRIDES)
    if keys.launch.unread:
        reading.leave_open(_OFTEN_OVERRIDDEN)
        del reading.values["moe_token_dispatcher_type"]
    dropped = _read_mtp(keys, role)
    read_model_fields(keys, section, skipped=[*GRID, *dropped])
    for field in keys.section(section):
        if field not in (*GRID, *dropped):
            continue
        key = f"{section}.{field}"
        value, location = keys.maybe(key), keys.place_of(key).location
        size = reading.values.get(field, value)
        if field == VPP and (value or 1) != (size or 1):
            continue  # VRL011 is an error for it
        if field in GRID and value not in (None, size):
            message = f"{MODEL_OVERRIDES} has {field} {value}, but the engine has {size}"
            reading.report(SIZE_IN_TWO_PLACES, message, location, [field])
        elif field in dropped and value and role is not REF:
            hint = f"Set {role.model}.mtp.enable=True."
            reading.report(MISPLACED_SETTING, f"{key} has no effect", location, [field], hint)


def _read_mtp(keys: Keys, role: Role) -> list[str]:
    """Return the fields that verl drops from the overrides, as it does while MTP is off."""
    with keys.making("mtp_num_layers"):
        if role.model and role is not REF and keys.get(f"{role.model}.mtp.enable", bool):
            keys.copy(_MTP_FACTOR, f"{role.model}.mtp.{_MTP_FACTOR}")
        else:
            keys.set("mtp_num_layers", None)
            return ["mtp_num_layers", _MTP_FACTOR]
    return []
