"""The fixes of one checked file: as changes to print, and as edits of its text.

Nothing of `moeconf.fixes` is imported or worked out until it is asked for.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moeconf.diagnostics import Diagnostic, Edit
from moeconf.engine.job import Written
from moeconf.jobs import FileJob
from moeconf.readers.changes import Change, without_repeats
from moeconf.readers.reading import File

if TYPE_CHECKING:
    from moeconf.fixes import NoEdits, Patch, TextEdit
    from moeconf.fixes.fixer import Fixer


class FileFixes:
    def __init__(
        self,
        file: File | None = None,
        jobs: Sequence[FileJob] = (),
        cls: Any = None,
        ignore: frozenset[str] = frozenset(),
    ) -> None:
        """A file that could not be read has no jobs."""
        self._file, self._jobs, self._cls, self._ignore = file, list(jobs), cls, ignore
        self.jobs_of: Mapping[Diagnostic, Sequence[str | None]] = {}
        """The jobs that each finding is about. `Diagnostic.job` names only the first."""

    @property
    def has_place(self) -> bool:
        """False for a file in which no setting of a job can stand, such as a config.json."""
        return all(job.write for job in self._jobs)

    def changes(self, edit: Edit, job: str | None) -> list[Change]:
        """What gives a job these values, in the terms of its file."""
        index = self._index(job)
        if self._jobs[index].has_text:
            return self._fixer.needed(index, edit)
        return self._jobs[index].changes(edit)

    def changes_for(self, found: Diagnostic) -> list[Change]:
        """What a finding's fix asks of the user."""
        edits = self._edits_for([found]).items()
        return without_repeats(change for job, edit in edits for change in self.changes(edit, job))

    def patch(self, edits: Mapping[str | None, Edit]) -> "Patch | NoEdits":
        """The text edits that give jobs, by their names, these values, or why there are none.

        Only the file that was checked is edited. Its other launches stay as they are.
        """
        from moeconf.fixes import NoEdits, Obstacle

        if not self._jobs:
            return NoEdits(Obstacle.NO_TEXT)
        return self._fixer.patch({self._index(job): edit for job, edit in edits.items()})

    def patch_for(self, findings: Iterable[Diagnostic]) -> "Patch | NoEdits":
        """One patch for the fixes of all these findings. Their own edits might overlap."""
        return self.patch(self._edits_for(findings))

    def edits_for(self, found: Diagnostic) -> "Sequence[TextEdit]":
        """The edits of one finding's fix. There are none without a fix, or if it has no patch."""
        if not found.fix:
            return ()
        from moeconf.fixes import Patch

        patch = self.patch_for([found])
        return patch.edits if isinstance(patch, Patch) else ()

    def written(self, index: int, edit: Edit) -> Written:
        return self._fixer.written(index, edit)

    def _edits_for(self, findings: Iterable[Diagnostic]) -> dict[str | None, Edit]:
        edits: dict[str | None, Edit] = {}
        for found in findings:
            for job in self.jobs_of.get(found, [found.job]) if found.fix else ():
                edits[job] = {**edits.get(job, {}), **(found.fix or {})}
        return edits

    def _index(self, job: str | None) -> int:
        names = [each.name for each in self._jobs]
        if job not in names and job is not None:
            raise ValueError(f"the file has no job {job!r}")
        return names.index(job) if job in names else 0

    @functools.cached_property
    def _fixer(self) -> "Fixer":
        from moeconf.fixes.fixer import Fixer

        assert self._file
        return Fixer(self._file, self._cls, self._ignore, self._jobs)
