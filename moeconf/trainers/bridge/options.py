"""Take the options of one of Bridge's programs off its command line, as argparse does."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from moeconf.config.plain import shorten, show
from moeconf.config.suggestions import suggest
from moeconf.diagnostics import Location
from moeconf.gaps import Gap, Missing
from moeconf.syntax.commands import Word, inputs_among
from moeconf.syntax.hydra.tree import Refused, Unsettled
from moeconf.syntax.limits import MOST_FINDINGS
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.bridge.rules import BAD_OPTION, NOT_IN_THIS_VERSION
from moeconf.trainers.common.declared import Declared

_BOOLEANS = dict.fromkeys(["true", "1", "t", "yes", "y"], True)
_BOOLEANS |= dict.fromkeys(["false", "0", "f", "no", "n"], False)


class Given(NamedTuple):
    """One option of a command."""

    name: str
    """As it was written."""
    value: Any
    """`Unsettled` if it is unknown or refused."""
    location: Location | None
    text: str = ""

    @property
    def is_known(self) -> bool:
        return not isinstance(self.value, Unsettled)

    @property
    def spelling(self) -> str:
        return shorten(f"{self.name} {self.text}".strip(), 200)

    def gaps(self) -> list[Gap]:
        if self.is_known or isinstance(self.value, Refused):
            return []
        return [Gap(Missing.VALUE, self.name, inputs_among(self.value.causes))]


def split_options(
    words: list[Word], declared: Mapping[str, Declared], abbreviates: bool, remarks: Remarks
) -> tuple[dict[str, Given], list[Word]]:
    """The last use of each option, by its destination, and the words that are left for Hydra."""
    options, others = {}, []
    pending = words[::-1]
    while pending:
        word = pending.pop()
        if not _is_option(word):
            others.append(word)
            continue
        written, equals, attached = word.text.partition("=")
        name = _full_name(written, declared, abbreviates)
        if name is None:
            _report_unknown(word._replace(text=written), declared, remarks)
            if pending and not (equals or _is_option(pending[-1]) or "=" in pending[-1].text):
                pending.pop()
            continue
        option = declared[name]
        values = [word._replace(text=attached)] if equals else _take_values(option, pending)
        location = values[0].location if values else word.location
        given = Given(written, None, location, " ".join(value.text for value in values))
        dest = option.dest or name.lstrip("-").replace("-", "_")
        options[dest] = given._replace(value=_value(given, option, values, remarks))
    return options, others


def _is_option(word: Word) -> bool:
    return re.match(r"--?[A-Za-z]", word.text) is not None


def _full_name(written: str, declared: Mapping[str, Declared], abbreviates: bool) -> str | None:
    if written in declared:
        return written
    longer = [name for name in declared if abbreviates and name.startswith(written)]
    return longer[0] if len(longer) == 1 else None


def _take_values(option: Declared, pending: list[Word]) -> list[Word]:
    values: list[Word] = []
    while option.kind and pending and not _is_option(pending[-1]):
        values.append(pending.pop())
        if option.nargs not in ("+", "*"):
            break
    return values


def _value(given: Given, option: Declared, values: list[Word], remarks: Remarks) -> Any:
    if causes := [cause for value in values for cause in value.unknown]:
        return Unsettled(*causes)
    if not values and (option.kind is None or option.nargs in ("?", "*")):
        return option.const
    try:
        value = _converted(given.text, option) if values else ...
    except (KeyError, ValueError):
        value = ...
    if value is ...:
        fault = f"does not take {show(given.text)}" if values else "has no value"
        remarks.report(BAD_OPTION, f"{given.name} {fault}", given.location, [given.name])
        return Refused()
    if option.choices and not option.nargs and value not in option.choices:
        hint = f"It takes {shorten(', '.join(map(str, option.choices)), 300)}."
        message = f"{given.name} has no choice {show(given.text)}"
        remarks.report(NOT_IN_THIS_VERSION, message, given.location, [given.name], hint)
    return value


def _converted(text: str, option: Declared) -> Any:
    match option.kind:
        case "int":
            return int(text)
        case "float":
            return float(text)
        case "bool":
            return _BOOLEANS[text.lower()]
    is_none = text.lower() == "none" and (option.kind == "other" or None in (option.choices or ()))
    if is_none and option.default == -1:  # such an option has another mark for "not given"
        return None
    return text.lower() if text.lower() in (option.choices or ()) else text


def _report_unknown(word: Word, declared: Mapping[str, Declared], remarks: Remarks) -> None:
    name = shorten(word.text)
    if word.unknown and "$" in name:
        remarks.gaps.append(Gap(Missing.WORDS, name, inputs_among(word.unknown)))
    elif len(remarks.findings) < MOST_FINDINGS:
        meant = suggest(name, declared)
        hint = f"Did you mean {meant}?" if meant else None
        message = f"the program has no option {name}"
        remarks.report(NOT_IN_THIS_VERSION, message, word.location, [name], hint)
