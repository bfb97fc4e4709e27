"""Rules about the flags that say how gradients are kept, reduced and applied."""

from moeconf.config.subject import exactly
from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, listed
from moeconf.rules.command_line.startup import fault, startup_rule, without

_REUSE = "--reuse-grad-buf-for-mxfp8-param-ag"
_WITH_STEP = "--overlap-param-gather-with-optimizer-step"
_INSTANCES = "--num-distributed-optimizer-instances"
_EXPERT_INSTANCES = "--expert-num-distributed-optimizer-instances"
_MXFP8 = "--bf16 --use-distributed-optimizer --fp8-format e4m3 --fp8-recipe mxfp8"
_OVERLAPPED_STEP = (
    f"{_WITH_STEP} --overlap-param-gather --overlap-grad-reduce --ckpt-format torch "
    "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2 "
    "--global-batch-size 8"
)
_TORCH_THAT_POOLS_SEGMENTS = {"2.11": Span("0.18")}


@startup_rule(
    "ARG641",
    f"Add --fp8-param-gather, or remove {_REUSE}.",
    f"{_MXFP8} {_REUSE}",
    until="0.20",
    device="b200",
)
def buffer_reuse_needs_fp8_gather(a: Arguments) -> Messages:
    """The gradient buffer is lent only to the gather of parameters that are kept in MXFP8."""
    if a.reuse_grad_buf_for_mxfp8_param_ag and not (a.fp8_param_gather or a.fsdp):
        fixes = [{"--fp8-param-gather": True}] if a.fp8 and a.fp8_recipe == "mxfp8" else []
        yield fault(a, f"{_REUSE} needs --fp8-param-gather", *fixes, without(_REUSE))


@startup_rule(
    "ARG642",
    f"Remove {_WITH_STEP}.",
    f"{_MXFP8} {_REUSE} --fp8-param-gather {_OVERLAPPED_STEP}",
    since="0.19",
    until="0.20",
    device="b200",
)
def reused_buffer_is_busy_during_the_step(a: Arguments) -> Messages:
    """A gather through the gradient buffer cannot start while the step still reads gradients."""
    if not a.reuse_grad_buf_for_mxfp8_param_ag:
        return
    if a.overlap_param_gather_with_optimizer_step and not a.use_megatron_fsdp:
        yield fault(a, f"{_WITH_STEP} does not work with {_REUSE}", without(_WITH_STEP))


@startup_rule(
    "ARG643",
    f"Add {_REUSE}.",
    f"{_MXFP8} --fp8-param-gather --num-experts 8 --disable-bias-linear --moe-grouped-gemm "
    "--moe-single-grouped-weight --moe-use-grouped-tensor",
    since="0.19",
    until="0.20",
    device="b200",
)
def grouped_mxfp8_weight_needs_buffer_reuse(a: Arguments) -> Messages:
    """DDP cannot move one MXFP8 tensor of all local experts into its parameter buffer."""
    if not (a.moe_single_grouped_weight and a.num_experts and a.moe_grouped_gemm) or a.fsdp:
        return
    in_mxfp8 = a.fp8 and a.fp8_recipe == "mxfp8" and a.fp8_param_gather
    if in_mxfp8 and not (a.reuse_grad_buf_for_mxfp8_param_ag or a.freeze_all_layers):
        message = f"--moe-single-grouped-weight with --fp8-param-gather in MXFP8 needs {_REUSE}"
        yield fault(a, message, {_REUSE: True})


@startup_rule(
    "ARG644",
    "Give either a size or a positive number.",
    "--ddp-num-buckets 4 --ddp-bucket-size 1000000",
)
def buckets_are_ill_defined(a: Arguments) -> Messages:
    """The size of DDP's buckets is given, or else follows from their number."""
    if (count := a.ddp_num_buckets) is None or a.use_torch_fsdp2 or a.has_own_loop:
        return
    if a.ddp_bucket_size is not None:
        message = "--ddp-num-buckets and --ddp-bucket-size are both given"
        yield fault(a, message, without("--ddp-num-buckets"))
    elif count < 1:
        yield fault(a, f"--ddp-num-buckets is {count}", without("--ddp-num-buckets"))


