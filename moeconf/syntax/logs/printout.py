"""How to find a printed config in a log."""

from typing import Literal, NamedTuple


class Printout(NamedTuple):
    cue: str
    """Text that stands on its first line, or on a heading just before that."""
    start: str
    """A pattern for the start of the config itself."""
    syntax: Literal["python", "yaml", "sections"] = "python"
    is_summary: bool = False
    """It counts only in a log that has no whole config."""
