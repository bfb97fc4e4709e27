"""The behaviour that all config classes share."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from moeconf.classes.export import (
    build_megatron,
    installed_version,
    kept_defaults,
    megatron_values,
    plain_values,
)
from moeconf.config.catalog import OWNERS, Catalog, builtin_class, catalog_of
from moeconf.config.init_methods import NormalInit
from moeconf.config.plain import differs
from moeconf.config.subject import Scope
from moeconf.config.typecheck import Mismatch
from moeconf.diagnostics import ConfigError, ConfigWarning, Diagnostic, Edit, Report
from moeconf.engine import Job, Target, judge
from moeconf.pickling import missing_fields
from moeconf.releases import release, stated_version
from moeconf.rules.values import REFUSED_BY_SUBCLASS

_SCALARS = frozenset({bool, int, float, str, NoneType, NormalInit})


class _Signature:
    """Shows a class's fields as its parameters to `help` and to notebooks."""

    def __get__(self, instance: object, cls: type["SelfChecking"]) -> inspect.Signature | None:
        if cls.__init__ is not SelfChecking.__init__:
            return inspect.signature(cls.__init__.__get__(cls))
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(name, keyword, default=field.default, annotation=field.annotation)
                for name, field in catalog_of(cls).fields.items()
            ]
        )


class _Reporting(NamedTuple):
    """Carries a job through a subclass's own constructor, and the report back out."""

    job: Job
    reports: list[Report]


