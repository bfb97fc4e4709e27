"""slime, and the forks that share its command line: Megatron's flags, and its own beside them."""

import re

from moeconf.formats import command_reader_for
from moeconf.formats.commands import Command
from moeconf.formats.document import Document
from moeconf.formats.reading import File, Reading
from moeconf.formats.source import Source

_SIGNS = ("--hf-checkpoint", "--actor-num-", "--rollout-batch-size", "--rollout-num-gpus")
_STARTS_SOMETHING = r"\$\{?MODEL_ARGS\b|\b(python[\d.]*|torchrun)\s"
_PROBE = "model-file"


def recognises(document: Document) -> bool:
    """A model file, which fills MODEL_ARGS for other scripts and starts nothing itself."""
    source = document.root
    if not isinstance(source, Source) or "MODEL_ARGS" not in source.text:
        return False
    return not re.search(_STARTS_SOMETHING, re.sub("(?m)(^|\\s)#.*", "", source.text))


def read(file: File) -> list[Reading]:
    from moeconf.formats import shell
    from moeconf.formats.slime.job import read_job

    source = file.document.root
    # The script is only followed, so one more line of it shows what the array holds.
    probed = source._replace(text=f'{source.text}\n\n{_PROBE} "${{MODEL_ARGS[@]}}"\n')
    commands = shell.commands(probed, file)
    probe = next((command for command in commands if command.program == _PROBE), None)
    if probe is None or not _has_flags(probe) or any(map(command_reader_for, commands[:-1])):
        return shell.read(file)
    reading = read_job(probe, file)
    reading.gpus, flags = None, reading.views["flags"]
    if "seq_length" not in flags.written:  # the launch that sources this file may give one
        flags.values.pop("seq_length", None)
    reading.notes.append("this model file starts nothing, so it was checked with slime's defaults")
    return [reading]


def _has_flags(command: Command) -> bool:
    return any(word.text.startswith("--") for word in command.words)


def runs(command: Command) -> bool:
    """slime's converters and servers take its model's flags too, but have no rollouts or actor."""
    signs = {sign for word in command.words for sign in _SIGNS if word.text.startswith(sign)}
    return bool(signs - {"--hf-checkpoint"})


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.formats.slime.job import read_job

    return [read_job(command, file)]
