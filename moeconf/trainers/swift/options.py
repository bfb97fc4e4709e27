"""ms-swift's options, from words or from YAML, typed as its parser types them."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.config.plain import show
from moeconf.config.typecheck import Mismatch, shape_of
from moeconf.diagnostics import Location
from moeconf.gaps import Gap, Missing
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, Place, takes
from moeconf.syntax.commands import Word, inputs_among
from moeconf.syntax.document import Document
from moeconf.syntax.limits import MOST_FINDINGS
from moeconf.trainers.common.settings import Settings
from moeconf.trainers.swift import rules, table

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_MEGATRON_NAMES = {"num_experts": "num_moe_experts", "norm_epsilon": "layernorm_epsilon"}


class Option(NamedTuple):
    """One appearance of an option. Words that follow none have an empty name."""

    name: str
    words: list[Word]
    location: Location | None
    in_yaml: bool = False

    def __str__(self) -> str:
        value = " ".join(word.text for word in self.words)
        return (f"{self.name}: {value}" if self.in_yaml else f"--{self.name} {value}").strip()[:80]

    @property
    def place(self) -> Place:
        """On the option's own line, a finding points at its name; otherwise at its value."""
        written = self.words[0].location if self.words else None
        elsewhere = written and self.location and written[:2] != self.location[:2]
        as_field = self.in_yaml and self.name in FIELDS
        return Place(written if elsewhere else self.location, None if as_field else str(self))


def options_in_words(words: Iterable[Word]) -> list[Option]:
    options = [Option("", [], None)]
    for word in words:
        name, equals, value = word.text.partition("=")
        if name.startswith("--") and "$" not in name:
            values = [word._replace(text=value)] if equals else []
            options.append(Option(name[2:].replace("-", "_"), values, word.location))
        else:
            options[-1].words.append(word)
    return options


def options_in_mapping(document: Document, *section: str) -> Iterator[Option]:
    """ms-swift turns each entry into words, and resolves nothing in them."""
    mapping = document.root[section[0]] if section else document.root
    for key, value in mapping.items():
        location = document.location(*section, key)
        entries = value if isinstance(value, list) else [value]
        texts = (json.dumps(e, default=str) if isinstance(e, dict) else str(e) for e in entries)
        words = [Word(text, location) for text in texts]
        yield Option(str(key).replace("-", "_"), words, location, in_yaml=True)


