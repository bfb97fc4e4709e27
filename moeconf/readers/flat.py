"""Flat YAML or JSON, whose keys are the fields themselves."""

import re
from typing import Any

from moeconf.config.plain import shorten
from moeconf.config.suggestions import suggest
from moeconf.gaps import Gap, Missing
from moeconf.readers.coverage import Coverage
from moeconf.readers.misplaced import is_unmistakable
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.rules.files import BAD_INTERPOLATION, SURPRISING_NUMBER
from moeconf.syntax.document import Document, Entry
from moeconf.syntax.interpolation import Resolver
from moeconf.syntax.limits import MOST_FINDINGS, Refusal


def recognises(document: Document) -> bool:
    """Only a file of nothing but fields. Others come here when no other reader takes them."""
    root = document.root
    return isinstance(root, dict) and "num_layers" in root and root.keys() <= {*FIELDS, "$schema"}


def coverage(document: Document) -> Coverage:
    values = document.root.values()
    entries = [entry for value in values if type(value) is list for entry in value]
    texts = [value for value in (*values, *entries) if isinstance(value, str)]
    found = Coverage(document)
    found.add((), FIELDS, silent=_keys_named_in(texts) - FIELDS.keys())
    return found


def read(file: File) -> list[Reading]:
    reading, document = Reading(), file.document
    reading.report_duplicates(document)
    used = set()
    for key, value in document.root.items():
        entry = document.entry(key)
        reading.set(key, value, entry and Place(entry.location))
        if entry and entry.anchor in document.aliased:
            used.add(key)
        if entry and key not in file.overrides:
            _check_number(reading, entry, value)
    reading.values.pop("$schema", None)
    reading.override(file.overrides)
    reading.fill_from(file.model)
    used |= _interpolate(reading, file)
    for key in list(used - FIELDS.keys())[:MOST_FINDINGS]:
        if key in reading.values and _is_helper(key, reading.values):
            helper = reading.values.pop(key)
            if _hides_a_setting(helper, reading.values):
                reading.gaps.append(Gap(Missing.UNREAD_KEYS, shorten(str(key))))
    return [reading]


def _check_number(reading: Reading, entry: Entry, value: Any) -> None:
    text = entry.text or ""
    if type(value) in (int, float) and re.fullmatch(r"0+[1-7][0-7]+|.*:.*", text):
        message = f"{entry.key} is written {text}, which YAML reads as {value}"
        reading.report(SURPRISING_NUMBER, message, entry.location, [str(entry.key)])


def _interpolate(reading: Reading, file: File) -> set[Any]:
    """Resolve every value, and return the keys that others refer to."""
    values = dict(reading.values)
    resolver = Resolver(
        values,
        file.variable,
        lambda *path: None if path and path[0] in file.overrides else file.document.location(*path),
    )
    for key, value in values.items():
        if file.path is None and not _holds_interpolation(value):
            continue
        try:
            reading.values[key] = resolver.resolve(value, (key,))
        except Refusal as refusal:
            too_many = len(reading.spoiled) >= MOST_FINDINGS
            if refusal.diagnostic.code != BAD_INTERPOLATION.code or too_many:
                raise
            reading.refuse(refusal, str(key))
    # A helper does not become a stray key because the value that named it is overridden.
    replaced = [file.document.root.get(key) for key in file.overrides]
    texts = [value for value in replaced if isinstance(value, str)]
    return resolver.referenced | _keys_named_in(texts)


def _keys_named_in(texts: list[str]) -> set[str]:
    return set(re.findall(r"\$\{([\w-]+)", " ".join(texts)))


def _holds_interpolation(value: Any) -> bool:
    """A caller's containers may be anything, even circular, so only their entries are looked at."""
    if type(value) is dict:
        value = list(value.values())
    entries = value if type(value) is list else [value]
    return any(isinstance(entry, str) and "${" in entry for entry in entries)


def _is_helper(key: Any, values: dict[Any, Any]) -> bool:
    """Whether a key that others draw on is there for that alone, and is no misspelt field."""
    if isinstance(values[key], dict) or str(key).startswith(("_", ".", "x-")):
        return True
    meant = suggest(str(key), FIELDS)
    return meant is None or meant in values


def _hides_a_setting(helper: Any, values: dict[Any, Any]) -> bool:
    """Whether a helper has a setting of Megatron's that never reaches the top level."""
    names = helper.keys() & FIELDS.keys() if isinstance(helper, dict) else ()
    return any(is_unmistakable(name) and name not in values for name in names)
