"""Tell what kind of thing a path holds, or a Python caller passes."""

import argparse
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moeconf.environment import Environment
from moeconf.jobs.foreign import of_python, of_toml
from moeconf.jobs.mappings import refuse_if_foreign
from moeconf.readers.opening import document_of, mapping_in, read_path
from moeconf.readers.reading import File
from moeconf.syntax.commands import (
    SCRIPT_SUFFIXES,
    has_command_line,
    is_mapping,
    is_pasted,
    is_script,
)
from moeconf.syntax.document import Document
from moeconf.syntax.limits import MAX_BYTES, Refusal, Unrelated
from moeconf.syntax.loader import Loader
from moeconf.syntax.parsing import parse_yaml
from moeconf.syntax.source import LogText, Source
from moeconf.trainers import executables, trainers

if TYPE_CHECKING:
    from moeconf.jobs.logs import Log

_PYTHON_SUFFIXES = (".py", ".ipynb")
_PYTHON_SHEBANG = r"#![^\n]*\bpython"
_PYTHON_START = r"\"{3}|'{3}|(import|def) [\w.]|from [\w.]+ import "
_NO_LOGS = (".yaml", ".yml", ".json", ".toml", *_PYTHON_SUFFIXES, *SCRIPT_SUFFIXES)
_TABLE_ROW = rb"(?m)^[^#\n]{0,120}?_\w{1,60}+ \.{4,}+ "


def open_file(
    given: Any,
    env: Environment,
    overrides: Mapping[str, Any],
    loader: Loader,
    model: Any = None,
    script_args: Sequence[str] = (),
    models: Mapping[str, str] = {},
) -> File:
    """The root of the result's document is a mapping, a `Namespace`, a log or a script."""
    path = None
    if isinstance(given, str | os.PathLike) and (log := open_log(os.fspath(given), loader)):
        document, path, env = Document(log), log.path, log.target(env)
    elif isinstance(given, str | os.PathLike):
        source = read_path(given, loader)
        document, path = _document_in(source), source.path
    elif isinstance(given, argparse.Namespace):
        document = Document(given)
    elif isinstance(given, list | tuple) and any(str(word).startswith("--") for word in given):
        document = Document(Source("<arguments>", shlex.join(map(str, given))))
    else:
        document = document_of(_as_mapping(given))
    file = File(
        document, path, env, overrides, loader, {}, script_args=tuple(script_args), models=models
    )
    if model is None:
        return file
    from moeconf.readers.models import read_model

    try:
        return file._replace(model=read_model(model, file))
    except Unrelated as refusal:  # that is said of the model, and is no reason to skip the file
        raise Refusal.of(refusal.diagnostic) from None


def open_log(path: str, loader: Loader) -> "Log | None":
    """None for a file that is no log. Raises `Refusal` for one that cannot be read."""
    if path not in loader.logs and (loader.is_folder(path) or not _may_be_a_log(path, loader)):
        return None
    from moeconf.jobs.logs import log_at

    return log_at(path, loader)


def _may_be_a_log(path: str, loader: Loader) -> bool:
    """A first look, which spares a config the cost of a closer one."""
    head = loader.head(path)
    if path.endswith(_NO_LOGS) or head.startswith(b"#!"):
        return b" ...." in head and len(re.findall(_TABLE_ROW, head)) > 2
    from moeconf.syntax.logs.recognising import has_marks_of_a_log, is_named_as_a_log

    is_large_text = loader.size_of(path) > MAX_BYTES and b"\0" not in head
    return is_named_as_a_log(path) or is_large_text or has_marks_of_a_log(head)


def editable_source(file: File) -> Source | None:
    """The text in which a fix would be made. A log, and what a Python caller passes, has none."""
    root = file.document.root
    if isinstance(root, Source):
        return None if isinstance(root, LogText) else root
    return file.loader.sources[file.path] if file.path else None


def with_text(file: File, text: str) -> File:
    """The file with other contents. Those that it names stay as they were read."""
    assert file.path
    loader = file.loader.with_texts({file.path: text})
    for path in file.loader.sources:  # a reader may come back to the text of the model
        loader.read(path)
    return file._replace(document=_document_in(loader.read(file.path)), loader=loader, cache={})


def _as_mapping(given: Any) -> Any:
    if isinstance(given, Mapping):
        return given
    mappings = (trainer.as_mapping(given) for trainer in trainers())
    return next(filter(None, mappings), given)


def _document_in(source: Source) -> Document:
    if source.path.endswith(_PYTHON_SUFFIXES) or re.match(_PYTHON_SHEBANG, source.text):
        raise of_python(source)
    if source.path.endswith(".toml"):
        raise of_toml(source)
    if is_script(source) or (not is_mapping(source) and is_pasted(source, executables())):
        return Document(source)
    try:
        return mapping_in(source)
    except Refusal:
        has_keys = re.search(r"(?m)^[\w\"]++: ", source.text)
        is_data = has_keys and source.path.endswith((".yaml", ".yml", ".json"))
        if not is_data and _is_python(source.text):
            raise of_python(source) from None
        if not is_data and has_command_line(source, executables()):
            return Document(source)
        _refuse_foreign_yaml(source)
        raise


def _is_python(text: str) -> bool:
    """For text without a telling name, as on standard input. A script may hold some Python too."""
    first_lines = re.sub(r"(?m)^#.*", "", text).lstrip()
    return re.match(_PYTHON_START, first_lines) is not None


def _refuse_foreign_yaml(source: Source) -> None:
    """Some trainers write their YAML in braces, which moeconf takes for JSON with a slip in it."""
    if not source.path.endswith((".yaml", ".yml")):
        return
    try:
        document = parse_yaml(source)
    except Refusal:
        return
    if isinstance(document.root, dict):
        refuse_if_foreign(document, source.path)
