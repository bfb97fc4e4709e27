"""The JSON objects in which LlamaFactory takes the Megatron settings that it has no key for."""

import json
from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.readers.opening import mapping_in
from moeconf.readers.reading import Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, Place
from moeconf.rules.files import MISPLACED_SETTING
from moeconf.syntax.document import Path
from moeconf.syntax.limits import Refusal
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.precision import apply_recipe
from moeconf.trainers.bridge.tables import KEYS, SECTIONS
from moeconf.trainers.bridge.values import set_field
from moeconf.trainers.common.settings import Settings
from moeconf.trainers.llamafactory.rules import BAD_EXTRA_CONFIG

_QUOTED_BOOLEANS = {"true": True, "false": False}


class _Entry(NamedTuple):
    name: Any
    value: Any
    place: Place


def read_extra_config(settings: Settings, given: Any) -> None:
    """The Bridge back end's object, whose keys are dotted paths into Bridge's config."""
    reading = settings.reading
    for path, value, place in _entries(settings, "extra_config", given):
        section, dot, key = str(path).partition(".")
        is_setting = bool(dot) or value is None or section == "env_vars"
        if section == "model" and f"mixed_precision.{key}" in KEYS and key in FIELDS:
            _report_overwritten(reading, key, value, place)
        elif field := field_at(path):
            set_field(reading, field, value, place)
        elif path == "mixed_precision" and isinstance(value, str):
            apply_recipe(reading, value, place)
        elif section == "model" and dot:
            if not settings.report_if_misspelt(key, FIELDS, place):
                reading.notes.append(f"{path} in extra_config is no field, and went unchecked")
        elif section not in SECTIONS or not is_setting:
            message = f"the key {show(path)} of extra_config is no path to a setting of Bridge's"
            hint = f'Write "model.{path}".' if path in FIELDS else None
            reading.report(BAD_EXTRA_CONFIG, message, place.location, ["extra_config"], hint)


def _report_overwritten(reading: Reading, field: str, value: Any, place: Place) -> None:
    """Bridge applies its precision recipe at start-up, which is after extra_config."""
    given = Reading()
    set_field(given, field, value, place)
    if given.values.get(field) != reading.values.get(field):
        message = f"model.{field} in extra_config has no effect: mixed_precision overwrites it"
        hint = "Name a recipe that has this value in mixed_precision."
        reading.report(MISPLACED_SETTING, message, place.location, [field], hint)


def read_additional_configs(settings: Settings, given: Any) -> None:
    """mcore_adapter's object, whose keys are plain fields."""
    for name, value, place in _entries(settings, "additional_configs", given):
        if name in FIELDS:
            settings.reading.set(name, value, place)
        else:
            settings.report_if_misspelt(name, FIELDS, place)


def _entries(settings: Settings, key: str, given: Any) -> list[_Entry]:
    if given is None:
        return []
    try:
        return _open(settings, key, given)
    except Refusal as refusal:
        settings.reading.refuse(refusal, key)
        return []


def _open(settings: Settings, key: str, given: Any) -> list[_Entry]:
    """The entries of a mapping that is given as such, as JSON text or as the path of a file."""
    file = settings.file
    document, mapping = file.document, given
    location = document.location(key)
    prefix: Path = (key,)
    if isinstance(given, str) and given.strip().startswith("{"):
        mapping = _parsed(key, given, location)
    elif isinstance(given, str):
        path = file.find(given.strip())
        if path is None:
            message = f"{key} names {show(given)}, which is no file"
            raise Refusal(BAD_EXTRA_CONFIG, message, location)
        document = mapping_in(file.loader.read(path))
        mapping, prefix = document.root, ()
    if not isinstance(mapping, dict):
        raise Refusal(BAD_EXTRA_CONFIG, f"{key} is {show(mapping)}, not a JSON object", location)
    entries = []
    for name, value in mapping.items():
        place = Place(document.location(*prefix, name), f"{key}'s {as_override(name, value)}")
        entries.append(_Entry(name, value, place))
    return entries


def _parsed(key: str, text: str, location: Location | None) -> dict[str, Any]:
    """LlamaFactory reads a quoted true or false in JSON text as the boolean."""
    try:
        parse_document(Source(key, text))  # for its limits
        mapping: dict[str, Any] = json.loads(text)
    except (Refusal, ValueError) as error:
        cause = error.diagnostic.message if isinstance(error, Refusal) else error
        raise Refusal(BAD_EXTRA_CONFIG, f"{key} is no valid JSON: {cause}", location) from None
    for name, value in mapping.items():
        if isinstance(value, str):
            mapping[name] = _QUOTED_BOOLEANS.get(value.lower(), value)
    return mapping
