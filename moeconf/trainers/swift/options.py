"""ms-swift's options, from words or from YAML, typed as its parser types them."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from moeconf.config.plain import shorten, show
from moeconf.config.typecheck import Mismatch, shape_of
from moeconf.diagnostics import Location
from moeconf.flags.misspelling import misspelt
from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, Place, takes
from moeconf.rules.declare import Rule
from moeconf.syntax.commands import Word, inputs_among
from moeconf.syntax.document import Document
from moeconf.syntax.limits import MOST_FINDINGS
from moeconf.trainers.common.declared import Declared
from moeconf.trainers.common.settings import Settings, first_few, has_a_known_name
from moeconf.trainers.common.tables import load_releases
from moeconf.trainers.swift import rules, table
from moeconf.trainers.swift.view import RayGroups

UNKNOWN: Any = ...
"""In place of a value that could not be read."""

_TYPES = {"int": int, "float": float, "bool": bool, "text": str}
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_MEGATRON_NAMES = {"num_experts": "num_moe_experts", "norm_epsilon": "layernorm_epsilon"}
_RENAMED_IN_VERSION_4 = {
    "train_type": "tuner_type",
    "load": "mcore_model",
    "adapter_load": "mcore_adapter",
}


class Option(NamedTuple):
    """One appearance of an option. Words that follow none have an empty name."""

    name: str
    words: list[Word]
    location: Location | None
    in_yaml: bool = False

    def __str__(self) -> str:
        value = " ".join(word.text for word in self.words)
        text = f"{self.name}: {value}" if self.in_yaml else f"--{self.name} {value}"
        return shorten(text.strip(), 80)

    @property
    def place(self) -> Place:
        """On the option's own line, a finding points at its name; otherwise at its value."""
        location = self.location
        value_at = self.words[0].location if self.words else None
        if (
            location
            and value_at
            and (value_at.path, value_at.line) != (location.path, location.line)
        ):
            location = value_at
        if self.in_yaml and self.name in FIELDS:
            return Place(location)
        return Place(location, str(self))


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
        words = [Word(_as_text(entry), location) for entry in entries]
        yield Option(str(key).replace("-", "_"), words, location, in_yaml=True)


def _as_text(entry: Any) -> str:
    return json.dumps(entry, default=str) if isinstance(entry, dict) else str(entry)


def _with_a_named_model(option: Option, file: File) -> Option:
    """A path whose start is unknown will do, if it ends in a name that the catalogue has."""
    words = list(option.words)
    if words and words[0].unknown and has_a_known_name(words[0].text, file):
        words[0] = Word(words[0].text, words[0].location)
    return option._replace(words=words)


