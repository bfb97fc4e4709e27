"""What every reader is given, and what it fills in."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from moeconf.classes import MoEConfig
from moeconf.config.catalog import catalog_of
from moeconf.config.declare import Default, Only
from moeconf.config.fields import MLAFields
from moeconf.config.plain import show
from moeconf.config.subject import UnknownVariable
from moeconf.config.typecheck import Mismatch, admits
from moeconf.config.versions import is_known
from moeconf.diagnostics import Diagnostic, Location
from moeconf.environment import Environment
from moeconf.formats.document import Document
from moeconf.formats.limits import Refusal
from moeconf.formats.source import Source
from moeconf.formats.spelling import as_override, as_yaml
from moeconf.releases import Release, release, stated_version
from moeconf.rules.declare import Rule
from moeconf.rules.files import DUPLICATE_KEY

FIELDS = catalog_of(MoEConfig).fields
LATENT_FIELDS = MLAFields.__dataclass_fields__.keys()
MOST_FINDINGS = 100
"""A file with more faults of one kind than this is not the file that was meant."""


def precision_fields(dtype: str) -> dict[str, Any]:
    """The four fields that state one fact, the precision of training."""
    flags = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    return flags | {"params_dtype": dtype, "pipeline_dtype": dtype}


PRECISION = frozenset(precision_fields("float32"))


class ListedVariables(dict[str, str]):
    """Some of the target's variables. One that is not listed is unknown, not absent."""

    def __missing__(self, name: str) -> str:
        raise UnknownVariable(name)


class Place(NamedTuple):
    """Where a field's value came from."""

    location: Location | None
    spelling: str | None = None
    """What the user wrote there, if the field's name alone would not lead them to it."""
    by_default: bool = False
    """The value is the format's own default, which nobody should be warned about."""


class Gap(NamedTuple):
    """Something that bears on the verdict and could not be read, which makes the check partial."""

    what: str
    """A noun phrase: `the GPU count`."""
    remedy: str
    """The option that would supply it: `--var TP=...`."""


class Pin(NamedTuple):
    """The version of Megatron that a trainer installs."""

    trainer: str
    version: str


class File(NamedTuple):
    """A document, and what the caller said beside it."""

    document: Document
    path: str | None
    env: Environment
    overrides: Mapping[Any, Any]
    model: "Reading | None"
    sources: dict[str, Source]
    """Every file opened so far, for the excerpts beside findings."""
    script_args: tuple[str, ...] = ()
    """What a shell script gets as `$1`, `$2` and so on."""
    cache: dict[Any, Any] = {}  # noqa: RUF012
    """For work that no override changes. The search for fixes reads a file many times."""

    @property
    def version(self) -> Any:
        """The version of Megatron that the caller names, if any."""
        return stated_version(self.overrides, self.env)

    @property
    def release(self) -> Release:
        return release(self.version)

    def variable(self, name: str) -> str | None:
        """The value for `${name}`: the target's, or else this process's."""
        for variables in (self.env.variables or {}, os.environ):
            if name in variables:
                return str(variables[name])
        return None


def takes(field: str, value: Any) -> bool:
    return admits(FIELDS[field].shape, value)


def _unquoted_number(field: Any, value: Any) -> Any:
    """Readers compare sizes before the type check runs, and "1" must be 1 to them too."""
    if isinstance(value, str) and value[:1].isdigit() and field in FIELDS:
        with contextlib.suppress(Mismatch):
            return FIELDS[field].shape.check(value)
    return value


