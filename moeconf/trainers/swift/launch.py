"""Gather the options and the variables of an ms-swift launch, from its command and its YAML."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from moeconf.readers.misplaced import is_unmistakable, report_misplaced
from moeconf.readers.opening import mapping_in
from moeconf.readers.reading import File, ListedVariables, Reading
from moeconf.readers.values import Place
from moeconf.rules.files import NOT_A_CONFIG, UNREADABLE
from moeconf.syntax.commands import Command, Word
from moeconf.syntax.document import Document, Path
from moeconf.syntax.limits import Refusal
from moeconf.trainers.common.settings import Settings
from moeconf.trainers.swift import table
from moeconf.trainers.swift.job import fill
from moeconf.trainers.swift.options import Option, Parsed, options_in_mapping, options_in_words
from moeconf.trainers.swift.stages import STAGES, is_front_end, stage_of
from moeconf.trainers.swift.writing import set_writer

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def read(file: File) -> list[Reading]:
    root = file.document.root
    if table.MEGATRON_ONLY.isdisjoint(root) and not file.document.has_section("train"):
        message = "this file for ms-swift has no Megatron setting, so it is no Megatron job"
        raise Refusal(NOT_A_CONFIG, message, hint="Give a file that `megatron sft` takes.")
    return [_read(file, file.document, None, "rlhf" if "rlhf_type" in root else "sft")]


def read_command(command: Command, file: File) -> list[Reading]:
    stage, words = stage_of(command), command.words[is_front_end(command) :]
    texts = [word.text for word in words]
    named: Word | None = None
    if "--config" in texts[:-1]:
        index = texts.index("--config")
        on_ray = "--use_ray" in texts or "pipeline" in command.program
        named, words = words[index + 1], [] if on_ray else words[:index] + words[index + 2 :]
    elif texts and texts[0].endswith((".yaml", ".yml", ".json")):
        named, words = words[0], words[1:]
    if named and named.unknown:
        words, named = [named._replace(splits=True), *words], None
    document = _open(named, command, file) if named else None
    return [_read(file, document, command._replace(words=words), stage)]


def _open(word: Word, command: Command, file: File) -> Document:
    """The file of options that a command names."""
    name = os.path.join(command.folder or "", word.text)
    if (path := file.find(name) or file.find(os.path.basename(name))) is None:
        hint = "Run moeconf in the folder in which the script is started."
        raise Refusal(UNREADABLE, f"cannot find {word.text}", word.location, hint)
    if (key := (__name__, path)) not in file.cache:
        file.cache[key] = mapping_in(file.loader.read(path))
    document: Document = file.cache[key]
    return document


def _read(
    file: File, document: Document | None, command: Command | None, stage: str | None
) -> Reading:
    document = document or Document({})
    settings = Settings(file._replace(document=document))
    reading, on_ray = settings.reading, document.has_section("train")
    options = [Option(name, [Word(text)], None) for name, text in STAGES[stage or "sft"].items()]
    written = [*options_in_mapping(document)]
    if on_ray:  # it drops nulls, and only warns of keys that it lacks
        written += options_in_mapping(document, "train")
        written = [option for option in written if [w.text for w in option.words] != ["None"]]
    options += written + options_in_words(command.words if command else [])
    parsed = Parsed(settings, options, lenient=on_ray)

    listed = document.root["ENV"] if document.has_section("ENV") else {}
    variables = {str(name): str(value) for name, value in listed.items()}
    variables |= {**(command.variables if command else {}), **(file.env.variables or {})}
    if command and not _is_assigned(_CONNECTIONS, file):  # a bare YAML file cannot tell
        variables.setdefault(_CONNECTIONS, "1")
    reading.variables = ListedVariables(variables)
    if on_ray:
        place = Place(document.location("train", "gpus"), "train.gpus")
        _set_gpus(reading, [document.root["train"].get("gpus")], place)
    else:
        _count_processes(reading, file, command, variables)
    set_writer(reading, document, command, options)
    report_misplaced(reading, document, _is_idle)
    if stage == "export":
        reading.set("forward_only", True)
    return fill(parsed, file)


def _is_idle(path: Path, field: str) -> bool:
    is_read = path == (field,) or path[:-1] in (("train",), ("megatron_extra_kwargs",))
    return not is_read and is_unmistakable(field)


def _count_processes(
    reading: Reading, file: File, command: Command | None, variables: Mapping[str, str]
) -> None:
    """`megatron` hands NPROC_PER_NODE and NNODES to torchrun. A cluster may set either."""
    if command and command.gpus and not command.gpus.unknown:
        _set_gpus(reading, [command.gpus.text], Place(command.gpus.location))
    elif "NNODES" not in variables and _is_assigned("NNODES", file):
        return  # its value is unknown
    elif processes := variables.get("NPROC_PER_NODE"):
        nodes = variables.get("NNODES", "1")
        place = Place(None, f"NNODES {nodes} x NPROC_PER_NODE {processes}")
        _set_gpus(reading, [processes, nodes], place)
    elif "NNODES" not in variables and variables.get("CUDA_VISIBLE_DEVICES", "").isdigit():
        _set_gpus(reading, [1], Place(None))


def _is_assigned(variable: str, file: File) -> bool:
    """A command lists only the variables whose values are known."""
    lines = (line for source in file.loader.sources.values() for line in source.lines())
    return any(f"{variable}=" in line.partition("#")[0] for line in lines)


def _set_gpus(reading: Reading, factors: list[Any], place: Place) -> None:
    if all(re.fullmatch("[1-9][0-9]{0,6}", str(factor)) for factor in factors):
        reading.gpus, reading.places["gpus"] = math.prod(map(int, factors)), place
