"""A model's config.json in the local Hugging Face cache, and its download on request."""

import os
import re

from moeconf.config.plain import shorten
from moeconf.readers.reading import File
from moeconf.rules.files import UNREADABLE
from moeconf.syntax.limits import Refusal


class NotDownloaded(Refusal):
    """The hub was asked for a model, and did not give it."""


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def find_config(file: File, name: str) -> str | None:
    """The hub is asked only if the loader allows it, and only for what the cache lacks."""
    if path := _cached_config(file, name):
        return path
    downloads = file.loader.downloads
    if downloads is None or not is_hub_id(name) or file.loader.exists(name):
        return None
    if name not in downloads:
        downloads[name] = _download(name)
    if isinstance(result := downloads[name], Refusal):
        raise result
    return result


def _cached_config(file: File, name: str) -> str | None:
    # The hub's oldest models have no owner.
    if not (is_hub_id(name) or re.fullmatch(r"\w[\w.-]*", name)):
        return None
    loader = file.loader
    repository = os.path.join(_cache_folder(file), f"models--{name.replace('/', '--')}")
    snapshots = os.path.join(repository, "snapshots")
    revisions = loader.names_in(snapshots)
    if loader.is_file(main := os.path.join(repository, "refs", "main")):
        revisions = [name for name in revisions if name == loader.read(main).text.strip()]
    paths = (os.path.join(snapshots, revision, "config.json") for revision in revisions)
    configs = list(filter(loader.is_file, paths))
    # Of several snapshots that no reference singles out, any might be meant.
    return configs[0] if len(configs) == 1 else None


def _download(name: str) -> str | NotDownloaded:
    """Fetch that one file into the user's cache, where later checks find it."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "config.json")
    except Exception as error:  # the library passes on the errors of its HTTP client
        cause = shorten(" ".join(str(error).split()), 200)
        message = f"the config.json of {name} could not be downloaded: {cause}"
        hint = "Check the id and the connection. A gated model needs `hf auth login`."
        return NotDownloaded(UNREADABLE, message, hint=hint)


def _cache_folder(file: File) -> str:
    user_cache = file.variable("XDG_CACHE_HOME") or "~/.cache"
    home = file.variable("HF_HOME") or os.path.join(user_cache, "huggingface")
    cache = file.variable("HF_HUB_CACHE") or file.variable("HUGGINGFACE_HUB_CACHE")
    return os.path.expanduser(cache or os.path.join(home, "hub"))
