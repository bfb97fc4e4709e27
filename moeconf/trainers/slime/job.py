"""What slime sets before and after Megatron's own checks of the flags."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from moeconf.config.subject import Unknown
from moeconf.flags.table import FlagTable
from moeconf.gaps import Gap, Missing
from moeconf.model import rollout
from moeconf.model.own_layers import PACKED, REPLACED, LayerPart, Packing
from moeconf.model.trainer_stack import OWN_MTP_RECOMPUTE
from moeconf.readers.megatron import read_flags
from moeconf.readers.megatron.words import Use, uses_in_words
from moeconf.readers.opening import mapping_in
from moeconf.readers.reading import File, ListedVariables, Pin, Reading
from moeconf.readers.resuming import Checkpoint
from moeconf.readers.values import FIELDS, Place
from moeconf.releases import release
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.commands import Command, inputs_among
from moeconf.syntax.limits import OtherEngine
from moeconf.trainers.common.settings import find_architecture, has_a_known_name
from moeconf.trainers.common.versions import Distribution
from moeconf.trainers.slime.engine import engine_of
from moeconf.trainers.slime.flags import OwnFlags, flag_for
from moeconf.trainers.slime.resuming import checkpoint_of, reference_of, with_own_length
from moeconf.trainers.slime.rules import NO_EFFECT
from moeconf.trainers.slime.table import READ, megatron_defaults
from moeconf.trainers.slime.unknown import is_passed_over, report_unknown_flags
from moeconf.trainers.slime.view import SlimeJob, SlimeView
from moeconf.trainers.slime.writing import set_writer

if TYPE_CHECKING:
    from moeconf.model.phases import Run

_PIN = Pin("slime", "0.16")
_SLIME = Distribution("slime", "moeconf.trainers.slime", oldest="0.3")
_NAME_FILES = ("--custom-config-path", "--megatron-config-path")
_DISPATCHER = "moe_token_dispatcher_type"
_REPLACED_BY_PLUGIN: dict[str, tuple[LayerPart, ...]] = {
    "slime_plugins.models.glm4": ("norms",),
    "slime_plugins.models.glm5.glm5": ("attention",),
    "slime_plugins.models.minimax_m2": ("attention",),
    "slime_plugins.models.qwen3_5": ("linear attention",),
    "slime_plugins.models.qwen3_next": ("linear attention",),
}
"""slime's own layer specs start from Megatron's, and put in these parts."""


def read_job(command: Command, file: File) -> Reading:
    reading, table = Reading(), release(file.version or _PIN.version).flags
    reading.pin = _PIN
    _SLIME.note_version(file, reading)
    reading.variables = ListedVariables({**command.variables, **(file.env.variables or {})})
    uses = uses_in_words(command.words, table)
    given = {use.name: use for use in uses}
    _refuse_other_back_ends(given)
    own = OwnFlags(uses, reading)
    report_unknown_flags(uses, table, reading)
    if "--fp16" in given:
        uses = [use for use in uses if use.name != "--bf16"]

    own.override({key: v for key, v in file.overrides.items() if flag_for(key) in _NAME_FILES})
    from_files, of_critic = _settings_in_files(own, reading, command, file, table)
    for key, (value, place) in from_files.items():
        own.set(key, value, place)
    overrides = own.override(file.overrides)
    reading.gaps += own.gaps()

    # The flags are the architecture. A config.json stands in only where there are none.
    model = model_of(own, reading, file)
    of_megatron = {key: value for key, (value, _) in from_files.items() if not flag_for(key)}
    file = file._replace(
        model=None if "--num-layers" in given else model, overrides=of_megatron | overrides
    )
    read_flags(
        (use for use in uses if not _is_overridden_on_purpose(use, given[use.name])),
        file,
        reading,
        defaults=_defaults(given, own),
        is_own=lambda name: is_passed_over(name, table.minor),
    )
    for key, (value, place) in from_files.items():
        if key in FIELDS and reading.values.get(key) == value:
            reading.places[key] = place
    _count_gpus(reading, own, file)
    set_writer(reading, uses, from_files, own.overridden)
    reference = reference_of(reading.views["flags"], given)
    program = os.path.basename(command.program)
    add_slimes_part(reading, own, given, file, model, program, of_critic, reference)
    return reading


def add_slimes_part(
    reading: Reading,
    own: OwnFlags,
    given: dict[str, Use],
    file: File,
    model: Reading | None,
    program: str = "",
    of_critic: Mapping[str, Any] = {},
    reference: Checkpoint | None = None,
) -> None:
    """To a job whose flags have been read as Megatron reads them."""
    sizes = own.get("rollout_batch_size", "n_samples_per_prompt")
    samples = sizes[0] * sizes[1] if sizes else None
    resumed = reading.checkpoint and with_own_length(reading.checkpoint, given, samples)
    reading.checkpoint = checkpoint_of(resumed, reference)
    _after_validation(reading, own, given, file)
    locations = {name: place.location for name, place in own.places.items()}
    plugin = _plugin(given)
    beside_flags: dict[str, Any] = {"program": program, "plugin": plugin}
    if model:
        beside_flags["checkpoint"] = model.values
    slime = reading.views[SlimeView.scope] = SlimeView(own.values | beside_flags, locations)

    if model and plugin.endswith("_vl"):
        reading.tower_parameters = model.tower_parameters
    job = SlimeJob(
        slime,
        fields=reading.values,
        locations=locations,
        flags=given.keys() | {f"--{str(key).replace('_', '-')}" for key in file.overrides},
        critic=of_critic,
        precision=model.stored_precision if model else None,
        checkpoint_name=own.values.get("hf_checkpoint") or own.partly_known.get("hf_checkpoint"),
        seq_length=file.overrides.get("seq_length"),
        variables=ListedVariables() if reading.variables is None else reading.variables,
    )
    with contextlib.suppress(Unknown):
        if engine := engine_of(job, for_layout=True):
            reading.views[rollout.SCOPE] = engine
    reading.phases = functools.partial(_phases, job)


def _phases(job: SlimeJob) -> "Run":
    from moeconf.trainers.slime.phases import declare

    return declare(job)


def _plugin(given: dict[str, Use]) -> str:
    """The module that --spec names."""
    return next(iter(given["--spec"].words or ()), "") if "--spec" in given else ""


def _refuse_other_back_ends(given: dict[str, Use]) -> None:
    use = given.get("--train-backend")
    if use is None or use.words != ["fsdp"]:
        use = given.get("--debug-rollout-only")
    if use is not None:
        message = f"with {use}, slime starts no Megatron job"
        raise OtherEngine(NOT_A_CONFIG, message, use.location, "Give a script that trains with it.")


def _is_overridden_on_purpose(use: Use, last: Use) -> bool:
    """A launch script repeats a flag of the model file that it sources, to change it."""
    paths = {each.location.path if each.location else None for each in (use, last)}
    return bool(use.name) and len(paths) > 1


def _defaults(given: dict[str, Use], own: OwnFlags) -> dict[str, Any]:
    defaults = megatron_defaults()
    if "--fp16" in given:
        defaults["bf16"] = False
    defaults["max_position_embeddings"] = 2**31  # it follows the sequence length
    defaults["tokenizer_model"] = own.values.get("hf_checkpoint") or ""
    if sizes := own.get("rollout_batch_size", "n_samples_per_prompt", "num_steps_per_rollout"):
        prompts, samples, steps = sizes
        defaults["global_batch_size"] = prompts * samples // steps
    return defaults


def model_of(own: OwnFlags, reading: Reading, file: File) -> Reading | None:
    """The model that the flags are compared with. A note says why there is none."""
    name = own.values.get("hf_checkpoint")
    text = own.partly_known.get("hf_checkpoint", "")
    if name is None and has_a_known_name(text, file):
        name = text
    model = find_architecture(reading, file, name)
    if model is None and name is not None:
        reading.notes[-1] += ", so the flags were not compared with it"
    return model


def _settings_in_files(
    own: OwnFlags, reading: Reading, command: Command, file: File, table: FlagTable
) -> tuple[dict[str, tuple[Any, Place]], dict[str, Any]]:
    """The entries of the two YAML files that replace the flags, and the critic's own fields."""
    settings, of_critic = {}, {}
    for option in ("custom_config_path", "megatron_config_path"):
        if not (name := own.values.get(option)):
            continue
        if (path := file.find(os.path.join(command.folder or "", name))) is None:
            reading.gaps.append(Gap(Missing.SETTINGS_FILE, name))
            continue
        document = mapping_in(file.loader.read(path))
        section = document.root
        if option == "megatron_config_path":
            by_role = _overrides_by_role(section.get("megatron"))
            section = by_role.get("actor", {})
            if critic := by_role.get("critic"):
                of_critic = {key: value for key, value in critic.items() if key in FIELDS}
                reading.notes.append(
                    "the critic's overrides in --megatron-config-path went unchecked"
                )
        for key, entry in document.entries.get(id(section), {}).items():
            is_megatrons = key in table.defaults and (key in FIELDS or table.names_of(key))
            if is_megatrons or key in READ.values():
                settings[key] = (section[key], Place(entry.location))
    return settings, of_critic


