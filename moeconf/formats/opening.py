"""From a path or a mapping to a document."""

import argparse
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from moeconf.config.plain import plain, show
from moeconf.environment import Environment
from moeconf.formats.commands import is_pasted, is_script, without_prompts
from moeconf.formats.document import Document
from moeconf.formats.limits import Refusal
from moeconf.formats.parsing import parse_document
from moeconf.formats.reading import File, Reading
from moeconf.formats.source import STANDARD_INPUT, Source, read_source
from moeconf.rules.files import BAD_INTERPOLATION, NOT_A_CONFIG, UNREADABLE

_TABLE_ROW = r"(?m)^[^#\n]{0,120}?_\w++ \.{4,}+ "
_PYTHON_INPUTS = "Pass a path, a mapping, a config, an argparse Namespace or a list of flags."
# Text that is no mapping is a script if it has such a line.
_SCRIPT_LINE = (
    r"(?m)^[ \t]*+((export|source|cd|srun|sbatch|torchrun|python[0-9.]*|megatron|bash|ray|uv) "
    r"|set -|[A-Z_][A-Z_0-9]*+=|[\w./-]++ .*\\$)"
)


def open_file(
    given: Any, env: Environment, overrides: Mapping[str, Any], sources: dict[str, Source]
) -> File:
    """Open a path, or wrap what a Python caller passes."""
    if isinstance(given, str | os.PathLike):
        source = read_source(os.fspath(given))
        sources[source.path] = source
        return File(_open_document(source), source.path, env, overrides, None, sources, cache={})
    if isinstance(given, argparse.Namespace):
        return File(Document(given), None, env, overrides, None, sources, cache={})
    if isinstance(given, list | tuple) and any(str(word).startswith("--") for word in given):
        words = Source("<arguments>", shlex.join(map(str, given)))
        return File(Document(words), None, env, overrides, None, sources, cache={})
    if not isinstance(given, Mapping):
        raise Refusal(NOT_A_CONFIG, f"{show(given)} is no config", hint=_PYTHON_INPUTS)
    try:
        root = plain(given)
    except Exception as error:  # an OmegaConf container resolves itself, and may fail in any way
        raise Refusal(BAD_INTERPOLATION, str(error).partition("\n")[0]) from None
    return File(Document(root), None, env, overrides, None, sources, cache={})


def read_model(given: Any, beside: File) -> Reading:
    """Read the config.json that supplies another job's architecture."""
    if isinstance(given, str) and not os.path.exists(given) and given != STANDARD_INPUT:
        from moeconf.formats.hub import find_model

        message = f"the model {given} is no file or folder, and is not in the Hugging Face cache"
        hint = "Give the path of its config.json or of its folder: nothing is downloaded."
        if (given := find_model(beside._replace(path=None), given)) is None:
            raise Refusal(UNREADABLE, message, hint=hint)
    from moeconf.formats import huggingface

    shortened = {key: beside.overrides[key] for key in ["num_layers"] if key in beside.overrides}
    file = open_file(given, beside.env, shortened, beside.sources)
    if not huggingface.recognises(file.document):
        message = f"the model, {file.path or 'a mapping'}, is no Hugging Face config.json"
        raise Refusal(NOT_A_CONFIG, message, hint="Give a file that has a model_type.")
    return huggingface.read(file)[0]


def has_argument_table(source: Source) -> bool:
    return " ...." in source.text and len(re.findall(_TABLE_ROW, source.text)) > 2


def _open_document(source: Source) -> Document:
    """Parse a file. The root of the result is a mapping, or the text of a script or command."""
    if is_script(source) or has_argument_table(source) or is_pasted(source):
        return Document(source)
    try:
        document = parse_document(source)
        if isinstance(document.root, dict) and document.root:
            return document
        kind = "a list" if isinstance(document.root, list) else "a single value"
        what = "is empty" if document.root in (None, {}) else f"holds {kind}, not a mapping"
        raise Refusal(NOT_A_CONFIG, f"{source.path} {what}")
    except Refusal:
        is_data = source.path.endswith((".yaml", ".yml", ".json")) and re.search(
            r"(?m)^[\w\"]++: ", source.text
        )
        if not is_data and re.search(_SCRIPT_LINE, without_prompts(source).text):
            return Document(source)
        raise