class Parsed:
    """The values of the options that were given, under their fields' names where they have one."""

    def __init__(
        self, settings: Settings, stage: str, options: list[Option], ray: RayGroups | None
    ) -> None:
        self.ray, on_ray = ray, ray is not None
        self.settings, self.reading, self._stage = settings, settings.reading, stage
        self._declared = table.declared(stage)
        self._on_ray = on_ray
        """There no parser takes the start of an option, and an unknown key is only warned of."""
        self._lenient = on_ray or any(option.name == "ignore_args_error" for option in options)
        table.SWIFT.note_version(settings.file, self.reading)
        version = table.SWIFT.version(settings.file)
        self._is_named = version is not None and version.is_named
        self._release = version and version.recorded
        if not self._is_named:
            self._release = self._release_that_fits(options)
        self.is_version_3 = self._release is not None and self._release.startswith("3.")
        self.defaults = table.defaults(stage, self._release)
        self.values: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        self.spellings: dict[str, str] = {}
        """The flag or key by which each was given."""
        self.unknown: set[str] = set()
        self.has_unknown_options = False
        self.overridden: dict[str, str] = {}
        """The caller's key for each of ms-swift's own options that it gives."""
        for option in options:
            self._take(option)

    def _release_that_fits(self, options: list[Option]) -> str | None:
        """An older one, if there are options that only it has. Fields of Megatron's tell nothing:
        people try those on every release."""
        known = table.declared(self._stage, self._release)
        gone = {
            option.name: option
            for option in options[: 10 * MOST_FINDINGS]
            if option.name
            and option.name not in known
            and _MEGATRON_NAMES.get(option.name, option.name) not in FIELDS
            and not self._completed(option.name)
            and table.releases_with(option.name, self._stage)
        }
        if not gone:
            return self._release
        names = {option.name for option in options[: 10 * MOST_FINDINGS]}
        takers = [table.releases_with(name, self._stage) for name in gone]
        candidates = [r for r in load_releases(table.SWIFT.package) if any(r in t for t in takers)]
        having = Counter(r for name in names for r in table.releases_with(name, self._stage))
        best = max(candidates, key=lambda release: having[release])
        fitting = [name for name in gone if name in table.declared(self._stage, best)]
        message = f"only an older ms-swift has {first_few(fitting, 4)}, so it was taken as {best}"
        if self._lenient:
            message += "; under ignore_args_error or Ray, a newer one drops that and runs on"
        self.reading.report(
            rules.FITS_AN_OLDER_RELEASE, message, gone[fitting[0]].location, fitting
        )
        return best

    def _completed(self, name: str) -> str | None:
        """The option that argparse takes `name` for, as an unambiguous start."""
        if self._on_ray:
            return None
        known = table.declared(self._stage, self._release)
        longer = [option for option in known if option.startswith(name)]
        return longer[0] if len(longer) == 1 else None

    def __getitem__(self, name: str) -> Any:
        """The value of an option, given or default, or else `UNKNOWN`."""
        if name in self.values:
            return self.values[name]
        if name in self.unknown or self.has_unknown_options:
            return UNKNOWN
        return self.defaults[name]

    def override(self, overrides: Mapping[Any, Any]) -> dict[Any, Any]:
        """Apply those that stand for an option, and return the others."""
        rest = {}
        for key, value in overrides.items():
            option = str(key).lstrip("-").replace("-", "_")
            name = table.FIELD_OF.get(option, option)
            place = Place(None, f"overridden: {as_override(key, value)}")
            if name in table.OWN and value is None:
                self.values.pop(name, None)
                self.places.pop(name, None)
                self.unknown.discard(name)
            elif name in table.OWN:
                self._store_own(name, value, place)
            elif name in self.defaults:
                self.values[name], self.places[name] = value, place
            elif option not in self._declared:
                rest[key] = value
            if name in table.OWN:
                self.overridden[name] = key
        return rest

    def _take(self, option: Option) -> None:
        negated = option.name.removeprefix("no_")
        if negated != option.name and negated in table.OPTIONS and not option.words:
            option = option._replace(name=negated, words=[Word("false")])
        name = self._name_of(option)
        if name == "model":
            option = _with_a_named_model(option, self.settings.file)
        is_read = name is not None and name not in table.ONLY_FOR_MEMORY
        values = self._words_of_the_value(option, is_read)
        if not option.name and option.words and not any(word.unknown for word in option.words):
            message = f"{show(option.words[0].text)} follows no option"
            self._report(rules.BAD_VALUE, message, option._replace(location=option.place.location))
        if name is None:
            return
        self.values.pop(name, None)
        self.places[name] = option.place
        self.spellings[name] = option.name if option.in_yaml else f"--{option.name}"
        if any(word.unknown for word in values):
            self.unknown.add(name)
        else:
            self._convert(name, [word.text for word in values], option)

    def _words_of_the_value(self, option: Option, is_read: bool) -> list[Word]:
        """An unquoted unknown word that is not an option's first may hold options of its own."""
        values = []
        for index, word in enumerate(option.words):
            may_hold_options = word.splits and (index > 0 or not option.name)
            if may_hold_options:
                self.has_unknown_options = True
            else:
                values.append(word)
            if word.unknown and (is_read or may_hold_options):
                self.reading.gaps.append(Gap(Missing.VALUE, word.text, inputs_among(word.unknown)))
        return values

    def _name_of(self, option: Option) -> str | None:
        """The field or own option that is meant. None for one that has no bearing."""
        name, known = option.name, table.declared(self._stage, self._release)
        if not name:
            return None
        if name not in known and name not in self._declared:
            name = self._completed(name) or name
        if self._is_named and name not in known and self._report_if_of_another_release(option):
            return None
        is_known = name in known or name in self._declared
        if name in known:
            name = _RENAMED_IN_VERSION_4.get(name, name)
        if self.is_version_3:
            name = _MEGATRON_NAMES.get(name, name)
        if name in table.OPTIONS or (self.is_version_3 and name in FIELDS):
            return table.FIELD_OF.get(name, name)
        if is_known:
            return None
        field = _MEGATRON_NAMES.get(name, name)
        if field in FIELDS:
            self._report_lacking(field, option)
        elif not self._report_if_misspelt(option):
            self._report_unknown(option)
        return None

    def _report_if_of_another_release(self, option: Option) -> bool:
        having = table.releases_with(option.name, self._stage)
        if having and not self.reading.evidence:
            rule = rules.NO_EFFECT if self._lenient else rules.NO_SUCH_OPTION
            message = f"this release of ms-swift has no option {option.name}"
            hint = f"Remove it, or run a release from {having[-1]} to {having[0]}."
            self._report(rule, message, option, hint)
            return True
        return False

    def _report_lacking(self, field: str, option: Option) -> None:
        other = "max_length" if field == "seq_length" else table.OPTION_OF.get(field)
        hint = f"Use {other}." if other else f'Put "{field}" into megatron_extra_kwargs.'
        rule = rules.NO_EFFECT if self._lenient else rules.NO_SUCH_OPTION
        self._report(rule, f"ms-swift has no option {option.name}", option, hint)

    def _report_if_misspelt(self, option: Option) -> bool:
        """The option that was meant becomes unknown, unless ms-swift goes on without it."""
        if table.releases_with(option.name, self._stage):
            return False
        before, count = set(self.reading.spoiled), len(self.reading.findings)
        if not self._lenient:
            self.settings.report_if_misspelt(option.name, table.OPTIONS, option.place)
        for meant in self.reading.spoiled - before:
            self.unknown.add(table.FIELD_OF.get(meant, meant))
        if len(self.reading.findings) > count or count >= MOST_FINDINGS:
            return True
        known = table.declared(self._stage, self._release)
        if (similar := misspelt(option.name, known)) is None:
            return False
        rule = rules.NO_EFFECT if self._lenient else rules.NO_SUCH_OPTION
        message = f"ms-swift has no option {shorten(option.name)}"
        self._report(rule, message, option, f"Did you mean {similar}?")
        return True

    def _report_unknown(self, option: Option) -> None:
        """The unknown keys of a YAML file are reported with those of any other trainer's."""
        if option.in_yaml:
            return
        message = f"ms-swift has no option {shorten(option.name)}"
        if self._lenient:
            self._report(rules.NO_EFFECT, f"{message}, and drops it", option)
        else:
            self._report(rules.UNKNOWN_OPTION, f"{message}, and stops at it", option)

    def _declaration(self, name: str) -> Declared:
        if name == "cp_comm_type":  # declared as text or a list, and the parser keeps either one
            return Declared("text", nargs="+")
        if name in self.defaults:
            return self._declared[table.OPTION_OF.get(name, name)]
        # One of the further fields that ms-swift 3 takes.
        is_boolean = takes(name, True) and not takes(name, 2)
        return Declared("bool" if is_boolean else "other")

    def _convert(self, name: str, texts: list[str], option: Option) -> None:
        declared = self._declaration(name)
        if declared.kind == "bool" and not texts:
            texts = ["true"]
        if not texts or (len(texts) > 1 and declared.nargs != "+"):
            wrong = f"takes one value, but is given {len(texts)}" if texts else "needs a value"
            self._report(rules.BAD_VALUE, f"{option.name} {wrong}", option)
            self._spoil(name)
            return
        values = [_value(text, declared) for text in texts]
        # ms-swift unwraps a list of one, unless its default is a list too.
        is_list = len(values) > 1 or isinstance(declared.default, list)
        value = values if is_list else values[0]
        if name in table.OWN:
            self._store_own(name, value, option.place)
        else:
            self.values[name] = value

    def _store_own(self, name: str, value: Any, place: Place) -> None:
        if isinstance(value, dict):
            value = _as_text(value)
        self.places[name] = place
        try:
            value = shape_of(_type_of(self._declared[name])).check(value)
        except Mismatch as mismatch:
            message = f"{name} {mismatch.message}"
        else:
            if not (bounds := _bounds_missed(name, value)):
                self.values[name] = value
                return
            message = f"{name} must be {bounds}, not {value}"
        self.reading.report(rules.BAD_VALUE, message, place.location, [name])
        self.values.pop(name, None)
        self._spoil(name)

    def _spoil(self, name: str) -> None:
        self.unknown.add(name)
        self.reading.spoil(name)

    def _report(self, rule: Rule, message: str, option: Option, hint: str | None = None) -> None:
        if len(self.reading.findings) < MOST_FINDINGS:
            self.reading.report(rule, message, option.location, [option.name], hint)


def _bounds_missed(name: str, value: Any) -> str | None:
    """The parser takes any number for these, and vLLM does not."""
    if name == "vllm_gpu_memory_utilization" and not 0 < value <= 1:
        return "above 0 and at most 1"
    if name in ("max_completion_length", "vllm_tensor_parallel_size") and value < 1:
        return "at least 1"
    return None


def _value(text: str, declared: Declared) -> Any:
    """Text that is no value of its kind stays text, for the check of types to report."""
    if declared.kind == "text":
        return text
    if declared.kind == "bool":
        return _BOOLEANS.get(text.lower(), text)
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text


def _type_of(declared: Declared) -> Any:
    one: Any = _TYPES[str(declared.kind)]
    if declared.choices:
        one = Literal[tuple(declared.choices)]
    return list[one] if declared.nargs == "+" else one
