"""What stands before and after the layers: the embedding, the MTP's own parts, and the loss."""

from moeconf.config.subject import Subject, Unknown
from moeconf.model.blocks.sheet import FLOAT32, INT64, Sheet, Term
from moeconf.model.phases import Logits, Loss

LOGITS = "logits"


def padded_vocabulary(c: Subject) -> int:
    """The rows that Megatron allocates; 0 without a vocabulary."""
    multiple = (c.make_vocab_size_divisible_by or 1) * c.tensor_model_parallel_size
    return -(-(c.vocab_size or 0) // multiple) * multiple


def embedding(s: Sheet) -> None:
    # The lookup's gradient is as large as the table.
    s.scratch("embedding gradient", padded_vocabulary(s.c) * s.c.hidden_size * s.item / s.tp)
    s.add_to_residual()


def mtp_projection(s: Sheet) -> None:
    """The norms of an MTP layer, and the projection that joins its two inputs."""
    hidden = s.c.hidden_size
    for _ in ("embedding", "hidden state", "output"):
        s.norm(hidden, s.own_tokens)
    s.keep("MTP projection", 2 * s.own_tokens * hidden * s.operand)
    s.column(Term("MTP projection", "tp"), 2 * hidden, hidden)
    if s.c.enable_mhc_connections:
        _join_streams(s)


def final_norm(s: Sheet) -> None:
    if s.c.enable_mhc_connections and s.c.is_hybrid_model and s.c.mhc_learned_output_contract:
        _join_streams(s)
    s.norm(s.c.hidden_size, s.own_tokens)


def loss(s: Sheet) -> None:
    """The output layer and the cross entropy, once for the model and once for each MTP depth."""
    c = s.c
    rows = padded_vocabulary(c) / s.tp
    logits = s.tokens * rows
    gradient = 0 if c.gradient_accumulation_fusion else rows * c.hidden_size
    fusion = c.cross_entropy_fusion_impl if c.cross_entropy_loss_fusion else None
    for _ in range((c.mtp_num_layers or 0) + (1 if s.load.loss is None else 0)):
        s.keep("output layer", s.hidden)
        s.scratch("output layer", (logits + gradient + s.tokens * c.hidden_size) * s.item)
        if fusion == "te" and not _has_float32_gradient(c):  # it is written over the logits
            s.keep(LOGITS, logits * s.item)
            continue
        s.keep(LOGITS, logits * FLOAT32)
        # The logits stay beside their float32 copy. Compiled, the softmax is not done in place.
        narrow = s.item if s.item < FLOAT32 else 0
        s.scratch(LOGITS, logits * (narrow + (FLOAT32 if fusion == "native" else 0)))
    if s.load.loss is not None:
        s.keep("output layer", s.hidden)
        s.scratch("output layer", (gradient + s.tokens * c.hidden_size) * s.item)
        _trainers_loss(s, s.load.loss)


def _trainers_loss(s: Sheet, declared: Loss) -> None:
    s.keep(LOGITS, sum(_bytes_of(s, logits) for logits in declared.kept))
    for moment in (*declared.moments, ()):
        s.scratch(LOGITS, sum(_bytes_of(s, logits) for logits in moment))


def _bytes_of(s: Sheet, logits: Logits) -> float:
    item = {"float32": FLOAT32, "model": s.item, "bool": 1, "int64": INT64}[logits.dtype]
    columns = padded_vocabulary(s.c) / (1 if logits.gathered else s.tp)
    rows = min(s.tokens, logits.rows or s.tokens)
    return logits.copies * rows * min(columns, logits.columns or columns) * item


def _has_float32_gradient(c: Subject) -> bool:
    try:
        return c.has("transformer_engine", "2.18")
    except Unknown:
        return False


def _join_streams(s: Sheet) -> None:
    streams = s.c.mhc_num_residual_streams
    s.weight(Term("hyper-connections", "none"), streams * (streams * s.c.hidden_size + 1) + 1)
