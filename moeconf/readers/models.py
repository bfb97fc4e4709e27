"""Find and read the config.json that supplies a job's architecture."""

import os
import re
from typing import Any

from moeconf.readers import huggingface
from moeconf.readers.opening import document_of, mapping_in, read_path
from moeconf.readers.reading import File, Reading
from moeconf.rules.files import NOT_A_CONFIG, UNREADABLE
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import STANDARD_INPUT


def read_model(given: Any, beside: File) -> Reading:
    """Read a model that is given as a file, a folder, a hub id or a mapping."""
    if isinstance(given, str) and given != STANDARD_INPUT and not beside.loader.exists(given):
        message = f"the model {given} is no file or folder, and is not in the Hugging Face cache"
        hint = "Give the path of its config.json or of its folder: nothing is downloaded."
        if (given := find_model(beside._replace(path=None), given)) is None:
            raise Refusal(UNREADABLE, message, hint=hint)
    if isinstance(given, str | os.PathLike):
        source = read_path(given, beside.loader)
        document, path = mapping_in(source), source.path
    else:
        document, path = document_of(given), None
    if not huggingface.recognises(document):
        message = f"the model, {path or 'a mapping'}, is no Hugging Face config.json"
        raise Refusal(NOT_A_CONFIG, message, hint="Give a file that has a model_type.")
    depth = {key: beside.overrides[key] for key in ["num_layers"] if key in beside.overrides}
    return huggingface.read(File(document, path, beside.env, depth, beside.loader, cache={}))[0]


def find_model(file: File, name: object) -> str | None:
    """The config.json of a local folder, or of a hub id in the local Hugging Face cache."""
    if path := file.find(name, "config.json"):
        return path
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
        return None
    loader = file.loader
    repository = os.path.join(_hub_cache(file), f"models--{name.replace('/', '--')}")
    snapshots = os.path.join(repository, "snapshots")
    revisions = loader.names_in(snapshots)
    if loader.is_file(main := os.path.join(repository, "refs", "main")):
        revisions = [name for name in revisions if name == loader.read(main).text.strip()]
    paths = (os.path.join(snapshots, revision, "config.json") for revision in revisions)
    configs = list(filter(loader.is_file, paths))
    # Of several snapshots that no reference singles out, any might be meant.
    return configs[0] if len(configs) == 1 else None


def _hub_cache(file: File) -> str:
    user_cache = file.variable("XDG_CACHE_HOME") or "~/.cache"
    home = file.variable("HF_HOME") or os.path.join(user_cache, "huggingface")
    cache = file.variable("HF_HUB_CACHE") or file.variable("HUGGINGFACE_HUB_CACHE")
    return os.path.expanduser(cache or os.path.join(home, "hub"))
