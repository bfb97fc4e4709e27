"""Buffers that libraries allocate once, and that belong to no layer."""

from moeconf.config.subject import Subject
from moeconf.model.backend import has_our_experts
from moeconf.model.blocks import ends
from moeconf.model.parameters import Model

MIB = 2**20
_TORCH_THREADS = 2
"""torch has a cuBLAS workspace for the forward pass, and one for autograd's thread."""
_GROUPED_GEMM_STREAMS, _TP_OVERLAP_STREAMS = 4, 3
"""Transformer Engine has one for each stream. Each is 32 MiB since Hopper."""


def workspaces(c: Subject, model: Model) -> dict[str, float]:
    s, device = model.sheet(ends.final_norm), c.env.accelerator
    hopper = not (device and device.capability and device.capability < (9, 0))
    torch = (32 if hopper or c.deterministic_mode else 8) * _TORCH_THREADS
    grouped = c.num_moe_experts and c.moe_grouped_gemm and not has_our_experts(c)
    streams = 1 + (_GROUPED_GEMM_STREAMS if grouped else 0)
    streams += _TP_OVERLAP_STREAMS if c.tp_comm_overlap else 0
    engine = (32 if hopper else 4) * streams if s.engine else 0
    found: dict[str, float] = {"cuBLAS workspaces": (torch + engine) * MIB}
    if not s.engine:  # Megatron's own attention reserves one set of scores, and has a mask
        heads = c.num_attention_heads / s.tp
        found["attention buffer"] = s.load.sequence * (s.tokens * heads * s.item + s.load.sequence)
    if c.fine_grained_activation_offloading and not c.forward_only:
        # Megatron leaves the last tensors of each module on the GPU, since they are needed first.
        found["never offloaded"] = max(model.sheet(kind).offloaded for kind in set(model.kinds))
    # The gradient that flows along the residual stream, and the one that the next stage sent.
    in_transit = 2 if c.pipeline_model_parallel_size > 1 else 1
    found["hidden states in transit"] = s.residual * in_transit
    return found


def deferred_logits(c: Subject, model: Model, micro_batches: int) -> float:
    """The output layer's inputs and gradients that wait for the end of the step."""
    if not c.defer_embedding_wgrad_compute:
        return 0
    s = model.sheet(ends.final_norm)
    waiting = min(c.wgrad_deferral_limit or micro_batches, micro_batches - 1)
    return waiting * (s.tokens * ends.padded_vocabulary(c) / s.tp * s.item + s.hidden)
