"""The values of one field that meet what a case demands of it, as schemas."""

from collections.abc import Iterator
from typing import Any

from moeconf.config.typecheck import ListOf, MappingOf, Number, Record, Shape, TupleOf
from moeconf.schema.cases import Demands
from moeconf.schema.fields import INTERPOLATION, NUMBER_AS_TEXT, Schema
from moeconf.schema.kinds import ABSENT
from moeconf.schema.paths import Question

_BOUNDS = {
    (">=", True): "minimum",
    (">=", False): "exclusiveMaximum",
    (">", True): "exclusiveMinimum",
    (">", False): "maximum",
}


def meeting(name: str, kinds: list[Any], demands: Demands) -> Iterator[Schema]:
    """Alternatives, of which none matches an interpolation: what that gives is not known here."""
    tests = {question: 1 in demands[question] for question in demands if question.test != "kind"}
    for index in sorted(demands[Question(name, "kind")]):
        kind = kinds[index]
        if isinstance(kind, Shape):
            yield _of_shape(kinds, kind, tests)
        elif kind is not ABSENT:
            yield {"const": kind}


def either(schemas: list[Schema]) -> Schema:
    if len(constants := [schema["const"] for schema in schemas if "const" in schema]) > 1:
        schemas = [{"enum": constants}, *(schema for schema in schemas if "const" not in schema)]
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _of_shape(kinds: list[Any], shape: Shape, tests: dict[Question, bool]) -> Schema:
    for question, answer in tests.items():
        if question.test == "==" and answer:  # a stand-in asks this only of a value that fits
            listed = isinstance(shape, ListOf)
            return {"const": list(question.operand) if listed else question.operand}
    match shape:
        case Number():
            return _number(tests)
        case ListOf():
            return _list(shape, tests)
        case TupleOf():
            return {"type": "array"}
        case MappingOf() | Record():
            return {"type": "object"}
    choices = [{"const": kind} for kind in kinds if isinstance(kind, str)]
    return {"type": "string", "not": either([*choices, {"pattern": INTERPOLATION}])}


def _number(tests: dict[Question, bool]) -> Schema:
    schema: Schema = {"type": "number"}
    excluded: list[Schema] = []
    for (_, test, operand), answer in tests.items():
        if bound := _BOUNDS.get((test, answer)):
            schema[bound] = operand  # a bound is asked about only if it is the tightest yet
        elif answer:
            schema.setdefault("allOf", []).append({"multipleOf": operand})
        else:
            excluded.append({"const" if test == "==" else "multipleOf": operand})
    return schema | ({"not": either(excluded)} if excluded else {})


def _list(shape: ListOf, tests: dict[Question, bool]) -> Schema:
    def operands(test: str, answer: bool) -> list[object]:
        return [q.operand for q in tests if q.test == test and tests[q] == answer]

    if operands("empty", True):
        return {"const": []}
    schema: Schema = {"type": "array"}
    if held := [{"contains": {"const": entry}} for entry in operands("holds", True)]:
        schema |= held[0] if len(held) == 1 else {"allOf": held}
    elif operands("empty", False):
        schema["minItems"] = 1
    if operands("==", False):
        schema["minItems"] = 2  # only single entries are ever compared
    if lacking := [{"const": entry} for entry in operands("holds", False)]:
        # An entry that is yet to be resolved may turn out to be one of these.
        texts = [INTERPOLATION, *[NUMBER_AS_TEXT] * isinstance(shape.item, Number)]
        unresolved = {"type": "string", "pattern": "|".join(texts)}
        schema["items"] = {"not": either([*lacking, unresolved])}
    return schema
