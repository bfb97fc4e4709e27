"""The parsed command line, and what Megatron works out from it before it builds a config."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from moeconf.config.declare import MAX_LAYERS
from moeconf.config.layout import LayoutError, parse_layout
from moeconf.config.subject import Subject, Unknown, exactly
from moeconf.config.versions import Span
from moeconf.diagnostics import Location
from moeconf.environment import Environment
from moeconf.flags.hybrid import HybridPattern, parse_hybrid
from moeconf.flags.table import BadValue, FlagTable
from moeconf.model.grids import sequence_shards
from moeconf.model.layers import COUNTED

_RANKS_OF_A_BATCH = {
    "tensor_model_parallel_size": Span(),
    "pipeline_model_parallel_size": Span(),
    "context_ranks": Span(),
    "weight_remat": Span(until="0.19"),
}
"""The sizes whose product is the number of ranks that work on the same samples."""


class Written(NamedTuple):
    """How a destination got its value."""

    location: Location | None
    spelling: str


class Unreadable(NamedTuple):
    """A flag whose value Megatron's parser refuses, or which waits for a variable."""

    flag: str
    cause: BadValue | str
    words: list[str]
    hides_flags: bool = False
    """More words follow than it takes, and one of them may be meant as a flag."""
    is_foreign: bool = False
    """A fork or another release may take the value."""
    is_misspelt: bool = False


class UnknownFlag(NamedTuple):
    """A flag that the release's parser does not have."""

    words: list[str]
    location: Location | None
    is_readable: bool = True
    """Whether its words are all known."""
    is_certain: bool = False
    """Whether the code that runs the job is known to lack it too."""
    meant: str | None = None
    """A flag that it resembles."""


