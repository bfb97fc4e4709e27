"""Compose `defaults:`, in either of its forms.

Hydra's list names configs and options of groups, which land below the name of their group. The
other is a path or a list of paths, each with its suffix, which merge at the top level.
"""

import os
import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from moeconf.config.plain import shorten, show
from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT, UNREADABLE
from moeconf.rules.hydra import BAD_DEFAULTS
from moeconf.syntax.document import Document
from moeconf.syntax.hydra.entries import SELF, Choice, Position, package_in_header, parse_entry
from moeconf.syntax.hydra.groups import Groups
from moeconf.syntax.hydra.overrides import Override
from moeconf.syntax.hydra.tree import MISSING, Mapping, Tree, dotted, find_clash
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.parsing import parse_document

MAX_INCLUDED = 32

_MOST_NAMED = 10 * MAX_INCLUDED
"""An optional config that is absent is not included, but is looked for."""
_SUFFIXES = (".yaml", ".yml", ".json")
_GROUP_REFERENCE = re.compile(r"\$\{([\w/@.-]+)\}")


class NothingIncluded(Refusal):
    """Not one file of a `defaults:` list was found, so the list may be another tool's."""


class _Layer(NamedTuple):
    """One file's own keys, below its package."""

    values: Mapping
    path: str


def compose(
    document: Document, path: str | None, loader: Loader, built_in: Container[str] = ()
) -> Tree:
    """A file with all that it includes. `built_in` are configs that need no file."""
    composer = _Composer(loader, path or "", built_in, allows_paths=True)
    root = composer.adopt(document, path or "")
    try:
        tree = composer.finish(composer.layers_of(root, path or "", Position()))
    except Refusal as refusal:
        if composer.included:
            raise
        raise NothingIncluded.of(refusal.diagnostic) from None
    return tree


def compose_file(path: str, loader: Loader, built_in: Container[str] = ()) -> Tree:
    return compose(parse_document(loader.read(path)), path, loader, built_in)


def compose_primary(
    path: str, loader: Loader, overrides: list[Override], built_in: Container[str] = ()
) -> tuple[Tree, list[Override]]:
    """The config that a Hydra program is started with, and the overrides that choose no group.

    Raises `Unsettled` if the option of a group is unknown.
    """
    composer = _Composer(loader, path, built_in, allows_paths=False)
    source = loader.read(path)
    root = composer.adopt(parse_document(source), path)
    others = []
    for override in overrides:
        if composer.is_group(override):
            composer.groups.take(override)
        else:
            others.append(override)
    position = Position(package=package_in_header(source.text, ()) or ())
    appended = [parse_entry(entry, position, at) for entry, at in composer.groups.appended]
    return composer.finish(composer.layers_of(root, path, position, appended)), others


