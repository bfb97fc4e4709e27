"""What a GPU holds from step to step: weights, gradients and the optimizer's state."""

from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.model.blocks.ends import padded_vocabulary
from moeconf.model.blocks.sheet import FLOAT32, Sheet, Split, ways
from moeconf.model.dtype import working_dtype
from moeconf.model.parameters import Block, Contents, Model

Terms = dict[str, float]
_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, None: 4}
_ONE_MOMENT = ("sgd", "lion")
_MUON = ("muon", "dist_muon")
ASSUMED_LORA_RANK = 8


class State(NamedTuple):
    weights: Terms
    gradients: Terms
    optimizer: Terms
    gathered: float
    """The whole weights and gradients that FSDP holds for the layers at work."""
    step: float
    """Float32 copies of narrower gradients and state, which live while the optimizer steps."""


_Share = tuple[float, ...]
"""Numbers of values on one GPU: of the routed experts, of the other layers, and of the matrices
among both; those that train; those whose optimizer state is here, and the matrices among them; and
those that stay here where FSDP shards the weights."""


def is_distributed(c: Subject) -> bool:
    sharded = c.use_megatron_fsdp and c.data_parallel_sharding_strategy != "no_shard"
    stated = sharded or c.use_torch_fsdp2 or c.optimizer == "dist_muon"
    return bool(stated) or c.use_distributed_optimizer is not False


