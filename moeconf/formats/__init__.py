"""The readers. Each translates one format into jobs, and judges nothing.

A reader is a module with `recognises(document) -> bool` and `read(file) -> list[Reading]`.
"""

import importlib
from collections.abc import Callable

from moeconf.formats import flat
from moeconf.formats.document import Document
from moeconf.formats.reading import File, Reading

READERS = ("flat", "megatron", "unsupported", "llamafactory", "huggingface", "bridge")
"""They are asked in this order, and imported only when their turn comes."""


def reader_for(document: Document) -> Callable[[File], list[Reading]]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in READERS)
    return next((module for module in modules if module.recognises(document)), flat).read  # type: ignore[no-any-return]
