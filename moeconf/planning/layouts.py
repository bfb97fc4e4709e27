"""A layout, and the fields that spell it."""

import itertools
import math
from typing import Any, NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.layers import COUNTED, EDGES, Chunk
from moeconf.model.memory.state import offloaded_share
from moeconf.model.parameters import Model
from moeconf.rules.edits import CP, EP, ETP, LAYOUT, PP, TP, VPP, layout_text

MICRO = "micro_batch_size"
SPLIT_FIELDS = (VPP, LAYOUT, *EDGES, *COUNTED)
RECOMPUTE_FIELDS = (
    "recompute_granularity",
    "recompute_modules",
    "recompute_method",
    "recompute_num_layers",
)
OFFLOAD_FIELDS = ("optimizer_cpu_offload", "optimizer_offload_fraction")
SIZE_FIELDS = (TP, CP, PP, EP, ETP)

Settings = tuple[tuple[str, Any], ...]
"""An edit that can be hashed."""


class Sizes(NamedTuple):
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1


class Recompute(NamedTuple):
    granularity: str | None = None
    modules: tuple[str, ...] = ()
    method: str | None = None
    layers: int | None = None

    def __str__(self) -> str:
        return ", ".join(self.modules) or self.granularity or "none"


FULL = Recompute("full", (), "uniform", 1)


class LayerSplit(NamedTuple):
    """How the layers are dealt to the pipeline."""

    ranks: tuple[tuple[Chunk, ...], ...]
    fields: Settings = ()

    @property
    def vpp(self) -> int:
        return len(self.ranks[0])


class Layout(NamedTuple):
    sizes: Sizes
    split: LayerSplit
    micro_batch: int = 1
    recompute: Recompute = Recompute()
    offloaded: float = 0.0
    """The share of the optimizer that is kept in host memory."""
    budget: Settings = ()
    """A smaller token budget for training, in the trainer's own keys."""
    levers: Settings = ()
    """Changes to the trainer's offload settings, and to the token budgets of other phases."""

    def complexity(self) -> tuple[int, int, int]:
        """Of two layouts that are about as quick, the one with the smaller tuple is the plainer."""
        concessions = [self.offloaded, self.budget, self.levers]
        features = [size > 1 for size in (*self.sizes, self.split.vpp)]
        spelt_with = dict(self.split.fields).keys()
        features += [bool(spelt_with - {VPP}), LAYOUT in spelt_with]
        features.append(self.recompute.granularity is not None)
        return sum(map(bool, concessions)), sum(features), self.split.vpp

    def fields(self) -> dict[str, Any]:
        """Every field that the search sets."""
        granularity, modules, method, layers = self.recompute
        recompute = (granularity, list(modules) or None, method, layers)
        return {
            **dict(zip(SIZE_FIELDS, self.sizes, strict=True)),
            "sequence_parallel": self.sizes.tp > 1,
            **dict.fromkeys((VPP, LAYOUT, *EDGES)),
            **dict.fromkeys(COUNTED, False),
            **dict(self.split.fields),
            MICRO: self.micro_batch,
            **dict(zip(RECOMPUTE_FIELDS, recompute, strict=True)),
        }


def layout_of(c: Subject, stated: dict[str, Any]) -> Layout:
    """The layout of a resolved config. `stated` is what it was made from."""
    recompute = recompute_of(c)
    ranks = tuple(map(tuple, Model(c).stages()))
    split = LayerSplit(
        ranks, tuple((name, stated[name]) for name in SPLIT_FIELDS if stated.get(name))
    )
    return Layout(sizes_of(c), split, c.micro_batch_size or 1, recompute, offloaded_share(c))


def sizes_of(c: Subject) -> Sizes:
    return Sizes(*(getattr(c, name) for name in SIZE_FIELDS))


def recompute_of(c: Subject) -> Recompute:
    modules = tuple(c.recompute_modules) if c.recompute_granularity == "selective" else ()
    return Recompute(c.recompute_granularity, modules, c.recompute_method, c.recompute_num_layers)


def balanced_depths(layers: int, ranks: int, tail: float) -> list[int]:
    """The layers of each rank, where the last also has work worth `tail` layers."""
    if ranks == 1:
        return [layers]

    def slowest(last: int) -> tuple[float, int]:
        return max(math.ceil((layers - last) / (ranks - 1)), last + tail), -last

    last = min(range(1, layers // ranks + 1), key=slowest)
    # Early ranks hold the most micro-batches, so they get the smaller shares.
    return [*_shares(layers - last, ranks - 1), last]


def split_into(depths: list[int], vpp: int, mtp_layers: int) -> LayerSplit:
    """Cut each rank's layers into `vpp` chunks, and spell that in the simplest way."""
    *others, last = (_shares(depth, vpp) for depth in depths)
    counts = [n for turn in zip(*others, last[::-1], strict=True) for n in turn]
    starts = itertools.accumulate(counts, initial=0)
    chunks = [Chunk(range(*span)) for span in itertools.pairwise(starts)]
    chunks[0] = chunks[0]._replace(embedding=True)
    chunks[-1] = chunks[-1]._replace(mtp_layers=mtp_layers, loss=True)
    ranks = tuple(tuple(chunks[rank :: len(depths)]) for rank in range(len(depths)))
    if len(set(counts)) == 1:
        return LayerSplit(ranks, ((VPP, vpp),) if vpp > 1 else ())
    if vpp == 1 and len(set(depths[1:-1])) <= 1:
        edges = zip(EDGES, (depths[0], depths[-1]), strict=True)
        return LayerSplit(
            ranks, tuple((name, n) for name, n in edges if n != depths[1] or len(depths) == 2)
        )
    return LayerSplit(ranks, ((LAYOUT, layout_text(counts, mtp_layers)),))


def _shares(total: int, parts: int) -> list[int]:
    """As even as they go, the smaller ones first."""
    small, larger = divmod(total, parts)
    return [small] * (parts - larger) + [small + 1] * larger
