"""Find the program behind the commands that only start another, and count the GPUs they give it."""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from moeconf.syntax.shell.expansion import stands_for_many
from moeconf.syntax.shell.values import (
    HOLE,
    Piece,
    Value,
    causes_of,
    literal,
    location_of,
    searchable,
    split_once,
)

Options = dict[str, Value]
Executables = Mapping[str, Collection[str]]
"""Programs that train, each with its subcommands."""
SHELLS = ("bash", "sh", "zsh", "dash")


class Launcher(NamedTuple):
    switches: str = ""
    """The options that take no value. Any other takes one, unless a program follows it."""
    operands: int = 0
    """How many words stand between its options and the command."""
    nodes: str = ""
    per_node: str = ""
    total: str = ""
    """The options that count nodes, processes on each, and processes in all."""


_TORCHRUN = Launcher(
    "standalone m module no-python run-path use-env", nodes="nnodes", per_node="nproc-per-node"
)
_SLURM = Launcher(
    "l label exclusive overlap K kill-on-bad-exit u unbuffered v verbose pty W wait parsable "
    "requeue no-requeue container-writable no-container-mount-home container-remap-root"
)
_MPI = Launcher("allow-run-as-root oversubscribe tag-output", total="np n")
_CONTAINER = Launcher("rm i t it d privileged init nv rocm cleanenv no-home writable-tmpfs", 1)
_LAUNCHERS = {
    "torchrun": _TORCHRUN,
    "ft_launcher": _TORCHRUN,
    "torch.distributed.run": _TORCHRUN,
    "torch.distributed.launch": _TORCHRUN,
    "deepspeed": Launcher(
        "module no-python no-local-rank force-multi no-ssh", 0, "num-nodes", "num-gpus"
    ),
    "accelerate launch": Launcher(
        "m module multi-gpu use-deepspeed use-fsdp", total="num-processes"
    ),
    "srun": _SLURM,
    "sbatch": _SLURM,
    "mpirun": _MPI,
    "mpiexec": _MPI,
    "ray job submit": Launcher("no-wait v verbose"),
    "uv run": Launcher(
        "m module frozen locked no-sync all-packages all-extras active isolated no-project v q"
    ),
    "conda run": Launcher("no-capture-output live-stream"),
    "poetry run": Launcher(),
    "pixi run": Launcher(),
    "coverage run": Launcher("m a p"),
    "nsys profile": Launcher(),
    "docker run": _CONTAINER,
    "docker exec": _CONTAINER,
    "singularity exec": _CONTAINER,
    "apptainer exec": _CONTAINER,
    "python": Launcher("m u B O OO E I s S q"),
    "env": Launcher("i"),
    "sudo": Launcher("E H"),
    "time": Launcher("p v"),
    "timeout": Launcher("foreground preserve-status", 1),
    "taskset": Launcher("c", 1),
    **dict.fromkeys(["nohup", "exec", "setsid", "nice", "stdbuf", "numactl"], Launcher()),
}
COUNTING = {name for name, launcher in _LAUNCHERS.items() if launcher.nodes or launcher.total}
_PROGRAM = re.compile(r"[^=]*\.(py|sh)|(.*/)?(python[\d.]*|torchrun|bash)")


@dataclasses.dataclass
class ShellLaunch:
    words: list[Value]
    variables: dict[str, Value]
    slurm: Options
    """The options of `#SBATCH` lines, sbatch and srun."""
    executables: Executables
    gpus: Value | None = None
    launchers: tuple[str, ...] = ()
    named_in_options: frozenset[str] = frozenset()
    """The variables that a launcher's options set, as in `docker run -e NAME=1`."""

    @property
    def name(self) -> str:
        return os.path.basename(searchable(self.words[0])) if self.words else ""


def unwrap(launch: ShellLaunch) -> ShellLaunch:
    """Take launchers off the front, until a program or a shell stands there."""
    while launch.words and len(launch.launchers) < 20:
        texts = [re.sub(r"^python[\d.]*$", "python", launch.name)]
        texts += map(searchable, launch.words[1:3])
        name = next((n for i in (1, 2, 3) if (n := " ".join(texts[:i])) in _LAUNCHERS), None)
        if name is None and not _skip_unknown_launcher(launch):
            break
        if name is None:
            continue
        launcher, before = _LAUNCHERS[name], launch.words
        options, launch.words, unsure = take_options(
            launch.words[name.count(" ") + 1 :], launcher, launch.executables
        )
        launch.launchers += (name,)
        launch.named_in_options |= variables_set_in(before[: len(before) - len(launch.words)])
        if name == "python" and "c" in options:
            launch.words = [literal("python -c", location_of(options["c"]))]
        if launcher is _SLURM:
            launch.slurm = launch.slurm | options
        elif launcher.total or launcher.nodes:
            launch.gpus = unsure or _processes(launcher, options, launch)
        launch.variables |= _runtime_variables(options.get("runtime-env-json", ()))
        while launch.words and re.match(r"\w+=", searchable(launch.words[0])):
            variable, value = split_once(launch.words.pop(0), "=")
            launch.variables[searchable(variable)] = value
    return launch


def variables_set_in(words: Iterable[Value]) -> frozenset[str]:
    text = " ".join(map(searchable, words))
    return frozenset(re.findall(r"(?<![\w-])(\w++)=", text))


def _skip_unknown_launcher(launch: ShellLaunch) -> bool:
    """As in `$LAUNCHER train.py`, or a wrapper of the user's own before `python` or `torchrun`."""
    words = command_among(launch.words, launch.executables)
    if not 0 < len(words) < len(launch.words):
        return False
    if launch.name == HOLE:
        launch.gpus = launch.gpus or product(launch.words[0])
    elif not (words[1:] and re.fullmatch(r"(.*/)?(python[\d.]*|torchrun)", searchable(words[0]))):
        return False
    launch.words, launch.launchers = words, (*launch.launchers, "")
    return True


