"""Compose `defaults:`, in either of its forms.

Hydra's list names configs and options of groups, which land below the name of their group. The
other is a path or a list of paths, each with its suffix, which merge at the top level.
"""

import os
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT, UNREADABLE
from moeconf.rules.hydra import BAD_DEFAULTS
from moeconf.syntax.document import Document, Path
from moeconf.syntax.hydra.tree import Tree, dotted, path_of
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source

MAX_INCLUDED = 32

_MOST_NAMED = 10 * MAX_INCLUDED
"""An optional config that is absent is not included, but is looked for."""
_SUFFIXES = (".yaml", ".yml", ".json")
_GROUP = re.compile(r"((?:(?:override|optional) +)*)([^@\s]+)(?:@([\w.]*))?")
_HEADER = re.compile(r"(?:[ \t]*+(?:#[^\n]*+)?\n)*?[ \t]*#[ \t]*@package[ \t]+([\w.]+)")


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


class NothingIncluded(Refusal):
    """Not one file of a `defaults:` list was found, so the list may be another tool's."""


def compose(
    document: Document,
    path: str | None,
    loader: Loader,
    built_in: Container[str] = (),
    options: Mapping[str, Any] = {},
) -> Tree:
    """The document with all that it includes.

    `built_in` are configs that need no file. `options` are the groups chosen on a command line.
    """
    composer = _Composer(loader, os.path.dirname(path or ""), built_in, options)
    try:
        composed = composer.compose(composer.tree.adopt(document), _Config(path or "", (), ()))
    except Refusal as refusal:
        if composer.included:
            raise
        raise NothingIncluded.of(refusal.diagnostic) from None
    composer.tree.root = composer.tree.without(composed, "hydra")
    composer.tree.chosen = composer.options
    return composer.tree


def compose_file(
    path: str, loader: Loader, built_in: Container[str] = (), options: Mapping[str, Any] = {}
) -> Tree:
    return compose(_parsed(loader.read(path)), path, loader, built_in, options)


class _Composer:
    def __init__(
        self, loader: Loader, folder: str, built_in: Container[str], options: Mapping[str, Any]
    ) -> None:
        self.loader, self.built_in = loader, built_in
        self.tree, self.folders = Tree(), [folder]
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
        if not self.loader.is_file(path):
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
        if path := next(filter(self.loader.is_file, paths), None):
            config = _Config(path, choice.group, choice.package)
            return self._include(config, not choice.is_placed, location)
        return {} if "optional" in choice.keywords else self._missing(name, paths[0], location)

    def _missing(self, name: str, path: str, location: Location | None) -> dict[Any, Any]:
        if (stem := name.removesuffix(".yaml")) in self.built_in:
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
        source = self.loader.read(config.path)
        if heed_header and (header := _HEADER.match(source.text)):
            config = config._replace(package=_package(header[1], (), config.group))
        return self.compose(self.tree.adopt(_parsed(source)), config)


def _parsed(source: Source) -> Document:
    document = parse_document(source)
    if document.root is None:
        document.root = {}
    if not isinstance(document.root, dict):
        raise Refusal(BAD_DEFAULTS, f"{source.path} holds no mapping", Location(source.path, 1, 1))
    return document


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
