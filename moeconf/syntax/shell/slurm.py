"""What the options of Slurm say about a job's GPUs and variables."""

import re

from moeconf.syntax.shell.launchers import Launcher, Options, first_of, product, take_options
from moeconf.syntax.shell.steps import Steps
from moeconf.syntax.shell.values import (
    Text,
    Value,
    literal,
    location_of,
    matches_in,
    searchable,
    without,
)

_HEADER = re.compile(r"(?:[ \t]*+(?:#[^\n]*+)?\n)*+(?:#[^\n]*+)?")
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]++([^#\n]*+)", re.M)
_NODES, _TASKS_PER_NODE, _TASKS = "N nodes", "ntasks-per-node tasks-per-node", "n ntasks"


def batch_options(script: Text, steps: Steps) -> Options:
    """Those of the `#SBATCH` lines, which count only before the first command."""
    header = _HEADER.match(script.text)
    assert header
    options: Options = {}
    for line in _DIRECTIVE.finditer(header[0]):
        words = [without(word, "[\"']") for word in matches_in(script.slice(*line.span(1)), r"\S+")]
        while words:
            steps.spend(len(words) / 10, script.locate(line.start()))
            given = take_options(words, Launcher(), {})
            options, words = combined(options, dict(given.options)), given.command[1:]
    return options


def combined(earlier: Options, later: Options) -> Options:
    """A later option replaces an earlier one under either of its names."""
    same = [names.split() for names in (_NODES, _TASKS_PER_NODE, _TASKS, "G gpus")]
    replaced = {name for names in same if later.keys() & names for name in names}
    return {name: value for name, value in earlier.items() if name not in replaced} | later


def gpus_per_node(slurm: Options) -> Value | None:
    value = first_of(slurm, "gpus-per-node gres") or ()
    pattern = r"(?:.*:)?(\d+)" if "gpus-per-node" in slurm else r"gpu:(?:[^:,]*:)?(\d+)"
    match = re.fullmatch(pattern, searchable(value))
    return literal(match[1], location_of(value)) if match else None


def gpus(slurm: Options) -> Value | None:
    """One process drives one GPU, so several tasks on a node count before the GPUs reserved."""
    nodes, tasks = first_of(slurm, _NODES), first_of(slurm, _TASKS_PER_NODE)
    counts = [product(first_of(slurm, _TASKS)), tasks and product(nodes, tasks)]
    for count in counts:
        if count and searchable(count) not in ("1", searchable(nodes or ())):
            return count
    if total := product(first_of(slurm, "G gpus")):
        return total
    per_node = gpus_per_node(slurm)
    return per_node and product(nodes or literal(1), per_node)


def variables(slurm: Options) -> dict[str, Value]:
    """What Slurm tells a script about the allocation that it asked for."""
    nodes, tasks = first_of(slurm, _NODES), first_of(slurm, _TASKS_PER_NODE)
    values = {
        "NNODES JOB_NUM_NODES": product(nodes),
        "NTASKS NPROCS": product(first_of(slurm, _TASKS)) or product(nodes, tasks),
        "NTASKS_PER_NODE": product(tasks),
        "GPUS_ON_NODE": gpus_per_node(slurm),
        "GPUS_PER_NODE": first_of(slurm, "gpus-per-node"),
    }
    return {f"SLURM_{n}": value for names, value in values.items() for n in names.split() if value}
