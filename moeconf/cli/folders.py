"""The files that `validate` looks at when it is given folders."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moeconf.cli.options.upwards import project_of
from moeconf.rules.files import UNREADABLE
from moeconf.syntax.commands import SCRIPT_SUFFIXES
from moeconf.syntax.limits import MAX_BYTES, Refusal

_SUFFIXES = (".yaml", ".yml", ".json", ".args", *SCRIPT_SUFFIXES)
_SHELL = rb"#![^\n]*\b(ba|z|da|k)?sh\b"
_OF_TOOLS = ("node_modules", "site-packages", "dist-packages", "__pycache__", "wandb")
_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_MODEL = "config.json"


class Input(NamedTuple):
    path: str
    is_named: bool = True
    """Otherwise it was found in a folder."""


def inputs(paths: Sequence[str]) -> list[Input]:
    """A folder without any file to look at stands for itself, and so fails."""
    found: list[Input] = []
    for path in paths:
        inside = _files_in(path) if os.path.isdir(path) else []
        found += inside or [Input(path)]
    # Of the ways to one file, a name wins, and then the one that is no link.
    best: dict[str, Input] = {}
    for each in sorted(found, key=lambda each: (not each.is_named, os.path.islink(each.path))):
        best.setdefault(os.path.realpath(each.path), each)
    return [each for each in found if each.is_named or best[os.path.realpath(each.path)] is each]


def refuse_if_bare(path: str) -> None:
    """Raise `Refusal` for a folder that stands for itself and is no model's."""
    is_listed = os.path.isdir(path) and os.access(path, os.R_OK)
    if is_listed and not os.path.isfile(os.path.join(path, _MODEL)):
        message = f"the folder {path} has no script, YAML or JSON file to check"
        raise Refusal(UNREADABLE, message, hint="Check the path.")


def _files_in(folder: str) -> list[Input]:
    paths = list(_walk(folder))
    if not is_a_model(model := os.path.join(folder, _MODEL)):
        return [Input(_tidy(path), is_named=False) for path in paths]
    # A model's other JSON is for its tokenizer and its weights.
    jobs = [Input(_tidy(path), is_named=False) for path in paths if not path.endswith(".json")]
    return [Input(_tidy(model)), *jobs] if jobs else []


def _walk(folder: str) -> Iterator[str]:
    """Links to folders are not followed. A folder that cannot be listed is yielded itself."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    project = project_of(folder)
    for entry in entries:
        if entry.name.startswith(".") or (project and project.excludes(entry.path)):
            continue
        if entry.is_dir(follow_symlinks=False):
            marks = (os.path.join(entry.path, name) for name in _OF_AN_ENVIRONMENT)
            if entry.name not in _OF_TOOLS and not any(map(os.path.exists, marks)):
                yield from _walk(entry.path)
        elif os.path.isfile(entry.path) and _may_be_a_job(entry.path):
            yield entry.path


def _may_be_a_job(path: str) -> bool:
    if not os.path.splitext(path)[1]:
        return re.match(_SHELL, start_of(path, 100)) is not None
    return path.lower().endswith(_SUFFIXES)


def is_a_model(path: str) -> bool:
    return b'"model_type"' in start_of(path, MAX_BYTES).replace(b"\0", b"")  # UTF-16 too


def start_of(path: str, size: int) -> bytes:
    """Nothing for what is no regular file, or cannot be read."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""


def _tidy(path: str) -> str:
    return path.removeprefix(os.curdir + os.sep)
