"""NeMo-RL: its YAML, and `examples/run_*.py --config FILE key=value`."""

import re

from moeconf.formats.commands import Command
from moeconf.formats.document import Document
from moeconf.formats.reading import File, Reading

_PROGRAM = r"(?:^|[/.])run_(\w*(?:grpo|ppo|dpo|sft|rm|distillation)\w*)(?:\.py)?$"


def recognises(document: Document) -> bool:
    return document.has_section("policy") and "num_layers" not in document.root


def read(file: File) -> list[Reading]:
    from moeconf.formats.hydra.keys import Launch
    from moeconf.formats.hydra.tree import Tree
    from moeconf.formats.nemo_rl.jobs import read_jobs

    return read_jobs(file, Launch(Tree.of(file.document), Reading()))


def runs(command: Command) -> bool:
    """Other projects have a run_sft.py too, but give it flags."""
    texts = [word.text for word in command.words]
    if any(re.match(r"\+*policy\.megatron_cfg\.", text) for text in texts):
        return True
    flags = {text.partition("=")[0] for text in texts if text.startswith("-")}
    has_config = flags == {"--config"} or (not flags and "examples" in command.program)
    return has_config and bool(re.search(_PROGRAM, command.program))


def read_command(command: Command, file: File) -> list[Reading]:
    from moeconf.formats.nemo_rl.command import launch_of
    from moeconf.formats.nemo_rl.jobs import read_jobs

    entry = (__name__, repr(command))
    if entry not in file.cache:
        file.cache[entry] = launch_of(command, file)
    return read_jobs(file, file.cache[entry])
