"""The config that one of NeMo-RL's example programs ends up with."""

import os

from moeconf.config.plain import shorten
from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File
from moeconf.syntax.commands import Command, Word, inputs_among
from moeconf.syntax.hydra.defaults import compose_file
from moeconf.syntax.hydra.overrides import apply, split_words
from moeconf.syntax.hydra.tree import Tree
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.keys import HydraLaunch, find_config

_USUAL_CONFIGS = {
    "run_grpo.py": "grpo_math_1B",
    "run_ppo.py": "ppo_math_1B",
    "run_distillation.py": "distillation_math",
    "run_vlm_grpo.py": "vlm_grpo_3B",
}


def launch_of(command: Command, file: File) -> HydraLaunch:
    remarks = Remarks()
    options, overrides = split_words(command.words, ["--config"], remarks)
    folder, program = os.path.split(command.program)
    usual = _USUAL_CONFIGS.get(program, program.removeprefix("run_").removesuffix(".py"))
    config = options.get("--config") or Word(os.path.join(folder, "configs", f"{usual}.yaml"))
    tree, unread, shown = Tree(), None, shorten(config.text, 200)
    if config.unknown:
        unread = Gap(Missing.CONFIG_NAME, shown, inputs_among(config.unknown))
    elif path := find_config(file, command, [config.text]):
        tree = compose_file(path, file.loader)
    else:
        unread = Gap(Missing.CONFIG_FILE, shown)
    apply(tree, overrides, lambda _: unread is None, remarks)
    return HydraLaunch(tree, remarks, command, unread)
