"""The trainers that run Megatron. Each is a package with a `TRAINER` record and a `rules` module.

A package is imported only when a file might be its trainer's.
"""

import importlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from moeconf.rules import add_group

if TYPE_CHECKING:
    from moeconf.trainers.common.record import Trainer

_packages: list[str] = []


def register(package: str) -> None:
    """Add a trainer. The last part of the package's name is the scope of its rules."""
    _packages.append(package)
    add_group(package.rpartition(".")[2], package, "rules")


def trainers() -> "Iterator[Trainer]":
    """In the order of registration. The first that claims a file or a command reads it."""
    return (importlib.import_module(package).TRAINER for package in _packages)


def executables() -> dict[str, Collection[str]]:
    """The programs that the trainers install, each with its subcommands."""
    declared = (trainer.commands.executables for trainer in trainers() if trainer.commands)
    return {name: subcommands for each in declared for name, subcommands in each.items()}


def built_in_configs() -> frozenset[str]:
    return frozenset(name for each in trainers() if each.files for name in each.files.built_in)


register("moeconf.trainers.slime")
register("moeconf.trainers.nemo_rl")
register("moeconf.trainers.verl")
register("moeconf.trainers.llamafactory")
register("moeconf.trainers.swift")
register("moeconf.trainers.bridge")
