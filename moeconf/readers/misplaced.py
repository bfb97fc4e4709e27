"""Megatron's settings in places of a file where its trainer never looks."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from moeconf.config.plain import shorten
from moeconf.gaps import Gap, Missing
from moeconf.readers.changes import SetOption
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import place_of
from moeconf.readers.values import FIELDS
from moeconf.rules.files import MISPLACED_SETTING
from moeconf.syntax.document import Document, Path
from moeconf.syntax.limits import MOST_FINDINGS

_UNMISTAKABLE = re.compile(r"_model_parallel_|expert_tensor_|^moe_|^num_moe_|^recompute_")


def is_unmistakable(field: str) -> bool:
    """Whether no part of a trainer but the model would have a setting of this name."""
    return bool(_UNMISTAKABLE.search(field))


def report_misplaced(
    reading: Reading, document: Document, is_idle: Callable[[Path, str], bool]
) -> None:
    """Report each key that names a field, alone or after dots, and that `is_idle` there."""
    found = (pair for pair in _fields_named(document.root, ()) if is_idle(*pair))
    for path, field in itertools.islice(found, MOST_FINDINGS):
        message = f"{'.'.join(map(str, path))} has no effect there"
        places = (c for c in reading.changes({field: "..."}) if not isinstance(c, SetOption))
        if (proper := next(map(place_of, places), None)) is None:
            hint = "Remove it: the trainer has no such setting."
        elif "." in str(path[-1]):
            hint = f"Nest the keys instead of joining them with dots: {proper}."
        else:
            hint = f"Move it to {proper}."
        reading.report(MISPLACED_SETTING, message, document.location(*path), [field], hint)
        reading.gaps.append(Gap(Missing.UNREAD_KEYS, shorten(".".join(map(str, path)))))


def _fields_named(section: dict[Any, Any], path: Path) -> Iterator[tuple[Path, str]]:
    for key, value in section.items():
        if isinstance(value, dict) and value and len(path) < 8:
            yield from _fields_named(value, (*path, key))
        elif (field := str(key).rpartition(".")[2]) in FIELDS:
            yield (*path, key), field
