"""The files on this machine that a script may read."""

import os
from pathlib import Path

from moeconf.diagnostics import Location
from moeconf.rules.files import PAST_A_LIMIT
from moeconf.syntax.limits import MAX_BYTES, Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.shell.values import NotKnown, Text, Value, text_of

MAX_FILES = 32
_MOST_DATA = 2**17
_OF_THE_MACHINE = ("/etc/", "/proc/", "/sys/", "/dev/", "/run/")


class Disk:
    """Each file is read once, however often the script is attempted."""

    def __init__(self, loader: Loader, script: str) -> None:
        self.loader = loader
        here, above = os.getcwd(), [str(folder) for folder in Path(script).parents]
        self.starts = [here, *above]
        """Scripts are started from here, from their own folder, or from a project's root above."""
        roots = [folder for folder in above if loader.exists(os.path.join(folder, ".git"))]
        too_wide = ("/", os.path.expanduser("~"))
        nearby = [here, *above[:2], *roots[:1]]
        self._project = tuple(os.path.join(f, "") for f in nearby if f not in too_wide)
        self._beside = (here, above[0])
        self._texts: dict[str, Value] = {}
        self._scripts: set[str] = set()
        self._script_size = sum(len(source.text) for source in loader.sources.values())

    def is_in_project(self, path: str) -> bool:
        """Such a file goes to the cluster with the script. Any other may differ there."""
        is_near = path.startswith(self._project) or os.path.dirname(path) in self._beside
        return is_near and not path.startswith(_OF_THE_MACHINE)

    def script(self, path: str, location: Location | None) -> Value:
        if path not in self._scripts:
            self._scripts.add(path)
            if len(self._scripts) > MAX_FILES:
                message = f"the script includes more than the limit of {MAX_FILES} files"
                raise Refusal(PAST_A_LIMIT, message, location)
            self._script_size += len(text_of(self._text(path)))
            if self._script_size > MAX_BYTES:
                message = "the script and its files are larger than the limit of 2 MiB"
                raise Refusal(PAST_A_LIMIT, message, location)
        return self._text(path)

    def data(self, path: str) -> Value:
        """A data set, a binary file or the like is merely unknown."""
        is_affordable = path in self._texts or len(self._texts) < 2 * MAX_FILES
        if not is_affordable or not self.is_in_project(path):
            raise NotKnown
        if self.loader.size_of(path) > _MOST_DATA:
            raise NotKnown
        try:
            return self._text(path)
        except Refusal:
            raise NotKnown from None

    def _text(self, path: str) -> Value:
        if path not in self._texts:
            is_absolute = os.path.isabs(next(iter(self.loader.sources), ""))
            source = self.loader.read(path if is_absolute else os.path.relpath(path))
            self._texts[path] = tuple(Text.of_file(source.path, source.text).pieces)
        return self._texts[path]
