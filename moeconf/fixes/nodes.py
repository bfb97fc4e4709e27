"""The nodes of a YAML or JSON text, each with the offsets at which it starts and ends."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, Literal

import yaml

from moeconf.fixes.patch import Blocked, Obstacle
from moeconf.syntax.source import YAML_LINE_BREAK


@dataclasses.dataclass(eq=False)
class Node:
    kind: Literal["scalar", "alias", "mapping", "sequence"]
    start: int
    """That of its anchor or tag, if it has one."""
    end: int
    anchor: str | None = None
    """Its own, or the one that an alias names."""
    text: str = ""
    """What a scalar holds."""
    style: str = ""
    """A scalar's quote, or its `|` or `>`."""
    is_block: bool = False
    """A mapping or sequence without brackets."""
    children: "list[Node]" = dataclasses.field(default_factory=list)
    """A sequence's items, or a mapping's keys and values in turn."""
    target: "Node | None" = None
    """What an alias names."""
    aliases: "list[Node]" = dataclasses.field(default_factory=list)
    """Those that name this node."""

    @property
    def entries(self) -> "list[tuple[Node, Node]]":
        return list(zip(self.children[::2], self.children[1::2], strict=True))

    def entry(self, key: Any) -> "tuple[Node, Node] | None":
        """The last one with this key, as that is the one that counts."""
        entries = self.entries if self.kind == "mapping" else []
        return next((entry for entry in reversed(entries) if entry[0].text == str(key)), None)

    def walk(self) -> "Iterator[Node]":
        yield self
        for child in self.children:
            yield from child.walk()


def mapping_of(text: str) -> Node:
    """The mapping at the top of a text."""
    starts = [0, *(line_break.end() for line_break in re.finditer(YAML_LINE_BREAK, text))]

    def offset(mark: Any) -> int:
        return starts[mark.line] + int(mark.column) if mark.line < len(starts) else len(text)

    documents = Node("sequence", 0, 0)
    unclosed, anchored = [documents], dict[str | None, Node]()
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            start, end = offset(event.start_mark), offset(event.end_mark)
            if isinstance(event, yaml.CollectionEndEvent):
                node = unclosed.pop()
                node.end = node.children[-1].end if node.is_block else end
            elif isinstance(event, yaml.NodeEvent):
                node = _node(event, start, len(text[start:end].rstrip()) + start)
                unclosed[-1].children.append(node)
                if node.kind != "alias":
                    anchored[node.anchor] = node
                elif target := anchored.get(node.anchor):
                    node.target = target
                    target.aliases.append(node)
                if isinstance(event, yaml.CollectionStartEvent):
                    unclosed.append(node)
    except yaml.YAMLError:
        raise Blocked(Obstacle.NOT_VERIFIED) from None
    for node in documents.children:
        if node.kind == "mapping":
            return node
    raise Blocked(Obstacle.NOT_VERIFIED)


def _node(event: Any, start: int, end: int) -> Node:
    if isinstance(event, yaml.AliasEvent):
        return Node("alias", start, end, event.anchor)
    if isinstance(event, yaml.ScalarEvent):
        return Node("scalar", start, end, event.anchor, event.value, event.style or "")
    is_mapping = isinstance(event, yaml.MappingStartEvent)
    node = Node("mapping" if is_mapping else "sequence", start, end, event.anchor)
    node.is_block = not event.flow_style
    return node
