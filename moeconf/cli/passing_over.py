"""Which of the files in a repository are no Megatron jobs, and which are parts of others."""

import argparse
import contextlib
import functools
import os
import re
from collections.abc import Sequence

from moeconf.checking import Checked
from moeconf.cli.files import check_file
from moeconf.cli.folders import Input, is_a_model, start_of
from moeconf.cli.options import for_file
from moeconf.config.catalog import OWNERS
from moeconf.jobs.foreign import mentions_megatron
from moeconf.jobs.job import REQUIRED
from moeconf.rules.files import SHELL_SCRIPT
from moeconf.rules.launch.memory import MEMORY
from moeconf.syntax.limits import MAX_BYTES, Refusal, Unrelated

_FEWEST_SETTINGS = 3
"""A script that names fewer fields, and shows no launch, is taken to start no job."""


class Repository:
    """All the files of one run."""

    def __init__(self, args: argparse.Namespace, inputs: Sequence[Input]) -> None:
        self._args, self._inputs = args, inputs

    def passes_over(self, each: Input, checked: Checked) -> bool:
        if each.is_named and not self._args.skip_unrelated:
            return False
        if not each.is_named and each.path.endswith(".json") and is_a_model(each.path):
            return True
        return is_unrelated(checked) or (may_be_a_parent(checked) and self.is_a_part(each.path))

    def is_a_part(self, path: str) -> bool:
        """Whether another file has this one as its parent, sourced file or model."""
        return os.path.realpath(path) in self._parts

    @functools.cached_property
    def _parts(self) -> set[str]:
        parts: set[str] = set()
        for path, _ in self._inputs:
            if not os.path.isfile(path):  # a pipe cannot be read twice
                continue
            with contextlib.suppress(Refusal):
                sources = check_file(for_file(self._args, path), path).sources
                parts |= set(map(os.path.realpath, sources)) - {os.path.realpath(path)}
        return parts


def is_unrelated(checked: Checked) -> bool:
    refusal, texts = checked.refusal, [source.text for source in checked.sources.values()]
    if refusal is None:  # what makes it a job may stand in its parent
        return checked.is_unrelated and not any(map(mentions_megatron, texts))
    if not texts:  # it is too large, or no UTF-8
        start = start_of(checked.path, MAX_BYTES).decode(errors="replace")
        return bool(start) and (checked.path.endswith(".json") or not mentions_megatron(start))
    if refusal.diagnostic.code == SHELL_SCRIPT.code and not isinstance(refusal, Unrelated):
        named = set(re.findall(r"[a-z]\w+", texts[0].replace("-", "_")))
        return len(named & OWNERS.keys()) < _FEWEST_SETTINGS
    return checked.is_unrelated


def may_be_a_parent(checked: Checked) -> bool:
    """Whether it fails only for want of what its children may give: the model, or a layout."""
    absent = REQUIRED - {*checked.given, *checked.report.values}
    errors = checked.report.errors
    if errors and all(found.fields and set(found.fields) <= absent for found in errors):
        return True
    has_layout = any(name.endswith("_parallel_size") for name in checked.given)
    too_large = [found for found in checked.report.diagnostics if found.code in MEMORY]
    return bool(too_large) and not has_layout and all(found in too_large for found in errors)