class Reading:
    """One job of a file, in flat terms."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self.places: dict[Any, Place] = {}
        self.name: str | None = None
        """What to call the job, in a file that holds several."""
        self.open: dict[str, Any] = {}
        """Fields that a trainer fills in where `values` lacks them, each with the value to build a
        config with, or with `...` for its default."""
        self.spoiled: set[str] = set()
        """Fields that could not be read, which a finding has already said."""
        self.implied: set[str] = set()
        """Fields that the reader worked out, and that the user did not name."""
        self.pin: Pin | None = None
        self.gpus: int | None = None
        """The job's GPUs, where the file gives them. Their place is that of the name `gpus`."""
        self.gaps: list[Gap] = []
        self.views: dict[str, Any] = {}
        """What rules read beside the fields, by the scope of those rules."""
        self.findings: list[Diagnostic] = []
        self.notes: list[str] = []
        """Parts of the file that were not checked, or were taken in a way worth knowing."""
        self.variables: Mapping[str, str] | None = None
        """Replaces the target's variables, for a format that sets some."""
        self.spell: Callable[[str, Any], str] = as_yaml
        """How to write a field's value in this format."""

    def set(self, field: str, value: Any, place: Place | None = None) -> None:
        self.values[field] = _unquoted_number(field, value)
        self.spoiled.discard(field)
        self.implied.discard(field)
        if place is None:
            self.places.pop(field, None)
        else:
            self.places[field] = place

    def defaulted(self) -> frozenset[str]:
        return frozenset(name for name, place in self.places.items() if place.by_default)

    def settle_release(self, env: Environment) -> None:
        """Take the trainer's release unless one is named, and put implied values in its terms."""
        if self.pin and stated_version(self.values, env) is None:
            trainer, version = self.pin
            self.set("megatron_version", minor := release(version).minor)
            nearest = "" if is_known(version) else ", the nearest that moeconf knows"
            judged = f"{trainer} pins Megatron {version}, so this was judged as {minor}{nearest}"
            self.notes.append(f"{judged}; --megatron names another release")
        minor = release(stated_version(self.values, env)).minor
        for name in (self.implied | self.defaulted()) & FIELDS.keys() & self.values.keys():
            field, value = FIELDS[name], self.values[name]
            if minor not in field.span:
                unset = [field.default, *(other.value for other in field.all_of(Default))]
                if name in self.defaulted() or value in unset:
                    del self.values[name]
                continue
            for only in field.all_of(Only):
                if only.formerly and value == only.choices[0] and not field.exists(value, minor):
                    self.values[name] = only.formerly

    def leave_open(self, fields: Iterable[str]) -> None:
        self.open = dict.fromkeys(fields, ...) | self.open

    def spoil(self, field: str) -> None:
        self.values.pop(field, None)
        self.spoiled.add(field)

    def report(
        self,
        rule: Rule,
        message: str,
        location: Location | None,
        fields: Iterable[str] = (),
        hint: str | None = None,
    ) -> None:
        self.findings.append(rule.diagnostic(message, fields, hint, location))

    def refuse(self, refusal: Refusal, field: str) -> None:
        """Note that a field is unreadable. Fields that share a cause share its finding."""
        self.spoil(field)
        for index, found in enumerate(self.findings):
            if dataclasses.replace(found, fields=()) == refusal.diagnostic:
                self.findings[index] = dataclasses.replace(found, fields=(*found.fields, field))
                return
        self.findings.append(dataclasses.replace(refusal.diagnostic, fields=(field,)))

    def report_duplicates(self, document: Document) -> None:
        for _, first, second in document.repeats[:MOST_FINDINGS]:
            lines = f"on line {first.location.line} and on line {second.location.line}"
            message = f"the key {show(second.key)} appears twice, {lines}"
            self.report(DUPLICATE_KEY, message, second.location, [str(second.key)])

    def override(self, overrides: Mapping[Any, Any]) -> None:
        for field, value in overrides.items():
            self.set(field, value, Place(None, f"overridden: {as_override(field, value)}"))

    def fill_from(self, model: "Reading | None") -> None:
        """Take from the model's config.json whatever this file does not say itself."""
        if model is None:
            return
        stated = dict(self.values)
        for field, value in model.values.items():
            if field not in stated and field not in self.spoiled:
                self.set(field, value, model.places.get(field))
                self.implied.add(field)
        self.settle_precision(stated)
        self.spoiled |= model.spoiled - self.values.keys()
        self.findings += model.findings
        self.notes += model.notes
        differing = [
            field
            for field, value in model.values.items()
            if value is not None and field not in PRECISION and stated.get(field, value) != value
        ]
        if differing:
            self.notes.append(f"the model's config.json is overridden for {', '.join(differing)}")

    def settle_precision(self, stated: Mapping[Any, Any]) -> None:
        """Make the precision fields that are not `stated` agree with those that are."""
        if stated.get("fp16") is True or stated.get("bf16") is True:
            dtype = "bfloat16" if stated.get("bf16") is True else "float16"
        elif stated.get("params_dtype") in ("bfloat16", "float16", "float32"):
            dtype = stated["params_dtype"]
        elif any(stated.get(flag) is False and self._uses(flag) for flag in ("bf16", "fp16")):
            dtype = "float32"
        else:
            return
        for field, value in precision_fields(dtype).items():
            if field not in stated and field not in self.spoiled:
                self.set(field, value)

    def _uses(self, flag: str) -> bool:
        return self.values.get("params_dtype") == {"bf16": "bfloat16", "fp16": "float16"}[flag]
