"""The time that one micro-batch spends in each kind of layer, forward and backward."""

import functools
import math

from moeconf.config.subject import Subject
from moeconf.model.blocks import Kind
from moeconf.model.blocks.sheet import Matrix, Term
from moeconf.model.dtype import working_dtype
from moeconf.model.parameters import Model
from moeconf.planning.hardware import Rates
from moeconf.planning.layouts import Recompute, Sizes

GEMM_SHARE = 0.75
"""The share of the peak rate for a GEMM so large that moving its operands takes no time."""
ATTENTION_SHARE = 0.48
NODE_LINK_SHARE, NETWORK_SHARE = 0.7, 0.9
HIDDEN_SHARE = 0.5
"""The share of overlapped communication that is hidden. The rest slows the computation down."""
HOST_SECONDS = {"mixer": 2e-3, "dense": 1e-3, "moe": 5e-3}
"""What the host needs to launch each half of a layer, forward and backward."""
SORTING_SECONDS = 3e-3
"""The host's extra time for a dispatcher that sorts and counts tokens in torch."""
GRAPHED_SHARE = 0.4
"""The share of the host's time that remains with CUDA graphs."""

LOSS = "loss"
GEMM, ATTENTION, OTHER, LAUNCH = "GEMMs", "attention", "other kernels", "waiting for the host"
TP_LINK, CP_LINK, EP_LINK = (f"{axis} communication" for axis in ("TP", "CP", "EP"))
PARTS = (GEMM, ATTENTION, OTHER, LAUNCH, TP_LINK, CP_LINK, EP_LINK)
_ITEM = 2
_SCANS = ("linear", "mamba")
_MODULES_OF_WEIGHTS = {
    "dense MLP": ("mlp",),
    "shared experts": ("shared_experts", "moe"),
    "routed experts": ("moe",),
}


def exposed(communication: float, computation: float) -> float:
    """What is left of communication that overlaps with computation."""
    return communication - min(HIDDEN_SHARE * communication, computation)


