"""The sheet on which a block of the model lists its weights and the tensors that it keeps."""

from collections import Counter
from typing import Literal, NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.dtype import working_dtype
from moeconf.model.phases import Loss

Split = Literal["none", "tp", "ep", "ep+etp"]
"""The parallel sizes that share out a tensor."""


class Term(NamedTuple):
    name: str
    split: Split


Counts = Counter[Term]
NORMS = Term("norms", "none")
FLOAT32, INT64 = 4, 8
Matrix = tuple[Term, int, int, int]
"""A linear layer's weight: its inputs, its outputs, and its copies, one for each expert."""


class Load(NamedTuple):
    """What one forward pass puts through one GPU."""

    tokens: int = 0
    """Those of a micro-batch, less what context parallelism sends elsewhere."""
    sequence: int = 0
    kernel: str = "fused"
    """The attention kernel: `fused`, `flash` or `unfused`."""
    imbalance: float = 1.0
    """The rows that this rank's experts get, over the average."""
    loss: Loss | None = None
    """A trainer's own, in place of Megatron's."""


def ways(c: Subject) -> dict[Split, int]:
    """Into how many shards each kind of weight is cut."""
    experts = c.expert_model_parallel_size
    return {
        "none": 1,
        "tp": c.tensor_model_parallel_size * c.gtp_weight_remat_size,
        "ep": experts,
        "ep+etp": experts * c.expert_tensor_parallel_size * c.expert_gtp_weight_remat_size,
    }


class Sheet:
    """A block writes itself down in the order of its forward pass.

    The backward pass frees tensors in the opposite order. So at any step of either pass, the block
    holds what it has kept up to that step, and the step's scratch. Weights are counted for the
    whole model, and tensors in bytes on one GPU.
    """

    def __init__(self, c: Subject, load: Load) -> None:
        self.c, self.load = c, load
        self.tp = c.tensor_model_parallel_size
        self.tokens = load.tokens
        self.own_tokens = load.tokens // self.tp if c.sequence_parallel else load.tokens
        """The tokens between the linear layers, which sequence parallelism splits."""
        self.item = FLOAT32 if working_dtype(c) == "float32" else 2
        self.has_adapters = c.finetuning_type == "lora"
        self.operand = self._operand()
        """The bytes of a value that a linear layer keeps of its input."""
        self.hidden = self.own_tokens * c.hidden_size * self.item
        self.residual = self.hidden * (FLOAT32 // self.item if c.fp32_residual_connection else 1)
        self.engine = c.transformer_impl != "local" or c.is_hybrid_model
        """Whether the layers are Transformer Engine's."""
        selective = c.recompute_granularity == "selective"
        self.recomputed = c.recompute_modules if selective else []
        self._offloaded = (c.fine_grained_activation_offloading and c.offload_modules) or []
        self.ways = ways(c)

        self.weights: dict[Term, int] = {}
        self.matrices: list[Matrix] = []
        self.kept: dict[str, float] = {}
        self.offloaded = 0.0
        self.top, self.top_name = 0.0, ""
        """The most that the block holds at once, and the step at which it does."""
        self.checkpointed = False
        """While true, what is kept lives only during this block's backward pass."""
        self._held = self._restored = 0.0

    def _operand(self) -> float:
        if self.has_adapters:  # a frozen layer keeps nothing, and its adapter is not quantized
            return self.item
        if self.c.fp4:
            return 0.5
        return 1 if self.c.fp8 else self.item

    def weight(self, term: Term, count: int) -> None:
        if count:
            self.weights[term] = self.weights.get(term, 0) + count

    def matrix(self, term: Term, inputs: int, outputs: int, copies: int) -> None:
        self.weight(term, inputs * outputs * copies)
        self.matrices.append((term, inputs, outputs, copies))

    def keep(self, name: str, size: float, recompute: str = "", offload: str = "") -> None:
        """A tensor for the backward pass, unless the job recomputes or offloads these modules."""
        if self.checkpointed or recompute in self.recomputed:
            self._restored += size
            return
        self._held += size  # an offloaded tensor is back for its own layer's backward pass
        if offload in self._offloaded:
            self.offloaded += size * self.c.activation_offload_fraction
            size *= 1 - self.c.activation_offload_fraction
        self.kept[name] = self.kept.get(name, 0) + size

    def scratch(self, name: str, size: float) -> None:
        """Tensors that live only during this step, forward or backward."""
        if (held := self._held + self._restored + size) > self.top:
            self.top = held
            self.top_name = f"{name}, recomputed" if self._restored > size else name

    def release(self) -> None:
        """What was recomputed up to here is not needed by the steps that follow."""
        self._restored, self.checkpointed = 0.0, False

    def norm(self, width: int, rows: int = 0, offload: str = "") -> None:
        """A norm, which keeps its input."""
        self.weight(NORMS, width * (2 if self.c.normalization == "LayerNorm" else 1))
        if rows:
            self.keep("norms", rows * width * self.item, offload=offload)

    def linear(self, term: Term, inputs: int, outputs: int, flow: float, copies: int = 1) -> None:
        """A linear layer, whose input and output gradients have `flow` values on this GPU."""
        count = inputs * outputs * copies
        self.matrix(term, inputs, outputs, copies)
        if not self.c.gradient_accumulation_fusion:
            at_once = count if self.engine and self.c.moe_grouped_gemm else inputs * outputs
            shards = self.ways[term.split] // (self.ways["ep"] if at_once < count else 1)
            flow += at_once / shards
        self.scratch(term.name, flow * self.item)

    def adapter_dropout(self, values: float) -> None:
        """The mask on a linear layer's input. The dropped copy is kept in the input's place."""
        if self.has_adapters and self.c.lora_dropout:
            self.keep("dropout masks", values)

    def column(self, term: Term, inputs: int, outputs: int) -> None:
        """A linear layer whose outputs TP splits. Sequence parallelism gathers its input again."""
        gathered = inputs if self.own_tokens < self.tokens else 0
        self.adapter_dropout(self.own_tokens * inputs)
        self.linear(term, inputs, outputs, self.tokens * (inputs + gathered + outputs / self.tp))

    def row(self, term: Term, inputs: int, outputs: int) -> None:
        """A linear layer whose inputs TP splits."""
        self.adapter_dropout(self.tokens * inputs / self.tp)
        self.linear(term, inputs, outputs, self.tokens * (inputs / self.tp + outputs))

    def whole(self, term: Term, inputs: int, outputs: int) -> None:
        """A linear layer of which each TP rank has a copy."""
        self.adapter_dropout(self.own_tokens * inputs)
        self.linear(term, inputs, outputs, self.own_tokens * (inputs + outputs))

    def normed_input(self, name: str, alone: bool, offload: str = "", norm: str = "") -> None:
        """The norm that opens a sublayer, and its output, which the first linear layer keeps.

        Only a norm that stands `alone`, not fused into that layer, can be recomputed.
        """
        self.norm(self.c.hidden_size)
        self.keep("norms", self.residual, offload=norm if alone else offload)
        output = self.hidden * self.operand / self.item
        self.keep(name, output, "layernorm" if alone else "", offload)

    def add_to_residual(self) -> None:
        self.release()
        if self.c.hidden_dropout:
            self.keep("dropout masks", self.own_tokens * self.c.hidden_size)
