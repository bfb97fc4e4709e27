"""Megatron's command line, as `MODEL_ARGS` YAML or as plain text.

words.py splits it, parsing.py fills the `Arguments`, fields.py turns those into config fields, and
moeconf/rules/command_line holds the checks that Megatron makes on the way.
"""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from moeconf.config.subject import Unknown
from moeconf.formats.limits import Refusal
from moeconf.formats.megatron import words
from moeconf.formats.megatron.arguments import Arguments
from moeconf.formats.megatron.fields import COMPUTED
from moeconf.formats.megatron.flags import DEFAULTS, FLAGS, RENAMED, dest_of, names_of, spell
from moeconf.formats.megatron.parsing import Parser
from moeconf.formats.reading import (
    FIELDS,
    LATENT_FIELDS,
    PRECISION,
    Job,
    ListedVariables,
    Place,
    Reading,
)
from moeconf.formats.source import Source
from moeconf.formats.spelling import as_override
from moeconf.formats.trainers import ADAM_MEMORY_FLOOR, ARCHITECTURE
from moeconf.rules.command_line import CHECKS
from moeconf.rules.command_line import parser as rules
from moeconf.rules.files import NOT_A_CONFIG

# No verdict depends on these, so they keep their default where their flag cannot be read.
_INCIDENTAL = ("inference_sampling_seed", "config_logger_dir")
_SMALLER_OPTIMIZER_STATE = (
    "use_torch_fsdp2",
    "use_megatron_fsdp",
    "optimizer_cpu_offload",
    "use_precision_aware_optimizer",
    "optimizer",
    "skip_train",
    "freeze_all_layers",
)
_UNPADDED_VOCABULARY = "PAR506"  # the command line pads --vocab-size by itself
_ONLY_IN_TRAINING = ("MOE505", "MOE508")
_FLAG = re.compile(r"--[\w-]+")
_NOT_OPENED = {
    "heterogeneous_layers_config_path": "the layers of --heterogeneous-layers-config-path",
    "te_precision_config_file": "the recipe of --te-precision-config-file",
}


def read(job: Job) -> Reading:
    reading = Reading()
    reading.spell = spell
    reading.inapplicable.add(_UNPADDED_VOCABULARY)
    uses, listed = _flags_and_variables(job, reading)
    reading.variables = ListedVariables({**listed, **(job.env.variables or {})})
    arguments = Arguments(dataclasses.replace(job.env, variables=reading.variables))

    parser = Parser(arguments, reading)
    parser.take_flags(uses)
    overrides = parser.take_overrides(job.overrides)
    if job.model:
        parser.take_model(job.model)
    _note_other_sources(arguments, reading, has_model=job.model is not None)
    if not _trains(job, arguments):
        reading.inapplicable.update(_ONLY_IN_TRAINING)
    refused = parser.check_types()

    needed = _set_fields(arguments, reading, refused)
    reading.override(overrides)
    _prefer_model_to_defaults(reading, job.model)
    consulted = _run_checks(arguments, reading, parser)
    _report_unreadable(parser, needed, consulted)
    return reading


def _flags_and_variables(job: Job, reading: Reading) -> tuple[Iterable[words.Use], dict[str, str]]:
    document, root = job.document, job.document.root
    listed: dict[str, str] = {}
    expand = words.Expander(
        lambda name: listed.get(name) if (value := job.variable(name)) is None else value
    )
    if isinstance(root, Source):
        return words.uses_in_text(root, expand), listed
    block, variables = root.get("MODEL_ARGS", root), root.get("ENV_VARS") or {}
    for key, section in (("MODEL_ARGS", block), ("ENV_VARS", variables)):
        if not isinstance(section, dict):
            hint = "Write one `NAME: value` a line below it, indented."
            raise Refusal(NOT_A_CONFIG, f"{key} is no mapping", document.location(key), hint)
    for name, value in variables.items():
        text = words.as_text(value, document.entry("ENV_VARS", name))
        text = expand(text, document.location("ENV_VARS", name))
        if not words.unset_variables([text]):
            listed[str(name)] = text
    if later := [str(key) for key in root if str(key).startswith("MODEL_ARGS_")]:
        reading.notes.append(f"only MODEL_ARGS was checked, not {', '.join(later[:10])}")
    if block is not root:
        for key in root:
            if str(key).startswith("--"):
                message = f"{key} stands outside MODEL_ARGS, so it never reaches Megatron"
                reading.report(rules.STRAY_FLAG, message, document.location(key), [key])
    return words.uses_in_mapping(document, block, expand), listed


def _trains(job: Job, arguments: Arguments) -> bool:
    """Megatron-LM's own tests mark with MODE the files that go to an inference script."""
    root = job.document.root
    serves = isinstance(root, dict) and root.get("MODE") == "inference"
    return not (serves or arguments.values.get("skip_train"))


