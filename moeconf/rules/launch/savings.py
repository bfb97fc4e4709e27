"""Changes that free memory and leave the model, the global batch and the precision alone."""

from collections.abc import Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import has_experts
from moeconf.model.memory.state import offloaded_share
from moeconf.model.phases import Cost
from moeconf.rules.edits import CP, EP, PP, TP


class Saving(NamedTuple):
    cost: Cost
    edit: Edit


def savings(c: Subject) -> Iterator[Saving]:
    """Proposals, the cheapest first. Whether one is valid, and what it saves, is yet to be seen."""
    for cost, applies, edit in _proposals(c):
        if applies and (changed := {k: new for k, new in edit.items() if getattr(c, k) != new}):
            yield Saving(cost, changed)


def _proposals(c: Subject) -> Iterator[tuple[Cost, object, Edit]]:
    experts, full = has_experts(c), c.recompute_granularity == "full"
    tp, cp = c.tensor_model_parallel_size, c.context_parallel_size
    selective = c.recompute_granularity == "selective"

    def recompute(*modules: str) -> Edit:
        both = dict.fromkeys([*(c.recompute_modules if selective else ()), *modules])
        return {"recompute_granularity": "selective", "recompute_modules": list(both)}

    yield "none", c.use_distributed_optimizer is False, {"use_distributed_optimizer": True}
    yield "none", tp > 1, {"sequence_parallel": True}
    yield "none", True, {"bias_activation_fusion": True}
    yield "none", c.attention_backend == "unfused", {"attention_backend": "auto"}
    native = c.cross_entropy_loss_fusion and c.cross_entropy_fusion_impl == "native"
    yield "slight", native, {"cross_entropy_loss_fusion": False}
    cheap = ["layernorm"] if experts or c.multi_latent_attention else []
    if experts and c.moe_grouped_gemm and c.transformer_impl != "local":
        cheap.append("moe_act")
    if c.multi_latent_attention:
        cheap.append("mla_up_proj")
    yield "slight", cheap and not full, recompute(*cheap)
    size = c.micro_batch_size or 1
    for smaller in dict.fromkeys([size // 2, 1]):
        yield "slight", size > 1 and not c.max_tokens_per_gpu, {"micro_batch_size": smaller}
    if tokens := c.max_tokens_per_gpu:
        yield "slight", tokens > 1, {"max_tokens_per_gpu": tokens // 2}
    yield "slight", experts, {EP: 2 * c.expert_model_parallel_size}
    yield "moderate", True, {PP: 2 * c.pipeline_model_parallel_size}
    yield "moderate", True, {TP: 2 * tp, "sequence_parallel": True}
    yield "moderate", True, {CP: 2 * cp}
    yield "moderate", not full, recompute("core_attn")
    yield "high", not full, recompute(*cheap, "moe" if experts else "mlp")
    every_layer = {"recompute_method": "uniform", "recompute_num_layers": 1}
    unset = {"recompute_modules": None} if selective else {}
    yield "high", True, {"recompute_granularity": "full", **every_layer, **unset}
    offload = {
        "use_distributed_optimizer": True,
        "use_precision_aware_optimizer": True,
        "optimizer_cpu_offload": True,
        "optimizer_offload_fraction": 1.0,
    }
    yield "very high", not c.forward_only, offload
    # These two free the host.
    yield "none", c.optimizer_cpu_offload, {"optimizer_cpu_offload": False}
    yield "none", offloaded_share(c) > 0.5, {"optimizer_offload_fraction": 0.5}
