"""The job that is being planned: its settings, and what a layout does to them."""

import dataclasses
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
from moeconf.model.phases import Lever
from moeconf.planning.layouts import (
    MICRO,
    OFFLOAD_FIELDS,
    SIZE_FIELDS,
    LayerSplit,
    Layout,
    Sizes,
)
from moeconf.releases import release, stated_version
from moeconf.rules.edits import EP, ETP
from moeconf.rules.files import CANNOT_PLAN
from moeconf.sizing.runs import sizing_of_job
from moeconf.sizing.whole import Sizing
from moeconf.syntax.limits import Refusal

SOUND_FOR_ALL = {
    "use_distributed_optimizer": True,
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
_NEEDED = ("seq_length", "global_batch_size", "vocab_size")


class Judged(NamedTuple):
    c: Subject
    errors: list[Diagnostic]


class Launched(NamedTuple):
    """A layout as the file's own trainer would start it."""

    overrides: dict[str, Any]
    errors: list[Diagnostic]
    memory: Sizing | None
    """None if there are errors."""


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
            hint = "Give the architecture with --model, and the rest with --set KEY=VALUE."
            raise refusal(f"planning needs {', '.join(absent)}", absent, hint)
        self._cls, self._release = class_for(self.stated), release(checked.megatron)
        self._defaults = self._release.catalog(self._cls).defaults
        self.sound = self._sound_settings()
        self.alone, errors = self._on_one_gpu(self.sound)
        """The job on one GPU."""
        if lasting := [found for found in errors if SEARCHED.isdisjoint(found.fields)]:
            codes = {found.code for found in lasting}
            raise ConfigError([e for e in checked.report.errors if e.code in codes] or lasting)
        if obstacle := why_uncountable(self.alone):
            raise refusal(f"the memory cannot be estimated: {obstacle}")
        self._open = next(job for job in checked.jobs if job.name == checked.job).job.open
        self._anchors: dict[str, Sizing] = {}

    def previewed(self, layout: Layout, levers: Edit, gpus: int) -> Sizing:
        """A layout's memory. This is quick: it reads no file, and runs no rule."""
        names = (*layout.fields(), *_UNCHANGED)
        stated = {name: self.stated.get(name, self._defaults[name]) for name in names}
        return self._anchor(levers).edited(stated | self.overrides(layout), gpus)

    def _anchor(self, levers: Edit) -> Sizing:
        """The whole job with some of its trainer's own settings changed, and no parallelism."""
        if (key := repr(levers)) not in self._anchors:
            jobs = self.checked.jobs_with({**levers, **self.sound, **_ONE_GPU.fields()})
            self._anchors[key] = sizing_of_job(self.checked.job, jobs)
        return self._anchors[key]

    def layout_levers(self) -> list[Lever]:
        """The trainer's offload settings and token budgets, less those that change a kept field."""

        def is_free(lever: Lever) -> bool:
            main = self._read(dict(lever.edit), None)[0] if self.kept else None
            return not main or all(main.assumed.get(k) == self.stated.get(k) for k in self.kept)

        levers = self.checked.sizing().run.levers
        return [lever for lever in levers if lever.is_layout and is_free(lever)]

    def _sound_settings(self) -> dict[str, Any]:
        """Those that the file leaves open, and that add no error."""
        wanted = SOUND_FOR_ALL | (SOUND_FOR_EXPERTS if self.stated.get("num_moe_experts") else {})
        if self.stated.get("position_embedding_type") not in (None, "rope"):
            del wanted["apply_rope_fusion"]  # the command line turns it off again
        sound: dict[str, Any] = {}
        codes = {found.code for found in self._on_one_gpu({}).errors}
        for name, value in wanted.items():
            if name in self.kept or (name in self.checked.given and self.stated[name] is not None):
                continue
            after = {found.code for found in self._on_one_gpu(sound | {name: value}).errors}
            if after <= codes:
                sound[name], codes = value, after
        return sound

    def _on_one_gpu(self, settings: dict[str, Any]) -> Judged:
        env = dataclasses.replace(self.checked.env, gpus=None)
        return self._judge(Job(self._cls, self.stated | settings | _ONE_GPU.fields()), env)

    def resolved(self, overrides: Mapping[str, Any], gpus: int | None) -> Subject:
        """The job with these values. This is quick: it reads no file, and runs no rule."""
        env = dataclasses.replace(self.checked.env, gpus=gpus)
        job = Job(self._cls, self.stated | dict(overrides))
        values = evaluate(job, self._release, Target(env), rules=False).values
        return Subject.resolved(values, env)

    def launched(self, layout: Layout, levers: Edit, gpus: int) -> Launched:
        """Read the file with a layout, and run every rule that `validate` would but for memory."""
        overrides = self.overrides(layout) | dict(levers)
        try:
            main, jobs = self._read(overrides, gpus)
            drifted = [name for name in _UNCHANGED if main.assumed.get(name) != self.stated[name]]
            if drifted:
                overrides |= {name: self.stated[name] for name in drifted}
                main, jobs = self._read(overrides, gpus)
        except Refusal as refused:
            return Launched(overrides, [refused.diagnostic], None)
        c, errors = self._judge(main.job, main.env)
        for other in jobs:
            if other is not main:
                errors += self._judge(other.job, other.env).errors
        if not errors and not _is_complete(c, main.job):
            c, errors = self._judge(Job(self._cls, main.assumed), main.env)
        if errors:
            return Launched(overrides, errors, None)
        return Launched(overrides, [], sizing_of_job(main.name, jobs))

    def _read(self, overrides: dict[str, Any], gpus: int | None) -> tuple[FileJob, list[FileJob]]:
        """The main job, and all of the file's."""
        jobs = self.checked.jobs_with(overrides, gpus)
        main = next(job for job in jobs if job.name == self.checked.job)
        return main, jobs

    def _judge(self, job: Job, env: Environment) -> Judged:
        targeted = release(stated_version(job.values, env))
        job = job._replace(standing=self._standing)
        evaluation = evaluate(job, targeted, Target(env, self._ignore))
        found = (finding.diagnostic for finding in evaluation.findings)
        errors = [each for each in found if each.severity == "error"]
        return Judged(Subject.resolved(evaluation.values, env), errors)

    def overrides(self, layout: Layout) -> dict[str, Any]:
        """What turns the file's job into this layout."""
        wanted = self.sound | layout.fields() | self._along_with(layout)
        always = {*SIZE_FIELDS, MICRO} | (self._open & SEARCHED)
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
        found: dict[str, Any] = {
            "overlap_p2p_comm": interleaved,
            "batch_p2p_comm": not interleaved,
            "microbatch_group_size_per_vp_stage": None,
        }
        if sizes.pp > 1 and c.pipeline_dtype is None:
            found["pipeline_dtype"] = working_dtype(c)
        if sizes.tp == 1:
            found["tp_comm_overlap"] = False
        if c.distribute_saved_activations:  # it goes with neither sequence parallelism nor TP 1
            found["distribute_saved_activations"] = False
        if sizes.cp > 1 and (c.softmax_type != "vanilla" or c.window_size):  # a ring has neither
            found["cp_comm_type"] = "a2a"
        if offloaded_share(c) and not layout.offloaded:
            found["optimizer_cpu_offload"] = False
        elif layout.offloaded != offloaded_share(c):
            found |= dict(zip(OFFLOAD_FIELDS, (True, layout.offloaded), strict=True))
            found["use_precision_aware_optimizer"] = True  # Megatron offloads only this one
        return found


def _is_complete(c: Subject, job: Job) -> bool:
    return c.known_fields().keys() >= catalog_of(job.cls).fields.keys()


def refusal(message: str, fields: Collection[str] = (), hint: str | None = None) -> ConfigError:
    return ConfigError([CANNOT_PLAN.diagnostic(message, fields, hint)])
