"""How a field's value is written as one of ms-swift's options."""

import functools
import json
import shlex
from typing import Any

from moeconf.config.catalog import JOB_SETTINGS
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import as_option, as_yaml
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document
from moeconf.trainers.swift import table
from moeconf.trainers.swift.options import Option


def set_writer(
    reading: Reading, document: Document, command: Command | None, options: list[Option]
) -> None:
    is_packed = any(option.name == "packing_length" for option in options)
    lengths = "packing_length" if is_packed else "max_length"
    reading.spell = functools.partial(_spell, bool(document.root), lengths)


def _spell(in_yaml: bool, lengths: str, field: str, value: Any) -> str:
    name = {**table.OPTION_OF, "seq_length": lengths}.get(field, field)
    if name not in table.OPTIONS:
        if field in JOB_SETTINGS:
            return as_option(field, value)
        return f'"{field}": {json.dumps(value)} in megatron_extra_kwargs'
    if value is None and field not in ("recompute_granularity", "moe_router_dtype"):
        return f"remove {name if in_yaml else f'--{name}'}"
    value = "none" if value is None else value
    if in_yaml:
        return as_yaml(name, value)
    entries = value if isinstance(value, list) else [value]
    words = (str(entry).lower() if type(entry) is bool else str(entry) for entry in entries)
    return f"--{name} {shlex.join(words)}"
