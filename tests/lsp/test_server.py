"""The command, and a server whose checks are slow or fail."""

import asyncio
import subprocess
import sys

import pytest
import pytest_lsp
from lsprotocol import types

from moeconf.cli import main
from moeconf.config.versions import MINORS
from moeconf.lsp.meanings import MEANINGS
from moeconf.releases import release
from tests.lsp.editor import PATIENCE, SCRIPT, Editor

UNRELIABLE = """
import os, sys, time
from moeconf.cli.lsp import examine
from moeconf.lsp.server import serve

def unreliable(path, texts):
    text = texts[os.path.realpath(path)]
    if "# fail" in text:
        raise KeyError("a bug")
    if "# hold" in text:
        open(path + ".started", "w").close()
        while not os.path.exists(path + ".go"):
            time.sleep(0.01)
    return examine(path, texts)

sys.exit(serve(unreliable))
"""
FAULTY = SCRIPT.replace("TP=2", "TP=3")


@pytest_lsp.fixture(
    scope="session", config=pytest_lsp.ClientServerConfig([sys.executable, "-c", UNRELIABLE])
)
async def unreliable(lsp_client: pytest_lsp.LanguageClient):
    await lsp_client.initialize_session(types.InitializeParams(types.ClientCapabilities()))
    yield
    await lsp_client.shutdown_session()


@pytest.mark.asyncio(loop_scope="session")
async def test_a_running_check_blocks_nothing_and_its_outdated_findings_are_dropped(
    unreliable, tmp_path
):
    editor = Editor(unreliable, tmp_path)
    await editor.check("job.sh", SCRIPT)
    editor.type("job.sh", FAULTY + "# hold")
    try:
        async with asyncio.timeout(PATIENCE):
            while not (tmp_path / "job.sh.started").exists():
                await asyncio.sleep(0.01)
            assert "Megatron 0.20" in await editor.hover("job.sh", SCRIPT.replace("--lr", "--l|r"))
    finally:
        (tmp_path / "job.sh.go").touch()
    assert await editor.shown("job.sh") == []


@pytest.mark.asyncio(loop_scope="session")
async def test_a_check_that_fails_does_not_look_like_a_pass(unreliable, tmp_path):
    editor = Editor(unreliable, tmp_path)
    [note] = await editor.check("job.sh", FAULTY + "# fail")
    assert note.message.startswith("nothing was checked, since moeconf failed with KeyError")
    assert "Traceback" in unreliable.log_messages[-1].message

    [found] = await editor.check("job.sh", FAULTY)
    [action] = await editor.actions("job.sh", found.range)
    [edit] = action.edit.changes[editor.uri("job.sh")]  # this client knows no versions
    assert edit.new_text == "4"


def test_without_pygls(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pygls", None)
    assert main(["lsp"]) == 1
    assert "pip install 'moeconf[lsp]'" in capsys.readouterr().err


def test_no_other_command_needs_pygls():
    script = (
        "import sys; from moeconf.cli import build_parser; build_parser();"
        "sys.exit('pygls' in sys.modules or 'lsprotocol' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_each_meaning_is_of_a_flag():
    dests = {flag.dest for minor in MINORS for flag in release(minor).flags.flags.values()}
    assert MEANINGS.keys() - dests == set()
