"""The flag tables on disk, as scripts/generate_flag_table.py writes them from the real parsers.

flags.json holds the table of 0.20. differences.json holds, for each other release, how it differs
from its neighbour on the way to 0.20.
"""

import functools
import json
import os
from typing import Any

BASE = "0.20"

Table = dict[str, dict[str, Any]]
"""`flags` has a row for each spelling, and `defaults` a value for each destination."""


@functools.cache
def load(name: str) -> Any:
    with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
        return json.load(file)


@functools.cache
def stored_tables() -> dict[str, Table]:
    """The table of each minor release, the oldest first."""
    tables = {BASE: load("flags.json")}
    for minor, change in load("differences.json").items():
        tables[minor] = {
            section: {key: row for key, row in rows.items() if key not in change["lacks"]}
            | change[section]
            for section, rows in tables[change["from"]].items()
        }
    return dict(sorted(tables.items()))
