"""Run a rule on a file whose values are decided as the rule reads them.

The file holds given values and a rule reads derived ones, so reading a derived field runs the
steps that write it. A path therefore asks only about keys of the file.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

from moeconf.config.catalog import OWNERS
from moeconf.config.fields import MLAFields
from moeconf.config.subject import Subject, Unknown
from moeconf.config.typecheck import Shape
from moeconf.environment import Environment
from moeconf.releases import Release
from moeconf.rules.declare import Rule
from moeconf.schema.kinds import ABSENT, MLA_FLAG, Kinds
from moeconf.schema.paths import Path, Question, Unrecordable
from moeconf.schema.standins import stand_in

_NO_TARGET = Environment()


@functools.cache
def _writers(release: Release) -> dict[str, list[int]]:
    steps = list(enumerate(release.steps))
    return {name: [index for index, step in steps if name in step.writes] for name in OWNERS}


class _SetAside(BaseException):
    """The file uses a deprecated field that the rule is not about."""


class _View(Subject):
    """A subject that gets its values from `read`, and keeps those that are assigned to it."""

    __slots__ = ("_read",)

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read

    def __getattr__(self, name: str) -> Any:
        return self._read(name)


class _File:
    def __init__(self, kinds: Kinds, path: Path, about: Container[str]) -> None:
        self._kinds, self._steps, self._path, self._about = kinds, kinds.release.steps, path, about
        self._given: dict[str, Any] = {}
        self._written: dict[int, dict[str, Any] | Unknown] = {}

    def given(self, name: str) -> Any:
        if name == "given":
            return _View(self.given)
        if name not in OWNERS:  # a fact about the target, which an editor is never told
            raise Unknown(name)
        if name not in self._given:
            self._given[name] = self._decide(name)
        return self._given[name]

    def _decide(self, name: str) -> Any:
        if OWNERS[name] is MLAFields and not (self.in_scope("mla") or self.in_scope("moe")):
            raise Unknown(name)
        if name in self._kinds.catalog.lacking:
            return self._kinds.catalog.lacking[name]
        field, kinds = self._kinds.fields[name], self._kinds.of(name)
        kind = kinds[self._path.ask(Question(name, "kind"), len(kinds))]
        if field.deprecated and name not in self._about and kind is not field.default:
            raise _SetAside
        if kind is ABSENT:
            return self._kinds.default(name, self.in_scope("mla"))
        return stand_in(self._path, name, kind) if isinstance(kind, Shape) else kind

    def in_scope(self, scope: str) -> bool:
        if scope == "moe":
            return self.given("num_moe_experts") is not None
        return scope != "mla" or bool(self.given(MLA_FLAG))

    def after(self, steps: int) -> Subject:
        """The config once so many steps of derivation have run."""
        return _View(lambda name: self._derived(name, steps))

    def _derived(self, name: str, steps: int) -> Any:
        if name == "mla":
            return self.in_scope("mla")
        if name == "env":
            return _NO_TARGET
        if name == "release":
            return self._kinds.release.minor
        if name == "_differs":
            raise Unrecordable
        for index in reversed(_writers(self._kinds.release).get(name, ())):
            if index < steps and name in (written := self._run(index)):
                return written[name]
        return self.given(name)

    def _run(self, index: int) -> dict[str, Any]:
        if index not in self._written:
            view = self.after(index)
            try:
                if self.in_scope(self._steps[index].scope):
                    self._steps[index].run(view)
                self._written[index] = vars(view)
            except Unknown as unknown:
                self._written[index] = unknown
        if isinstance(written := self._written[index], Unknown):
            raise type(written)(written.name)
        return written


def breaks(rule: Rule, kinds: Kinds, path: Path) -> bool:
    """Whether `validate`, told nothing about the target, reports `rule` for the file of `path`.

    Following each migration would multiply the cases of every rule about the newer field. So a
    deprecated field that bears on the rule counts as a pass, unless the rule's example has it.
    """
    file = _File(kinds, path, about=rule.bad or ())
    if rule.check is None or not file.in_scope(rule.scope):
        return False
    try:
        found = any(True for _ in rule.check(file.after(len(kinds.release.steps))))
    except (Unknown, _SetAside):
        return False
    return found and not (rule.ignorable and rule.code in file.given("ignored_rules"))
