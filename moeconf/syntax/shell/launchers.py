"""The commands that only start another, and how to tell their options from that command."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from moeconf.syntax.shell.values import (
    Piece,
    Text,
    Value,
    causes_of,
    literal,
    location_of,
    searchable,
    split_once,
    stands_for_many,
)

Options = dict[str, Value]
Executables = Mapping[str, Collection[str]]
"""Programs that train, each with its subcommands."""
SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
_PROGRAM = re.compile(r"[^=]*\.(py|sh)|(.*/)?(python[\d.]*|torchrun|bash)")
_FARTHEST_PROGRAM = 40


class Launcher(NamedTuple):
    switches: str = ""
    """The options that take no value. Any other takes one, unless a program follows it."""
    valued: str = ""
    """Those that take one even if it looks like a program."""
    operands: int = 0
    """How many words stand between its options and the command."""
    nodes: str = ""
    per_node: str = ""
    total: str = ""
    """The options that count nodes, processes on each, and processes in all."""
    passes: Literal["all", "none", "sudo", "env", "slurm", "mpi", "docker", "apptainer"] = "all"
    """Whose rules say which variables the command gets."""
    joins: bool = False
    """It joins the command's words, and has a shell read them."""
    is_transparent: bool = False
    """The command's output and status are its own."""


TORCHRUN = Launcher(
    "standalone m module no-python run-path use-env", nodes="nnodes", per_node="nproc-per-node"
)
SLURM = Launcher(
    "l label exclusive overlap K kill-on-bad-exit u unbuffered v verbose pty W wait parsable Q H "
    "requeue no-requeue container-writable no-container-mount-home container-remap-root",
    "J job-name export prolog epilog task-prolog task-epilog container-mounts wrap",
    passes="slurm",
)
_MPI = Launcher("allow-run-as-root oversubscribe tag-output", total="np n", passes="mpi")
_DOCKER = Launcher(
    "rm i t d P interactive tty detach privileged init read-only",
    "e env env-file v volume entrypoint name",
    operands=1,
    passes="docker",
)
_APPTAINER = Launcher(
    "nv rocm e cleanenv C containall c contain no-home writable-tmpfs w writable f fakeroot",
    "env env-file B bind",
    operands=1,
    passes="apptainer",
)
_LOCAL = Launcher(is_transparent=True)
LAUNCHERS = {
    "torchrun": TORCHRUN,
    "ft_launcher": TORCHRUN,
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "deepspeed": Launcher(
        "module no-python no-local-rank force-multi no-ssh", nodes="num-nodes", per_node="num-gpus"
    ),
    "accelerate launch": Launcher(
        "m module multi-gpu use-deepspeed use-fsdp", total="num-processes"
    ),
    **dict.fromkeys(["srun", "sbatch", "salloc"], SLURM),
    **dict.fromkeys(["mpirun", "mpiexec"], _MPI),
    "ray job submit": Launcher("no-wait v verbose"),
    "uv run": Launcher(
        "m module frozen locked no-sync all-packages all-extras active isolated no-project v q",
        "env-file",
    ),
    "conda run": Launcher("no-capture-output live-stream"),
    **dict.fromkeys(["micromamba run", "poetry run", "pixi run", "nsys profile"], Launcher()),
    "coverage run": Launcher("m a p"),
    **dict.fromkeys(["docker run", "docker exec", "podman run", "podman exec"], _DOCKER),
    "nvidia-docker run": _DOCKER,
    "enroot start": Launcher("r root w rw", "e env m mount rc", operands=1, passes="docker"),
    "kubectl exec": Launcher("i t stdin tty", operands=1, passes="none"),
    **dict.fromkeys(["singularity exec", "apptainer exec"], _APPTAINER),
    "ssh": Launcher("t T n f q v x X Y A C 4 6", operands=1, passes="none", joins=True),
    "pdsh": Launcher("S N b a", passes="none", joins=True),
    "clush": Launcher("S N b B a L", passes="none", joins=True),
    "tmux new-session": Launcher("d A", joins=True),
    "tmux new": Launcher("d A", joins=True),
    "screen": Launcher("d D m L"),
    "python": Launcher("m u B O OO E I s S q"),
    "env": Launcher("i ignore-environment", passes="env", is_transparent=True),
    "sudo": Launcher("E H n i preserve-env", passes="sudo"),
    "time": Launcher("p v", is_transparent=True),
    "timeout": Launcher("foreground preserve-status", operands=1),
    "taskset": Launcher("c", operands=1),
    "flock": Launcher("n x s", operands=1),
    **dict.fromkeys(["nohup", "exec", "nice", "stdbuf"], _LOCAL),
    **dict.fromkeys(["setsid", "numactl"], Launcher()),
}


