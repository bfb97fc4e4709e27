"""Tell a launch of Megatron-LM from other commands, and what kind of program it starts."""

import os
import re
from typing import NamedTuple

from moeconf.config.plain import shorten
from moeconf.flags.table import releases_with
from moeconf.readers.megatron.words import Use, unset_variables
from moeconf.syntax.commands import Command, Word

_ENTRY_POINT = r"pretrain_(gpt|mamba|hybrid|bert|t5)(\.py)?|"
_TASK_OF_A_TOOL = r"infer(ence)?|generat(e|ion)|conver(t|t[eo]r|sion)|export|eval(uat(e|ion))?"
_NAME_OF_A_TOOL = rf"(?<![a-z])({_TASK_OF_A_TOOL})(?![a-z])"
_NAME_OF_A_TRAINER = r"train|tun(e|ing)|sft|distill"
_OF_TRAINING = ("--lr", "--train-iters", "--train-samples")
# Other programs have --lr and --seed too.
_TELLING = re.compile(
    r"--(num-(layers|attention-heads|experts)|(ffn-)?hidden-size|max-position-embeddings|swiglu"
    r"|seq-length|(micro|global)-batch-size|\w+-model-parallel-size|use-checkpoint-args|moe-.*)"
)


class Program(NamedTuple):
    """What a launch starts."""

    name: str
    is_megatrons: bool
    is_a_tool: bool
    """It generates, evaluates or converts, and trains nothing."""


PRETRAIN = Program("pretrain_gpt.py", is_megatrons=True, is_a_tool=False)
"""What flags are for, where no command says."""


def is_megatron(command: Command) -> bool:
    flags = {word.text.partition("=")[0] for word in command.words if word.text.startswith("--")}
    telling = sum(1 for flag in flags if _TELLING.fullmatch(flag))
    if _is_megatrons_own(command):
        may_hold_flags = any(word.splits for word in command.words)
        return (
            may_hold_flags or not command.program or any(map(releases_with, flags)) or telling > 0
        )
    return telling >= 5 or (
        telling >= 2 and 2 * sum(map(bool, map(releases_with, flags))) > len(flags)
    )


def _is_megatrons_own(command: Command) -> bool:
    return re.fullmatch(_ENTRY_POINT, os.path.basename(command.program)) is not None


def program_of(command: Command, uses: list[Use]) -> Program:
    """A name alone never makes a tool: the flags must also leave it nothing to train with."""
    name = os.path.basename(command.program)
    may_train = re.search(_NAME_OF_A_TRAINER, name.lower()) or any(
        use.name in _OF_TRAINING or not use.name for use in uses
    )
    is_a_tool = not may_train and re.search(_NAME_OF_A_TOOL, name.lower()) is not None
    return Program(shorten(name), _is_megatrons_own(command), is_a_tool)


def words_of(command: Command) -> list[Word]:
    """A bare list of flags is read like MODEL_ARGS: a variable that a field needs must be set."""
    if command.program:
        return command.words
    return [Word(*word[:2]) if unset_variables([word.text]) else word for word in command.words]
