"""A config that is merged from files and overrides, and remembers where each value was written."""

import copy
import itertools
import re
from typing import Any, cast

from moeconf.diagnostics import Location
from moeconf.syntax.commands import Cause
from moeconf.syntax.document import Document, Entry, Path
from moeconf.syntax.limits import MAX_DEPTH, Budget, check_depth

ABSENT: Any = object()
MISSING = "???"
"""OmegaConf's mark for a value that must still be given."""

_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?(?P<dots>\.*)(?P<key>[\w.]+)(?:,[^$]*)?\}")

Mapping = dict[Any, Any]


def path_of(key: str | Path) -> Path:
    return tuple(filter(None, key.split("."))) if isinstance(key, str) else key


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Unsettled(Exception):
    """A value that only the launch will know. It stands in a tree, and is raised on reading."""

    def __init__(self, *causes: Cause, text: str = "") -> None:
        self.causes = causes
        self.text = text
        """The value with its unknown parts as they were written, where a shell gives it."""


class Refused(Unsettled):
    """Stands for a value that Hydra refuses. A finding has said so already."""


class Tree(Document):
    """No mapping is changed once it is in the tree, so a copy is cheap and shares all of them."""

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

    def _copy(self, mapping: Mapping) -> Mapping:
        return self._mapping(dict(mapping), dict(self.entries.get(id(mapping), {})))

    def placed(self, value: Any, location: Location | None) -> Any:
        """A value from no document, with all of its keys written at `location`, or nowhere."""
        if not isinstance(value, dict):
            return value
        entries = {key: _entry_at(key, location) for key in value} if location else {}
        return self._mapping({key: self.placed(value[key], location) for key in value}, entries)

    def nested(self, path: Path, value: Any, location: Location | None) -> Any:
        check_depth(len(path), location)
        for key in reversed(path):
            entries = {key: _entry_at(key, location)} if location else {}
            value = self._mapping({key: value}, entries)
        return value

    def without(self, holder: Any, key: Any, *below: Any) -> Any:
        """A mapping or a list, less the value at the end of the keys."""
        key = _key_in(holder, key)
        if key is ABSENT:
            return holder
        result = self._copy(holder) if isinstance(holder, dict) else list(holder)
        if below:
            result[key] = self.without(holder[key], *below)
        else:
            del result[key]
            self.entries.get(id(result), {}).pop(key, None)
        return result

    def merged(self, base: Mapping, top: Mapping) -> Mapping:
        """As OmegaConf merges two configs: mappings key by key, and anything else as a whole."""
        root = self._copy(base)
        self._merge_into(root, top, root, ())
        return root

    def _merge_into(self, section: Mapping, top: Mapping, root: Mapping, path: Path) -> None:
        """`section` is a fresh copy, which stands at `path` in `root`."""
        check_depth(len(path), None)
        entries, top_entries = self.entries[id(section)], self.entries.get(id(top), {})
        for key, value in top.items():
            if isinstance(value, str) and value == MISSING and key in section:
                continue
            old = section.get(key)
            if isinstance(value, dict) and isinstance(old, str):
                # A reference to another section is replaced by a copy of it, and then merged.
                old = _value_at(root, _origin(root, (*path, key)))
            if isinstance(value, dict) and isinstance(old, dict):
                section[key] = self._copy(old)
                self._merge_into(section[key], value, root, (*path, key))
            else:
                section[key] = value
                entries.pop(key, None)
            if key in top_entries:
                entries[key] = top_entries[key]

    def put(self, path: Path, value: Any, location: Location | None = None) -> None:
        """As an override does: what is no section on the way, a reference included, becomes one."""
        check_depth(len(path), location)
        value = self.placed(value, location)
        is_merged = isinstance(value, dict) and isinstance(self.at(path), dict)
        self.root = holder = self._copy(self.root)
        for step, following in itertools.pairwise(path):
            old = _value_at(holder, (step,))
            if isinstance(old, list) and _key_in(old, following) is not ABSENT:
                inner: Any = list(old)
            else:
                inner = self._copy(old if isinstance(old, dict) else {})
            self._assign(holder, step, inner, location)
            holder = inner
        if is_merged:
            section = self._copy(self.at(path))
            self._assign(holder, path[-1], section, location)
            self._merge_into(section, value, self.root, path)
        else:
            self._assign(holder, path[-1], value, location)

    def _assign(self, holder: Any, step: Any, value: Any, location: Location | None) -> None:
        if isinstance(holder, list):
            holder[int(step)] = value
            return
        stays_a_section = isinstance(value, dict) and isinstance(holder.get(step), dict)
        holder[step] = value
        if location:
            self.entries[id(holder)][step] = _entry_at(step, location)
        elif not stays_a_section:
            self.entries[id(holder)].pop(step, None)

    def at(self, path: Path) -> Any:
        """The value as it was written, or `ABSENT`."""
        return _value_at(self.root, path)

    def written_at(self, path: Path) -> Location | None:
        """Where this very key stands. None for a trainer's default, and for a mapping's keys."""
        entry = self.entries.get(id(self.at(path[:-1])), {}).get(path[-1]) if path else None
        return entry and entry.location

    def origin(self, path: Path) -> Path:
        """Where the value at `path` comes from, past interpolations that only name another key."""
        return _origin(self.root, path)


def find_clash(base: Any, top: Any, path: Path = ()) -> Path | None:
    """Where merging would put a list over a mapping or the reverse, which OmegaConf refuses."""
    check_depth(len(path), None)
    if {type(base), type(top)} == {dict, list}:
        return path
    if isinstance(base, dict) and isinstance(top, dict):
        for key in top:
            if key in base and (clash := find_clash(base[key], top[key], (*path, key))):
                return clash
    return None


def _entry_at(key: Any, location: Location) -> Entry:
    return Entry(key, location, None, None)


def _key_in(holder: Any, step: Any) -> Any:
    """The key or the index that a step of a path names, or `ABSENT`."""
    if isinstance(holder, dict):
        return step if step in holder else ABSENT
    if isinstance(holder, list) and re.fullmatch("[0-9]{1,9}", str(step)):
        return int(step) if int(step) < len(holder) else ABSENT
    return ABSENT


def _value_at(root: Any, path: Path) -> Any:
    value = root
    for step in path:
        if isinstance(value, Unsettled):
            break
        key = _key_in(value, step)
        if key is ABSENT:
            return ABSENT
        value = value[key]
    return value


def _origin(root: Any, path: Path) -> Path:
    for _ in range(MAX_DEPTH):
        target = _past_first_reference(root, path)
        if target is None:
            break
        path = target
    return path


def _past_first_reference(root: Any, path: Path) -> Path | None:
    value = root
    for end, step in enumerate(path, 1):
        value = _value_at(value, (step,))
        if isinstance(value, str) and (match := _REFERENCE.fullmatch(value)):
            # Each leading dot goes up one level, and none means the top.
            start = path[:end][: -len(match["dots"])] if match["dots"] else ()
            target = start + path_of(match["key"])
            return None if _value_at(root, target) is ABSENT else target + path[end:]
    return None
