import sys

import pytest_asyncio
import pytest_lsp
from lsprotocol import types

from tests.lsp.editor import Editor


@pytest_lsp.fixture(
    scope="session", config=pytest_lsp.ClientServerConfig([sys.executable, "-m", "moeconf", "lsp"])
)
async def client(lsp_client: pytest_lsp.LanguageClient):
    capabilities = pytest_lsp.client_capabilities("visual-studio-code")
    capabilities.workspace.did_change_watched_files = None
    await lsp_client.initialize_session(types.InitializeParams(capabilities))
    yield
    await lsp_client.shutdown_session()


@pytest_asyncio.fixture(loop_scope="session")
async def editor(client, tmp_path):
    folder = tmp_path / "my jobs ü"
    folder.mkdir()
    editor = Editor(client, folder)
    yield editor
    for name in list(editor.texts):
        editor.close(name)
    assert not client.messages
    assert not client.log_messages
