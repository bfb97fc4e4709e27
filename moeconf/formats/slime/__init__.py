"""slime, and the forks that share its command line: Megatron's flags, and its own beside them."""

from moeconf.formats.commands import Command
from moeconf.formats.document import Document
from moeconf.formats.reading import File, Reading

_SIGNS = ("--hf-checkpoint", "--actor-num-", "--rollout-batch-size", "--rollout-num-gpus")


def recognises(document: Document) -> bool:
    return False


def runs(command: Command) -> bool:
    """slime's converters and servers take its model's flags too, but have no rollouts or actor."""
    signs = {sign for word in command.words for sign in _SIGNS if word.text.startswith(sign)}
    return bool(signs - {"--hf-checkpoint"})


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.formats.slime.job import read_job

    return [read_job(command, file)]
