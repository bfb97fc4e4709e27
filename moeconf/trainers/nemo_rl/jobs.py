"""NeMo-RL's policy, value model and teacher, as `models/megatron/setup.py` builds them."""

import functools
import operator
import os
import re
from typing import Any, Literal

from moeconf.model.phases import Run
from moeconf.readers.misplaced import is_unmistakable
from moeconf.readers.reading import File, ListedVariables, Pin, Reading
from moeconf.readers.values import precision_fields
from moeconf.rules.files import NOT_A_CONFIG, UNREADABLE
from moeconf.syntax.hydra.tree import ABSENT, Tree
from moeconf.syntax.limits import OtherEngine, Refusal
from moeconf.trainers.bridge.adapters import DEFAULT_SHARING, describe_adapters
from moeconf.trainers.bridge.providers import add_provider, read_model_fields
from moeconf.trainers.bridge.startup import finalize
from moeconf.trainers.bridge.values import set_field
from moeconf.trainers.common.keys import HydraLaunch, Keys, edited, edits_for
from moeconf.trainers.common.versions import Distribution
from moeconf.trainers.nemo_rl import names, tables
from moeconf.trainers.nemo_rl.batches import batching_of, read_batches
from moeconf.trainers.nemo_rl.cluster import read_gpus
from moeconf.trainers.nemo_rl.engine import read_engine
from moeconf.trainers.nemo_rl.resuming import checkpoint_of
from moeconf.trainers.nemo_rl.rules import REPEATED_OVERRIDE
from moeconf.trainers.nemo_rl.spelling import check_keys
from moeconf.trainers.nemo_rl.view import (
    ALGORITHMS,
    GENERATION,
    ROLES,
    WITH_GENERATION,
    Algorithm,
    NemoView,
)

_BRIDGE = "0.7"
"""Its submodule is an early 0.7, whose adapters are still those of 0.6."""
RESOLVERS: dict[str, Any] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
_RECOMPUTE = ("recompute_granularity", "recompute_method", "recompute_num_layers")
_NEMO_RL = Distribution("nemo-rl", "moeconf.trainers.nemo_rl", oldest="0.6")


def read_jobs(file: File, launch: HydraLaunch) -> list[Reading]:
    tree = edited(launch.tree, edits_for(file, []))
    roles = [role for role in ROLES if _uses_megatron(tree, role)]
    if not roles:
        raise _refusal(tree, launch)
    translators = [functools.partial(names.translate, role) for role in roles]
    edits = edits_for(file, translators)
    models = {}
    for role, translate in zip(roles, translators, strict=True):
        keys = models[role] = Keys(file, launch, translate, edits, RESOLVERS)
        _read_job(keys, role, roles[0])
        if role == roles[0]:
            keys.reading.phases = functools.partial(_phases, models)
            check_keys(keys)
        else:
            keys.reading.role = ROLES[role]
        finalize(keys.finish())
    return [keys.reading for keys in models.values()]


def _phases(models: dict[str, Keys]) -> Run:
    from moeconf.trainers.nemo_rl.phases import declare

    return declare(models)


def _uses_megatron(tree: Tree, role: str) -> bool:
    """A section without its switch is part of a config, and is there to be used."""
    section = tree.at(tree.origin((role, "megatron_cfg")))
    enabled = tree.at(tree.origin((role, "megatron_cfg", "enabled")))
    return section not in (ABSENT, None, {}) and enabled not in (False, None)


def _refusal(tree: Tree, launch: HydraLaunch) -> Refusal:
    if launch.unread and launch.command and tree.at(("policy", "megatron_cfg")) is ABSENT:
        message = f"{launch.unread.what} could not be opened, and the command sets no Megatron key"
        hint = f"Supply it with {launch.unread.remedy}."
        return Refusal(UNREADABLE, message, launch.command.location, hint)
    return OtherEngine(
        NOT_A_CONFIG,
        "this NeMo-RL config is no Megatron job: policy.megatron_cfg.enabled is not true, so "
        "DTensor trains it",
        tree.location("policy", "megatron_cfg", "enabled"),
        "To train with Megatron, enable policy.megatron_cfg and disable policy.dtensor_cfg.",
    )


