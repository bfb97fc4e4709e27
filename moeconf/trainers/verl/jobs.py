"""verl's actor, reference model, critic and SFT job, as its Megatron engine builds them."""

import functools
from typing import Any, Literal

from moeconf.config.declare import NonNegativeInt, PositiveInt
from moeconf.config.fields.job import OptimizerFields
from moeconf.readers.misplaced import is_unmistakable
from moeconf.readers.reading import File, Pin, Reading
from moeconf.readers.values import PRECISION, Place, precision_fields
from moeconf.rules.files import MISPLACED_SETTING
from moeconf.syntax.hydra.tree import dotted, path_of
from moeconf.trainers.bridge.paths import section_of
from moeconf.trainers.bridge.providers import JOB_ONLY, add_provider, read_model_fields
from moeconf.trainers.bridge.values import set_field
from moeconf.trainers.common.keys import Edits, HydraLaunch, Keys, edits_for
from moeconf.trainers.verl import names
from moeconf.trainers.verl.names import ACTOR, CRITIC, GRID, MODEL_OVERRIDES, REF, SFT, Role
from moeconf.trainers.verl.rules import NO_ENGINE_KEY, SIZE_IN_TWO_PLACES

_ALWAYS = {
    "batch_p2p_comm": False,
    "variable_seq_lengths": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
}
_OFTEN_OVERRIDDEN = """
    recompute_granularity recompute_method recompute_num_layers recompute_modules
    moe_token_dispatcher_type num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
    pipeline_model_parallel_layout account_for_embedding_in_pipeline_split
    account_for_loss_in_pipeline_split
""".split()  # noqa: SIM905
_OF_DDP = ("overlap_grad_reduce", "overlap_param_gather", "data_parallel_sharding_strategy")
_OF_OPTIMIZER = [f for f in OptimizerFields.__annotations__ if section_of(f) == "optimizer"]
_PROMPT, _RESPONSE = "data.max_prompt_length", "data.max_response_length"
_SAMPLES = "actor_rollout_ref.rollout.n"


def read_jobs(file: File, launch: HydraLaunch, main: Role) -> list[Reading]:
    plain = Keys(file, launch, lambda field, value: {}, edits_for(file, []))
    roles, notes = _roles(plain) if main is ACTOR else ([main], [])
    translators = [functools.partial(_translate, plain, role) for role in roles]
    edits = edits_for(file, translators)
    readings: list[Reading] = []
    for role, translate in zip(roles, translators, strict=True):
        keys = Keys(file, launch, translate, edits)
        model = _read_job(keys, role, main)
        keys.reading.notes += notes
        _add_view(keys, role, model, readings[0] if readings else keys.reading)
        readings.append(keys.finish())
    return readings


def _roles(keys: Keys) -> tuple[list[Role], list[str]]:
    roles, notes = [ACTOR], []
    switches = ("algorithm.use_kl_in_reward", "actor_rollout_ref.actor.use_kl_loss")
    adapters = (f"{ACTOR.model}.{key}" for key in ("lora.rank", "lora_rank", "lora_adapter_path"))
    if any(map(keys.maybe, switches)) and not any(map(keys.maybe, adapters)):
        roles.append(REF)
    elif keys.tree.written_at(path_of(REF.engine)):
        notes.append("no KL term needs a separate reference model, so ref went unchecked")
    is_needed = keys.maybe("critic.enable")
    if is_needed is None:
        is_needed = keys.maybe("algorithm.adv_estimator") == "gae"
    if is_needed and (keys.has(f"{CRITIC.model}.path") or keys.tree.written_at(("critic",))):
        roles.append(CRITIC)
    return roles, notes


