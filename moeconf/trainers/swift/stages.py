"""The subcommands of ms-swift's `megatron`."""

import os
import re

from moeconf.syntax.commands import Command

STAGES = ("sft", "pt", "rlhf", "export")
_MODULE = re.compile(
    r"swift[./](?:cli[./]_megatron[./](?P<stage>sft|pt|rlhf|export)|ray[./]megatron[./]pipeline)"
)


def is_front_end(command: Command) -> bool:
    return os.path.basename(command.program) in ("megatron", "swift.cli._megatron.main")


def stage_of(command: Command) -> str | None:
    if is_front_end(command):
        first = command.words[0].text if command.words else None
        return first if first in STAGES else None
    module = _MODULE.search(command.program)
    if module is None:
        return None
    return module["stage"] or "rlhf"  # the pipeline on Ray
