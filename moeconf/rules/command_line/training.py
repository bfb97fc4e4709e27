"""Rules about the flags that say how a model is trained, where they meet its layout or kernels."""

from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, flag_rule, listed

_DETERMINISTIC_VALUES = {
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": ("0",),
    "CUBLAS_WORKSPACE_CONFIG": (":4096:8", ":16:8"),
    "NCCL_EP_HT_EM_AG_SCAN_MODE": ("1",),
    "MAMBA_DETERMINISTIC": ("1", ""),
    "CAUSAL_CONV1D_DETERMINISTIC": ("1", ""),
    "NCCL_ALGO": ("Ring", "CollnetDirect", "CollnetChain", "^NVLS"),
}


@flag_rule("ARG301", "Add the missing flags, or drop the overlap.", "--overlap-param-gather")
def gather_overlap_lacks_partners(a: Arguments) -> Messages:
    """Only a sharded optimizer gathers parameters, and it overlaps that only with its reduce."""
    if a.overlap_param_gather:
        sharded = a.use_distributed_optimizer or a.use_megatron_fsdp or a.optimizer == "dist_muon"
        missing = ["--use-distributed-optimizer"] * (not sharded)
        missing += ["--overlap-grad-reduce"] * (not a.overlap_grad_reduce)
        if missing:
            yield f"--overlap-param-gather needs {listed(missing)}"
    if a.overlap_param_gather_with_optimizer_step:
        missing = ["--use-distributed-optimizer"] * (not a.use_distributed_optimizer)
        missing += ["--overlap-param-gather"] * (not a.overlap_param_gather)
        missing += ["virtual pipeline stages"] * (a.virtual_stages is None)
        missing += ["--ckpt-format torch"] * (a.ckpt_format != "torch")
        if missing:
            yield f"--overlap-param-gather-with-optimizer-step needs {listed(missing)}"


@flag_rule("ARG302", "Add --use-distributed-optimizer.", "--fp8-format hybrid --fp8-param-gather")
def quantized_gather_needs_sharding(a: Arguments) -> Messages:
    """There is nothing to gather in FP8 or FP4 unless the optimizer shards the parameters."""
    flags = a.flags_set("fp8_param_gather", "fp4_param_gather")
    if flags and not (a.use_distributed_optimizer or a.fsdp):
        yield f"{listed(flags)} is given without the distributed optimizer or FSDP"


@flag_rule(
    "ARG303", "Remove the conflicting flag, or add the missing one.", "--optimizer-cpu-offload"
)
def optimizer_cannot_hold_the_weights(a: Arguments) -> Messages:
    """Offloaded and layer-wise optimizers handle only some of the forms that a weight can take."""
    if a.optimizer_cpu_offload and not a.use_precision_aware_optimizer:
        yield "--optimizer-cpu-offload needs --use-precision-aware-optimizer"
    if a.optimizer_cpu_offload and a.fp8_param_gather and a.fp8_recipe != "delayed":
        yield "--optimizer-cpu-offload with --fp8-param-gather needs --fp8-recipe delayed"
    if (
        a.moe_single_grouped_weight
        and a.optimizer not in ("adam", "sgd")
        and (a.use_distributed_optimizer or a.optimizer == "dist_muon")
    ):
        yield f"a distributed {a.optimizer} optimizer cannot step --moe-single-grouped-weight"


@flag_rule(
    "ARG304",
    "Remove those flags; --no-moe-router-aux-loss-fusion keeps the rest of the fused router.",
    "--deterministic-mode --cross-entropy-loss-fusion",
)
def fusion_is_not_deterministic(a: Arguments) -> Messages:
    """These kernels sum in an order that varies from run to run."""
    if a.deterministic_mode:
        flags = a.flags_set("cross_entropy_loss_fusion", "tp_comm_overlap")
        if a.moe_router_aux_loss_fusion or (
            a.moe_router_aux_loss_fusion is None and a.moe_router_fusion
        ):
            flags.append("--moe-router-fusion (moe_router_aux_loss_fusion)")
        if flags:
            yield f"--deterministic-mode does not work with {listed(flags)}"


@flag_rule(
    "ARG305",
    "Remove the variable, and Megatron sets a deterministic value.",
    "--deterministic-mode",
    covers=("IMP502",),
    variables={"NCCL_ALGO": "Tree"},
)
def variable_is_not_deterministic(a: Arguments) -> Messages:
    """Deterministic mode refuses variables that let NCCL, cuBLAS or a kernel pick freely."""
    if a.deterministic_mode:
        variables = a.target.env.variables or {}
        for name, allowed in _DETERMINISTIC_VALUES.items():
            if name in variables and not all(
                part.strip() in allowed for part in str(variables[name]).split(",")
            ):
                yield f"--deterministic-mode is given, but {name} is {variables[name]!r}"