def _translate(keys: Keys, role: Role, field: str, value: Any) -> Edits:
    """The keys that give a field this value. None do where verl decides it."""
    if field in ("bf16", "fp16") and value is True:
        field, value = "params_dtype", {"bf16": "bfloat16", "fp16": "float16"}[field]
    in_model = role.key(f"{MODEL_OVERRIDES}.{field}")
    if field in (*GRID, *names.SHARDING, "sequence_parallel"):
        found = [role.key(field), *[in_model] * keys.has(in_model)]
    elif field == "params_dtype":
        found = [role.key("dtype")]
    elif field in _OF_DDP:
        found = [role.key(f"override_ddp_config.{field}")]
    elif field in _OF_OPTIMIZER:
        found = [f"{role.optim}.override_optimizer_config.{field}"] * bool(role.optim)
    elif field in JOB_ONLY or field in (*PRECISION, "seq_length"):
        return _translate_size(keys, role, field, value) if role.model else {}
    else:
        found = [in_model] * (field not in ("megatron_version", "ignored_rules", "mtp_num_layers"))
    # What the reference model takes from the actor is changed at the actor.
    origins = (dotted(keys.tree.origin(path_of(key))) for key in found)
    return {
        origin if role is REF and origin.startswith(ACTOR.engine) else key: value
        for key, origin in zip(found, origins, strict=True)
    }


