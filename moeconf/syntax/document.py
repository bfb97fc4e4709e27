"""A file's values, which remember where they stood."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moeconf.diagnostics import Location

Path = tuple[Any, ...]
"""The keys that lead from the top of a document to a value."""


class Entry(NamedTuple):
    """One key of a mapping, as it was written."""

    key: Any
    location: Location
    text: str | None
    """The characters of a scalar value, before YAML gave them a type."""
    anchor: str | None


class Document:
    """The value of a file, or a mapping that a caller passed."""

    def __init__(self, root: Any = None) -> None:
        self.root = root
        self.repeats: list[tuple[dict[Any, Any], Entry, Entry]] = []
        """Each mapping that has a key twice, with the earlier entry and the later."""
        self.aliased: set[str] = set()
        self.entries: dict[int, dict[Any, Entry]] = {}
        """By the `id` of a mapping, which lets the values themselves stay plain."""

    def entry(self, *path: Any) -> Entry | None:
        """The entry at `path`, or else at the longest start of it that the file spells out."""
        found, value = None, self.root
        for key in path:
            if key not in self.entries.get(id(value), ()):
                break
            found, value = self.entries[id(value)][key], value[key]
        return found

    def location(self, *path: Any) -> Location | None:
        entry = self.entry(*path)
        return entry and entry.location

    def has_section(self, *names: str) -> bool:
        return any(isinstance(self.root.get(name), Mapping) for name in names)

    def is_made_by(self, package: str) -> bool:
        """Whether it is Hydra's description of an object of that package."""
        return str(self.root.get("_target_")).startswith(package)
