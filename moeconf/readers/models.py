"""Find and read the model that supplies a job's architecture.

A real config.json comes first: in a folder, in the Hugging Face cache or, on request, from the hub.
Only where there is none does the name choose a model: in the project's map, or in the catalogue.
"""

import fnmatch
import os
from collections.abc import Mapping
from typing import Any

from moeconf.config.plain import shorten
from moeconf.readers import hub, huggingface
from moeconf.readers.opening import document_of, mapping_in, read_path
from moeconf.readers.reading import File, ModelSource, Reading
from moeconf.readers.values import Place
from moeconf.rules.files import NOT_A_CONFIG, UNREADABLE
from moeconf.syntax.document import Document
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import STANDARD_INPUT


def read_model(given: Any, beside: File) -> Reading:
    """Read a model that is given as a file, a folder, a hub id, a catalogue name or a mapping."""
    if not isinstance(given, str | os.PathLike):
        return read_source(ModelSource("a mapping", document_of(given)), beside)
    name = os.fspath(given)
    if name == STANDARD_INPUT or _is_a_file(name, beside):
        return read_config_file(name, name, beside)
    file, failed_download = beside._replace(path=None), None
    try:
        if path := find_config(file, name):
            return read_config_file(name, path, file)
    except hub.NotDownloaded as refusal:
        failed_download = refusal
    if (model := match_by_name(name, file)) is None:
        hint = "Give the path of its config.json, a name from `moeconf models`, or --download."
        raise failed_download or Refusal(UNREADABLE, why_not_found(name, file), hint=hint)
    if failed_download:
        model.notes.append(failed_download.diagnostic.message)
    return model


def why_not_found(name: str, file: File) -> str:
    model = f"the model {shorten(name, 200)}"
    if file.loader.is_folder(name):
        return f"{model} is a folder without a config.json, and is not in the catalogue"
    return f"{model} is no local folder, and is in neither the Hugging Face cache nor the catalogue"


def _is_a_file(path: str, file: File) -> bool:
    """A pipe counts as one."""
    return file.loader.exists(path) and not file.loader.is_folder(path)


def find_config(file: File, name: str) -> str | None:
    """The real config.json of a folder or a hub id. Raises `hub.NotDownloaded`."""
    return file.find(name, "config.json") or hub.find_config(file, name)


def read_config_file(name: str, path: str, beside: File) -> Reading:
    source = read_path(path, beside.loader)
    return read_source(ModelSource(name, mapping_in(source), source.path), beside)


def mapped_model(name: str, file: File) -> str | None:
    """What the project's map has for a name: under that very name, or else the first pattern."""
    models = {_plain(key): model for key, model in file.models.items()}
    name = _plain(name)
    matching = (model for key, model in models.items() if fnmatch.fnmatchcase(name, key))
    return models.get(name) or next(matching, None)


def _plain(path: str) -> str:
    return os.path.normpath(path).replace("${", "$").replace("}", "")


def match_by_name(name: str, beside: File) -> Reading | None:
    from moeconf.readers.catalogue import look_up

    mapped = mapped_model(name, beside)
    if mapped and beside.loader.exists(mapped):
        model = read_config_file(name, mapped, beside)
        model.notes.append(f"the project file gives {mapped} for {shorten(name, 200)}")
        return model
    if not (mapped or beside.matches_by_name) or (entry := look_up(mapped or name)) is None:
        return None
    source = ModelSource(name, Document(entry.config), entry=entry.name, unconfirmed=entry.open)
    return read_source(source, beside)


def read_source(source: ModelSource, beside: File, fields: Mapping[str, Any] = {}) -> Reading:
    """`fields` replace those that the model's keys give."""
    document = source.document
    if document is None or not huggingface.recognises(document):
        what = source.path or shorten(source.name)
        message = f"the model, {what}, is no Hugging Face config.json"
        raise Refusal(NOT_A_CONFIG, message, hint="Give a file that has a model_type.")
    depth = {key: beside.overrides[key] for key in ["num_layers"] if key in beside.overrides}
    file = File(document, source.path, beside.env, {**fields, **depth}, beside.loader, cache={})
    model = huggingface.read(file)[0]
    model.model = source
    for field in fields:
        model.places[field] = Place(None, by_default=True)
    for field in source.unconfirmed:
        # A catalogue entry has no lines, so a value that has one is a trainer's override.
        if model.places.get(field, Place(None)).location is None:
            model.values.pop(field, None)
            model.leave_open([field])
    return model
