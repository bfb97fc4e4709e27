"""The folders around a file, in which the code that it launches may lie."""

import os
from collections.abc import Iterator

from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader

_MOST_LEVELS = 8


def folders_above(path: str, loader: Loader) -> Iterator[str]:
    """The folder of a file and those above it, up to the top of its repository."""
    folder = os.path.dirname(os.path.abspath(path))
    for _ in range(_MOST_LEVELS):
        yield folder
        parent = os.path.dirname(folder)
        if parent == folder or loader.exists(os.path.join(folder, ".git")):
            return
        folder = parent


def text_of(path: str, loader: Loader) -> str:
    """Empty for a file that is absent or unreadable. It does not join the files of the check."""
    if not loader.is_file(path):
        return ""
    try:
        return loader.with_texts({}).read(path).text
    except Refusal:
        return ""


def shown(path: str) -> str:
    """From the working directory, if the path lies below that."""
    below = os.path.join(os.getcwd(), "")
    return os.path.join(path, "").removeprefix(below).rstrip(os.sep) or "."