def _overrides_by_role(roles: Any) -> dict[str, dict[Any, Any]]:
    entries = [role for role in roles if isinstance(role, dict)] if isinstance(roles, list) else []
    found = {str(role.get("role")): role.get("overrides") or role.get("args") for role in entries}
    return {role: overrides for role, overrides in found.items() if isinstance(overrides, dict)}


def _after_validation(reading: Reading, own: OwnFlags, given: dict[str, Use], file: File) -> None:
    def settle(field: str, value: Any, place: Place | None = None) -> None:
        if field not in file.overrides:
            reading.set(field, value, place or Place(None, by_default=True))

    settle("variable_seq_lengths", True)
    if given.keys() & {"--spec", "--custom-model-provider-path"}:
        settle("custom_layer_spec", True)
    plugin = _plugin(given)
    if plugin in _REPLACED_BY_PLUGIN and "--custom-model-provider-path" not in given:
        reading.views[REPLACED] = _REPLACED_BY_PLUGIN[plugin]
    reading.views[PACKED] = Packing()
    reading.views[OWN_MTP_RECOMPUTE] = True
    settle("use_distributed_optimizer", True)
    _replace_allgather(reading, given.get("--moe-token-dispatcher-type"))

    if own.get("use_dynamic_batch_size", "max_tokens_per_gpu"):
        tokens = "max_tokens_per_gpu"
        settle(tokens, own.values[tokens], own.places[tokens])
    if "--seq-length" not in given:
        if longest := _longest_sample(own):
            settle("seq_length", *longest)
        elif own.causes("rollout_max_"):
            reading.values.pop("seq_length", None)
            reading.leave_open(["seq_length"])
    if own.get("lora_rank"):
        settle("lora_rank", own.values["lora_rank"], own.places["lora_rank"])
        settle("finetuning_type", "lora")
        if own.get("lora_dropout"):
            settle("lora_dropout", own.values["lora_dropout"], own.places["lora_dropout"])
    else:
        settle("finetuning_type", own.trained_weights)


