"""Find the project file that a path belongs to."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader

if TYPE_CHECKING:
    from moeconf.cli.options.project import Project

_OUR_TABLE = r"""(?m)^[ \t\[]*+tool(\]|[ .\"']++moeconf\b)"""
"""It may be there. Most such files are spared the parser, which takes long to import."""
_parsed: dict[tuple[str, int, int], "Project | None"] = {}


class BadProject(Refusal):
    """A fault of the project file, and so of every file below it."""


def project_of(path: str, texts: Mapping[str, str] = {}) -> "Project | None":
    """That of the nearest folder with a moeconf.toml, or a pyproject.toml with our table.

    `texts` stand in for files that are not saved, by their real paths.
    """
    folder = os.path.abspath(path)
    while True:
        for name in ("moeconf.toml", "pyproject.toml"):
            if project := _project_in(os.path.join(folder, name), texts):
                return project
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)


def _project_in(path: str, texts: Mapping[str, str]) -> "Project | None":
    try:
        if texts and os.path.realpath(path) in texts:
            return _read(path, Loader(texts))
        if not os.path.isfile(path):
            return None
        status = os.stat(path)
        if (key := (path, status.st_mtime_ns, status.st_size)) not in _parsed:
            _parsed[key] = _read(path, Loader())
        return _parsed[key]
    except Refusal as refusal:
        raise BadProject.of(refusal.diagnostic) from None


def _read(path: str, loader: Loader) -> "Project | None":
    is_shared = os.path.basename(path) == "pyproject.toml"
    try:
        source = loader.read(path)
    except Refusal:
        if is_shared:  # it may have nothing to do with moeconf
            return None
        raise
    if is_shared and not re.search(_OUR_TABLE, source.text):
        return None
    from moeconf.cli.options.project import read_project

    return read_project(source, ("tool", "moeconf") if is_shared else ())
