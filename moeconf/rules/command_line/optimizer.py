"""Rules about the flags of the optimizer, and of how it gathers parameters."""

from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, flag_rule, listed

_QUANTIZED_GATHERS = {"fp8_param_gather": Span(), "fp4_param_gather": Span("0.20")}
_LAYER_WISE_REFUSES = {"moe_single_grouped_weight": Span("0.20")}
_MUONS_WITHOUT_OVERLAP = {"muon": Span(), "dist_muon": Span(until="0.16")}


@flag_rule(
    "ARG301", "Add the missing flags, or drop the overlap.", "--overlap-param-gather", until="0.20"
)
def gather_overlap_lacks_partners(a: Arguments) -> Messages:
    """Only a sharded optimizer gathers parameters, and it overlaps that only with its reduce."""
    yield from _gather_faults(a)


def _gather_faults(a: Arguments) -> Messages:
    if a.overlap_param_gather:
        sharded = a.use_distributed_optimizer or a.use_megatron_fsdp or a.optimizer == "dist_muon"
        missing = []
        if not sharded:
            missing.append("--use-distributed-optimizer")
        if not a.overlap_grad_reduce:
            missing.append("--overlap-grad-reduce")
        if missing:
            yield f"--overlap-param-gather needs {listed(missing)}"
    if a.overlap_param_gather_with_optimizer_step:
        missing = []
        if not a.use_distributed_optimizer:
            missing.append("--use-distributed-optimizer")
        if not a.overlap_param_gather:
            missing.append("--overlap-param-gather")
        if a.virtual_stages is None:
            missing.append("virtual pipeline stages")
        if a.ckpt_format != "torch":
            missing.append("--ckpt-format torch")
        if missing:
            yield f"--overlap-param-gather-with-optimizer-step needs {listed(missing)}"


@flag_rule("ARG302", "Add --use-distributed-optimizer.", "--fp8-format hybrid --fp8-param-gather")
def quantized_gather_needs_sharding(a: Arguments) -> Messages:
    """There is nothing to gather in FP8 or FP4 unless the optimizer shards the parameters."""
    flags = a.flags_set(*a.table.rows(_QUANTIZED_GATHERS))
    if flags and not (a.use_distributed_optimizer or a.fsdp):
        yield f"{listed(flags)} is given without the distributed optimizer or FSDP"


@flag_rule(
    "ARG303",
    "Remove the conflicting flag, or add the missing one.",
    "--optimizer-cpu-offload",
    until="0.20",
)
def optimizer_cannot_hold_the_weights(a: Arguments) -> Messages:
    """Offloaded and layer-wise optimizers handle only some of the forms that a weight can take."""
    yield from _weight_faults(a)


def _weight_faults(a: Arguments) -> Messages:
    if a.optimizer_cpu_offload and not a.use_precision_aware_optimizer:
        yield "--optimizer-cpu-offload needs --use-precision-aware-optimizer"
    if a.optimizer_cpu_offload and a.fp8_param_gather and a.fp8_recipe != "delayed":
        yield "--optimizer-cpu-offload with --fp8-param-gather needs --fp8-recipe delayed"
    if (
        a.flags_set(*a.table.rows(_LAYER_WISE_REFUSES))
        and a.optimizer not in ("adam", "sgd")
        and (a.use_distributed_optimizer or a.optimizer == "dist_muon")
    ):
        yield f"a distributed {a.optimizer} optimizer cannot step --moe-single-grouped-weight"


@flag_rule(
    "ARG327",
    "Remove --overlap-param-gather-with-optimizer-step.",
    "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather --use-distributed-optimizer "
    "--overlap-param-gather-with-optimizer-step",
    covers=("ARG326",),
    since="0.21",
    device="b200",
)
def mxfp8_gather_cannot_overlap_the_step(a: Arguments) -> Messages:
    """MXFP8 parameters are gathered through the buffer that holds the step's gradients."""
    gathers = a.fp8 and a.fp8_recipe == "mxfp8" and a.fp8_param_gather and not a.fsdp
    if gathers and a.overlap_param_gather_with_optimizer_step:
        yield "--overlap-param-gather-with-optimizer-step does not work with MXFP8 parameters"


@flag_rule(
    "ARG326",
    "Remove the conflicting flag, or add the missing one.",
    "--overlap-param-gather",
    origin="launch",
    since="0.21",
)
def optimizer_settings_conflict(a: Arguments) -> Messages:
    """The faults of ARG301 and ARG303, and Torch's FSDP beside the distributed optimizer.
    `validate_args` lets them pass, and Megatron's training loop refuses them as it starts."""
    yield from _weight_faults(a)
    if a.freeze_all_layers:  # which turns sharding and overlap off
        return
    yield from _gather_faults(a)
    if a.use_torch_fsdp2 and a.use_distributed_optimizer:
        yield "--use-torch-fsdp2 does not work with --use-distributed-optimizer"


@flag_rule(
    "ARG318",
    "Remove the flag. --optimizer dist_muon shards Muon's state.",
    "--optimizer muon --use-distributed-optimizer",
    until="0.17",
)
def muon_stands_alone(a: Arguments) -> Messages:
    """Muon needs whole matrices, which the distributed optimizer and its overlaps cut up."""
    if "muon" in a.optimizer:
        flags = a.flags_set("use_distributed_optimizer")
        if a.optimizer in a.table.rows(_MUONS_WITHOUT_OVERLAP):
            flags += a.flags_set("overlap_grad_reduce", "overlap_param_gather")
        if flags:
            yield f"--optimizer {a.optimizer} does not work with {listed(flags)}"