class Ledger:
    """Prices the weights of a job's stages. Without `gpus`, whatever is sharded vanishes."""

    def __init__(self, c: Subject, model: Model, gpus: int | None) -> None:
        self._c, self._model, self._ways = c, model, ways(c)
        self._shares: dict[Block, _Share] = {}
        self._item = FLOAT32 if working_dtype(c) == "float32" else 2
        self._trains = not c.forward_only and c.transformer_impl != "inference_optimized"
        self._whole = self._trains and c.finetuning_type in (None, "full")
        lora = self._trains and c.finetuning_type == "lora"
        self._rank = (c.lora_rank or ASSUMED_LORA_RANK) if lora else 0
        copies = c.pipeline_model_parallel_size * (c.num_distributed_optimizer_instances or 1)

        def part(shards: int) -> float:
            if not is_distributed(c):
                return 1
            return 0 if gpus is None else min(1, shards * copies / gpus)

        dense, expert = part(self._ways["tp"]), part(self._ways["ep+etp"])
        self._part: dict[Split, float] = {
            "none": dense,
            "tp": dense,
            "ep": expert,
            "ep+etp": expert,
        }
        strategy = c.data_parallel_sharding_strategy or "optim_grads_params"
        strategy = strategy if c.use_megatron_fsdp else "optim"
        self._shards_weights = c.use_torch_fsdp2 or strategy == "optim_grads_params"
        self._shards_gradients = self._shards_weights or strategy == "optim_grads"

    def state(self, chunks: tuple[Contents, ...]) -> State:
        c, model, item = self._c, self._model, self._item
        table = padded_vocabulary(c) * c.hidden_size / self._ways["tp"]
        tables = [term for held in chunks for term in model.tables(held)]
        rows = table * len(tables)
        if c.position_embedding_type == "learned_absolute" and chunks[0].embedding:
            rows += (c.max_position_embeddings or 0) * c.hidden_size
        trained, part = rows * self._whole, self._part["tp"]
        totals, blocks = [0, 0, 0, trained, trained * part, 0, rows * part], set()
        for held in chunks:
            for block, times in model.blocks(held).items():
                totals = [a + b * times for a, b in zip(totals, self._share(block), strict=True)]
                blocks.add(block)
        experts, others, matrices, trained, stepped, stepped_matrices, resident = totals

        weights = {
            "routed experts": experts,
            "other layers": others,
            "embeddings": rows,
        }
        values = sum(weights.values())
        stays = resident / values if self._shards_weights and values else 1
        weights = {name: count * item * stays for name, count in weights.items()}
        if self._rank:
            weights["LoRA adapters"] = trained * item
        if c.fp8 or c.fp4:
            self._quantize(weights, experts, matrices, stays)
        gradient = self._gradient_bytes()
        held_gradients = stepped if self._shards_gradients else trained
        gradients = {"gradient buffers": held_gradients * gradient}
        if c.gradient_accumulation_fusion and self._whole and c.transformer_impl != "local":
            # Transformer Engine hands autograd a dummy gradient, and keeps one of each shape.
            shapes = {m[1:3]: m[0] for block in blocks for m in model.sheet(block).matrices}
            dummies = sum(self._one(term.split) * i * o for (i, o), term in shapes.items())
            output = table * any(held.loss for held in chunks)
            gradients["dummy gradients"] = (dummies + output) * item
        gathered = 0.0
        if self._shards_gradients:
            # One layer works while the next is fetched, or the last one's gradients are reduced.
            layer = max((sum(self._share(block)[:2]) for block in blocks), default=0)
            weight, summed = item * self._shards_weights, gradient * self._whole
            gathered = rows * weight + max(2 * layer * (weight + summed), table * summed)
        step = stepped * FLOAT32 * self._copies_for_step()
        return State(weights, gradients, self._optimizer(stepped, stepped_matrices), gathered, step)

    def _one(self, split: Split) -> float:
        """The part of one matrix that a GPU has."""
        return (self._ways["ep"] if split.startswith("ep") else 1) / self._ways[split]

    def _share(self, block: Block) -> _Share:
        if block not in self._shares:
            self._shares[block] = self._count(self._model.sheet(block))
        return self._shares[block]

    def _count(self, sheet: Sheet) -> _Share:
        experts = others = resident = matrices = stepped_matrices = adapters = stepped = 0.0
        for (_, split), count in sheet.weights.items():
            local = count / self._ways[split]
            if split.startswith("ep"):
                experts += local
            else:
                others += local
            resident += local * self._part[split]
        for (_, split), inputs, outputs, copies in sheet.matrices:
            local = copies / self._ways[split]
            matrices += local * inputs * outputs
            stepped_matrices += local * inputs * outputs * self._part[split]
            adapters += (adapter := local * (inputs + outputs) * self._rank)
            stepped += adapter * self._part[split]
        if self._whole:
            trained = (experts + others, resident, stepped_matrices)
            return (experts, others, matrices, *trained, resident)
        return (experts, others, matrices, adapters, stepped, stepped, resident)

    def _quantize(self, weights: Terms, experts: float, matrices: float, stays: float) -> None:
        """A quantized matrix is kept once by rows and, for the backward pass, once by columns."""
        c, device = self._c, self._c.env.accelerator
        blackwell = device and device.capability and device.capability >= (10, 0)
        any_layout = blackwell and c.fp8 and c.fp8_recipe in ("delayed", "tensorwise")
        narrow = 0.5 if c.fp4 else 1
        copies = 1 if any_layout or not self._trains or self._shards_weights else 2
        if c.fp8_param or c.fp4_param:
            saved = (self._item - narrow) * stays
            weights["routed experts"] -= experts * saved
            weights["other layers"] -= (matrices - experts) * saved
            copies -= 1
        elif c.disable_parameter_transpose_cache:
            copies -= 1
        weights["quantized copies"] = matrices * narrow * copies

    def _gradient_bytes(self) -> int:
        """Megatron accumulates bf16 gradients in float32 unless told not to, and fp16 in fp16."""
        c = self._c
        narrow = c.grad_reduce_in_bf16 or c.main_grads_dtype == "bf16" or c.use_torch_fsdp2
        return self._item if narrow or working_dtype(c) == "float16" else FLOAT32

    def _copies_for_step(self) -> int:
        c = self._c
        copies = int(self._gradient_bytes() < FLOAT32 and not _optimizer_owns_main_weights(c))
        if c.use_precision_aware_optimizer and not c.optimizer_cpu_offload:
            moments = [c.exp_avg_dtype, c.exp_avg_sq_dtype]
            # Transformer Engine's Adam works in place only on two bf16 moments.
            widened = [c.main_params_dtype, *([] if moments == ["bf16", "bf16"] else moments)]
            copies += sum(_BYTES[dtype] < FLOAT32 for dtype in widened)
        return copies

    def _optimizer(self, stepped: float, stepped_matrices: float) -> Terms:
        c = self._c
        main: float = FLOAT32 if self._item < FLOAT32 else 0
        first: float = FLOAT32
        second = first
        if c.optimizer_cpu_offload:
            fraction = c.optimizer_offload_fraction
            stays = 0 if fraction is None else 1 - fraction
            first, second = first * stays, second * stays
            main *= stays if _optimizer_owns_main_weights(c) else 1
        elif c.use_precision_aware_optimizer:
            first, second = _BYTES[c.exp_avg_dtype], _BYTES[c.exp_avg_sq_dtype]
            # Beside a bf16 weight, only the other 16 bits of its float32 value are stored.
            remainder = c.bf16 and not c.fp8_param and _optimizer_owns_main_weights(c)
            if remainder or c.main_params_dtype == "fp16":
                main = min(main, 2)
        with_second = 0 if c.optimizer in _ONE_MOMENT else stepped
        if c.optimizer in _MUON:
            with_second -= stepped_matrices
        moments = stepped * first + with_second * second
        return {"main weights": stepped * main, "moments": moments}


def _optimizer_owns_main_weights(c: Subject) -> bool:
    """Otherwise Megatron keeps float32 weights on the GPU, and steps on float32 gradients."""
    if c.optimizer_cpu_offload:
        return c.use_precision_aware_optimizer is not False
    narrow = c.main_params_dtype == "fp16"
    return bool(c.use_precision_aware_optimizer and (narrow or c.fp8_recipe == "delayed"))
