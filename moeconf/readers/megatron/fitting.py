"""Choose the release for a command line where the user names none."""

from collections.abc import Iterable

from moeconf.config.plain import shorten
from moeconf.config.versions import MINORS, USUAL, is_known, minor_of
from moeconf.flags.history import all_releases, releases_taking, takes
from moeconf.readers.megatron.checkout import LaunchedCode
from moeconf.readers.megatron.words import Use, known_words, uses_among_overrides
from moeconf.readers.nearby import shown
from moeconf.readers.reading import File, Reading
from moeconf.releases import DEFAULT, Basis, Chosen
from moeconf.rules.command_line.parser import FITS_ANOTHER_RELEASE
from moeconf.syntax.limits import MOST_FINDINGS

_MOST_NAMES = 4


def choose_release(uses: Iterable[Use], file: File, code: LaunchedCode, reading: Reading) -> None:
    """That of the checkout beside the script, that of the checkpoint, or the one that fits best."""
    if file.version is not None:
        return
    if (checkout := code.checkout) and checkout.version:
        reading.release = Chosen(checkout.version, Basis.CHECKOUT)
        if checkout.version != USUAL:
            found = f"the checkout in {shown(checkout.folder)} is Megatron {checkout.version}"
            reading.notes.append(f"{found}; --megatron names another release")
        return
    last = {use.name: use for use in (*uses, *uses_among_overrides(file.overrides, DEFAULT.flags))}
    given = [use for use in last.values() if use.name and use.words is not None]
    if (saver := file.saved_release) and all(saver in (_releases_of(u) or [saver]) for u in given):
        reading.release = Chosen(saver, Basis.SAVED)
        note = f"Megatron {saver} saved the checkpoint, so the job was judged as that"
        reading.notes.append(f"{note}; --megatron names another release")
        return
    misfits = [use for use in given if not _fits_the_usual_release(use)][:MOST_FINDINGS]
    misfits = [use for use in misfits if _releases_of(use) and not code.declaration_taking(use)]
    if not misfits:
        return
    takers = [_releases_of(use) for use in given if use in misfits or _fits_the_usual_release(use)]
    best = max(_by_preference(), key=lambda release: sum(release in each for each in takers))
    if best == USUAL:
        return
    reading.release = Chosen(best, Basis.FITTED)
    _report_fit([use for use in misfits if best in _releases_of(use)], best, reading)


def _fits_the_usual_release(use: Use) -> bool:
    flag = DEFAULT.flags.flags.get(use.name)
    return flag is not None and takes(flag, known_words(use))


def _releases_of(use: Use) -> list[str]:
    return releases_taking(use.name, known_words(use))


def _by_preference() -> list[str]:
    """The usual release, then the older ones from the newest back, and the newer ones last."""
    releases = all_releases()
    place = releases.index(USUAL)
    return [*reversed(releases[: place + 1]), *releases[place + 1 :]]


def _report_fit(uses: list[Use], release: str, reading: Reading) -> None:
    names = [use.name if use.name not in DEFAULT.flags.flags else str(use) for use in uses]
    listed = ", ".join(map(shorten, names[:_MOST_NAMES]))
    if len(names) > _MOST_NAMES:
        listed += f" and {len(names) - _MOST_NAMES} more"
    message = f"Megatron {release} has {listed} and {USUAL} does not, so the job was judged as "
    if is_known(release):
        message += release
        hint = f"Pass --megatron {release}, or the release that will run the job."
    else:
        message += f"{minor_of(release)}, the oldest that moeconf models"
        hint = f"If the job runs on {MINORS[0]} or later, name the release with --megatron."
    location = uses[0].name_at or uses[0].location
    reading.report(FITS_ANOTHER_RELEASE, message, location, [use.name for use in uses], hint)
