"""slime's flags, and the defaults that it gives to Megatron's, from table.json."""

import functools
from typing import Any

from moeconf.trainers.common.declared import Declared
from moeconf.trainers.common.tables import load_table
from moeconf.trainers.slime.view import SlimeView

OF_FORKS = {
    "--lora-rank": Declared("int"),
    "--lora-dropout": Declared("float"),
    "--ref-micro-batch-size": Declared("int"),
}
"""slime lacks these. The last is listed only because it is nearly one of Megatron's."""

_SET_AFTER_PARSING = ("use_distributed_optimizer", "bf16", "seq_length", "tokenizer_type")
"""slime sets more, but those follow other flags or bear only on checkpoints."""


@functools.cache
def declared() -> dict[str, Declared]:
    """The flags that slime takes beyond those of the Megatron release that it installs."""
    sections = load_table(__package__).sections
    rows = sections["flags"] | sections["sglang_flags"] | sections["megatron_flags"]
    return OF_FORKS | {flag: Declared(**row) for flag, row in rows.items()}


def megatron_defaults() -> dict[str, Any]:
    """By destination, where they are not those of Megatron's parser."""
    sections = load_table(__package__).sections
    later = {dest: sections["after_parsing"][dest] for dest in _SET_AFTER_PARSING}
    return sections["megatron_defaults"] | later


def setting_of(flag: str) -> str:
    """Some settings have several flags, such as one that turns them off."""
    return declared()[flag].dest or flag[2:].replace("-", "_")


READ = {
    flag: setting_of(flag) for flag in declared() if setting_of(flag) in SlimeView.__annotations__
}
"""The flags that bear on a check, each with its name in the view."""
