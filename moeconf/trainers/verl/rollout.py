"""The roll-out engine, as verl starts it."""

from typing import Any, Literal

from moeconf.config.declare import PositiveFraction, PositiveInt
from moeconf.config.subject import Unknown
from moeconf.config.suggestions import suggest
from moeconf.model.rollout import Precision, Rollout
from moeconf.syntax.hydra.tree import MISSING
from moeconf.trainers.verl.lookup import Lookup
from moeconf.trainers.verl.roles import ACTOR, ROLLOUT

NAME = f"{ROLLOUT}.name"
FREES_CACHE = f"{ROLLOUT}.free_cache_engine"
SHARE = f"{ROLLOUT}.gpu_memory_utilization"
_KEYS = {
    "tp": f"{ROLLOUT}.tensor_model_parallel_size",
    "dp": f"{ROLLOUT}.data_parallel_size",
    "ep": f"{ROLLOUT}.expert_parallel_size",
    "precision": f"{ROLLOUT}.quantization",
    "share": SHARE,
    "model_length": f"{ROLLOUT}.max_model_len",
}
_OWN_NAMES = {
    "vllm": {"share": "gpu_memory_utilization", "model_length": "max_model_len"},
    "sglang": {"share": "mem_fraction_static", "model_length": "context_length", "ep": "ep_size"},
}
"""What the engines call these. In `engine_kwargs`, they win over verl's keys."""

Kind = Literal["vllm", "sglang"]
_ENGINES = ("vllm", "sglang", "trtllm")


def is_unnamed(verl: Lookup) -> bool:
    """verl has no default for the engine, so a file that leaves it out expects an override."""
    return bool(verl.keys.written(NAME) == MISSING)


def read_rollout(verl: Lookup) -> Rollout | None:
    """None for an engine that is not modelled. Raises `Unknown`."""
    kind: Kind = "vllm" if is_unnamed(verl) else verl.value(NAME)
    if _is_misspelt(str(kind)):
        engines: Any = Literal[_ENGINES]
        verl.keys.get(NAME, engines)  # reports the slip
    if kind not in ("vllm", "sglang") or verl.switch(f"{ROLLOUT}.disaggregation.enabled"):
        return None
    own = f"{ROLLOUT}.engine_kwargs.{kind}"
    keys = dict(_KEYS)
    for attribute, name in _OWN_NAMES[kind].items():
        if verl.value(f"{own}.{name}") is not None:
            keys[attribute] = f"{own}.{name}"

    tp, dp, ep = (verl.keys.get(keys[size], PositiveInt, 1) for size in ("tp", "dp", "ep"))
    if kind == "sglang":
        tp, dp = tp * dp, dp if verl.switch(f"{own}.enable_dp_attention") else 1
    colocated = verl.switch("actor_rollout_ref.hybrid_engine", default=True)
    longest = _longest_sample(verl)
    length = verl.keys.get(keys["model_length"], PositiveInt | None, None, quiet=True)
    if length is None and verl.is_before("0.7"):
        length = longest
    has_fp8_cache = str(verl.value(f"{own}.kv_cache_dtype")).startswith("fp8")
    return Rollout(
        kind,
        colocated,
        tp=tp,
        ep=ep,
        dp=dp,
        gpus=None if colocated else _own_gpus(verl),
        precision=_precision(verl),
        cache_precision="fp8" if has_fp8_cache else "model",
        share=verl.keys.get(keys["share"], PositiveFraction, quiet=True),
        model_length=length,
        longest_sample=longest,
        sleep=_sleep(verl, kind),
        leaves_gpus_idle=not colocated,
        keys=keys,
        locations={name: verl.keys.place_of(key).location for name, key in keys.items()},
    )


def _is_misspelt(name: str) -> bool:
    """Any other name may be that of a plug-in, such as `vllm2`."""
    return not name.startswith(_ENGINES) and suggest(name, _ENGINES) is not None


def _longest_sample(verl: Lookup) -> int | None:
    try:
        return verl.count(f"{ROLLOUT}.prompt_length") + verl.count(f"{ROLLOUT}.response_length")
    except Unknown:
        return None


def _own_gpus(verl: Lookup) -> int | None:
    """The asynchronous trainers give them in a section at the top, by default one node of 8."""
    try:
        return verl.count("rollout.nnodes", 1) * verl.count("rollout.n_gpus_per_node", 8)
    except Unknown:
        return None


def _precision(verl: Lookup) -> Precision:
    if verl.switch(ACTOR.key("qat.enable")):
        return "fp4"
    named: dict[Any, Precision] = {"fp8": "fp8", "torchao": "plain fp8"}
    return named.get(str(verl.value(_KEYS["precision"])), verl.keys.reading.stored_precision)


def _sleep(
    verl: Lookup, kind: Kind
) -> Literal["never", "keeps weights", "weights to host", "drops weights"]:
    if not (verl.switch(FREES_CACHE, True) and verl.switch(f"{ROLLOUT}.enable_sleep_mode", True)):
        return "never"
    # An engine that is only sent adapters, or that has a drafter, must not lose its weights.
    lora, mtp = f"{ACTOR.model}.lora", f"{ACTOR.model}.mtp"
    gets_adapters = verl.switch(f"{lora}.rank") and not verl.switch(f"{lora}.merge")
    if kind == "sglang":
        return "keeps weights" if gets_adapters else "weights to host"
    drafts = verl.switch(f"{mtp}.enable") and verl.switch(f"{mtp}.enable_rollout")
    is_on_npu = verl.value("trainer.device") == "npu"
    return "weights to host" if gets_adapters or drafts or is_on_npu else "drops weights"