def _is_program(words: list[Value], index: int, executables: Executables) -> bool:
    """A folder may be named like an executable, so such a name counts only before a subcommand."""
    text, after, *_ = *map(searchable, words[index : index + 2]), "", ""
    return bool(_PROGRAM.fullmatch(text)) or after in executables.get(os.path.basename(text), ())


def command_among(words: list[Value], executables: Executables) -> list[Value]:
    texts = ["", *map(searchable, words[:40])]
    starts = (
        i
        for i, before in enumerate(texts[:-1])
        if _is_program(words, i, executables) or before == "-m"
    )
    return words[next(starts, len(words)) :]


def take_options(
    words: list[Value], launcher: Launcher, executables: Executables
) -> tuple[Options, list[Value], Value]:
    """A launcher's options, the command after them, and any unknown word that may hold more."""
    options: Options = {}
    unsure: Value = ()
    index, operands = 0, launcher.operands
    while index < len(words):
        word, text = words[index], searchable(words[index])
        following = searchable(words[index + 1]) if index + 1 < len(words) else "-"
        index += 1
        name = text.lstrip("-").partition("=")[0].replace("_", "-")
        if text == "--":
            break
        if stands_for_many(word) and any(
            _is_program(words, index + n, executables) for n in range(40)
        ):
            unsure = word
        elif not text.startswith("-"):
            if not operands:
                return options, words[index - 1 :], unsure
            operands -= 1
        elif "=" in text:
            options[name] = split_once(word, "=")[1]
        elif re.fullmatch(r"-[A-Za-z]\d+", text):
            options[text[1]] = literal(text[2:], location_of(word))
        elif (
            (name in launcher.switches.split() and (operands or not following.isdecimal()))
            or following[:1] == "-"
            or _is_program(words, index, executables)
        ):
            options[name] = ()
        else:
            options[name] = words[index]
            index += 2 if name == "mca" else 1
    return options, words[index:], unsure


def _first(options: Options, names: str) -> Value | None:
    return next((options[name] for name in names.split() if options.get(name)), None)


def product(*factors: Value | None) -> Value | None:
    """None unless each factor is a number or unknown, as with a range of nodes or `auto`."""
    if causes := causes_of(*filter(None, factors)):
        return (Piece("$GPUS", location_of(factors[0] or ()), causes),)
    count = 1
    for factor in factors:
        if not (match := re.fullmatch(r"([1-9][0-9]{0,6})(?:[-:]\1)?", searchable(factor or ()))):
            return None
        count *= int(match[1])
    return literal(count, location_of(factors[0] or ()))


def _processes(launcher: Launcher, options: Options, launch: ShellLaunch) -> Value | None:
    if launcher.total:
        return product(_first(options, launcher.total))
    nodes, per_node = _first(options, launcher.nodes), _first(options, launcher.per_node)
    if launcher is _TORCHRUN:
        nodes = nodes or launch.variables.get("PET_NNODES", literal(1))
        per_node = per_node or launch.variables.get("PET_NPROC_PER_NODE", literal(1))
        if searchable(per_node) in ("gpu", "auto"):
            per_node = _gpus_per_node(launch.slurm)
    elif not options.keys() & {"H", "hostfile"}:
        nodes = nodes or literal(1)
    # A count that the user did not write here, such as one process by default, is no GPU count.
    return product(per_node, nodes) if _first(options, launcher.per_node) else None


def _gpus_per_node(slurm: Options) -> Value | None:
    value = _first(slurm, "gpus-per-node gres") or ()
    pattern = r"(?:.*:)?(\d+)" if "gpus-per-node" in slurm else r"gpu:(?:[^:,]*:)?(\d+)"
    match = re.fullmatch(pattern, searchable(value))
    return literal(match[1], location_of(value)) if match else None


def slurm_gpus(slurm: Options) -> Value | None:
    """One process drives one GPU, so several tasks on a node count before the GPUs reserved."""
    nodes, tasks = _first(slurm, "N nodes"), _first(slurm, "ntasks-per-node tasks-per-node")
    counts = [product(_first(slurm, "n ntasks")), tasks and product(nodes, tasks)]
    for count in counts:
        if count and searchable(count) not in ("1", searchable(nodes or ())):
            return count
    per_node = _gpus_per_node(slurm)
    return product(_first(slurm, "G gpus")) or (per_node and product(nodes or literal(1), per_node))


def slurm_variables(slurm: Options) -> dict[str, Value]:
    """What Slurm tells a batch script about the allocation that it asked for."""
    nodes, tasks = _first(slurm, "N nodes"), _first(slurm, "ntasks-per-node tasks-per-node")
    values = {
        "NNODES JOB_NUM_NODES": product(nodes),
        "NTASKS NPROCS": product(_first(slurm, "n ntasks")) or product(nodes, tasks),
        "NTASKS_PER_NODE": product(tasks),
        "GPUS_ON_NODE": _gpus_per_node(slurm),
        "GPUS_PER_NODE": _first(slurm, "gpus-per-node"),
    }
    return {f"SLURM_{n}": value for names, value in values.items() for n in names.split() if value}


def _runtime_variables(value: Value) -> Mapping[str, Value]:
    """The `env_vars` of Ray's runtime environment."""
    try:
        variables = json.loads(searchable(value), strict=False)["env_vars"].items()
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}
    return {name: literal(text) for name, text in variables if HOLE not in str(text)}