@startup_rule(
    "ARG645",
    "Remove one of them.",
    "--bf16 --accumulate-allreduce-grads-in-fp32 --main-grads-dtype bf16 "
    "--use-distributed-optimizer --use-precision-aware-optimizer",
)
def gradients_have_two_dtypes(a: Arguments) -> Messages:
    """The optimizer reads the gradients in the buffer in which they were accumulated."""
    flag = "--accumulate-allreduce-grads-in-fp32"
    if a.accumulate_allreduce_grads_in_fp32 and a.bf16 and a.main_grads_dtype == "bf16":
        yield fault(a, f"{flag} does not work with --main-grads-dtype bf16", without(flag))


@startup_rule(
    "ARG646",
    "Add --grad-reduce-in-bf16, or remove the patterns.",
    "--bf16 --ddp-param-name-patterns-for-fp32-local-accumulation all",
)
def gradients_are_in_fp32_already(a: Arguments) -> Messages:
    """Parameters can be singled out for fp32 accumulation only if the others do without it."""
    flags = a.flags_set("ddp_param_name_patterns_for_fp32_local_accumulation")
    if not flags or a.use_torch_fsdp2 or a.has_own_loop:
        return
    in_fp32 = a.accumulate_allreduce_grads_in_fp32
    if a.bf16:
        in_fp32 = not a.grad_reduce_in_bf16 and a.main_grads_dtype == "fp32"
    if in_fp32:
        yield fault(a, f"{flags[0]} is given, but all gradients are in fp32", without(*flags))


@startup_rule(
    "ARG647",
    "Remove one of them.",
    f"--use-distributed-optimizer {_INSTANCES} 2 --ddp-reduce-scatter-with-fp32-accumulation",
)
def fp32_reduce_scatter_has_one_instance(a: Arguments) -> Messages:
    """The reduce-scatter that sums in fp32 has no second stage across optimizer instances."""
    flags = a.flags_set("ddp_reduce_scatter_with_fp32_accumulation")
    if not flags or a.fsdp or a.has_own_loop:
        return
    if (a.num_distributed_optimizer_instances or 1) > 1:
        yield fault(a, f"{flags[0]} does not work with {_INSTANCES}", without(*flags))


@startup_rule(
    "ARG648",
    f"Remove {_EXPERT_INSTANCES}, or make it divide the experts' replicas.",
    f"--use-distributed-optimizer {_EXPERT_INSTANCES} 2",
    since="0.21",
    topic="sizes",
)
def expert_instances_do_not_fit(a: Arguments) -> Messages:
    """Only version 2 of Megatron's FSDP gives the experts a count of optimizer instances of their
    own. Under FSDP too, their count must divide the ranks that hold the same experts."""
    flag = _EXPERT_INSTANCES
    own, usual = a.expert_num_distributed_optimizer_instances, a.num_distributed_optimizer_instances
    if own not in (None, usual) and not (a.use_megatron_fsdp and a.megatron_fsdp_version == 2):
        if not a.use_torch_fsdp2:
            yield fault(a, f"{flag} differs from {_INSTANCES}", without(flag))
    elif a.use_megatron_fsdp and (count := own or usual or 1) > 1:
        sliced = a.expert_tensor_parallel_size or a.tensor_model_parallel_size
        ranks = sliced * a.expert_model_parallel_size * a.pipeline_model_parallel_size
        if (replicas := exactly(a.target.gpus, ranks)) % count:
            message = f"{flag if own else _INSTANCES} {count} does not divide expert DP {replicas}"
            yield fault(a, message, {flag: 1}, {_INSTANCES: 1})


@startup_rule(
    "ARG649", "Add the missing flag, or remove --sharp-enabled-group.", "--sharp-enabled-group dp"
)
def sharp_group_is_missing(a: Arguments) -> Messages:
    """A group is picked only for SHARP, and dp_replica joins the instances of the optimizer."""
    flag, group = "--sharp-enabled-group", a.sharp_enabled_group
    if group is None or a.has_own_loop:
        return
    instances = (
        a.expert_num_distributed_optimizer_instances or a.num_distributed_optimizer_instances
    )
    if not a.use_sharp:
        yield fault(a, f"{flag} needs --use-sharp", without(flag))
    elif group == "dp_replica" and instances == 1:
        yield fault(a, f"{flag} dp_replica needs {_INSTANCES} above 1", {flag: "dp"})


