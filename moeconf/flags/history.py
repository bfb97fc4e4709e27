"""The flags of every release, those before 0.16 included.

Of the early releases, moeconf knows only the flags and their values. early.json has them, as
scripts/generate_early_flags.py reads them from Megatron's tags.
"""

import functools
from typing import Any

from moeconf.config.versions import MINORS
from moeconf.environment import parse_version
from moeconf.flags.stored import load, stored_tables
from moeconf.flags.table import BadValue, Flag, convert

EARLY_FILE = "early.json"


def all_releases() -> list[str]:
    """The oldest first. 0.0 stands for all from before megatron-core."""
    return [*load(EARLY_FILE)["releases"], *MINORS]


def early_release(version: str) -> str:
    """The recorded release that an early version belongs to, or else the next."""
    wanted = parse_version(version)[:2]
    return next(name for name in all_releases() if parse_version(name)[:2] >= wanted)


@functools.lru_cache(maxsize=4096)
def declarations_of(name: str) -> dict[str, Flag]:
    """A flag as each release that has it declares it, the oldest first."""
    rows = {minor: stored_tables()[minor]["flags"].get(name) for minor in MINORS}
    modelled: dict[str, Flag] = {minor: Flag(**row) for minor, row in rows.items() if row}
    releases = all_releases()
    early: dict[str, Flag] = {}
    for first, last, row in load(EARLY_FILE)["flags"].get(name, ()):
        flag = Flag(dest="", **row)
        if flag.choices == []:  # its source does not show which values it takes
            flag = next(iter(modelled.values()), flag._replace(choices=None))
        early |= dict.fromkeys(releases[releases.index(first) : releases.index(last) + 1], flag)
    return early | modelled


def releases_taking(name: str, words: list[str] | None) -> list[str]:
    """The releases whose parser takes a flag with these words, or with any if they are None."""
    return [release for release, flag in declarations_of(name).items() if takes(flag, words)]


def takes(flag: Flag, words: list[Any] | None) -> bool:
    if words is None:
        return True
    try:
        convert(flag, words)
    except BadValue:
        return False
    return True
