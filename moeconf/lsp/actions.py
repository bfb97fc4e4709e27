"""The fixes of a check's findings, as code actions. They edit only the checked document."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator

from lsprotocol import types
from pygls.workspace import PositionCodec

from moeconf.checking import Checked
from moeconf.checking.hazards import hazards_of_fix
from moeconf.checking.repair import reasons_against, repair
from moeconf.config.plain import shorten
from moeconf.diagnostics import Diagnostic
from moeconf.fixes import Obstacle, Patch
from moeconf.lsp.positions import Lines
from moeconf.lsp.results import Mark, Result
from moeconf.readers.spelling import spelt

FIX_ALL = "source.fixAll.moeconf"


class Actions:
    def __init__(self, result: Result, codec: PositionCodec, takes_versions: bool) -> None:
        """With `takes_versions`, the editor refuses an edit of text that has changed since."""
        self._document, self._checks = result.document, result.checks
        self._lines, self._takes_versions = Lines(result.document.text, codec), takes_versions

    def quick_fix(self, mark: Mark) -> list[types.CodeAction]:
        """Empty if no edit of the text was seen to make the fix."""
        with contextlib.chdir(self._document.folder):
            action = self._quick_fix(mark)
        return [action] if action else []

    def fix_all(self) -> list[types.CodeAction]:
        """What `validate --fix` would do."""
        with contextlib.chdir(self._document.folder):
            repaired = repair(*self._checks)
        if not repaired.applied:
            return []
        edit = self._edit(list(self._differences(repaired.before, repaired.after)))
        return [types.CodeAction("Apply all of moeconf's safe fixes", FIX_ALL, edit=edit)]

    def _quick_fix(self, mark: Mark) -> types.CodeAction | None:
        checked, found = mark.checked, mark.found
        assert checked
        assert found
        patch = checked.fixes.patch_for([found])
        if not isinstance(patch, Patch) or not patch.edits:
            return None
        changes = ", ".join(map(spelt, checked.fixes.changes_for(found)))
        title = f"Fix {found.code}: {shorten(changes, 160)}"
        if mark.uri != self._document.uri:
            title += f" in {os.path.basename(self._document.path)}"
        if reasons := self._reasons_against(checked, found, patch):
            title += f" (but {'; '.join(reasons)})"
        edits = [types.TextEdit(self._lines.of_edit(e.start, e.end), e.text) for e in patch.edits]
        return types.CodeAction(
            title,
            types.CodeActionKind.QuickFix,
            diagnostics=[mark.diagnostic],
            is_preferred=found.severity == "error" and not reasons,
            edit=self._edit(edits),
        )

    def _reasons_against(self, checked: Checked, found: Diagnostic, patch: Patch) -> list[str]:
        if found.severity == "warning":
            return list(map(str, hazards_of_fix(checked, found, patch)))
        reasons = reasons_against(checked, found, self._checks)
        return [each.value if isinstance(each, Obstacle) else str(each) for each in reasons]

    def _differences(self, before: str, after: str) -> Iterator[types.TextEdit]:
        """Lines that stay are left alone, so that the cursor and the editor's marks stay too."""
        old, new = (re.split(r"(?<=\n)|(?<=\r)(?!\n)", text) for text in (before, after))
        steps = difflib.SequenceMatcher(None, old, new).get_opcodes()
        for kind, start, end, new_start, new_end in steps:
            if kind != "equal":
                span = types.Range(self._lines.position(start, 0), self._lines.position(end, 0))
                yield types.TextEdit(span, "".join(new[new_start:new_end]))

    def _edit(self, edits: list[types.TextEdit]) -> types.WorkspaceEdit:
        uri, version = self._document.uri, self._document.version
        if not self._takes_versions:
            return types.WorkspaceEdit(changes={uri: edits})
        document = types.OptionalVersionedTextDocumentIdentifier(uri=uri, version=version)
        return types.WorkspaceEdit(document_changes=[types.TextDocumentEdit(document, edits)])
