"""Find the jobs in a file: choose its reader, or follow its script to the launches."""

import argparse
from typing import Any

from moeconf.jobs.job import FileJob, finished
from moeconf.jobs.mappings import read_mapping
from moeconf.jobs.opening import open_file
from moeconf.readers.reading import File, Reading
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.saved import VIEW
from moeconf.syntax.limits import MOST_FINDINGS, Unrelated
from moeconf.syntax.source import LogText, Source

__all__ = ["FileJob", "open_file", "read_jobs"]


def read_jobs(file: File, cls: Any = None) -> list[FileJob]:
    """Raises `Refusal` for a file that holds none. Without `cls`, the values choose it."""
    readings = _read(file)
    if (keys := max(len(reading.values) for reading in readings)) > 10 * MOST_FINDINGS:
        raise Unrelated(NOT_A_CONFIG, f"the file has {keys:,} keys, and few of them are fields")
    if file.checkpoint is not None or any(reading.checkpoint for reading in readings):
        readings = _with_checkpoints(readings, file)
    return [finished(reading, file, cls) for reading in readings]


def _with_checkpoints(readings: list[Reading], file: File) -> list[Reading]:
    """The file is read again if its checkpoints tell how: by their arguments, or their release."""
    from moeconf.jobs.checkpoints import add_checkpoints

    launched = [reading for reading in readings if reading.launch]
    # A checkpoint is predicted only from the flags of an earlier launch.
    if any("flags" in reading.views for reading in launched[:-1]):
        from moeconf.jobs.predicted import predict_checkpoints

        predict_checkpoints(readings, file)
    add_checkpoints(readings, file)
    resuming = [reading for reading in readings if VIEW in reading.views]
    if file.saved_arguments or file.saved_release or not resuming:
        return readings
    from moeconf.jobs.earlier import as_the_checkpoints_tell

    told = as_the_checkpoints_tell(resuming, file)
    return _with_checkpoints(_read(told), told) if told else readings


def _read(file: File) -> list[Reading]:
    root = file.document.root
    if isinstance(root, argparse.Namespace):
        from moeconf.readers.logs import read_namespace

        return [read_namespace(file)]
    if isinstance(root, LogText):
        from moeconf.jobs.logs import read_log

        return read_log(file)
    if isinstance(root, Source):
        from moeconf.jobs.scripts import read_script

        return read_script(root, file)
    return read_mapping(file)
