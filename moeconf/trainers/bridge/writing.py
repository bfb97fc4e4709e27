"""How a field's value is written in Megatron Bridge's YAML."""

from collections.abc import Callable

from moeconf.readers.reading import File, Reading
from moeconf.readers.spelling import as_yaml


def set_writer(reading: Reading, file: File, section_of: Callable[[str], str]) -> None:
    reading.spell = lambda field, value: f"{section_of(field)}.{as_yaml(field, value)}"
