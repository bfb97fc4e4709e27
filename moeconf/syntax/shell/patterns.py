"""Glob patterns, the edits that `${name#pattern}` and its kin make, and brace expansion."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterator

from moeconf.syntax.shell.state import Steps
from moeconf.syntax.shell.tokens import Parts
from moeconf.syntax.shell.values import Piece, Text, Value, known

_CLASSES = {
    "space": " \t\n",
    "blank": " \t",
    "digit": "0-9",
    "alpha": "a-zA-Z",
    "alnum": "a-zA-Z0-9",
    "upper": "A-Z",
    "lower": "a-z",
}
_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?")


def without_classes(pattern: str) -> str:
    return re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], match[0]), pattern)


def matcher(pattern: Value, steps: Steps) -> Callable[[str], bool]:
    """Quoted pieces match only themselves."""
    size = len(known(pattern))
    steps.spend(1 + size / 4 + size**2 / 10_000, None)
    texts = (
        re.sub(r"[*?[]", r"[\g<0>]", p.text) if p.mode == "quoted" else p.text for p in pattern
    )
    glob = without_classes("".join(texts)).replace("[^", "[!")

    def matches(text: str) -> bool:
        steps.spend(0.02 + len(text) * size / 5000, None)
        return fnmatch.fnmatchcase(text, glob)

    return matches


def edited(text: str, operator: str, pattern: Value, new: str, steps: Steps) -> str:
    if operator[0] in "^,":
        count = len(text) if len(operator) == 2 else 1
        return (text[:count].upper() if operator[0] == "^" else text[:count].lower()) + text[count:]
    matches, cuts = matcher(pattern, steps), range(len(text) + 1)
    if operator in ("#", "##", "/#"):
        ends = cuts if operator == "#" else reversed(cuts)
        return next((new + text[end:] for end in ends if matches(text[:end])), text)
    if operator in ("%", "%%", "/%"):
        starts = reversed(cuts) if operator == "%" else cuts
        return next((text[:start] + new for start in starts if matches(text[start:])), text)
    longest = len(text) if "*" in known(pattern) else len(known(pattern))
    result, start = [], 0
    while start < len(text) and longest:
        ends = range(min(start + longest, len(text)), start, -1)
        end = next((end for end in ends if matches(text[start:end])), None)
        steps.spend(len(new) / 200, None)
        result.append(text[start] if end is None else new)
        start = end or start + 1
        if end and operator == "/":
            break
    return "".join(result) + text[start:]


def brace_expanded(parts: Parts, steps: Steps) -> Iterator[Parts]:
    """`a{b,c}` and `{1..3}`."""
    if not any(_plain(part) and "{" in part.text for part in parts):
        yield parts
        return
    atoms: list[Parts] = []
    for part in parts:
        if isinstance(part, Piece) and _plain(part):
            text = Text([part])
            atoms += [text.slice(*atom.span()) for atom in re.finditer("[{,}]|[^{,}]+", part.text)]
        else:
            atoms.append((part,))
    yield from _alternatives(tuple(atom[0] for atom in atoms), steps)


def _plain(part: object) -> bool:
    return isinstance(part, Piece) and part.mode == "plain" and not part.unknown


def _alternatives(atoms: Parts, steps: Steps) -> Iterator[Parts]:
    signs = [atom.text if _plain(atom) else "" for atom in atoms]
    for start, sign in enumerate(signs):
        if sign != "{":
            continue
        steps.spend(1 + len(atoms) / 20, atoms[start].location)
        depth, cuts = 0, [start]
        for end in range(start, len(signs)):
            depth += (signs[end] == "{") - (signs[end] == "}")
            if not depth or (depth == 1 and signs[end] == ","):
                cuts.append(end)
            if not depth:
                break
        options = [atoms[left + 1 : right] for left, right in itertools.pairwise(cuts)]
        if not depth and end == start + 2 and (bounds := _RANGE.fullmatch(signs[start + 1])):
            first, last, stride = int(bounds[1]), int(bounds[2]), int(bounds[3] or 1) or 1
            steps.spend(abs(last - first) / stride, atoms[start].location)
            direction = 1 if first <= last else -1
            padded = any(re.match(r"-?0\d", bound) for bound in bounds.groups()[:2])
            width = max(len(bounds[1]), len(bounds[2])) * padded
            numbers = range(first, last + direction, stride * direction)
            options = [(Piece(str(n).zfill(width), atoms[start].location),) for n in numbers]
        elif depth or len(options) < 2:
            continue
        for option in options:
            steps.spend(0.5 + len(atoms) / 20, atoms[start].location)
            yield from _alternatives(atoms[:start] + option + atoms[end + 1 :], steps)
        return
    yield atoms
