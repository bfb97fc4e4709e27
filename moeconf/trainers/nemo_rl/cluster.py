"""How many of the cluster's GPUs NeMo-RL leaves for training."""

from typing import NamedTuple, NoReturn

from moeconf.config.declare import NonNegativeInt, PositiveInt
from moeconf.config.subject import Unknown
from moeconf.readers.values import Place
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.nemo_rl.rules import BAD_CLUSTER_SPLIT
from moeconf.trainers.nemo_rl.tables import default_of

_COLOCATED = "policy.generation.colocated"
_DISTILLATION = "on_policy_distillation"
_TEACHERS = f"{_DISTILLATION}.non_colocated_teachers"
_NONE_LEFT = "generation, reward models and teachers leave no GPU for training"


class _Share(NamedTuple):
    """Some GPUs of a single node, or else whole nodes."""

    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


def read_gpus(keys: Keys, generates: bool) -> None:
    with keys.making():
        quiet = keys.file.env.gpus is not None or not keys.has("cluster")
        cluster = _Share(
            keys.get("cluster.num_nodes", PositiveInt, quiet=quiet),
            keys.get("cluster.gpus_per_node", PositiveInt, quiet=quiet),
        )
        training = _left_for_training(keys, cluster) if generates else cluster
        keys.reading.gpus = training.gpus
        keys.reading.gpus_per_node = training.gpus_per_node
        spelling = f"cluster: {cluster.nodes} x {cluster.gpus_per_node} GPUs"
        if training.gpus != cluster.gpus:
            spelling += f", of which {training.gpus} train"
        keys.reading.places["gpus"] = Place(keys.place_of("cluster.num_nodes").location, spelling)


def _left_for_training(keys: Keys, cluster: _Share) -> _Share:
    nodes, gpus_per_node = cluster
    if has_reward_model(keys):
        if nodes == 1:
            gpus_per_node -= keys.get("env.reward_model.resources.gpus_per_node", NonNegativeInt)
        else:
            nodes -= keys.get("env.reward_model.resources.num_nodes", NonNegativeInt)
    left = _Share(nodes - _teacher_nodes(keys), gpus_per_node)
    key = "cluster.num_nodes"
    if keys.has(f"{_COLOCATED}.enabled") and not keys.get(f"{_COLOCATED}.enabled", bool):
        key = f"{_COLOCATED}.resources.gpus_per_node"
        left = _without_generation(keys, left)
    if left.nodes < 1 or left.gpus_per_node < 1:
        _refuse(keys, _NONE_LEFT, key)
    return left


def _without_generation(keys: Keys, share: _Share) -> _Share:
    key = f"{_COLOCATED}.resources.gpus_per_node"
    gpus_per_node = keys.get(key, NonNegativeInt | None, default=None)
    nodes = keys.get(f"{_COLOCATED}.resources.num_nodes", NonNegativeInt | None, default=None)
    if share.nodes == 1:
        if not gpus_per_node or nodes not in (None, 1):
            message = "on one node, generation needs gpus_per_node, and no num_nodes above 1"
            _refuse(keys, message, key)
        return _Share(1, share.gpus_per_node - gpus_per_node)
    if not nodes or gpus_per_node != share.gpus_per_node:
        needs = f"num_nodes, and gpus_per_node {share.gpus_per_node}"
        _refuse(keys, f"on several nodes, generation needs {needs}", key)
    return _Share(share.nodes - nodes, share.gpus_per_node)


def gpus_of_generation(keys: Keys) -> int | None:
    """Those of an engine that is not colocated."""
    gpus_per_node = keys.maybe(f"{_COLOCATED}.resources.gpus_per_node", NonNegativeInt | None)
    nodes = keys.maybe(f"{_COLOCATED}.resources.num_nodes", NonNegativeInt | None)
    is_read = keys.reading.gpus is not None  # or else the split is unknown, or refused
    return gpus_per_node * (nodes or 1) if gpus_per_node and is_read else None


def _refuse(keys: Keys, message: str, key: str) -> NoReturn:
    keys.reading.report(BAD_CLUSTER_SPLIT, message, keys.place_of(key).location, [key])
    raise Unknown("gpus")


def has_reward_model(keys: Keys) -> bool:
    for split in ("train", "validation", "default"):
        given = keys.written(f"data.{split}")
        for dataset in given if isinstance(given, list) else [given]:
            if isinstance(dataset, dict) and dataset.get("env_name") == "reward_model":
                return True
    return False


def has_teacher_nodes(keys: Keys) -> bool:
    return keys.is_on(f"{_DISTILLATION}.enabled") and keys.is_on(f"{_TEACHERS}.enabled")


def _teacher_nodes(keys: Keys) -> int:
    if not has_teacher_nodes(keys):
        return 0
    sharing = f"{_DISTILLATION}.deduplicate_shared_teacher_checkpoints"
    shares_models = keys.maybe(sharing, bool, default=default_of(sharing))
    usual_key = f"{_TEACHERS}.default_teacher_cfg.num_nodes"
    usual = keys.get(usual_key, PositiveInt, default=default_of(usual_key))
    models = f"{_DISTILLATION}.teacher_model_by_agent_name"
    nodes_by_teacher: dict[str, int] = {}
    for agent in keys.section(models):
        key = f"{_TEACHERS}.teacher_overrides.{agent}.num_nodes"
        nodes = keys.get(key, PositiveInt, default=usual)
        teacher = keys.get(f"{models}.{agent}", str) if shares_models else agent
        nodes_by_teacher.setdefault(teacher, nodes)
    return sum(nodes_by_teacher.values())
