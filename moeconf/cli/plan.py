"""Find parallel layouts that start and fit, and rank them by an estimate of their speed."""

import argparse
import dataclasses
import json
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from moeconf.checking import Checked
from moeconf.cli import output
from moeconf.cli.files import add_file_options, check_file, environment
from moeconf.cli.options.table import SEARCH, add_options
from moeconf.cli.options.values import positive
from moeconf.diagnostics import ConfigError, Report
from moeconf.readers.spelling import as_override, lines_to_paste
from moeconf.releases import release

if TYPE_CHECKING:
    from moeconf.planning.planner import Plan, Ranked
    from moeconf.sizing.whole import Sizing

_QUIET_SECONDS = 1.0
_SMALLEST_PART = 0.005


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    add_options(parser, "the search; links are by default the device's usual ones", SEARCH)
    parser.add_argument("--top", metavar="K", type=positive(int), default=5, help="layouts to show")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from moeconf.planning.planner import make_plan

    links = {name: getattr(args, name) for name in ("gpus_per_node", "node_link", "network_link")}
    env = dataclasses.replace(environment(args), **links)
    checked, progress = check_file(args, env=env), _progress()
    try:
        plan = make_plan(checked, args.top, args.keep, frozenset(args.ignore), progress)
    except ConfigError as error:
        output.print_findings(checked._replace(report=Report(error.diagnostics)), sys.stderr)
        return 1
    finally:
        progress("")
    if args.format == "json":
        print(json.dumps(plan.as_json(dict(args.set)), indent=2))
    else:
        print("\n".join(map(output.printable, _lines(plan, checked))))
    return 0 if plan.layouts else 1


def _progress() -> Callable[[str], None]:
    """One line on a terminal, once the search has run for a while. Empty text clears it."""
    due = time.monotonic() + _QUIET_SECONDS

    def show(text: str) -> None:
        nonlocal due
        if sys.stderr.isatty() and (time.monotonic() > due or not text):
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
            due = time.monotonic() + 0.1

    return show


def _lines(plan: "Plan", checked: Checked) -> Iterator[str]:
    target = f"{checked.env.gpus} x {checked.env.device}, Megatron {checked.megatron}"
    if plan.layouts:
        yield f"Layouts for {target}. Times are an estimate for ranking, and were not measured."
        yield ""
        yield from _table(plan)
        yield ""
        yield from _best(plan.layouts[0], checked)
    else:
        yield f"No layout works on {target}: {plan.obstacle}."
        if plan.smallest_gpus:
            yield f"The smallest job that works has {output.count(plan.smallest_gpus, 'GPU')}."
        else:
            yield "No larger job was found that works either."
    yield from (f"note: {note}" for note in plan.notes)


def _table(plan: "Plan") -> Iterator[str]:
    from moeconf.model.memory import GIB

    named = [(str(rank), ranked) for rank, ranked in enumerate(plan.layouts, start=1)]
    named += [("yours", plan.own)] if plan.own else []
    heads = ["TP", "CP", "PP", "VPP", "EP", "ETP", "micro-batch", "peak", "step", "speed"]
    rows = [["", *heads, "recomputed"]]
    for name, ranked in named:
        (tp, cp, pp, ep, etp), split, micro_batch, recompute, offloaded = ranked.layout
        remarks = [str(recompute)]
        if offloaded:
            remarks.append(f"{offloaded:.0%} of the optimizer offloaded")
        if not ranked.memory.is_within_bounds():
            remarks.append(_misfit(ranked.memory))
        figures = [f"{ranked.memory.training().peak / GIB:.1f} GiB", f"{ranked.seconds:.3g} s"]
        speed = f"{plan.layouts[0].seconds / ranked.seconds:.2f}"
        sizes = map(str, (tp, cp, pp, split.vpp, ep, etp, micro_batch))
        rows.append([name, *sizes, *figures, speed, "; ".join(remarks)])
    yield from (line.rstrip() for line in output.table(rows, "<" + ">" * len(heads) + "<"))


def _misfit(memory: "Sizing") -> str:
    if not memory.is_within(memory.env.capacity or 0, "low"):
        return "does not fit"
    if not memory.host_is_within_bounds("low"):
        return "does not fit the host"
    return "tight" if memory.verdict == "tight" else "may not fit"


def _best(best: "Ranked", original: Checked) -> Iterator[str]:
    from moeconf.flags.writing import as_flags

    shares = sorted(((s / best.seconds, part) for part, s in best.parts.items()), reverse=True)
    listed = ", ".join(f"{part} {share:.0%}" for share, part in shares if share >= _SMALLEST_PART)
    yield from textwrap.wrap(f"Where the first one's time goes: {listed}.", 100)
    yield ""
    if original.fixes.has_place:
        lines = lines_to_paste(original.fixes.changes(best.overrides, original.job))
        yield "To run it, set these in your file:" if lines else "Your file has this layout."
        yield from (f"  {line}" for line in lines)
        return
    checked = best.checked
    # A config.json has no place for a layout, and its user no command line yet.
    line = as_flags(checked.report.config.to_dict(), release(checked.megatron).flags, checked.given)
    yield "Its flags for Megatron:"
    yield from (f"  {text}" for text in line.text().splitlines())
    for name, value in line.inexpressible.items():
        yield f"note: no flag of Megatron {checked.megatron} gives {as_override(name, value)}"
