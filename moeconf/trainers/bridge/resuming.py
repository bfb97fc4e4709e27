"""The checkpoint that a job of Megatron Bridge's starts from."""

from moeconf.readers.reading import File
from moeconf.readers.resuming import Checkpoint


def checkpoint_of(file: File) -> Checkpoint | None:
    section = file.document.root.get("checkpoint")
    settings = dict(section) if isinstance(section, dict) else {}
    for key in ("load", "pretrained_checkpoint"):
        if folder := file.overrides.get(f"checkpoint.{key}", settings.get(key)):
            is_known = isinstance(folder, str) and "${" not in folder
            return Checkpoint(
                f"checkpoint.{key}",
                folder if is_known else None,
                file.document.location("checkpoint", key),
                only_weights=key != "load" or settings.get("finetune") is True,
            )
    return None
