"""Recognise a file's format, and hand it to that format's reader.

A reader is a module with `read(job: Job) -> Reading`. To add one, write the module and give it a
line in `_READERS`. It is imported only when a file needs it.
"""

import importlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from moeconf.config.plain import plain, show
from moeconf.environment import Environment
from moeconf.formats.document import Document, parse_document
from moeconf.formats.limits import Refusal
from moeconf.formats.reading import Job, Reading
from moeconf.formats.source import STANDARD_INPUT, Source, read_source
from moeconf.rules.files import (
    BAD_INTERPOLATION,
    NOT_A_CONFIG,
    OTHER_TRAINER,
    SHELL_SCRIPT,
    UNREADABLE,
)

Root = Mapping[Any, Any]

_FLAT_KEYS = ("num_layers", "hidden_size", "num_attention_heads")
_BRIDGE_SECTIONS = ("model", "train", "optimizer", "mixed_precision", "comm_overlap", "checkpoint")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".sub")
_SCRIPT_LINE = r"(?m)^[ \t]*+(export |source |set -|srun |torchrun |[A-Z_][A-Z_0-9]*+=)"
# Flags, perhaps after comments, and perhaps after the command that takes them.
_FLAG_LIST = r"""(?:\s++|\#[^\n]*+|\\\n)*+
    (?: ["']?--[A-Za-z][\w-]*+(?!["']?[ ]*:(?:\s|$))
      | (?:\+[ ])?(?:\w[\w./-]*+[ ]++(?:[\w./=-]++[ ]++){0,30}?)?
        (?:[\w./-]*/)?(?:torchrun|python[0-9.]*|[\w-]+\.py)\s )"""


def _has_section(root: Root, *names: str) -> bool:
    return any(isinstance(root.get(name), Mapping) for name in names)


def _made_by(root: Root, package: str) -> bool:
    target = root.get("_target_")
    return isinstance(target, str) and target.startswith(package)


def _only_flags(root: Root) -> bool:
    return bool(root) and all(isinstance(key, str) and key.startswith("--") for key in root)


_WITHOUT_READER: dict[str, Callable[[Root], bool]] = {
    "NeMo-RL": lambda root: _has_section(root, "policy"),
    "verl": lambda root: (
        _has_section(root, "actor_rollout_ref", "override_transformer_config")
        or _made_by(root, "verl.")
    ),
    "ms-swift": lambda root: isinstance(root.get("model"), str) and "num_layers" not in root,
}
_READERS: dict[str, Callable[[Root], bool]] = {
    "megatron": lambda root: "MODEL_ARGS" in root or _only_flags(root),
    "llamafactory": lambda root: "model_name_or_path" in root,
    "huggingface": lambda root: (
        "architectures" in root or ("model_type" in root and "num_layers" not in root)
    ),
    "bridge": lambda root: (
        _made_by(root, "megatron.bridge.")
        or (_has_section(root, *_BRIDGE_SECTIONS) and root.keys().isdisjoint(_FLAT_KEYS))
    ),
}


def open_job(
    given: Any, env: Environment, overrides: Mapping[str, Any], sources: dict[str, Source]
) -> Job:
    """Open a path, or wrap a mapping."""
    if isinstance(given, str | os.PathLike):
        source = read_source(os.fspath(given))
        sources[source.path] = source
        return Job(_open_document(source), source.path, env, overrides, None, sources)
    if not isinstance(given, Mapping):
        raise Refusal(NOT_A_CONFIG, f"{show(given)} is neither a path nor a mapping")
    try:
        root = plain(given)
    except Exception as error:  # an OmegaConf container resolves itself, and may fail in any way
        raise Refusal(BAD_INTERPOLATION, str(error).partition("\n")[0]) from None
    return Job(Document(root), None, env, overrides, None, sources)


def read_model(given: Any, beside: Job) -> Reading:
    """Read the config.json that supplies another job's architecture."""
    if isinstance(given, str) and not os.path.exists(given) and given != STANDARD_INPUT:
        hint = "Give the path of its config.json or of its folder: nothing is downloaded."
        raise Refusal(UNREADABLE, f"the model {given} is no file or folder", hint=hint)
    shortened = {key: beside.overrides[key] for key in ["num_layers"] if key in beside.overrides}
    job = open_job(given, beside.env, shortened, beside.sources)
    if recognise(job.document) != "huggingface":
        message = f"the model, {job.path or 'a mapping'}, is no Hugging Face config.json"
        raise Refusal(NOT_A_CONFIG, message, hint="Give a file that has a model_type.")
    return read("huggingface", job)


def _open_document(source: Source) -> Document:
    """Parse a file. The root of the result is a mapping, or the text of a list of flags."""
    if source.path.endswith(_SCRIPT_SUFFIXES) or source.text.startswith("#!"):
        raise _script_refusal(source)
    if re.match(_FLAG_LIST, source.text, re.VERBOSE):
        if re.search(_SCRIPT_LINE.replace("torchrun |", ""), source.text):
            raise _script_refusal(source)
        return Document(source)
    try:
        document = parse_document(source)
        if isinstance(document.root, dict) and document.root:
            return document
        kind = "a list" if isinstance(document.root, list) else "a single value"
        what = "is empty" if document.root in (None, {}) else f"holds {kind}, not a mapping"
        raise Refusal(NOT_A_CONFIG, f"{source.path} {what}")
    except Refusal:
        if re.search(_SCRIPT_LINE, source.text):
            raise _script_refusal(source) from None
        raise


def _script_refusal(source: Source) -> Refusal:
    return Refusal(SHELL_SCRIPT, f"{source.path} is a shell script, which moeconf never runs")


def recognise(document: Document) -> str:
    """The name of the reader for a document."""
    if isinstance(document.root, Source):
        return "megatron"
    for trainer, matches in _WITHOUT_READER.items():
        if matches(document.root):
            raise Refusal(OTHER_TRAINER, f"this is a config for {trainer}, which is not read yet")
    return next((name for name, matches in _READERS.items() if matches(document.root)), "flat")


def read(reader: str, job: Job) -> Reading:
    reading: Reading = importlib.import_module(f"moeconf.formats.{reader}").read(job)
    return reading
