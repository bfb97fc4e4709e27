"""The check of one document, as diagnostics in that document and in the files that it reads."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lsprotocol import types
from pygls.uris import from_fs_path
from pygls.workspace import PositionCodec

from moeconf.checking import Checked
from moeconf.diagnostics import Diagnostic
from moeconf.lsp import Examination, Examine
from moeconf.lsp.glossary import Glossary, glossary_of
from moeconf.lsp.positions import BYTE_ORDER_MARK, Lines

SOURCE = "moeconf"
_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
}


class OpenDocument(NamedTuple):
    uri: str
    path: str
    real_path: str
    text: str
    version: int | None
    folder: str
    """The working directory of its check."""


class Mark(NamedTuple):
    """One underline."""

    uri: str
    diagnostic: types.Diagnostic
    checked: Checked | None = None
    found: Diagnostic | None = None
    """None for a caveat."""


class Result(NamedTuple):
    document: OpenDocument
    marks: Sequence[Mark] = ()
    checks: Sequence[Checked] = ()
    read: Mapping[str, str | None] = {}
    """The other files that the check read, by their real paths, with the text of the open ones."""
    may_be_a_part: bool = False
    glossary: Glossary | None = None


def result_of(
    document: OpenDocument,
    documents: Mapping[str, OpenDocument],
    examine: Examine,
    codec: PositionCodec,
) -> Result:
    """`documents` are all that are open, by their real paths."""
    documents = {**documents, document.real_path: document}
    texts = {path: each.text.removeprefix(BYTE_ORDER_MARK) for path, each in documents.items()}
    with contextlib.chdir(document.folder):
        examination = examine(document.path, texts)
        checks = [verdict.checked for verdict in examination.verdicts]
        paths = set(map(os.path.realpath, examination.read)) - {document.real_path}
        return Result(
            document,
            list(_Marker(document, documents, codec).marks(examination)),
            checks,
            {path: documents[path].text if path in documents else None for path in paths},
            examination.may_be_a_part,
            glossary_of(checks[0]) if checks else None,
        )


def caveat(range: types.Range, code: str, message: str) -> types.Diagnostic:
    return types.Diagnostic(
        range, message, types.DiagnosticSeverity.Information, code, source=SOURCE
    )


class _Marker:
    def __init__(
        self, document: OpenDocument, documents: Mapping[str, OpenDocument], codec: PositionCodec
    ) -> None:
        self._document, self._documents, self._codec = document, documents, codec
        self._lines = Lines(document.text, codec)

    def marks(self, examination: Examination) -> Iterator[Mark]:
        """A finding that several releases share stands once."""
        verdicts, seen = examination.verdicts, set[Diagnostic]()
        for checked, findings, _ in verdicts:
            for found, text in findings.items():
                if found in seen:
                    continue
                seen.add(found)
                releases = [each.checked.megatron for each in verdicts if found in each.findings]
                if len(releases) < len(verdicts):
                    text = f"on Megatron {', '.join(releases)}: {text}"
                yield from self._marks_of(found, text, checked)
        for code, text in dict.fromkeys(pair for each in verdicts for pair in each.caveats.items()):
            yield Mark(self._document.uri, caveat(self._launch(verdicts[0].checked), code, text))

    def _marks_of(self, found: Diagnostic, text: str, checked: Checked) -> Iterator[Mark]:
        """One in another file stands there, and also where this document brings that file in."""

        def mark(at: types.Location, message: str, see: types.Location | None = None) -> Mark:
            related = [types.DiagnosticRelatedInformation(see, found.code)] if see else None
            severity = _SEVERITIES[found.severity]
            shown = types.Diagnostic(
                at.range, message, severity, found.code, source=SOURCE, related_information=related
            )
            return Mark(at.uri, shown, checked, found)

        uri, start = self._document.uri, found.location
        if start is None:
            yield mark(types.Location(uri, self._launch(checked)), text)
        elif os.path.realpath(start.path) == self._document.real_path:
            yield mark(types.Location(uri, self._lines.of_finding(start)), text)
        else:
            here = types.Location(uri, self._mention_of(start.path) or self._launch(checked))
            there = self._in_another_file(found, checked)
            yield mark(here, f"{os.path.basename(start.path)}:{start.line}: {text}", see=there)
            if there:
                name = os.path.basename(self._document.path)
                yield mark(there, f"as part of {name}: {text}", see=here)

    def _in_another_file(self, found: Diagnostic, checked: Checked) -> types.Location | None:
        """None for a file that only comes to be when the script runs."""
        assert found.location
        path = found.location.path
        if document := self._documents.get(os.path.realpath(path)):
            uri, text = document.uri, document.text
        elif path in checked.sources and os.path.isfile(path):
            uri, text = str(from_fs_path(os.path.abspath(path))), checked.sources[path].text
        else:
            return None
        return types.Location(uri, Lines(text, self._codec).of_finding(found.location))

    def _mention_of(self, path: str) -> types.Range | None:
        """A `defaults:` list names a file without its suffix."""
        name = os.path.basename(path)
        for wanted in (name, os.path.splitext(name)[0]):
            mention = re.compile(rf"[^#]*?(?<![\w.-]){re.escape(wanted)}(?![\w.:-])")
            for number, line in enumerate(self._lines.lines):
                if mention.match(line):
                    return self._lines.whole_line(number)
        return None

    def _launch(self, checked: Checked) -> types.Range:
        """Where to show what is about the whole job: at its command, or else its first setting."""
        for job in checked.jobs:
            start = job.launch.started.command.location if job.launch else None
            is_here = start and os.path.realpath(start.path) == self._document.real_path
            if start and is_here and start.line <= len(self._lines.lines):
                return self._lines.whole_line(start.line - 1)
        lines = enumerate(self._lines.lines)
        return self._lines.whole_line(next((n for n, x in lines if re.match(r"\s*[^\s#]", x)), 0))
