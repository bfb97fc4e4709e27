"""From a command or a file to verl's whole config."""

import os
import re
from typing import NamedTuple

from moeconf.config.plain import shorten
from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File
from moeconf.rules.files import NOT_A_CONFIG, UNREADABLE
from moeconf.syntax.commands import Cause, Command, Word, inputs_among
from moeconf.syntax.document import Path
from moeconf.syntax.hydra.defaults import compose_primary
from moeconf.syntax.hydra.overrides import Override, apply, split_words
from moeconf.syntax.hydra.tree import ABSENT, Tree, Unsettled, path_of
from moeconf.syntax.limits import Refusal, Unrelated
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.common.keys import HydraLaunch, find_config
from moeconf.trainers.verl import roles
from moeconf.trainers.verl.choice import check_engine
from moeconf.trainers.verl.configs import CONFIG_NAMES
from moeconf.trainers.verl.roles import ACTOR, ENGINE_ALONE, GRID, SFT, Role
from moeconf.trainers.verl.spelling import Spelling
from moeconf.trainers.verl.table import VERL, config_among, default_config

_SHORT_OPTIONS = {"--config-name": "-cn", "--config-path": "-cp", "--config-dir": "-cd"}
_GROUPS = ("model_engine", "engine", "optim")


class _Opened(NamedTuple):
    """The config that a command names."""

    tree: Tree
    overrides: list[Override]
    """The command's, less those that chose among the config's own files."""
    unread: Gap | None = None


def launch_of_file(file: File) -> tuple[HydraLaunch, Role]:
    """The config, and the job that it is chiefly about."""
    tree, remarks = Tree.of(file.document), Remarks()
    role = _role_of_file(tree)
    has_keys = tree.at(path_of(role.engine)) is not ABSENT
    is_whole = bool(CONFIG_NAMES.intersection(tree.built_in))
    check_engine(tree, role, remarks, None, has_megatron_keys=has_keys, is_whole=is_whole)
    if role in (ACTOR, SFT):
        spelling = spelling_for(tree, role, file, is_verls_own=is_whole)
        spelling.check_files(tree)
        remarks.findings += spelling.findings
    _add_defaults(tree, role, file)
    return HydraLaunch(tree, remarks), role


def spelling_for(tree: Tree, role: Role, file: File, is_verls_own: bool) -> Spelling:
    is_recipe = any("dapo" in name for name in tree.built_in)
    return Spelling(_config_of(tree, role), VERL.version(file), is_verls_own and not is_recipe)


def _config_of(tree: Tree, role: Role) -> str:
    return config_among(tree.built_in) if role is ACTOR else "sft"


def _role_of_file(tree: Tree) -> Role:
    if "engine" in tree.root or "sft_trainer_engine" in tree.built_in:
        return SFT
    if "actor_rollout_ref" in tree.root or tree.built_in:
        return ACTOR
    if tree.has_section("megatron"):
        return ENGINE_ALONE._replace(engine="megatron")
    kind = str(tree.root.get("_target_", "Engine")).rpartition(".")[2]
    if "Engine" not in kind:
        message = f"this is verl's {shorten(kind)}, which holds no Megatron job"
        raise Unrelated(NOT_A_CONFIG, message, tree.location("_target_"), "Check the command.")
    return ENGINE_ALONE


def launch_of_command(command: Command, file: File) -> tuple[HydraLaunch, Role]:
    remarks, command = Remarks(), _unwrapped(command)
    takes_value = [*_SHORT_OPTIONS, *_SHORT_OPTIONS.values()]
    options, overrides = split_words(command.words, takes_value, remarks)
    groups = {each.key: each.value for each in overrides if _chooses_a_group(each)}
    role = SFT if "sft_trainer" in command.program or "engine" in groups else ACTOR
    tree, overrides, unread = _open_config(command, file, options, overrides)
    overrides = [each for each in overrides if not _chooses_a_group(each)]
    tree.chosen = tree.chosen | groups

    has_keys = _has_megatron_keys(tree, overrides, role)
    gap = unread or next(iter(remarks.gaps), None)
    if gap and not (has_keys or tree.chosen or tree.built_in):
        message = f"no key is Megatron's, and {gap.what} could not be read"
        refusal = Unrelated if any("fsdp" in each.key for each in overrides) else Refusal
        raise refusal(UNREADABLE, message, command.location, f"Supply it with {gap.remedy}.")
    is_whole = unread is None
    check_engine(
        tree, role, remarks, command.location, has_megatron_keys=has_keys, is_whole=is_whole
    )
    if is_whole:
        spelling = spelling_for(tree, role, file, "verl." in command.program.replace("/", "."))
        spelling.check_files(tree)
        overrides = spelling.check_overrides(tree, overrides)
        remarks.findings += spelling.findings
        _add_defaults(tree, role, file)
    apply(tree, overrides, lambda path: is_whole and _is_in_override_section(path), remarks)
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
    """Whether it chooses among verl's own files."""
    is_option = isinstance(override.value, str | Unsettled) and override.key in _GROUPS
    return is_option or "@" in override.key or "/" in override.key