class Arguments:
    """Destinations as attributes, as the user set them. Properties give Megatron's adjusted values.

    As with a `Subject`, reading what is not to be had raises `Unknown`. So does a property whose
    inputs contradict each other, and a rule then says why. A destination that only other releases
    have reads as "off".
    """

    def __init__(
        self, table: FlagTable, env: Environment, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.table, self.target = table, Subject({}, env)
        self.defaults = {**table.off, **(defaults or {})}
        self.values = dict(self.defaults)
        self.has_own_loop = bool(defaults)
        """A trainer that brings its own defaults also sets the run's length, saves and wraps the
        model by itself, so what Megatron's training loop would refuse may not stop it."""
        self.release_is_known = False
        """Whether the user or a trainer named the release, and moeconf models it."""
        self.unknown_flags: dict[str, UnknownFlag] = {}
        self.written: dict[str, Written] = {}
        self.unreadable: dict[str, Unreadable] = {}
        self.reads: dict[str, None] = {}
        self.needed: set[str] = set()
        """The destinations that some field could not do without."""
        self.missed: set[str] = set()
        """Those that some rule asked for in vain."""

    def __getattr__(self, dest: str) -> Any:
        if dest not in self.defaults:
            raise AttributeError(dest)
        self.reads[dest] = None
        if dest not in self.values:
            raise Unknown(dest)
        return self.values[dest]

    def flags_set(self, *dests: str) -> list[str]:
        """The flags of those of `dests` that differ from Megatron's default."""
        changed = [
            dest
            for dest in dests
            if getattr(self, dest) != self.table.off[dest] and dest in self.table.defaults
        ]
        return [self.table.names_of(dest)[0] for dest in changed]

    def has(self, dest: str) -> bool:
        """Whether a path or a name is given, even if it waits for a variable."""
        return dest in self.unreadable or getattr(self, dest) is not None

    @property
    def hybrid_text(self) -> str | None:
        """The hybrid pattern, with its two deprecated forerunners worked in."""
        if "hybrid_layer_pattern" not in self.table.defaults:
            return None  # nothing is worked out from the forerunner alone
        text: str | None = self.hybrid_layer_pattern
        if text is None:
            text = self.hybrid_override_pattern
        mtp = self.mtp_hybrid_override_pattern
        if mtp is not None and self.mtp_num_layers and "/" not in (text or ""):
            depths = min(self.mtp_num_layers, MAX_LAYERS // max(len(mtp), 1) + 1)
            return "/".join([text or "", *[mtp] * depths])
        return text

    @property
    def hybrid(self) -> HybridPattern | None:
        if (text := self.hybrid_text) is None:
            return None
        if (pattern := parse_hybrid(text)).fault(self.table.minor):
            raise Unknown("hybrid_layer_pattern")
        return pattern

    @property
    def layers(self) -> int | None:
        if hybrid := self.hybrid:
            return hybrid.decoder_layers
        layers: int | None = self.num_layers
        return self.encoder_num_layers if layers is None else layers

    @property
    def mtp_layers(self) -> int | None:
        hybrid = self.hybrid
        return len(hybrid.depths) if hybrid and hybrid.depths else self.mtp_num_layers

    @property
    def latent_attention(self) -> bool:
        return bool(self.multi_latent_attention or (self.hybrid and self.hybrid.latent_attention))

    @property
    def uneven_stages(self) -> list[str]:
        return self.flags_set(
            "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
        )

    @property
    def virtual_stage_flags(self) -> list[str]:
        return self.flags_set(
            "num_layers_per_virtual_pipeline_stage",
            "num_virtual_stages_per_pipeline_rank",
            "pipeline_model_parallel_layout",
        )

    @property
    def pipeline_slots(self) -> int:
        """The layers that are split over the pipeline, with embedding and loss where they count."""
        if (layers := self.layers) is None:
            raise Unknown("num_layers")
        return layers + len(self.flags_set(*COUNTED))

    @property
    def virtual_stages(self) -> int | None:
        """Chunks per pipeline rank; None where the schedule is not interleaved."""
        if len(self.virtual_stage_flags) + bool(self.hybrid) > 1:
            raise Unknown("virtual_pipeline_model_parallel_size")
        if (stages := self.num_virtual_stages_per_pipeline_rank) is None:
            chunks = self._chunks()
            stages = chunks and exactly(chunks, self.pipeline_model_parallel_size)
        return None if stages == 1 else stages

    def _chunks(self) -> int | None:
        if (size := self.num_layers_per_virtual_pipeline_stage) is not None:
            if self.uneven_stages:
                raise Unknown("virtual_pipeline_model_parallel_size")
            return exactly(self.pipeline_slots, size)
        if (layout := self.pipeline_model_parallel_layout) is not None:
            try:
                return len(parse_layout(layout).stages)
            except LayoutError:
                raise Unknown("pipeline_model_parallel_layout") from None
        hybrid = self.hybrid
        return len(hybrid.segments) if hybrid and len(hybrid.segments) > 1 else None

    @property
    def splits_sequence(self) -> bool:
        return bool(self.sequence_parallel and self.tensor_model_parallel_size > 1)

    @property
    def weight_remat(self) -> int:
        """GTP's degree: into how many pieces each tensor-parallel shard of a weight is cut."""
        shards = self.tensor_parallel_num_weight_shards
        return 1 if shards is None else exactly(shards, self.tensor_model_parallel_size)

    @property
    def uses_gtp(self) -> bool:
        if self.weight_remat > 1:
            return True
        shards = self.expert_tensor_parallel_num_weight_shards
        ranks = self.expert_tensor_parallel_size or self.tensor_model_parallel_size
        return shards is not None and exactly(shards, ranks) > 1

    @property
    def context_ranks(self) -> int:
        return int(self.context_parallel_size * max(sequence_shards(self), 1))

    @property
    def batch_ranks(self) -> int:
        sizes = [getattr(self, name) for name in self.table.rows(_RANKS_OF_A_BATCH)]
        return exactly(self.target.gpus, math.prod(sizes))

    @property
    def data_ranks(self) -> int:
        model = self.tensor_model_parallel_size * self.pipeline_model_parallel_size
        return exactly(self.target.gpus, model * self.context_parallel_size * self.weight_remat)

    @property
    def sequence_length(self) -> int | None:
        length: int | None = self.seq_length
        return self.encoder_seq_length if length is None else length

    @property
    def sample_length(self) -> int | None:
        """The longest sample: in fine-tuning, several may share one sequence."""
        length: int | None = self.max_seq_length_per_sample if self.sft else None
        return self.sequence_length if length is None else length

    @property
    def position_embedding(self) -> str:
        return "rope" if self.use_rotary_position_embeddings else str(self.position_embedding_type)

    @property
    def fsdp(self) -> list[str]:
        return self.flags_set("use_torch_fsdp2", "use_megatron_fsdp")

    @property
    def steps_layer_wise(self) -> bool:
        """Optimizers that need whole matrices are distributed by dealing out layers."""
        sharded = self.use_distributed_optimizer and self.optimizer not in ("adam", "sgd")
        return bool(sharded or self.optimizer == "dist_muon")

    @property
    def granularity(self) -> str | None:
        return "selective" if self.recompute_activations else self.recompute_granularity

    @property
    def packing_scheduler(self) -> str | None:
        scheduler: str | None = self.sequence_packing_scheduler
        if scheduler is None and self.dynamic_context_parallel:
            return "default_dynamic_cp"
        if scheduler is None and self.use_varlen_dataset and not self.varlen_sbhd_validation:
            return "dp_balanced"
        return scheduler

    @property
    def graph_modules(self) -> list[str]:
        modules = self.cuda_graph_scope_deprecated or self.cuda_graph_modules
        modules = modules or self.cuda_graph_scope or []
        return modules.split(",") if isinstance(modules, str) else list(modules)

    @property
    def graph_impl(self) -> str:
        if "full_iteration" in self.graph_modules and "cuda_graph_modules" in self.table.defaults:
            return "full_iteration"
        if self.enable_cuda_graph or self.external_cuda_graph:
            return "local" if self.enable_cuda_graph else "transformer_engine"
        return str(self.cuda_graph_impl)

    @property
    def graphs_whole_iteration(self) -> bool:
        impl = self.graph_impl
        return impl == "full_iteration" or (
            impl == "local" and "full_iteration" in self.graph_modules
        )

    @property
    def checks_for_nan(self) -> bool:
        """FP16 with a dynamic loss scale expects overflows, so Megatron turns the check off."""
        return bool(self.check_for_nan_in_loss_and_grad and not (self.fp16 and not self.loss_scale))
