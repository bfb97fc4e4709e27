"""From a command or a file to verl's whole config, and to the jobs that it starts."""

import os
import re
from typing import Any

from moeconf.config.plain import shorten
from moeconf.diagnostics import Location
from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File
from moeconf.rules.files import NOT_A_CONFIG, UNREADABLE
from moeconf.syntax.commands import Command, Word, inputs_among
from moeconf.syntax.hydra.defaults import compose_primary
from moeconf.syntax.hydra.overrides import Override, apply, split_words
from moeconf.syntax.hydra.tree import ABSENT, Tree, Unsettled, path_of
from moeconf.syntax.limits import OtherEngine, Refusal
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.keys import HydraLaunch, find_config
from moeconf.trainers.verl import names
from moeconf.trainers.verl.configs import CONFIG_NAMES
from moeconf.trainers.verl.names import ACTOR, ENGINE_ALONE, SFT, Role
from moeconf.trainers.verl.rules import ENGINE_NOT_SELECTED

_OPTIONS = {"--config-name": "-cn", "--config-path": "-cp", "--config-dir": "-cd"}
_GROUPS = ("model_engine", "engine", "optim")


def launch_of_file(file: File) -> tuple[HydraLaunch, Role]:
    """The config, and the job that it is chiefly about."""
    tree, remarks = Tree.of(file.document), Remarks()
    role = ACTOR
    if "engine" in tree.root or "sft_trainer_engine" in tree.built_in:
        role = SFT
    elif "actor_rollout_ref" not in tree.root and not tree.built_in:
        role = ENGINE_ALONE._replace(engine="megatron" * tree.has_section("megatron"))
        kind = str(tree.root.get("_target_", "Engine")).rpartition(".")[2][:100]
        if not (role.engine or "Engine" in kind):
            message = f"this is verl's {kind}, which holds no Megatron job"
            raise Refusal(NOT_A_CONFIG, message, tree.location("_target_"), "Check the command.")
    is_whole = bool(CONFIG_NAMES.intersection(tree.built_in))
    _check_engine(tree, role, tree.at(path_of(role.engine)) is not ABSENT, is_whole, remarks, None)
    _add_defaults(tree, role)
    return HydraLaunch(tree, remarks), role


def launch_of_command(command: Command, file: File) -> tuple[HydraLaunch, Role]:
    remarks, command = Remarks(), _unwrapped(command)
    options, overrides = split_words(command.words, [*_OPTIONS, *_OPTIONS.values()], remarks)
    groups = {o.key: o.value for o in overrides if _chooses_a_group(o)}
    role = SFT if "sft_trainer" in command.program or "engine" in groups else ACTOR
    config, *folders = (options.get(long) or options.get(_OPTIONS[long]) for long in _OPTIONS)
    tree, unread, overrides = _open_config(command, file, config, folders, overrides)
    overrides = [o for o in overrides if not _chooses_a_group(o)]
    tree.chosen = tree.chosen | groups
    is_addressed = any(o.key.startswith(f"{role.engine}.") for o in overrides)
    is_addressed |= tree.at(path_of(role.engine)) is not ABSENT
    if role is SFT and "engine" not in tree.chosen:  # the other engines' keys stand there too
        is_addressed &= any(o.key.removeprefix("engine.") in names.GRID for o in overrides)
    if (unsure := unread or next(iter(remarks.gaps), None)) and not (
        is_addressed or tree.chosen or tree.built_in
    ):
        message = f"no key is Megatron's, and {unsure.what} could not be read"
        raise Refusal(UNREADABLE, message, command.location, f"Supply it with {unsure.remedy}.")
    _check_engine(tree, role, is_addressed, unread is None, remarks, command.location)
    if unread is None:
        _add_defaults(tree, role)
    is_known = unread is None
    apply(tree, overrides, lambda path: is_known and _is_free_form(path), remarks)
    return HydraLaunch(tree, remarks, command, unread), role


def _unwrapped(command: Command) -> Command:
    """The program may stand behind a site's own launcher."""
    for index, word in enumerate(command.words):
        if re.fullmatch(r"(verl|recipe)(\.\w+)+|[\w./-]+\.py", word.text):
            return command._replace(program=word.text, words=command.words[index + 1 :])
        if re.match(r"[+\w]+\.[\w.]+=", word.text):
            break
    return command


