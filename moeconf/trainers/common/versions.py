"""Which version of a trainer runs a job: the one that is named, or that of its checkout."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from moeconf.engine.standing import Evidence, Sign
from moeconf.environment import parse_version
from moeconf.gaps import Gap, Missing
from moeconf.readers.nearby import folders_above, text_of
from moeconf.readers.reading import File, Reading
from moeconf.trainers.common.tables import load_releases

_VERSION = r"""(?m)^(?:__version__ *= *["'])?(\d{1,4}\.\d{1,4}[\w.]{0,20})"""


class TrainerVersion(NamedTuple):
    text: str
    recorded: str | None
    """The release whose table holds for it. None if that is the table which the reader follows."""
    is_named: bool

    def is_before(self, release: str) -> bool:
        return self.recorded is not None and parse_version(self.recorded) < parse_version(release)


class Distribution(NamedTuple):
    """A trainer as it is installed."""

    name: str
    """Its name for --version-of."""
    package: str
    """Its package in moeconf, which holds its tables."""
    version_file: str = ""
    """Where a checkout states its version."""
    oldest: str = ""
    """For a trainer without recorded releases, the one that its table follows."""

    def version(self, file: File) -> TrainerVersion | None:
        if text := self._named(file):
            return TrainerVersion(text, self._recorded(text), is_named=True)
        if (key := (__name__, self.name)) not in file.cache:
            file.cache[key] = self._of_the_checkout(file)
        if text := file.cache[key]:
            return TrainerVersion(text, self._recorded(text), is_named=False)
        return None

    def note_version(self, file: File, reading: Reading) -> None:
        """Say which release the job was judged by, or that it is older than any that is known."""
        if (version := self.version(file)) is None:
            return
        named = f"{self.name} {version.text}"
        oldest = self.oldest or min(load_releases(self.package), key=parse_version)
        if parse_version(version.text)[:2] < parse_version(oldest)[:2]:
            reading.evidence.append(Evidence(Sign.EARLY_TRAINER, named))
            reading.gaps.append(Gap(Missing.TRAINER_RELEASE, self.name))
            reading.notes.append(f"{named} was judged as {oldest}, the oldest that moeconf knows")
        elif version.recorded and not version.is_named:
            reading.notes.append(f"the checkout is {named}; --version-of names another release")

    def _named(self, file: File) -> str | None:
        wanted = _letters(self.name)
        given = (file.env.versions or {}).items()
        names = (wanted, wanted.removeprefix("ms"))
        return next((str(text) for name, text in given if text and _letters(name) in names), None)

    def _of_the_checkout(self, file: File) -> str | None:
        if not (file.path and self.version_file):
            return None
        for folder in folders_above(file.path, file.loader):
            text = text_of(os.path.join(folder, self.version_file), file.loader)
            if found := re.search(_VERSION, text):
                return found[1]
        return None

    def _recorded(self, text: str) -> str | None:
        """`0.7` means its last patch. A development version comes before its release."""
        releases = list(load_releases(self.package))
        wanted = parse_version(text)[:3]
        if not releases or wanted[:2] > parse_version(releases[0])[:2]:
            return None
        if re.fullmatch(r"v?\d+\.\d+", text):
            wanted = (*wanted[:2], 10**9)
        if "dev" in text and wanted >= parse_version(releases[0]):
            return None
        return _newest_up_to(wanted, releases, included="dev" not in text) or releases[-1]


def _newest_up_to(wanted: tuple[int, ...], releases: Iterable[str], included: bool) -> str | None:
    for release in releases:
        numbers = parse_version(release)[:3]
        if numbers < wanted or (included and numbers == wanted):
            return release
    return None


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
