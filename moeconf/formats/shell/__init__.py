"""Shell scripts and pasted commands, which are read and never run.

script.py follows the text to the programs that it starts, and jobs.py hands each of those to the
reader of its trainer. Neither is imported until a script is met.
"""

from moeconf.formats.commands import Command
from moeconf.formats.document import Document
from moeconf.formats.reading import File, Reading
from moeconf.formats.source import Source


def recognises(document: Document) -> bool:
    return isinstance(document.root, Source)


def read(file: File) -> list[Reading]:
    from moeconf.formats.shell.jobs import read_script

    return read_script(file.document.root, file)


def commands(source: Source, file: File) -> list[Command]:
    """Every program that the script would start, behind its launchers."""
    from moeconf.formats.shell.script import follow

    return [started.command for started in follow(source, file).started]