def _has_megatron_keys(tree: Tree, overrides: list[Override], role: Role) -> bool:
    keys = [override.key for override in overrides]
    # SFT has every engine's keys in one section, so there it takes one of the parallel sizes.
    is_ambiguous = role is SFT and "engine" not in tree.chosen
    if is_ambiguous and not any(role.key(size) in keys for size in GRID):
        return False
    is_in_file = tree.at(path_of(role.engine)) is not ABSENT
    return is_in_file or any(key.startswith(f"{role.engine}.") for key in keys)


def _is_in_override_section(path: Path) -> bool:
    """The keys of the other sections depend on the release, and are `Spelling`'s to judge."""
    return len(path) > 1 and path[-2] in roles.OVERRIDE_SECTIONS


def _option(options: dict[str, Word], name: str) -> Word | None:
    return options.get(name) or options.get(_SHORT_OPTIONS[name])


def _open_config(
    command: Command, file: File, options: dict[str, Word], overrides: list[Override]
) -> _Opened:
    tree, config = Tree(), _option(options, "--config-name")
    if config is None:
        return _Opened(tree, overrides, _gap_of_program(command.program))
    name, shown = config.text.removesuffix(".yaml"), shorten(config.text, 200)
    if config.unknown:
        gap = Gap(Missing.CONFIG_NAME, shown, inputs_among(config.unknown))
        return _Opened(tree, overrides, gap)
    if path := find_config(file, command, _candidates(command, options, name)):
        # An engine that is unknown is judged later, by the keys that are set.
        known = [o for o in overrides if isinstance(o.value, str) or not _chooses_a_group(o)]
        try:
            return _Opened(*compose_primary(path, file.loader, known, CONFIG_NAMES))
        except Unsettled as option:
            gap = Gap(Missing.CONFIG_NAME, shown, inputs_among(option.causes))
            return _Opened(tree, overrides, gap)
    if name in CONFIG_NAMES:
        tree.built_in = [name]
        return _Opened(tree, overrides)
    if "megatron" in name:
        tree.chosen = {"model_engine": "megatron"}
    return _Opened(tree, overrides, Gap(Missing.CONFIG_FILE, shown))


def _gap_of_program(program: str) -> Gap | None:
    """Only of verl's own programs is the config known without its name."""
    if "verl." in program.replace("/", ".") or "dapo" in program:
        return None
    names = re.findall(r"\$\{?(\w+)", program)
    causes = [Cause("argument" if name.isdigit() else "variable", name) for name in names]
    return Gap(Missing.PROGRAM_CONFIG, program, inputs_among(causes))


def _candidates(command: Command, options: dict[str, Word], name: str) -> list[str]:
    """--config-path starts at the program's folder, and --config-dir at the working one."""
    beside = os.path.dirname(command.program.removesuffix(".py").replace(".", "/"))
    usual = os.path.join(beside, "config")
    config_path = _option(options, "--config-path")
    folders = [os.path.join(beside, config_path.text) if config_path else usual]
    if config_dir := _option(options, "--config-dir"):
        folders.append(config_dir.text)
    if name in CONFIG_NAMES:  # only a copy outside verl's own folder can differ
        folders = [folder for folder in folders if os.path.normpath(folder) != usual]
    return [os.path.join(folder, f"{name}.yaml") for folder in folders]


def _add_defaults(tree: Tree, role: Role, file: File) -> None:
    version = VERL.version(file)
    defaults = default_config(_config_of(tree, role), version and version.recorded)
    if role not in (ACTOR, SFT):
        defaults = tree.nested(path_of(role.engine), defaults["engine"], None)
    tree.root = tree.merged(defaults, tree.root)