def _replace_allgather(reading: Reading, use: Use | None) -> None:
    if _DISPATCHER in reading.open and _DISPATCHER not in reading.values:
        reading.open[_DISPATCHER] = "alltoall"
        return
    dispatcher = reading.values.get(_DISPATCHER, "allgather")
    if dispatcher != "allgather" or _DISPATCHER in reading.spoiled:
        return
    if use:
        message = "slime replaces the allgather dispatcher with alltoall"
        reading.report(NO_EFFECT, message, use.location, [_DISPATCHER])
    reading.set(_DISPATCHER, "alltoall", Place(None, by_default=True))


def _longest_sample(own: OwnFlags) -> tuple[int, Place] | None:
    """Megatron's sequence length is a placeholder to slime. The rollouts' limits are the truth."""
    for names in (
        ["rollout_max_context_len"],
        ["rollout_max_response_len", "rollout_max_prompt_len"],
        ["rollout_max_response_len"],
    ):
        if lengths := own.get(*names):
            return sum(lengths), own.places[names[0]]
    return None


def _count_gpus(reading: Reading, own: OwnFlags, file: File) -> None:
    if sizes := own.get("actor_num_nodes", "actor_num_gpus_per_node"):
        places = [place for name, place in own.places.items() if name.startswith("actor_")]
        spelling = ", ".join(str(place.spelling) for place in places)
        reading.gpus = math.prod(sizes)
        reading.places["gpus"] = Place(None, spelling or None)
    elif file.env.gpus is None and (causes := own.causes("actor_")):
        reading.gaps.append(Gap(Missing.GPU_COUNT, "", inputs_among(causes)))
