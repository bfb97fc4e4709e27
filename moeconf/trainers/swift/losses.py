"""The copies of the logits that ms-swift's own losses hold. scripts/measure_losses measures GRPO's.

SFT, DPO and KTO hand their labels to the model, so their loss is Megatron's.
"""

from moeconf.model.phases import Logits, Loss
from moeconf.trainers.swift.view import SwiftView

_ENTROPY_CHUNK = 512


def _copies(count: int, rows: int | None = None) -> tuple[Logits, ...]:
    return (Logits("float32", count, rows),)


def scoring_loss(is_split: bool) -> Loss:
    """Under TP, log-softmax is written out step by step, and each step leaves a copy."""
    return Loss(moments=(_copies(4 if is_split else 2),), measured=True)


def grpo_loss(is_split: bool, takes_entropy: bool) -> Loss:
    moments = [_copies(2)]
    if takes_entropy:  # it keeps the probabilities, although nothing is trained on it
        moments.append(_copies(2) + _copies(1, _ENTROPY_CHUNK))
    return Loss(_copies(2 if is_split else 1), tuple(moments), measured=True)


def distillation_loss(swift: SwiftView) -> Loss:
    """The least that GKD holds. How much more depends on the divergence and on the responses."""
    if swift.gkd_logits_topk:
        return Loss(_copies(1), (_copies(1),))
    return Loss(_copies(2), (_copies(4),))
