"""What a trainer does its own way, as far as it bears on the rules about Megatron's layers."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from moeconf.config.subject import Subject
from moeconf.diagnostics import Location

REPLACED, PACKED = "replaced", "packed"
"""The views under which a reader gives the parts that a layer spec replaces, and a `Packing`."""

LayerPart = Literal["layers", "attention", "linear attention", "norms", "positions", "mtp"]
"""`layers` is how a layer is put together from the others."""


class Packing(NamedTuple):
    """The trainer packs several samples into one sequence."""

    key: str | None = None
    """The switch that turns it off, as `--set` takes it, if there is one."""
    location: Location | None = None


def is_replaced(c: Subject, part: LayerPart) -> bool:
    """A spec that is not known may replace anything."""
    if not c.custom_layer_spec:
        return False
    parts: Collection[LayerPart] = c.views.get(REPLACED, [part])
    return part in parts
