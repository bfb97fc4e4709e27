"""Tell a launch of Megatron-LM from other commands, and its script's own flags from slips."""

import os
import re
from difflib import get_close_matches

from moeconf.config.plain import shorten
from moeconf.flags.table import FlagTable, releases_with
from moeconf.readers.megatron.words import Use, unset_variables
from moeconf.readers.reading import Reading
from moeconf.readers.values import FIELDS
from moeconf.syntax.commands import Command, Word
from moeconf.syntax.limits import MOST_FINDINGS

_ENTRY_POINT = r"pretrain_(gpt|mamba|hybrid|bert|t5)(\.py)?|"
# Where ModelOpt is installed, Megatron's own scripts add these.
_OF_MODELOPT = r"--((export|finetune-(hf|data)|qad|modelopt|freeze-base)-.*|enable-gpt-oss)"
_NO_TRAINING = r"inference|generat|convert|export|evaluat"
# Other programs have --lr and --seed too.
_TELLING = re.compile(
    r"--(num-(layers|attention-heads|experts)|(ffn-)?hidden-size|max-position-embeddings|swiglu"
    r"|seq-length|(micro|global)-batch-size|\w+-model-parallel-size|use-checkpoint-args|moe-.*)"
)


def is_megatron(command: Command) -> bool:
    flags = {word.text.partition("=")[0] for word in command.words if word.text.startswith("--")}
    telling = sum(1 for flag in flags if _TELLING.fullmatch(flag))
    if _is_megatrons_own(command):
        return bool(telling or not command.program or any(map(releases_with, flags)))
    return telling >= 5 or (
        telling >= 2 and 2 * sum(map(bool, map(releases_with, flags))) > len(flags)
    )


def _is_megatrons_own(command: Command) -> bool:
    return re.fullmatch(_ENTRY_POINT, os.path.basename(command.program)) is not None


def trains(command: Command) -> bool:
    return not re.search(_NO_TRAINING, os.path.basename(command.program))


def words_of(command: Command) -> list[Word]:
    """A bare list of flags is read like MODEL_ARGS: a variable that a field needs must be set."""
    if command.program:
        return command.words
    return [Word(*word[:2]) if unset_variables([word.text]) else word for word in command.words]


def own_flags(command: Command, uses: list[Use], reading: Reading, table: FlagTable) -> set[str]:
    """A script that is not Megatron's may add any flag, so only a very close one is a slip."""
    given = dict.fromkeys(use.name for use in uses if use.name)
    absent = [name for name in table.flags if name not in given]
    unknown = [name for name in given if not releases_with(name)][:MOST_FINDINGS]
    if _is_megatrons_own(command):
        unknown = [name for name in unknown if re.fullmatch(_OF_MODELOPT, name)]
    own = [name for name in unknown if not _is_slip(name, absent, table)]
    if own:
        program = "ModelOpt" if _is_megatrons_own(command) else os.path.basename(command.program)
        reading.notes.append(f"taken as flags of {program}, and not checked: {', '.join(own)}")
    return set(own)


def _is_slip(name: str, absent: list[str], table: FlagTable) -> bool:
    dashed = "--" + shorten(name).lower().strip("-").replace("_", "-")
    if (field := dashed[2:].replace("-", "_")) in FIELDS and table.dest_of(field):
        return True
    alike = [flag for flag in absent if abs(len(flag) - len(dashed)) <= 2]
    return bool(get_close_matches(dashed, alike, 1, 0.92))
