"""With `answer`, a toy job does RL: an engine samples, a frozen copy scores, the actor trains."""

from moeconf.model.phases import (
    STATE,
    Buffer,
    Copy,
    Held,
    Length,
    Lever,
    Logits,
    Loss,
    MicroBatch,
    Pass,
    Phase,
    Run,
    halvings,
)
from moeconf.model.rollout import Rollout


def engine(toy, stated):
    """`stated` holds any attributes of the record, below `engine` in the toy's settings."""
    own = {"kind": "vllm", "colocated": True, "tp": toy.cards, "share": toy.share / 100}
    keys = {name: f"engine.{name}" for name in Rollout._fields}
    return Rollout(**own | stated, longest_sample=toy.prompt + toy.answer, keys=keys)


def declare(toy, rollout):
    sample = (Length("prompt", toy.prompt), Length("answer", toy.answer))
    # `park` keeps the reference model and the optimizer on the host while they are not in use.
    idle = (Held("reference", pinned="each buffer"), Held("actor", ("optimizer",)))
    resting = (Held("actor", ("weights", "gradients")), *(() if toy.park else idle))
    on_host = idle if toy.park else ()
    training = (Held("actor", STATE), *(() if toy.park else idle[:1]))

    logits = Logits("float32")
    scoring = MicroBatch(sample, budget=toy.budget, key="budget")
    entropy = Loss(kept=(logits,), moments=((Logits("float32", 2, rows=toy.chunk or None),),))
    score = Pass("reference", batch=scoring, loss=entropy)
    train = Pass(trains=True, batch=MicroBatch(sample), loss=Loss((logits,), measured=True))
    gathered = Buffer("gathered weights", 2, "largest weight")
    scorer = (*resting, Held("reference")) if toy.park else resting
    return Run(
        phases=(
            Phase("rollout", resting, engine="awake", on_host=on_host),
            Phase("reference", scorer, score, on_host=on_host),
            Phase("train", training, train),
            Phase("weight_sync", resting, engine="weights", buffers=(gathered,), on_host=on_host),
        ),
        copies={"reference": Copy()},
        rollout=rollout,
        levers=(
            *halvings("budget", toy.budget, "reference", least=toy.prompt + toy.answer),
            Lever({"chunk": 1024}, "slight", ("reference",)),
            Lever({"park": 1}, "moderate", ("rollout", "train", "weight_sync"), is_layout=True),
            Lever({"park": 0}, "none", ("host",), is_layout=True),
        ),
        ignores=frozenset({"bias_activation_fusion"}),
    )
