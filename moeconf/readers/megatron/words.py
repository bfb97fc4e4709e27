"""Group a command line, kept as YAML or as words, into flags and the words that follow each."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.config.plain import shorten
from moeconf.diagnostics import Location
from moeconf.flags.table import Flag, FlagTable
from moeconf.readers.values import FIELDS
from moeconf.syntax.commands import Word
from moeconf.syntax.document import Document, Entry
from moeconf.syntax.limits import Budget

_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*+)(?::?-([^{}]*+))?\}|([A-Za-z_]\w*+))")
_QUOTED = r"""'[^']*+'|"(?:[^"\\]++|\\.)*+"|\\."""
_HOLDS_FLAGS = re.compile(r"(?i)\[@\]|\$@|ARGS|OPT(ION)?S|FLAGS|EXTRA")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Use(NamedTuple):
    """One appearance of a flag."""

    name: str
    words: list[str] | None
    """None where the YAML says `false`, which leaves the flag out."""
    location: Location | None
    in_yaml: bool = True
    unknown: Word | None = None
    """Its first word that is not known. With no `name`, a word that may stand for flags."""
    name_at: Location | None = None
    """Where the flag itself stands, if `location` is that of a value which is written elsewhere."""

    def __str__(self) -> str:
        text = " ".join([self.name, *(["false"] if self.words is None else self.words)])
        return shorten(text, 80)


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


def known_words(use: Use) -> list[str] | None:
    """None unless all the words of a flag are known."""
    return None if use.unknown or unset_variables(use.words or []) else use.words


def flag_named(key: Any) -> str | None:
    """The flag that a key of the caller's overrides would be, unless it is a field."""
    return None if key in FIELDS else "--" + str(key).lstrip("-").replace("_", "-")


def use_in_override(name: str, value: Any, table: FlagTable) -> Use:
    return use_of(name, "false" if value is None else as_text(value), None, table)


def uses_among_overrides(overrides: Mapping[Any, Any], table: FlagTable) -> list[Use]:
    named = {flag_named(key): value for key, value in overrides.items()}
    return [use_in_override(name, value, table) for name, value in named.items() if name]


def has_surplus(use: Use, flag: Flag) -> bool:
    """Whether more words follow a flag than it takes, and one of them may be meant as a flag."""
    taken = 0 if flag.kind is None else 1
    surplus = [] if flag.nargs else (use.words or [])[taken:]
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
    if flag.nargs or not text:
        return Use(name, text.split(), location)
    return Use(name, [text], location)


def uses_in_words(command: Iterable[tuple[Any, ...]], table: FlagTable) -> list[Use]:
    """The flags among a command's `Word`s. What comes before them is passed over."""
    uses: list[Use] = []
    words: list[str] = []
    for word in (Word(*item) for item in command):
        name, equals, value = word.text.partition("=")
        is_flag = re.match("--|-[a-z]+-", word.text)
        unknown = word if word.unknown else None
        if is_flag and not (unknown and "$" in name):
            words = [value] if equals else []
            uses.append(Use(name, words, word.location, False, unknown, word.location))
        elif unknown and (is_flag or _may_be_flags(word, uses[-1] if uses else None, table)):
            words = [word.text]
            uses.append(Use("", words, word.location, False, unknown))
        else:
            if uses and not words:  # findings point to where the value was written
                uses[-1] = uses[-1]._replace(location=_where(uses[-1].location, word.location))
            if uses and unknown and not uses[-1].unknown:
                uses[-1] = uses[-1]._replace(unknown=unknown)
            words.append(word.text)
            if unknown and uses and _may_go_on_with_flags(word, uses[-1], table):
                uses.append(Use("", [word.text], word.location, False, unknown))
    return uses


def _where(flag: Location | None, value: Location | None) -> Location | None:
    beside = flag and value and flag.path == value.path and 0 <= value.line - flag.line <= 1
    return flag if beside or value is None else value


def _may_be_flags(word: Word, last: Use | None, table: FlagTable) -> bool:
    """Whether an unknown word stands where flags could, and is not the last flag's value."""
    if not word.splits or last is None or not last.name:
        return word.splits
    flag = table.flags.get(last.name)
    if flag and flag.kind and not last.words:
        return False
    takes_more = flag.nargs if flag else not last.words
    return not takes_more or bool(word.among or _HOLDS_FLAGS.search(word.text))


def _may_go_on_with_flags(word: Word, last: Use, table: FlagTable) -> bool:
    """After `--moe-aux-loss-coeff 0.01`, `$MOE` may hold more numbers, but more likely flags."""
    flag = table.flags.get(last.name)
    if not (word.splits and flag and flag.nargs in ("+", "*")):
        return False
    takes_any_text = flag.kind == "text" and not flag.choices
    return not takes_any_text and len(last.words or []) > 1


def _unquoted(word: str) -> str:
    def content(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] == '"':
            return re.sub(r'\\(["\\$])', r"\1", part[1:-1])
        return part[1:] if part[0] == "\\" else part[1:-1]

    return re.sub(_QUOTED, content, word, flags=re.S)