def _chooses_a_group(override: Override) -> bool:
    is_option = isinstance(override.value, str | Unsettled) and override.key in _GROUPS
    return is_option or any(mark in override.key for mark in "@/")


def _is_free_form(path: tuple[Any, ...]) -> bool:
    """Of these sections alone is every default known here, and no other release has more."""
    return len(path) > 1 and path[-2] in names.OVERRIDE_SECTIONS


def _open_config(
    command: Command,
    file: File,
    config: Word | None,
    folders: list[Word | None],
    overrides: list[Override],
) -> tuple[Tree, Gap | None, list[Override]]:
    tree = Tree()
    if config is None:
        is_verls = "verl." in command.program.replace("/", ".") or "dapo" in command.program
        inputs = inputs_among(re.findall(r"\$\{?(\w+)", command.program))
        return (
            tree,
            None if is_verls else Gap(Missing.PROGRAM_CONFIG, command.program, inputs),
            overrides,
        )
    name, shown = config.text.removesuffix(".yaml"), shorten(config.text, 200)
    if config.unknown:
        return tree, Gap(Missing.CONFIG_NAME, shown, inputs_among(config.unknown)), overrides
    # Hydra takes --config-path from the program's folder, and --config-dir from the working one.
    program = command.program.removesuffix(".py").replace(".", "/")
    beside, (path, extra) = os.path.dirname(program), folders
    places = [
        os.path.join(beside, path.text if path else "config"),
        *([extra.text] if extra else []),
    ]
    if name in CONFIG_NAMES:  # only a copy outside verl's own folder can differ
        places = [p for p in places if os.path.normpath(p) != os.path.join(beside, "config")]
    if found := find_config(file, command, [os.path.join(p, f"{name}.yaml") for p in places]):
        known = [o for o in overrides if isinstance(o.value, str) or not _chooses_a_group(o)]
        try:
            tree, overrides = compose_primary(found, file.loader, known, CONFIG_NAMES)
        except Unsettled as option:
            return tree, Gap(Missing.CONFIG_NAME, shown, inputs_among(option.variables)), overrides
        return tree, None, overrides
    if name in CONFIG_NAMES:
        tree.built_in = [name]
        return tree, None, overrides
    if "megatron" in name:
        tree.chosen = {"model_engine": "megatron"}
    return tree, Gap(Missing.CONFIG_FILE, shown), overrides


def _check_engine(
    tree: Tree,
    role: Role,
    is_addressed: bool,
    is_whole: bool,
    remarks: Remarks,
    location: Location | None,
) -> None:
    """Refuse another engine's job. One that only forgot to choose Megatron is still checked."""
    group = "engine" if role is SFT else "model_engine"
    engine = tree.chosen.get(group)
    if isinstance(actor := tree.chosen.get("actor@actor_rollout_ref.actor"), str):
        engine = engine if "$" in actor else actor.removesuffix("_actor")
    if engine is None and any("megatron" in name for name in tree.built_in):
        engine = "megatron"
    section = path_of(role.engine)[: -1 if role is ACTOR else None]
    for key in ("strategy", "_target_"):
        if engine is None and isinstance(text := tree.at((*section, key)), str):
            engine = "megatron" if ".Mcore" in text else text.rpartition(".")[2]
            location = tree.location(*section, key)
    if engine == "megatron" or (is_addressed and isinstance(engine, Unsettled)):
        return
    if engine is None and is_addressed:
        if is_whole:
            message = f"Megatron's keys are set, but nothing chooses {group}=megatron"
            location = location or tree.location(*path_of(role.engine))
            remarks.report(
                ENGINE_NOT_SELECTED, message, location, [group], f"Add {group}=megatron."
            )
        return
    name = (
        "FSDP" if engine in (None, "dp") else "unknown" if isinstance(engine, Unsettled) else engine
    )
    message = f"this verl config is no Megatron job: its engine is {str(name)[:100]}"
    refusal = Refusal if isinstance(engine, Unsettled) else OtherEngine
    raise refusal(NOT_A_CONFIG, message, location, f"To train with Megatron, set {group}=megatron.")


def _add_defaults(tree: Tree, role: Role) -> None:
    defaults = {ACTOR: names.PPO_DEFAULTS, SFT: names.SFT_DEFAULTS}.get(role, names.ENGINE)
    below = () if role.model else path_of(role.engine)
    tree.root = tree.merged(tree.nested(below, tree.placed(defaults, None), None), tree.root)
