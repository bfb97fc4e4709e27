"""JSON as a `Document`. The standard parser reads the values, and the keys are then located."""

import json
import re
from collections.abc import Iterator
from typing import Any

from moeconf.diagnostics import Location
from moeconf.rules.files import BAD_SYNTAX
from moeconf.syntax.document import Document, Entry
from moeconf.syntax.limits import Budget, Refusal, check_depth, too_deep
from moeconf.syntax.source import Source

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"(\s*+:)?')
_SLIPS = {
    r"//|/\*|#": "Remove the comment: JSON has none.",
    "[\u201c\u201d\u2018\u2019']": "Use straight double quotes.",
    "[\xa0\u200b]": "Replace the no-break space here with an ordinary one.",
    r"[}\]]": "Remove the comma before the closing bracket.",
    "True|False|None": "JSON writes true, false and null.",
    r"<{7}|={7}|>{7}": "Resolve the merge conflict.",
}


class _Pairs(list[tuple[str, Any]]):
    """An object's entries, repeated keys included."""


def parse_json(source: Source) -> Document:
    try:
        root = json.loads(source.text, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        hint = next((h for s, h in _SLIPS.items() if re.match(s, source.text[error.pos :])), None)
        raise Refusal(
            BAD_SYNTAX, f"invalid JSON: {error.msg}", source.locate(error.pos), hint
        ) from None
    except ValueError:
        raise Refusal(BAD_SYNTAX, "invalid JSON: a number has thousands of digits") from None
    except RecursionError:
        raise too_deep(None) from None
    document, budget, places = Document(), Budget(), _key_places(source)
    replaced = []  # while a mapping lives, no other can take its id

    def build(value: Any, depth: int) -> Any:
        budget.spend(1, 0, None)
        if not isinstance(value, list):
            return value
        check_depth(depth + 1, None)
        if type(value) is list:
            return [build(item, depth + 1) for item in value]
        values: dict[str, Any] = {}
        entries = document.entries[id(values)] = {}
        for key, item in value:
            entry = Entry(key, next(places), None, None)
            if key in entries:
                document.repeats.append((values, entries[key], entry))
                replaced.append(values[key])
            values[key], entries[key] = build(item, depth + 1), entry
        return values

    document.root = build(root, 0)
    return document


def _key_places(source: Source) -> Iterator[Location]:
    text, line, line_start, counted = source.text, 1, 0, 0
    for string in _STRING.finditer(text):
        if string[1]:
            if breaks := text.count("\n", counted, string.start()):
                line, line_start = line + breaks, text.rindex("\n", 0, string.start()) + 1
            counted = string.start()
            yield Location(source.path, line, counted - line_start + 1)
