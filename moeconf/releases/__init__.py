"""A release of Megatron: the fields, derivations, rules and flags that a job is judged by."""

import functools
from typing import TYPE_CHECKING

from moeconf.config.catalog import Catalog, catalog_of
from moeconf.config.derive import STEPS
from moeconf.rules import GROUPS, rules_in
from moeconf.rules.declare import Rule

if TYPE_CHECKING:
    from moeconf.flags.table import FlagTable


class Release:
    def __init__(self, version: str) -> None:
        self.version, self.steps = version, STEPS
        self.rules = functools.cache(self._rules)

    def catalog(self, cls: type) -> Catalog:
        return catalog_of(cls)

    def _rules(self, scopes: frozenset[str]) -> list[Rule]:
        """The rules that check a job with these scopes, in the order in which they run."""
        rules = (rule for group in GROUPS if group in scopes for rule in rules_in(group))
        return [rule for rule in rules if rule.check and rule.scope in scopes]

    @functools.cached_property
    def flags(self) -> "FlagTable":
        from moeconf.flags.table import FlagTable  # only a command line pays for it

        return FlagTable(self.version)


DEFAULT = Release("0.20.1")
