"""A summary as text for a terminal."""

import itertools
from collections.abc import Callable, Iterator

from moeconf.cli.output import table
from moeconf.model.memory import GIB
from moeconf.model.phases import PARTS
from moeconf.model.summary import Section

_WIDEST_PICTURE = 64
_LEGEND = "E embedding, D dense layer, M MoE layer, P MTP layer, L output and loss"
_HYBRID_LEGEND = "A attention, S state-space or linear-attention layer"
_BAR = 32
_LARGEST_TERMS = 8
_HOST_VERDICTS = {
    "over": "The host runs out of memory.",
    "tight": "The host may run out of memory.",
    "fits": "The host has room.",
    None: "No verdict on the host: the unknowns decide.",
}


def as_text(summary: Section) -> str:
    sections: dict[str, tuple[str, Callable[[Section], Iterator[str]]]] = {
        "grids": ("Rank grids", _grids),
        "batch": ("Batch", _batch),
        "pipeline": ("Pipeline stages", _pipeline),
        "parameters": ("Parameters", _parameters),
        "memory": ("Peak memory per GPU", _memory),
    }
    if summary["phases"]:
        sections["host"] = ("Phases and the host", _phases)
    if summary["backend"].get("used"):
        sections["backend"] = ("Backend of the MoE layer", _backend)
    blocks = []
    for key, (title, lines) in sections.items():
        reason = summary[key].get("unavailable")
        body = [f"Not worked out: {reason}."] if reason else lines(summary)
        blocks.append("\n".join([title, *(f"  {line}".rstrip() for line in body)]))
    return "\n\n".join(blocks)


def _rounded(count: int) -> str:
    for unit, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size:
            return f"{count / size:.2f}{unit}"
    return str(count)


def _gib(size: int) -> str:
    return f"{size / GIB:,.2f} GiB"


def _grids(summary: Section) -> Iterator[str]:
    gpus = "1 GPU" if summary["gpus"] == 1 else f"{summary['gpus']} GPUs"
    rows = [
        (name, " x ".join(f"{axis} {size}" for axis, size in grid.items()), f"= {gpus}")
        for name, grid in summary["grids"].items()
    ]
    yield from table(rows, "<<<")
    if summary["gpus_assumed"]:
        yield "That is the smallest job these sizes allow; give yours with --gpus."


def _batch(summary: Section) -> Iterator[str]:
    batch = summary["batch"]
    yield (
        "{global_batch_size} samples = DP {data_parallel_ranks} x {micro_batches} micro-batches "
        "of {micro_batch_size}".format(**batch)
    )
    if idle := batch["pipeline_idle_share"]:
        yield f"Filling and draining the pipeline takes about {idle:.1%} of a step."


def _picture(letters: str, share: int) -> str:
    """One letter a layer where that fits, and otherwise runs such as M*58."""
    if len(letters) <= share:
        return letters
    runs = ((letter, len(list(run))) for letter, run in itertools.groupby(letters))
    short = " ".join(letter if n == 1 else f"{letter}*{n}" for letter, n in runs)
    short = min(short, letters, key=len)
    return short if len(short) <= _WIDEST_PICTURE else f"{short[:_WIDEST_PICTURE]}..."


def _span(chunk: Section) -> str:
    first, count = chunk["first_layer"], len(chunk["picture"].strip("EPL"))
    return f"{first}-{first + count - 1}" if count > 1 else str(first)


def _pipeline(summary: Section) -> Iterator[str]:
    stages = summary["pipeline"]["stages"]
    share = _WIDEST_PICTURE // len(stages[0])
    pictures = [[_picture(chunk["picture"], share) for chunk in chunks] for chunks in stages]
    widths = [max(map(len, column)) for column in zip(*pictures, strict=True)]
    rows = [["stage", "holds", "layers"]]
    for stage, (chunks, drawn) in enumerate(zip(stages, pictures, strict=True)):
        spans = ", ".join(_span(chunk) for chunk in chunks if chunk["first_layer"])
        rows.append([str(stage), " | ".join(map(str.ljust, drawn, widths)), spans])
    if held := summary["memory"].get("parameters_per_gpu"):
        for row, cell in zip(rows, ["parameters per GPU", *map(_rounded, held)], strict=True):
            row.append(cell)
    yield from table(rows, "><<>")
    yield _LEGEND + ("; | divides virtual stages" if len(widths) > 1 else "")
    if any({"A", "S"} & set(chunk["picture"]) for chunks in stages for chunk in chunks):
        yield _HYBRID_LEGEND


