"""Rules about a run that does not go on as it was saved: its schedule, its length and its data."""

from typing import Any

from moeconf.config.plain import shorten, show
from moeconf.config.versions import Span
from moeconf.flags.schedule import SETTINGS, last_iteration, schedule_of
from moeconf.rules.declare import Problems
from moeconf.rules.resuming.declare import resume_rule
from moeconf.rules.resuming.view import Resume

_BATCH = "global_batch_size"
_LENGTHS = {
    "wd_incr_steps": "the run's length",
    "lr_decay_steps": "the decay",
    "lr_warmup_steps": "the warm-up",
}
_OF_LENGTHS = """
    train_iters train_samples global_batch_size lr_warmup_iters lr_warmup_samples lr_warmup_fraction
""".split()  # noqa: SIM905
_KEEPS_THE_SAVED_RATE = Span(until="0.18")


def _trains_on(r: Resume) -> bool:
    """Whether Megatron-LM's own loop goes on from the saved iteration."""
    return r.is_megatrons and r.continues and not r.loading.has_own_loop


def _batch(r: Resume) -> int | None:
    batch = r.now(_BATCH)
    return batch if isinstance(batch, int) else None


@resume_rule(
    "CKP060",
    "With --override-opt-param-scheduler the job's schedule holds from the saved step on, so the "
    "rate may jump. With --use-checkpoint-opt-param-scheduler the saved one holds.",
    loaded="--train-iters 2000",
)
def schedule_is_not_the_saved_one(r: Resume) -> Problems:
    """The scheduler compares its settings with the saved ones. It counts in samples, so a run that
    is given in iterations gets another schedule from another batch size."""
    saved, loading = (r.saved.common or {}).get("opt_param_scheduler"), r.loading
    applies = r.continues and loading.schedule and loading.overrides_schedule is False
    if not (applies and isinstance(saved, dict)):
        return
    own = schedule_of(loading.schedule_settings, _batch(r))
    changed = [entry for entry in (*SETTINGS, *_LENGTHS) if own.get(entry) != saved.get(entry)]
    if changed := [entry for entry in changed if entry in own and entry in saved]:
        clauses = "; ".join(_clause(entry, own[entry], saved[entry]) for entry in changed)
        fields = [SETTINGS[entry] for entry in changed if entry in SETTINGS]
        fields += r.changed_arguments(_OF_LENGTHS) if _LENGTHS.keys() & changed else []
        fixes = filter(None, (loading.with_own_schedule, loading.with_saved_schedule))
        yield r.problem(f"the schedule is not the checkpoint's: {clauses}", fields, fixes)


def _clause(entry: str, own: Any, saved: Any) -> str:
    if entry in _LENGTHS and isinstance(saved, int | float):
        return f"{_LENGTHS[entry]} is {own:,} samples, and was {saved:,}"
    return f"{SETTINGS.get(entry, entry)} is {show(own)}, and was {shorten(show(saved), 60)}"


@resume_rule(
    "CKP061",
    "The new values hold only if the optimizer's state is left behind, with --no-load-optim.",
    loaded="--adam-beta2 0.95",
    severity="warning",
)
def saved_setting_wins(r: Resume) -> Problems:
    """Adam's settings are loaded with its groups of parameters. Up to 0.18 so are the highest and
    the lowest rate, even with --override-opt-param-scheduler."""
    if not (r.loads_optimizer and r.is_megatrons) or r.job.optimizer != "adam":
        return
    dests = ["adam_beta1", "adam_beta2", "adam_eps"]
    if r.release in _KEEPS_THE_SAVED_RATE and r.arguments.get("override_opt_param_scheduler"):
        dests += ["lr", "min_lr"] if r.arguments.get("lr") is not None else []
    if changed := r.changed_arguments(dests):
        yield r.problem(f"the saved values hold, and not the job's: {r.describe(changed)}", changed)


@resume_rule(
    "CKP062",
    "Lengthen the run, or start a new one from these weights with --finetune.",
    "--exit-interval 1000",
    severity="warning",
)
def run_is_already_over(r: Resume) -> Problems:
    """A job that resumes at or after its last iteration takes no step. Its data loader may also
    fail, for lack of samples."""
    if not _trains_on(r) or r.arguments.get("override_ckpt_iteration") is not None:
        return
    done, last = r.saved.iteration, last_iteration(r.arguments, _batch(r))
    # A job that saves where it loads is submitted again until it has finished.
    if done and last and (done > last or (done == last and not r.saves_there)):
        message = f"the checkpoint is at iteration {done:,}, and the run ends at {last:,}"
        yield r.problem(
            message, ["train_iters" if r.arguments.get("train_iters") else "train_samples"]
        )


@resume_rule(
    "CKP063",
    "If that is not meant, keep the saved values.",
    loaded="--seed 7",
    severity="warning",
)
def data_continues_elsewhere(r: Resume) -> Problems:
    """The job skips as many samples as were consumed, and counts its iterations on. With another
    seed or sequence length those are other samples, so it repeats some text and misses some. With
    another batch size, a run that is given in samples ends after another number of them."""
    if not _trains_on(r):
        return
    changed = r.changed_arguments(("seed", "seq_length"))
    if changed and not r.arguments.get("mock_data"):
        yield r.problem(f"the data does not go on where it stopped: {r.describe(changed)}", changed)
    counts_samples = r.arguments.get("train_samples") and last_iteration(r.arguments, _batch(r))
    if counts_samples and r.before(_BATCH) and r.changed([_BATCH]):
        message = f"the run does not end at --train-samples: {r.describe([_BATCH])}"
        yield r.problem(message, [_BATCH])
