"""A config that is merged from files and overrides, and remembers where each value was written."""

import copy
import re
from typing import Any, cast

from moeconf.diagnostics import Location
from moeconf.syntax.document import Document, Entry, Path
from moeconf.syntax.limits import MAX_DEPTH, Budget, check_depth

ABSENT: Any = object()

_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?(\.*)([\w.]+)(?:,[^$]*)?\}")

Mapping = dict[Any, Any]


def path_of(key: str | Path) -> Path:
    return tuple(filter(None, key.split("."))) if isinstance(key, str) else key


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Unsettled(Exception):
    """A value that only the launch will know. It stands in a tree, and is raised on reading."""

    def __init__(self, *variables: str) -> None:
        self.variables = variables


class Tree(Document):
    """No mapping is ever changed in place, so a copy is cheap and shares all of them."""

    def __init__(self) -> None:
        super().__init__({})
        self.built_in: list[str] = []
        """The trainer's own configs that `defaults:` names, and that are not among the files."""
        self.chosen: dict[str, Any] = {}
        """The option of each group."""
        self.added: frozenset[str] = frozenset()
        """The keys that a command line gives with a `+`."""
        self._kept: list[Any] = []  # while a mapping lives, no other can take its id
        self._budget = Budget()

    @classmethod
    def of(cls, document: Document) -> "Tree":
        """A tree that can be edited without changing the document."""
        if isinstance(document, Tree):
            tree = copy.copy(document)
            tree.entries, tree._kept = dict(tree.entries), list(tree._kept)
            tree._budget = Budget()
        else:
            tree = cls()
            tree.root = tree.adopt(document)
        return tree

    def adopt(self, document: Document) -> Mapping:
        """Learn the document's places, and return its root."""
        self._kept.append(document)
        self.entries |= document.entries
        self.repeats = self.repeats + document.repeats
        self.aliased = self.aliased | document.aliased
        return cast(Mapping, document.root)

    def _mapping(self, values: Mapping, entries: dict[Any, Entry]) -> Mapping:
        self._budget.spend(len(values), 0, None)
        self._kept.append(values)
        self.entries[id(values)] = entries
        return values

    def placed(self, value: Any, location: Location | None) -> Any:
        """A value from no document, with all of its keys written at `location`, or nowhere."""
        if not isinstance(value, dict):
            return value
        entries = {key: Entry(key, location, None, None) for key in value} if location else {}
        return self._mapping({key: self.placed(value[key], location) for key in value}, entries)

    def nested(self, path: Path, value: Any, location: Location | None) -> Any:
        check_depth(len(path), location)
        for key in reversed(path):
            entries = {key: Entry(key, location, None, None)} if location else {}
            value = self._mapping({key: value}, entries)
        return value

    def without(self, mapping: Mapping, key: Any, *below: Any) -> Mapping:
        values, entries = dict(mapping), dict(self.entries.get(id(mapping), {}))
        if not below:
            values.pop(key, None)
            entries.pop(key, None)
        elif isinstance(values.get(key), dict):
            values[key] = self.without(values[key], *below)
        return self._mapping(values, entries)

    def merged(self, base: Mapping, top: Mapping, depth: int = 0) -> Mapping:
        """As OmegaConf merges: mappings key by key, and anything else as a whole."""
        check_depth(depth, None)
        values, entries = dict(base), dict(self.entries.get(id(base), {}))
        for key, value in top.items():
            if isinstance(value, str) and value == "???" and key in base:
                continue
            if isinstance(value, dict) and isinstance(base.get(key), dict):
                value = self.merged(base[key], value, depth + 1)
            else:
                entries.pop(key, None)
            values[key] = value
            if entry := self.entries.get(id(top), {}).get(key):
                entries[key] = entry
        return self._mapping(values, entries)

    def put(self, path: Path, value: Any, location: Location | None = None) -> None:
        top = self.nested(path, self.placed(value, location), location)
        self.root = self.merged(self.root, top)

    def at(self, path: Path) -> Any:
        """The value as it was written, or `ABSENT`."""
        value = self.root
        for key in path:
            if isinstance(value, Unsettled):
                break
            if not isinstance(value, dict) or key not in value:
                return ABSENT
            value = value[key]
        return value

    def written_at(self, path: Path) -> Location | None:
        """Where this very key stands. None for a trainer's default, and for a mapping's keys."""
        entry = self.entries.get(id(self.at(path[:-1])), {}).get(path[-1]) if path else None
        return entry and entry.location

    def origin(self, path: Path) -> Path:
        """Where the value at `path` comes from, past interpolations that only name another key."""
        end, hops = 1, 0
        while end <= len(path) and hops < MAX_DEPTH:
            value = self.at(path[:end])
            if isinstance(value, str) and (match := _REFERENCE.fullmatch(value)):
                target = (path[:end][: -len(match[1])] if match[1] else ()) + path_of(match[2])
                if self.at(target) is not ABSENT:
                    path, end, hops = target + path[end:], 0, hops + 1
            end += 1
        return path
