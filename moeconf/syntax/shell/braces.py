"""Brace expansion: `a{b,c}`, `{1..3}` and `{a..c}`."""

import itertools
import re
from collections.abc import Iterator

from moeconf.diagnostics import Location
from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.tokens import Expansion, Parts
from moeconf.syntax.shell.values import Piece, matches_in

_NUMBERS = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?")
_LETTERS = re.compile(r"([a-zA-Z])\.\.([a-zA-Z])(?:\.\.-?(\d{1,18}))?")


def brace_expanded(parts: Parts, steps: Steps) -> Iterator[Parts]:
    if not any("{" in _plain_text(part) for part in parts):
        yield parts
        return
    atoms: list[Piece | Expansion] = []
    for part in parts:
        if isinstance(part, Piece) and _plain_text(part):
            atoms += [atom[0] for atom in matches_in((part,), "[{,}]|[^{,}]+")]
        else:
            atoms.append(part)
    yield from _alternatives(tuple(atoms), steps)


def _plain_text(part: Piece | Expansion) -> str:
    is_plain = isinstance(part, Piece) and part.mode == "plain" and not part.unknown
    return part.text if is_plain else ""


def _alternatives(atoms: Parts, steps: Steps) -> Iterator[Parts]:
    signs = list(map(_plain_text, atoms))
    for start, sign in enumerate(signs):
        if sign != "{":
            continue
        location = atoms[start].location
        steps.spend(1 + len(atoms) / 20, location)
        cuts = _cuts(signs, start)
        options = [atoms[left + 1 : right] for left, right in itertools.pairwise(cuts)]
        if len(options) == 1:
            options = _sequence(signs[start + 1 : cuts[-1]], location, steps)
        if not options:
            continue
        for option in options:
            steps.spend(0.5 + len(atoms) / 20, location)
            yield from _alternatives(atoms[:start] + option + atoms[cuts[-1] + 1 :], steps)
        return
    yield atoms


def _cuts(signs: list[str], start: int) -> list[int]:
    """The positions of a brace, its commas and its closing brace. None if it is never closed."""
    depth, cuts = 0, [start]
    for position in range(start, len(signs)):
        if signs[position] == "{":
            depth += 1
        elif signs[position] == "}" and depth == 1:
            return [*cuts, position]
        elif signs[position] == "}":
            depth -= 1
        elif signs[position] == "," and depth == 1:
            cuts.append(position)
    return []


def _sequence(signs: list[str], location: Location | None, steps: Steps) -> list[Parts]:
    text = "".join(signs) if all(signs) else ""
    if letters := _LETTERS.fullmatch(text):
        codes = _inclusive(ord(letters[1]), ord(letters[2]), letters[3])
        return [(Piece(chr(code), location),) for code in codes]
    if not (bounds := _NUMBERS.fullmatch(text)):
        return []
    numbers = _inclusive(int(bounds[1]), int(bounds[2]), bounds[3])
    steps.spend(len(numbers), location)
    is_padded = any(re.match(r"-?0\d", bound) for bound in (bounds[1], bounds[2]))
    width = max(len(bounds[1]), len(bounds[2])) if is_padded else 0
    return [(Piece(str(number).zfill(width), location),) for number in numbers]


def _inclusive(first: int, last: int, stride: str | None) -> range:
    direction = 1 if first <= last else -1
    return range(first, last + direction, (int(stride or 1) or 1) * direction)
