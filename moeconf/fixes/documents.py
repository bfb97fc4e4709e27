"""Set and remove keys in the text of a YAML or JSON file, and leave all other text as it is."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from moeconf.fixes.nodes import Node, mapping_of
from moeconf.fixes.patch import Blocked, Obstacle
from moeconf.fixes.splices import (
    Splice,
    after,
    before,
    indent,
    is_blank_or_comment,
    line_end,
    spliced,
    without_lines,
)
from moeconf.readers.changes import RemoveKey, SetEntry, SetKey
from moeconf.syntax.document import Path
from moeconf.syntax.scalars import key_text, yaml_text

KeyChange = SetKey | RemoveKey | SetEntry

_PROPERTIES = re.compile(r"(?:[&!]\S*+\s*+)*+")
_VARIABLE = re.compile(r"\$\{?(?:oc\.env:\s*)?(\w++)(?![.:]\w)")
_WITH_DEFAULT = re.compile(r"\$\{(?:oc\.env:\s*(\w+),\s*|(\w+):?-)([\w.-]*)\}")


class Section(dict[Any, Any]):
    """The changes below one key: values, `RemoveKey`s and further sections."""


def sections_of(changes: Iterable[KeyChange]) -> Section:
    top = Section()
    for change in changes:
        keys, section = keys_of(change), top
        for key in keys[:-1]:
            section = section.setdefault(key, Section())
            if not isinstance(section, Section):
                raise Blocked(Obstacle.NOT_VERIFIED)
        section[keys[-1]] = change if isinstance(change, RemoveKey) else change.value
    return top


def keys_of(change: KeyChange) -> Path:
    if not isinstance(change, SetEntry):
        return change.keys
    assert isinstance(change.holder, SetKey)
    return (*change.holder.keys, change.key)


def with_entries(text: str, entries: dict[str, Any]) -> str:
    """The text of a JSON object, with these entries set."""
    if not text.lstrip().startswith("{"):
        raise Blocked(Obstacle.OTHER_FILE)  # it is the path of one
    return spliced(text, DocumentEditor(text, is_json=True).splices(Section(entries)))


class DocumentEditor:
    def __init__(
        self,
        text: str,
        is_json: bool = False,
        variable: Callable[[str], str | None] = lambda name: None,
    ) -> None:
        self.text, self.root, self.variable = text, mapping_of(text), variable
        self.is_json = is_json or re.match(r'\s*\{\s*"', text) is not None
        self._follows_references = False
        self._origins: list[Node] = []

    def splices(self, changes: Section, follow_references: bool = False) -> list[Splice]:
        """With `follow_references`, `*name` and `${name}` stay, and what they name changes."""
        self._follows_references, self._origins = follow_references, []
        splices = self._in_mapping(self.root, changes)
        return [each for each in splices if each.text != self.text[each.start : each.end]]

    def origins(self) -> list[Path]:
        """The keys at which the last `splices` followed references."""
        return [keys for keys, node in _values(self.root, ()) if node in self._origins]

    def comes_from_outside(self, keys: Path) -> bool:
        """Whether the value at `keys` draws on a variable that the caller's environment sets."""
        value = next((node for path, node in _values(self.root, ()) if path == keys), None)
        names = _VARIABLE.findall(value.text) if value else []
        return any(not self.root.entry(name) and self.variable(name) is not None for name in names)

    def _in_mapping(self, mapping: Node, changes: Section) -> Iterator[Splice]:
        added, removed = Section(), []
        for key, change in changes.items():
            entry = mapping.entry(key)
            is_merged = self._merges(mapping, key)
            if isinstance(change, RemoveKey) and is_merged:
                if change.off is ...:
                    raise Blocked(Obstacle.SHARED)
                change = change.off
            if isinstance(change, RemoveKey):
                removed += [each for each in mapping.entries if each[0].text == str(key)]
            elif entry is None:
                # A section of its own would hide the merged one, whose anchor may be changing too.
                if not (is_merged and isinstance(change, Section)):
                    added[key] = change
            elif isinstance(change, Section):
                yield from self._in_section(entry[0], entry[1], change)
            else:
                yield from self._replace(entry[0], entry[1], change)
        yield from self._remove(mapping, removed)
        if added := _without_removals(added):
            yield from self._add(mapping, added, removed)

    def _merges(self, mapping: Node, key: Any) -> bool:
        """Whether a `<<` brings the key into the mapping."""
        merged = [value for name, value in mapping.entries if name.text == "<<"]
        bases = [
            base.target or base
            for value in merged
            for base in (value.children if value.kind == "sequence" else [value])
        ]
        return any(base.entry(key) or self._merges(base, key) for base in bases)

    def _in_section(self, key: Node, value: Node, changes: Section) -> Iterator[Splice]:
        if value.kind == "mapping":
            yield from self._in_mapping(value, changes)
        elif value.target and value.target.aliases == [value]:
            self._origins.append(value.target)
            yield from self._in_section(key, value.target, changes)
        elif value.kind == "alias":
            entries = yaml_text(_without_removals(changes)).removeprefix("{")
            yield Splice(value.start, value.end, f"{{<<: *{value.anchor}, {entries}")
        elif value.text.lstrip().startswith("{"):
            yield from self._in_json_text(key, value, changes)
        elif value.kind == "scalar" and value.text.lower() in ("", "~", "null"):
            yield from self._replace(key, value, _without_removals(changes))
        else:  # an interpolation, or the path of a file
            raise Blocked(Obstacle.SHARED if "${" in value.text else Obstacle.OTHER_FILE)

    def _in_json_text(self, key: Node, value: Node, changes: Section) -> Iterator[Splice]:
        """Unless it has escapes, the JSON in a scalar is edited where it stands."""
        start = self.text.index("{", value.start)
        written = self.text[start : self.text.rindex("}", start, value.end) + 1]
        if value.style == '"' or "''" in written:
            yield from self._replace(key, value, with_entries(value.text, changes))
            return
        for splice in DocumentEditor(written, is_json=True).splices(changes):
            yield Splice(start + splice.start, start + splice.end, splice.text)

    def _replace(self, key: Node, value: Node, new: Any) -> Iterator[Splice]:
        if self._follows_references and (origin := self._origin(value)):
            self._origins.append(origin[1])
            yield self._new_value(origin[0], origin[1], new)
            return
        default = _WITH_DEFAULT.fullmatch(value.text)
        if default and self.variable(default[1] or default[2]) is None and type(new) in (int, str):
            start = self.text.find(value.text, value.start, value.end)
            if start >= 0 and re.fullmatch(r"\w+", str(new)):
                yield Splice(start + default.start(3), start + default.end(3), str(new))
                return
        if not value.aliases or self._follows_references:
            yield self._new_value(key, value, new)
            return
        # The others keep the old value, so the anchor moves to the first of them.
        old = self.text[value.start : value.end]
        if "\n" in old:
            raise Blocked(Obstacle.SHARED)
        yield Splice(value.start, value.end, self._text_like(value, new))
        yield Splice(value.aliases[0].start, value.aliases[0].end, old)

    def _origin(self, value: Node) -> tuple[Node, Node] | None:
        """The entry that an alias or an interpolation names."""
        if value.target:
            mappings = (node for node in self.root.walk() if node.kind == "mapping")
            return next((e for m in mappings for e in m.entries if e[1] is value.target), None)
        if not (reference := re.fullmatch(r"\$\{([\w.-]+)\}", value.text)):
            return None
        entry: tuple[Node, Node] | None = (self.root, self.root)
        for name in reference[1].split("."):
            entry = entry and entry[1].entry(name)
        return entry

    def _new_value(self, key: Node, value: Node, new: Any) -> Splice:
        text = self._text_like(value, new)
        if value.is_block:
            colon = self.text.index(":", key.end) + 1
            anchor = f" &{value.anchor}" if value.anchor else ""
            comments = self._comments(colon, value, indent(self.text, key.start))
            return Splice(colon, value.end, f"{anchor} {text}{comments}")
        properties = _PROPERTIES.match(self.text, value.start, value.end)
        start = properties.end() if properties and value.anchor else value.start
        if start == value.end:
            return Splice(start, start, f" {text}")
        comments = self._comments(start, value, indent(self.text, key.start))
        return Splice(start, value.end, text + comments)

    def _comments(self, start: int, value: Node, margin: str) -> str:
        """Those inside a list or mapping that is replaced, each on a line of its own."""
        scalars = [node for node in value.walk() if node.kind == "scalar"]
        starts = [start, *(node.end for node in scalars)]
        ends = [*(node.start for node in scalars), value.end]
        gaps = (self.text[first:last] for first, last in zip(starts, ends, strict=True))
        return "".join(f"\n{margin}{comment}" for gap in gaps for comment in re.findall("#.*", gap))

    def _text_like(self, old: Node, new: Any) -> str:
        """The new value, with the quotes or the capital letter that the old one has."""
        is_number = type(new) is int and old.text.isdecimal()
        if old.style == '"' and (isinstance(new, str) or is_number):
            return json.dumps(str(new), ensure_ascii=False)
        if old.style == "'" and (isinstance(new, str) or is_number) and "\n" not in str(new):
            return "'{}'".format(str(new).replace("'", "''"))
        if isinstance(new, bool) and old.text in ("True", "False") and not self.is_json:
            return str(new)
        has_quoted_items = old.kind == "sequence" and any(n.style == '"' for n in old.children)
        if self.is_json or (has_quoted_items and isinstance(new, list)):
            return json.dumps(new, default=str)
        return yaml_text(new)

    def _remove(self, mapping: Node, removed: list[tuple[Node, Node]]) -> Iterator[Splice]:
        entries = mapping.entries
        kept = [index for index, entry in enumerate(entries) if entry not in removed]
        for index, (key, value) in enumerate(entries):
            if index in kept:
                continue
            if mapping.is_block and after(self.text, value.end).strip():
                yield Splice(key.start, self.text.index("#", value.end))  # its comment stays
            elif mapping.is_block:
                yield without_lines(self.text, key.start, value.end)
            elif kept and index > kept[0]:
                yield Splice(entries[index - 1][1].end, value.end)
            else:
                following = entries[index + 1 : index + 2]
                yield Splice(key.start, following[0][0].start if following else value.end)

    def _add(
        self, mapping: Node, added: Section, removed: list[tuple[Node, Node]]
    ) -> Iterator[Splice]:
        if mapping.is_block:
            margin = " " * len(before(self.text, mapping.children[-2].start))
            end = line_end(self.text, mapping.end)
            yield Splice(end, end, "".join(f"\n{margin}{line}" for line in self._lines(added)))
            return
        entries = [self._flow_entry(key, value) for key, value in added.items()]
        if len(removed) == len(mapping.entries):
            yield Splice(mapping.end - 1, mapping.end - 1, ", ".join(entries))
            return
        key, value = mapping.entries[-1]
        is_alone = not before(self.text, key.start).strip()
        gap = f"\n{indent(self.text, key.start)}" if is_alone else " "
        text = ",".join(gap + entry for entry in entries)
        if is_alone and is_blank_or_comment(after(self.text, value.end)):
            end = line_end(self.text, value.end)
            yield from [Splice(value.end, value.end, ","), Splice(end, end, text)]
        else:
            yield Splice(value.end, value.end, f",{text}")

    def _flow_entry(self, key: Any, value: Any) -> str:
        if self.is_json:
            return f"{json.dumps(key)}: {json.dumps(value, default=str)}"
        return f"{key_text(key)}: {yaml_text(value)}"

    def _lines(self, section: Section) -> Iterator[str]:
        for key, value in section.items():
            if isinstance(value, Section):
                yield f"{key_text(key)}:"
                yield from (self._step() + line for line in self._lines(value))
            else:
                yield f"{key_text(key)}: {yaml_text(value)}"

    def _step(self) -> str:
        """The indentation by which the file nests a mapping."""
        for key, value in self.root.entries:
            if value.kind == "mapping" and value.is_block:
                inner, outer = (before(self.text, node.start) for node in (value.children[0], key))
                return " " * (len(inner) - len(outer))
        return "  "


def _without_removals(changes: Section) -> Section:
    """What is left to write where the keys are not there yet."""
    left = Section()
    for key, change in changes.items():
        if isinstance(change, Section):
            if below := _without_removals(change):
                left[key] = below
        elif not isinstance(change, RemoveKey):
            left[key] = change
    return left


def _values(mapping: Node, keys: Path) -> Iterator[tuple[Path, Node]]:
    for key, value in mapping.entries:
        yield (*keys, key.text), value
        if value.kind == "mapping":
            yield from _values(value, (*keys, key.text))


def differences(one: Any, other: Any, keys: Path = ()) -> Iterator[Path]:
    """The keys at which two documents differ."""
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one.keys() | other.keys():
            yield from differences(one.get(key, ...), other.get(key, ...), (*keys, str(key)))
    elif repr(one) != repr(other):  # unlike ==, this tells 1 from true, and takes NaN for NaN
        yield keys
