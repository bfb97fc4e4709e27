"""One line of a log, apart from what launchers put around it."""

import re
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]")
PROCESS = r"""(?x:
    \((?:[\w.:<>\[\]-]{1,80}+\ )?pid=\d++[^()]{0,60}+\)\ ?   # Ray
  | \[(?:rank|default)\d++\]:\ ?                             # torch, and torchrun's --tee
  | \[\d++,\d++\]<std(?:out|err)>:                           # mpirun's --tag-output
)"""
"""What a launcher puts before a line to name the process that wrote it."""
_PREFIX = re.compile(
    rf"""(?x)
    (?P<writer>
        \[default\d++\]: | {PROCESS}
      | \ {{0,4}}\d{{1,6}}:(?:\ |$|(?=\[))                          # srun's --label
      | (?:[A-Za-z][\w.-]{{0,60}}\d|\d++(?:\.\d++){{3}}):\ (?=[ \[(A-Z-])  # pdsh's host
    )
  | \[?\d{{4}}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d[\d.,:+Z]{{0,20}}+\]?\   # a collector's time
    """
)
_REPEATED = re.compile(r" \[repeated \d+x across cluster\]")
_MOST_PREFIXES = 6
_EXCERPT = 400


class Line(NamedTuple):
    number: int
    text: str
    """What the program printed."""
    column: int = 1
    """Where that starts, once colour codes are left out."""
    writer: str = ""
    """Tells one process from another, where a launcher names them."""
    is_cut: bool = False
    """Its end is missing: it is too long, or the log stops within it."""
    prefix: str = ""

    def excerpt(self, offset: int = 0) -> str:
        """Enough of the line to show what stands at that offset of `text`."""
        return self.prefix + self.text[: offset + _EXCERPT] if offset < _EXCERPT else ""

    def from_offset(self, offset: int) -> "Line":
        """A short line to keep, whose text starts there. Of a huge line, it forgets the start."""
        prefix = self.prefix + self.text[:offset] if offset < _EXCERPT else ""
        text = self.text[offset : offset + _EXCERPT]
        return self._replace(text=text, column=len(prefix) + 1, prefix=prefix)


def line_of(number: int, printed: str, is_cut: bool = False) -> Line:
    text, writer, start = _COLOUR.sub("", printed).lstrip("\0\ufffd"), "", 0
    for _ in range(_MOST_PREFIXES):
        if (prefix := _PREFIX.match(text, start)) is None:
            break
        writer += (prefix["writer"] or "").strip()
        start = prefix.end()
    repeated = _REPEATED.search(text, start)
    end = repeated.start() if repeated else len(text)
    return Line(number, text[start:end], start + 1, writer, is_cut, text[:start])
