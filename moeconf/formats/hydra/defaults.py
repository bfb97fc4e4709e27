"""Compose `defaults:`, which means one thing to Hydra and another to NeMo-RL.

NeMo-RL's is a path or a list of paths, each with its suffix, and they merge at the top level.
Hydra's names configs and options of groups, which land below the name of their group.
"""

import os
import pathlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.formats.commands import Command
from moeconf.formats.document import Document, Path
from moeconf.formats.hydra.tree import Tree, dotted, path_of
from moeconf.formats.limits import Refusal
from moeconf.formats.parsing import parse_document
from moeconf.formats.reading import FIELDS, File
from moeconf.formats.source import Source, read_source
from moeconf.formats.verl import CONFIG_NAMES
from moeconf.rules.files import NOT_A_CONFIG, PAST_A_LIMIT, UNREADABLE
from moeconf.rules.trainers.hydra import BAD_DEFAULTS

MAX_INCLUDED = 32

_MOST_NAMED = 10 * MAX_INCLUDED
"""An optional config that is absent is not included, but is looked for."""
_SUFFIXES = (".yaml", ".yml", ".json")
_GROUP = re.compile(r"((?:(?:override|optional) +)*)([^@\s]+)(?:@([\w.]*))?")
_HEADER = re.compile(r"(?:[ \t]*+(?:#[^\n]*+)?\n)*?[ \t]*#[ \t]*@package[ \t]+([\w.]+)")
_SECTIONS = ("policy", "actor_rollout_ref", "engine", "model", "cluster", "trainer", "hydra")


class _Config(NamedTuple):
    """One file on its way into the tree."""

    path: str
    group: Path
    """The folders from the top of the search path to it."""
    package: Path
    """The key below which it lands."""


class _Choice(NamedTuple):
    """One entry of Hydra's list."""

    keywords: str
    group: Path
    package: Path
    is_placed: bool
    """The entry names its package, which then wins over the file's own header."""
    options: Any
    name: str
    """What an override calls it; empty for a config that is no option of a group."""


def compose(
    file: File, document: Document, path: str | None, options: Mapping[str, Any] = {}
) -> Tree:
    """The document with all that it includes. `options` are the groups chosen on a command line."""
    composer = _Composer(file, os.path.dirname(path or ""), options)
    root = composer.tree.adopt(document)
    try:
        composed = composer.compose(root, _Config(path or "", (), ()))
    except Refusal as refusal:
        is_ours = any(key in FIELDS or key in _SECTIONS for key in root) or len(root) == 1
        if is_ours or composer.included:
            raise
        found = refusal.diagnostic
        message = f"no key is a field, and {found.message}"
        raise Refusal(NOT_A_CONFIG, message, found.location) from None
    composer.tree.root = composer.tree.without(composed, "hydra")
    composer.tree.chosen = composer.options
    return composer.tree


