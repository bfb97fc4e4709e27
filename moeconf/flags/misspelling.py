"""When a name is plainly a misspelling of another.

Forks add flags and choices that are a letter or two from Megatron's, such as `--use-mpi` beside
`--use-mup`. So likeness is not enough: the difference must be a slip of the fingers in one word.
"""

import re
from collections.abc import Collection, Iterable

_LONGEST = 100
_SHORT_WORD = 4
_LONG_WORD = 8
_LETTERS_OF_A_LONG_NAME = 9


def misspelt(name: str, candidates: Collection[str], known: Iterable[str] = ()) -> str | None:
    """The one of `candidates` that `name` is a misspelling of.

    A word that stands in a candidate, or in another `known` name, is taken to be meant.
    """
    if len(name) > _LONGEST:
        return None
    words = _words(name)
    spelt = {candidate: _words(candidate) for candidate in candidates}
    for candidate, wanted in spelt.items():
        if "".join(wanted) == "".join(words):
            return candidate
    for candidate, wanted in spelt.items():
        pair = _only_difference(words, wanted)
        if pair is None:
            continue
        typed, meant = pair
        if meant in (f"{typed}s", typed.removesuffix("s")):
            return candidate
        is_slip = _is_slip(typed, meant, letters=len("".join(wanted)))
        if is_slip and not any(typed in _words(other) for other in (*candidates, *known)):
            return candidate
    return None


def shortened(name: str, candidates: Collection[str]) -> str | None:
    """The candidate that `name` is with its last word cut short, or without the word `model`."""
    *start, last = _words(name[:_LONGEST]) or [""]
    for candidate in candidates:
        wanted = _words(candidate)
        is_cut = start and wanted[:-1] == start and len(last) >= 3 and wanted[-1].startswith(last)
        if is_cut or [word for word in wanted if word != "model"] == [*start, last]:
            return candidate
    return None


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9+]+", name.lower())


def _only_difference(words: list[str], wanted: list[str]) -> tuple[str, str] | None:
    if len(words) != len(wanted):
        return None
    differing = [pair for pair in zip(words, wanted, strict=True) if pair[0] != pair[1]]
    return differing[0] if len(differing) == 1 else None


def _is_slip(typed: str, meant: str, letters: int) -> bool:
    if abs(len(typed) - len(meant)) > 2:
        return False
    edits = _edits(typed, meant)
    if edits > (2 if len(meant) >= _LONG_WORD else 1):
        return False
    is_swap = sorted(typed) == sorted(meant)
    if _digits(typed) != _digits(meant):  # fp6 is not fp8, and beta3 is not beta2
        return is_swap
    if len(meant) > _SHORT_WORD:
        return True
    if len(meant) < _SHORT_WORD and letters < _LETTERS_OF_A_LONG_NAME:
        return False
    # Another first or last letter makes another short word: adamw, nadam, topp.
    keeps_its_ends = (typed[0], typed[-1]) == (meant[0], meant[-1])
    return is_swap or keeps_its_ends or len(typed) < len(meant)


def _digits(word: str) -> list[str]:
    return re.findall(r"\d", word)


def _edits(typed: str, meant: str) -> int:
    """How many letters were added, dropped, replaced, or swapped with their neighbour."""
    rows = [list(range(len(meant) + 1))]
    for i, letter in enumerate(typed, 1):
        row = [i]
        for j, other in enumerate(meant, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (letter != other))
            if i > 1 and j > 1 and (typed[i - 2], letter) == (other, meant[j - 2]):
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]
