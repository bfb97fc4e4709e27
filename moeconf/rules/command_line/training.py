"""Rules about the flags that say how a model is trained, where they meet its layout or kernels."""

from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, flag_rule, listed
from moeconf.rules.command_line.graphs import captures_weight_gradients

_RECIPES_OF_FLASHINFER = {"mxfp8": Span("0.17")}


@flag_rule(
    "ARG306",
    "Use --cross-entropy-fusion-impl native, or Transformer Engine 2.19.",
    "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te",
    fix={"cross_entropy_fusion_impl": "native"},
    versions={"transformer_engine": "2.17.1"},
    since="0.20",
)
def unstable_cross_entropy_kernel(a: Arguments) -> Messages:
    """Megatron refuses Transformer Engine's fused cross entropy before 2.19, as unstable."""
    if (
        a.cross_entropy_loss_fusion
        and a.cross_entropy_fusion_impl == "te"
        and (not a.target.has("transformer_engine", "2.19"))
    ):
        yield "--cross-entropy-fusion-impl te needs Transformer Engine 2.19 or later"


@flag_rule(
    "ARG316",
    "Use --cross-entropy-fusion-impl native.",
    "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te",
    fix={"cross_entropy_fusion_impl": "native"},
    since="0.18",
    until="0.19",
)
def cross_entropy_kernel_is_withdrawn(a: Arguments) -> Messages:
    """Megatron refuses Transformer Engine's fused cross entropy as unstable, in any version."""
    if a.cross_entropy_loss_fusion and a.cross_entropy_fusion_impl == "te":
        yield "Megatron refuses --cross-entropy-fusion-impl te"


@flag_rule(
    "ARG307",
    "Upgrade the package, or remove the flag.",
    "--qk-clip",
    covers=("IMP503",),
    versions={"transformer_engine": "2.8"},
)
def package_is_too_old_for_flag(a: Arguments) -> Messages:
    """Megatron checks for the release that first had each of these features."""
    releases = dict.fromkeys(a.flags_set("qk_clip", "log_max_attention_logit"), "2.9")
    releases |= dict.fromkeys(a.flags_set("fp4"), "2.7")
    if a.delay_wgrad_compute and not a.gradient_accumulation_fusion:
        releases["--delay-wgrad-compute without gradient accumulation fusion"] = "2.7"
    if a.delay_wgrad_compute and a.overlap_grad_reduce:
        release = "2.12" if captures_weight_gradients(a) else "2.8"
        releases["--delay-wgrad-compute with --overlap-grad-reduce"] = release
    for feature, release in releases.items():
        if not a.target.has("transformer_engine", release):
            yield f"{feature} needs Transformer Engine {release} or later"
    if (
        a.fp8_recipe in a.table.rows(_RECIPES_OF_FLASHINFER)
        and a.transformer_impl == "inference_optimized"
        and (not a.target.has("flashinfer", "0.6.4"))
    ):
        yield "MXFP8 in the inference layers needs FlashInfer 0.6.4 or later"


@flag_rule(
    "ARG308",
    "Use --transformer-impl transformer_engine, or remove the flag.",
    "--transformer-impl local --fine-grained-activation-offloading --offload-modules core_attn",
)
def flag_needs_transformer_engine(a: Arguments) -> Messages:
    """Only Transformer Engine's layers can postpone weight gradients or offload their parts."""
    flags = a.flags_set("delay_wgrad_compute", "fine_grained_activation_offloading")
    if flags and a.transformer_impl != "transformer_engine":
        yield f"{listed(flags)} is given with --transformer-impl {a.transformer_impl}"


@flag_rule(
    "ARG309",
    "Set NVTE_CPU_OFFLOAD_V1: 1 in ENV_VARS.",
    "--fine-grained-activation-offloading --offload-modules core_attn",
    variables={"NVTE_CPU_OFFLOAD_V1": "0"},
    versions={"transformer_engine": "2.10"},
)
def offloading_would_move_weights(a: Arguments) -> Messages:
    """From 2.10 on, Transformer Engine's default offloader would move weights to the host too."""
    if (
        a.fine_grained_activation_offloading
        and a.target.variable("NVTE_CPU_OFFLOAD_V1") != "1"
        and (a.target.has("transformer_engine", "2.10"))
    ):
        yield "fine-grained offloading is on, but NVTE_CPU_OFFLOAD_V1 is not 1"


