"""Split a command line, kept as YAML or as text, into flags and the words that follow each."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from moeconf.diagnostics import Location
from moeconf.flags.table import Flag, FlagTable
from moeconf.formats.document import Document, Entry
from moeconf.formats.limits import MAX_NODES, Budget, Refusal
from moeconf.formats.source import Source
from moeconf.rules.files import BAD_SYNTAX, SHELL_SCRIPT

_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*+)(?::?-([^{}]*+))?\}|([A-Za-z_]\w*+))")
_QUOTED = r"""'[^']*+'|"(?:[^"\\]++|\\.)*+"|\\."""
_TOKEN = re.compile(
    rf"""(?:\s++|\\\n|\#[^\n]*+)++|(?P<word>(?:[^\s'"\\]++|(?!\\\n)(?:{_QUOTED}))++)""", re.S
)
_REST_OF_LINE = re.compile(r"[ \t]*+[#\n]")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Use(NamedTuple):
    """One appearance of a flag."""

    name: str
    words: list[str] | None
    """None where the YAML says `false`, which leaves the flag out."""
    location: Location | None
    in_yaml: bool = True

    def __str__(self) -> str:
        text = " ".join([self.name, *(["false"] if self.words is None else self.words)])
        return text if len(text) <= 80 else f"{text[:77]}..."


class Expander:
    """Replaces `$NAME` and `${NAME}`, as the launchers do. One that is not set stays as it is."""

    def __init__(self, variable: Callable[[str], str | None]) -> None:
        self.variable, self.budget = variable, Budget()

    def __call__(self, text: str, location: Location | None) -> str:
        def replace(match: re.Match[str]) -> str:
            value = self.variable(match[1] or match[3])
            if not value and match[2] is not None:
                value = match[2]
            self.budget.spend(1, len(value or ""), location)
            return match[0] if value is None else value

        return _VARIABLE.sub(replace, text)


def unset_variables(words: list[str]) -> list[str]:
    return [match[1] or match[3] for word in words for match in _VARIABLE.finditer(word)]


def has_surplus(use: Use, flag: Flag) -> bool:
    """Whether more words follow a flag than it takes, and one of them may be meant as a flag."""
    surplus = [] if flag.nargs else (use.words or [])[flag.kind is not None :]
    return any(word.startswith(("$", "\u2013", "\u2014")) for word in surplus) and not use.in_yaml


def uses_in_mapping(
    document: Document, block: dict[Any, Any], expand: Expander, table: FlagTable
) -> Iterator[Use]:
    """The flags of a `MODEL_ARGS` mapping. A key that is written twice comes twice."""
    entries = document.entries.get(id(block), {})
    # Megatron-LM's own tests unquote each value twice, in xargs and in eval. The ModelZoo does not.
    through_shell = "TEST_TYPE" in document.root

    def use(key: Any, value: Any, entry: Entry | None) -> Use:
        location = entry and entry.location
        text = expand(as_text(value, entry), location).strip()
        if through_shell and not text.startswith('{"'):
            text = _unquoted(_unquoted(text))
        return use_of(str(key), text, location, table)

    for mapping, earlier, _ in document.repeats:
        if mapping is block and earlier.text is not None:
            yield use(earlier.key, earlier.text, earlier)
    for key, value in block.items():
        yield use(key, value, entries.get(key))


def as_text(value: Any, entry: Entry | None = None) -> str:
    """A YAML value as a launcher would put it on the command line."""
    if value is None:
        return ""
    if entry and entry.text is not None:
        return entry.text
    if isinstance(value, list | tuple):
        return f"[{','.join(map(str, value))}]"
    return str(value)


def use_of(name: str, text: str, location: Location | None, table: FlagTable) -> Use:
    """Read a flag's value as it is written in YAML, where `true` means the flag alone."""
    flag = table.flags.get(name, Flag(dest=""))
    if text.lower() in (_BOOLEANS if flag.kind is None else ("true", "false")):
        return Use(name, [] if _BOOLEANS[text.lower()] else None, location)
    if flag.nargs and text.startswith("[") and text.endswith("]"):
        return Use(name, text[1:-1].replace(",", " ").split(), location)
    if flag.kind == "ints":
        text = text.strip("[]")
    return Use(name, text.split() if flag.nargs else [text] if text else [], location)


def uses_in_text(source: Source, expand: Expander, table: FlagTable) -> list[Use]:
    """The flags of a command as a shell would split it."""
    return uses_in_words(_words(source, expand), table, not source.text.startswith("-"))


def uses_in_words(
    command: Iterable[tuple[str, Location | None]], table: FlagTable, has_launcher: bool = False
) -> list[Use]:
    """The flags among the words of a command. What comes before them is passed over."""
    uses: list[Use] = []
    words: list[str] = []
    for word, location in command:
        if word.endswith(".py") and has_launcher and _only_launcher(uses, table):
            uses.clear()  # those were torchrun's
            words = []
        elif re.match("--|-[a-z]+-", word):
            name, equals, value = word.partition("=")
            words = [value] if equals else []
            uses.append(Use(name, words, location, in_yaml=False))
        else:
            words.append(word)
    return uses


def _only_launcher(uses: list[Use], table: FlagTable) -> bool:
    return len(uses) < 50 and not any(use.name in table.flags for use in uses)


def _words(source: Source, expand: Expander) -> Iterator[tuple[str, Location]]:
    text, offset, line, line_start = source.text, 0, 1, 0
    expand.budget.spend(len(text.split(maxsplit=MAX_NODES)), 0, None)
    while offset < len(text):
        location = Location(source.path, line, offset - line_start + 1)
        token = _TOKEN.match(text, offset)
        if token is None and text[offset:] == "\\":
            return
        if token is None:
            raise Refusal(BAD_SYNTAX, "a quote is never closed", location)
        if word := token["word"]:
            if re.search(r"\$\(|`|\[@\]", word):
                raise Refusal(SHELL_SCRIPT, "only a shell could work out this value", location)
            if word == "\\ " and _REST_OF_LINE.match(text, token.end()):
                message = "a space follows the backslash, so a shell ends the command at this line"
                raise Refusal(BAD_SYNTAX, message, location, "Remove the space.")
            expanded = expand(word, location)
            bare_variable = expanded != word and word == _unquoted(word)
            for part in expanded.split() if bare_variable else [expanded]:
                yield _unquoted(part), location
        offset = token.end()
        if breaks := token[0].count("\n"):
            line, line_start = line + breaks, text.rindex("\n", 0, offset) + 1


def _unquoted(word: str) -> str:
    def content(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] == '"':
            return re.sub(r'\\(["\\$])', r"\1", part[1:-1])
        return part[1:] if part[0] == "\\" else part[1:-1]

    return re.sub(_QUOTED, content, word, flags=re.S)
