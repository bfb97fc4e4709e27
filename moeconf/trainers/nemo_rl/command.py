"""The config that one of NeMo-RL's example programs ends up with."""

from moeconf.config.plain import shorten
from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File
from moeconf.syntax.commands import Command, Word, inputs_among
from moeconf.syntax.hydra.defaults import compose_file
from moeconf.syntax.hydra.overrides import apply, split_words
from moeconf.syntax.hydra.tree import Tree
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.keys import HydraLaunch, find_config
from moeconf.trainers.nemo_rl.tables import usual_config


def launch_of(command: Command, file: File) -> HydraLaunch:
    remarks = Remarks()
    options, overrides = split_words(command.words, ["--config"], remarks)
    config = options.get("--config") or Word(usual_config(command.program))
    shown = shorten(config.text, 200)
    tree, unread = Tree(), None
    if config.unknown:
        unread = Gap(Missing.CONFIG_NAME, shown, inputs_among(config.unknown))
    elif path := find_config(file, command, [config.text]):
        tree = compose_file(path, file.loader)
    else:
        unread = Gap(Missing.CONFIG_FILE, shown)
    apply(tree, overrides, lambda _: unread is None, remarks)
    return HydraLaunch(tree, remarks, command, unread)
