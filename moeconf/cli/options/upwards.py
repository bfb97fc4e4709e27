"""Find the project file that a path belongs to."""

import os
import re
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


def project_of(path: str) -> "Project | None":
    """That of the nearest folder with a moeconf.toml, or a pyproject.toml with our table."""
    folder = os.path.abspath(path)
    while True:
        for name in ("moeconf.toml", "pyproject.toml"):
            if project := _project_in(os.path.join(folder, name)):
                return project
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)


def _project_in(path: str) -> "Project | None":
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    if (key := (path, status.st_mtime_ns, status.st_size)) not in _parsed:
        try:
            _parsed[key] = _read(path)
        except Refusal as refusal:
            raise BadProject.of(refusal.diagnostic) from None
    return _parsed[key]


def _read(path: str) -> "Project | None":
    is_shared = os.path.basename(path) == "pyproject.toml"
    try:
        source = Loader().read(path)
    except Refusal:
        if is_shared:  # it may have nothing to do with moeconf
            return None
        raise
    if is_shared and not re.search(_OUR_TABLE, source.text):
        return None
    from moeconf.cli.options.project import read_project

    return read_project(source, ("tool", "moeconf") if is_shared else ())
