"""The pages of the manual, and the command line run in this process."""

import contextlib
import io
from pathlib import Path

import pytest

from moeconf.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def each_page(but=()):
    pages = [page for page in PAGES if page.name not in but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def moeconf(arguments, output_file=None):
    """What a terminal would show, with standard output redirected if a file is named."""
    terminal = io.StringIO()
    output = io.StringIO() if output_file else terminal
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(terminal):
        status = main(arguments)
    if output_file:
        Path(output_file).write_text(output.getvalue(), "utf-8")
    return status, terminal.getvalue()
