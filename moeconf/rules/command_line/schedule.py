"""Rules about the schedules of the learning rate and the weight decay.

They stay with the flags, since other trainers build the schedule in ways of their own: Megatron
Bridge, for one, shortens a warm-up that is too long. An absent run length or rate is no fault.
"""

from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, listed
from moeconf.rules.command_line.startup import fault, startup_rule, without

_OTHER_UNIT = {"iters": "samples", "samples": "iters"}
_ENDS_OF_WEIGHT_DECAY = ("start_weight_decay", "end_weight_decay")
_MAY_BE_REPEATED = {"weight_decay": Span("0.21")}


def _unit(a: Arguments) -> str:
    """What the schedule is counted in. A run length that is yet to come must match the rest."""
    if a.has_own_loop or a.train_iters:
        return "iters"
    in_iters = a.flags_set("lr_decay_iters", "lr_warmup_iters")
    in_samples = a.flags_set("lr_decay_samples", "lr_warmup_samples", "lr_wsd_decay_samples")
    return "samples" if a.train_samples or (in_samples and not in_iters) else "iters"


def _decay(a: Arguments) -> tuple[str, int | None]:
    """The flag that sets the length of the decay, and that length."""
    unit = _unit(a)
    if (length := getattr(a, f"lr_decay_{unit}")) is not None or a.has_own_loop:
        return f"--lr-decay-{unit}", length
    return f"--train-{unit}", getattr(a, f"train_{unit}")


@startup_rule(
    "ARG601",
    "Count the run, the warm-up and the decay in one unit.",
    "--train-iters 100 --lr-warmup-samples 640",
    covers=("ARG603", "ARG604", "ARG605"),
)
def iterations_mixed_with_samples(a: Arguments) -> Messages:
    """A run is counted in iterations or in samples, and its schedule in the same unit."""
    if not (a.train_iters or a.train_samples):
        return
    unit = "iters" if a.train_iters else "samples"
    other = _OTHER_UNIT[unit]
    if flags := a.flags_set(f"train_{other}", f"lr_decay_{other}", f"lr_warmup_{other}"):
        message = f"{listed(flags)} cannot be given with --train-{unit}"
        yield fault(a, message, *_in_unit(a, flags, unit), without(*flags))


def _in_unit(a: Arguments, flags: list[str], unit: str) -> list[dict[str, int]]:
    """The edit that keeps the schedule, if the batch size is constant and known."""
    batch = a.values.get("global_batch_size")
    if not batch or a.values.get("rampup_batch_size") or a.values.get("step_batch_size_schedule"):
        return []
    edit = dict(without(*flags))
    for flag in flags:
        twin, length = flag.replace(_OTHER_UNIT[unit], unit), a.values[a.table.flags[flag].dest]
        if a.table.flags[twin].dest not in a.written:
            edit[twin] = length // batch if unit == "iters" else length * batch
    return [edit]


@startup_rule(
    "ARG602",
    "Keep one of them.",
    "--train-iters 100 --lr-warmup-iters 10 --lr-warmup-fraction 0.1",
)
def warmup_given_twice(a: Arguments) -> Messages:
    """The warm-up is either a length or a share of the decay."""
    if a.lr_warmup_fraction is None or (a.has_own_loop and not a.train_iters):
        return
    for flag in a.flags_set(f"lr_warmup_{_unit(a)}"):
        message = f"--lr-warmup-fraction and {flag} are both given"
        yield fault(a, message, without("--lr-warmup-fraction"), without(flag))


@startup_rule(
    "ARG603",
    "Give a positive length. For no decay, use --lr-decay-style constant.",
    "--train-iters 100 --lr-decay-iters 0",
)
def decay_has_no_length(a: Arguments) -> Messages:
    """The scheduler wants a positive decay length in every style. Unset, it is the run's length."""
    flag, length = _decay(a)
    if length is not None and length <= 0:
        fixes = [without(flag)] if flag.startswith("--lr") else []
        yield fault(a, f"{flag} is {length}, so the learning rate decays over no steps", *fixes)


