"""Split the values of a field into the kinds that a rule can tell apart at a glance."""

import functools
from typing import Any

from moeconf.classes import MLATransformerConfig, MoEConfig
from moeconf.config.catalog import catalog_of, declared
from moeconf.config.typecheck import Choice, Flag, Instance, Mismatch, Shape
from moeconf.schema.fields import options

ABSENT = object()
"""The kind of a key that is left out, for a field whose default depends on the config's class."""

MLA_FLAG = "multi_latent_attention"


@functools.cache
def kinds_of(name: str) -> list[Any]:
    """Each null, truth value and choice by itself, and a `Shape` for each endless set of values."""
    kinds: list[Any] = []
    for option in options(declared(name).shape):
        if isinstance(option, Choice):
            kinds += option.choices
        elif isinstance(option, Flag):
            kinds += [False, True]
        elif isinstance(option, Instance) and option.kind is not str:
            kinds.append(None)
        else:
            kinds.append(option)
    # The flag chooses the class, so a file without it is never of the class that turns it on.
    if name != MLA_FLAG and default_of(name, mla=True) != default_of(name, mla=False):
        kinds.append(ABSENT)
    return kinds


def default_of(name: str, mla: bool) -> Any:
    return catalog_of(MLATransformerConfig if mla else MoEConfig).defaults[name]


def kind_of(name: str, value: Any) -> int:
    """The index of the kind of a value that has passed the type check."""
    kinds = list(enumerate(kinds_of(name)))
    for index, kind in kinds:
        if type(kind) is type(value) and kind == value:
            return index
    return next(index for index, kind in kinds if isinstance(kind, Shape) and admits(kind, value))


def admits(shape: Shape, value: Any) -> bool:
    try:
        shape.check(value)
    except Mismatch:
        return False
    return True