def _translate_size(keys: Keys, role: Role, field: str, value: Any) -> Edits:
    prompt, samples = keys.maybe(_PROMPT, PositiveInt), keys.maybe(_SAMPLES, PositiveInt, 1)
    is_count = type(value) is int and value > 0
    if field == "seq_length" and role is not SFT:
        return {_RESPONSE: value - prompt} if is_count and prompt and value > prompt else {}
    if field == "global_batch_size":
        return (
            {role.batch: value // samples}
            if is_count and role.batch and not value % samples
            else {}
        )
    key = {
        "seq_length": "data.max_length",
        "micro_batch_size": "" if keys.maybe(role.dynamic) else role.micro_batch,
        "max_tokens_per_gpu": role.tokens,
        "lora_rank": f"{role.model}.lora.rank",
    }.get(field)
    return {key: value} if key else {}


def _read_job(keys: Keys, role: Role, main: Role) -> Reading | None:
    """Fill in the job, and return its model."""
    reading = keys.reading
    reading.name, reading.pin = role.name, Pin("verl", "0.18")
    _read_engine(keys, role)
    _read_model_overrides(keys, role)
    if role is REF or keys.maybe(role.key("forward_only")) is True:
        keys.set("forward_only", True)
    else:
        _read_sharding(keys, role)
    name = None
    if role.model:
        _read_batches(keys, role)
        _read_gpus(keys, role)
        name = keys.model_name(f"{role.model}.path")
        if role.optim:
            _read_optimizer(keys, role)
    is_main = role.model == main.model or name in (None, keys.maybe(f"{main.model}.path"))
    # Only the older bridge builds the model from the edited config.json.
    is_edited = keys.maybe(role.key("vanilla_mbridge")) is True
    edits = f"{role.model}.override_config"
    edits += ".model_config" * keys.has(f"{edits}.model_config")
    model = add_provider(keys, name, edits if is_edited else None, is_main)
    if role is CRITIC:
        keys.set("share_embeddings_and_output_weights", False)
    _find_strays(keys, role)
    return model


def _read_engine(keys: Keys, role: Role) -> None:
    reading, values = keys.reading, keys.reading.values
    keys.section(role.engine)
    for path, field in keys.strays(role.engine, names.ENGINE_KEYS):
        proper = next(iter(keys.translate(field, 1)), None)
        message, hint = f"verl's engine has no key {path[-1]}", proper and f"Move it to {proper}."
        reading.report(NO_ENGINE_KEY, message, keys.tree.written_at(path), [field], hint)
    for field in (*GRID, "sequence_parallel"):
        if field not in reading.spoiled or not keys.place_of(role.key(field)).by_default:
            keys.copy(field, role.key(field))
    for field, value in _ALWAYS.items():
        keys.set(field, value)
    with keys.making("overlap_p2p_comm"):
        stages = keys.get(role.key("virtual_pipeline_model_parallel_size"), quiet=True)
        keys.set("overlap_p2p_comm", stages not in (None, 1))
    with keys.making(*PRECISION):
        dtype = keys.get(role.key("dtype"), Literal["bfloat16", "float16"])
        for field, value in precision_fields(dtype).items():
            keys.set(field, value, role.key("dtype"))
    if keys.maybe(role.key("vanilla_mbridge")) is True:
        keys.set("sequence_parallel", True)
        reading.notes.append("vanilla_mbridge was taken to build the model as Megatron Bridge does")
        del values["moe_router_load_balancing_type"]
    if keys.maybe(role.key("router_replay.mode"), default="disabled") != "disabled":
        keys.set("moe_enable_routing_replay", True, role.key("router_replay.mode"))


def _read_model_overrides(keys: Keys, role: Role) -> None:
    reading, section = keys.reading, role.key(MODEL_OVERRIDES)
    if keys.launch.unread:
        reading.leave_open(_OFTEN_OVERRIDDEN)
        del reading.values["moe_token_dispatcher_type"]
    with keys.making("mtp_num_layers"):
        switch, factor = f"{role.model}.mtp.enable", "mtp_loss_scaling_factor"
        has_mtp = bool(role.model) and role is not REF and keys.get(switch, bool)
        if has_mtp:
            keys.copy(factor, f"{role.model}.mtp.{factor}")
        else:
            keys.set("mtp_num_layers", None)
    dropped = ["mtp_num_layers", factor] * ("mtp_num_layers" in reading.values)
    read_model_fields(keys, section, skipped=[*GRID, *dropped])
    for field in keys.section(section).keys() & {*GRID, *dropped}:
        key = f"{section}.{field}"
        value, location = keys.maybe(key), keys.place_of(key).location
        if field in GRID and value not in (None, size := reading.values.get(field, value)):
            message = f"{MODEL_OVERRIDES} has {field} {value}, but the engine has {size}"
            reading.report(SIZE_IN_TWO_PLACES, message, location, [field])
        elif field in dropped and value and role is not REF:
            message, hint = f"{key} has no effect", f"Set {role.model}.mtp.enable=True."
            reading.report(MISPLACED_SETTING, message, location, [field], hint)
    if keys.maybe(role.key("dynamic_context_parallel")) is True:
        keys.set("calculate_per_token_loss", True)
    if reading.values.get("tensor_model_parallel_size") == 1:
        keys.set("sequence_parallel", False)
    elif "tensor_model_parallel_size" in keys.unknown:
        keys.unknown.add("sequence_parallel")
        reading.leave_open(["sequence_parallel"])


def _read_sharding(keys: Keys, role: Role) -> None:
    for field in names.SHARDING:
        keys.copy(field, role.key(field))
    if keys.reading.values.get("use_megatron_fsdp") is True:
        keys.set("use_distributed_optimizer", True)
        keys.set("overlap_grad_reduce", True)
        keys.set("data_parallel_sharding_strategy", "optim_grads_params")
    for field in _OF_DDP:
        keys.copy(field, role.key(f"override_ddp_config.{field}"), optional=True)


def _read_optimizer(keys: Keys, role: Role) -> None:
    reading, values = keys.reading, keys.reading.values
    keys.copy("optimizer", f"{role.optim}.optimizer")
    is_aware = keys.maybe(f"{role.optim}.use_precision_aware_optimizer") is True
    if values.get("fp16") is True or not is_aware:
        keys.set("use_precision_aware_optimizer", values.get("fp16") is True)
    else:
        for field in names.PRECISION_AWARE:
            keys.copy(field, f"{role.optim}.{field}")
    with keys.making("grad_reduce_in_bf16"):
        is_narrow = is_aware and keys.maybe(f"{role.optim}.main_grads_dtype") in (
            "bf16",
            "bfloat16",
        )
        key = role.key("override_ddp_config.grad_reduce_in_fp32")
        in_bf16 = not keys.get(key, bool, not is_narrow) and values.get("bf16") is True
        keys.set("grad_reduce_in_bf16", in_bf16, key)
    section = f"{role.optim}.override_optimizer_config"
    for field in _OF_OPTIMIZER:
        keys.copy(field, f"{section}.{field}", optional=True)
        if field.endswith("_dtype") and field in values:
            set_field(reading, field, values[field], reading.places[field])
    list(keys.strays(section, _OF_OPTIMIZER))  # for near misses: the optimizer has more keys
    with keys.making("finetuning_type", "lora_rank"):
        rank = keys.get(key := f"{role.model}.lora.rank", NonNegativeInt)
        keys.set("finetuning_type", "lora" if rank else "full")
        if rank:
            keys.set("lora_rank", rank, key)
        elif keys.maybe(idle := f"{role.model}.lora_rank"):
            keys.idle.append((path_of(idle), "lora_rank"))


def _read_batches(keys: Keys, role: Role) -> None:
    if role is SFT:
        keys.copy("seq_length", "data.max_length")
    else:
        with keys.making("seq_length"):
            length = keys.get(_PROMPT, PositiveInt) + keys.get(_RESPONSE, PositiveInt)
            keys.set("seq_length", length, _RESPONSE)
    with keys.making("micro_batch_size", "max_tokens_per_gpu"):
        if keys.get(role.dynamic, bool):
            keys.set("micro_batch_size", 1)
            keys.copy("max_tokens_per_gpu", role.tokens)
        else:
            keys.copy("micro_batch_size", role.micro_batch)
    if role.batch:
        with keys.making("global_batch_size"):
            samples = 1 if role is SFT else keys.get(_SAMPLES, PositiveInt)
            keys.set("global_batch_size", keys.get(role.batch, PositiveInt) * samples, role.batch)


def _read_gpus(keys: Keys, role: Role) -> None:
    command, reading = keys.launch.command, keys.reading
    sizes = ("trainer.nnodes", "trainer.n_gpus_per_node")
    locations = [keys.place_of(key).location for key in sizes]
    if role is SFT and not (command and "_ray" in command.program):
        return  # torchrun starts it
    if command is None and keys.file.path and not any(locations):
        return  # a command line may well add them
    with keys.making():
        quiet = keys.file.env.gpus is not None
        nodes, width = (keys.get(key, PositiveInt, quiet=quiet) for key in sizes)
        reading.gpus = nodes * width
        spelling = f"trainer: {nodes} x {width} GPUs"
        reading.places["gpus"] = Place(next(filter(None, locations), None), spelling)


def _find_strays(keys: Keys, role: Role) -> None:
    sections = [role.model, role.engine.rpartition(".")[0], role.optim]
    if role is ACTOR:
        sections += ["", "trainer", "actor_rollout_ref", "megatron", "actor_rollout_ref.megatron"]
    for section in dict.fromkeys(sections) if role.model and role is not REF else ():
        keys.idle += [
            (path, field)
            for path, field in keys.strays(section)
            if is_unmistakable(field) or field in GRID
        ]


def _add_view(keys: Keys, role: Role, model: Reading | None, first: Reading) -> None:
    reading, command = keys.reading, keys.launch.command
    kinds: dict[str, tuple[str, Any, Any]] = {
        "use_mbridge": (role.key("use_mbridge"), bool, ...),
        "vanilla_mbridge": (role.key("vanilla_mbridge"), bool, ...),
    }
    if role.model:
        kinds |= {
            "dynamic": (role.dynamic, bool, ...),
            "micro_batch": (role.micro_batch, object, ...),
            "mtp": (f"{role.model}.mtp.enable", bool, ...),
        }
    # The fully asynchronous trainer takes its batches from a queue.
    is_queued = keys.has("async_training") or "fully_async" in (command.program if command else "")
    if role in (ACTOR, CRITIC) and not is_queued:
        kinds |= {
            "train_batch_size": ("data.train_batch_size", int, ...),
            "ppo_mini_batch_size": (role.batch, int, ...),
            "samples": (_SAMPLES, int, ...),
        }
    reading.views["verl"] = keys.view(
        kinds,
        role=role,
        is_launch=command is not None,
        has_mtp=model and bool(model.values.get("mtp_num_layers")),
        actor={field: first.values[field] for field in GRID if field in first.values},
    )
