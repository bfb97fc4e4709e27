"""The checkpoint that a job of NeMo-RL's starts from."""

from moeconf.readers.resuming import RUN_CONFIG, TRAIN_STATE, Checkpoint, FolderTree, IfNone
from moeconf.saved import Loading
from moeconf.trainers.common.keys import Keys

_FOLDER = "checkpointing.checkpoint_dir"


def checkpoint_of(keys: Keys, role: str) -> Checkpoint:
    """NeMo-RL has no switch for resuming: it takes the latest step that it has saved, and has
    Bridge load all that is there but the random state."""
    own, saved = (
        f"{role}.megatron_cfg.scheduler.{switch}_opt_param_scheduler"
        for switch in ("override", "use_checkpoint")
    )
    loading = Loading(
        "bridge",
        weights=not keys.is_on(f"{role}.megatron_cfg.peft.enabled"),
        rng=False,
        with_saved_schedule={saved: True},
        with_own_schedule={own: True},
        overrides_schedule=keys.is_on(own) or keys.is_on(saved),
    )
    return Checkpoint(
        _FOLDER,
        keys.maybe(_FOLDER, str),
        keys.place_of(_FOLDER).location,
        loading=loading,
        tree=FolderTree((), "step_{}", parts=((f"{role}/weights/iter_0000000",),)),
        also_loads=(RUN_CONFIG, TRAIN_STATE),
        if_none=IfNone.STARTS_ANEW,
        is_implied=True,
    )
