"""What the readers of trainers' files share. Such a file leaves the model, and more, to others."""

import os
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.plain import show
from moeconf.formats.document import Path
from moeconf.formats.interpolation import Resolver
from moeconf.formats.limits import Refusal
from moeconf.formats.opening import read_model
from moeconf.formats.reading import MOST_FINDINGS, File, Place, Reading
from moeconf.formats.spelling import as_override
from moeconf.rules.files import MISSPELT_SETTING

_OTHER_NAMES = {
    "num_experts": "num_moe_experts",
    "tensor_parallel_size": "tensor_model_parallel_size",
    "pipeline_parallel_size": "pipeline_model_parallel_size",
    "expert_parallel_size": "expert_model_parallel_size",
}


class Settings:
    """A trainer's file, read value by value, so that what has no bearing is never resolved."""

    def __init__(self, file: File) -> None:
        self.file, self.reading = file, Reading()
        self.reading.report_duplicates(file.document)
        self._resolver = Resolver(file.document.root, file.variable, file.document.location)
        self._guesses = 0

    def resolve(self, value: Any, path: Path, field: str) -> Any:
        """The value without its interpolations, or None once `field` is marked as unreadable."""
        try:
            return self._resolver.resolve(value, path)
        except Refusal as refusal:
            self.reading.refuse(refusal, field)
            return None

    def place(self, path: Path, field: str, value: Any) -> Place:
        spelling = None if path[-1] == field else as_override(".".join(map(str, path)), value)
        return Place(self.file.document.location(*path), spelling)

    def report_if_misspelt(self, key: Any, known: Collection[str], place: Place) -> bool:
        """A trainer has keys of its own, so only one very like a known name counts as a slip."""
        self._guesses += 1
        name = str(key)[:100]
        if self._guesses > 3 * MOST_FINDINGS:
            return False
        plain = name.lower().replace("-", "_")
        meant = _OTHER_NAMES.get(plain) or next(
            iter(get_close_matches(plain, known, 1, 0.92)), None
        )
        if meant is None or meant not in known or (meant in plain and len(plain) > len(meant) + 1):
            return False
        message = f"{show(name)} is no setting of Megatron's"
        self.reading.report(
            MISSPELT_SETTING, message, place.location, [name], f"Did you mean {meant}?"
        )
        if meant not in self.reading.values:
            self.reading.spoil(meant)
        return True

    def find_file(self, name: Any, *inside: str) -> str | None:
        """A file that the config names, from the working directory or else from beside it."""
        if not isinstance(name, str):
            return None
        folders = ["", os.path.dirname(self.file.path or "")]
        paths = [
            os.path.join(folder, os.path.expanduser(name.replace("\0", "")), *inside)
            for folder in folders
        ]
        return next(filter(os.path.isfile, paths), None)

    def add_model(self, name: Any) -> None:
        """Take the architecture from --model or the local folder `name`, or leave it open."""
        model, reading = self.file.model, self.reading
        if model is None and (path := self.find_file(name, "config.json")):
            try:
                model = read_model(path, self.file)
                reading.notes.append(f"the architecture was read from {path}")
            except Refusal as refusal:  # the trainer may well support a model that we cannot map
                reading.notes.append(f"{path} was not used: {refusal.diagnostic.message}")
        if model is None:
            reading.leave_open(ARCHITECTURE)
        reading.fill_from(model)
        reading.leave_open(["moe_router_dtype"])
