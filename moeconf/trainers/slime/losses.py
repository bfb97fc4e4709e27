"""The copies of the logits that slime's loss holds. scripts/measure_losses measures them.

The model hands over float32 logits for the whole micro-batch, prompts included. A temperature
copies them, and top-p adds a mask. The softmax is one more copy, or two under top-p with entropy.
"""

from moeconf.model.phases import Logits, Loss
from moeconf.trainers.slime.view import SlimeView

_CAST = (Logits("model"), Logits("float32"))


def scoring_loss(slime: SlimeView) -> Loss:
    """A pass without gradients, which drops each chunk's softmax."""
    masks = slime.rollout_top_p != 1
    softmaxes = 2 if masks and slime.use_rollout_entropy else 1
    fullest = (
        Logits("float32", 1 if slime.rollout_temperature == 1 else 2),
        Logits("float32", softmaxes, _chunk(slime)),
        *(_masks(slime) if masks else ()),
    )
    return Loss(moments=(_CAST, fullest), measured=True)


def training_loss(slime: SlimeView) -> Loss:
    """A custom loss is taken to start as the policy's does."""
    is_policy = slime.loss_type != "sft_loss"
    scales = slime.rollout_temperature != 1
    masks = is_policy and slime.rollout_top_p != 1
    trains_entropy = is_policy and slime.entropy_coef != 0
    softmaxes = 2 if masks and trains_entropy else 1
    saved = softmaxes + 1 if trains_entropy else softmaxes  # the entropy needs the logits again
    kept = 1 if slime.recompute_loss_function else saved

    forward = [Logits("float32", (2 if scales else 1) + softmaxes - kept)]
    if masks:
        forward += _masks(slime)
    if masks and not trains_entropy:  # the entropy is still logged
        forward.append(Logits("float32", rows=_chunk(slime)))

    if slime.recompute_loss_function and (scales or not trains_entropy):
        saved += 1  # the logits from which it starts again
    backward = [Logits("float32", saved - kept)]
    if trains_entropy:
        backward.append(Logits("float32", rows=_chunk(slime)))
    measured = slime.loss_type != "custom_loss"
    return Loss((Logits("float32", kept),), (tuple(forward), tuple(backward)), measured)


def _chunk(slime: SlimeView) -> int | None:
    return slime.log_probs_chunk_size if slime.log_probs_chunk_size > 0 else None


def _masks(slime: SlimeView) -> tuple[Logits, ...]:
    """The tokens that top-p kept, and the opposite of that."""
    return Logits("bool"), Logits("bool", rows=_chunk(slime))
