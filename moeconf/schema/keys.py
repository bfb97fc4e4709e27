"""The keys that a flat file may have besides its fields."""

from collections.abc import Iterable

from moeconf.rules.values import UNKNOWN_KEY
from moeconf.schema.fields import INTERPOLATION, Schema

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
    return {
        "$comment": f"{UNKNOWN_KEY.code} unknown-key",
        "if": _WITHOUT_HELPERS,
        "then": {
            "patternProperties": {rf"^([_.]|x-|(\$schema|{'|'.join(fields)})$)": True},
            "additionalProperties": {"type": "object", "errorMessage": message},
        },
    }
