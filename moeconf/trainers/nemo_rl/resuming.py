"""The checkpoint that a job of NeMo-RL's starts from."""

from moeconf.readers.resuming import Checkpoint
from moeconf.trainers.common.keys import Keys

_FOLDER = "checkpointing.checkpoint_dir"


def checkpoint_of(keys: Keys) -> Checkpoint | None:
    """NeMo-RL has no switch for resuming: it takes the latest step that it has saved."""
    folder = keys.maybe(_FOLDER)
    if not keys.file.has_entry(folder, "step_"):
        return None
    return Checkpoint(_FOLDER, folder, keys.place_of(_FOLDER).location)
