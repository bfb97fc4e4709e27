"""From a path or a mapping to a document of keys and values."""

import os
from collections.abc import Mapping
from typing import Any

from moeconf.config.plain import plain, show
from moeconf.readers.values import FIELDS
from moeconf.rules.files import BAD_INTERPOLATION, NOT_A_CONFIG
from moeconf.syntax.document import Document
from moeconf.syntax.limits import Refusal, Unrelated
from moeconf.syntax.loader import Loader
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source

_PYTHON_INPUTS = "Pass a path, a mapping, a config, an argparse Namespace or a list of flags."


def read_path(path: str | os.PathLike[str], loader: Loader) -> Source:
    """Read a file, standard input, or the config.json of a model's folder."""
    path = os.fspath(path)
    inside = os.path.join(path, "config.json")
    return loader.read(inside if loader.is_folder(path) and loader.is_file(inside) else path)


def mapping_in(source: Source) -> Document:
    """Parse a file that must hold a mapping."""
    document = parse_document(source, trusted_keys={*FIELDS, "$schema"})
    if isinstance(document.root, dict) and document.root:
        return document
    if document.root in (None, {}):
        raise Unrelated(NOT_A_CONFIG, f"{source.path} is empty")
    kind = "a list" if isinstance(document.root, list) else "a single value"
    raise Unrelated(NOT_A_CONFIG, f"{source.path} holds {kind}, not a mapping")


def document_of(given: Any) -> Document:
    """Wrap the mapping that a Python caller passes."""
    if not isinstance(given, Mapping):
        raise Refusal(NOT_A_CONFIG, f"{show(given)} is no config", hint=_PYTHON_INPUTS)
    try:
        return Document(plain(given))
    except Exception as error:  # an OmegaConf container resolves itself, and may fail in any way
        raise Refusal(BAD_INTERPOLATION, str(error).partition("\n")[0]) from None
