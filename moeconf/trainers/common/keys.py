"""One job's view of a trainer's tree: typed values, and the fields that they become."""

import contextlib
import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.subject import Unknown
from moeconf.config.typecheck import Mismatch, shape_of
from moeconf.gaps import Gap, Missing
from moeconf.model.own_layers import PACKED, Packing
from moeconf.readers.reading import File, Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, Place
from moeconf.rules.files import MISPLACED_SETTING
from moeconf.rules.hydra import BAD_VALUE
from moeconf.syntax.commands import Cause, Command, inputs_among
from moeconf.syntax.document import Path
from moeconf.syntax.hydra.tree import ABSENT, MISSING, Refused, Tree, Unsettled, dotted, path_of
from moeconf.syntax.interpolation import Resolver
from moeconf.syntax.limits import MOST_FINDINGS, Refusal
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.settings import Settings, has_a_known_name
from moeconf.trainers.common.view import Setting, View
from moeconf.trainers.common.writing import set_writer

Edits = dict[str, Any]
"""Values by the trainer's dotted keys."""

_shape = functools.cache(shape_of)


class HydraLaunch(NamedTuple):
    """A trainer's config once it is composed, before the caller's overrides."""

    tree: Tree
    remarks: Remarks
    """The findings and gaps that composing it gave."""
    command: Command | None = None
    unread: Gap | None = None
    """A config that was not found, which may set any key that the tree lacks."""


class _Resolver(Resolver):
    """What a flat file would be refused for, the launch may well supply."""

    def resolve(self, value: Any, path: Path) -> Any:
        if isinstance(value, Unsettled):
            raise type(value)(*value.causes)
        if value == MISSING:
            raise Unsettled
        return super().resolve(value, path)

    def unset(self, variable: str) -> Exception:
        return Unsettled(Cause("variable", variable))


