"""The schema of one field, from its declaration."""

from types import NoneType
from typing import Any

from moeconf.config.catalog import Field
from moeconf.config.typecheck import (
    NUMERIC_TEXT,
    VERSION_TEXT,
    AnyOf,
    Anything,
    Boolean,
    Choice,
    Instance,
    ListOf,
    MappingOf,
    Number,
    Record,
    Shape,
    TupleOf,
    VersionText,
)

Schema = dict[str, Any]

INTERPOLATION = r"\$\{"
NUMBER_AS_TEXT = f"^{NUMERIC_TEXT}$"
_PATTERN_EXPRESSION = r"^[\s0-9+*(),\[\]]+$"
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def field_schema(field: Field) -> Schema:
    schema: Schema = {"description": " ".join(field.doc.split())}
    if not field.required:
        schema["default"] = field.default
    if field.deprecated:
        schema["deprecationMessage"] = f"{field.name} is deprecated. {field.deprecated}"
    return schema | _value_schema(field.shape)


def options(shape: Shape) -> list[Shape]:
    """The alternatives of a shape that a file can hold, which are all but callables."""
    if isinstance(shape, AnyOf):
        return [option for member in shape.options for option in options(member)]
    return [] if isinstance(shape, Instance) and shape.kind not in (str, NoneType) else [shape]


def _value_schema(shape: Shape) -> Schema:
    """The values of a shape, and the text that `validate` turns into one.

    A keyword concerns only its own type, so the alternatives share one schema. Editors word their
    messages better for that than for an `anyOf`.
    """
    types: list[str] = []
    choices: list[Any] = []
    texts = [INTERPOLATION]
    keywords: Schema = {}
    for option in options(shape):
        match option:
            case Anything():
                return {}
            case Choice():
                choices += option.choices
                texts += [f"^{choice}$" for choice in option.choices if type(choice) is int]
            case Instance():
                types.append("string" if option.kind is str else "null")
            case VersionText():
                types.append("number")
                texts.append(f"^{VERSION_TEXT}$")
            case Boolean():
                types.append("boolean")
            case Number():
                types.append("integer" if option.whole else "number")
                texts.append(NUMBER_AS_TEXT)
                bounds = zip(_BOUNDS, option.bounds, strict=True)
                keywords |= {word: bound for word, bound in bounds if bound is not None}
            case ListOf():
                types.append("array")
                texts += [_PATTERN_EXPRESSION] * option.expression
                keywords["items"] = _value_schema(option.item)
            case TupleOf():
                types.append("array")
                keywords["items"] = [_value_schema(item) for item in option.items]
                keywords["minItems"] = keywords["maxItems"] = len(option.items)
            case MappingOf():
                types.append("object")
                keywords |= _mapping_keywords(option)
            case Record():
                types.append("object")
                items = {name: _value_schema(item) for name, item in option.items.items()}
                keywords |= {"properties": items, "additionalProperties": False}
                keywords |= {"required": option.required} if option.required else {}
            case _:
                raise TypeError(f"no schema is known for {option.describe()}")
    if "string" not in types:
        types.append("string")
        keywords["pattern"] = "|".join(texts)
    # Left to themselves, editors would show the pattern and list text among the types.
    expected = ", or ".join(option.describe() for option in options(shape))
    keywords["errorMessage"] = f"Expected {expected}."
    schema = {"type": types if len(types) > 1 else types[0], **keywords}
    if not choices:
        return schema
    # The choices alone would mislead where a list or a mapping is welcome too.
    others = {"errorMessage": keywords["errorMessage"]} if set(types) - {"string", "null"} else {}
    return {"anyOf": [{"enum": choices} | others, schema]}


def _mapping_keywords(shape: MappingOf) -> Schema:
    item = _value_schema(shape.item)
    if isinstance(shape.key, Choice):
        return {"properties": dict.fromkeys(shape.key.choices, item), "additionalProperties": False}
    return {"additionalProperties": item}
