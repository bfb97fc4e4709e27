"""How a field's value is written in LlamaFactory's YAML."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from moeconf.readers.reading import File, Reading
from moeconf.readers.spelling import as_yaml
from moeconf.trainers.bridge.paths import section_of


def set_writer(
    reading: Reading, file: File, renamed: Mapping[str, str], only_keys: Collection[str] | None
) -> None:
    """`renamed` gives the fields of keys. A back end with `only_keys` has extra_config for more."""

    def spell(field: str, value: Any) -> str:
        key = next((key for key in renamed if renamed[key] == field), field)
        if only_keys is not None and key not in only_keys:
            return f'"{section_of(field)}.{field}": {json.dumps(value)} in extra_config'
        return as_yaml(key, value)

    reading.spell = spell
