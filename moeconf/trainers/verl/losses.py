"""The copies of the logits that verl holds. scripts/measure_losses/verl.py measures them."""

from moeconf.model.phases import Logits, Loss
from moeconf.rules.edits import TP
from moeconf.trainers.verl.lookup import Lookup
from moeconf.trainers.verl.roles import ACTOR, Role

_WIDE = Logits("float32")
"""Megatron's model returns these. The cross entropy turns them into the softmax, in place."""
_BEFORE_WIDENING = (Logits("model"),)

_FORWARD_COLUMNS, _BACKWARD_COLUMNS = 1024, 9504
"""The fused kernels go through the vocabulary in pieces of these sizes."""


def training_loss(verl: Lookup, role: Role) -> Loss:
    if verl.is_fused(role):
        return _fused_training(verl)
    if verl.trains_with_entropy(role):
        # The logits and their softmax wait for the entropy's gradient, and a clone for the other.
        return Loss(kept=(_WIDE._replace(copies=3),), measured=True)
    # The backward pass of the division by the temperature makes a second copy.
    return Loss(kept=(_WIDE,), moments=((_WIDE,),), measured=True)


def reference_loss(verl: Lookup, role: Role) -> Loss:
    if verl.is_fused(role):
        return _fused_scoring()
    return Loss(kept=(_WIDE,), moments=(_BEFORE_WIDENING,), measured=True)


def log_prob_loss(verl: Lookup) -> Loss:
    """That of the actor's pass over fresh samples, which always asks for the entropy."""
    if verl.is_fused(ACTOR):
        return _fused_scoring()
    clone_and_softmax = (_WIDE, _WIDE._replace(rows=verl.entropy_chunk(ACTOR)))
    moments: list[tuple[Logits, ...]] = [clone_and_softmax]
    if verl.switch(f"{ACTOR.section}.calculate_sum_pi_squared") and not verl.has_v1_trainer():
        moments.append((_WIDE._replace(copies=3),))
    return Loss(kept=(_WIDE,), moments=tuple(moments), measured=True)


def _fused_scoring() -> Loss:
    """Four running values for each token and piece of the vocabulary."""
    return Loss(moments=((Logits("float32", 4 / _FORWARD_COLUMNS),),), measured=True)


def _fused_training(verl: Lookup) -> Loss:
    vocabulary, hidden, tp = map(verl.size_of_job, ("vocab_size", "hidden_size", TP))
    backward = [Logits("model", columns=_BACKWARD_COLUMNS)]
    if vocabulary and hidden and tp:
        if last_piece := vocabulary // tp % _BACKWARD_COLUMNS:  # it is copied out of the buffer
            backward.append(Logits("model", columns=last_piece))
        # The gradients of the output layer's weight and input.
        backward += [Logits("model", rows=hidden), Logits("model", columns=hidden)]
    return Loss(moments=(tuple(backward),), measured=True)
