"""A job's settings as its file has them, whether moeconf knows what they mean or not."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.config.catalog import OWNERS
from moeconf.diagnostics import Location
from moeconf.fixes.launches import settings_in
from moeconf.jobs import FileJob
from moeconf.jobs.logs import Log
from moeconf.syntax.commands import Word
from moeconf.syntax.document import Document, Path

_Entry = tuple[str, Any, list[Location | None]]
_ECHOES = ("inference_sampling_seed",)
"""Fields that only repeat a setting which means more."""
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class WrittenSettings(NamedTuple):
    values: dict[str, Any]
    """By names that are alike for a flag, a key and a row of a log."""
    of_fields: set[str]
    """The names of those that give a field."""
    dialect: object
    """The same for two files in which the same settings may stand."""


def written_settings(checked: Checked, job: FileJob) -> WrittenSettings:
    assert checked.opened
    file = checked.opened.file
    dialect: object = frozenset(job.job.views)
    if job.launch:
        entries = _in_words(job.launch.started.command.words)
    elif isinstance(log := file.document.root, Log):
        if document := log.config_of(job.name):
            entries = _in_keys(document, document.root, ())
        else:
            entries = ((name, value, [at]) for name, (value, at) in log.rows_of(job.name).items())
        dialect = (Log, dialect if document else None)
    elif job.write is None:  # every key of a config.json that matters gives a field
        return WrittenSettings({}, set(), dialect=None)
    else:
        entries = _in_keys(file.document, file.document.root, ())
    places = {at.location for name, at in job.places.items() if name not in _ECHOES} - {None}
    settings = WrittenSettings({}, set(), dialect)
    for written, value, locations in entries:
        name = written.lstrip("-").replace("-", "_")
        settings.values[name] = _typed(value)
        if name.rpartition(".")[2] in OWNERS or not places.isdisjoint(locations):
            settings.of_fields.add(name)
    return settings


def _in_words(words: list[Word]) -> Iterator[_Entry]:
    for setting in settings_in(words):
        locations = [word.location for word in words[setting.first : setting.last + 1]]
        yield setting.name, list(setting.values) if setting.values else True, locations


def _in_keys(document: Document, section: dict[Any, Any], above: Path) -> Iterator[_Entry]:
    for key, value in section.items():
        path = (*above, key)
        if isinstance(value, dict):
            yield from _in_keys(document, value, path)
        elif key != "$schema":
            name = key if str(key).startswith("--") else ".".join(map(str, path))
            yield name, value, [document.location(*path)]


def _typed(value: Any) -> Any:
    """So that `1e-4` on a command line is the 0.0001 of a log."""
    if isinstance(value, list | tuple):
        values = list(map(_typed, value))
        return values[0] if len(values) == 1 else values
    if value is None or isinstance(value, bool | int):
        return value
    text = str(value)
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)
