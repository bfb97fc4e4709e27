"""Keys that verl does not have: Hydra refuses them, or a config class does, or nothing reads them.

Releases, forks and recipes differ in their keys. So where the version is not named, only a near
miss of a known key is an error.
"""

import dataclasses
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

from moeconf.config.plain import shorten
from moeconf.diagnostics import Diagnostic, Location
from moeconf.rules.declare import Rule
from moeconf.rules.hydra import ABSENT_KEY, PRESENT_KEY
from moeconf.syntax.document import Path
from moeconf.syntax.hydra.overrides import Override
from moeconf.syntax.hydra.tree import ABSENT, MISSING, Tree, Unsettled, dotted, path_of
from moeconf.syntax.limits import MOST_FINDINGS
from moeconf.trainers.common.versions import TrainerVersion
from moeconf.trainers.verl import roles
from moeconf.trainers.verl.engine import is_meant_for_the_engine, is_stray_field
from moeconf.trainers.verl.rules import FOREIGN_KEY, UNKNOWN_KEY
from moeconf.trainers.verl.table import (
    Section,
    engine_keys,
    followed_commit,
    has_key,
    key_tree,
    recorded_releases,
)

_SLIP, _RESEMBLANCE = 0.85, 0.7
_SHORTEST_NAME = 5
_MOST_GUESSES = 5 * MOST_FINDINGS
_BUILT_AS_CLASSES = (
    roles.ACTOR.section,
    roles.ACTOR.model,
    roles.ROLLOUT,
    roles.SFT.engine,
    roles.SFT.model,
    roles.SFT.optim,
)
"""The sections that every launch turns into dataclasses, which take no other keys."""


class _Lack(NamedTuple):
    """Where a key leaves the config."""

    depth: int
    section: Section


class Spelling:
    def __init__(self, config: str, version: TrainerVersion | None, is_verls_own: bool) -> None:
        """`is_verls_own` is false for a recipe's program, whose config may have more keys."""
        self._config, self._version, self._is_verls_own = config, version, is_verls_own
        self._release = version and version.recorded
        self._is_named = version is not None and version.is_named
        self._guesses = 0
        self.findings: list[Diagnostic] = []

    def check_overrides(self, own: Tree, overrides: list[Override]) -> list[Override]:
        """`own` holds the user's files. A slip is returned as the override that was meant, so that
        it gives one finding."""
        added: list[Path] = []
        meant = []
        for override in overrides:
            path = path_of(override.key)
            is_users = own.at(path) is not ABSENT or any(path[: len(p)] == p for p in added)
            if not (is_users or path[0] == "hydra" or override.sign == "~"):
                if override.sign == "+":
                    self._check_addition(path, override)
                if proper := self._check(path, override.location, bool(override.sign), own):
                    override = override._replace(key=dotted(proper))
                elif override.sign:
                    added.append(path)
            meant.append(override)
        return meant

    def check_files(self, own: Tree) -> None:
        if not own.root:
            return
        for path in _leaves(own.root, key_tree(self._config, self._release)):
            self._check(path, own.written_at(path), is_added=True)

    def check_option(self, key: str, tree: Tree) -> None:
        """One of `--set`, which needs no `+`."""
        path = path_of(key)
        if tree.at(path) is not ABSENT or _is_open(path) or not self._is_unknown(path):
            return
        message = f"verl has no key {shorten(key, 200)}"
        lack = self._lack(path, self._release, is_added=True)
        if lack and (meant := self._meant(path, lack, _SLIP, tree)):
            self._report(ABSENT_KEY, message, None, path, f"Did you mean {dotted(meant)}?")
        else:
            self._report(FOREIGN_KEY, message, None, path, "Remove it, unless a fork has it.")

    def _check(
        self, path: Path, location: Location | None, is_added: bool, own: Tree | None = None
    ) -> Path | None:
        """Report a key that this verl lacks. Return the one that was meant, if it is a slip."""
        lack = self._lack(path, self._release, is_added)
        if lack is None or self._guesses >= _MOST_GUESSES or _is_read_as_a_field(path):
            return None
        self._guesses += 1
        key = shorten(dotted(path), 200)
        is_refused = not is_added or self._is_in_a_class(path, lack)
        refusing = UNKNOWN_KEY if is_added else ABSENT_KEY
        if not is_added and self._lack(path, self._release, is_added=True) is None:
            hint = f"Write +{key}=... to add it."  # only the class has it
            self._report_foreign(refusing, path, location, hint)
        elif not self._is_unknown(path):
            if is_refused and not self._is_in_the_newest_release(path, is_added):
                self._report_foreign(refusing, path, location, self._where_it_is(path))
        elif meant := self._meant(path, lack, _SLIP, own):
            hint = f"Did you mean {dotted(meant)}?"
            if not is_refused:
                self._report(FOREIGN_KEY, f"verl never reads {key}", location, path, hint)
                return None
            self._report(refusing, f"verl has no key {key}", location, path, hint)
            return meant
        elif is_refused:
            like = self._meant(path, lack, _RESEMBLANCE, own)
            hint = f"Did you mean {dotted(like)}?" if like else "Remove it, unless a fork has it."
            self._report_foreign(refusing, path, location, hint)
        return None

    def _check_addition(self, path: Path, override: Override) -> None:
        if isinstance(override.value, dict | list | Unsettled) or _is_open(path):
            return
        if not self._has_a_value(path, self._release):
            return
        key = shorten(override.key, 200)
        message = f"+{key} adds a key that verl's config has already"
        found = PRESENT_KEY.diagnostic(message, [key], None, override.location)
        everywhere = all(self._has_a_value(path, release) for release in recorded_releases())
        if not (self._is_named or everywhere):
            message += ", though not in every release"
            found = dataclasses.replace(found, severity="warning", message=message)
        self.findings.append(found)

    def _has_a_value(self, path: Path, release: str | None) -> bool:
        value: Any = key_tree(self._config, release)
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        return not (value in (None, MISSING) or isinstance(value, dict) or "${" in str(value))

    def _lack(self, path: Path, release: str | None, is_added: bool) -> _Lack | None:
        """An added key may also be a field of the section's class that the config leaves out."""
        if _is_open(path) or has_key(self._config, release, dotted(path)):
            return None
        section: Any = key_tree(self._config, release, with_classes=is_added)
        for depth, step in enumerate(path):
            if not (isinstance(section, dict) and section):
                return None  # what lies below a value or an empty mapping is the user's
            if step not in section:
                return _Lack(depth, section)
            section = section[step]
        return None

    def _having(self, path: Path) -> list[str | None]:
        releases = (None, *recorded_releases())
        known = (release for release in releases if key_tree(self._config, release))
        return [release for release in known if self._lack(path, release, is_added=True) is None]

    def _is_unknown(self, path: Path) -> bool:
        return not self._having(path)

    def _is_in_the_newest_release(self, path: Path, is_added: bool) -> bool:
        """That is as likely to run a job of no known version as the commit that is followed."""
        newest = recorded_releases()[0]
        return self._version is None and self._lack(path, newest, is_added) is None

    def _where_it_is(self, path: Path) -> str:
        releases = [release for release in self._having(path) if release]
        if not releases:
            return f"It came after verl {recorded_releases()[0]}."
        span = " to ".join(dict.fromkeys([releases[-1], releases[0]]))
        return f"verl {span} has it. --version-of verl=VERSION names your release."

    def _is_in_a_class(self, path: Path, lack: _Lack) -> bool:
        section = f"{dotted(path[: lack.depth])}."
        is_built = section.startswith(tuple(f"{name}." for name in _BUILT_AS_CLASSES))
        return is_built and "_target_" in lack.section

    def _meant(self, path: Path, lack: _Lack, likeness: float, own: Tree | None) -> Path | None:
        before, name, after = path[: lack.depth], path[lack.depth], path[lack.depth + 1 :]
        users = own.at(before) if own else None
        known = [*lack.section, *(map(str, users) if isinstance(users, dict) else ())]
        if name in known:
            return None
        match = _nearest(shorten(str(name), 100), known[: 100 * MOST_FINDINGS], likeness)
        return None if match is None else (*before, match, *after)

    def _report_foreign(self, rule: Rule, path: Path, location: Location | None, hint: str) -> None:
        if not self._is_verls_own:
            return
        key = shorten(dotted(path), 200)
        if self._version and self._is_named:
            self._report(rule, f"verl {self._version.text} has no key {key}", location, path, hint)
        else:
            name = self._version.text if self._version else f"at commit {followed_commit()}"
            message = f"verl {name} stops at {key}, which only another version may have"
            self._report(FOREIGN_KEY, message, location, path, hint)

    def _report(
        self, rule: Rule, message: str, location: Location | None, path: Path, hint: str
    ) -> None:
        if len(self.findings) < MOST_FINDINGS:
            self.findings.append(
                rule.diagnostic(message, [shorten(dotted(path), 200)], hint, location)
            )