class Links:
    def __init__(self, rates: Rates) -> None:
        self._node = rates.gpus_per_node
        self._inside = rates.node_link * NODE_LINK_SHARE
        self._between = rates.network_link * NETWORK_SHARE

    def send(self, size: float, span: int) -> float:
        """To a rank in a group that reaches over `span` GPUs."""
        return size / (self._inside if span <= self._node else self._between)

    def gather(self, size: float, ranks: int, stride: int = 1) -> float:
        """An all-gather or reduce-scatter of `size` bytes in all. Between nodes it uses the
        network links of all of a node's ranks."""
        rate = self._inside
        if ranks * stride > self._node:
            rate = min(rate, self._between * max(1, self._node // stride))
        return size * (ranks - 1) / ranks / rate

    def exchange(self, inside: float, between: float) -> float:
        return max(inside / self._inside, between / self._between)


class BlockTime:
    """A block's seconds by part, and those of its forward pass by what would recompute them."""

    def __init__(self, trains: bool) -> None:
        self._trains, self.seconds, self.host = trains, 0.0, 0.0
        self.parts = dict.fromkeys(PARTS, 0.0)
        self.forward: dict[tuple[str, ...], float] = {}

    def add(self, part: str, forward: float, backward: float, *modules: str) -> None:
        seconds = forward + backward if self._trains else forward
        self.seconds += seconds
        self.parts[part] += seconds
        self.forward[modules] = self.forward.get(modules, 0) + forward

    def wait_for_host(self, share: float) -> None:
        """The host runs ahead of the GPU, but not past a synchronisation. So the layer takes
        somewhat longer than the slower of the two."""
        total = math.hypot(self.seconds, self.host * share * (1 if self._trains else 0.5))
        self.forward = {key: own * total / self.seconds for key, own in self.forward.items()}
        self.parts[LAUNCH], self.seconds = total - self.seconds, total


class BlockTimes:
    """Each kind of layer that a model has, and then its output layer with the loss."""

    def __init__(self, c: Subject, model: Model, rates: Rates) -> None:
        self._c, self._rates, self.links = c, rates, Links(rates)
        self._kinds = list(dict.fromkeys([*model.kinds, *model.mtp_kinds]))
        self.names: list[Kind | str] = [*self._kinds, LOSS]
        self._matrices = {kind: model.sheet(kind).matrices for kind in self._kinds}
        self._vocabulary = c.vocab_size or 0
        self._output = Term("output layer", "tp"), c.hidden_size, self._vocabulary, 1
        layers = [model.layer(kind) for kind in self._kinds]
        routed = [sum(n for term, n in layer.items() if "ep" in term.split) for layer in layers]
        dense = [layer.total() - count for layer, count in zip(layers, routed, strict=True)]
        self.dense_parameters = [*dense, c.hidden_size * self._vocabulary]
        self.routed_parameters = [*routed, 0]
        """For each block, the parameters that TP splits, and those that EP does."""
        self.attention_flops = [*map(self._attention_flops, self._kinds), 0.0]
        """For each block, the operations of its attention for one token, forward."""
        self._flops = rates.flops * (0.5 if working_dtype(c) == "float32" else 1)
        self._quantized = _quantized_speedup(c)
        self._launch = GRAPHED_SHARE if c.cuda_graph_impl != "none" else 1
        self._work = functools.cache(self._work_of_all)
        self.recomputation = functools.cache(self._recomputation)

    def tokens(self, sizes: Sizes, micro_batch: int) -> float:
        return self._c.max_tokens_per_gpu or (self._c.seq_length or 0) * micro_batch / sizes.cp

    def work(self, sizes: Sizes, micro_batch: int) -> list[BlockTime]:
        return self._work(sizes._replace(pp=1), micro_batch)

    def _recomputation(self, sizes: Sizes, micro_batch: int, recompute: Recompute) -> list[float]:
        *layers, _ = self.work(sizes, micro_batch)
        share = 0.0 if self._c.forward_only else 1.0
        if recompute.method == "block":
            share *= min(1, (recompute.layers or 0) * sizes.pp / self._c.num_layers)
        full, chosen = recompute.granularity == "full", set(recompute.modules)
        again = (
            sum(s for modules, s in work.forward.items() if full or chosen.intersection(modules))
            for work in layers
        )
        return [*(share * seconds for seconds in again), 0.0]

    def _work_of_all(self, sizes: Sizes, micro_batch: int) -> list[BlockTime]:
        c, tokens = self._c, self.tokens(sizes, micro_batch)
        *layers, loss = found = [BlockTime(not c.forward_only) for _ in self.names]
        for kind, work in zip(self._kinds, layers, strict=True):
            for matrix in self._matrices[kind]:
                self._gemm(work, matrix, sizes, tokens, self._quantized)
            if kind.mixer:
                self._sublayer(work, "mixer", sizes, tokens)
                self._attention(work, kind, sizes, tokens)
            if kind.mlp:
                self._sublayer(work, kind.mlp, sizes, tokens)
            if kind.mlp == "moe":
                self._experts(work, sizes, tokens)
            work.wait_for_host(self._launch)
        self._gemm(loss, self._output, sizes, tokens, speed=1)
        # The cross entropy goes over float32 logits about three times in each direction.
        self._traffic(loss, 3 * 2 * tokens * self._vocabulary / sizes.tp, backward=1)
        return found

    def _gemm(
        self, work: BlockTime, matrix: Matrix, sizes: Sizes, tokens: float, speed: int
    ) -> None:
        """The operations at their best rate, and then the operands through memory once. That
        makes a small or narrow GEMM less efficient."""
        c, (term, inputs, outputs, copies) = self._c, matrix
        ways = sizes.tp if term.split == "tp" else 1
        rows = tokens / sizes.tp * ways
        if "ep" in term.split:
            ways, copies = sizes.etp, copies // sizes.ep
            rows *= c.moe_router_topk * ways
        weights = inputs * outputs / ways
        # Experts are split along their intermediate size, and other layers along the longer side.
        whole = max(inputs, outputs) if "ep" in term.split else min(inputs, outputs)
        values = rows * (whole + weights / whole) + weights * copies if whole else 0
        forward = 2 * rows * weights / (self._flops * speed * GEMM_SHARE)
        forward += values * _ITEM / self._rates.memory
        # Adding to a float32 gradient reads and writes it.
        wgrad = forward + 8 * weights * copies / self._rates.memory
        latent = c.multi_latent_attention and inputs in (c.q_lora_rank, c.kv_lora_rank)
        modules = _MODULES_OF_WEIGHTS.get(term.name, ("mla_up_proj",) if latent else ())
        backward = forward if c.finetuning_type == "lora" else forward + wgrad
        work.add(GEMM, forward, backward, *modules)

    def _traffic(self, work: BlockTime, values: float, *modules: str, backward: float = 2) -> None:
        seconds = values * _ITEM / self._rates.memory
        work.add(OTHER, seconds, backward * seconds, *modules)

    def _sublayer(self, work: BlockTime, name: str, sizes: Sizes, tokens: float) -> None:
        """What each half of a layer has: a norm, a residual sum, launches, and TP's collectives."""
        c = self._c
        modules = {"mixer": (), "dense": ("mlp",), "moe": ("moe",)}[name]
        own = tokens / sizes.tp * c.hidden_size
        self._traffic(work, 2 * own, "layernorm")
        self._traffic(work, 3 * own)
        work.host += HOST_SECONDS[name]
        widths = {"dense": c.ffn_hidden_size, "moe": c.moe_shared_expert_intermediate_size}
        if width := widths.get(name, c.hidden_size):
            self._traffic(work, 3 * tokens * width / sizes.tp, *modules)
            once = self.links.gather(tokens * c.hidden_size * _ITEM, sizes.tp)
            if c.tp_comm_overlap:
                once *= 1 - HIDDEN_SHARE
            work.add(TP_LINK, 2 * once, 3 * once, *modules)

    def _attention(self, work: BlockTime, kind: Kind, sizes: Sizes, tokens: float) -> None:
        c, heads = self._c, self._c.num_attention_heads / sizes.tp
        if kind.mixer in _SCANS:  # memory bounds them
            self._traffic(work, 16 * tokens * c.hidden_size / sizes.tp)
            return
        key_heads = heads if c.mla else max(1, c.num_query_groups / sizes.tp)
        forward = tokens * self._attention_flops(kind) / sizes.tp / self._flops / ATTENTION_SHARE
        work.add(ATTENTION, forward, 2 * forward, "core_attn")
        if sizes.cp > 1:
            size = (sizes.cp - 1) * tokens * key_heads * _head_channels(c) * _ITEM
            ring = exposed(self.links.send(size, sizes.tp * sizes.cp), forward)
            work.add(CP_LINK, ring, 2 * ring, "core_attn")
            work.host += (sizes.cp - 1) * HOST_SECONDS["dense"]

    def _attention_flops(self, kind: Kind) -> float:
        if not kind.mixer or kind.mixer in _SCANS:
            return 0.0
        return 2.0 * self._c.num_attention_heads * _head_channels(self._c) * self._keys(kind)

    def _keys(self, kind: Kind) -> float:
        """The keys that the average query attends to."""
        c, causal = self._c, (self._c.seq_length or 0) / 2
        if kind.mixer == "sparse":
            return min(causal, c.dsa_indexer_topk or causal)
        if kind.mixer == "compressed":
            return min(causal, c.csa_window_size + (causal / kind.ratio if kind.ratio else 0))
        if not c.window_size or c.window_size[0] < 0:
            return causal
        share = _windowed_share(c)
        return share * min(causal, c.window_size[0]) + (1 - share) * causal

    def _experts(self, work: BlockTime, sizes: Sizes, tokens: float) -> None:
        c, own = self._c, tokens / sizes.tp
        rows, width = own * c.moe_router_topk * sizes.etp, c.moe_latent_size or c.hidden_size
        self._traffic(work, 3 * rows * (c.moe_ffn_hidden_size or 0) / sizes.etp, "moe_act", "moe")
        # Rows are sorted for their experts and back, and by alltoall for their ranks as well.
        sorts = 4 if c.moe_token_dispatcher_type == "alltoall" else 2
        self._traffic(work, 2 * sorts * rows * width, "moe", backward=1)
        if not c.moe_grouped_gemm:
            work.host += (c.num_moe_experts or 0) / sizes.ep * HOST_SECONDS["dense"]
        if c.moe_token_dispatcher_type != "flex":
            work.host += SORTING_SECONDS
        seconds = 2 * self._dispatch(own * width * _ITEM, sizes)
        if c.overlap_moe_expert_parallel_comm:
            seconds = exposed(seconds, work.seconds / 2)
        work.add(EP_LINK, seconds, seconds, "moe")

    def _dispatch(self, size: float, sizes: Sizes) -> float:
        """The seconds to send tokens of `size` bytes in all to their experts."""
        c, ranks = self._c, sizes.ep * sizes.etp
        near, topk = min(ranks, self._rates.gpus_per_node), c.moe_router_topk
        if c.moe_token_dispatcher_type == "allgather":
            return self.links.gather(size * ranks, ranks)
        if c.moe_token_dispatcher_type == "alltoall":
            copy = size * topk / sizes.ep
            near_peers = max(1, near // sizes.etp)
            seconds = self.links.exchange(copy * (near_peers - 1), copy * (sizes.ep - near_peers))
            return seconds + self.links.gather(size * topk * sizes.etp, sizes.etp)
        # The flex libraries send a token once to each node that wants it, and on to each rank.
        nodes = reached = math.ceil(ranks / near)
        if c.moe_router_num_groups and c.moe_router_group_topk:
            reached = math.ceil(nodes * c.moe_router_group_topk / c.moe_router_num_groups)
        inside = size * _distinct(sizes.ep, topk) * sizes.etp * (1 - 1 / near)
        return self.links.exchange(inside, size * _distinct(reached, topk) * (1 - 1 / nodes))


def _head_channels(c: Subject) -> int:
    """Those of a key and a value together."""
    if c.mla:
        return c.qk_head_dim + c.qk_pos_emb_head_dim + c.v_head_dim
    return 2 * c.kv_channels


def _quantized_speedup(c: Subject) -> int:
    if c.fp4:
        return 4
    return 2 if c.fp8 else 1


def _windowed_share(c: Subject) -> float:
    """The share of the layers whose attention has a window."""
    skip = c.window_attn_skip_freq
    if isinstance(skip, list):
        return sum(skip) / len(skip)
    return 1 - 1 / skip if skip else 1


def _distinct(places: int, draws: int) -> float:
    """How many different places so many random draws reach, on average."""
    return places * (1 - (1 - 1 / places) ** draws)
