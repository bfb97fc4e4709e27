"""The handlers of the protocol's messages."""

import operator
import os
import sys
from collections.abc import Sequence
from typing import BinaryIO

from lsprotocol import types
from pygls.lsp.server import LanguageServer

import moeconf
from moeconf.lsp import Examine
from moeconf.lsp.actions import FIX_ALL, Actions
from moeconf.lsp.assistance import Assistance
from moeconf.lsp.session import Session

_WATCHED = "**/*.{sh,bash,slurm,sbatch,yaml,yml,json,toml}"
_QUICK_FIX = types.CodeActionKind.QuickFix.value


def serve(examine: Examine) -> int:
    """Until the editor ends the session. Returns the exit status that the protocol asks for."""
    # pygls applies partial changes by Python's idea of a line, which a form feed ends too.
    server = LanguageServer("moeconf", moeconf.__version__, types.TextDocumentSyncKind.Full)
    session = Session(server, examine)
    _follow_documents(server, session)
    _offer_fixes(server, session)
    _assist(server, session)
    shutdowns: list[None] = []

    @server.feature(types.SHUTDOWN)
    def shutdown(params: None) -> None:
        shutdowns.append(params)

    server.start_io(*_private_streams())
    return 0 if shutdowns else 1


def _private_streams() -> tuple[BinaryIO, BinaryIO]:
    """Take standard input and output away from checks: a comment may say `--model -`."""
    reading, writing = sys.stdin.fileno(), sys.stdout.fileno()
    streams = os.fdopen(os.dup(reading), "rb"), os.fdopen(os.dup(writing), "wb")
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), reading)
        os.dup2(nothing.fileno(), writing)
    return streams


def _follow_documents(server: LanguageServer, session: Session) -> None:
    @server.feature(types.INITIALIZED)
    def initialized(params: types.InitializedParams) -> None:
        if _can(server, "workspace.did_change_watched_files.dynamic_registration"):
            options = types.DidChangeWatchedFilesRegistrationOptions(
                [types.FileSystemWatcher(_WATCHED)]
            )
            watch = types.Registration("files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
            server.client_register_capability(types.RegistrationParams([watch]))

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def did_open(params: types.DidOpenTextDocumentParams) -> None:
        session.edited(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def did_change(params: types.DidChangeTextDocumentParams) -> None:
        session.edited(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def did_close(params: types.DidCloseTextDocumentParams) -> None:
        session.closed(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def did_save(params: types.DidSaveTextDocumentParams) -> None:
        session.changed_on_disk([params.text_document.uri], may_be_new=True)

    @server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
    def did_change_files(params: types.DidChangeWatchedFilesParams) -> None:
        is_new = any(change.type == types.FileChangeType.Created for change in params.changes)
        session.changed_on_disk([change.uri for change in params.changes], may_be_new=is_new)


def _offer_fixes(server: LanguageServer, session: Session) -> None:
    @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([_QUICK_FIX, FIX_ALL]))
    async def code_action(params: types.CodeActionParams) -> list[types.CodeAction]:
        uri, only = params.text_document.uri, params.context.only
        if session.document(uri) is None:
            return []
        codec = server.workspace.position_codec
        takes_versions = _can(server, "workspace.workspace_edit.document_changes")
        offered = []
        if not only or _includes(only, _QUICK_FIX):
            for result, mark in await session.marks_in(uri):
                if (
                    mark.found
                    and mark.found.fix
                    and _share_a_line(mark.diagnostic.range, params.range)
                ):
                    actions = Actions(result, codec, takes_versions)
                    offered += await session.work(actions.quick_fix, mark)
        if only and _includes(only, FIX_ALL) and (own := await session.result(uri)) and own.checks:
            offered += await session.work(Actions(own, codec, takes_versions).fix_all)
        return offered


def _assist(server: LanguageServer, session: Session) -> None:
    async def assistance_for(uri: str) -> Assistance | None:
        document = session.document(uri)
        if document is None or (glossary := await session.glossary(uri)) is None:
            return None
        return Assistance(document, glossary, server.workspace.position_codec)

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    async def hover(params: types.HoverParams) -> types.Hover | None:
        assistance = await assistance_for(params.text_document.uri)
        return assistance.hover(params.position) if assistance else None

    @server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(["-", ".", "=", " "]))
    async def completion(params: types.CompletionParams) -> types.CompletionList:
        assistance = await assistance_for(params.text_document.uri)
        is_after_a_space = bool(params.context and params.context.trigger_character == " ")
        items = assistance.completions(params.position, is_after_a_space) if assistance else []
        return types.CompletionList(is_incomplete=False, items=items)


def _can(server: LanguageServer, capability: str) -> bool:
    try:
        return bool(operator.attrgetter(capability)(server.client_capabilities))
    except AttributeError:  # a section that the client left out is None
        return False


def _includes(kinds: Sequence[str], kind: str) -> bool:
    """A kind includes those below it: `source` has `source.fixAll`."""
    return any(f"{kind}.".startswith(asked + ".") for asked in kinds)


def _share_a_line(one: types.Range, other: types.Range) -> bool:
    return one.start.line <= other.end.line and other.start.line <= one.end.line