class _Composer:
    def __init__(
        self, loader: Loader, path: str, built_in: Container[str], allows_paths: bool
    ) -> None:
        self.loader, self.built_in, self.allows_paths = loader, built_in, allows_paths
        self.tree, self.groups = Tree(), Groups()
        self.folders = [os.path.dirname(path)]
        self.included = self.named = 0
        self.pending: list[str] = []
        """The files that led to the one being read, and that one."""

    def adopt(self, document: Document, path: str, may_be_list: bool = False) -> Any:
        root = self.tree.adopt(document)
        if root is None:
            return {}
        if isinstance(root, dict):
            self.folders += _search_path(root)
        elif not (may_be_list and isinstance(root, list)):
            raise Refusal(BAD_DEFAULTS, f"{path} holds no mapping", Location(path, 1, 1))
        return root

    def is_group(self, override: Override) -> bool:
        group = override.key.partition("@")[0]
        if isinstance(override.value, dict):
            return False
        return any(self.loader.is_folder(os.path.join(top, group)) for top in self.folders)

    def finish(self, layers: list[_Layer]) -> Tree:
        if not self.tree.built_in:  # or else the groups of those configs are unseen
            self.groups.check_used(may_be_part=self.allows_paths)
        self.tree.root = self.tree.without(self._merged(layers), "hydra")
        self.tree.chosen = self.groups.chosen()
        return self.tree

    def _merged(self, layers: list[_Layer]) -> Mapping:
        tree = self.tree
        composed: Mapping = {}
        for layer, path in layers:
            for key, section in list(layer.items()):
                replaces = isinstance(section, dict) and section.get("_override_") is True
                if replaces and self.allows_paths:
                    composed = tree.without(composed, key)
                    layer = tree.without(layer, key, "_override_")
            if clash := find_clash(composed, layer):
                message = f"{shorten(dotted(clash), 200)} changes between a list and a mapping"
                hint = "Give it the same form in each file of the `defaults:` list."
                raise Refusal(BAD_DEFAULTS, message, Location(path, 1, 1), hint)
            composed = tree.merged(composed, layer)
        return composed

    def layers_of(
        self, root: Any, path: str, position: Position, appended: list[Choice] | None = None
    ) -> list[_Layer]:
        """A file and all that it includes, in the order of merging."""
        entry = self.tree.entries.get(id(root), {}).get("defaults")
        location = entry and entry.location
        entries = root.get("defaults", []) if isinstance(root, dict) else []
        if self.allows_paths and isinstance(entries, str):
            entries = [entries]
        if isinstance(entries, list):
            root = self.tree.without(root, "defaults")
        elif not self.allows_paths:
            raise Refusal(BAD_DEFAULTS, "defaults must be a list", location)
        elif entries is None:
            root, entries = self.tree.without(root, "defaults"), []
        else:
            entries = []  # a mapping of that name is there for its anchor
        own = _Layer(self.tree.nested(position.package, root, location), path)

        self.pending.append(path)
        are_paths = all(isinstance(name, str) and name.endswith(_SUFFIXES) for name in entries)
        if entries and are_paths and self.allows_paths:
            parents = [self._parent(name, path, position, location) for name in entries]
            layers = [_Layer(self._merged([*parents, own]), path)]
        else:
            choices = self._choices(entries, position, location)
            layers = self._chosen_layers([*choices, *(appended or [])], own)
        self.pending.pop()
        return layers

    def _parent(
        self, name: str, child: str, position: Position, location: Location | None
    ) -> _Layer:
        path = os.path.normpath(os.path.join(os.path.dirname(child), name))
        if not self.loader.is_file(path):
            self._note_missing(name, path, location)
            return _Layer({}, path)
        layers = self.layers_of(self._open(path, location), path, position)
        # A lone file keeps its `_override_` marks, for the parents before it.
        return layers[0] if len(layers) == 1 else _Layer(self._merged(layers), path)

    def _choices(
        self, entries: list[Any], parent: Position, location: Location | None
    ) -> list[Choice | None]:
        """The entries that include something, with None for the file's own keys."""
        if entries.count(SELF) > 1:
            raise Refusal(BAD_DEFAULTS, f"defaults has {SELF} twice", location, "Keep one.")
        choices: list[Choice | None] = []
        first_override = None
        for entry in entries:
            choice = None if entry == SELF else parse_entry(entry, parent, location)
            if choice is None:
                choices.append(None)
            elif "override" in choice.keywords:
                first_override = first_override or entry
                self.groups.override(choice, is_absolute="/" in next(iter(entry)))
            elif choice.position.group[:1] == ("hydra",):
                continue
            elif first_override:
                message = f"{show(entry)} in defaults stands after {show(first_override)}"
                raise Refusal(BAD_DEFAULTS, message, location, "Move the overrides to the end.")
            else:
                choices.append(choice)
        return choices if SELF in entries else [*choices, None]

    def _chosen_layers(self, choices: list[Choice | None], own: _Layer) -> list[_Layer]:
        """Later entries are read first, since their files may override earlier ones' options.

        An option that refers to another group's waits until all the others are read.
        """
        found: dict[int, list[_Layer]] = {}
        waiting = []
        for index, choice in reversed(list(enumerate(choices))):
            if choice is None:
                found[index] = [own]
                continue
            choice = self.groups.overridden(choice)
            if isinstance(choice.options, str) and "${" in choice.options:
                waiting.append((index, choice))
            else:
                found[index] = self._options(choice)
        known = self.groups.chosen()
        for index, choice in waiting:
            option = _interpolated(choice.options, known)
            if _GROUP_REFERENCE.search(option) and not (self.allows_paths or self.tree.built_in):
                message = f"{show(option)} in defaults refers to a group that has no option yet"
                raise Refusal(BAD_DEFAULTS, message, choice.location, "Name the option itself.")
            found[index] = self._options(choice, option)
        return [layer for index in sorted(found) for layer in found[index]]

    def _options(self, choice: Choice, resolved: str | None = None) -> list[_Layer]:
        if isinstance(choice.options, list):
            item = choice._replace(name="")
            later_first = [self._option(item, name) for name in reversed(choice.options)]
            return [layer for layers in reversed(later_first) for layer in layers]
        if not self.groups.select(choice) or choice.options is None:
            return []
        return self._option(choice, resolved or choice.options)

    def _option(self, choice: Choice, name: str) -> list[_Layer]:
        position, location = choice.position, choice.location
        self.named += 1
        if self.named > _MOST_NAMED:
            raise Refusal(PAST_A_LIMIT, f"defaults names over {_MOST_NAMED} configs", location)
        if name == MISSING:
            message = f"defaults leaves the option of {choice.name} to the command line"
            raise Refusal(BAD_DEFAULTS, message, location, "Name the option in the file.")
        leaf = name if name.endswith(_SUFFIXES) else f"{name}.yaml"
        paths = [os.path.normpath(os.path.join(top, *position.group, leaf)) for top in self.folders]
        path = next(filter(self.loader.is_file, paths), None)
        if path is None:
            if "optional" not in choice.keywords:
                self._note_missing(name, paths[0], location)
            return []
        header = package_in_header(self.loader.read(path).text, position.group)
        if header is not None and not choice.names_package:
            position = position._replace(package=header)
        root = self._open(path, location, may_be_list=bool(position.package))
        if not (isinstance(root, dict) and root.get("defaults")):
            self.groups.count_leaf(choice)
        return self.layers_of(root, path, position)

    def _note_missing(self, name: str, path: str, location: Location | None) -> None:
        stem = name.removesuffix(".yaml")
        if stem not in self.built_in:
            message = f"defaults names {show(name)}, but there is no file {shorten(path, 300)}"
            hint = "Check this file where it lies beside the files that it builds on."
            raise Refusal(UNREADABLE, message, location, hint)
        self.tree.built_in.append(stem)

    def _open(self, path: str, location: Location | None, may_be_list: bool = False) -> Any:
        if os.path.realpath(path) in map(os.path.realpath, self.pending):
            message = f"defaults forms a cycle: {' -> '.join([*self.pending, path])}"
            raise Refusal(BAD_DEFAULTS, message, location, "Take one file out of the cycle.")
        self.included += 1
        if self.included > MAX_INCLUDED:
            message = f"defaults includes more than the limit of {MAX_INCLUDED} files"
            raise Refusal(PAST_A_LIMIT, message, location)
        return self.adopt(parse_document(self.loader.read(path)), path, may_be_list)


def _interpolated(option: str, known: dict[str, Any]) -> str:
    """The option with other groups' options in place of `${group}`."""

    def replacement(match: re.Match[str]) -> str:
        return shorten(str(known.get(match[1], match[0])), 200)

    return _GROUP_REFERENCE.sub(replacement, option)


def _search_path(root: Mapping) -> Iterator[str]:
    hydra = root.get("hydra")
    places = hydra.get("searchpath") if isinstance(hydra, dict) else None
    for place in places[:MAX_INCLUDED] if isinstance(places, list) else ():
        if isinstance(place, str) and place.startswith("file://"):
            yield place.removeprefix("file://")
