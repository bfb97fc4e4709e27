"""The checkpoint that a job of verl's starts from."""

from moeconf.readers.resuming import Checkpoint
from moeconf.syntax.hydra.tree import path_of
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.verl.roles import REF, Role

_MODE, _PATH, _OWN = "trainer.resume_mode", "trainer.resume_from_path", "trainer.default_local_dir"


def checkpoint_of(keys: Keys, role: Role) -> Checkpoint | None:
    """Every job has the mode `auto` by default, so that counts only where it is asked for, or
    where the job is seen to have saved."""

    def named_by(key: str, only_weights: bool = False) -> Checkpoint:
        return Checkpoint(key, keys.maybe(key, str), keys.place_of(key).location, only_weights)

    mode = keys.maybe(_MODE)
    if role is not REF and mode != "disable":
        if mode == "resume_path" or (keys.has(_PATH) and keys.written(_PATH)):
            return named_by(_PATH)
        is_asked_for = keys.tree.written_at(path_of(_MODE)) or _MODE in keys.edits
        if is_asked_for or keys.file.has_entry(keys.maybe(_OWN), "global_step_"):
            return named_by(_OWN)
    if keys.is_on(role.key("use_dist_checkpointing")):
        return named_by(role.key("dist_checkpointing_path"), only_weights=True)
    return None