def _is_open(path: Path) -> bool:
    """These sections take Megatron's names, and have checks of their own."""
    return any(step in roles.OVERRIDE_SECTIONS for step in path[:-1])


def _is_read_as_a_field(path: Path) -> bool:
    """The reader looks through these sections for Megatron's names, and says where each belongs."""
    section, name = dotted(path[:-1]), str(path[-1])
    if section in (role.engine for role in (roles.ACTOR, roles.REF, roles.CRITIC, roles.SFT)):
        return name not in engine_keys() and is_meant_for_the_engine(name)
    return section in roles.NEAR_THE_JOBS and is_stray_field(name)


def _leaves(section: dict[Any, Any], known: Section, path: Path = ()) -> Iterator[Path]:
    """The keys of a file, down to where they leave verl's sections."""
    for name, value in section.items():
        below = known.get(name)
        if isinstance(value, dict) and isinstance(below, dict):
            yield from _leaves(value, below, (*path, name))
        elif name not in known and "." not in str(name):
            yield (*path, name)


def _is_one_slip(name: str, known: str) -> bool:
    """A wrong letter or swapped ones, which leave a short name too little likeness."""
    if len(name) != len(known):
        return False
    wrong = sum(ours != theirs for ours, theirs in zip(name, known, strict=True))
    return sorted(name) == sorted(known) or (wrong == 1 and len(name) >= _SHORTEST_NAME)


def _nearest(name: str, known: Collection[str], likeness: float) -> str | None:
    plain = name.lower().replace("-", "_")
    for match in known:
        if _is_one_slip(plain, match.lower()):
            return match
    for match in get_close_matches(plain, known, n=1, cutoff=likeness):
        # A known name with a word added is more likely a new key than a slip.
        if likeness < _SLIP or not set(match.split("_")) < set(plain.split("_")):
            return match
    return None
