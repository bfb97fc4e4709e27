"""The subcommands of ms-swift's `megatron`."""

import os
import re

from moeconf.syntax.commands import Command

STAGES = {
    "sft": {},
    "pt": {},
    "rlhf": {"rlhf_type": "dpo"},
    "export": {
        "attention_backend": "unfused",
        "recompute_granularity": "none",
        "sequence_parallel": "true",
    },
}
"""The subcommands, each with the defaults in which it differs."""
_MODULE = re.compile(
    r"swift[./](?:cli[./]_megatron[./](sft|pt|rlhf|export)|ray[./]megatron[./]pipeline)"
)


def is_front_end(command: Command) -> bool:
    return os.path.basename(command.program) in ("megatron", "swift.cli._megatron.main")


def stage_of(command: Command) -> str | None:
    if is_front_end(command):
        return next((word.text for word in command.words[:1] if word.text in STAGES), None)
    module = _MODULE.search(command.program)
    return module and (module[1] or "rlhf")