def _read_job(keys: Keys, role: str, main: str) -> None:
    reading, cfg = keys.reading, f"{role}.megatron_cfg"
    reading.name, reading.pin = role, Pin("NeMo-RL", "0.20")
    _NEMO_RL.note_version(keys.file, reading)
    keys.section(cfg)  # reports one that is no mapping
    keys.idle += keys.strays(cfg, tables.MEGATRON_KEYS)
    _read_model_overrides(keys, cfg)
    _read_fields(keys, cfg)
    _read_switched_fields(keys, cfg)
    _read_precision(keys, f"{role}.precision")
    if keys.maybe(f"{role}.router_replay.enabled") is True:
        keys.set("moe_enable_routing_replay", True, f"{role}.router_replay.enabled")
    read_batches(keys, role)
    if role == "teacher":
        keys.set("forward_only", True)
    else:
        _read_optimizer(keys, cfg)
        reading.checkpoint = checkpoint_of(keys, role)
    algorithm = _algorithm_of(keys)
    read_gpus(keys, generates=algorithm in WITH_GENERATION)
    _read_variables(keys, f"{cfg}.env_vars")

    name = keys.model_name(f"{role}.model_name")
    is_main = role == main or name == keys.model_name(f"{main}.model_name")
    add_provider(keys, name, f"{role}.hf_config_overrides", is_main)
    for section in ("", role, f"{role}.dtensor_cfg"):
        strays = keys.strays(section)
        keys.idle += [(path, field) for path, field in strays if is_unmistakable(field)]
    if keys.maybe(f"{role}.generation.backend") == "megatron" and role == "policy":
        reading.notes.append("Megatron also generates, and mcore_generation_config went unchecked")
    keys.read_packing(f"{role}.sequence_packing.enabled")
    _read_view(keys, role, algorithm)
    if role == "policy" and algorithm in WITH_GENERATION:
        read_engine(keys)


def _algorithm_of(keys: Keys) -> Algorithm:
    """A part of a config may lack the algorithm's section, and show it only by what it has."""
    for algorithm in ALGORITHMS:
        if keys.has(algorithm):
            return algorithm
    if keys.has("teacher"):
        return "distillation"
    if keys.has("value"):
        return "ppo"
    command = keys.launch.command
    program = os.path.basename(command.program) if command else ""
    for algorithm in ALGORITHMS:
        if algorithm in re.split("[_.]", program):
            return algorithm
    return "grpo" if keys.has(GENERATION) or keys.has("on_policy_distillation") else "sft"


def _read_view(keys: Keys, role: str, algorithm: Algorithm) -> None:
    accepts_variance = bool(keys.file.variable("NRL_IGNORE_TP_ACCURACY_CHECK"))
    facts = {"role": role, "algorithm": algorithm, "accepts_variance": accepts_variance}
    keys.read_view(NemoView, **facts, batching=batching_of(keys, role))


def _read_model_overrides(keys: Keys, cfg: str) -> None:
    section = f"{cfg}.model_overrides"
    repeated = keys.section(section).keys() & {*tables.DECLARED_KEYS, *keys.section(cfg)}
    for name in sorted(repeated, key=str):
        location = keys.place_of(f"{section}.{name}").location
        message = f"{section} sets {name}, which is a key of megatron_cfg"
        keys.reading.report(REPEATED_OVERRIDE, message, location, [str(name)])
    read_model_fields(keys, section, skipped=repeated)


