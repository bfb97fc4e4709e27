"""The config that one of NeMo-RL's example programs ends up with."""

from moeconf.config.plain import shorten
from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File
from moeconf.syntax.commands import Command, Word, inputs_among
from moeconf.syntax.hydra.defaults import compose_file
from moeconf.syntax.hydra.overrides import apply, split_words
from moeconf.syntax.hydra.tree import ABSENT, Tree, path_of
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.keys import HydraLaunch, find_config
from moeconf.trainers.nemo_rl.rules import DELETED_KEY
from moeconf.trainers.nemo_rl.tables import rows_of, usual_config

_WITHOUT_DEFAULTS = (
    "policy.megatron_cfg.optimizer.",
    "policy.megatron_cfg.distributed_data_parallel_config.",
)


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
    for override in overrides:
        if override.sign == "~" and _is_required_and_absent(tree, override.key):
            message = f"NeMo-RL requires {override.key}"
            remarks.report(DELETED_KEY, message, override.location, [override.key])
    return HydraLaunch(tree, remarks, command, unread)


def _is_required_and_absent(tree: Tree, key: str) -> bool:
    if not key.startswith(_WITHOUT_DEFAULTS) or tree.at(path_of(key)) is not ABSENT:
        return False
    is_enabled = tree.at(("policy", "megatron_cfg", "enabled")) is True
    return is_enabled and any(row.get("required") for row in rows_of(key))
