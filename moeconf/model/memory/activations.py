"""What one micro-batch leaves in a chunk of layers, and what passing through it takes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.blocks import Kind, ends
from moeconf.model.blocks.sheet import Sheet
from moeconf.model.parameters import Block, Contents, Model


class _Run(NamedTuple):
    """Blocks that follow one another and are alike."""

    kept: dict[str, float]
    """What each one keeps for the backward pass."""
    top: float
    cause: str
    """The most that one holds at once, and the step at which it does."""
    times: int = 1
    offloaded: float = 0
    """What each one has sent to the host."""


class ChunkPass:
    """One micro-batch's way through one chunk, forward and backward."""

    def __init__(self, c: Subject, model: Model, held: Contents) -> None:
        kept: dict[str, float] = {}
        total, top, cause = 0.0, 0.0, ""
        self.offloaded = 0.0
        for tensors, own_top, own_cause, times, offloaded in _runs(c, model, held):
            if c.forward_only:  # nothing is kept, and a layer takes at most what training would
                top, cause = max((top, cause), (own_top, own_cause))
                continue
            each = sum(tensors.values())
            if (highest := total + each * (times - 1) + own_top) > top:
                top, cause = highest, own_cause
            total += each * times
            self.offloaded += offloaded * times
            for name, size in tensors.items():
                kept[name] = kept.get(name, 0) + size * times
        self.kept, self.total, self.cause = kept, total, cause
        self.excess = max(0, top - total)
        """How far the forward or the backward pass rises above what is kept."""


def _runs(c: Subject, model: Model, held: Contents) -> Iterator[_Run]:
    def plain(block: Block, times: int = 1) -> _Run:
        sheet = model.sheet(block)
        top = sheet.top + sheet.offloaded  # the next layer's tensors are on their way back
        if c.overlap_moe_expert_parallel_comm and isinstance(block, Kind):
            top += sum(sheet.kept.values())  # another micro-batch goes forward meanwhile
        return _Run(sheet.kept, top, sheet.top_name, times, sheet.offloaded)

    if held.embedding:
        yield plain(ends.embedding)
    layers, full = held.layers, c.recompute_granularity == "full" and not c.forward_only
    count, uniform = c.recompute_num_layers or 1, c.recompute_method != "block"
    if full:
        size, covered = (count, len(layers)) if uniform else (1, count)
        groups = (layers[i : i + size] for i in range(0, min(covered, len(layers)), size))
        for group, alike in itertools.groupby(groups):
            yield _checkpoint(c, [model.sheet(kind) for kind in group], len(list(alike)))
        layers = layers[covered:]
    elif c.cpu_offloading and c.cpu_offloading_activations:
        parked: tuple[Kind, ...] = layers[: c.cpu_offloading_num_layers]
        for kind in set(parked):
            run = plain(kind, parked.count(kind))
            yield run._replace(kept={}, offloaded=sum(run.kept.values()))
        layers = layers[len(parked) :]
    for kind, same in itertools.groupby(layers):
        yield plain(kind, len(list(same)))
    if held.final_norm:
        yield plain(ends.final_norm)
    depth: list[Block] = [ends.mtp_projection, *model.mtp_kinds]
    for _ in range(held.mtp_layers):
        if full and uniform:
            yield _checkpoint(c, [model.sheet(block) for block in depth], times=1, inputs=2)
        else:
            yield from map(plain, depth)
    if held.loss:
        yield plain(ends.loss)
    elif not c.deallocate_pipeline_outputs:
        output = model.sheet(ends.final_norm).residual
        yield _Run({"stage outputs": output}, output, "stage outputs")


def _checkpoint(c: Subject, sheets: list[Sheet], times: int, inputs: int = 1) -> _Run:
    """Layers that keep only their input, and run again just before their backward pass."""
    total = top = 0.0
    for sheet in sheets:
        top = max(top, total + sheet.top)
        total += sum(sheet.kept.values())
    size = inputs * sheets[0].residual / (sheets[0].tp if c.distribute_saved_activations else 1)
    if c.enable_mhc_connections:
        size *= c.mhc_num_residual_streams
    return _Run({"layer inputs": size}, top, "layers being recomputed", times)
