"""Megatron Bridge in a log: the YAML of its whole config."""

from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS
from moeconf.trainers.bridge import job


def read_config(file: File) -> list[Reading]:
    """Its sections are sorted, so a config that lacks the batch sizes was cut short."""
    document = file.document
    if document.has_section("train") and "micro_batch_size" in document.root["train"]:
        return job.read(file)
    if not document.has_section("model"):
        return []
    # Without its class it reads as a file of overrides, in which what is absent is open.
    document.root["model"].pop("_target_", None)
    readings = job.read(file)
    for reading in readings:
        reading.leave_open(FIELDS)
        reading.gaps.append(Gap(Missing.LOG_CONFIG))
    return readings
