"""The entries of a `defaults:` list: which config each names, and where in the tree it lands."""

import re
from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.rules.hydra import BAD_DEFAULTS
from moeconf.syntax.document import Path
from moeconf.syntax.hydra.tree import dotted, path_of
from moeconf.syntax.limits import Refusal

SELF = "_self_"

_ENTRY = re.compile(
    r"(?P<keywords>(?:(?:override|optional) +)*)(?P<name>[^@\s\0]+)(?:@(?P<package>[\w.-]*))?"
)
_HEADER = re.compile(r"(?:[ \t]*+(?:#[^\n]*+)?\n)*?[ \t]*#[ \t]*@package[ \t]+([\w.-]+)")


class Position(NamedTuple):
    group: Path = ()
    """The folders from the top of the search path to a config."""
    package: Path = ()
    """The key below which the config lands."""


class Choice(NamedTuple):
    """An entry other than `_self_`."""

    position: Position
    options: Any
    """The name of a file, a list of such names, or None."""
    name: str
    """What an override calls it. It is empty for a config that is not given as `group: option`."""
    keywords: list[str]
    names_package: bool
    """The entry's package then wins over the header of the file."""
    location: Location | None


def parse_entry(entry: Any, parent: Position, location: Location | None) -> Choice:
    """Read `folder/config@package`, or `keywords group@package: option`."""
    is_group = isinstance(entry, dict) and len(entry) == 1
    text, options = next(iter(entry.items())) if is_group else (entry, None)
    match = _ENTRY.fullmatch(text) if isinstance(text, str) else None
    if match is None or isinstance(options, dict):
        message = f"{show(entry)} in defaults is neither a config nor `group: option`"
        raise Refusal(BAD_DEFAULTS, message, location)
    check_options(match["name"], options, location)
    written = match["name"]
    if not is_group:
        written, _, options = written.rpartition("/")
    folders = tuple(filter(None, written.split("/")))
    group = folders if match["name"].startswith("/") else parent.group + folders
    if match["package"] is None:
        package = parent.package + tuple(folder for folder in folders if folder != "..")
    else:
        package = _package(match["package"], parent.package, group)
    position = Position(group, package)
    name = _override_name(position) if is_group else ""
    keywords = match["keywords"].split()
    return Choice(position, options, name, keywords, match["package"] is not None, location)


def check_options(group: str, options: Any, location: Location | None) -> None:
    names = options if isinstance(options, list) else [options]
    if options is not None and not all(isinstance(name, str) for name in names):
        message = f"the option of {show(group)} must be a name, and is {show(options)}"
        raise Refusal(BAD_DEFAULTS, message, location, "Put the name of its file in quotes.")


def package_in_header(text: str, group: Path) -> Path | None:
    """Where a file's `# @package` comment puts it, if it has one."""
    header = _HEADER.match(text)
    return _package(header[1], (), group) if header else None


def _override_name(position: Position) -> str:
    name = "/".join(position.group)
    if position.package == position.group:
        return name
    return f"{name}@{dotted(position.package) or '_global_'}"


def _package(text: str, parent: Path, group: Path) -> Path:
    path = parent
    for part in path_of(text):
        if part == "_global_":
            path = ()
        elif part == "_group_":
            path = group
        elif part != "_here_":
            path += (part,)
    return path
