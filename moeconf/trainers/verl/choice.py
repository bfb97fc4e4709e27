"""Whether a config of verl's chooses Megatron as its engine."""

from typing import Any

from moeconf.config.plain import shorten
from moeconf.diagnostics import Location
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.hydra.tree import Tree, Unsettled, path_of
from moeconf.syntax.limits import OtherEngine, Refusal
from moeconf.syntax.remarks import Remarks
from moeconf.trainers.verl.roles import ACTOR, SFT, Role
from moeconf.trainers.verl.rules import ENGINE_NOT_SELECTED


def check_engine(
    tree: Tree,
    role: Role,
    remarks: Remarks,
    location: Location | None,
    *,
    has_megatron_keys: bool,
    is_whole: bool,
) -> None:
    """Refuse another engine's job. One that only forgot to choose Megatron is still checked.

    A config that `is_whole` has no unread part that might choose it.
    """
    group = "engine" if role is SFT else "model_engine"
    engine = _chosen_by_groups(tree, group)
    if engine is None and (stated := _stated_in_section(tree, role)):
        engine, location = stated
    if engine == "megatron" or (has_megatron_keys and isinstance(engine, Unsettled)):
        return
    if engine is None and has_megatron_keys:
        if is_whole:
            message = f"Megatron's keys are set, but nothing chooses {group}=megatron"
            location = location or tree.location(*path_of(role.engine))
            hint = f"Add {group}=megatron."
            remarks.report(ENGINE_NOT_SELECTED, message, location, [group], hint)
        return
    message = f"this verl config is no Megatron job: its engine is {_name_of(engine)}"
    refusal = Refusal if isinstance(engine, Unsettled) else OtherEngine
    raise refusal(NOT_A_CONFIG, message, location, f"To train with Megatron, set {group}=megatron.")


def _chosen_by_groups(tree: Tree, group: str) -> Any:
    actor = tree.chosen.get("actor@actor_rollout_ref.actor")
    if isinstance(actor, str) and "$" not in actor:
        return actor.removesuffix("_actor")
    engine = tree.chosen.get(group)
    if engine is None and any("megatron" in name for name in tree.built_in):
        return "megatron"
    return engine


def _stated_in_section(tree: Tree, role: Role) -> tuple[str, Location | None] | None:
    section = path_of(role.engine)
    if role is ACTOR:
        section = section[:-1]
    for key in ("strategy", "_target_"):
        text = tree.at((*section, key))
        if isinstance(text, str):
            engine = "megatron" if ".Mcore" in text else text.rpartition(".")[2]
            return engine, tree.location(*section, key)
    return None


def _name_of(engine: Any) -> str:
    if engine in (None, "dp"):
        return "FSDP"
    return "unknown" if isinstance(engine, Unsettled) else shorten(str(engine))
