"""Bugs in Megatron Bridge's LoRA. They follow its version, and not Megatron's."""

from collections.abc import Iterator

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import has_experts
from moeconf.model.trainer_stack import ADAPTERS, Adapters, bridge_version
from moeconf.rules.bugs.declare import Evidence, known_bug
from moeconf.rules.declare import BY_LAYOUT, ONLY_THE_NORM, Problem, Problems
from moeconf.rules.edits import EP, ETP, TP
from moeconf.rules.launch.experts import has_grouped_experts

_UTILS = "bridge/peft/utils.py"
_FUSION, _OVERLAP = "gradient_accumulation_fusion", "moe_shared_expert_overlap"


def _of_bridge(c: Subject) -> Adapters | None:
    adapters: Adapters = c.views[ADAPTERS]
    is_in_use = adapters.made_by == "bridge" and c.finetuning_type == "lora"
    return adapters if is_in_use and has_experts(c) else None


def _is_copied_over_ep(c: Subject) -> bool:
    """Whether each EP rank holds a copy of an adapter that all experts share."""
    adapters = _of_bridge(c)
    if adapters is None or c.expert_model_parallel_size == 1 or not has_grouped_experts(c):
        return False
    has_no_other_kind = bridge_version(c) < (0, 5)
    return (has_no_other_kind or c.lora_expert_sharing == "both") and adapters.are_on_experts(c)


@known_bug(
    "BUG301",
    "keep the routed experts out of target_modules, or from Bridge 0.5 on set "
    f"share_expert_adapters: false. From 0.6 on, {_FUSION}: false is enough.",
    Evidence(
        _UTILS,
        {"0.3": 415, "0.4": 415, "0.5": 1180, "0.6": 1285, "0.8": 1077},
        "NVIDIA-NeMo/Megatron-Bridge/pull/6009",
    ),
    bad="LoRA on grouped experts, with EP 2 and Megatron Bridge 0.5",
    mended_in="In its own training loop, Megatron Bridge 0.8",
    scope=ADAPTERS,
    covers=("BUG304",),
)
def shared_adapters_differ_between_ranks(c: Subject) -> Problems:
    """By default, all routed experts of a layer share one adapter, of which each EP rank holds a
    copy. Bridge 0.3 and 0.4 never add up the copies' gradients. 0.5 does, but starts them from
    different values. From 0.5 on, the sum misses gradients that are accumulated by the fused
    kernel, unless 0.8 runs the training loop itself."""
    if not _is_copied_over_ep(c):
        return
    version = bridge_version(c)
    message = "the EP ranks' copies of the experts' shared adapters {} (in Megatron Bridge {}.{})"
    if version < (0, 6):
        yield Problem(message.format("do not stay equal", *version), (EP, "finetuning_type"))
        return
    is_mended = version >= (0, 8) and c.views[ADAPTERS].in_bridges_loop
    if not is_mended and c.gradient_accumulation_fusion:
        yield Problem(
            message.format(f"drift apart under {_FUSION}", *version),
            (_FUSION, EP, "finetuning_type"),
            fixes=[{_FUSION: False}],
        )


def _unsliced(c: Subject) -> Iterator[Edit]:
    yield {ETP: 1}
    yield {ETP: 1, EP: c.expert_tensor_parallel_size * c.expert_model_parallel_size}


@known_bug(
    "BUG302",
    f"set {ETP}: 1.",
    Evidence(
        _UTILS,
        {"0.3": 597, "0.4": 597, "0.5": 1088, "0.6": 1181, "0.8": 1439},
        "NVIDIA-NeMo/Megatron-Bridge/issues/5634",
    ),
    bad="LoRA on the routed experts, with ETP 2",
    scope=ADAPTERS,
    tags=(BY_LAYOUT,),
)
def adapters_ignore_sliced_experts(c: Subject) -> Problems:
    """With ETP, an expert's layers leave their communication to the dispatcher. Bridge's adapters
    do not allow for that, so their output and their gradients are wrong. Adapters for each expert
    may get no gradient at all."""
    adapters, etp = _of_bridge(c), c.expert_tensor_parallel_size
    if not adapters or etp == 1 or c.lora_expert_sharing == "outer":  # that kind was not examined
        return
    if adapters.are_on_experts(c):
        yield Problem(
            f"with {ETP} {etp}, Megatron Bridge's adapters on the experts compute wrong outputs "
            "and gradients",
            (ETP, "finetuning_type"),
            fixes=_unsliced(c),
        )


@known_bug(
    "BUG303",
    f"set {_OVERLAP}: false.",
    Evidence(
        _UTILS,
        {"0.3": 83, "0.4": 83, "0.5": 493, "0.6": 522, "0.8": 526},
        "NVIDIA-NeMo/Megatron-Bridge/pull/6089",
    ),
    bad=f"LoRA on the shared expert, with TP 2 and {_OVERLAP}",
    fix={_OVERLAP: False},
    scope=ADAPTERS,
)
def overlap_sums_the_shared_experts_adapter_again(c: Subject) -> Problems:
    """An overlapped shared expert sums its output over the TP ranks by itself. The adapter of its
    second projection has summed its own already, and so counts TP times."""
    adapters, tp = _of_bridge(c), c.tensor_model_parallel_size
    if not adapters or tp == 1 or not c.moe_shared_expert_intermediate_size:
        return
    if c.moe_shared_expert_overlap and adapters.are_on(c, "shared_experts", "linear_fc2"):
        yield Problem(
            f"with TP {tp} and {_OVERLAP}, Megatron Bridge's adapter on the shared expert counts "
            f"{tp} times",
            (_OVERLAP, TP, "finetuning_type"),
        )


@known_bug(
    "BUG304",
    "keep the routed experts out of target_modules, or set share_expert_adapters: false.",
    Evidence(_UTILS, {"0.5": 890, "0.6": 927, "0.8": 1131}),
    bad="LoRA on grouped experts, with EP 2",
    scope=ADAPTERS,
    tags=(ONLY_THE_NORM,),
)
def norm_counts_copied_adapters(c: Subject) -> Problems:
    """Each EP rank holds a copy of the adapter that the routed experts share, with the whole
    gradient. The copies pass for different experts' weights, so the norm counts all of them."""
    if _is_copied_over_ep(c):
        ep = c.expert_model_parallel_size
        yield Problem(
            f"with EP {ep}, the gradient norm counts the experts' shared adapters {ep} times, so "
            "clipping does too much",
            (EP, "finetuning_type"),
        )