def _parameters(summary: Section) -> Iterator[str]:
    found = summary["parameters"]
    partial = found.get("layers_only")
    counts, scope = (partial, ", without embeddings") if partial else (found, "")
    rows = [
        *found["terms"].items(),
        (f"total{scope}", counts["total"]),
        (f"active per token{scope}", counts["active"]),
    ]
    if mtp := found.get("mtp"):
        rows.append(("MTP layers, in addition", mtp["total"]))
        rows.append((f"total with MTP{scope}", counts["total"] + mtp["total"]))
    yield from table([(name, f"{count:,}", _rounded(count)) for name, count in rows], "<>>")
    if partial:
        yield "Set vocab_size to count the embedding and the output layer."


def _memory(summary: Section) -> Iterator[str]:
    memory = summary["memory"]
    capacity = memory["device_bytes"]
    step = max(memory["peak"], capacity or 0) / _BAR
    rows = [["stage", *PARTS, "peak", ""]]
    for stage in memory["stages"]:
        sizes = (f"{stage[part] / GIB:,.1f}" for part in (*PARTS, "peak"))
        rows.append([str(stage["stage"]), *sizes, _bar(stage, step, capacity)])
    yield from table(rows, ">>>>>>><")
    end = f"; | is the {memory['device'] or 'device'}'s memory" if capacity else ""
    yield f"Sizes are in GiB, and the bars use their initials{end}."
    yield from _largest_terms(f"stage {memory['fullest_stage']}", memory["terms"])
    yield ""
    yield from _verdict(memory)


def _phases(summary: Section) -> Iterator[str]:
    memory, phases, host = summary["memory"], summary["phases"], summary["host"]
    capacity, limit = memory["device_bytes"], host["host_bytes"]
    step = max(*(phase["peak"] for phase in phases), capacity or 0) / _BAR
    rows = [["", "peak", "needs", "", "largest term"]]
    for phase in phases:
        figures = (f"{phase[key] / GIB:,.1f}" for key in ("peak", "needed"))
        bar = _bar(_by_part(phase), step, capacity)
        rows.append([phase["name"], *figures, bar, _largest(phase)])
    bar = _bar(_by_part(host), max(host["peak"], limit or 0) / _BAR, limit)
    needed = f"{host['needed'] / GIB:,.1f}" if host["needed"] > host["peak"] else ""
    rows.append(["host", f"{host['peak'] / GIB:,.1f}", needed, bar, _largest(host)])
    yield from table(rows, "<>><<")
    yield (
        f"Each phase is for its fullest GPU. The host is the fullest node, with {host['gpus']} "
        f"GPUs, in the {host['phase']} phase."
    )
    fullest = max(phases, key=lambda phase: phase["needed"])
    if fullest["name"] != "train":
        yield from _largest_terms(f"the {fullest['name']} phase", fullest["terms"])
    if len(host["terms"]) > 1:
        yield from _largest_terms("the host", host["terms"])
    yield ""
    for phase in phases:
        if "sequences" in phase:
            yield f"Samples of full length that a replica's cache holds: {phase['sequences']:,}."
    yield from _whole_verdict(memory, fullest)
    yield _HOST_VERDICTS[host["verdict"]] if limit else "Give --host-memory to judge the host."
    if host["unmodelled"]:
        yield f"Not modelled on the host: {'; '.join(host['unmodelled'])}."
    if memory["advice"]:
        yield from _advice(memory["advice"])


