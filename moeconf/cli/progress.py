"""One line on a terminal that says how far a long command has come."""

import os
import shutil
import sys
import time

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN = 0.1


class Progress:
    """It shows nothing at first, so that a short run does not flicker."""

    def __init__(self, is_wanted: bool = True) -> None:
        is_a_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._is_on = is_wanted and is_a_terminal and os.environ.get("TERM") != "dumb"
        self._due = time.monotonic() + _QUIET_SECONDS
        self._is_shown = False

    def show(self, text: str) -> None:
        if self._is_on and time.monotonic() > self._due:
            self._write(text[: shutil.get_terminal_size().columns - 1])
            self._due = time.monotonic() + _SECONDS_BETWEEN

    def clear(self) -> None:
        """Call this before anything else is printed."""
        if self._is_shown:
            self._write("")
            self._due = 0.0

    def _write(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
        self._is_shown = bool(text)
