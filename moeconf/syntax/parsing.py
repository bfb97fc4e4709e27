"""YAML and JSON as plain values that remember where they stood.

The values are built from the parser's events, so a file past a limit is refused as soon as it gets
there, before anything has been expanded.
"""

import contextlib
import re
from collections.abc import Set
from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.rules.files import BAD_SYNTAX, NOT_A_CONFIG
from moeconf.syntax.document import Document, Entry
from moeconf.syntax.limits import MAX_DEPTH, MAX_NODES, Budget, Refusal, check_depth, too_deep
from moeconf.syntax.source import Source

_STANDARD = "tag:yaml.org,2002:"
_TYPED = {_STANDARD + name for name in ("null", "bool", "int", "float")}
_UNTYPED = {None, "!", _STANDARD + "str", _STANDARD + "seq", _STANDARD + "map"}
_NESTING = {
    "MappingStartEvent": 1,
    "SequenceStartEvent": 1,
    "MappingEndEvent": -1,
    "SequenceEndEvent": -1,
}
_LONGEST_NUMBER = 100
_COMMON_SLIPS = {
    r"^\s*\t": "Indent with spaces: YAML allows no tabs there.",
    r"^```": "Remove the Markdown fence around the config.",
    "\xa0": "Replace the no-break space near here with an ordinary one.",
    r"\]\s*[*+]": "Put the pattern in parentheses or quotes: ([0]*3+[1]*58).",
    r"[\[{,]\s*\$\{": "Inside brackets, put quotes around ${...}.",
    r"(^|\s)(//|/\*)": "Remove the comment: JSON has none, and YAML's begin with #.",
    r"^(<{7}|={7}|>{7})": "Resolve the merge conflict.",
    r"^\s*[\w-]+(:\S|\s*=)": "Write a colon and a space between a key and its value.",
}


class _Node(NamedTuple):
    value: Any
    text: str | None = None
    height: int = 0


class _Marks:
    """Turns the parser's marks into locations."""

    def __init__(self, source: Source) -> None:
        self._path = source.path
        has_other_breaks = re.search("[\x85\u2028\u2029]", source.text)
        self._starts = source.yaml_line_starts() if has_other_breaks else []

    def locate(self, mark: Any) -> Location:
        if not self._starts:
            return Location(self._path, mark.line + 1, mark.column + 1)
        start = self._starts[min(mark.line, len(self._starts) - 1)]
        return start._replace(column=start.column + mark.column)


def parse_document(source: Source, trusted_keys: Set[str] = frozenset()) -> Document:
    """Parse the one document of a file; `root` is None if it has none.

    JSON with a slip in it is read as YAML, if it then has none but `trusted_keys`.
    """
    if not (source.path.endswith(".json") or re.match(r'\s*\{\s*["\u201c]', source.text)):
        return parse_yaml(source)
    from moeconf.syntax.json_document import parse_json

    try:
        return parse_json(source)
    except Refusal as refusal:
        # YAML would take damaged JSON, with the damage in a key.
        with contextlib.suppress(Refusal):
            document = parse_yaml(source)
            root = document.root
            if not isinstance(root, dict) or root.keys() <= trusted_keys:
                return document
        raise refusal from None


def parse_yaml(source: Source) -> Document:
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        if len(source.text) > MAX_NODES:
            _count_nodes(loader(source.text))
        return _Builder(_Marks(source), loader(source.text)).build()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(source, error) from None
    except (yaml.YAMLError, UnicodeError):
        control = re.search("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f]|$", source.text)
        location = control and source.locate(control.start())
        raise Refusal(BAD_SYNTAX, "the file holds a control character", location) from None


def _count_nodes(loader: Any) -> None:
    """Refuse a file with too many nodes several times sooner than building them would."""
    nodes = depth = 0
    while nodes <= MAX_NODES and depth <= MAX_DEPTH and (event := loader.get_event()) is not None:
        nodes += hasattr(event, "anchor")
        depth += _NESTING.get(type(event).__name__, 0)
    Budget().spend(nodes, 0, None)


def _syntax_error(source: Source, error: Any) -> Refusal:
    lines, marks = source.lines(), _Marks(source)
    location = marks.locate(error.problem_mark)
    # A fault that is noticed only on a later line began where the context did.
    if error.context_mark and (location.line >= len(lines) or "simple key" in error.context):
        location = marks.locate(error.context_mark)
    row, column = location.line - 1, location.column - 1
    # A first key without its colon and space is a whole document, which the next key follows.
    if "<document start>" in error.problem and (
        first := re.search(r"(?m)^[\w-]+(:[^ \n]|[ ]*=)", "\n".join(lines[:row]))
    ):
        message = "invalid YAML: the first key has no colon and plain space after it"
        return Refusal(BAD_SYNTAX, message, source.locate(first.start()), "Write `key: value`.")
    if "nesting depth" in error.problem:  # libyaml reads ahead, and meets its own limit first
        return too_deep(location)
    nearby = [text[:1000] for text in reversed(lines[max(row - 2, 0) : row + 1])]
    line = nearby[0] if nearby else ""
    hints = (h for text in nearby for s, h in _COMMON_SLIPS.items() if re.search(s, text))
    hint = next(hints, None)
    cause = " ".join(filter(None, [error.problem, error.context]))
    if line[column : column + 1] == "\t":
        cause = "a tab is used for indentation"
    return Refusal(BAD_SYNTAX, f"invalid YAML or JSON: {cause}", location, hint)


