"""How a field's value is written on slime's command line."""

from collections.abc import Mapping
from typing import Any

from moeconf.readers.megatron.words import Use
from moeconf.readers.reading import Reading
from moeconf.readers.values import Place


def set_writer(
    reading: Reading, uses: list[Use], from_files: Mapping[str, tuple[Any, Place]]
) -> None:
    spell = reading.spell
    reading.spell = lambda field, value: (
        f"--max-tokens-per-gpu {value}" if field == "max_tokens_per_gpu" else spell(field, value)
    )
