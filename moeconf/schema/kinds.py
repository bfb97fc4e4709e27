"""Split the values of a field into the kinds that a rule can tell apart at a glance."""

import functools
from typing import Any

from moeconf.classes import MLATransformerConfig, MoEConfig
from moeconf.config.typecheck import Boolean, Choice, Instance, Shape, admits
from moeconf.releases import Release
from moeconf.schema.fields import options

ABSENT = object()
"""The kind of a key that is left out, for a field whose default depends on the config's class."""

MLA_FLAG = "multi_latent_attention"


class Kinds:
    """The fields of one release, and the kinds of their values."""

    def __init__(self, release: Release) -> None:
        self.release, self.catalog = release, release.catalog(MoEConfig)
        self.fields = self.catalog.fields
        self.of = functools.cache(self._of)

    def _of(self, name: str) -> list[Any]:
        """Each null, truth value and choice by itself, and a `Shape` for each endless set."""
        kinds: list[Any] = []
        for option in options(self.fields[name].shape):
            if isinstance(option, Choice):
                kinds += option.choices
            elif isinstance(option, Boolean):
                kinds += [False, True]
            elif isinstance(option, Instance) and option.kind is not str:
                kinds.append(None)
            else:
                kinds.append(option)
        # The flag chooses the class, so a file without it is never of the class that turns it on.
        if name != MLA_FLAG and self.default(name, mla=True) != self.default(name, mla=False):
            kinds.append(ABSENT)
        return kinds

    def default(self, name: str, mla: bool) -> Any:
        return self.release.catalog(MLATransformerConfig if mla else MoEConfig).defaults[name]

    def index(self, name: str, value: Any) -> int:
        """The index of the kind of a value that has passed the type check."""
        kinds = list(enumerate(self.of(name)))
        for index, kind in kinds:
            if type(kind) is type(value) and kind == value:
                return index
        return next(i for i, kind in kinds if isinstance(kind, Shape) and admits(kind, value))