def _by_part(place: Section) -> Section:
    return {part: sum(t["bytes"] for t in place["terms"] if t["part"] == part) for part in PARTS}


def _largest(place: Section) -> str:
    return "{name} ({part})".format(**place["terms"][0]) if place["terms"] else ""


def _largest_terms(owner: str, terms: list[Section]) -> Iterator[str]:
    yield ""
    yield f"The largest terms of {owner}:"
    rows = [("", t["part"], t["name"], _gib(t["bytes"])) for t in terms[:_LARGEST_TERMS]]
    yield from table(rows, "<<<>")


def _whole_verdict(memory: Section, fullest: Section) -> Iterator[str]:
    certain, low, high = (memory["range"][end] for end in ("certain", "low", "high"))
    if high is None:
        yield f"The peak is at least {_gib(low)}, and has no upper bound."
    elif high > 1.01 * low:
        yield f"The unknowns leave the peak between {_gib(low)} and {_gib(high)}."
    if memory["verdict"] == "over":
        yield f"Verdict: over. {_gib(certain)} of the peak are certain."
    elif memory["verdict"] == "tight":
        yield f"Verdict: tight. The {fullest['name']} phase may run out of memory."
    elif memory["verdict"] == "fits":
        yield "Verdict: every phase fits the device."
    elif memory["device_bytes"]:
        causes = ", ".join(memory["depends_on"][:_LARGEST_TERMS]) or "what was not read or given"
        yield f"No verdict: it depends on {causes}."


def _advice(advice: list[Section]) -> Iterator[str]:
    yield ""
    yield "Changes that free memory, the cheapest first:"
    rows = [["", "saves", "in", "fits", "slowdown", "change"]]
    for change in advice:
        first, *more = change["written"]
        fits = "yes" if change["fits"] else "no"
        if change["fits"] and change["verdict"] == "tight":
            fits = "tightly"
        rows.append(["", _gib(change["saves"]), change["phase"], fits, change["cost"], first])
        rows += [["", "", "", "", "", setting] for setting in more]
    yield from table(rows, "<><<<<")


def _bar(stage: Section, step: float, capacity: int | None) -> str:
    bar, size = "", 0
    for part in PARTS:
        size += stage[part]
        bar = bar.ljust(round(size / step), part[0].upper())
    if not capacity:
        return bar
    room = round(capacity / step)
    return f"{bar[:room].ljust(room, '.')}|{bar[room:]}"


def _verdict(memory: Section) -> Iterator[str]:
    needed, capacity = memory["needed"], memory["device_bytes"]
    least = "at least " if memory["peak_leaves_out"] else ""
    yield (
        f"With {_gib(memory['allowance'])} allowed for the allocator, NCCL and the CUDA context, "
        f"the job needs {least}{_gib(needed)}."
    )
    if memory["fits"]:
        yield f"It fits in {capacity / GIB:g} GiB, with {_gib(capacity - needed)} to spare."
    elif memory["fits"] is not None:
        yield f"It does not fit in {capacity / GIB:g} GiB: that is {_gib(needed - capacity)} over."
    if imbalance := memory["imbalance"]:
        most = imbalance["fits_up_to"]
        load = f"up to {most:.2f} times the average" if most < imbalance["worst"] else "any"
        yield f"That is for balanced routing. The busiest rank can take {load} load."
    for left_out in memory["peak_leaves_out"]:
        size = "seq_length" if left_out == "activations" else "vocab_size"
        yield f"Set {size} to count the {left_out}."
    if memory["assumed"]:
        yield f"Assumed: {'; '.join(memory['assumed'])}."
    if memory["unmodelled"]:
        yield f"Not modelled, so the peak is a range: {'; '.join(memory['unmodelled'])}."


def _backend(summary: Section) -> Iterator[str]:
    backend = summary["backend"]
    yield "{name}, because {reason}.".format(**backend)
    if backend["device_assumed"]:
        yield "CUDA is assumed; name another target with --device."
