"""The readers. Each translates one format into jobs, and judges nothing.

A reader is a module with `recognises(document) -> bool` and `read(file) -> list[Reading]`. If
its trainer has a command, it also has `runs(command) -> bool` and `read_command(command, file)`.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from moeconf.formats import flat
from moeconf.formats.commands import Command
from moeconf.formats.document import Document
from moeconf.formats.reading import File, Reading

READERS = (
    "flat",
    "argument_table",
    "slime",
    "shell",
    "megatron",
    "hydra",
    "nemo_rl",
    "verl",
    "llamafactory",
    "swift",
    "huggingface",
    "bridge",
)
"""They are asked in this order, and imported only when their turn comes."""


def _readers() -> Iterator[Any]:
    return (importlib.import_module(f"{__name__}.{name}") for name in READERS)


def reader_for(document: Document) -> Callable[[File], list[Reading]]:
    return next((module for module in _readers() if module.recognises(document)), flat).read  # type: ignore[no-any-return]


def command_reader_for(command: Command) -> Callable[[Command, File], list[Reading]] | None:
    """None for a command that trains nothing with Megatron. At most one reader may claim it."""
    with_commands = (module for module in _readers() if hasattr(module, "runs"))
    return next((module.read_command for module in with_commands if module.runs(command)), None)
