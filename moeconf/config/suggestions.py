"""Guess what a misspelt key or choice was meant to be."""

import re
from collections.abc import Iterable

_OTHER_NAMES = {
    "a2a": "alltoall",
    "all2all": "alltoall",
    "ag": "allgather",
    "deepep": "flex",
    "swish": "silu",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float32": "fp32",
    "float64": "fp64",
    "numexperts": "num_moe_experts",
}


def suggest(word: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `word` most likely stands for, if any."""
    import difflib

    by_letters = {_letters(name): name for name in known}
    letters = _letters(word[:200])
    for spelling in (letters, _letters(_OTHER_NAMES.get(letters, letters))):
        if spelling in by_letters:
            return by_letters[spelling]
    close = difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.75)
    return by_letters[close[0]] if close else None


def _letters(word: str) -> str:
    return re.sub(r"[^a-z0-9+]", "", word.lower().removeprefix("torch."))
