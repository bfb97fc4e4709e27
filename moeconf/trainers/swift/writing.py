"""How new values are written as ms-swift's options, on its command or in its YAML."""

from collections.abc import Mapping
from typing import Any

from moeconf.config.catalog import JOB_SETTINGS
from moeconf.diagnostics import Edit
from moeconf.readers.changes import (
    Change,
    RemoveFlag,
    RemoveKey,
    SetEntry,
    SetFlag,
    SetKey,
    SetOption,
)
from moeconf.readers.reading import Reading
from moeconf.syntax.commands import Command
from moeconf.syntax.document import Document, Path
from moeconf.trainers.swift import table
from moeconf.trainers.swift.options import Option

_EXTRA = "megatron_extra_kwargs"
_TAKE_NONE = ("recompute_granularity", "moe_router_dtype")
"""The options that are on by default, and that the word `none` turns off."""


def set_writer(
    reading: Reading,
    document: Document,
    command: Command | None,
    options: list[Option],
    overridden: Mapping[str, str],
) -> None:
    reading.write = _OptionWriter(document, command, options, overridden).changes


class _OptionWriter:
    def __init__(
        self,
        document: Document,
        command: Command | None,
        options: list[Option],
        overridden: Mapping[str, str],
    ) -> None:
        self.document, self.options, self.overridden = document, options, overridden
        self.is_script = command is not None
        # A command's own options win over those of its YAML. On Ray, only the YAML counts.
        self.uses_flags = self.is_script and not document.has_section("train")

    def changes(self, edit: Edit) -> list[Change]:
        return [change for setting in edit.items() for change in self._changes(*setting)]

    def _changes(self, field: str, value: Any) -> list[Change]:
        name = table.OPTION_OF.get(field, field)
        if field == "seq_length":
            name = "packing_length" if self._uses("packing_length") else "max_length"
        if field in self.overridden:
            return [SetOption(self.overridden[field], value, is_given=True)]
        if self._is_extra(field):
            return [SetEntry(self._place(_EXTRA), field, value)]
        if name not in table.OPTIONS and not self._uses(name):
            has_no_place = field in JOB_SETTINGS or field in ("megatron_version", "ignored_rules")
            if has_no_place:
                return [SetOption(field, value)]
            return [SetEntry(self._place(_EXTRA), field, value)]
        if value is None and field not in _TAKE_NONE:
            return self._removals(name)
        value = "none" if value is None else value
        place = self._place(name, in_yaml=not self.uses_flags)
        if isinstance(place, SetKey):
            return [place._replace(value=value)]
        entries = value if isinstance(value, list) else [value]
        words = (str(entry).lower() if type(entry) is bool else str(entry) for entry in entries)
        negated = [RemoveFlag(f"--no_{name}")] if self._uses(f"no_{name}") else []
        return [*negated, place._replace(values=tuple(words))]

    def _uses(self, name: str) -> list[Option]:
        return [option for option in self.options if option.name == name]

    def _is_extra(self, field: str) -> bool:
        """Whether the field stands in megatron_extra_kwargs, which has the last word."""
        words = (word for option in self._uses(_EXTRA)[-1:] for word in option.words)
        return any(f"{quote}{field}{quote}" in word.text for word in words for quote in "\"'")

    def _place(self, name: str, in_yaml: bool | None = None) -> SetKey | SetFlag:
        """By default, the place where the option stands now."""
        if in_yaml is None:
            in_yaml = not self.uses_flags or any(use.in_yaml for use in self._uses(name)[-1:])
        if not in_yaml:
            return SetFlag(f"--{name}", (), (f"--{name.replace('_', '-')}",))
        return SetKey((self._keys(name) or [self._usual_key(name)])[-1], None, self._file())

    def _usual_key(self, name: str) -> Path:
        """On Ray, the driver reads the settings of offloading, so they stand outside the groups."""
        if not self.document.has_section("train") or name.startswith(("sleep_", "offload_")):
            return (name,)
        return ("rollout" if name.startswith("vllm_") else "train", name)

    def _keys(self, name: str) -> list[Path]:
        """Where the YAML has an option. The last of these counts."""
        root = self.document.root
        sections: dict[Path, Any] = {(): root}
        for group in ("train", "rollout") if name.startswith("vllm_") else ("train",):
            if self.document.has_section(group):
                sections[group,] = root[group]
        return [
            (*above, key)
            for above, section in sections.items()
            for key in section
            if str(key).replace("-", "_") == name
        ]

    def _removals(self, name: str) -> list[Change]:
        changes: list[Change] = [RemoveKey(keys, self._file()) for keys in self._keys(name)]
        if any(not use.in_yaml for use in self._uses(name)):
            changes.append(RemoveFlag(f"--{name}", (f"--{name.replace('_', '-')}",)))
        return changes

    def _file(self) -> str | None:
        """The YAML file, if it is a script that is checked."""
        location = self.document.location(next(iter(self.document.root), None))
        return location.path if location and self.is_script else None
