"""Find parallel layouts that start and fit, and rank them by an estimate of their speed.

Standard output gets only the settings that change. The ranking and the notes go to standard error.
"""

import argparse
import dataclasses
import json
import shlex
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

from moeconf.checking import Checked
from moeconf.cli import output
from moeconf.cli.files import add_file_options, check_file, environment
from moeconf.cli.options.table import SEARCH, add_options
from moeconf.cli.options.values import positive
from moeconf.cli.progress import Progress
from moeconf.diagnostics import ConfigError, Report
from moeconf.planning.throughput import ERROR, token_count
from moeconf.readers.spelling import as_override
from moeconf.releases import release

if TYPE_CHECKING:
    from moeconf.planning.planner import Plan, Ranked
    from moeconf.planning.rewrite import Rewrite
    from moeconf.sizing.whole import Sizing

_SMALLEST_PART = 0.005
_WIDTH = 100


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    add_options(parser, "the search; links are by default the device's usual ones", SEARCH)
    parser.add_argument("--top", metavar="K", type=positive(int), default=5, help="layouts to show")
    parser.add_argument(
        "--tokens", metavar="N", type=_tokens, help="estimate the days for so many: 300B, 15T, 1e12"
    )
    editing = parser.add_mutually_exclusive_group()
    editing.add_argument("--write", action="store_true", help="put the best layout into FILE")
    editing.add_argument("--diff", action="store_true", help="print what --write would change")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def _tokens(text: str) -> float:
    try:
        return token_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(args: argparse.Namespace) -> int:
    from moeconf.planning.planner import make_plan

    links = {name: getattr(args, name) for name in ("gpus_per_node", "node_link", "network_link")}
    env = dataclasses.replace(environment(args), **links)
    checked, progress = check_file(args, env=env), Progress()
    try:
        plan = make_plan(checked, args.top, args.keep, frozenset(args.ignore), progress.show)
    except ConfigError as error:
        progress.clear()
        output.print_findings(checked._replace(report=Report(error.diagnostics)), sys.stderr)
        return 1
    finally:
        progress.clear()
    is_text, result = args.format == "text", plan.as_json(dict(args.set), args.tokens)
    if is_text:
        _print(_ranking(plan, checked, args.tokens), sys.stderr)
    succeeded = bool(plan.layouts)
    if args.write or args.diff:
        result |= _edit(plan, args) if plan.layouts else {"diff": None, "written": False}
        succeeded = result["diff"] is not None
    elif is_text and plan.layouts:
        _print_settings(plan)
    if not is_text:
        print(json.dumps(result, indent=2))
    return 0 if succeeded else 1


def _print(lines: Iterable[str], stream: TextIO) -> None:
    for line in lines:
        print(output.printable(line), file=stream, flush=True)


def _say(*lines: str) -> None:
    _print(lines, sys.stderr)


def _ranking(plan: "Plan", checked: Checked, tokens: float | None) -> Iterator[str]:
    target = f"{checked.env.gpus} x {checked.env.device}, Megatron {checked.megatron}"
    if plan.layouts:
        yield f"Layouts for {target}. Times and rates are estimates, and were not measured."
        yield ""
        yield from _table(plan, tokens)
        yield ""
        yield from textwrap.wrap(f"{ERROR}. {_where_the_time_goes(plan.layouts[0])}", _WIDTH)
    else:
        yield f"No layout works on {target}: {plan.obstacle}."
        if plan.smallest_gpus:
            yield f"The smallest job that works has {output.count(plan.smallest_gpus, 'GPU')}."
        else:
            yield "No larger job was found that works either."
    yield from (f"note: {note}" for note in plan.notes)


def _table(plan: "Plan", tokens: float | None) -> Iterator[str]:
    from moeconf.model.memory import GIB

    named = [(str(rank), ranked) for rank, ranked in enumerate(plan.layouts, start=1)]
    named += [("yours", plan.own)] if plan.own else []
    heads = ["TP", "CP", "PP", "VPP", "EP", "ETP", "micro-batch", "peak", "step", "tokens/s", "MFU"]
    heads += ["days"] if tokens else []
    rows = [["", *heads, "recomputed"]]
    for name, ranked in named:
        layout, throughput = ranked.layout, ranked.throughput
        tp, cp, pp, ep, etp = layout.sizes
        cells = [str(n) for n in (tp, cp, pp, layout.split.vpp, ep, etp, layout.micro_batch)]
        cells.append(f"{ranked.memory.training().peak / GIB:.1f} GiB")
        cells.append(f"{_rounded(ranked.seconds)} s")
        cells += [_rounded(throughput.tokens_per_second), f"{throughput.mfu:.0%}"]
        if tokens:
            cells.append(_rounded(throughput.days(tokens)))
        rows.append([name, *cells, "; ".join(_remarks(ranked))])
    yield from (line.rstrip() for line in output.table(rows, "<" + ">" * len(heads) + "<"))


