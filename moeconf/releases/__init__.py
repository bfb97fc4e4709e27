"""A release of Megatron: the fields, derivations, rules and flags that a job is judged by."""

import enum
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from moeconf.config.catalog import Catalog, catalog_of
from moeconf.config.derive import STEPS
from moeconf.config.versions import RELEASES, USUAL, Minor, minor_of
from moeconf.environment import Environment
from moeconf.rules import groups, rules_in
from moeconf.rules.declare import Rule

if TYPE_CHECKING:
    from moeconf.flags.table import FlagTable


class Basis(enum.Enum):
    """Why a job is judged by its release."""

    NAMED = "the user named it"
    PINNED = "the trainer installs it"
    CHECKOUT = "a checkout beside the script has that version"
    SAVED = "it saved the checkpoint that the job resumes from"
    FITTED = "the flags fit it best"
    USUAL = "nothing points to another"

    @property
    def is_assumed(self) -> bool:
        return self in (Basis.SAVED, Basis.FITTED, Basis.USUAL)


class Chosen(NamedTuple):
    """A version that a reader has worked out."""

    version: str
    basis: Basis


class Release:
    """The declarations whose range includes one release."""

    def __init__(self, minor: Minor) -> None:
        self.minor, self.version = minor, RELEASES[minor]
        self.steps = [step for step in STEPS if minor in step.span]
        self.rules = functools.cache(self._rules)

    def catalog(self, cls: type) -> Catalog:
        return catalog_of(cls, self.minor)

    def _rules(self, scopes: frozenset[str]) -> list[Rule]:
        """The rules that check a job with these scopes, in the order in which they run."""
        rules = (rule for group in groups() if group in scopes for rule in rules_in(group))
        return [r for r in rules if r.check and r.scope in scopes and self.minor in r.span]

    @functools.cached_property
    def flags(self) -> "FlagTable":
        from moeconf.flags.table import FlagTable  # only a command line pays for it

        return FlagTable(self.version)


_of_minor: Callable[[Minor], Release] = functools.cache(Release)
DEFAULT = _of_minor(USUAL)


def release(version: Any) -> Release:
    """The release whose rules a version takes."""
    try:
        return _of_minor(minor_of(version))
    except ValueError:  # the type check reports it
        return DEFAULT


def stated_version(values: Mapping[Any, Any], env: Environment) -> Any:
    """The version that the target or else the config names; None if neither does."""
    return env.megatron or values.get("megatron_version")