@flag_rule(
    "ARG312",
    "Add the missing flag, or make room for a whole sequence.",
    "--sequence-packing-scheduler dp_balanced --max-seqlen-per-dp-cp-rank 1024",
    since="0.20",
)
def packing_conflict(a: Arguments) -> Messages:
    """Packed batches hold unequal numbers of tokens, and each must fit the longest sequence."""
    if a.packing_scheduler is None:
        return
    if not a.calculate_per_token_loss:
        yield "sequence packing needs --calculate-per-token-loss"
    room = (a.max_seqlen_per_dp_cp_rank or 0) * a.context_ranks
    if a.packing_scheduler == "default_dynamic_cp" and 0 < room < (a.sample_length or 0):
        room *= a.data_ranks
    if 0 < room < (a.sample_length or 0):
        yield f"a packed batch has room for {room} tokens, but sequences have {a.sample_length}"
    graphed = a.packing_scheduler == "dp_balanced" and a.graph_impl == "transformer_engine"
    if graphed and not (
        a.use_varlen_dataset and a.micro_batch_size == 1 and a.step_batch_size_schedule is None
    ):
        yield "packing in CUDA graphs needs --use-varlen-dataset and fixed batches of one sample"


@flag_rule(
    "ARG313",
    "Change the batch sizes.",
    "--global-batch-size 16 --eval-micro-batch-size 3",
    gpus=8,
    since="0.18",
)
def batch_sizes_conflict(a: Arguments) -> Messages:
    """A batch has one source for its size, and evaluation too needs whole micro-batches."""
    if a.step_batch_size_schedule is not None and a.global_batch_size is not None:
        yield "--global-batch-size is given beside --step-batch-size-schedule"
    own = a.flags_set(
        "eval_global_batch_size", "eval_micro_batch_size", "decrease_batch_size_if_needed"
    )
    if a.eval_micro_batch_size == 0:
        yield "--eval-micro-batch-size is 0"
    elif own and a.micro_batch_size is not None and a.eval_global_batch_size != 0:
        whole = (
            a.eval_global_batch_size or a.global_batch_size or a.micro_batch_size * a.batch_ranks
        )
        micro = a.eval_micro_batch_size or a.micro_batch_size
        if whole % (micro * a.batch_ranks):
            yield (
                f"an evaluation batch of {whole} does not divide into micro-batches of {micro} "
                f"on {a.batch_ranks} data-parallel ranks"
            )


@flag_rule(
    "ARG314",
    "Remove --moe-grouped-gemm.",
    "--num-experts 8 --moe-grouped-gemm --swiglu --disable-bias-linear",
    fix={"moe_grouped_gemm": False},
    device="v100",
    until="0.20",
)
def grouped_gemm_needs_ampere(a: Arguments) -> Messages:
    """The grouped kernels are built for compute capability 8.0 and later."""
    if a.moe_grouped_gemm and a.target.capability < (8, 0):
        yield f"--moe-grouped-gemm is given for a {a.target.device.name}"


@flag_rule(
    "ARG317",
    "Add --no-moe-grouped-gemm.",
    "--num-experts 8 --swiglu --disable-bias-linear",
    fix={"moe_grouped_gemm": False},
    since="0.21",
    device="v100",
)
def default_grouped_gemm_needs_ampere(a: Arguments) -> Messages:
    """Experts use the grouped kernels by default, and those need compute capability 8.0."""
    grouped = a.num_experts and a.moe_grouped_gemm and a.transformer_impl != "local"
    if grouped and a.target.capability < (8, 0):
        yield f"grouped GEMM is on for a {a.target.device.name}"


@flag_rule(
    "ARG315",
    "Add the missing flags, or remove --distribute-saved-activations.",
    "--distribute-saved-activations",
    fix={"distribute_saved_activations": False},
)
def nothing_to_distribute(a: Arguments) -> Messages:
    """The inputs that full recomputation saves are spread over the tensor-parallel ranks."""
    if not (a.tensor_model_parallel_size > 1 and a.granularity == "full") and (
        a.distribute_saved_activations
    ):
        yield "--distribute-saved-activations needs tensor parallelism and full recomputation"