def _rounded(estimate: float) -> str:
    """To three digits."""
    text = f"{estimate:.3g}"
    return f"{float(text):,.0f}" if float(text) >= 1000 else text


def _remarks(ranked: "Ranked") -> Iterator[str]:
    layout = ranked.layout
    yield str(layout.recompute)
    if layout.offloaded:
        yield f"{layout.offloaded:.0%} of the optimizer offloaded"
    if layout.budget:
        yield f"{ranked.checked.stated['max_tokens_per_gpu']:,} tokens a GPU"
    if layout.levers:
        yield f"{output.count(len(layout.levers), 'memory setting')} of the trainer changed"
    if not ranked.memory.is_within_bounds():
        yield _misfit(ranked.memory)


def _misfit(memory: "Sizing") -> str:
    if not memory.is_within(memory.env.capacity or 0, "low"):
        return "does not fit"
    if not memory.host_is_within_bounds("low"):
        return "does not fit the host"
    return "tight" if memory.verdict == "tight" else "may not fit"


def _where_the_time_goes(best: "Ranked") -> str:
    shares = sorted(((s / best.seconds, part) for part, s in best.parts.items()), reverse=True)
    listed = ", ".join(f"{part} {share:.0%}" for share, part in shares if share >= _SMALLEST_PART)
    return f"Where the first layout's time goes: {listed}."


def _print_settings(plan: "Plan") -> None:
    from moeconf.cli.pasting import settings_to_paste
    from moeconf.planning.rewrite import rewrite

    checked = plan.job.checked
    if not checked.fixes.has_place:
        _print_flags(plan.layouts[0].checked)
        return
    rewritten = rewrite(plan.job, plan.layouts[0])
    if plan.job.main.checkpoint:  # pasting the layout is as risky as writing it
        _warn(checked, rewritten)
    lines = settings_to_paste(rewritten.changes, checked)
    _say("", "For the first layout, change these:" if lines else "Your file has the first layout.")
    _print(lines, sys.stdout)


def _print_flags(planned: Checked) -> None:
    """A config.json has no place for a layout, and its user no command line yet."""
    from moeconf.cli.pasting import continued
    from moeconf.flags.writing import as_flags

    table = release(planned.megatron).flags
    line = as_flags(planned.report.config.to_dict(), table, planned.given)
    for name, value in line.inexpressible.items():
        setting = as_override(name, value)
        _say(f"warning: no flag of Megatron {planned.megatron} gives {setting}")
    _say("", "The first layout's flags for Megatron:")
    _print(continued([shlex.join(flag) for flag in line.flags]), sys.stdout)


def _warn(checked: Checked, rewritten: "Rewrite") -> None:
    from moeconf.planning.rewrite import warnings_of

    _say(*(f"warning: {warning}" for warning in warnings_of(checked, rewritten)))


def _edit(plan: "Plan", args: argparse.Namespace) -> dict[str, Any]:
    """`--write` and `--diff`. Returns the keys that JSON gains; `diff` is None if this failed."""
    from moeconf.cli.fixing import print_diff
    from moeconf.cli.pasting import settings_to_paste
    from moeconf.fixes import NoEdits, Obstacle
    from moeconf.fixes.saving import NotSaved, save, unified_diff
    from moeconf.planning.rewrite import rewrite

    checked, is_text = plan.job.checked, args.format == "text"

    def failed(message: str) -> dict[str, Any]:
        if is_text:
            _print_settings(plan)
        _say(f"moeconf: {message}")
        return {"diff": None, "written": False}

    if not checked.fixes.has_place:
        return failed(f"{checked.path} was left as it is: it has no place for a layout")
    rewritten = rewrite(plan.job, plan.layouts[0])
    if isinstance(patch := rewritten.patch, NoEdits):
        cause = patch.obstacle.value
        if patch.obstacle is Obstacle.GIVEN_AS_OPTION:
            cause += "; leave that out, or hold it with --keep"
        return failed(f"{checked.path} was left as it is: {cause}")
    diff = unified_diff(patch.path, patch.before, patch.after)
    if not diff:
        _say("", "Your file has the first layout.")
        return {"diff": "", "written": False}
    _warn(checked, rewritten)
    if args.write:
        try:
            save(patch.path, patch.before, patch.after)
        except NotSaved as error:
            return failed(str(error))
        _say("", f"The first layout was written to {patch.path}:")
        if is_text:
            _print(settings_to_paste(rewritten.changes, checked), sys.stdout)
    elif is_text:
        _say("")
        print_diff(diff)
    return {"diff": diff, "written": args.write}
