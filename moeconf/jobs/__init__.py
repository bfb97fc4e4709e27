"""Find the jobs in a file: choose its reader, or follow its script to the launches."""

import argparse
from typing import Any

from moeconf.jobs.job import FileJob, finished
from moeconf.jobs.mappings import read_mapping
from moeconf.jobs.opening import open_file
from moeconf.readers.reading import File, Reading
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.limits import MOST_FINDINGS, Unrelated
from moeconf.syntax.source import LogText, Source

__all__ = ["FileJob", "open_file", "read_jobs"]


def read_jobs(file: File, cls: Any = None) -> list[FileJob]:
    """Raises `Refusal` for a file that holds none. Without `cls`, the values choose it."""
    readings = _read(file)
    if (keys := max(len(reading.values) for reading in readings)) > 10 * MOST_FINDINGS:
        raise Unrelated(NOT_A_CONFIG, f"the file has {keys:,} keys, and few of them are fields")
    if file.checkpoint is not None or any(reading.checkpoint for reading in readings):
        from moeconf.jobs.checkpoints import add_checkpoints

        add_checkpoints(readings, file)
    return [finished(reading, file, cls) for reading in readings]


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
