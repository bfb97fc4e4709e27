"""Precision, hooks and switches of the training loop."""

from dataclasses import field
from typing import Annotated, Literal

from moeconf.config.declare import (
    Affects,
    DType,
    Extension,
    Hook,
    NonNegativeInt,
    Only,
    Since,
    Version,
    topic,
)


@topic
class TrainingFields:
    """The training loop."""

    perform_initialization: bool = True
    """Draw initial weights. Turning it off saves time when a checkpoint will overwrite them."""

    use_cpu_initialization: bool | None = False
    """Draw initial weights on the host: slower, but the same for every TP size."""

    fp16: Annotated[bool, Affects.PRECISION] = False
    """Mixed-precision training in float16."""

    bf16: Annotated[bool, Affects.PRECISION] = False
    """Mixed-precision training in bfloat16."""

    params_dtype: Annotated[DType, Affects.PRECISION] = "float32"
    """Element type in which parameters are created."""

    timers: Hook | None = None
    """Megatron's `Timers` object, with which the schedules time their phases."""

    finalize_model_grads_func: Hook | None = None
    """Called after the last backward pass of a step to reduce gradients over all ranks."""

    grad_scale_func: Hook | None = None
    """Maps the loss to the scaled loss before the backward pass."""

    moe_grad_scale_func: Annotated[Hook | None, Since("0.19")] = None
    """Returns the loss scale for the router's auxiliary losses. Unset, `grad_scale_func` serves."""

    mtp_grad_scale_func: Annotated[Hook | None, Since("0.19")] = None
    """Returns the loss scale for multi-token prediction. Unset, `grad_scale_func` serves."""

    no_sync_func: Hook | list[Hook] | None = None
    """Returns a context in which data-parallel gradient reduction is held back. A list has one for
    each model chunk."""

    grad_sync_func: Hook | list[Hook] | None = None
    """Starts reducing the gradients of the parameters given. A list has one for each model
    chunk."""

    param_sync_func: Hook | list[Hook] | None = None
    """Starts gathering the parameters given. A list has one for each model chunk."""

    deterministic_mode: bool = False
    """Prefer code paths that give the same bits on every run, at some cost in speed."""

    enable_autocast: Annotated[bool, Affects.PRECISION] = False
    """Wrap each forward step in `torch.autocast`."""

    autocast_dtype: Annotated[DType | None, Affects.PRECISION] = None
    """Element type that autocast computes in. Unset means `params_dtype`."""

    num_microbatches_with_partial_activation_checkpoints: NonNegativeInt | None = None
    """How many in-flight micro-batches checkpoint only some of their layers; the others checkpoint
    all."""

    gradient_accumulation_fusion: bool = False
    """Let the weight-gradient GEMM add straight into the main gradient buffer. Needs Apex's CUDA
    extension."""

    use_te_rng_tracker: bool = False
    """Track random states with Transformer Engine, as CUDA graphs require."""

    cross_entropy_loss_fusion: bool = False
    """Compute the cross entropy with a fused kernel."""

    cross_entropy_fusion_impl: Annotated[
        Literal["native", "te", "liger"], Only(("liger",), since="0.21")
    ] = "native"
    """Whose fused cross entropy to run: Megatron's, Transformer Engine's or Liger's."""

    barrier_with_L1_time: bool = True
    """Make all ranks meet at each level-1 timer. A timer that only some ranks reach then hangs."""


@topic
class ValidationFields:
    """What moeconf reports."""

    ignored_rules: Annotated[list[str], Extension] = field(default_factory=list)
    """Codes of warnings and `launch` errors to silence. A command line or a trainer's file can
    also silence the other rules of Megatron and of its trainer."""

    megatron_version: Annotated[str | None, Extension, Version] = None
    """The release of megatron-core that will run the config. Unset means 0.20."""
