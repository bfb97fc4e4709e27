"""The releases of megatron-core that moeconf knows, and ranges of them."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from moeconf.environment import parse_version

Minor = Literal["0.16", "0.17", "0.18", "0.19", "0.20", "0.21"]
RELEASES: dict[Minor, str] = {
    "0.16": "0.16.1",
    "0.17": "0.17.1",
    "0.18": "0.18.2",
    "0.19": "0.19.2",
    "0.20": "0.20.1",
    "0.21": "0.21.0",
}
"""Each release, oldest first, with the patch whose source it follows."""
MINORS = list(RELEASES)
USUAL: Minor = "0.20"
"""What a config means if nothing says otherwise. The dataclasses have its defaults."""


class Span(NamedTuple):
    """Some consecutive releases, both ends included. None leaves an end open."""

    since: Minor | None = None
    until: Minor | None = None

    def __contains__(self, minor: Any) -> bool:
        return bool((self.since or minor) <= minor <= (self.until or minor))

    def __bool__(self) -> bool:
        """Whether it leaves any release out."""
        return bool(self.since or self.until)

    def __str__(self) -> str:
        first, last = self.minors[0], self.minors[-1]
        if self.until is None:
            return f"{first} and later"
        return first if first == last else f"{first} to {last}"

    @property
    def minors(self) -> list[Minor]:
        return [minor for minor in MINORS if minor in self]

    def absence(self, what: str, minor: Minor) -> str:
        """Say that a release outside the span lacks something, and which have it."""
        if self.since and minor < self.since:
            gone = f" and went after {self.until}" if self.until else ""
            return f"{minor} has no {what}; it came in {self.since}{gone}"
        return f"{minor} has no {what}; it went after {self.until}"


def closest(minors: Iterable[Minor], to: Minor = USUAL) -> Minor:
    return min(minors, key=lambda minor: abs(MINORS.index(minor) - MINORS.index(to)))


def version_text(version: Any) -> str:
    """A version as text. YAML reads an unquoted 0.20 as the number 0.2."""
    if isinstance(version, float) and f"{version:.2f}" in RELEASES:
        return f"{version:.2f}"
    return str(version)


def is_known(version: Any) -> bool:
    return _numbers(version) == _numbers(minor_of(version))


def is_early(version: Any) -> bool:
    """Whether it came before the releases that moeconf models."""
    return _numbers(version) < _numbers(MINORS[0])


def early_version(version: Any) -> str | None:
    """The version as text if it is an early one. It may be None, or any value of a user's."""
    try:
        return version_text(version) if version is not None and is_early(version) else None
    except ValueError:  # the type check reports it
        return None


def _numbers(version: Any) -> tuple[int, ...]:
    return parse_version(version_text(version))[:2]


def minor_of(version: Any) -> Minor:
    """The release whose rules a version takes: its own, or else the nearest."""
    if version is None:
        return USUAL
    wanted = _numbers(version)
    return next((minor for minor in MINORS if _numbers(minor) >= wanted), MINORS[-1])
