"""The job that is being planned: its settings, and what a layout does to them."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.classes import class_for
from moeconf.config.catalog import catalog_of
from moeconf.config.fields import TransformerFields
from moeconf.config.subject import Subject
from moeconf.diagnostics import ConfigError, Diagnostic, Edit
from moeconf.engine import Job, Target, evaluate
from moeconf.engine.standing import Standing
from moeconf.environment import Environment
from moeconf.jobs import FileJob
from moeconf.model.dtype import working_dtype
from moeconf.model.layers import Chunk
from moeconf.model.memory.state import offloaded_share
from moeconf.model.parameters import why_uncountable
from moeconf.planning.layouts import (
    MICRO,
    OFFLOAD_FIELDS,
    SIZE_FIELDS,
    LayerSplit,
    Layout,
    Settings,
    Sizes,
)
from moeconf.readers.changes import SetOption
from moeconf.releases import release, stated_version
from moeconf.rules import TRAINERS, all_rules, rules_in
from moeconf.rules.declare import BY_LAYOUT
from moeconf.rules.edits import CP, EP, ETP
from moeconf.rules.files import CANNOT_PLAN
from moeconf.saved import VIEW
from moeconf.sizing.runs import sizing_of_job
from moeconf.sizing.whole import Sizing
from moeconf.syntax.limits import Refusal

MOST_LAYERS = 1024
"""With the MTP layers. The search takes longer with each."""
SOUND_FOR_ALL = {"use_distributed_optimizer": True}
SOUND_WITHOUT_A_TRAINER = {
    # Megatron's command line has these on by default, and its config class does not.
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
    "apply_rope_fusion": True,
    "gradient_accumulation_fusion": True,
}
SOUND_FOR_EXPERTS = {
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_dtype": "fp32",
}
_ONE_GPU = Layout(Sizes(), LayerSplit(((Chunk(range(0)),),)))
SEARCHED = frozenset([*_ONE_GPU.fields(), *OFFLOAD_FIELDS])
_UNCHANGED = ("seq_length", "global_batch_size")
"""A trainer may work these out from the layout, so a plan may have to state them."""
_PRECISION_AWARE = "use_precision_aware_optimizer"
_OVERLAPPED = {"overlap_p2p_comm": True, "batch_p2p_comm": False}
_TOKENS = "max_tokens_per_gpu"
_NEEDED = ("seq_length", "global_batch_size", "vocab_size")


class Judged(NamedTuple):
    c: Subject
    errors: list[Diagnostic]


class Launched(NamedTuple):
    """A layout as the file's own trainer would start it."""

    overrides: dict[str, Any]
    errors: list[Diagnostic]
    memory: Sizing | None
    """None if there are errors, or if the file cannot give the layout."""


def _rules_out(found: Diagnostic) -> bool:
    """A layout that trains with wrong gradients is no better than one that does not start."""
    if found.severity == "error":
        return True
    is_of_the_layout = any(field in SIZE_FIELDS for field in found.fields)
    return is_of_the_layout and BY_LAYOUT in all_rules()[found.code].tags


