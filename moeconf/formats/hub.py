"""Find the config.json of a model that a trainer names, without downloading anything."""

import glob
import os
import re

from moeconf.formats.reading import File


def find_file(file: File, name: object, *inside: str) -> str | None:
    """A file that a config names, from the working directory or else from beside the config."""
    if not isinstance(name, str) or "\0" in name:
        return None
    folders = ["", os.path.dirname(file.path or "")]
    paths = (os.path.join(folder, os.path.expanduser(name), *inside) for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def find_model(file: File, name: object) -> str | None:
    """The config.json of a local folder, or of a hub id in the local Hugging Face cache."""
    if path := find_file(file, name, "config.json"):
        return path
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
        return None
    repository = os.path.join(_cache(file), f"models--{name.replace('/', '--')}")
    snapshots = glob.glob(os.path.join(glob.escape(repository), "snapshots", "*", "config.json"))
    if os.path.isfile(main := os.path.join(repository, "refs", "main")):
        with open(main, encoding="utf-8", errors="replace") as reference:
            revision = reference.read(100).strip()
        snapshots = [p for p in snapshots if os.path.basename(os.path.dirname(p)) == revision]
    # Of several snapshots that no reference singles out, any might be meant.
    return snapshots[0] if len(snapshots) == 1 else None


def _cache(file: File) -> str:
    user_cache = file.variable("XDG_CACHE_HOME") or "~/.cache"
    home = file.variable("HF_HOME") or os.path.join(user_cache, "huggingface")
    cache = file.variable("HF_HUB_CACHE") or file.variable("HUGGINGFACE_HUB_CACHE")
    return os.path.expanduser(cache or os.path.join(home, "hub"))
