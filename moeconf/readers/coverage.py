"""How much of a file a reader understands. That, and no list of names, tells whose file it is."""

import itertools
from collections.abc import Collection, Container, Iterable
from typing import Any

from moeconf.config.suggestions import suggest
from moeconf.syntax.document import Document, Path

_MOST_GUESSES = 12
_FEW, _MANY = 4, 8
"""Counts of strange settings. Fewer than a few are mistakes, and not another format."""
_MOST_COUNTED = 1000


class Coverage:
    """A count of the settings that a reader knows, and of those that are strange to it."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.known = self.strange = 0
        self.slips = 0
        """Those of the known ones that are misspelt."""
        self.strange_paths: list[Path] = []
        self.has_other_outline = False
        """Even the outline of the file is not that of the reader's format."""
        self._guesses = 0

    def add(self, section: Path, names: Collection[str], silent: Container[Any] = ()) -> None:
        """Count the keys of a mapping. The `silent` ones say nothing about whose file it is.

        A misspelling of one of the `names` counts as that name.
        """
        mapping = self.document.root
        for step in section:
            mapping = mapping[step]
        for key, value in mapping.items():
            if key in silent:
                continue
            if key in names:
                self.known += 1
            elif self._is_helper((*section, key)):
                continue
            elif self._is_slip(key, names):
                self.known += 1
                self.slips += 1
            else:
                self.add_strange((*section, key), value)

    def add_strange(self, path: Path, value: Any) -> None:
        """Inside a known section, a whole mapping is one setting: a subclass may have added it."""
        settings = _leaves(value) if len(path) == 1 else [value]
        self.strange += sum(1 for _ in itertools.islice(settings, _MOST_COUNTED))
        self.strange_paths.append(path)

    @property
    def is_foreign(self) -> bool:
        is_half_strange = self.strange >= _FEW and self.strange > self.known
        is_a_third_strange = self.strange >= _MANY and 2 * self.strange > self.known
        return is_half_strange or is_a_third_strange or self.has_other_outline

    @property
    def is_nothing_known(self) -> bool:
        """Among strange keys, a likeness to a known one is chance."""
        return self.known == self.slips and self.strange > self.slips

    def _is_helper(self, path: Path) -> bool:
        """Whether a key is there for others to draw on."""
        if isinstance(path[-1], str) and path[-1].startswith(("_", ".", "x-", "$")):
            return True
        entry = self.document.entry(*path)
        return entry is not None and entry.key == path[-1] and entry.anchor in self.document.aliased

    def _is_slip(self, key: Any, names: Collection[str]) -> bool:
        if not isinstance(key, str):
            return False
        name = key.rpartition(".")[2]
        if name.lower().strip("-").replace("-", "_") in names:
            return True
        self._guesses += 1
        return self._guesses <= _MOST_GUESSES and suggest(name, names) is not None


def _leaves(value: Any, depth: int = 8) -> Iterable[Any]:
    if isinstance(value, dict) and value and depth:
        return (leaf for item in value.values() for leaf in _leaves(item, depth - 1))
    return [value]