@flag_rule(
    "ARG306",
    "Use --cross-entropy-fusion-impl native, or Transformer Engine 2.19.",
    "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te",
    fix={"cross_entropy_fusion_impl": "native"},
    versions={"transformer_engine": "2.17.1"},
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
        release = "2.12" if _graphs_capture_weight_gradients(a) else "2.8"
        releases["--delay-wgrad-compute with --overlap-grad-reduce"] = release
    for feature, release in releases.items():
        if not a.target.has("transformer_engine", release):
            yield f"{feature} needs Transformer Engine {release} or later"
    if (
        a.fp8_recipe == "mxfp8"
        and a.transformer_impl == "inference_optimized"
        and (not a.target.has("flashinfer", "0.6.4"))
    ):
        yield "MXFP8 in the inference layers needs FlashInfer 0.6.4 or later"


def _graphs_capture_weight_gradients(a: Arguments) -> bool:
    shared = a.moe_shared_expert_intermediate_size is not None and not a.moe_shared_expert_overlap
    return "attn" in a.graph_modules or ("moe_router" in a.graph_modules and shared)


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
    "ARG310",
    "Remove the conflicting flag, or add the missing one.",
    "--cuda-graph-impl full_iteration",
)
def graphs_cannot_capture_this(a: Arguments) -> Messages:
    """A CUDA graph replays fixed addresses, and cannot stop to let the host look at a value."""
    nan_check = a.check_for_nan_in_loss_and_grad and not (a.fp16 and not a.loss_scale)
    if a.graph_impl == "full_iteration" and nan_check:
        yield "a graph of the full iteration needs --no-check-for-nan-in-loss-and-grad"
    if a.graph_impl != "none" and a.moe_shortcut_connection:
        yield "CUDA graphs do not work with --moe-shortcut-connection"
    if a.delay_wgrad_compute and a.overlap_grad_reduce and _graphs_capture_weight_gradients(a):
        if not a.gradient_accumulation_fusion:
            yield "graphs with --delay-wgrad-compute need gradient accumulation fusion"
        if "attn" in a.graph_modules and (a.add_bias_linear or a.add_qkv_bias):
            yield "graphs of attention with --delay-wgrad-compute allow no biases"
    whole_block = a.inference_cuda_graph_scope == "block" or (
        a.graph_impl == "local" and "full_iteration_inference" in a.graph_modules
    )
    if (
        whole_block
        and a.fp8
        and (a.transformer_impl, a.fp8_recipe) != ("inference_optimized", "mxfp8")
    ):
        yield "an inference graph of the block in FP8 needs the inference layers and MXFP8"


@flag_rule(
    "ARG311",
    "Set NCCL_GRAPH_REGISTER: 0 in ENV_VARS.",
    "--cuda-graph-impl transformer_engine",
    variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NCCL_GRAPH_REGISTER": "1"},
)
def graphs_register_moving_memory(a: Arguments) -> Messages:
    """NCCL registers the buffers of a graph, and expandable segments may then remap them."""
    if a.graph_impl == "transformer_engine":
        allocator = a.target.variable("PYTORCH_CUDA_ALLOC_CONF") or ""
        if (
            "expandable_segments:True" in allocator
            and a.target.variable("NCCL_GRAPH_REGISTER") != "0"
        ):
            yield "CUDA graphs are on with expandable segments, but NCCL_GRAPH_REGISTER is not 0"


@flag_rule(
    "ARG312",
    "Add the missing flag, or make room for a whole sequence.",
    "--sequence-packing-scheduler dp_balanced --max-seqlen-per-dp-cp-rank 1024",
)
def packing_conflict(a: Arguments) -> Messages:
    """Packed batches hold unequal numbers of tokens, and each must fit the longest sequence."""
    if a.packing_scheduler is None:
        return
    if not a.calculate_per_token_loss:
        yield "sequence packing needs --calculate-per-token-loss"
    room = (a.max_seqlen_per_dp_cp_rank or 0) * a.context_ranks
    if 0 < room < (a.sequence_length or 0):
        yield f"a packed batch has room for {room} tokens, but sequences have {a.sequence_length}"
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
)
def grouped_gemm_needs_ampere(a: Arguments) -> Messages:
    """The grouped kernels are built for compute capability 8.0 and later."""
    if a.moe_grouped_gemm and a.target.capability < (8, 0):
        yield f"--moe-grouped-gemm is given for a {a.target.device.name}"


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
