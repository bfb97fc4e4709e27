"""What Megatron prints of a checkpoint that it does not load."""

from moeconf.diagnostics import Location
from moeconf.readers.reading import Reading
from moeconf.rules.saved import STARTS_FROM_NOTHING

LAST_WORDS = (
    "ERROR: Invalid metadata file",
    ">> '--exit-on-missing-checkpoint' ",
    "could not load the checkpoint",
    "Unable to load optimizer from checkpoint",
    "Unable to load rng state from checkpoint",
)
"""After most of these it exits without a traceback, and with the status of a success."""
NOTHING_LOADED = "will not load any checkpoints and will start from random"


def note_random_start(reading: Reading, location: Location) -> None:
    """Whatever the folder holds by now, this run did not load it."""
    checkpoint, reading.checkpoint = reading.checkpoint, None
    if checkpoint and checkpoint.saves_there:
        reading.notes.append("the run found no checkpoint yet, and started from random weights")
    elif checkpoint:
        message = f"{checkpoint.setting} held no checkpoint, so the run started from random weights"
        reading.report(STARTS_FROM_NOTHING, message, location)
