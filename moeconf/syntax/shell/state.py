"""What a shell remembers."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from moeconf.syntax.commands import Causes
from moeconf.syntax.shell.arrays import Binding
from moeconf.syntax.shell.syntax import Statement
from moeconf.syntax.shell.values import NotKnown, Status, Truth, Value

# Attributes are the letters of `declare`, and two more for what a branch leaves open.
EXPORTED, ASSOCIATIVE, INTEGER, LOWER, UPPER, REFERENCE, READ_ONLY = "xAilunr"
MAYBE_EXPORTED, UNSURE = "X?"


class Hidden(NamedTuple):
    """A variable as it was before `local`, or before an assignment in front of a command."""

    was_assigned: bool
    binding: Binding
    attributes: str


class Call(NamedTuple):
    """What comes back when a function returns."""

    arguments: tuple[Value, ...]
    may_lack_arguments: bool
    hidden: Mapping[str, Hidden] = {}
    options: Mapping[str, Truth] | None = None
    """Only after `local -`."""


class Function(NamedTuple):
    definition: Statement
    file: Value


class Either(NamedTuple):
    """A function that two ways through the script define differently, or only one of them."""

    causes: Causes
    one: "Function | Either | None"
    other: "Function | Either | None"


class Contents(NamedTuple):
    """What the script has written to a file or a pipe."""

    text: Value | None
    """None once it has removed the file."""
    is_appended: bool = False
    """The text follows what the file held before."""
    since: int = 0
    """How many commands that may change files had run before it was written."""


@dataclasses.dataclass
class State:
    """A `Mapping` here is replaced and never changed, so that copies can share it."""

    arguments: tuple[Value, ...]
    script: Value
    """`$0`."""
    folder: Value | None = None
    """None until the script changes it."""
    earlier_folders: tuple[Value, ...] = ()
    """The stack of `pushd`."""
    variables: dict[str, Binding] = dataclasses.field(default_factory=dict)
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, Contents] = dataclasses.field(default_factory=dict)
    calls: tuple[Call, ...] = ()
    functions: Mapping[str, Function | Either] = dataclasses.field(default_factory=dict)
    exported_functions: frozenset[str] = frozenset()
    aliases: tuple[tuple[str, Value], ...] = ()
    traps: tuple[tuple[str, Value], ...] = ()
    options: Mapping[str, Truth] = dataclasses.field(default_factory=dict)
    status: Status = 0
    is_sourcing: bool = False
    may_lack_arguments: bool = True
    """The arguments are the user's, who may not have given moeconf all of them."""
    has_callers_environment: bool = True
    """Not so in a container or on another machine."""
    unread_files: Causes = ()
    """What would settle the sourced files that are not here, and may have defined arrays."""
    unread_code: Causes = ()
    """What would settle the code that a program printed, and that may have set any variable."""

    def copy(self) -> "State":
        return dataclasses.replace(
            self,
            variables=dict(self.variables),
            attributes=dict(self.attributes),
            files=dict(self.files),
        )

    def is_on(self, option: str) -> bool:
        if not isinstance(truth := self.options.get(option, False), bool):
            raise NotKnown(truth)
        return truth

    def has(self, name: str, attribute: str) -> bool:
        return attribute in self.attributes.get(name, "")

    def give(self, name: str, attribute: str) -> None:
        if not self.has(name, attribute):
            self.attributes[name] = self.attributes.get(name, "") + attribute

    def take(self, name: str, attribute: str) -> None:
        self.attributes[name] = self.attributes.get(name, "").replace(attribute, "")

    def saved(self, name: str) -> Hidden:
        was_assigned = name in self.variables
        return Hidden(was_assigned, self.variables.get(name), self.attributes.get(name, ""))

    def restore(self, hidden: Mapping[str, Hidden]) -> None:
        for name, before in hidden.items():
            self.attributes[name] = before.attributes
            if before.was_assigned:
                self.variables[name] = before.binding
            else:
                self.variables.pop(name, None)

    def hide(self, name: str, before: Hidden, level: int = -1) -> None:
        """Have a variable put back when the function at that level of calls returns."""
        calls = list(self.calls)
        calls[level] = calls[level]._replace(hidden={**calls[level].hidden, name: before})
        self.calls = tuple(calls)

    def enter_function(self, arguments: tuple[Value, ...], may_lack_arguments: bool) -> None:
        self.calls += (Call(self.arguments, self.may_lack_arguments),)
        self.arguments, self.may_lack_arguments = arguments, may_lack_arguments

    def leave_function(self) -> None:
        call, self.calls = self.calls[-1], self.calls[:-1]
        self.arguments, self.may_lack_arguments = call.arguments, call.may_lack_arguments
        self.restore(call.hidden)
        if call.options is not None:
            self.options = call.options
