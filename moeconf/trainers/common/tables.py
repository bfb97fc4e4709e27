"""A trainer's keys, choices and defaults, as scripts/trainer_tables writes them from the trainer.

They lie in the trainer's package. table.json is for the version that the reader follows.
releases.json lists other releases, the newest first, each as it differs from the one before it.
"""

import functools
import json
import os
import sys
from typing import Any, NamedTuple

TABLE_FILE = "table.json"
RELEASES_FILE = "releases.json"

Sections = dict[str, dict[str, Any]]
"""Rows by section and key. What a section and a row are is up to each trainer."""


class Table(NamedTuple):
    version: str
    """A release, or the commit of a checkout."""
    sections: Sections


@functools.cache
def load_table(package: str) -> Table:
    """The table of an imported package. All callers share it, so none may change it."""
    return read_table(sys.modules[package].__path__[0])


@functools.cache
def load_releases(package: str) -> dict[str, Sections]:
    return read_releases(sys.modules[package].__path__[0])


def read_table(folder: str) -> Table:
    return Table(**_read(folder, TABLE_FILE))


def read_releases(folder: str) -> dict[str, Sections]:
    """The whole table of each recorded release, the newest first."""
    if not os.path.exists(os.path.join(folder, RELEASES_FILE)):
        return {}
    releases = {}
    sections = read_table(folder).sections
    for version, difference in _read(folder, RELEASES_FILE).items():
        sections = _with_difference(sections, difference)
        releases[version] = sections
    return releases


def _with_difference(sections: Sections, difference: dict[str, Any]) -> Sections:
    """A section that loses all its rows is gone."""
    result = {}
    for name in sections | difference["rows"]:
        lacks = set(difference["lacks"].get(name, ()))
        rows = {key: row for key, row in sections.get(name, {}).items() if key not in lacks}
        rows.update(difference["rows"].get(name, {}))
        if rows:
            result[name] = rows
    return result


def _read(folder: str, name: str) -> Any:
    with open(os.path.join(folder, name), encoding="utf-8") as file:
        return json.load(file)
