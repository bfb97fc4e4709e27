"""The results of the open documents: when to renew them, and what to publish of them.

All checking happens on one thread beside the event loop, so that messages keep being answered.
That thread alone changes the working directory, and touches a `Checked`.
"""

import asyncio
import os
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from moeconf.jobs.foreign import mentions_megatron
from moeconf.lsp import Examine
from moeconf.lsp.glossary import Glossary
from moeconf.lsp.positions import Lines
from moeconf.lsp.results import Mark, OpenDocument, Result, caveat, result_of

Returned = TypeVar("Returned")

PAUSE = 0.2
"""The seconds without a keystroke after which a check starts."""


class Session:
    def __init__(self, server: LanguageServer, examine: Examine) -> None:
        self._server, self._examine = server, examine
        self._documents: dict[str, OpenDocument] = {}
        """By their URIs, the one that was edited last at the end."""
        self._results: dict[str, Result] = {}
        self._outdated: set[str] = set()
        """The documents for which something has changed that their results do not record."""
        self._published: dict[str, list[types.Diagnostic]] = {}
        self._worker, self._checking = ThreadPoolExecutor(1), asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def document(self, uri: str) -> OpenDocument | None:
        return self._documents.get(uri)

    def edited(self, uri: str) -> None:
        """A document was opened or changed. One that is no file, as in a diff, is left alone."""
        if not (path := to_fs_path(uri)):
            return
        held = self._server.workspace.get_text_document(uri)
        self._documents.pop(uri, None)
        self._documents[uri] = OpenDocument(
            uri, path, os.path.realpath(path), held.source, held.version, self._folder_of(path)
        )
        self._outdate_for_project(path)
        self._schedule()

    def closed(self, uri: str) -> None:
        if document := self._documents.pop(uri, None):
            self._results.pop(uri, None)
            self._outdate_for_project(document.path)
            self._publish()
            self._schedule()

    def changed_on_disk(self, uris: Iterable[str], may_be_new: bool) -> None:
        """Any check may have looked for a file that is new."""
        for path in filter(None, map(to_fs_path, uris)):
            self._outdate_for_project(path)
            real_path = os.path.realpath(path)
            for uri, result in self._results.items():
                if may_be_new or real_path in result.read:
                    self._outdated.add(uri)
        self._schedule()

    async def marks_in(self, uri: str) -> list[tuple[Result, Mark]]:
        """For the document's present text, each with the result that it is of."""
        document = self._documents[uri]
        readers = [each.document.uri for each in self._readers_of(document)]
        for each in (uri, *readers):
            await self.result(each)
        return [(result, mark) for result, mark in self._marks() if mark.uri == uri]

    async def glossary(self, uri: str) -> Glossary | None:
        """That of the last check will do, so that completion need not wait for the next."""
        if uri not in self._results or not (self._glossary(uri) or self._is_unrelated(uri)):
            await self.result(uri)
        return self._glossary(uri)

    async def result(self, uri: str) -> Result | None:
        """That of the present text. None if the document was closed or changed meanwhile."""
        if self._needs_check(uri):
            # A request may be cancelled, and its check is of use all the same.
            await asyncio.shield(self._start(self._renew(uri)))
        return None if self._needs_check(uri) else self._results.get(uri)

    async def work(self, function: Callable[..., Returned], *arguments: Any) -> Returned:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)

    def _glossary(self, uri: str) -> Glossary | None:
        """A sourced file or a parent has that of the job which it is a part of."""
        if (result := self._results.get(uri)) is None:
            return None
        own = result.glossary
        if own and not (own.is_guessed or result.may_be_a_part):
            return own
        return next((each.glossary for each in self._readers_of(result.document)), own)

    def _is_unrelated(self, uri: str) -> bool:
        return not mentions_megatron(self._documents[uri].text)

    def _readers_of(self, document: OpenDocument) -> list[Result]:
        """The jobs that it is a part of."""
        jobs = (result for result in self._results.values() if result.checks)
        return [result for result in jobs if document.real_path in result.read]

    def _folder_of(self, path: str) -> str:
        """The innermost folder of the workspace that holds the file, or else the file's own."""
        workspace = self._server.workspace
        roots = [
            workspace.root_path,
            *(to_fs_path(each.uri) for each in workspace.folders.values()),
        ]
        around = [root for root in roots if root and path.startswith(os.path.join(root, ""))]
        folders = [*sorted(around, key=len, reverse=True), os.path.dirname(path)]
        return next(filter(os.path.isdir, folders), os.path.abspath(os.sep))

    def _outdate_for_project(self, path: str) -> None:
        if os.path.basename(path) in ("moeconf.toml", "pyproject.toml"):
            self._outdated.update(self._documents)

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(PAUSE, self._pause_has_passed)

    def _pause_has_passed(self) -> None:
        self._timer = None
        self._start(self._renew_all())

    def _start(self, coroutine: Any) -> "asyncio.Task[None]":
        """The loop keeps only weak references to its tasks."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _renew_all(self) -> None:
        for uri in reversed(list(self._documents)):
            if self._timer:  # typing has resumed
                return
            await self._renew(uri)

    async def _renew(self, uri: str) -> None:
        async with self._checking:
            if not self._needs_check(uri):
                return
            self._outdated.discard(uri)
            document, codec = self._documents[uri], self._server.workspace.position_codec
            try:
                result = await self.work(
                    result_of, document, self._by_real_path(), self._examine, codec
                )
            except Exception as error:
                result = self._failed(document, error)
            if uri in self._documents:
                self._results[uri] = _with_glossary_kept(result, self._results.get(uri))
                self._publish(checked=uri)

    def _failed(self, document: OpenDocument, error: Exception) -> Result:
        """Old findings must not stay, and silence would read as a pass."""
        trace = "".join(traceback.format_exception(error))
        self._server.window_log_message(types.LogMessageParams(types.MessageType.Error, trace))
        if not mentions_megatron(document.text):
            return Result(document)
        start = Lines(document.text, self._server.workspace.position_codec).whole_line(0)
        message = f"nothing was checked, since moeconf failed with {type(error).__name__}"
        hint = "The server's log has the traceback."
        return Result(
            document, [Mark(document.uri, caveat(start, "failed", f"{message}\nhint: {hint}"))]
        )

    def _by_real_path(self) -> dict[str, OpenDocument]:
        return {each.real_path: each for each in self._documents.values()}

    def _needs_check(self, uri: str) -> bool:
        if uri not in self._documents:
            return False
        result = self._results.get(uri)
        return result is None or uri in self._outdated or not self._fits_the_texts(result)

    def _fits_the_texts(self, result: Result) -> bool:
        texts = {path: each.text for path, each in self._by_real_path().items()}
        is_same = result.document == self._documents[result.document.uri]
        return is_same and all(texts.get(path) == text for path, text in result.read.items())

    def _marks(self) -> list[tuple[Result, Mark]]:
        """Those of the results that fit the present texts."""
        return [
            (result, mark)
            for result in self._results.values()
            if self._fits_the_texts(result)
            and not (result.may_be_a_part and self._readers_of(result.document))
            for mark in result.marks
        ]

    def _publish(self, checked: str | None = None) -> None:
        """What has changed, and in any case the document that was just checked.

        A document that awaits its check keeps its underlines, which the editor moves with the text.
        """
        wanted: dict[str, list[types.Diagnostic]] = {uri: [] for uri in self._published}
        if checked:
            wanted[checked] = []
        for _, mark in self._marks():
            wanted.setdefault(mark.uri, []).append(mark.diagnostic)
        # Two spellings of a URI may be one file to the editor, so those to clear go first.
        for uri, diagnostics in sorted(wanted.items(), key=lambda pair: bool(pair[1])):
            is_as_before = diagnostics == self._published.get(uri, [])
            if self._needs_check(uri) or (is_as_before and uri != checked):
                continue
            document = self._documents.get(uri)
            self._server.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(uri, diagnostics, document and document.version)
            )
            self._published[uri] = diagnostics
        self._published = {uri: shown for uri, shown in self._published.items() if shown}


def _with_glossary_kept(result: Result, earlier: Result | None) -> Result:
    """Half-typed text often holds no job, and that is when completion is wanted."""
    kept = earlier.glossary if earlier else None
    if kept and (result.glossary is None or (result.glossary.is_guessed and not kept.is_guessed)):
        return result._replace(glossary=kept)
    return result
