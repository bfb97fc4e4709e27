"""Compare tables, and write them in the form that moeconf/trainers/common/tables.py reads."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeconf.trainers.common.tables import (
    RELEASES_FILE,
    TABLE_FILE,
    Sections,
    Table,
    read_releases,
    read_table,
)

DIGESTS = Path(__file__).with_name("digests")
"""For each trainer, a digest of what it said last. The tests find a table edited since."""


def difference(old: Sections, new: Sections) -> dict[str, Any]:
    """The keys that `new` lacks, and the rows that it adds or changes, by section."""
    lacks, rows = {}, {}
    for name in sorted(old | new):
        before, after = old.get(name, {}), new.get(name, {})
        if gone := sorted(before.keys() - after.keys()):
            lacks[name] = gone
        for key in sorted(after):
            # As text, since 1 equals True and 1.0 in Python.
            if key not in before or _text(before[key]) != _text(after[key]):
                rows.setdefault(name, {})[key] = after[key]
    return {"lacks": lacks, "rows": rows}


def changes(old: Sections, new: Sections) -> Iterator[str]:
    """A line for each row that was removed, added or changed."""
    found = difference(old, new)
    for name, keys in found["lacks"].items():
        for key in keys:
            yield f"- {name}: {key}"
    for name, rows in found["rows"].items():
        for key, row in rows.items():
            if key in old.get(name, {}):
                yield f"~ {name}: {key}: {_text(old[name][key])} -> {_text(row)}"
            else:
                yield f"+ {name}: {key}: {_text(row)}"


def write(folder: Path, table: Table, releases: dict[str, Sections]) -> None:
    (folder / TABLE_FILE).write_text(_row_a_line(table._asdict(), 3) + "\n", encoding="utf-8")
    differences = {}
    previous = table.sections
    for version in sorted(releases, key=_numbers, reverse=True):
        differences[version] = difference(previous, releases[version])
        previous = releases[version]
    if differences:
        (folder / RELEASES_FILE).write_text(_row_a_line(differences, 4) + "\n", encoding="utf-8")
    (DIGESTS / f"{folder.name}.txt").write_text(digest_of(folder), encoding="utf-8")


def digest_of(folder: Path) -> str:
    content = _text([read_table(str(folder)), read_releases(str(folder))])
    return hashlib.sha256(content.encode()).hexdigest() + "\n"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _text(row: Any) -> str:
    return json.dumps(row, sort_keys=True)


def _row_a_line(value: Any, levels: int, indent: str = "") -> str:
    """JSON that breaks lines only in the outer levels, so that a changed row is one line."""
    if not (levels and value and isinstance(value, dict)):
        return json.dumps(value)
    inner = indent + " "
    lines = [
        f"{inner}{json.dumps(key)}: {_row_a_line(item, levels - 1, inner)}"
        for key, item in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
