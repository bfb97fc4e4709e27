"""Which findings stand as errors, which become warnings, and which the user may ignore."""

import dataclasses
import enum
from collections.abc import Collection
from typing import NamedTuple

from moeconf.diagnostics import Diagnostic
from moeconf.rules import all_rules, trainers_codes
from moeconf.rules.declare import KNOWN_BUG, Rule, Topic


class Sign(enum.Enum):
    """A sign that a job runs on code which moeconf does not model, and what to say of it."""

    FORK = "{} points to a fork"
    EARLY_RELEASE = "moeconf does not model Megatron {}"
    EARLY_TRAINER = "moeconf does not model {}"


class Evidence(NamedTuple):
    sign: Sign
    what: str
    """The flag or the version, as it is to be shown."""

    def __str__(self) -> str:
        return self.sign.value.format(self.what)


class Standing(NamedTuple):
    """What is known of the code that will run a job."""

    may_be_patched: bool = False
    """It is a command line or a trainer's file, so the user's Megatron or trainer may differ from
    the published one. Any of their rules can then be ignored."""
    evidence: tuple[Evidence, ...] = ()
    """Why it does differ. Rules about features then give warnings."""

    def silences(self, rule: Rule, ignored: Collection[str], topic: Topic | None = None) -> bool:
        """`topic` is that of one finding, where it is not the rule's."""
        if rule.code not in ignored:
            return KNOWN_BUG in rule.tags and self._is_early()
        return rule.ignorable or (self.may_be_patched and (topic or rule.about) != "input")

    def _is_early(self) -> bool:
        """Nobody has looked for the known bugs in the releases before those that are modelled."""
        return any(each.sign is Sign.EARLY_RELEASE for each in self.evidence)

    def doubt(self, rule: Rule) -> Evidence | None:
        """The reason why a rule may not hold for this job."""
        if not self.evidence or rule.about != "feature":
            return None
        is_a_trainers = rule.code in trainers_codes()
        bearing = (e for e in self.evidence if (e.sign is Sign.EARLY_TRAINER) == is_a_trainers)
        return next(bearing, None)

    def softened(self, found: Diagnostic) -> Diagnostic:
        """The finding, as a warning if it is an error that may not hold."""
        if found.severity != "error" or not self.evidence:
            return found
        if (doubt := self.doubt(all_rules()[found.code])) is None:
            return found
        message = f"{found.message}; only a warning, since {doubt}"
        return dataclasses.replace(found, severity="warning", message=message)
