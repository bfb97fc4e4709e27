"""verl in a log: the config that it prints, and the overrides that Hydra lists when it fails."""

from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Command, Word
from moeconf.syntax.hydra.tree import ABSENT, Tree
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.keys import HydraLaunch
from moeconf.trainers.verl.jobs import read_jobs
from moeconf.trainers.verl.launch import launch_of_command, launch_of_file
from moeconf.trainers.verl.roles import ACTOR


def read_config(file: File) -> list[Reading]:
    tree = Tree.of(file.document)
    if tree.at(("actor_rollout_ref", "actor", "strategy")) is not ABSENT:
        return read_jobs(file, *launch_of_file(file))
    # Someone has shortened it, so a key that is absent need not have its default.
    return read_jobs(file, HydraLaunch(tree, Remarks(), unread=Gap(Missing.LOG_CONFIG)), ACTOR)


def read_overrides(command: Command, file: File) -> list[Reading]:
    """Hydra does not list --config-name, so verl's own config is only taken to be the one."""
    words = command.words
    keys = {word.text.partition("=")[0] for word in words}
    has_megatron_keys = any(".megatron." in key for key in keys)
    if has_megatron_keys and keys.isdisjoint(("model_engine", "engine")):
        words = [Word("--config-name=ppo_megatron_trainer"), *words]
    command = command._replace(program="verl.trainer.main_ppo", words=words)
    readings = read_jobs(file, *launch_of_command(command, file))
    for reading in readings:
        reading.gaps.append(Gap(Missing.LOG_OVERRIDES))
        reading.notes.append("the overrides were taken to apply to verl's own config")
    return readings
