"""From one of Megatron's fields back to verl's keys, for overrides and fixes."""

from typing import Any

from moeconf.config.declare import PositiveInt
from moeconf.readers.values import PRECISION
from moeconf.syntax.hydra.tree import dotted, path_of
from moeconf.trainers.bridge.providers import JOB_ONLY
from moeconf.trainers.common.keys import Edits, Keys
from moeconf.trainers.verl import roles
from moeconf.trainers.verl.optimizer import DDP_FIELDS, OPTIMIZER_FIELDS, SHARDING_FIELDS
from moeconf.trainers.verl.roles import ACTOR, GRID, REF, SFT, Role

_DTYPE_OF_SWITCH = {"bf16": "bfloat16", "fp16": "float16"}
_WITHOUT_A_KEY = ("megatron_version", "ignored_rules", "mtp_num_layers")


def translate(keys: Keys, role: Role, field: str, value: Any) -> Edits:
    """The keys that give a field this value. There are none where verl decides it."""
    if field in _DTYPE_OF_SWITCH and value is True:
        field, value = "params_dtype", _DTYPE_OF_SWITCH[field]
    in_model = role.key(f"{roles.MODEL_OVERRIDES}.{field}")
    if field in (*GRID, *SHARDING_FIELDS, "sequence_parallel"):
        found = [role.key(field)]
        if keys.has(in_model):
            found.append(in_model)
    elif field == "params_dtype":
        found = [role.key("dtype")]
    elif field == "grad_reduce_in_bf16":
        return {role.key(f"{roles.DDP_OVERRIDES}.grad_reduce_in_fp32"): not value}
    elif field in DDP_FIELDS:
        found = [role.key(f"{roles.DDP_OVERRIDES}.{field}")]
    elif field in OPTIMIZER_FIELDS:
        found = [f"{role.optim}.{roles.OPTIMIZER_OVERRIDES}.{field}"] if role.optim else []
    elif field in JOB_ONLY or field in (*PRECISION, "seq_length"):
        return _translate_size(keys, role, field, value) if role.model else {}
    else:
        found = [] if field in _WITHOUT_A_KEY else [in_model]
    return {_key_to_change(keys, role, key): value for key in found}


def _key_to_change(keys: Keys, role: Role, key: str) -> str:
    """What the reference model takes from the actor is changed at the actor."""
    origin = dotted(keys.tree.origin(path_of(key)))
    return origin if role is REF and origin.startswith(ACTOR.engine) else key


def _translate_size(keys: Keys, role: Role, field: str, value: Any) -> Edits:
    is_count = type(value) is int and value > 0
    if field == "seq_length" and role is SFT:
        return {roles.SFT_LENGTH: value}
    if field == "seq_length" and is_count:
        prompt = keys.maybe(roles.PROMPT_LENGTH, PositiveInt)
        if prompt and value > prompt:
            return {roles.RESPONSE_LENGTH: value - prompt}
    if field == "global_batch_size" and is_count and role.batch:
        samples = keys.maybe(roles.SAMPLES, PositiveInt, default=1)
        if value % samples == 0:
            return {role.batch: value // samples}
    if field == "micro_batch_size" and not keys.maybe(role.dynamic):
        return {role.micro_batch: value}
    if field == "max_tokens_per_gpu":
        return {role.tokens: value}
    if field == "lora_rank":
        return {f"{role.model}.lora.rank": value}
    if field == "lora_dropout":
        return {f"{role.model}.lora.dropout": value}
    return {}
