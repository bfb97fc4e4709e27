"""The options in a file's `# moeconf:` comments."""

import re
import shlex
from collections.abc import Iterator

from moeconf.cli.options.table import OPTIONS, SCRIPT_ARGUMENTS, Kind, Layer
from moeconf.cli.options.written import option_named, take
from moeconf.config.plain import show
from moeconf.diagnostics import Location
from moeconf.rules.files import BAD_OPTION
from moeconf.syntax.limits import Refusal
from moeconf.syntax.source import Source

_LABEL = re.compile(r"(?i)#++\s*+moeconf\s*+:")
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'[^']*+'"""
_STRING_OR_COMMENT = re.compile(rf"(?<![\w\\])(?:{_QUOTED})|(?<!\S)(?P<comment>#)")
_WORD = re.compile(rf"(?:{_QUOTED}|\\.|\S)++")
_LONGEST_LINE = 10_000


def options_in(source: Source) -> Layer | None:
    """None if the file has no such comment. Several comments read as one."""
    layer: Layer | None = None
    for number, line in enumerate(source.lines(), start=1):
        if not _LABEL.search(line):
            continue
        start = Location(source.path, number, 1)
        if len(line) > _LONGEST_LINE:
            raise Refusal(BAD_OPTION, f"the line has over {_LONGEST_LINE:,} characters", start)
        comments = (found for found in _STRING_OR_COMMENT.finditer(line) if found["comment"])
        comment = next(comments, None)
        if comment and (label := _LABEL.match(line, comment.start())):
            layer = layer or {}
            _take_words(layer, _words(line, label.end(), start))
    return layer


def _words(line: str, offset: int, start: Location) -> Iterator[tuple[str, Location]]:
    """As a shell would split them, up to a further comment. Nothing is expanded."""
    for word in _WORD.finditer(line, offset):
        if word[0].startswith("#"):
            return
        at = start._replace(column=word.start() + 1)
        try:
            yield "".join(shlex.split(word[0])), at
        except ValueError as error:
            raise Refusal(BAD_OPTION, f"{show(word[0])}: {str(error).lower()}", at) from None


def _take_words(layer: Layer, words: Iterator[tuple[str, Location]]) -> None:
    for word, at in words:
        if word == "--":
            layer[SCRIPT_ARGUMENTS] = [argument for argument, _ in words]
            return
        if not word.startswith("--"):
            hint = "Write options as on the command line. A remark needs another # before it."
            raise Refusal(BAD_OPTION, f"{show(word)} is no option", at, hint)
        name, has_value, value = word[2:].partition("=")
        name = name.replace("_", "-")
        positive = OPTIONS.get(name.removeprefix("no-"))
        if positive and positive.kind is Kind.SWITCH:
            if has_value:
                raise Refusal(BAD_OPTION, f"--{name} takes no value", at)
            layer[positive.dest] = name == positive.name
            continue
        option = option_named(name, at)
        if not has_value:
            value, _ = next(words, ("--", at))
            if value.startswith("--"):
                raise Refusal(BAD_OPTION, f"--{name} lacks its {option.metavar}", at)
        take(layer, option, value, at)