class SelfChecking:
    """Makes a dataclass check and resolve itself as it is constructed."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    __signature__ = _Signature()
    _scopes: ClassVar[frozenset[Scope]]
    _target = Target()
    _passed: dict[str, Any]
    """The constructor's arguments, which `with_overrides` starts from."""
    _resolved: Mapping[str, Any] = {}
    """The fields as construction left them, to tell later assignments apart."""

    def __new__(cls, /, *args: Any, **passed: Any) -> Self:
        self = super().__new__(cls)
        self._passed = dict(zip(getattr(cls, "__match_args__", ()), args, strict=False)) | passed
        # A subclass's generated __init__ would stop at its first unknown keyword.
        if cls.__init__ is not SelfChecking.__init__ and _stray_keys(cls, passed):
            raise ConfigError(construct(Job(cls, self._passed), Target()).errors)
        return self

    def __init__(self, /, **passed: Any) -> None:
        self.__dict__ = catalog_of(type(self)).fresh_defaults() | vars(self) | passed
        if stray := _stray_keys(type(self), passed):
            self._stray = {key: vars(self).pop(key) for key in passed if key in stray}
        self.__post_init__()

    def __post_init__(self) -> None:
        given = self._given_to_constructor() | vars(self).pop("_stray", {})
        reporting: _Reporting | None = vars(self).pop("_reporting", None)
        if reporting:
            report = _judge(_as_edited(reporting.job, given), self._target)
            reporting.reports.append(report)
        else:
            report = _judge(Job(type(self), given), self._target, _is_error)
        if not _can_build(type(self), report):
            raise ConfigError(report.errors)
        self._take_resolved(report.values)
        if not reporting:
            for found in report.warnings:
                warnings.warn(ConfigWarning(found), stacklevel=3)

    def _given_to_constructor(self) -> dict[str, Any]:
        """Read from the attributes, not the keywords: a subclass may have edited them by now."""
        state, defaults = self._state(), catalog_of(type(self)).defaults
        given = {name: state[name] for name in self._passed if name in defaults}
        for name, default in defaults.items():
            if state[name] is not default and name not in given and differs(state[name], default):
                given[name] = state[name]
        return given

    def _take_resolved(self, values: dict[str, Any]) -> None:
        """Assign the engine's values, and remember them beside a subclass's own fields."""
        self._assign(values)
        catalog, resolved = catalog_of(type(self)), dict(values)
        if len(self.__dataclass_fields__) > len(catalog.defaults):
            state = self._state()
            for field in dataclasses.fields(self):
                if field.init and field.name in state and field.name not in catalog.defaults:
                    resolved[field.name] = state[field.name]
        self._resolved = resolved | {
            name: value.copy() for name, value in resolved.items() if type(value) in (list, dict)
        }
        self._passed = _unshared(self._passed, catalog)

    def __getstate__(self) -> dict[str, Any]:
        state = _with_slots(super().__getstate__())
        if "_target" in state:  # a pickle names no private class
            state["_target"] = (self._target.env, self._target.ignore)
        return state

    def __setstate__(self, stored: Any) -> None:
        """Fields that the pickle's release did not have take their defaults."""
        state = _with_slots(stored)
        if target := state.pop("_target", None) or state.pop("_request", None):  # 0.1.0's name
            state["_target"] = Target(*target[:2])
        self._assign(state | missing_fields(type(self), state))
        if new := catalog_of(type(self)).defaults.keys() - state.keys():
            defaults = {name: copy.copy(getattr(self, name)) for name in new}
            self._resolved = {**defaults, **self._resolved}

    def _state(self) -> dict[str, Any]:
        """The attributes, with those that a subclass keeps in slots."""
        if not hasattr(self, "__slots__"):
            return vars(self)
        names = (name for name in self.__dataclass_fields__ if hasattr(self, name))
        return vars(self) | {name: getattr(self, name) for name in names}

    def _assign(self, values: Mapping[str, Any]) -> None:
        if not hasattr(self, "__slots__"):
            vars(self).update(values)
            return
        for name, value in values.items():
            setattr(self, name, value)

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """An independent copy of `config` that is of this class.

        As in Megatron, values and added attributes are copied as they are, and nothing is derived
        or checked again. One of Megatron's own configs is converted, and checked.
        """
        if not isinstance(config, SelfChecking):
            return cls(**megatron_values(config, catalog_of(cls)))
        clone = cls.__new__(cls)
        clone._assign(missing_fields(cls, present=()))
        clone._assign(copy.deepcopy(config._state(), {id(config): clone}))
        return clone

    def with_overrides(self, /, **overrides: Any) -> Self:
        """A new config from the values as they were given, edited, and derived again."""
        given = self._given() | overrides
        config: Self = config_or_raise(construct(Job(type(self), given), self._target))
        return config

    def _assigned(self) -> dict[str, Any]:
        """The fields that have been assigned since construction."""
        return {
            name: value
            for name, resolved in self._resolved.items()
            if (value := getattr(self, name, resolved)) is not resolved and differs(value, resolved)
        }

    def _rechecked(self) -> tuple[Self, list[Diagnostic]]:
        """A shallow copy with what was assigned in canonical form, and the constructor's errors.

        A parallel size may be cut to a divisor, to build one layer on fewer ranks. The rest of the
        layout need not follow, so it is checked with the size that it was made for.
        """
        clone, assigned = copy.copy(self), self._assigned()
        cut = {
            name: size
            for name, size in assigned.items()
            if name.endswith("_parallel_size") and _divides(size, self._resolved[name])
        }
        if len(assigned) == len(cut):
            return clone, []
        values = {name: value for name, value in self.to_dict().items() if name in OWNERS}
        values |= {name: self._resolved[name] for name in cut}
        cls = catalog_of(type(self)).fields["bf16"].owner
        report = _judge(Job(cls, values), self._target, _is_error)
        clone._assign(report.values | cut)
        return clone, report.errors

    def _given(self) -> dict[str, Any]:
        """The constructor's arguments, and whatever has been assigned since."""
        earlier = self._passed | self._assigned()
        # After `from_config`, some may be fields of another class.
        for key in _stray_keys(type(self), earlier):
            del earlier[key]
        return earlier

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain YAML values, from which the constructor builds an equal config.

        Init methods that were derived are None. A callable of your own stays what it is.
        """
        fields = dataclasses.fields(self)
        return plain_values(
            {field.name: getattr(self, field.name) for field in fields if field.init}
        )

    def to_megatron(self) -> Any:
        """The same config as an object of the installed megatron-core.

        Raises `ConfigError` if that release refuses the config, or lacks a field that was given.
        """
        own, installed = (
            release(getattr(self, "megatron_version", None)),
            release(installed_version()),
        )
        if own is installed:
            return build_megatron(self.to_dict(), self._scopes)
        cls = catalog_of(type(self)).fields["megatron_version"].owner
        given = {name: value for name, value in self._given().items() if name in OWNERS}
        values = kept_defaults(own.catalog(cls), installed.catalog(cls)) | given
        report = construct(Job(cls, values | {"megatron_version": installed.minor}), Target())
        if report.config is None:
            raise ConfigError(report.errors)
        return build_megatron(report.config.to_dict(), self._scopes)

    def _items(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)]

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self._items() == other._items()

    def __repr__(self) -> str:
        defaults = catalog_of(type(self)).defaults
        shown = (f"{k}={v!r}" for k, v in self._items() if k not in defaults or v != defaults[k])
        return f"{type(self).__name__}({', '.join(shown)})"


def construct(job: Job, target: Target, *, fixes_warnings: bool = True) -> Report:
    """Judge a job for a target and build its config. Report, instead of raising or warning."""
    if job.cls is not builtin_class(job.cls):
        return _construct_subclass(job, target)
    report = _judge(job, target) if fixes_warnings else _judge(job, target, _is_error)
    config = None
    if _can_build(job.cls, report):
        cls: type[SelfChecking] = job.cls
        config = cls.__new__(cls, **job.values)
        config._target = target
        config._take_resolved(report.values)
    return dataclasses.replace(report, config=config, values=plain_values(report.values))


def _construct_subclass(job: Job, target: Target) -> Report:
    """Run a user's own constructor, which may edit the values, and may raise."""
    cls, values = job.cls, job.values
    stray = _stray_keys(cls, values)
    accepted = {key: values[key] for key in values if key not in stray}
    reports: list[Report] = []
    config = cls.__new__(cls, **accepted)
    unknown = {key: values[key] for key in values if key in stray}
    vars(config).update(_target=target, _reporting=_Reporting(job, reports), _stray=unknown)
    raised: list[Diagnostic] = []
    try:
        config.__init__(**accepted)
        if not reports:  # a subclass's __post_init__ did not call this one
            SelfChecking.__post_init__(config)
    except ConfigError as error:
        config, raised = None, error.diagnostics
    except Exception as error:
        message = f"{cls.__name__} raised {type(error).__name__}: {error}"
        config, raised = None, [REFUSED_BY_SUBCLASS.diagnostic(message)]
    if not reports:  # a subclass stopped before the shared checks ran
        shared = {key: accepted[key] for key in accepted if key in catalog_of(cls).fields}
        job = _as_edited(job, _own_defaults(cls) | shared | unknown)
        reports.append(_judge(job, target))
    report = reports[0]
    diagnostics = report.diagnostics + [d for d in raised if d not in report.diagnostics]
    values = plain_values(report.values)
    return dataclasses.replace(report, diagnostics=diagnostics, config=config, values=values)


