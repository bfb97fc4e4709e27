"""How new values are written on slime's command line."""

import functools
from collections.abc import Mapping
from typing import Any

from moeconf.diagnostics import Edit
from moeconf.readers.changes import Change, SetFlag, SetKey, SetOption, Writer
from moeconf.readers.megatron.words import Use
from moeconf.readers.reading import Reading
from moeconf.readers.values import Place

_OWN_FLAGS = {"max_tokens_per_gpu": "--max-tokens-per-gpu", "lora_rank": "--lora-rank"}


def set_writer(
    reading: Reading, uses: list[Use], from_files: Mapping[str, tuple[Any, Place]]
) -> None:
    """`reading` has the writer of Megatron's flags so far."""
    assert reading.write
    reading.write = functools.partial(_changes, reading.write, uses, from_files)


def _changes(
    megatrons: Writer, uses: list[Use], from_files: Mapping[str, tuple[Any, Place]], edit: Edit
) -> list[Change]:
    given = {use.name: use.words or [] for use in uses}
    own: list[Change] = []
    others = {}
    for field, value in edit.items():
        if field in from_files:  # which replace the flags
            location = from_files[field][1].location
            own.append(SetKey((field,), value, location and location.path))
        elif field in _OWN_FLAGS and value is not None:
            own.append(SetFlag(_OWN_FLAGS[field], (str(value),)))
        elif field == "seq_length" and "--seq-length" not in given:
            own.append(_longest_sample(given, value))
        else:
            others[field] = value
    return megatrons(others) + own


def _longest_sample(given: Mapping[str, list[str]], length: Any) -> Change:
    """Megatron's sequence length is a placeholder to slime, so the rollouts' limits change."""
    if "--rollout-max-context-len" in given:
        return SetFlag("--rollout-max-context-len", (str(length),))
    prompt = "".join(given.get("--rollout-max-prompt-len", ["0"]))
    if type(length) is int and prompt.isdecimal() and length > int(prompt):
        return SetFlag("--rollout-max-response-len", (str(length - int(prompt)),))
    return SetOption("seq_length", length)
