"""Build the first MoE layer, train it for a few steps, and report speed and accuracy.

It runs on the GPU if there is one, or on the kind of device that --device names. The parallel
sizes shrink to fit the processes at hand: one, or those that torchrun starts.
"""

import argparse
import importlib.util
import os
import sys

from moeconf.cli.files import add_file_options, check_file, config_or_findings
from moeconf.devices import find_device
from moeconf.rules import all_rules
from moeconf.rules.declare import KNOWN_BUG, MEGATRON_STACK


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    group = parser.add_argument_group("the run")
    group.add_argument("--steps", metavar="N", type=_count, default=10, help="by default 10")
    group.add_argument(
        "--tokens",
        metavar="N",
        type=_count,
        help="for each process and step; by default 16384 on a GPU and 256 on a CPU",
    )


def run(args: argparse.Namespace) -> int:
    of_megatron = {MEGATRON_STACK, KNOWN_BUG}
    not_in_use = [code for code, rule in all_rules().items() if of_megatron & set(rule.tags)]
    checked = check_file(args, ignore=not_in_use)
    speaks = os.environ.get("RANK", "0") == "0"
    config = config_or_findings(checked) if speaks else checked.complete().report.config
    if config is None:
        return 1
    if importlib.util.find_spec("torch") is None:
        print(
            "moeconf run needs torch, which is not installed. Install moeconf with its kernels "
            "extra; in a checkout: pip install '.[kernels]'",
            file=sys.stderr,
        )
        return 1
    from moeconf_kernels.trial import run_trial

    device_type = None if args.device is None else find_device(args.device).type
    return run_trial(config, device_type, args.steps, args.tokens)


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to 999999999")
    return int(text)