class PlannedJob:
    """A file's main job."""

    def __init__(self, checked: Checked, kept: Collection[str], ignore: frozenset[str]) -> None:
        self.checked, self.kept = checked, kept
        # What a fork is taken to allow in the file, it allows in a plan, and no more than that.
        self._ignore = ignore.union(checked.softened)
        self._standing = Standing(any(job.job.standing.may_be_patched for job in checked.jobs))
        self.stated = dict(checked.stated)
        if malformed := [found for found in checked.report.errors if found.origin == "schema"]:
            raise ConfigError(malformed)
        needed = (*catalog_of(TransformerFields).required, *_NEEDED)
        if absent := [name for name in needed if not self.stated.get(name)]:
            raise refusal(f"planning needs {', '.join(absent)}", absent, _how_to_give(absent))
        mtp_layers = self.stated.get("mtp_num_layers") or 0
        if (layers := self.stated["num_layers"] + mtp_layers) > MOST_LAYERS:
            message = f"the model has {layers:,} layers, and a plan takes at most {MOST_LAYERS:,}"
            raise refusal(message, ["num_layers"], "Check the model's depth.")
        self.main = next(job for job in checked.jobs if job.name == checked.job)
        self._cls, self._release = class_for(self.stated), release(checked.megatron)
        self._defaults = self._release.catalog(self._cls).defaults
        self.sound = self._sound_settings()
        """What every layout sets beside itself."""
        self.alone, errors = self._on_one_gpu(self.sound)
        """The job on one GPU."""
        if lasting := [found for found in errors if SEARCHED.isdisjoint(found.fields)]:
            raise self.error_for(lasting)
        if obstacle := why_uncountable(self.alone):
            raise refusal(f"the memory cannot be estimated: {obstacle}")
        self._anchor = functools.cache(self._anchor_uncached)
        self.tokens = functools.cache(self._tokens_uncached)

    def error_for(self, lasting: list[Diagnostic]) -> ConfigError:
        """For errors that no layout clears. The file's own come with their lines and fixes."""
        codes = {found.code for found in lasting}
        own = [found for found in self.checked.report.errors if found.code in codes]
        return ConfigError(own or lasting)

    def is_users(self, name: str) -> bool:
        """Whether the user wrote a field's value, even if that is null or the trainer's default."""
        place = self.main.places.get(name)
        if name in self.main.overrides or (place and place.location):
            return True
        return name in self.main.given and self.stated.get(name) is not None

    @property
    def may_offload(self) -> bool:
        """Whether the plan may move more or less of the optimizer to the host."""
        is_ruled_out = (
            self.is_users(_PRECISION_AWARE) and self.stated.get(_PRECISION_AWARE) is False
        )
        return not is_ruled_out and {*OFFLOAD_FIELDS, _PRECISION_AWARE}.isdisjoint(self.kept)

    def previewed(self, layout: Layout, gpus: int) -> Sizing:
        """A layout's memory. This is quick: it reads no file, and runs no rule."""
        names = (*layout.fields(), *_UNCHANGED)
        edit = {name: self.stated.get(name, self._defaults[name]) for name in names}
        tokens = self.tokens(layout.budget, layout.sizes.cp)
        if tokens != self.tokens(layout.budget, 1):
            edit[_TOKENS] = tokens
        anchor = self._anchor(layout.budget + layout.levers)
        return anchor.edited(edit | self.overrides(layout), gpus)

    def _anchor_uncached(self, levers: Settings) -> Sizing:
        """The whole job with some of its trainer's own settings changed, and no parallelism."""
        jobs = self.checked.jobs_with({**dict(levers), **self.sound, **_ONE_GPU.fields()})
        return sizing_of_job(self.checked.job, jobs)

    def _tokens_uncached(self, budget: Settings, cp: int) -> int | None:
        """A GPU's token budget, if the job has one. Some trainers divide theirs by CP."""
        if not self.alone.max_tokens_per_gpu:
            return None
        return self.stated_with({**dict(budget), CP: cp}).get(_TOKENS)

    def stated_with(self, edit: Edit) -> Mapping[str, Any]:
        """`stated`, once the file has been read with an edit."""
        return self._read(edit, None)[0].assumed

    def _sound_settings(self) -> dict[str, Any]:
        """Those that the file leaves open, that it has a place for, and that add no error."""
        wanted: dict[str, Any] = dict(SOUND_FOR_ALL)
        if TRAINERS.keys().isdisjoint(self.main.job.views):
            wanted |= SOUND_WITHOUT_A_TRAINER
        if self.stated.get("position_embedding_type") not in (None, "rope"):
            wanted.pop("apply_rope_fusion", None)  # the command line turns it off again
        if self.stated.get("num_moe_experts"):
            wanted |= SOUND_FOR_EXPERTS
        if self.main.write is None:  # the plan will be run from flags, which imply these
            padding = "make_vocab_size_divisible_by"
            wanted[padding] = self._release.flags.defaults[padding]
            wanted["deallocate_pipeline_outputs"] = True
        sound: dict[str, Any] = {}
        codes = {found.code for found in self._on_one_gpu({}).errors}
        for name, value in wanted.items():
            if name in self.kept or self.is_users(name) or not self._placed({name: value}):
                continue
            after = {found.code for found in self._on_one_gpu(sound | {name: value}).errors}
            if after <= codes and not self._harms_resuming({name: value}):
                sound[name], codes = value, after
        return sound

    def _harms_resuming(self, settings: Edit) -> bool:
        """Whether the job would no longer load its checkpoint as it was saved."""
        if VIEW not in self.main.job.views:
            return False
        main, _ = self._read(settings, None)
        return any(map(self._is_new_in_resuming, self._judge(main.job, main.env).errors))

    def _is_new_in_resuming(self, found: Diagnostic) -> bool:
        own = (each.code for each in self.checked.report.diagnostics)
        is_of_resuming = any(rule.code == found.code for rule in rules_in(VIEW))
        return is_of_resuming and found.code not in own

    def _placed(self, overrides: Edit) -> dict[str, Any]:
        """Those that the file has a place for. Its trainer works out the others, or fixes them."""
        changes = self.main.changes(overrides) if self.main.write else []
        unplaced = {c.field for c in changes if isinstance(c, SetOption) and not c.is_given}
        return {name: value for name, value in overrides.items() if name not in unplaced}

    def _on_one_gpu(self, settings: dict[str, Any]) -> Judged:
        env = dataclasses.replace(self.checked.env, gpus=None)
        return self._judge(Job(self._cls, self.stated | settings | _ONE_GPU.fields()), env)

    def resolved(self, overrides: Mapping[str, Any], gpus: int | None) -> Subject:
        """The job with these values. This is quick: it reads no file, and runs no rule."""
        env = dataclasses.replace(self.checked.env, gpus=gpus)
        job = Job(self._cls, self.stated | dict(overrides))
        values = evaluate(job, self._release, Target(env), rules=False).values
        return Subject.resolved(values, env)

    def launched(self, layout: Layout, gpus: int) -> Launched:
        """Read the file with a layout, and run every rule that `validate` would but for memory."""
        wanted = self.overrides(layout) | dict(layout.budget + layout.levers)
        overrides = self._placed(wanted)
        try:
            main, jobs = self._read(overrides, gpus)
            drifted = [name for name in _UNCHANGED if main.assumed.get(name) != self.stated[name]]
            if drifted:
                wanted |= {name: self.stated[name] for name in drifted}
                overrides = self._placed(wanted)
                main, jobs = self._read(overrides, gpus)
        except Refusal as refused:
            return Launched(overrides, [refused.diagnostic], None)
        for name in (wanted.keys() - overrides.keys()) & {*SEARCHED, *_UNCHANGED}:
            if (main.assumed.get(name) or None) != (wanted[name] or None):
                return Launched(overrides, [], None)
        c, errors = self._judge(main.job, main.env)
        for other in jobs:
            if other is not main:
                errors += self._judge(other.job, other.env).errors
        if not errors and not _is_complete(c, main.job):
            c, errors = self._judge(Job(self._cls, main.assumed), main.env)
        if errors:
            return Launched(overrides, errors, None)
        return Launched(overrides, [], sizing_of_job(main.name, jobs))

    def without_needless(self, overrides: Edit, doubtful: Collection[str]) -> dict[str, Any]:
        """Leave out those of the `doubtful` overrides without which the job is the same."""
        fewest = dict(overrides)
        if present := [name for name in doubtful if name in overrides]:
            values = self._resolved_main(overrides)
            for name in present:
                fewer = {other: value for other, value in fewest.items() if other != name}
                if self._resolved_main(fewer) == values:
                    fewest = fewer
        return fewest

    def _resolved_main(self, overrides: Edit) -> Mapping[str, Any]:
        main, _ = self._read(overrides, None)
        job = Job(self._cls, main.assumed)
        return evaluate(job, self._release, Target(main.env), rules=False).values

    def is_stated(self, name: str, value: Any) -> bool:
        """Whether the job is known to have this value already."""
        if name in self.main.job.open or name not in self._defaults:
            return False
        return bool(value == self.stated.get(name, self._defaults[name]))

    def _read(self, overrides: Edit, gpus: int | None) -> tuple[FileJob, list[FileJob]]:
        """The main job, and all of the file's."""
        jobs = self.checked.jobs_with(overrides, gpus)
        main = next(job for job in jobs if job.name == self.checked.job)
        return main, jobs

    def _judge(self, job: Job, env: Environment) -> Judged:
        targeted = release(stated_version(job.values, env))
        job = job._replace(standing=self._standing)
        evaluation = evaluate(job, targeted, Target(env, self._ignore))
        found = (finding.diagnostic for finding in evaluation.findings)
        # A checkpoint that loads wrongly is only a warning, but no plan may bring that about.
        resumes = VIEW in job.views
        errors = [
            each
            for each in found
            if _rules_out(each) or (resumes and self._is_new_in_resuming(each))
        ]
        return Judged(Subject.resolved(evaluation.values, env), errors)

    def overrides(self, layout: Layout) -> dict[str, Any]:
        """What turns the file's job into this layout."""
        wanted = self.sound | layout.fields() | self._along_with(layout)
        always = {*SIZE_FIELDS, MICRO} | (self.main.job.open & SEARCHED)
        if not self.stated.get("num_moe_experts"):
            always -= {EP, ETP}
        return {
            name: value
            for name, value in wanted.items()
            if name not in self.kept
            and (name in always or value != self.stated.get(name, self._defaults[name]))
        }

    def _along_with(self, layout: Layout) -> dict[str, Any]:
        """The other settings that must suit a layout."""
        c, sizes = self.alone, layout.sizes
        interleaved = layout.split.vpp > 1
        found: dict[str, Any] = {"microbatch_group_size_per_vp_stage": None}
        if not interleaved:  # only the interleaved schedule can overlap
            found["overlap_p2p_comm"] = False
        elif not any(map(self.is_users, _OVERLAPPED)):
            found |= _OVERLAPPED
        if sizes.pp > 1 and c.pipeline_dtype is None:
            found["pipeline_dtype"] = working_dtype(c)
        if sizes.tp == 1:
            found["tp_comm_overlap"] = False
        if c.distribute_saved_activations:  # it goes with neither sequence parallelism nor TP 1
            found["distribute_saved_activations"] = False
        ring_will_do = c.softmax_type == "vanilla" and not c.window_size
        if sizes.cp > 1 and not ring_will_do and not self.is_users("cp_comm_type"):
            found["cp_comm_type"] = "a2a"
        if offloaded_share(c) and not layout.offloaded:
            found["optimizer_cpu_offload"] = False
        elif layout.offloaded != offloaded_share(c):
            found |= dict(zip(OFFLOAD_FIELDS, (True, layout.offloaded), strict=True))
            found[_PRECISION_AWARE] = True  # Megatron offloads only this one
        return found


def _how_to_give(absent: list[str]) -> str:
    lacks_the_model = any(name not in _NEEDED for name in absent)
    to_set = [name for name in absent if name in (_UNCHANGED if lacks_the_model else _NEEDED)]
    options = ["--model MODEL"] if lacks_the_model else []
    options += [f"--set {name}=N" for name in to_set]
    return f"Give {' '.join(options)}."


def _is_complete(c: Subject, job: Job) -> bool:
    return c.known_fields().keys() >= catalog_of(job.cls).fields.keys()


def refusal(message: str, fields: Collection[str] = (), hint: str | None = None) -> ConfigError:
    return ConfigError([CANNOT_PLAN.diagnostic(message, fields, hint)])
