"""Pick the lines that matter out of a log of any size, in one pass and in bounded memory."""

import codecs
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from moeconf.syntax.logs.lines import Line, line_of

LONGEST_LINE = 2**19
"""In bytes. A longer one is taken in pieces."""


class Collector(Protocol):
    @property
    def cues(self) -> Sequence[bytes]:
        """It is given each line that holds one of these. With `b""` among them, that is all."""

    def take(self, line: Line) -> None: ...


def scan(blocks: Iterable[bytes], collectors: Sequence[Collector]) -> None:
    """Most lines are never split off or decoded: searching a block for the cues passes them."""
    number = 1
    for block in _whole_lines(_as_utf8(iter(blocks))):
        finder, position = _Finder(block), 0
        hits = [finder.first(collector.cues, position) for collector in collectors]
        while (hit := min(hits)) < len(block):
            start = max(block.rfind(b"\n", position, hit) + 1, position)
            end = block.find(b"\n", hit) + 1 or len(block)
            number += block.count(b"\n", position, start)
            takers = [index for index, own in enumerate(hits) if own < end]
            for line in _lines_in(block[start:end], number):
                for index in takers:
                    collectors[index].take(line)
            for index in takers:
                hits[index] = finder.first(collectors[index].cues, end)
            number += block.count(b"\n", start, end)
            position = end
        number += block.count(b"\n", position)


class _Finder:
    """Remembers where each cue comes next, so that a block is searched for it only once."""

    def __init__(self, block: bytes) -> None:
        self._block = block
        self._places: dict[bytes, int] = {}

    def first(self, cues: Sequence[bytes], start: int) -> int:
        """The length of the block, if there is none."""
        first = len(self._block)
        for cue in cues:
            place = self._places.get(cue, -1)
            if place < start:
                found = self._block.find(cue, start)
                place = self._places[cue] = len(self._block) if found < 0 else found
            first = min(first, place)
        return first


def _lines_in(data: bytes, number: int) -> Iterator[Line]:
    """A progress bar ends its text with a carriage return, and then anything may follow."""
    *earlier, last = data.decode(errors="replace").rstrip("\r\n").split("\r")
    for text in filter(None, earlier):
        yield line_of(number, text)
    yield line_of(number, last, is_cut=not data.endswith((b"\n", b"\r")))


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        rest += block
        end = rest.rfind(b"\n") + 1
        if len(rest) - end > LONGEST_LINE:
            end = max(rest.rfind(b"\r", end) + 1, len(rest) - LONGEST_LINE // 2)
        yield rest[:end]
        rest = rest[end:]
    yield rest


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """PowerShell redirects into UTF-16."""
    first = next(blocks, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        texts = codecs.iterdecode(itertools.chain([first], blocks), "utf-16", errors="replace")
        return map(str.encode, texts)
    return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
