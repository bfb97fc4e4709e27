"""The checkpoint that a job of LlamaFactory's starts from."""

from collections.abc import Mapping
from typing import Any

from moeconf.readers.reading import File
from moeconf.readers.resuming import Checkpoint

_NAMED, _OWN = "resume_from_checkpoint", "output_dir"


def checkpoint_of(file: File, keys: Mapping[Any, Any]) -> Checkpoint | None:
    """Unless it may overwrite its output, LlamaFactory resumes from what it finds there.

    Its back ends have layouts of their own, which are not read.
    """
    named, own = keys.get(_NAMED), keys.get(_OWN)
    if named:
        folder = own if named is True else named
        is_known = isinstance(folder, str) and "${" not in folder
        location = file.document.location(_NAMED)
        return Checkpoint(_NAMED, folder if is_known else None, location, tree=None)
    has_saved = file.has_entry(own, "checkpoint-") or file.has_entry(own, "iter_")
    if has_saved and not keys.get("overwrite_output_dir"):
        return Checkpoint(_OWN, own, file.document.location(_OWN), tree=None)
    return None