@startup_rule(
    "ARG604",
    "Shorten the warm-up, or lengthen the decay.",
    "--train-iters 100 --lr-warmup-iters 2000",
)
def warmup_outlasts_decay(a: Arguments) -> Messages:
    """The decay's length includes the warm-up, which must be shorter in every style. Unset, that
    length is the run's."""
    if (share := a.lr_warmup_fraction) is not None:
        if share >= 1:
            message = f"--lr-warmup-fraction is {share:g}, which leaves no steps for the decay"
            yield fault(a, message, {"--lr-warmup-fraction": 0.1})
    elif a.flags_set("lr_warmup_iters", "lr_warmup_samples"):
        unit, (flag, length) = _unit(a), _decay(a)
        if length is not None and 0 < length <= (warmup := getattr(a, f"lr_warmup_{unit}")):
            message = f"--lr-warmup-{unit} {warmup} is not less than {flag} {length}"
            if flag.startswith("--train"):
                message += f", which an unset --lr-decay-{unit} copies"
            yield fault(a, message, {f"--lr-warmup-{unit}": length // 10})


@startup_rule(
    "ARG605",
    "Give the length of the final decay, in the unit of the run.",
    "--train-iters 100 --lr-decay-style WSD",
)
def wsd_has_no_final_decay(a: Arguments) -> Messages:
    """The warm-up, stable, decay style has no default for the length of its last phase."""
    if a.lr_decay_style == "WSD" and getattr(a, f"lr_wsd_decay_{(unit := _unit(a))}") is None:
        flag, length = f"--lr-wsd-decay-{unit}", _decay(a)[1]
        fixes = [{flag: max(length // 10, 1)}] if length else []
        if stray := a.flags_set(f"lr_wsd_decay_{_OTHER_UNIT[unit]}"):
            fixes = [*_in_unit(a, stray, unit), *fixes]
        yield fault(a, f"--lr-decay-style WSD needs {flag}", *fixes)


@startup_rule("ARG606", "Keep both between 0 and --lr.", "--lr 1e-5 --min-lr 1e-4")
def learning_rate_is_not_the_peak(a: Arguments) -> Messages:
    """The rate climbs from --lr-warmup-init to --lr, and then falls to --min-lr."""
    if a.min_lr < 0:
        yield fault(a, f"--min-lr {a.min_lr:g} is negative", without("--min-lr"))
    elif a.min_lr and a.lr is not None and a.min_lr > a.lr:
        message = f"--min-lr {a.min_lr:g} is above --lr {a.lr:g}"
        yield fault(a, message, {"--min-lr": float(f"{a.lr / 10:g}")})
    if a.lr_warmup_init and a.lr is not None and a.lr_warmup_init > a.lr:
        message = f"--lr-warmup-init {a.lr_warmup_init:g} is above --lr {a.lr:g}"
        yield fault(a, message, without("--lr-warmup-init"))


@startup_rule(
    "ARG607",
    "Give --weight-decay alone, or both ends with a style that is not constant.",
    "--weight-decay-incr-style linear",
)
def weight_decay_does_not_fit_its_style(a: Arguments) -> Messages:
    """Weight decay is never negative. It is either constant, or grows from a start to an end."""
    ends, style = a.flags_set(*_ENDS_OF_WEIGHT_DECAY), a.weight_decay_incr_style
    start, end = a.start_weight_decay, a.end_weight_decay
    constant = without("--weight-decay-incr-style", *ends)
    if style == "constant":
        if ends and {start, end} - {None, *(getattr(a, d) for d in a.table.rows(_MAY_BE_REPEATED))}:
            message = f"{listed(ends)} cannot be given while --weight-decay-incr-style is constant"
            yield fault(a, message, without(*ends))
        elif a.weight_decay < 0:
            yield fault(a, "--weight-decay is negative", without("--weight-decay"))
    elif len(ends) < 2:
        needs = "--start-weight-decay and --end-weight-decay"
        yield fault(a, f"--weight-decay-incr-style {style} needs {needs}", constant)
    elif not 0 <= start <= end:
        message = f"--start-weight-decay {start:g} is not between 0 and --end-weight-decay {end:g}"
        yield fault(a, message, constant)


@startup_rule(
    "ARG608",
    "Keep one of them.",
    "--override-opt-param-scheduler --use-checkpoint-opt-param-scheduler",
)
def schedule_has_two_sources(a: Arguments) -> Messages:
    """On resuming, the schedule comes from either the flags or the checkpoint."""
    flags = a.flags_set("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")
    if len(flags) > 1:
        yield fault(a, f"{listed(flags)} are both given", without(flags[1]))


@startup_rule(
    "ARG609",
    "Give the run's length with --train-samples, or remove the ramp-up.",
    "--train-iters 100 --global-batch-size 64 --rampup-batch-size 8 8 1000",
    until="0.17",
)
def batch_rampup_needs_samples(a: Arguments) -> Messages:
    """While the batch size grows, iterations are no measure of a run's length."""
    if a.rampup_batch_size is not None and a.train_iters:
        message = "--rampup-batch-size cannot be given with --train-iters"
        yield fault(a, message, without("--rampup-batch-size"))


@startup_rule("ARG610", "Keep one of them.", "--train-full-dataset --train-iters 100", since="0.20")
def run_length_given_twice(a: Arguments) -> Messages:
    """One pass over the data set settles the run's length."""
    if not a.train_full_dataset or a.has_own_loop:
        return
    if flags := a.flags_set("train_iters", "train_samples"):
        message = f"--train-full-dataset cannot be given with {listed(flags)}"
        yield fault(a, message, without("--train-full-dataset"))


@startup_rule(
    "ARG611",
    "Give a positive interval. For no evaluation, use --eval-iters 0.",
    "--eval-interval 0",
    until="0.20",
)
def evaluation_interval_is_zero(a: Arguments) -> Messages:
    """To size the validation set, Megatron divides the run's length by this interval."""
    if a.eval_interval == 0 and not (a.has_own_loop or a.full_validation or a.perform_rl_step):
        yield fault(a, "--eval-interval is 0", {"--eval-interval": 1000, "--eval-iters": 0})
