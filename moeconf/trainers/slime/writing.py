"""How new values are written on slime's command line."""

import functools
from collections.abc import Mapping
from typing import Any

from moeconf.diagnostics import Edit
from moeconf.readers.changes import Change, RemoveFlag, SetFlag, SetKey, SetOption, Writer
from moeconf.readers.megatron.words import Use
from moeconf.readers.reading import Reading
from moeconf.readers.values import Place
from moeconf.trainers.slime.table import READ, declared


def set_writer(
    reading: Reading,
    uses: list[Use],
    from_files: Mapping[str, tuple[Any, Place]],
    overridden: Mapping[str, str],
) -> None:
    """`reading` has the writer of Megatron's flags so far."""
    assert reading.write
    reading.write = functools.partial(_changes, reading.write, uses, from_files, overridden)


def _changes(
    megatrons: Writer,
    uses: list[Use],
    from_files: Mapping[str, tuple[Any, Place]],
    overridden: Mapping[str, str],
    edit: Edit,
) -> list[Change]:
    given = {use.name: use.words or [] for use in uses}
    own: list[Change] = []
    others = {}
    for field, value in edit.items():
        if field in overridden:
            own.append(SetOption(overridden[field], value, is_given=True))
        elif field in from_files:  # which replace the flags
            location = from_files[field][1].location
            own.append(SetKey((field,), value, location and location.path))
        elif field in READ.values():
            own += _own_flags(field, value, given)
        elif field == "seq_length" and "--seq-length" not in given:
            own.append(_longest_sample(given, value))
        else:
            others[field] = value
    return megatrons(others) + own


def _own_flags(name: str, value: Any, given: Mapping[str, list[str]]) -> list[Change]:
    flags = [flag for flag, setting in READ.items() if setting == name]
    flags.sort(key=lambda flag: (flag not in given, declared()[flag].dest is not None))
    if declared()[flags[0]].kind is not None and value is not None:
        return [SetFlag(flags[0], (str(value),), tuple(flags[1:]))]
    wanted = [flag for flag in flags if value is not None and declared()[flag].const == value]
    unwanted = [flag for flag in flags if flag in given and flag not in wanted]
    return [*map(RemoveFlag, unwanted), *map(SetFlag, wanted[:1])]


def _longest_sample(given: Mapping[str, list[str]], length: Any) -> Change:
    """Megatron's sequence length is a placeholder to slime, so the rollouts' limits change."""
    if "--rollout-max-context-len" in given:
        return SetFlag("--rollout-max-context-len", (str(length),))
    prompt = "".join(given.get("--rollout-max-prompt-len", ["0"]))
    if type(length) is int and prompt.isdecimal() and length > int(prompt):
        return SetFlag("--rollout-max-response-len", (str(length - int(prompt)),))
    return SetOption("seq_length", length)
