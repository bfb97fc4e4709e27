"""The config that one of NeMo-RL's example programs ends up with."""

import os

from moeconf.formats.commands import Command, Word, remedy
from moeconf.formats.hydra.defaults import compose_named, find_config
from moeconf.formats.hydra.keys import Launch
from moeconf.formats.hydra.overrides import apply, split_words
from moeconf.formats.hydra.tree import Tree
from moeconf.formats.reading import File, Gap, Reading

_USUAL_CONFIGS = {
    "run_grpo.py": "grpo_math_1B",
    "run_ppo.py": "ppo_math_1B",
    "run_distillation.py": "distillation_math",
    "run_vlm_grpo.py": "vlm_grpo_3B",
}


def launch_of(command: Command, file: File) -> Launch:
    reading = Reading()
    options, overrides = split_words(command.words, ["--config"], reading)
    folder, program = os.path.split(command.program)
    usual = _USUAL_CONFIGS.get(program, program.removeprefix("run_").removesuffix(".py"))
    config = options.get("--config") or Word(os.path.join(folder, "configs", f"{usual}.yaml"))
    tree, unread, what = Tree(), None, f"the config {config.text[:200]}"
    if config.unknown:
        unread = Gap(what, remedy(config.unknown))
    elif path := find_config(file, command, [config.text]):
        tree = compose_named(file, path)
    else:
        unread = Gap(what, "a run from NeMo-RL's folder")
    apply(tree, overrides, lambda _: unread is None, reading)
    return Launch(tree, reading, command, unread)
