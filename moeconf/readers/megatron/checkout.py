"""The code that a launch runs, where it lies beside the script: a checkout, and the program.

Finding a checkout and its version takes a few look-ups. Source is parsed only once a flag is asked
about, and it is never run.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from moeconf.flags.history import takes
from moeconf.flags.table import Flag
from moeconf.readers.megatron.words import Use, known_words
from moeconf.readers.nearby import folders_above, shown, text_of
from moeconf.readers.reading import File
from moeconf.syntax.commands import Command

if TYPE_CHECKING:
    from moeconf.flags.declarations import ConfigClass, Module

_PARSERS = ("megatron/training/arguments.py", "megatron/arguments.py")
_VERSION_FILE = "megatron/core/package_info.py"
_BEFORE_MEGATRON_CORE = "0.0"
_MOST_PATH_ENTRIES = 8
_MOST_IMPORTS = 200
_MOST_FILES = 24
_MOST_HOPS = 5
"""From the parser to a config class, through re-exports and base classes."""


class Checkout(NamedTuple):
    folder: str
    version: str | None
    """None if it states none."""


class Declaration(NamedTuple):
    flag: Flag
    path: str


class LaunchedCode:
    def __init__(self, file: File, command: Command | None) -> None:
        self._loader, self._script, self._command = file.loader, file.path, command
        self._modules: dict[str, Module] = {}

    @classmethod
    def of(cls, file: File, command: Command | None = None) -> "LaunchedCode":
        key = (__name__, command and (command.program, command.folder, _python_path(command)))
        code: LaunchedCode = file.cache.setdefault(key, cls(file, command))
        return code

    @functools.cached_property
    def checkout(self) -> Checkout | None:
        for folder in self._where_a_checkout_may_be():
            if found := self._checkout_in(folder):
                return found
        return None

    @property
    def runs_the_checkout(self) -> bool:
        """Whether the program is one of those at the checkout's top, and imports it for certain."""
        program, checkout = self._program, self.checkout
        return bool(program and checkout and os.path.dirname(program) == checkout.folder)

    @functools.cached_property
    def declared(self) -> dict[str, list[Declaration]]:
        """The flags of the checkout, and those that the program and its modules add."""
        found: dict[str, list[Declaration]] = {}
        for path, flags in (*self._flags_of_the_checkout(), *self._flags_of_the_program()):
            for name, flag in flags:
                found.setdefault(name, []).append(Declaration(flag, shown(path)))
        return found

    def declaration_taking(self, use: Use) -> Declaration | None:
        declarations = self.declared.get(use.name, ())
        return next((each for each in declarations if takes(each.flag, known_words(use))), None)

    def _where_a_checkout_may_be(self) -> Iterator[str]:
        """In the order in which Python looks, and then around the script."""
        if self._script is None:
            return
        if self._program:
            yield os.path.dirname(self._program)
        yield from self._path_entries
        if self._program:
            yield from folders_above(self._program, self._loader)
        yield from self._above_the_script
        top = self._above_the_script[-1]
        is_a_repository = self._loader.exists(os.path.join(top, ".git"))
        for folder in (self._above_the_script[0], *([top] if is_a_repository else [])):
            names = [name for name in self._loader.names_in(folder) if name.startswith("Megatron")]
            if len(names) == 1:  # of several, there is no telling which is meant
                yield os.path.join(folder, names[0])

    def _checkout_in(self, folder: str) -> Checkout | None:
        if not self._loader.is_folder(os.path.join(folder, "megatron")):
            return None
        info = text_of(os.path.join(folder, _VERSION_FILE), self._loader)
        if version := _version_in(info):
            return Checkout(folder, version)
        newer, older = (self._loader.is_file(os.path.join(folder, path)) for path in _PARSERS)
        if newer or older:
            return Checkout(folder, None if newer else _BEFORE_MEGATRON_CORE)
        return None

    @functools.cached_property
    def _above_the_script(self) -> list[str]:
        return list(folders_above(self._script, self._loader)) if self._script else []

    def _readings_of(self, path: str) -> Iterator[str]:
        """Scripts are started from the working directory, or from a folder above them."""
        if unknown_start := re.match(r".*\$[^/]*/", path):
            path = path[unknown_start.end() :]
        folder = self._command and self._command.folder
        inside = shown(folder) if folder else ""
        for start in ("", *self._above_the_script):
            yield os.path.abspath(os.path.join(start, inside, path))

    @functools.cached_property
    def _path_entries(self) -> list[str]:
        entries = _python_path(self._command).split(":") if self._command else []
        found = (
            next(filter(self._loader.is_folder, self._readings_of(entry)), None)
            for entry in entries[:_MOST_PATH_ENTRIES]
            if entry and "$" not in entry
        )
        return [folder for folder in found if folder]

    @functools.cached_property
    def _program(self) -> str | None:
        name = self._command.program if self._command else ""
        if not name or self._script is None:
            return None
        paths = [name] if name.endswith(".py") else _files_of(name)
        readings = (reading for path in paths for reading in self._readings_of(path))
        return next(filter(self._loader.is_file, readings), None)

    def _module(self, path: str) -> "Module":
        from moeconf.flags.declarations import parse_module

        if path not in self._modules:
            self._modules[path] = parse_module(text_of(path, self._loader))
        return self._modules[path]

    def _flags_of_the_checkout(self) -> Iterator[tuple[str, list[tuple[str, Flag]]]]:
        if self.checkout is None:
            return
        for path in (os.path.join(self.checkout.folder, name) for name in _PARSERS):
            parser = self._module(path)
            yield path, parser.flags
            for name, left_out in list(parser.exposed.items())[:_MOST_FILES]:
                for where, config in self._lineage(name, path, self.checkout, _MOST_HOPS):
                    yield where, config.flags(left_out)

    def _lineage(
        self, name: str, path: str, checkout: Checkout, hops: int
    ) -> Iterator[tuple[str, "ConfigClass"]]:
        """A class that a file defines or imports, and its bases, each with its own file."""
        if hops == 0:
            return
        module = self._module(path)
        if config := module.classes.get(name):
            yield path, config
            for base in config.bases[:2]:
                yield from self._lineage(base, path, checkout, hops - 1)
        elif imported := next((each for each in module.imports if each.endswith(f".{name}")), None):
            package = imported.removesuffix(f".{name}")
            if source := self._file_of_module(package, path, [checkout.folder]):
                yield from self._lineage(name, source, checkout, hops - 1)

    def _flags_of_the_program(self) -> Iterator[tuple[str, list[tuple[str, Flag]]]]:
        """Follow the program's imports, and from there those whose names speak of arguments."""
        if self._program is None:
            return
        roots = [os.path.dirname(self._program), *self._path_entries, *self._above_the_script]
        roots = list(dict.fromkeys(roots))
        paths = [self._program]
        for path in paths:
            module = self._module(path)
            yield path, module.flags
            for name in list(dict.fromkeys(module.imports))[:_MOST_IMPORTS]:
                is_wanted = path == self._program or re.search("arg(s|ument)", name)
                if not is_wanted or name.partition(".")[0] == "megatron":
                    continue
                found = self._file_of_module(name, path, roots)
                if found and found not in paths and len(paths) < _MOST_FILES:
                    paths.append(found)

    def _file_of_module(self, name: str, importer: str, roots: list[str]) -> str | None:
        if levels := len(name) - len(name.lstrip(".")):
            roots = [os.path.normpath(os.path.join(importer, *[os.pardir] * levels))]
        paths = (os.path.join(root, path) for root in roots for path in _files_of(name))
        return next(filter(self._loader.is_file, paths), None)


def _python_path(command: Command) -> str:
    return command.variables.get("PYTHONPATH", "")


def _files_of(module: str) -> list[str]:
    path = module.lstrip(".").replace(".", "/")
    return [f"{path}.py", f"{path}/__main__.py", f"{path}/__init__.py"]


def _version_in(package_info: str) -> str | None:
    major, minor = (
        re.search(rf"(?m)^{part}\b[^=\n]*= *(\d{{1,4}})\b", package_info)
        for part in ("MAJOR", "MINOR")
    )
    if major and minor:
        return f"{major[1]}.{minor[1]}"
    written = re.search(r"""(?m)^__version__ *= *["'](\d{1,4}\.\d{1,4})""", package_info)
    return written[1] if written else None
