"""Add, quote and remove words in a script's text, in the manner of the lines around them."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from moeconf.fixes.outline import Extent, Outline
from moeconf.fixes.splices import (
    Splice,
    after,
    before,
    indent,
    is_blank_or_comment,
    line_end,
    line_start,
    without_lines,
)

_CONTINUATION = re.compile(r"[ \t]*\\{1,2}\n\Z")
_BETWEEN_WORDS = re.compile(r"(?:\s|\\\n)*+")
_SETTING = re.compile(r"""["']?(--[A-Za-z]|\+*\w+\.[\w.]+=)""")


def quotings(words: Sequence[str], quote: str) -> list[str]:
    """The words as they may have to be written inside `quote`, the likeliest first.

    Which is right depends on whether `eval` or another shell reads the text again.
    """
    bare, once = " ".join(words), shlex.join(words)
    if quote == '"':
        ways = [_escaped(bare), _escaped(once)]
    elif quote == "'":
        doubled = " ".join(w if shlex.quote(w) == w else f'"{_escaped(w)}"' for w in words)
        ways = [text.replace("'", "'\\''") for text in (bare, doubled)]
    else:
        ways = [once, shlex.quote(bare), shlex.quote(once)]
    return list(dict.fromkeys(ways))


def _escaped(text: str) -> str:
    return re.sub(r'[\\"$`]', r"\\\g<0>", text)


def replacements(outline: Outline, old: Extent, words: Sequence[str]) -> Iterator[Splice]:
    for text in quotings(words, outline.quote_at(old.start)):
        yield Splice(old.start, old.end, text)


def insertions(outline: Outline, last: Extent, words: Sequence[str]) -> Iterator[Splice]:
    """Ways to put words after `last`: on a new line, if its neighbours have lines of their own."""
    text, quote = outline.text, outline.quote_at(last.end)
    start, margin = line_start(text, last.start), indent(text, last.start)
    rest = after(text, last.end)
    gaps = [(last.end, " ")]
    if continuation := _CONTINUATION.search(text[max(start - 200, 0) : start]):
        backslash = continuation[0].lstrip(" \t")
        gaps.insert(0, (last.end, f" {backslash}{margin}"))
    elif _SETTING.match(text, start + len(margin)) and "\n" in text.strip():
        # In an array or a list of flags. A comment stays with the line that it is about.
        end = line_end(text, last.end) if is_blank_or_comment(rest) and not quote else last.end
        gaps.insert(0, (end, f"\n{margin}"))
    for offset, gap in gaps:
        for written in quotings(words, quote):
            yield Splice(offset, offset, gap + written)


def removals(text: str, extents: Iterable[Extent]) -> list[Splice]:
    """Remove words with the blanks, or the line, that would be left over."""
    joined: list[Extent] = []
    for extent in sorted(set(extents)):
        if joined and _BETWEEN_WORDS.fullmatch(text, joined[-1].end, extent.start):
            extent = Extent(joined.pop().start, extent.end)
        joined.append(extent)
    return [_removal(text, start, end) for start, end in joined]


def _removal(text: str, start: int, end: int) -> Splice:
    left, right = before(text, start), after(text, end)
    blanks_after = len(right) - len(right.lstrip(" \t"))
    if left.strip():
        blanks_before = len(left) - len(left.rstrip(" \t"))
        return Splice(start - blanks_before, end + (0 if blanks_before else blanks_after))
    line = start - len(left)
    continuation = _CONTINUATION.search(text[max(line - 200, 0) : line])
    if continuation and not re.match(r"\s*[^\s\\'\"]", right):
        return Splice(line - len(continuation[0]), end)
    if right.strip() in ("", "\\"):
        return without_lines(text, start, end)
    return Splice(start, end + blanks_after)
