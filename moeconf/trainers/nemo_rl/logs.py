"""NeMo-RL in a log: the config that it names and the overrides that it lists, as it starts."""

from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File, Reading
from moeconf.syntax.commands import Cause, Command, Word
from moeconf.trainers.nemo_rl.command import launch_of
from moeconf.trainers.nemo_rl.jobs import read_jobs


def read_overrides(command: Command, file: File) -> list[Reading]:
    texts = [word.text.lstrip("+") for word in command.words]
    if "--config" not in texts:  # an excerpt
        unknown = Word("that the overrides apply to", command.location, (Cause("unmodelled"),))
        command = command._replace(words=[Word("--config"), unknown, *command.words])
    launch = launch_of(command, file)
    if launch.unread:
        if not any(text.startswith("policy.megatron_cfg.") for text in texts):
            return []
        return read_jobs(file, launch._replace(unread=Gap(Missing.LOG_OVERRIDES)))
    if not launch.tree.has_section("policy"):
        return []
    readings = read_jobs(file, launch)
    readings[0].notes.append("the config was read as it is now, and may have changed since")
    return readings
