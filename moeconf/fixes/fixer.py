"""Write new values into a file's text, read the result, and compare it with what was asked for."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from moeconf.diagnostics import Edit, Location
from moeconf.engine import Target, evaluate
from moeconf.engine.job import Written
from moeconf.fixes.documents import DocumentEditor, KeyChange, differences, keys_of, sections_of
from moeconf.fixes.launches import Rewording, reworded, rewordings
from moeconf.fixes.patch import Blocked, NoEdits, Obstacle, Patch, patch_of
from moeconf.fixes.splices import Splice, in_order, spliced
from moeconf.jobs import FileJob, read_jobs
from moeconf.jobs.opening import editable_source, with_text
from moeconf.readers.changes import Change, RemoveKey, SetEntry, SetKey, SetOption, without_repeats
from moeconf.readers.reading import File
from moeconf.releases import release, stated_version
from moeconf.rules.command_line.parser import REPEATED_FLAG
from moeconf.syntax.limits import Refusal

if TYPE_CHECKING:
    from moeconf.syntax.shell.results import Script

Edits = Mapping[int, Edit]
"""An edit for each of some jobs, by their positions in the file."""
_Changes = Mapping[int, Sequence[Change]]
_UNSET_MEANS = {"cp_comm_type": "p2p", "dsa_indexer_loss_coeff": 0.0}
"""Where a command line has a default in place of a null, and Megatron does the same for both."""


class _Verdict(NamedTuple):
    values: Mapping[str, Any]
    errors: Counter[str]
    warnings: Counter[str]
    gaps: int


class Fixer:
    """For one check of one file."""

    def __init__(self, file: File, cls: Any, ignore: frozenset[str], jobs: list[FileJob]) -> None:
        self.file, self.cls, self.ignore, self.jobs = file, cls, ignore, jobs
        self.source = editable_source(file)
        self._asked: dict[str, tuple[list[FileJob], dict[int, _Verdict]]] = {}
        self._trials: dict[tuple[int, str], tuple[Written, list[Change]]] = {}
        self._last: tuple[list[Splice], File] = [], file

    def written(self, index: int, edit: Edit) -> Written:
        """Whether a job gets the edit's values from the changes that would be printed."""
        return self._tried(index, edit)[0]

    def needed(self, index: int, edit: Edit) -> list[Change]:
        """Those changes."""
        changes = self.jobs[index].changes(edit)
        if len(self.jobs) > 1 or any(map(_is_unplaced, changes)):
            return self._tried(index, edit)[1]
        return changes

    def _tried(self, index: int, edit: Edit) -> tuple[Written, list[Change]]:
        if (key := (index, repr(edit))) not in self._trials:
            self._trials[key] = self._try({index: edit})
        return self._trials[key]

    def _try(self, edits: Edits) -> tuple[Written, list[Change]]:
        ways = list(self._ways(edits))
        try:
            # A value that has no place may follow from those that have.
            for changes in map(_placed, ways):
                if self._gives(changes, edits):
                    return Written.WHOLLY, _listed(changes)
            for changes in ways:
                if _needs_options(changes) and self._gives(changes, edits):
                    return Written.WITH_OPTIONS, _listed(changes)
        except Blocked:  # it belongs in text that is not ours to edit, so nothing speaks against it
            written = Written.WITH_OPTIONS if _needs_options(ways[0]) else Written.WHOLLY
            return written, _listed(ways[0])
        return Written.WRONGLY, _listed(ways[0])

    def _ways(self, edits: Edits) -> Iterator[_Changes]:
        """The changes for these jobs alone, and then for all jobs of their launches.

        An override goes for all, and a trainer may want a reference model laid out as its actor is.
        """
        yield {index: self.jobs[index].changes(edit) for index, edit in edits.items()}
        near = [index for index in range(len(self.jobs)) if self._shared(index, edits)]
        if set(near) - edits.keys():
            yield {index: self.jobs[index].changes(self._shared(index, edits)) for index in near}

    def patch(self, edits: Edits) -> Patch | NoEdits:
        try:
            return self._patch(edits)
        except Blocked as blocked:
            return NoEdits(blocked.obstacle)

    def _patch(self, edits: Edits) -> Patch:
        if self.source is None or self.file.path is None:
            raise Blocked(Obstacle.NO_TEXT)
        if not all(job.write for job in self.jobs):
            raise Blocked(Obstacle.NO_PLACE)
        stored, obstacle = self.file.loader.stored[self.source.path], Obstacle.NOT_VERIFIED
        for changes in self._ways(edits):
            if _needs_options(changes):
                obstacle, changes = Obstacle.NO_PLACE, _placed(changes)
            if any(isinstance(change, SetOption) for change in _listed(changes)):
                raise Blocked(Obstacle.GIVEN_AS_OPTION)
            for splices in self._candidates(changes):
                if self._agrees(self._with(splices), edits):
                    return patch_of(self.source, stored, splices)
        raise Blocked(obstacle)

    def _gives(self, changes: _Changes, edits: Edits) -> bool:
        """A launch is read with other words, which spares finding them in the script."""
        options = {c.field: c.value for c in _listed(changes) if isinstance(c, SetOption)}
        in_the_file = {
            index: [change for change in each if not isinstance(change, SetOption)]
            for index, each in changes.items()
        }
        return any(
            self._agrees(file._replace(overrides={**file.overrides, **options}), edits)
            for file in self._stand_ins(in_the_file)
        )

    def _stand_ins(self, changes: _Changes) -> Iterator[File]:
        if not any(changes.values()):
            yield self.file
        elif self.jobs[0].launch is None:
            yield from map(self._with, self._in_document(changes, anywhere=True))
        else:
            started = self.jobs[0].launch.script.started
            top = Location(self.file.path or "", 1, 1)
            words = {
                position: reworded(started[position].command.words, wanted, top)
                for position, wanted in self._rewordings(changes).items()
            }
            yield self.file._replace(reworded=words)

    def _candidates(self, changes: _Changes) -> Iterator[list[Splice]]:
        assert self.source
        if not any(changes.values()):
            yield []
        elif (launch := self.jobs[0].launch) is None:
            yield from self._in_document(changes)
        else:
            from moeconf.fixes.scripts import ScriptEditor

            sources, wanted = self.file.loader.sources, self._rewordings(changes)
            yield ScriptEditor(self.source, sources, launch.script, wanted).splices(self._followed)

    def _rewordings(self, changes: _Changes) -> dict[int, list[Rewording]]:
        """By the positions of launches in the script, those that a loop repeats included."""
        wanted: dict[int, list[Rewording]] = {}
        for index, each in changes.items():
            launch = self.jobs[index].launch
            assert launch
            if any(map(_is_about_keys, each)):  # of a file that the launch names
                raise Blocked(Obstacle.OTHER_FILE)
            for position in launch.positions:
                words = launch.script.started[position].command.words
                known = wanted.setdefault(position, [])
                known += [new for new in rewordings(each, words) if new not in known]
        return wanted

    def _followed(self, splices: list[Splice]) -> "Script | None":
        with contextlib.suppress(Refusal):
            launch = read_jobs(self._with(splices), self.cls)[0].launch
            return launch.script if launch else None
        return None

    def _in_document(self, changes: _Changes, anywhere: bool = False) -> Iterator[list[Splice]]:
        """First with each value in its own place, and then where its reference leads."""
        assert self.source
        key_changes = [c for c in _listed(changes) if isinstance(c, KeyChange)]
        editor = DocumentEditor(self.source.text, variable=self.file.variable)
        paths = [keys_of(change) for change in key_changes]
        if not anywhere and any(map(editor.comes_from_outside, paths)):
            raise Blocked(Obstacle.FROM_OUTSIDE)
        tried: list[list[Splice]] = []
        for follow_references in (False, True):
            try:
                splices = in_order(editor.splices(sections_of(key_changes), follow_references))
            except ValueError:
                continue
            if splices not in tried and self._changes_only(splices, paths + editor.origins()):
                tried.append(splices)
                yield splices
        if not tried:
            raise Blocked(Obstacle.SHARED)

    def _changes_only(self, splices: list[Splice], paths: list[tuple[Any, ...]]) -> bool:
        """An anchor may carry an edit to keys that no reader looks at."""
        changed = differences(self.file.document.root, self._with(splices).document.root)
        return all(
            any(keys[: len(path)] == path[: len(keys)] for path in paths) for keys in changed
        )

    def _with(self, splices: list[Splice]) -> File:
        """The edited file. The last one is kept, with the work that reading it took."""
        assert self.source
        if splices != self._last[0]:
            try:
                self._last = list(splices), with_text(self.file, spliced(self.source.text, splices))
            except (Refusal, ValueError):
                raise Blocked(Obstacle.NOT_VERIFIED) from None
        return self._last[1]

    def _agrees(self, file: File, edits: Edits) -> bool:
        """Whether `file` has the jobs that these edits give as overrides.

        The other jobs of a launch may follow, as a reference model does its actor, but not to a new
        error.
        """
        try:
            jobs = read_jobs(file, self.cls)
            return len(jobs) == len(self.jobs) and all(
                self._job_agrees(self._verdict(jobs[index]), index, edits)
                for index in range(len(jobs))
                if self._shared(index, edits)
            )
        except Refusal:
            return False

    def _shared(self, index: int, edits: Edits) -> Edit:
        """The edits of all jobs of this one's launch, in which its own has the last word."""
        launches = [job.launch and job.launch.positions for job in self.jobs]
        near = [edit for other, edit in edits.items() if launches[other] == launches[index]]
        return {field: new for edit in (*near, edits.get(index, {})) for field, new in edit.items()}

    def _job_agrees(self, found: _Verdict, index: int, edits: Edits) -> bool:
        alone = self._overridden(index, edits.get(index, {}))
        together = self._overridden(index, self._shared(index, edits))
        # A setting that is removed may be left to an unknown word, with all that follows from it.
        stated = {name for name, value in edits.get(index, {}).items() if value}
        wanted = stated & alone.values.keys() if self.jobs[index].job.open else alone.values.keys()
        for name in found.values.keys() | wanted:
            allowed = (alone.values.get(name, ...), together.values.get(name, ...))
            if found.values.get(name, ...) not in allowed:
                return False
        errors = alone.errors | together.errors if index in edits else alone.errors
        warnings = found.warnings.copy()
        del warnings[REPEATED_FLAG.code]  # the price of leaving a shared flag as it is
        return (
            found.errors <= errors
            and warnings <= alone.warnings | together.warnings
            and found.gaps <= max(alone.gaps, together.gaps)
        )

    def _overridden(self, index: int, edit: Edit) -> _Verdict:
        if (key := repr(edit)) not in self._asked:
            file = self.file._replace(overrides={**self.file.overrides, **edit})
            self._asked[key] = (read_jobs(file, self.cls) if edit else self.jobs), {}
        jobs, verdicts = self._asked[key]
        if len(jobs) != len(self.jobs):
            raise Blocked(Obstacle.NOT_VERIFIED)
        if index not in verdicts:
            verdicts[index] = self._verdict(jobs[index])
        return verdicts[index]

    def _verdict(self, read: FileJob) -> _Verdict:
        judged_by = release(stated_version(read.job.values, read.env))
        findings, values, _ = evaluate(read.job, judged_by, Target(read.env, self.ignore))
        codes = {"error": Counter[str](), "warning": Counter[str]()}
        for found in (finding.diagnostic for finding in findings):
            codes[found.severity][found.code] += 1
        values |= {name: same for name, same in _UNSET_MEANS.items() if values.get(name, 0) is None}
        return _Verdict(values, codes["error"], codes["warning"], len(read.gaps))


def _listed(changes: _Changes) -> list[Change]:
    return without_repeats(change for each in changes.values() for change in each)


def _placed(changes: _Changes) -> _Changes:
    return {index: [c for c in each if not _is_unplaced(c)] for index, each in changes.items()}


def _needs_options(changes: _Changes) -> bool:
    return any(map(_is_unplaced, _listed(changes)))


def _is_unplaced(change: Change) -> bool:
    return isinstance(change, SetOption) and not change.is_given


def _is_about_keys(change: Change) -> bool:
    place = change.holder if isinstance(change, SetEntry) else change
    return isinstance(place, SetKey | RemoveKey)