class Keys(Settings):
    """Reading a value that is not to be had raises `Unknown`, once a finding or a gap says why."""

    def __init__(
        self,
        file: File,
        launch: HydraLaunch,
        translate: Callable[[str, Any], Edits],
        edits: Edits,
        functions: Mapping[str, Callable[[Any, Any], Any]] = {},
    ) -> None:
        """`edits` are the caller's overrides, and `translate` puts a field in this job's keys."""
        self.launch, self.tree, self.edits = launch, edited(launch.tree, edits), edits
        if launch.command:
            variables = {**(file.env.variables or {}), **launch.command.variables}
            file = file._replace(env=dataclasses.replace(file.env, variables=variables))
        super().__init__(file._replace(document=self.tree))
        self._resolver = _Resolver(self.tree.root, file.variable, self.tree.location, functions)
        self.translate = translate
        self.unknown: set[str] = set()
        """Fields that the config states in a way that could not be read."""
        self.idle: list[tuple[Path, str]] = []
        """Places where a field is written and not read, with the field."""
        set_writer(self)
        self.reading.findings += launch.remarks.findings
        self.reading.gaps += launch.remarks.gaps
        if launch.unread:
            self.reading.gaps.append(launch.unread)

    def written(self, key: str) -> Any:
        return self.tree.at(self.tree.origin(path_of(key)))

    def has(self, key: str) -> bool:
        return self.written(key) is not ABSENT

    def section(self, key: str) -> dict[Any, Any]:
        """The entries of a mapping, unresolved."""
        section = self.written(key)
        if isinstance(section, dict):
            return section
        with contextlib.suppress(Unknown):
            if section is not ABSENT and self.get(key) is not None:
                self._report_value(key, "is no mapping")
        return {}

    def get(self, key: str, kind: Any = object, default: Any = ..., quiet: bool = False) -> Any:
        """With `quiet`, the caller can do without the value, so its lack is no gap."""
        path = self.tree.origin(path_of(key))
        try:
            written = self.tree.at(path)
            if written is not ABSENT:
                value = self._resolver.resolve(written, path)
                return value if kind is object else _shape(kind).check(value)
            if default is not ... and not self.launch.unread:
                return default
            if not (quiet or self.launch.unread):
                self.reading.gaps.append(Gap(Missing.ABSENT_KEYS))
        except Unsettled as unsettled:
            if not (quiet or isinstance(unsettled, Refused)):
                self.reading.gaps.append(
                    Gap(Missing.KEY, dotted(path), inputs_among(unsettled.causes))
                )
        except Refusal as refusal:
            if refusal.diagnostic not in self.reading.findings:
                self.reading.findings.append(refusal.diagnostic)
        except Mismatch as mismatch:
            self._report_value(dotted(path), mismatch.message)
        raise Unknown(key)

    def maybe(self, key: str, kind: Any = object, default: Any = None) -> Any:
        """For a value that only chooses a path through the reader."""
        try:
            return self.get(key, kind, default, quiet=True)
        except Unknown:
            return default

    def is_on(self, key: str) -> bool:
        """Whether a switch is known to be true."""
        return self.maybe(key) is True

    def _report_value(self, key: str, fault: str) -> None:
        found = BAD_VALUE.diagnostic(f"{key} {fault}", [key], None, self.place_of(key).location)
        if found not in self.reading.findings:
            self.reading.findings.append(found)

    def place_of(self, key: str, field: str = "", value: Any = ...) -> Place:
        path = self.tree.origin(path_of(key))
        name, written = dotted(path), self.tree.at(path)
        spelling = as_override(name, written if value is ... else value)
        if name in self.edits:
            return Place(None, f"overridden: {spelling}")
        location = self.tree.written_at(path)
        if location is None and self.file.path:
            return Place(None, by_default=True)
        return Place(location, None if path[-1:] == (field,) else spelling)

    @contextlib.contextmanager
    def making(self, *fields: str) -> Iterator[None]:
        """Leave the fields open if the block meets a value that is unknown."""
        try:
            yield
        except Unknown:
            self.unknown.update(fields)
            self.reading.leave_open(field for field in fields if field in FIELDS)

    def set(self, field: str, value: Any, key: str | None = None) -> None:
        """Set a field because of `key`, or else as the trainer always does."""
        self.unknown.discard(field)
        place = self.place_of(key, field) if key else Place(None, by_default=True)
        self.reading.set(field, value, place)

    def copy(self, field: str, key: str, optional: bool = False) -> None:
        with self.making(field):
            value = self.get(key, default=ABSENT) if optional else self.get(key)
            if value is not ABSENT:
                self.unknown.discard(field)
                self.reading.set(field, value, self.place_of(key, field, value))

    def read_packing(self, key: str) -> None:
        """Tell the rules on packed sequences, if this switch is known to be on."""
        if self.is_on(key):
            self.reading.views[PACKED] = Packing(key, self.place_of(key).location)

    def model_name(self, key: str) -> Any:
        """A path whose start is unknown will do, if it ends in a name that the catalogue has."""
        written = self.written(key)
        text = written.text.strip("'\"") if isinstance(written, Unsettled) else str(written)
        is_open = "$" in text or isinstance(written, Unsettled)
        is_named = is_open and has_a_known_name(text, self.file)
        try:
            name = self.get(key, str | None, None, quiet=is_named or self.file.model is not None)
        except Unknown:
            return text if is_named else None
        command = self.launch.command
        if name and command and command.folder:
            inside = os.path.join(command.folder, name)
            if self.file.loader.is_folder(inside):
                return inside
        return name

    def read_view(self, kind: type[View], **facts: Any) -> None:
        """Give the trainer's rules their view: the `facts`, and each `setting` that can be read."""
        keys = kind(facts)
        values, locations = dict(facts), {}
        for name, declared in vars(kind).items():
            if isinstance(declared, Setting) and (key := keys.key(name)):
                annotation = kind.__annotations__[name]
                with contextlib.suppress(Unknown):
                    values[name] = self.get(key, annotation, declared.default, quiet=True)
                locations[name] = self.place_of(key).location
        self.reading.views[kind.scope] = kind(values, locations)

    def strays(self, section: str, read: Collection[str] = ()) -> Iterator[tuple[Path, str]]:
        """The keys of a section that name a field, though it is not `read` there, with the field.

        A near miss of a name that is read there is reported.
        """
        path = self.tree.origin(path_of(section))
        entries = self.tree.at(path)
        if not isinstance(entries, dict):
            return
        for name in list(entries)[: 5 * MOST_FINDINGS]:
            if name in read:
                continue
            field = str(name).rpartition(".")[2]
            if field in FIELDS:
                yield (*path, name), field
            elif read:
                self.report_if_misspelt(name, read, Place(self.tree.written_at((*path, name))))

    def report_if_idle(self, path: Path, field: str, hint: str | None = None) -> None:
        """Report a field that nothing reads at `path`, unless the job has that value anyway."""
        key, written = dotted(path), self.tree.at(path)
        has_dots = "." in str(path[-1])
        value = written if has_dots else self.maybe(key, default=written)
        if value is None or value == self.reading.values.get(field, FIELDS[field].default):
            return
        if value is True and field in ARCHITECTURE and field in self.reading.open:
            return  # such a switch is mostly there to repeat what the model has
        if has_dots:
            hint = "Nest the keys instead of joining them with dots."
        elif hint is None and (proper := self.translate(field, value)):
            hint = f"Move it to {list(proper)[-1]}."
        hint = hint or "Remove it: the trainer has no such setting."
        location = self.tree.written_at(path)
        message = f"{key} has no effect there"
        self.reading.report(MISPLACED_SETTING, message, location, [field], hint)

    def finish(self) -> Reading:
        """Apply the overrides that have no key in the trainer's config, and report idle keys."""
        reading = self.reading
        for field in self.unknown:
            reading.values.pop(field, None)
        for name, value in self.file.overrides.items():
            if not (is_key(name) or (name in FIELDS and self.translate(name, value))):
                reading.override({name: value})
        for path, field in self.idle[:MOST_FINDINGS]:
            self.report_if_idle(path, field)
        return reading


def is_key(name: Any) -> bool:
    return isinstance(name, str) and "." in name.strip(".")


def edited(tree: Tree, edits: Edits) -> Tree:
    tree = Tree.of(tree)
    for key, value in edits.items():
        tree.put(path_of(key), value)
    return tree


def edits_for(file: File, translators: Iterable[Callable[[str, Any], Edits]]) -> Edits:
    """The caller's overrides in the trainer's keys. A field's name goes for every job."""
    edits = {name: value for name, value in file.overrides.items() if is_key(name)}
    for translate in translators:
        for name in file.overrides.keys() & FIELDS.keys():
            edits |= translate(name, file.overrides[name])
    return edits


def find_config(file: File, command: Command, names: Iterable[str]) -> str | None:
    """A file that a command names. Scripts are started from a folder above them, as a rule."""
    script = pathlib.Path(command.location.path if command.location else file.path or "")
    folders = [command.folder or "", *map(str, [*script.parents, *script.absolute().parents])]
    paths = (os.path.normpath(os.path.join(top, name)) for name in names for top in folders)
    return next(filter(file.loader.is_file, paths), None)
