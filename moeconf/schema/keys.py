"""The keys that a flat file may have besides its fields."""

import re
from collections.abc import Iterable

from moeconf.rules.values import UNKNOWN_KEY
from moeconf.schema.fields import INTERPOLATION, Schema

_MARKED = "^([_.]|x-)"
_WITHOUT_HELPERS = {"$ref": "#/definitions/without_helpers"}


def definitions(fields: Iterable[str]) -> Schema:
    return {
        "without_helpers": {
            "$comment": "No interpolation in it reads anything but a field or a variable.",
            "not": {
                "type": "string",
                "pattern": rf"{INTERPOLATION}(?!oc\.(env|decode):|({'|'.join(fields)})[}}.\[])",
            },
            "items": _WITHOUT_HELPERS,
            "additionalProperties": _WITHOUT_HELPERS,
        }
    }


def unknown_keys(fields: Iterable[str]) -> Schema:
    """`validate` passes over a key that only serves an interpolation or an anchor.

    A schema cannot see which keys those are. It lets mappings and marked names pass, and any key
    of a file in which an interpolation names something that is no field.
    """
    message = (
        f"{UNKNOWN_KEY.code}: This key is no field. {UNKNOWN_KEY.hint} "
        "If it only holds an anchor, begin its name with x-."
    )
    names = ["$schema", *fields]
    known = f"^({'|'.join(map(re.escape, names))})$"
    has_no_helper = {
        "patternProperties": {_MARKED: False, known: True},
        "additionalProperties": {"not": {"type": "object"}},
    }
    # Validators that ignore `errorMessage` name the key only for this form, which allows no helper.
    only_fields = {
        "properties": dict.fromkeys(names, True),
        "additionalProperties": False,
        "errorMessage": message,
    }
    # They print "'...' was expected".
    stray = {"const": "a field's name as the key", "doNotSuggest": True, "errorMessage": message}
    fields_and_helpers = {
        "patternProperties": {_MARKED: True, known: True},
        "additionalProperties": {"if": {"type": "object"}, "else": stray},
    }
    return {
        "$comment": f"{UNKNOWN_KEY.code} unknown-key",
        "if": _WITHOUT_HELPERS,
        "then": {"if": has_no_helper, "then": only_fields, "else": fields_and_helpers},
    }