class Parsed:
    """The values of the options that were given, under their fields' names where they have one."""

    def __init__(self, settings: Settings, options: list[Option], lenient: bool) -> None:
        self.settings, self.reading = settings, settings.reading
        self.values: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        self.unknown: set[str] = set()
        self.has_unknown_options = False
        names = {option.name for option in options}
        self.is_version_3 = not names.isdisjoint(table.OF_VERSION_3)
        self._lenient = lenient or "ignore_args_error" in names
        for option in options:
            self._take(option)

    def __getitem__(self, name: str) -> Any:
        """The value of an option, given or default. It is `...` where that is not known."""
        if name in self.values:
            return self.values[name]
        if name in self.unknown or self.has_unknown_options:
            return ...
        return table.OWN[name][1] if name in table.OWN else table.FIELD_DEFAULTS[name]

    def override(self, overrides: Mapping[Any, Any]) -> dict[Any, Any]:
        """Apply those that stand for an option, and return the others."""
        rest = {}
        for key, value in overrides.items():
            name = table.FIELD_OF.get(key, key)
            place = Place(None, f"overridden: {as_override(key, value)}")
            if name in table.OWN:
                self._store_own(name, value, place)
            elif name in table.FIELD_DEFAULTS:
                self.values[name], self.places[name] = value, place
            else:
                rest[key] = value
        return rest

    def _take(self, option: Option) -> None:
        if option.name.startswith("no_") and option.name[3:] in table.OPTIONS and not option.words:
            option = option._replace(name=option.name[3:], words=[Word("false")])
        name = self._name_of(option)
        unknown = [word for word in option.words if word.unknown]
        # An unquoted unknown word that is not an option's first may hold options of its own.
        surplus = option.words[bool(option.name) :]
        self.has_unknown_options |= any(word.splits for word in surplus)
        for word in unknown:
            if name or (word.splits and word in surplus):
                self.reading.gaps.append(Gap(Missing.VALUE, word.text, inputs_among(word.unknown)))
        if not option.name and option.words and not unknown:
            message = f"{show(option.words[0].text)} follows no option"
            self._report(rules.BAD_VALUE, message, option._replace(location=option.place.location))
        if name is None:
            return
        self.values.pop(name, None)
        self.places[name] = option.place
        texts = [word.text for word in option.words if not (word.splits and word in surplus)]
        if any(word.text in texts for word in unknown):
            self.unknown.add(name)
        else:
            self._convert(name, texts, option)

    def _name_of(self, option: Option) -> str | None:
        """The field or own option that is meant. None for one that has no bearing."""
        name = option.name
        if self.is_version_3:
            name = {"train_type": "tuner_type", "load": "mcore_model"}.get(name, name)
            name = _MEGATRON_NAMES.get(name, name)
        if name in table.OPTIONS or (self.is_version_3 and name in FIELDS):
            return table.FIELD_OF.get(name, name)
        if not name or name in table.LOOKALIKES:
            return None
        longer = [known for known in table.FIELD_OF if known.startswith(name)]
        if len(longer) == 1 and name not in FIELDS:  # argparse takes an unambiguous start
            return table.FIELD_OF[longer[0]]
        if (field := _MEGATRON_NAMES.get(name, name)) in FIELDS:
            self._report_lacking(field, option)
        elif not self.is_version_3 or name not in table.OF_VERSION_3:
            before = set(self.reading.spoiled)
            self.settings.report_if_misspelt(name, table.OPTIONS, option.place)
            self.unknown |= {table.FIELD_OF.get(n, n) for n in self.reading.spoiled - before}
        return None

    def _report_lacking(self, field: str, option: Option) -> None:
        other = table.OPTION_OF.get(field) or {"seq_length": "max_length"}.get(field)
        hint = f"Use {other}." if other else f'Put "{field}" into megatron_extra_kwargs.'
        rule = rules.NO_EFFECT if self._lenient else rules.NO_SUCH_OPTION
        self._report(rule, f"ms-swift has no option {option.name}", option, hint)

    def _convert(self, name: str, texts: list[str], option: Option) -> None:
        kind = table.OWN[name][0] if name in table.OWN else None
        is_switch = kind is bool if kind else takes(name, True) and not takes(name, 2)
        is_list = kind == list[str] if kind else name in table.LISTS
        value: Any
        if len(texts) != 1 and not (texts if is_list else is_switch and not texts):
            wrong = f"takes one value, but is given {len(texts)}" if texts else "needs a value"
            self._report(rules.BAD_VALUE, f"{option.name} {wrong}", option)
            self._spoil(name)
            return
        if is_switch:
            value = _BOOLEANS.get(texts[0].lower(), texts[0]) if texts else True
        elif kind in (str, list[str]):
            value = texts if is_list else texts[0]
        else:
            numbers = [_number(text) for text in texts]
            value = numbers if len(texts) > 1 or name == "recompute_modules" else numbers[0]
        if kind:
            self._store_own(name, value, option.place)
        else:
            self.values[name] = value

    def _store_own(self, name: str, value: Any, place: Place) -> None:
        if isinstance(value, dict):
            value = json.dumps(value, default=str)
        try:
            self.values[name] = shape_of(table.OWN[name][0]).check(value)
            self.places[name] = place
        except Mismatch as mismatch:
            message = f"{name} {mismatch.message}"
            self.reading.report(rules.BAD_VALUE, message, place.location, [name])
            self._spoil(name)

    def _spoil(self, name: str) -> None:
        self.unknown.add(name)
        self.reading.spoil(name)

    def _report(self, rule: Any, message: str, option: Option, hint: str | None = None) -> None:
        if len(self.reading.findings) < MOST_FINDINGS:
            self.reading.report(rule, message, option.location, [option.name], hint)


def _number(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
