"""What all attempts at following one script share."""

from collections.abc import Mapping
from typing import NamedTuple

from moeconf.syntax.shell.disk import Disk
from moeconf.syntax.shell.launchers import Executables
from moeconf.syntax.shell.parsed import Parsed
from moeconf.syntax.shell.steps import Steps


class Context(NamedTuple):
    named: Mapping[str, str]
    """The variables that the user gives with --var."""
    executables: Executables
    steps: Steps
    disk: Disk
    parsed: Parsed