def config_or_raise(report: Report) -> Any:
    """Behave as a constructor does: raise the report's errors, or emit its warnings."""
    if report.config is None:
        raise ConfigError(report.errors)
    for found in report.warnings:
        warnings.warn(ConfigWarning(found), stacklevel=3)
    return report.config


def _judge(job: Job, target: Target, *needs_fix: Callable[[Diagnostic], bool]) -> Report:
    return judge(job, release(stated_version(job.values, target.env)), target, *needs_fix)


def _can_build(cls: type, report: Report) -> bool:
    """Whether the job is valid, and has no field that is left open."""
    return report.ok and len(report.values) >= len(catalog_of(cls).defaults)


def _with_slots(state: Any) -> dict[str, Any]:
    """One new dict from pickle's state, which is a pair if a subclass has slots."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return {**(attributes or {}), **slots}


def _divides(part: Any, whole: Any) -> bool:
    return type(part) is type(whole) is int and part > 0 and whole % part == 0


def _is_error(found: Diagnostic) -> bool:
    return found.severity == "error"


def _as_edited(job: Job, given: dict[str, Any]) -> Job:
    """The job as a subclass left it: without the subclass's own fields, and with its edits."""
    taken = job.values.keys() - given.keys()
    edited = {
        name: value for name, value in given.items() if job.values.get(name, ...) is not value
    }

    def reread(edit: Edit) -> Job:
        again = job.edited(edit)
        values = {name: value for name, value in again.values.items() if name not in taken}
        return again._replace(values=values | {k: edit.get(k, v) for k, v in edited.items()})

    return job._replace(values=given, reread=reread) if taken or edited else job


def _stray_keys(cls: Any, values: Mapping[Any, Any]) -> set[Any]:
    """The keys that the constructor of `cls` does not take."""
    stray: set[Any] = values.keys() - cls.__dataclass_fields__.keys()
    if stray and cls.__init__ is not SelfChecking.__init__:
        parameters = inspect.signature(cls.__init__).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return {key for key in stray if not isinstance(key, str)}
        stray -= parameters.keys()
    return stray


def _own_defaults(cls: Any) -> dict[str, Any]:
    """The defaults that a subclass has changed."""
    defaults = catalog_of(cls).defaults
    own = {name: cls.__dataclass_fields__[name].default for name in defaults}
    if not hasattr(cls, "__slots__"):  # a plain subclass may set a default without a declaration
        own = {name: getattr(cls, name, default) for name, default in own.items()}
    return {n: v for n, v in own.items() if v is not dataclasses.MISSING and v != defaults[n]}


def _unshared(values: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
    """Copy the fields' lists and mappings, so that later edits to those do not reach them."""
    copies = dict(values)
    for name, value in values.items():
        if type(value) not in _SCALARS and name in catalog.fields:
            with contextlib.suppress(Mismatch):  # a subclass may take what moeconf does not
                copies[name] = catalog.fields[name].check(value)
    return copies
