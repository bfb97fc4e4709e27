import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

from moeconf.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def files(self):
        return {entry["path"]: entry for entry in json.loads(self.out)["files"]}


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Writes some files into an empty folder, and runs a command line there."""
    monkeypatch.chdir(tmp_path)

    def cli(command, files=None):
        for name, content in (files or {}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            status = main(shlex.split(command))
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capsys.readouterr())

    return cli