@startup_rule(
    "ARG650",
    "Remove expandable_segments from PYTORCH_CUDA_ALLOC_CONF, or remove --use-nccl-ub.",
    "--use-nccl-ub",
    variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    versions={"torch": "2.10.0"},
)
def registered_buffers_need_fixed_segments(a: Arguments) -> Messages:
    """NCCL's registered buffers live in a memory pool. Pools take expandable segments only from
    torch 2.11 on, and Megatron allows that from 0.18."""
    if not a.nccl_ub or a.use_torch_fsdp2 or a.has_own_loop:
        return
    allocator = (a.target.variable("PYTORCH_CUDA_ALLOC_CONF") or "").split(",")
    if "expandable_segments:True" not in allocator:
        return
    if not any(a.target.has("torch", v) for v in a.table.rows(_TORCH_THAT_POOLS_SEGMENTS)):
        message = "--use-nccl-ub is given, and the allocator uses expandable segments"
        yield fault(a, message, without("--use-nccl-ub"))


@startup_rule("ARG651", "Correct the value, or remove the flag.", "--fp16 --initial-loss-scale 0.5")
def loss_scale_is_out_of_range(a: Arguments) -> Messages:
    """A dynamic loss scale starts at or above its positive minimum, and changes after a positive
    number of steps."""
    if not a.fp16 or a.loss_scale:
        return
    if not 0 < a.min_loss_scale <= a.initial_loss_scale:
        message = "--min-loss-scale is not above 0 and at most --initial-loss-scale"
        yield fault(a, message, without(*a.flags_set("min_loss_scale", "initial_loss_scale")))
    for dest in ("loss_scale_window", "hysteresis"):
        if getattr(a, dest) <= 0:
            (flag,) = a.flags_set(dest)
            yield fault(a, f"{flag} is not positive", without(flag))


@startup_rule(
    "ARG652",
    f"Remove {_WITH_STEP}.",
    f"--optimizer muon --use-distributed-optimizer {_OVERLAPPED_STEP}",
    since="0.18",
    until="0.20",
)
def layer_wise_step_cannot_overlap(a: Arguments) -> Messages:
    """A layer-wise optimizer steps all virtual stages at once, so no gather can start early."""
    if a.overlap_param_gather_with_optimizer_step and a.steps_layer_wise:
        message = f"{_WITH_STEP} does not work with --optimizer {a.optimizer}"
        yield fault(a, message, without(_WITH_STEP))


@startup_rule(
    "ARG653",
    "Add the missing flags, or pick another mode.",
    "--optimizer muon --muon-tp-mode layer_sharded",
)
def layer_sharded_muon_lacks_partners(a: Arguments) -> Messages:
    """Only the distributed Muon deals whole layers to ranks, and it leaves QKV in one piece."""
    if a.muon_tp_mode != "layer_sharded":
        return
    missing = []
    if a.optimizer not in ("muon", "dist_muon"):
        missing.append("--optimizer muon")
    if not (a.use_distributed_optimizer or a.optimizer == "dist_muon"):
        missing.append("--use-distributed-optimizer")
    if a.muon_split_qkv:
        missing.append("--muon-no-split-qkv")
    if missing:
        message = f"--muon-tp-mode layer_sharded needs {listed(missing)}"
        yield fault(a, message, without("--muon-tp-mode"))


@startup_rule(
    "ARG654",
    "Remove one of them.",
    "--optimizer muon --muon-no-split-qkv --muon-split-qkv-per-head",
    since="0.21",
)
def muon_split_is_switched_off(a: Arguments) -> Messages:
    """The finer ways to split QKV for Muon build on the plain split."""
    flags = a.flags_set("muon_split_qkv_per_head", "muon_split_mla_qkv")
    if flags and not a.muon_split_qkv:
        message = f"{listed(flags)} cannot be given with --muon-no-split-qkv"
        yield fault(a, message, without(*flags))


@startup_rule(
    "ARG655", "Run Megatron 0.18 or later.", "--optimizer lion", since="0.17", until="0.17"
)
def training_loop_lacks_lion(a: Arguments) -> Messages:
    """The parser offers Lion, but the training loop builds no config for it."""
    if a.optimizer == "lion" and not a.has_own_loop:
        yield fault(a, "the training loop refuses --optimizer lion", {"--optimizer": "adam"})
