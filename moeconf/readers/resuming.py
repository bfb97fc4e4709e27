"""The checkpoint that a job starts from."""

from typing import TYPE_CHECKING, NamedTuple

from moeconf.diagnostics import Location

if TYPE_CHECKING:
    from moeconf.flags.arguments import Arguments


class Checkpoint(NamedTuple):
    setting: str
    """The flag or key that names its folder."""
    folder: str | None
    """As the job has it. None if it could not be worked out."""
    location: Location | None = None
    only_weights: bool = False
    """The job does not resume: it takes the weights, from a format that suits any layout."""
    is_compared: bool = False
    """It was read and the job is checked against it, so a layout that cannot load it is found."""


def checkpoint_of_flags(arguments: "Arguments") -> Checkpoint | None:
    values = arguments.values
    for dest in ("load", "pretrained_checkpoint"):
        if written := arguments.written.get(dest):
            starts_anew = dest != "load" or values.get("finetune") is True
            only_weights = starts_anew and values.get("ckpt_format") != "torch"
            flag = arguments.table.names_of(dest)[0]
            return Checkpoint(flag, values.get(dest), written.location, only_weights)
    return None