def _read_fields(keys: Keys, cfg: str) -> None:
    reading = keys.reading
    for field in names.COPIED:
        if field not in reading.spoiled:
            keys.copy(field, f"{cfg}.{field}", optional=field not in tables.REQUIRED_KEYS)
    keys.copy("moe_flex_dispatcher_num_sms", f"{cfg}.moe_hybridep_num_sms", optional=True)
    if keys.written(f"{cfg}.attention_backend") is not None:
        keys.copy("attention_backend", f"{cfg}.attention_backend", optional=True)
    if keys.has(f"{cfg}.cuda_graph_impl"):
        keys.copy("inference_cuda_graph_scope", f"{cfg}.inference_cuda_graph_scope", optional=True)
    # Every config has to carry these, whether its model has a use for them or not.
    for field in reading.places.keys() & {*tables.REQUIRED_KEYS, "mtp_loss_scaling_factor"}:
        if field in names.COPIED and reading.values.get(field) == tables.BASE_VALUES[field]:
            reading.places[field] = reading.places[field]._replace(by_default=True)
    for field, value in names.FORCED.items():
        keys.set(field, value)
    if reading.values.get("cuda_graph_impl", "none") != "none":
        keys.set("use_te_rng_tracker", True)


def _read_switched_fields(keys: Keys, cfg: str) -> None:
    with keys.making(*_RECOMPUTE):
        switch, key = f"{cfg}.activation_checkpointing", f"{cfg}.recompute_granularity"
        if keys.get(switch, bool):
            granularity = keys.get(key, Literal["full", "selective"], "full")
            keys.set("recompute_granularity", granularity, key if keys.has(key) else switch)
            if granularity == "full":
                keys.set("recompute_method", "uniform")
                keys.set("recompute_num_layers", 1)
            elif keys.written(f"{cfg}.recompute_modules") is not None:
                keys.copy("recompute_modules", f"{cfg}.recompute_modules", optional=True)
    with keys.making(*names.FP8):
        if keys.get(f"{cfg}.fp8_cfg.enabled", bool, False):
            for field in names.FP8:
                keys.copy(field, f"{cfg}.fp8_cfg.{field}")
    switch = "fine_grained_activation_offloading"
    with keys.making(switch, "offload_modules"):
        if keys.get(f"{cfg}.{switch}", bool | None, None):
            keys.set(switch, True, f"{cfg}.{switch}")
            keys.copy("offload_modules", f"{cfg}.offload_modules", optional=True)


def _read_precision(keys: Keys, key: str) -> None:
    """The pipeline's dtype has a key of its own."""
    fields = ("bf16", "fp16", "params_dtype")
    with keys.making(*fields):
        values = precision_fields(keys.get(key, Literal["bfloat16", "float16", "float32"]))
        for field in fields:
            keys.set(field, values[field], key)


def _read_optimizer(keys: Keys, cfg: str) -> None:
    reading, ddp = keys.reading, f"{cfg}.distributed_data_parallel_config"
    for field in names.OPTIMIZER:
        keys.copy(field, f"{cfg}.optimizer.{field}", optional=True)
        if field.endswith("_dtype") and field in reading.values:
            set_field(reading, field, reading.values[field], reading.places[field])
    if not reading.values.get("optimizer_cpu_offload"):
        reading.values.pop("optimizer_offload_fraction", None)
    for field in names.DDP:
        keys.copy(field, f"{ddp}.{field}", optional=True)
    with keys.making("grad_reduce_in_bf16"):
        key = f"{ddp}.grad_reduce_in_fp32"
        in_bf16 = not keys.get(key, bool) and reading.values.get("bf16") is True
        keys.set("grad_reduce_in_bf16", in_bf16, key)
    with keys.making("finetuning_type", "lora_rank"):
        has_adapters = keys.get(f"{cfg}.peft.enabled", bool, False)
        keys.set("finetuning_type", "lora" if has_adapters else "full")
        if has_adapters:
            keys.copy("lora_rank", f"{cfg}.peft.dim")
            keys.set("lora_expert_sharing", DEFAULT_SHARING)
            with keys.making("lora_dropout"):
                key = f"{cfg}.peft.dropout"
                keys.set("lora_dropout", keys.get(key, quiet=True), key)
            describe_adapters(
                reading, lambda name: keys.maybe(f"{cfg}.peft.{name}"), pinned_bridge=_BRIDGE
            )


def _read_variables(keys: Keys, section: str) -> None:
    stated = {}
    for name in keys.section(section):
        value = keys.maybe(f"{section}.{name}")
        if value is not None:
            stated[str(name)] = str(value)
    if stated:
        keys.reading.variables = ListedVariables({**(keys.file.env.variables or {}), **stated})