class _Composer:
    def __init__(self, file: File, folder: str, options: Mapping[str, Any]) -> None:
        self.file, self.tree, self.folders = file, Tree(), [folder]
        self.options = dict(options)
        self.included = self.named = 0
        self.pending: list[str] = []

    def compose(self, root: dict[Any, Any], config: _Config) -> dict[Any, Any]:
        tree, entries = self.tree, root.get("defaults")
        entry = tree.entries.get(id(root), {}).get("defaults")
        location = entry and entry.location
        own = tree.nested(config.package, tree.without(root, "defaults"), location)
        if not isinstance(entries, str | list):
            return own if entries is None else tree.nested(config.package, root, location)  # type: ignore[no-any-return]
        entries = [entries] if isinstance(entries, str) else entries
        self.pending.append(config.path)
        self.folders += _search_path(root)
        if all(isinstance(name, str) and name.endswith(_SUFFIXES) for name in entries):
            layers = [*(self._parent(name, config, location) for name in entries), own]
        else:
            layers = self._layers(entries, own, config, location)
        self.pending.pop()
        composed: dict[Any, Any] = {}
        for layer in layers:
            for key, section in list(layer.items()):
                if isinstance(section, dict) and section.get("_override_") is True:
                    composed = tree.without(composed, key)
                    layer = tree.without(layer, key, "_override_")
            composed = tree.merged(composed, layer)
        return composed

    def _parent(self, name: str, child: _Config, location: Location | None) -> dict[Any, Any]:
        path = os.path.normpath(os.path.join(os.path.dirname(child.path), name))
        if not os.path.isfile(path):
            return self._missing(name, path, location)
        return self._include(child._replace(path=path), False, location)

    def _layers(
        self, entries: list[Any], own: dict[Any, Any], config: _Config, location: Location | None
    ) -> list[dict[Any, Any]]:
        entries = entries if "_self_" in entries else [*entries, "_self_"]
        choices = [None if e == "_self_" else _choice(e, config, location) for e in entries]
        # An outer file comes here first, and its choice wins.
        for choice in filter(None, reversed(choices)):
            if choice.name:
                self.options.setdefault(choice.name, choice.options)
        layers = []
        for choice in choices:
            if choice is None:
                layers.append(own)
            elif "override" not in choice.keywords and choice.group[:1] != ("hydra",):
                options = self.options.get(choice.name, choice.options)
                names = options if isinstance(options, list) else [options] * (options is not None)
                layers += [self._option(choice, str(name), location) for name in names]
        return layers

    def _option(self, choice: _Choice, name: str, location: Location | None) -> dict[Any, Any]:
        self.named += 1
        if self.named > _MOST_NAMED:
            raise Refusal(PAST_A_LIMIT, f"defaults names over {_MOST_NAMED} configs", location)
        name = re.sub(r"\$\{([\w/@.]+)\}", lambda m: str(self.options.get(m[1], m[0]))[:200], name)
        if name == "???":
            message = f"defaults leaves the option of {choice.name} to the command line"
            raise Refusal(BAD_DEFAULTS, message, location, "Name the option in the file.")
        leaf = name if name.endswith(_SUFFIXES) else f"{name}.yaml"
        paths = [os.path.normpath(os.path.join(top, *choice.group, leaf)) for top in self.folders]
        if path := next(filter(os.path.isfile, paths), None):
            config = _Config(path, choice.group, choice.package)
            return self._include(config, not choice.is_placed, location)
        return {} if "optional" in choice.keywords else self._missing(name, paths[0], location)

    def _missing(self, name: str, path: str, location: Location | None) -> dict[Any, Any]:
        if (stem := name.removesuffix(".yaml")) in CONFIG_NAMES:
            self.tree.built_in.append(stem)
            return {}
        message = f"defaults names {show(name)}, but there is no file {path[:300]}"
        hint = "Check this file where it lies beside the files that it builds on."
        raise Refusal(UNREADABLE, message, location, hint)

    def _include(
        self, config: _Config, heed_header: bool, location: Location | None
    ) -> dict[Any, Any]:
        if os.path.realpath(config.path) in map(os.path.realpath, self.pending):
            message = f"defaults forms a cycle: {' -> '.join([*self.pending, config.path])}"
            raise Refusal(BAD_DEFAULTS, message, location, "Take one file out of the cycle.")
        self.included += 1
        if self.included > MAX_INCLUDED:
            message = f"defaults includes more than the limit of {MAX_INCLUDED} files"
            raise Refusal(PAST_A_LIMIT, message, location)
        source, document = _open(self.file, config.path)
        if heed_header and (header := _HEADER.match(source.text)):
            config = config._replace(package=_package(header[1], (), config.group))
        return self.compose(self.tree.adopt(document), config)


def _open(file: File, path: str) -> tuple[Source, Document]:
    source = file.sources[path] = read_source(path)
    document = parse_document(source)
    if document.root is None:
        document.root = {}
    if not isinstance(document.root, dict):
        raise Refusal(BAD_DEFAULTS, f"{path} holds no mapping", Location(path, 1, 1))
    return source, document


def _choice(entry: Any, parent: _Config, location: Location | None) -> _Choice:
    is_group = isinstance(entry, dict) and len(entry) == 1
    key, options = next(iter(entry.items())) if is_group else (entry, None)
    match = _GROUP.fullmatch(key) if isinstance(key, str) and "\0" not in key else None
    if match is None or isinstance(options, dict):
        message = f"{show(entry)} in defaults is neither a config nor `group: option`"
        raise Refusal(BAD_DEFAULTS, message, location)
    keywords, name, package = match.groups()
    folders = tuple(filter(None, name.split("/")))
    if not is_group:
        folders, options = folders[:-1], folders[-1] if folders else name
    group = folders if name.startswith("/") else parent.group + folders
    below = dotted(tuple(folder for folder in folders if folder != ".."))
    place = _package(below if package is None else package, parent.package, group)
    called = "/".join(group) + (f"@{dotted(place)}" if place != group else "")
    return _Choice(keywords, group, place, package is not None, options, called * is_group)


def _package(text: str, parent: Path, group: Path) -> Path:
    path = parent
    for part in path_of(text):
        path = {"_global_": (), "_here_": path, "_group_": path + group}.get(part, (*path, part))
    return path


def _search_path(root: dict[Any, Any]) -> Iterable[str]:
    hydra = root.get("hydra")
    places = hydra.get("searchpath") if isinstance(hydra, dict) else None
    for place in places[:MAX_INCLUDED] if isinstance(places, list) else ():
        if isinstance(place, str) and place.startswith("file://"):
            yield place.removeprefix("file://")


def find_config(file: File, command: Command, names: Iterable[str]) -> str | None:
    """A file that a command names. Scripts are started from a folder above them, as a rule."""
    script = pathlib.Path(command.location.path if command.location else file.path or "")
    folders = [command.folder or "", *map(str, [*script.parents, *script.absolute().parents])]
    paths = (os.path.normpath(os.path.join(top, name)) for name in names for top in folders)
    return next(filter(os.path.isfile, paths), None)


def compose_named(file: File, path: str, options: Mapping[str, Any] = {}) -> Tree:
    return compose(file, _open(file, path)[1], path, options)
