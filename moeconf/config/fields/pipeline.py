"""Pipeline schedules, and which stage holds which layer."""

from typing import Annotated

from moeconf.config.declare import (
    Affects,
    DType,
    NonNegativeInt,
    PositiveInt,
    topic,
)


@topic
class PipelineScheduleFields:
    """Traffic between pipeline stages."""

    pipeline_dtype: DType | None = None
    """Element type of the activations sent from stage to stage; normally that of the parameters."""

    variable_seq_lengths: bool = False
    """Micro-batches may differ in length, so stages tell each other the shape before each
    transfer."""

    overlap_p2p_comm: bool = False
    """Keep computing while stage-to-stage transfers are in flight. Needs `batch_p2p_comm:
    false`."""

    batch_p2p_comm: bool = True
    """Issue a stage's sends and receives as one batch."""

    batch_p2p_sync: bool = True
    """Wait for the device after each batch of transfers, which old torch releases need."""

    use_ring_exchange_p2p: bool = False
    """Transfer with `ring_exchange`, which only a patched torch has."""

    deallocate_pipeline_outputs: bool = False
    """Free a stage's output as soon as it has been sent on."""

    defer_embedding_wgrad_compute: bool = False
    """Leave the embedding's weight gradient for the idle time in which the pipeline drains."""

    wgrad_deferral_limit: NonNegativeInt = 0
    """How many micro-batches have that gradient put off; 0 means all."""

    overlap_p2p_comm_warmup_flush: bool = False
    """Extend `overlap_p2p_comm` to the phases in which the pipeline fills and drains."""

    microbatch_group_size_per_vp_stage: PositiveInt | None = None
    """Micro-batches that one virtual stage runs before the next takes over. Unset means PP."""

    mtp_standalone: bool = False
    """The MTP layers sit on a rank before the last. Worked out from the pipeline layout."""


@topic
class PipelineSplitFields:
    """Layers of each pipeline stage."""

    num_layers_in_first_pipeline_stage: Annotated[PositiveInt | None, Affects.LAYOUT] = None
    """Layers on the first pipeline rank, when it should differ from the rest."""

    num_layers_in_last_pipeline_stage: Annotated[PositiveInt | None, Affects.LAYOUT] = None
    """Layers on the last pipeline rank, when it should differ from the rest."""

    pipeline_model_parallel_layout: Annotated[str | list[list[str]] | None, Affects.LAYOUT] = None
    """The contents of every stage, such as `Et*3|(tt|)*29,m|L`: `E` embedding, `t` decoder, `m`
    MTP, `L` loss, `|` next stage, `*n` repeats. Or a list of stages, each a list of `embedding`,
    `decoder`, `mtp` and `loss`."""

    account_for_embedding_in_pipeline_split: Annotated[bool, Affects.LAYOUT] = False
    """Count the embedding as one layer when dealing layers to stages."""

    account_for_loss_in_pipeline_split: Annotated[bool, Affects.LAYOUT] = False
    """Count the output layer and loss as one layer when dealing layers to stages."""