class _Builder:
    def __init__(self, marks: _Marks, loader: Any) -> None:
        self.marks, self.loader = marks, loader
        self.document, self.budget = Document(), Budget()
        self.anchors: dict[str, tuple[_Node, int, int]] = {}
        self.kept: list[Any] = []  # while a mapping lives, no other can take its id

    def build(self) -> Document:
        while (event := self.loader.get_event()) is not None:
            if type(event).__name__ == "DocumentStartEvent":
                first = self.loader.get_event()
                value = self.node(first, depth=0).value
                if value is not None and self.document.root is not None:
                    hint = "Keep one config in a file."
                    raise Refusal(NOT_A_CONFIG, "a second document begins", self.at(first), hint)
                if value is not None:
                    self.document.root = value
        return self.document

    def at(self, event: Any) -> Location:
        return self.marks.locate(event.start_mark)

    def node(self, event: Any, depth: int) -> _Node:
        kind, location, budget = type(event).__name__, self.at(event), self.budget
        if kind == "AliasEvent":
            return self.alias(event.anchor, depth, location)
        if event.tag not in _UNTYPED and not (kind == "ScalarEvent" and event.tag in _TYPED):
            message = f"the tag {show(event.tag.replace(_STANDARD, '!!'))} is not read"
            hint = "Write the plain value: nothing in a file is imported or run."
            raise Refusal(BAD_SYNTAX, message, location, hint)
        nodes, characters = budget.nodes, budget.characters
        if kind == "ScalarEvent":
            budget.spend(1, len(event.value), location)
            node = _Node(self.scalar(event), event.value)
        else:
            budget.spend(1, 0, location)
            check_depth(depth + 1, location)
            node = (self.mapping if kind == "MappingStartEvent" else self.sequence)(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = node, budget.nodes - nodes, budget.characters - characters
        return node

    def alias(self, name: str, depth: int, location: Location) -> _Node:
        if name not in self.anchors:
            message = f"the alias {show('*' + name)} is undefined, or inside its own anchor"
            raise Refusal(BAD_SYNTAX, message, location, "Define the anchor above, or add quotes.")
        node, nodes, characters = self.anchors[name]
        self.budget.spend(nodes, characters, location)
        check_depth(depth + node.height, location)
        self.document.aliased.add(name)
        return node

    def scalar(self, event: Any) -> Any:
        text, tag = event.value, event.tag
        if len(text) > _LONGEST_NUMBER:
            return text
        if text.isdecimal() and text.isascii() and text[0] != "0" and event.implicit[0]:
            return int(text)
        import yaml

        tag = tag or self.loader.resolve(yaml.ScalarNode, text, event.implicit)
        if tag not in _TYPED:
            return text
        try:
            return self.loader.yaml_constructors[tag](self.loader, yaml.ScalarNode(tag, text))
        except (ValueError, LookupError):
            message = f"{show(text)} is no {tag.removeprefix(_STANDARD)}"
            raise Refusal(BAD_SYNTAX, message, self.at(event)) from None

    def sequence(self, depth: int) -> _Node:
        values, height = [], 0
        while type(event := self.loader.get_event()).__name__ != "SequenceEndEvent":
            node = self.node(event, depth)
            values.append(node.value)
            height = max(height, node.height)
        return _Node(values, height=height + 1)

    def mapping(self, depth: int) -> _Node:
        values: dict[Any, Any] = {}
        entries: dict[Any, Entry] = {}
        merged: list[dict[Any, Any]] = []
        height = 0
        while type(event := self.loader.get_event()).__name__ != "MappingEndEvent":
            key, location = self.node(event, depth).value, self.at(event)
            if isinstance(key, list | dict):
                raise Refusal(BAD_SYNTAX, "a key is itself a list or a mapping", location)
            event = self.loader.get_event()
            node = self.node(event, depth)
            height = max(height, node.height)
            if key == "<<":
                bases = node.value if isinstance(node.value, list) else [node.value]
                if not all(isinstance(base, dict) for base in bases):
                    raise Refusal(BAD_SYNTAX, "<< can merge only mappings", location)
                merged += reversed(bases)
                continue
            anchor = None if type(event).__name__ == "AliasEvent" else event.anchor
            entry = Entry(key, location, node.text, anchor)
            if key in entries:
                self.document.repeats.append((values, entries[key], entry))
            values[key], entries[key] = node.value, entry
        for base in reversed(merged):
            for key in base:
                values.setdefault(key, base[key])
                entries.setdefault(key, self.document.entries[id(base)][key])
        self.document.entries[id(values)] = entries
        self.kept.append(values)
        return _Node(values, height=height + 1)
