"""List the rules, or explain one."""

import argparse
import textwrap

from moeconf.cli.releases import add_release_option, chosen_release
from moeconf.config.plain import show
from moeconf.config.suggestions import suggest
from moeconf.config.versions import Minor
from moeconf.rules import all_rules
from moeconf.rules.declare import Rule
from moeconf.rules.reference import ORIGINS, example_lines, reason, sorted_rules, title


def configure(parser: argparse.ArgumentParser) -> None:
    add_release_option(parser)
    parser.add_argument(
        "code",
        nargs="?",
        metavar="CODE",
        help="a rule's code or name, or the start of some codes, such as MOE",
    )


def run(args: argparse.Namespace) -> int:
    wanted = (args.code or "").strip()
    rules, minor = all_rules(), chosen_release(args)
    names = {title(rule): rule for rule in rules.values()}
    if rule := rules.get(wanted.upper()) or names.get(wanted.lower().replace("_", "-")):
        print(_explanation(rule, minor))
        return 0
    listed = [rule for rule in sorted_rules() if rule.code.startswith(wanted.upper())]
    if not listed:
        meant = suggest(wanted, [*rules, *names])
        advice = f"did you mean {meant}?" if meant else "`moeconf rule` lists them all"
        args.parser.error(f"there is no rule {show(wanted)}; {advice}")
    for rule in listed:
        if minor is None or minor in rule.span:
            span = f"  ({rule.span})" if rule.span else ""
            print(f"{rule.code}  {rule.severity:<7}  {rule.origin:<8}  {title(rule)}{span}")
    return 0


def _silencing(rule: Rule) -> str:
    if rule.ignorable:
        return f"Silence it with --ignore {rule.code}, or in ignored_rules."
    if rule.about == "input":
        return "It cannot be silenced."
    return (
        "It cannot be silenced in a config. On a command line or in a trainer's file, "
        f"--ignore {rule.code} does that."
    )


def _explanation(rule: Rule, minor: Minor | None) -> str:
    paragraphs = [
        reason(rule),
        f"Hint: {rule.hint}",
        f"{rule.severity.capitalize()} of origin {rule.origin}: {ORIGINS[rule.origin]}. "
        + _silencing(rule),
    ]
    if rule.span:
        outside = f", and not to {minor}" if minor and minor not in rule.span else ""
        paragraphs.insert(1, f"It applies to Megatron {rule.span}{outside}.")
    parts = [f"{rule.code} {title(rule)}"]
    parts += [textwrap.fill(text, 88, break_on_hyphens=False) for text in paragraphs]
    if lines := example_lines(rule):
        example = textwrap.indent("\n".join(lines), "    ")
        parts.append(f"Example (fails with the - lines, passes with the + lines):\n{example}")
    return "\n\n".join(parts)
