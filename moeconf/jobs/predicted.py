"""The checkpoint that one launch of a script will save, for a later launch that loads it."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from moeconf.config.versions import USUAL, Span, minor_of
from moeconf.flags.arguments import Arguments
from moeconf.flags.schedule import last_iteration, schedule_of
from moeconf.jobs.earlier import resolved
from moeconf.model.stored.vocabulary import padded_rows
from moeconf.readers.reading import File, Reading
from moeconf.readers.resuming import Checkpoint
from moeconf.saved import Earlier, RankFolders, SavedCheckpoint
from moeconf.syntax.shell.results import ScriptLaunch, Started
from moeconf.syntax.shell.values import HOLE

_KEEPS_COMMON_STATE_IN_SHARDS = Span(since="0.19")
_SAVES_AN_IDLE_RERUN = Span(since="0.18")
_RENAMED_ITS_BUFFERS = Span(since="0.20")
_INPUTS = ("variable", "argument")
_LAYOUT = [f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")]


class _Saver(NamedTuple):
    reading: Reading
    launch: ScriptLaunch
    start: int | None
    """The iteration at which it begins."""


def predict_checkpoints(readings: Sequence[Reading], file: File) -> None:
    savers: dict[str, _Saver] = {}
    launches: set[int] = set()  # their positions among the script's commands
    for reading in readings:
        if (launch := reading.launch) is None:
            continue
        if reading.checkpoint:
            reading.checkpoint = _with_prediction(
                reading.checkpoint, launch, savers, launches, file
            )
        if flags := reading.views.get("flags"):
            launches.add(len(launch.started.surroundings.commands))
        name = flags and (flags.values.get("save") or _unknown_folder("--save", launch.started))
        if flags and (folder := _place(name, launch.started)):
            if _certainly_saves(reading, flags, launch):
                savers[folder] = _Saver(reading, launch, _first_iteration(reading.checkpoint))
            else:
                savers.pop(folder, None)


def _unknown_folder(flag: str, started: Started) -> str | None:
    """As it is written, if only variables and arguments are unknown in it: those do not change."""
    words = started.command.words
    given = [value for name, value in itertools.pairwise(words) if name.text == flag]
    if given and given[-1].unknown and all(cause.kind in _INPUTS for cause in given[-1].unknown):
        return re.sub(r"\$\{(\w+)\}(?!\w)", r"$\1", given[-1].text)
    return None


def _place(folder: Any, started: Started) -> str | None:
    """A name under which two launches mean the same folder."""
    if not isinstance(folder, str) or not folder or started.surroundings.mounts:
        return None
    return os.path.normpath(os.path.join(started.command.folder or "", folder))


def _certainly_saves(reading: Reading, flags: Arguments, launch: ScriptLaunch) -> bool:
    """A run saves as it ends, whatever its interval. One that a loop repeats is not followed."""
    values = flags.values
    trains = not (flags.has_own_loop or reading.values.get("forward_only"))
    is_plain = values.get("ckpt_format") in ("torch_dist", "torch") and not (
        values.get("ckpt_convert_format") or values.get("non_persistent_ckpt_type")
    )
    return trains and is_plain and launch.started.is_certain and len(launch.positions) == 1


def _with_prediction(
    checkpoint: Checkpoint,
    launch: ScriptLaunch,
    savers: dict[str, _Saver],
    launches: set[int],
    file: File,
) -> Checkpoint:
    if checkpoint.fallback:
        fallback = _with_prediction(checkpoint.fallback, launch, savers, launches, file)
        checkpoint = checkpoint._replace(fallback=fallback)
    folder = checkpoint.folder or _unknown_folder(checkpoint.setting, launch.started)
    saver = savers.get(_place(folder, launch.started) or "")
    if not (saver and folder and checkpoint.tree):
        return checkpoint
    if _may_change_between(folder, saver.launch, launch, launches):
        return checkpoint
    earlier = resolved(saver.reading, file)
    saved = _record(folder, saver, earlier, file)
    if checkpoint.step:
        saved = saved._replace(iteration=checkpoint.step)
    return checkpoint._replace(saved=saved, earlier=earlier._replace(launch=saver.reading.name))


def _may_change_between(
    folder: str, saver: ScriptLaunch, loader: ScriptLaunch, launches: set[int]
) -> bool:
    """By a removal, a copy or a converter, which names the folder or one above it."""
    before, now = saver.started.surroundings, loader.started.surroundings
    between = set(range(len(before.commands), len(now.commands))) - launches
    commands = " ".join(now.commands[position] for position in between)
    words = set(map(os.path.normpath, re.findall(r"[^\s=]+", commands)))
    words |= {path for path in now.written if path not in before.written and path[-1] != "/"}
    names = [os.path.normpath(folder), os.path.abspath(folder)]
    return any(_overlap(word, name) for word in words for name in names)


def _overlap(word: str, folder: str) -> bool:
    word = word.replace(HOLE, "*")
    start, is_pattern, _ = word.partition("*")
    if word.startswith(f"{folder}/"):
        return word.removeprefix(f"{folder}/").startswith(("*", "iter_", "latest_", "release"))
    return f"{folder}/".startswith(start if is_pattern else f"{word}/")


def _first_iteration(checkpoint: Checkpoint | None) -> int | None:
    if checkpoint is None or checkpoint.loading.finetunes:
        return 0
    return checkpoint.saved.iteration if checkpoint.saved else None


def _final_iteration(saver: _Saver, batch: int | None) -> int | None:
    values = saver.reading.views["flags"].values
    last = last_iteration(values, batch)
    if values.get("exit_duration_in_mins", ...) is not None or "exit_interval" not in values:
        return None
    if (interval := values["exit_interval"]) and last:
        start = saver.start
        return None if start is None else min(last, start - start % interval + interval)
    return last


def _objects(values: Mapping[str, Any], earlier: Earlier) -> frozenset[str]:
    """How the names of those entries begin that are neither tensors nor common."""
    reruns = earlier.release in _SAVES_AN_IDLE_RERUN and values.get("rerun_mode") != "disabled"
    is_saved = {
        "rng_state/": values.get("no_save_rng") is False,
        "rerun_state_machine_state/": reruns,
    }
    return frozenset(name for name in is_saved if is_saved[name])


def _record(folder: str, saver: _Saver, earlier: Earlier, file: File) -> SavedCheckpoint:
    values, fields = saver.reading.views["flags"].values, earlier.fields
    arguments = {**values, "world_size": file.env.gpus or saver.reading.gpus}
    arguments["padded_vocab_size"] = padded_rows(values, minor_of(earlier.release or USUAL))
    batch, is_plain = fields.get("global_batch_size"), values["ckpt_format"] == "torch"
    common: dict[str, Any] = {
        "checkpoint_version": 3.1 if earlier.release in _RENAMED_ITS_BUFFERS else 3.0
    }
    if values.get("no_save_optim") is not True:
        is_its_own = values.get("use_checkpoint_opt_param_scheduler") is False
        common["optimizer"] = {}
        common["opt_param_scheduler"] = schedule_of(values, batch) if is_its_own else {}
    if values.get("no_save_rng") is not True:
        common["rng_state"] = {}
    is_reshardable = values.get("dist_ckpt_optim_fully_reshardable")
    if values.get("use_distributed_optimizer") and not is_plain:
        # Where the flag is not known, the format that raises no objection.
        sharding = "dp_reshardable" if is_reshardable is False else "fully_reshardable"
        common["content_metadata"] = {"distrib_optim_sharding_type": sharding}
    saved = SavedCheckpoint(
        folder,
        values["ckpt_format"],
        _final_iteration(saver, batch),
        common=common,
        arguments=arguments,
    )
    if not is_plain:
        in_shards = earlier.release in _KEEPS_COMMON_STATE_IN_SHARDS
        place: Literal["shards", "common.pt"] = "shards" if in_shards else "common.pt"
        return saved._replace(common_state_in=place, objects=_objects(values, earlier))
    if fields.keys() >= set(_LAYOUT):
        return saved._replace(rank_folders=RankFolders(*(fields[name] for name in _LAYOUT)))
    return saved