def _note_other_sources(arguments: Arguments, reading: Reading, has_model: bool) -> None:
    """Deal with the flags that point Megatron to settings in other files."""
    written = arguments.written
    if "yaml_cfg" in written:
        message = "--yaml-cfg replaces the whole command line with a file that is not read"
        raise Refusal(NOT_A_CONFIG, message, written["yaml_cfg"].location, "Use flags instead.")
    reading.notes += [
        f"{what} went unchecked" for dest, what in _NOT_OPENED.items() if dest in written
    ]
    if "use_checkpoint_args" in written and not has_model:
        reading.notes.append("--use-checkpoint-args takes the architecture from the checkpoint")
        reading.open |= ARCHITECTURE
        from_checkpoint = {"max_position_embeddings", "position_embedding_type", "swiglu"}
        for dest in (
            from_checkpoint.union(filter(None, map(dest_of, ARCHITECTURE))) - written.keys()
        ):
            arguments.values.pop(dest, None)
    if any(arguments.values.get(dest) != DEFAULTS[dest] for dest in _SMALLER_OPTIMIZER_STATE):
        reading.inapplicable.add(ADAM_MEMORY_FLOOR)


def _set_fields(arguments: Arguments, reading: Reading, refused: dict[str, Any]) -> set[str]:
    """Work out each field. Return the destinations that some field could not do without."""
    needed = set()
    for name in _fields_in_use(arguments):
        dest, compute = dest_of(name), COMPUTED.get(name)
        arguments.reads = {dest: None} if dest else {}
        try:
            value = compute(arguments) if compute else getattr(arguments, dest or name)
        except Unknown as unknown:
            if name in _INCIDENTAL and name not in refused:
                continue
            if name not in refused:
                needed.add(unknown.name)
                (reading.open or reading.spoiled).add(name)
                continue
            value = None
        value = refused.get(name, value)
        _set_field(reading, arguments, name, value)
    return needed


def _set_field(reading: Reading, arguments: Arguments, name: str, value: Any) -> None:
    field = FIELDS[name]
    sources = [arguments.written[dest] for dest in arguments.reads if dest in arguments.written]
    if value is None and field.required:
        reading.places[name] = Place(None, names_of(name)[0])
    elif sources and name != "hash_moe_vocab_size":  # which merely echoes --vocab-size
        reading.set(name, value, Place(*sources[0]))
    # The default of normalization depends on the class, and the command line's does not.
    elif value != field.default or name == "normalization":
        reading.set(name, value, Place(None, f"by default {as_override(name, value)}"))
        reading.implied.add(name)


def _fields_in_use(arguments: Arguments) -> list[str]:
    """The fields that flags reach. Only a model with latent attention is given the MLA ones."""
    try:
        left_out = () if arguments.latent_attention else LATENT_FIELDS
    except Unknown:
        left_out = LATENT_FIELDS
    return [name for name in FIELDS if (dest_of(name) or name in COMPUTED) and name not in left_out]


def _prefer_model_to_defaults(reading: Reading, model: Reading | None) -> None:
    if model is None:
        return
    for name in (model.values.keys() & reading.implied) - PRECISION:
        del reading.values[name]
    reading.fill_from(model)


def _run_checks(arguments: Arguments, reading: Reading, parser: Parser) -> set[str]:
    """Run the command line's own rules. Return the destinations that they could not read."""
    consulted = set()
    for check in CHECKS:
        arguments.reads = {}
        try:
            for problem in check.run(arguments):
                named = [FLAGS[name].dest for name in _FLAG.findall(problem) if name in FLAGS]
                involved = dict.fromkeys([*named, *reversed(arguments.reads)])
                given = [dest for dest in involved if dest in arguments.written]
                places = [arguments.written[dest].location for dest in given]
                fields = [RENAMED.get(dest, dest) for dest in given or arguments.reads]
                location = next(filter(None, places), None)
                reading.report(check.rule, problem, location, fields, fix=check.rule.fix)
                reading.inapplicable.update(check.covers)
        except Unknown as unknown:
            cause = unknown.name
            consulted.add(cause)
            if cause in parser.unset:
                cause = f"variable {words.unset_variables(parser.unset[cause].words or [])[0]}"
            if cause in ("gpus", "device") or cause.startswith(("variable ", "version of ")):
                reading.unchecked.setdefault(cause, []).append(check.rule.code)
    return consulted


def _report_unreadable(parser: Parser, needed: set[str], consulted: set[str]) -> None:
    reading = parser.reading
    waiting: dict[str, list[str]] = {}
    for dest, use in parser.unset.items():
        # A variable past the last word that a flag takes would expand to further flags.
        if dest in needed or words.has_surplus(use):
            for name in words.unset_variables(use.words or [])[:1]:
                waiting.setdefault(name, []).append(dest)
    for name, dests in waiting.items():
        use = parser.unset[dests[0]]
        message = f"the variable {name} is not set, and {use.name} needs its value"
        fields = [RENAMED.get(dest, dest) for dest in dests]
        hint = f"Give it with --var {name}=VALUE, or export it."
        reading.report(rules.UNSET_VARIABLE, message, use.location, fields, hint)
    for dest, (use, error) in parser.bad.items():
        matters = dest in needed | consulted or words.has_surplus(use)
        rule = rules.BAD_VALUE if matters else rules.BAD_VALUE_ELSEWHERE
        reading.report(
            rule, f"{use.name} {error}", use.location, [RENAMED.get(dest, dest)], error.hint
        )
