"""Megatron's command line, as `MODEL_ARGS` YAML or as the words of a launch.

words.py groups it, and parsing.py fills the `Arguments`, from which the fields are worked out.
fitting.py chooses the release, and unknown.py deals with the flags that it lacks. Both may ask
checkout.py about the code beside the script.
A reader that comes upon flags elsewhere calls `words.uses_in_words` and then `read_flags`.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from moeconf.classes import MoEConfig
from moeconf.config.catalog import ARCHITECTURE, JOB_SETTINGS, Field
from moeconf.config.plain import shorten
from moeconf.config.subject import Unknown
from moeconf.config.versions import early_version, is_known
from moeconf.diagnostics import Edit
from moeconf.flags.arguments import Arguments
from moeconf.flags.fields import computed
from moeconf.flags.table import FlagTable
from moeconf.gaps import Gap, Missing
from moeconf.readers.changes import Change
from moeconf.readers.megatron import comparison, launch, words
from moeconf.readers.megatron.checkout import LaunchedCode
from moeconf.readers.megatron.fitting import choose_release
from moeconf.readers.megatron.parsing import Parser
from moeconf.readers.megatron.unknown import UnknownFlags
from moeconf.readers.reading import File, ListedVariables, Reading
from moeconf.readers.resuming import checkpoint_of_flags, source_of_arguments
from moeconf.readers.spelling import as_override
from moeconf.readers.values import LATENT_FIELDS, PRECISION, Place
from moeconf.releases import release
from moeconf.rules.command_line import parser as rules
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.syntax.limits import Refusal

# No verdict depends on these, so they keep their default where their flag cannot be read.
_INCIDENTAL = ("inference_sampling_seed", "config_logger_dir")
_OPTIONAL = JOB_SETTINGS | {"rotary_base", "rotary_percent"}
_NOT_OPENED = {
    "heterogeneous_layers_config_path": "the layers of --heterogeneous-layers-config-path",
    "te_precision_config_file": "the recipe of --te-precision-config-file",
}

_UsesByTable = Callable[[FlagTable], Iterable[words.Use]]


def recognises(document: Document) -> bool:
    root = document.root
    if "MODEL_ARGS" in root:
        return True
    return bool(root) and all(str(key).startswith("--") for key in root)


def read(file: File) -> list[Reading]:
    reading, code = Reading(), LaunchedCode.of(file)
    uses_by, listed = _flags_and_variables(file, reading)
    uses = _uses_in_the_release(uses_by, file, code, reading)
    reading.variables = ListedVariables({**listed, **(file.env.variables or {})})
    # Megatron-LM's own tests mark with MODE the files that go to an inference script.
    inference = isinstance(root := file.document.root, dict) and root.get("MODE") == "inference"
    settings = {"forward_only": True} if inference else {}
    return [read_flags(uses, file, reading, code=code, settings=settings)]


def runs(command: Command) -> bool:
    return launch.is_megatron(command)


def read_command(command: Command, file: File) -> list[Reading]:
    reading, code = Reading(), LaunchedCode.of(file, command)
    reading.variables = ListedVariables({**(file.env.variables or {}), **command.variables})
    uses_by = functools.partial(words.uses_in_words, launch.words_of(command))
    uses = _uses_in_the_release(uses_by, file, code, reading)
    program = launch.program_of(command, uses)
    settings = {}
    if program.is_a_tool and "forward_only" not in file.overrides:
        settings["forward_only"] = True
        reading.notes.append(
            f"{program.name} gets no learning rate or run length, so it was taken not to train; "
            "--set forward_only=false says otherwise"
        )
    return [read_flags(uses, file, reading, code=code, program=program, settings=settings)]


def _version_of(reading: Reading, file: File) -> Any:
    found = reading.pin or reading.release
    return file.version or (found and found.version)


def _uses_in_the_release(
    uses_by: _UsesByTable, file: File, code: LaunchedCode, reading: Reading
) -> list[words.Use]:
    """Choose the release. Which words belong to a flag depends on it."""
    uses = list(uses_by(file.release.flags))
    choose_release(uses, file, code, reading)
    return list(uses_by(release(reading.release.version).flags)) if reading.release else uses


def read_flags(
    uses: Iterable[words.Use],
    file: File,
    reading: Reading | None = None,
    *,
    defaults: Mapping[str, Any] = {},
    is_own: Callable[[str], bool] = lambda name: False,
    settings: Mapping[str, Any] = {},
    code: LaunchedCode | None = None,
    program: launch.Program = launch.PRETRAIN,
    unknown: Mapping[str, Gap] = {},
) -> Reading:
    """The job that some flags describe, with the overrides and the model of `file`.

    `reading` may come with findings, the variables of the job, and a trainer's pin. `defaults`
    replaces the parser's, by destination. `is_own` picks out the flags that the training script
    adds, which are passed over. `settings` are fields that it sets after parsing. `code` may
    declare further flags. `unknown` are destinations whose values could not be read.
    """
    reading = reading or Reading()
    reading.may_be_patched = True
    target = release(version := _version_of(reading, file))
    if reading.variables is None:
        reading.variables = ListedVariables(file.env.variables or {})
    env = dataclasses.replace(file.env, variables=reading.variables)
    arguments = Arguments(target.flags, env, defaults)
    arguments.release_is_known = _is_named_and_modelled(reading, file)
    reading.views["flags"], uses = arguments, list(uses)
    reading.write = functools.partial(_changes, arguments, uses, file.document)

    parser = Parser(arguments, reading, file.shared_words)
    parser.take_unknown(unknown)
    parser.take_flags(uses, is_own)
    overrides = parser.take_overrides(file.overrides)
    is_restored = _restore_saved_arguments(arguments, file)
    fields = target.catalog(MoEConfig).fields
    code = code or LaunchedCode(file._replace(path=None), None)
    UnknownFlags(parser, early_version(version), code, program).settle(fields)
    compared = file.model if comparison.states_a_model(arguments, parser.unsettled) else None
    if file.model and not compared:
        parser.take_model(file.model)
    _note_other_sources(arguments, reading, has_model=is_restored or file.model is not None)
    _set_fields(parser, fields)
    reading.checkpoint = checkpoint_of_flags(arguments)
    for name, value in settings.items():
        reading.set(name, value)
    reading.override(overrides)
    if compared:
        comparison.compare(reading, compared, fields)
    else:
        _prefer_model_to_defaults(reading, file.model)
    return reading


def _restore_saved_arguments(arguments: Arguments, file: File) -> bool:
    saved = file.saved_arguments.get(source_of_arguments(arguments.values))
    if not (saved and "use_checkpoint_args" in arguments.written):
        return False
    from moeconf.readers.megatron.restoring import restore

    restore(arguments, saved)
    return True


def _is_named_and_modelled(reading: Reading, file: File) -> bool:
    if file.version is None:
        return reading.pin is not None
    try:
        return is_known(file.version)
    except ValueError:  # the type check reports it
        return False


def _changes(
    arguments: Arguments, uses: list[words.Use], document: Document, edit: Edit
) -> list[Change]:
    from moeconf.readers.megatron import writing

    changes = writing.flag_changes(edit, arguments, uses)
    return writing.as_keys(changes, document) if isinstance(document.root, dict) else changes


def _flags_and_variables(file: File, reading: Reading) -> tuple[_UsesByTable, dict[str, str]]:
    document, root = file.document, file.document.root
    listed: dict[str, str] = {}
    expand = words.Expander(
        lambda name: listed.get(name) if (value := file.variable(name)) is None else value
    )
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
    if block is not root:
        for key in root:
            entry = document.entry(key)
            is_merged = entry is not None and entry.anchor in document.aliased
            if not is_merged and _holds_other_flags(root[key], block):
                reading.gaps.append(Gap(Missing.OTHER_BLOCK, shorten(str(key))))
            if str(key).startswith("--"):
                message = f"{key} stands outside MODEL_ARGS, so it never reaches Megatron"
                reading.report(rules.STRAY_FLAG, message, document.location(key), [key])
    return functools.partial(words.uses_in_mapping, document, block, expand), listed


def _holds_other_flags(section: Any, block: dict[Any, Any]) -> bool:
    flags = [key for key in section if str(key).startswith("--")] if type(section) is dict else []
    return any(flag not in block or block[flag] != section[flag] for flag in flags)


def _note_other_sources(arguments: Arguments, reading: Reading, has_model: bool) -> None:
    """Deal with the flags that point Megatron to settings in other files."""
    written = arguments.written
    if "yaml_cfg" in written:
        message = "--yaml-cfg replaces the whole command line with a file that is not read"
        raise Refusal(NOT_A_CONFIG, message, written["yaml_cfg"].location, "Use flags instead.")
    reading.notes += [
        f"{what} went unchecked" for dest, what in _NOT_OPENED.items() if dest in written
    ]
    if spec := written.get("spec"):
        reading.notes.append(
            f"{spec.spelling} builds the layers, so they and the counts may differ"
        )
        module = " ".join(arguments.values.get("spec") or ())
        if module != "local" and not module.startswith("megatron."):
            reading.set("custom_layer_spec", True, Place(*spec))
    if "use_checkpoint_args" in written and not has_model:
        reading.notes.append("--use-checkpoint-args takes the architecture from the checkpoint")
        reading.leave_open(ARCHITECTURE)
        from_checkpoint = {"max_position_embeddings", "position_embedding_type", "swiglu"}
        from_checkpoint.update(filter(None, map(arguments.table.dest_of, ARCHITECTURE)))
        for dest in from_checkpoint - written.keys():
            arguments.values.pop(dest, None)


def _set_fields(parser: Parser, fields: dict[str, Field]) -> None:
    arguments, reading, refused = parser.arguments, parser.reading, parser.check_types()
    from_checkpoint = bool(reading.open)
    formulas, left_out = computed(arguments.table), _fields_left_out(arguments)
    for name, field in fields.items():
        dest, compute = arguments.table.dest_of(name), formulas.get(name)
        if name in left_out or not (dest or compute):
            continue
        arguments.reads = {dest: None} if dest else {}
        try:
            value = compute(arguments) if compute else getattr(arguments, dest or name)
        except Unknown as unknown:
            value = None
            if name not in refused:
                if unknown.name in parser.unsettled and name not in _INCIDENTAL:
                    reading.leave_open([name])
                    gap = parser.unsettled[unknown.name]
                    if gap and gap not in reading.gaps:
                        reading.gaps.append(gap)
                elif name in _OPTIONAL:
                    reading.leave_open([name])
                elif name not in _INCIDENTAL:
                    arguments.needed.add(unknown.name)
                    if from_checkpoint:
                        reading.leave_open([name])
                    else:
                        reading.spoil(name)
                continue
        _set_field(reading, arguments, field, refused.get(name, value))


def _set_field(reading: Reading, arguments: Arguments, field: Field, value: Any) -> None:
    name = field.name
    sources = [arguments.written[dest] for dest in arguments.reads if dest in arguments.written]
    if value is None and field.required and reading.evidence:
        reading.leave_open([name])  # a fork's own flags may give the model
    elif value is None and field.required:
        reading.places[name] = Place(None, arguments.table.names_of(name)[0])
    elif sources and name != "hash_moe_vocab_size":  # which merely echoes --vocab-size
        reading.set(name, value, Place(*sources[0]))
    # The default of normalization depends on the class, and the command line's does not.
    elif value != field.default or name == "normalization":
        reading.set(name, value, Place(None, f"by default {as_override(name, value)}", True))


def _fields_left_out(arguments: Arguments) -> Container[str]:
    """Only a model with latent attention is given the MLA fields."""
    try:
        return () if arguments.latent_attention else LATENT_FIELDS
    except Unknown:
        return LATENT_FIELDS


def _prefer_model_to_defaults(reading: Reading, model: Reading | None) -> None:
    if model is None:
        return
    for name in (model.values.keys() & reading.defaulted()) - PRECISION:
        del reading.values[name]
    reading.fill_from(model)
