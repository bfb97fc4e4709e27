"""Every field, declared once in the module of its topic.

A dataclass lists the fields of its last base first, so the bases below are in reverse order.
"""

from moeconf.config.declare import topic
from moeconf.config.fields.architecture import ArchitectureFields, MultiTokenPredictionFields
from moeconf.config.fields.attention import (
    AttentionFields,
    LinearAttentionFields,
    SparseAttentionFields,
)
from moeconf.config.fields.cuda_graphs import CudaGraphsFields
from moeconf.config.fields.fusion import FusionFields
from moeconf.config.fields.inference import InferenceFields
from moeconf.config.fields.initialization import InitializationFields
from moeconf.config.fields.job import JobFields, OptimizerFields, PositionFields
from moeconf.config.fields.memory import LayerOffloadFields, ModuleOffloadFields, RecomputeFields
from moeconf.config.fields.mla import MLAFields
from moeconf.config.fields.moe import DispatchFields, ExpertsFields, RouterFields
from moeconf.config.fields.overlap import OverlapFields
from moeconf.config.fields.parallelism import ContextParallelFields, ParallelismFields
from moeconf.config.fields.pipeline import PipelineScheduleFields, PipelineSplitFields
from moeconf.config.fields.quantization import QuantizationFields
from moeconf.config.fields.residuals import ResidualsFields
from moeconf.config.fields.training import TrainingFields, ValidationFields

__all__ = ["MLAFields", "ModelParallelFields", "TransformerFields"]


@topic
class ModelParallelFields(
    ValidationFields,
    LayerOffloadFields,
    PipelineScheduleFields,
    OverlapFields,
    TrainingFields,
    ParallelismFields,
):
    """The fields of `ModelParallelConfig`."""


@topic
class TransformerFields(
    OptimizerFields,
    JobFields,
    InferenceFields,
    InitializationFields,
    ResidualsFields,
    LinearAttentionFields,
    SparseAttentionFields,
    MultiTokenPredictionFields,
    CudaGraphsFields,
    FusionFields,
    QuantizationFields,
    ModuleOffloadFields,
    RecomputeFields,
    ContextParallelFields,
    PipelineSplitFields,
    DispatchFields,
    RouterFields,
    ExpertsFields,
    PositionFields,
    AttentionFields,
    ArchitectureFields,
):
    """The fields that `TransformerConfig` adds."""