class Given(NamedTuple):
    """What a launcher is given."""

    options: list[tuple[str, Value]]
    """In their order, with dashes for underscores, and without the leading ones."""
    command: list[Value]
    unsure: Value
    """An unknown word that may hold more options."""

    def values(self, names: str) -> list[Value]:
        return [value for name, value in self.options if name in names.split()]


def launcher_name(words: list[Value]) -> str | None:
    texts = [re.sub(r"^python[\d.]*$", "python", os.path.basename(searchable(words[0])))]
    texts += map(searchable, words[1:3])
    names = (" ".join(texts[:count]) for count in (1, 2, 3))
    return next((name for name in names if name in LAUNCHERS), None)


def is_program(words: list[Value], index: int, executables: Executables) -> bool:
    """A folder may be named like an executable, so such a name counts only before a subcommand."""
    text, after, *_ = *map(searchable, words[index : index + 2]), "", ""
    return bool(_PROGRAM.fullmatch(text)) or after in executables.get(os.path.basename(text), ())


def command_among(words: list[Value], executables: Executables) -> list[Value]:
    for index in range(min(len(words), _FARTHEST_PROGRAM)):
        is_module = index > 0 and searchable(words[index - 1]) == "-m"
        if is_module or is_program(words, index, executables):
            return words[index:]
    return []


def take_options(words: list[Value], launcher: Launcher, executables: Executables) -> Given:
    options: list[tuple[str, Value]] = []
    unsure: Value = ()
    index, operands = 0, launcher.operands
    while index < len(words):
        word, text = words[index], searchable(words[index])
        index += 1
        if text == "--":
            break
        if text.startswith("-"):
            index += _take_option(words, index, launcher, executables, options, operands > 0)
        elif stands_for_many(word) and _program_follows(words, index, executables):
            unsure = word
        elif operands and not (unsure and _starts_a_command(words, index - 1, executables)):
            operands -= 1
        else:
            return Given(options, words[index - 1 :], unsure)
    return Given(options, words[index:], unsure)


def _program_follows(words: list[Value], start: int, executables: Executables) -> bool:
    ahead = range(start, min(start + _FARTHEST_PROGRAM, len(words)))
    return any(is_program(words, index, executables) for index in ahead)


def _starts_a_command(words: list[Value], index: int, executables: Executables) -> bool:
    """Then an unknown word before it was the image or the host."""
    is_launcher = launcher_name(words[index : index + 3]) is not None
    return is_launcher or " " in searchable(words[index]) or is_program(words, index, executables)


def _take_option(
    words: list[Value],
    following: int,
    launcher: Launcher,
    executables: Executables,
    options: list[tuple[str, Value]],
    awaits_operand: bool,
) -> int:
    """Add the option before `following` to the list, and return how many more words it takes."""
    word = words[following - 1]
    text, switches, valued = searchable(word), launcher.switches.split(), launcher.valued.split()
    name = text.lstrip("-").partition("=")[0].replace("_", "-")
    is_short = not text.startswith("--")
    if re.fullmatch(r"-[A-Za-z]\d+", text) or (is_short and name[1:] and name[0] in valued):
        options.append((text[1], Text(word).slice(2)))
        return 0
    if "=" in text:
        options.append((name, split_once(word, "=")[1]))
        return 0
    if is_short and name[1:] and all(letter in switches for letter in name):
        options += [(letter, ()) for letter in name]
        return 0
    value = searchable(words[following]) if following < len(words) else "-"
    is_switch = name in switches and (awaits_operand or not value.isdecimal())
    is_command = name not in valued and is_program(words, following, executables)
    if is_switch or is_command or value.startswith("-"):
        options.append((name, ()))
        return 0
    takes_two = name in ("mca", "gmca") or (name in ("genv", "env") and is_short)
    if takes_two and "=" not in value and following + 1 < len(words):
        options.append((name, words[following] + literal("=") + words[following + 1]))
        return 2
    options.append((name, words[following]))
    return 1


def first_of(options: Options, names: str) -> Value | None:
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
