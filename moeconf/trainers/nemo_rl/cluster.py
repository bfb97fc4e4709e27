"""How many of the cluster's GPUs NeMo-RL leaves for training."""

from moeconf.config.declare import NonNegativeInt, PositiveInt
from moeconf.config.subject import Unknown
from moeconf.readers.values import Place
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.nemo_rl.rules import BAD_CLUSTER_SPLIT

_COLOCATED = "policy.generation.colocated"
_TEACHERS = "on_policy_distillation.non_colocated_teachers"


def read_gpus(keys: Keys) -> None:
    with keys.making():
        quiet = keys.file.env.gpus is not None or not keys.has("cluster")
        nodes = all_nodes = keys.get("cluster.num_nodes", PositiveInt, quiet=quiet)
        width = all_width = keys.get("cluster.gpus_per_node", PositiveInt, quiet=quiet)
        if not any(map(keys.has, ("sft", "dpo", "rm"))):  # these generate nothing
            nodes, width = _after_generation(keys, nodes, width)
        keys.reading.gpus = nodes * width
        spelling = f"cluster: {all_nodes} x {all_width} GPUs"
        if nodes * width != all_nodes * all_width:
            spelling += f", of which {nodes * width} train"
        keys.reading.places["gpus"] = Place(keys.place_of("cluster.num_nodes").location, spelling)


def _after_generation(keys: Keys, nodes: int, width: int) -> tuple[int, int]:
    if _has_reward_model(keys):
        if nodes == 1:
            width -= keys.get("env.reward_model.resources.gpus_per_node", NonNegativeInt)
        else:
            nodes -= keys.get("env.reward_model.resources.num_nodes", NonNegativeInt)
    nodes -= _teacher_nodes(keys)
    key, fault = "cluster.num_nodes", None
    if keys.has(f"{_COLOCATED}.enabled") and not keys.get(f"{_COLOCATED}.enabled", bool):
        key = f"{_COLOCATED}.resources.gpus_per_node"
        its_width = keys.get(key, NonNegativeInt | None, None)
        its_nodes = keys.get(f"{_COLOCATED}.resources.num_nodes", NonNegativeInt | None, None)
        if nodes == 1:
            if not its_width or its_nodes not in (None, 1):
                fault = "on one node, generation needs gpus_per_node, and no num_nodes above 1"
            width -= its_width or 0
        else:
            if not its_nodes or its_width != width:
                fault = f"on several nodes, generation needs num_nodes, and gpus_per_node {width}"
            nodes -= its_nodes or 0
    if fault or min(nodes, width) < 1:
        message = fault or "generation, reward models and teachers leave no GPU for training"
        keys.reading.report(BAD_CLUSTER_SPLIT, message, keys.place_of(key).location, [key])
        raise Unknown("gpus")
    return nodes, width


def _has_reward_model(keys: Keys) -> bool:
    parts = [keys.written(f"data.{name}") for name in ("train", "validation", "default")]
    datasets = [entry for part in parts for entry in (part if isinstance(part, list) else [part])]
    return any(isinstance(d, dict) and d.get("env_name") == "reward_model" for d in datasets)


def _teacher_nodes(keys: Keys) -> int:
    if not (keys.maybe("on_policy_distillation.enabled") and keys.maybe(f"{_TEACHERS}.enabled")):
        return 0
    is_shared = keys.maybe(
        "on_policy_distillation.deduplicate_shared_teacher_checkpoints", bool, True
    )
    usual = keys.get(f"{_TEACHERS}.default_teacher_cfg.num_nodes", PositiveInt, 1)
    nodes: dict[str, int] = {}
    models = "on_policy_distillation.teacher_model_by_agent_name"
    for alias in keys.section(models):
        own = keys.get(f"{_TEACHERS}.teacher_overrides.{alias}.num_nodes", PositiveInt, usual)
        nodes.setdefault(keys.get(f"{models}.{alias}", str) if is_shared else alias, own)
    return sum(nodes.values())
