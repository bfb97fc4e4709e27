"""A launch: the program that trains, with its words, behind whatever started it."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moeconf.diagnostics import Location
from moeconf.formats.source import Source

SCRIPT_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".sub")
_PREAMBLE = r"(?:\s++|#[^\n]*+|\\\n)*+"
_FLAG_FIRST = rf"""{_PREAMBLE}["']?--[A-Za-z][\w-]*+(?!["']?[ ]*:(?:\s|$))"""
_COMMAND_FIRST = (
    rf"{_PREAMBLE}(?:\w[\w./-]*+(?:=\S*+)?[ ]++(?:[\w./=-]++[ ]++){{0,30}}?)?"
    r"(?:[\w./-]*/)?(?:torchrun|python[0-9.]*|megatron|[\w-]+\.py)\s"
)
# `$ `, `(env) me@host:~/work# `, `[me@host work]$ `, the `+ ` of `set -x`, and Markdown's fences.
_PROMPT = (
    r"(?m)^[ ]{0,8}+(?:(?:\([\w.-]++\) )?(?:\[?[\w.-]++@[^$#%\n]{1,200}+[$#%]|[$%\u276f]|\++) "
    r"|```\w*+$)|(?<=\\\n)> (?=\s*+(?:-|[\w.+]++=|[\w/]++\.py))"
)


class Word(NamedTuple):
    """One argument, as the program receives it."""

    text: str
    """Where a part is unknown, it stands here as it was written."""
    location: Location | None = None
    """Where the value was written, which may be an assignment in another file."""
    unknown: tuple[str, ...] = ()
    """Why it is not known: variables, numbers of arguments, or a command's text. See `remedy`."""
    splits: bool = False
    """It is unknown, and may stand for any number of words."""
    among: tuple[str, ...] | None = None
    """The flags that those words may hold, where the script limits them to a few."""


class Command(NamedTuple):
    program: str
    """A script's path, a module's name or an executable: `train.py`, `verl.trainer.main_ppo`.
    It is empty for a bare list of flags."""
    words: list[Word]
    location: Location | None = None
    variables: Mapping[str, str] = {}
    """The known variables that are exported to it."""
    gpus: Word | None = None
    """The GPU count that the launcher or the scheduler gives, as a number or as unknown."""
    folder: str | None = None
    """The working directory, where a script has changed it."""


def remedy(unknown: Iterable[str]) -> str:
    """The options that would settle a word, from the causes in its `unknown`."""
    causes = list(unknown)
    options = [f"--var {cause}=..." for cause in causes if cause.isidentifier()]
    if any(cause == "@" or cause.isdigit() for cause in causes):
        options.append("the script's arguments after --")
    return " ".join(options) or "--set"


def is_script(source: Source) -> bool:
    return source.path.endswith(SCRIPT_SUFFIXES) or source.text.startswith("#!")


def is_flag_list(source: Source) -> bool:
    return re.match(_FLAG_FIRST, source.text) is not None


def is_pasted(source: Source) -> bool:
    """Whether the text starts with flags, or with a command that takes some."""
    if re.match(rf"{_PREAMBLE}(?:[\w-]++:\s|\{{)", source.text):  # spares YAML and JSON the rest
        return False
    source = without_prompts(source)
    return is_flag_list(source) or re.match(_COMMAND_FIRST, source.text) is not None


def without_prompts(source: Source) -> Source:
    """What a terminal adds to a command becomes spaces, so that columns stay as they are."""
    return source._replace(text=re.sub(_PROMPT, lambda found: " " * len(found[0]), source.text))
