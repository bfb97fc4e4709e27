"""The job that is being planned: its settings, and what a layout does to them."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.classes import class_for
from moeconf.config.catalog import catalog_of
from moeconf.config.fields import TransformerFields
from moeconf.config.subject import Subject
from moeconf.diagnostics import ConfigError, Diagnostic
from moeconf.engine import Job, Target, evaluate
from moeconf.model.dtype import working_dtype
from moeconf.model.layers import Chunk
from moeconf.model.parameters import why_uncountable
from moeconf.planning.layouts import (
    MICRO,
    OFFLOAD_FIELDS,
    SIZE_FIELDS,
    Layout,
    Sizes,
    Split,
    offloaded_share,
)
from moeconf.releases import release
from moeconf.rules.edits import EP, ETP
from moeconf.rules.files import CANNOT_PLAN
from moeconf.rules.launch.memory import model_does_not_fit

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
_ONE_GPU = Layout(Sizes(), Split(((Chunk(range(0)),),)))
SEARCHED = frozenset([*_ONE_GPU.fields(), *OFFLOAD_FIELDS])
_NEEDED = ("seq_length", "global_batch_size", "vocab_size")


class Judged(NamedTuple):
    c: Subject
    errors: list[Diagnostic]


class Planned:
    """A file's main job."""

    def __init__(self, checked: Checked, kept: Collection[str], ignore: frozenset[str]) -> None:
        self.checked, self.kept = checked, kept
        self._ignore = ignore | {model_does_not_fit.code}
        self.stated = dict(checked.stated)
        if malformed := [found for found in checked.report.errors if found.origin == "schema"]:
            raise ConfigError(malformed)
        if absent := [
            name
            for name in (*catalog_of(TransformerFields).required, *_NEEDED)
            if not self.stated.get(name)
        ]:
            hint = "Give the architecture with --model, and the rest with --set KEY=VALUE."
            raise refusal(f"planning needs {', '.join(absent)}", absent, hint)
        self._cls, self._release = class_for(self.stated), release(checked.megatron)
        self._defaults = self._release.catalog(self._cls).defaults
        sound = SOUND_FOR_ALL | (SOUND_FOR_EXPERTS if self.stated.get("num_moe_experts") else {})
        if self.stated.get("position_embedding_type") not in (None, "rope"):
            del sound["apply_rope_fusion"]  # the command line turns it off again
        self.sound: dict[str, Any] = {}
        errors = self.judge(_ONE_GPU.fields(), None).errors
        for name, value in sound.items():
            if name in kept or (name in checked.given and self.stated[name] is not None):
                continue
            after = self.judge(self.sound | {name: value} | _ONE_GPU.fields(), None).errors
            if {found.code for found in after} <= {found.code for found in errors}:
                self.sound[name], errors = value, after
        self.alone = self.judge(self.sound | _ONE_GPU.fields(), None).c
        """The job on one GPU."""
        if lasting := [found for found in errors if SEARCHED.isdisjoint(found.fields)]:
            codes = {found.code for found in lasting}
            raise ConfigError([e for e in checked.report.errors if e.code in codes] or lasting)
        if obstacle := why_uncountable(self.alone):
            raise refusal(f"the memory cannot be estimated: {obstacle}")

    def judge(self, overrides: Mapping[str, Any], gpus: int | None, rules: bool = True) -> Judged:
        """The job with these values, on so many GPUs. Memory is left to the caller."""
        env = dataclasses.replace(self.checked.env, gpus=gpus)
        job = Job(self._cls, self.stated | dict(overrides))
        findings, values, _ = evaluate(job, self._release, Target(env, self._ignore), rules=rules)
        errors = [found for found, _ in findings if found.severity == "error"]
        return Judged(Subject.resolved(values, env), errors)

    def overrides(self, layout: Layout) -> dict[str, Any]:
        """What turns the file's job into this layout."""
        wanted = self.sound | layout.fields() | self._along_with(layout)
        always = {*SIZE_FIELDS, MICRO} - (
            set() if self.stated.get("num_moe_experts") else {EP, ETP}
        )
        return {
            name: value
            for name, value in wanted.items()
            if name not in self.kept
            and (name in always or value != self.stated.get(name, self._defaults[name]))
        }

    def _along_with(self, layout: Layout) -> dict[str, Any]:
        """The other settings that must suit a layout."""
        c, (tp, cp, pp, *_) = self.alone, layout.sizes
        interleaved = layout.split.vpp > 1
        found: dict[str, Any] = {
            "overlap_p2p_comm": interleaved,
            "batch_p2p_comm": not interleaved,
            "microbatch_group_size_per_vp_stage": None,
        }
        if pp > 1 and c.pipeline_dtype is None:
            found["pipeline_dtype"] = working_dtype(c)
        if tp == 1:
            found["tp_comm_overlap"] = False
        if c.distribute_saved_activations:  # it goes with neither sequence parallelism nor TP 1
            found["distribute_saved_activations"] = False
        if cp > 1 and (c.softmax_type != "vanilla" or c.window_size):  # a ring has neither
            found["cp_comm_type"] = "a2a"
        if layout.offloaded != offloaded_share(c):
            found |= dict(zip(OFFLOAD_FIELDS, (True, layout.offloaded), strict=True))
            found["use_precision_aware_optimizer"] = True  # Megatron offloads only this one
        return found


def refusal(message: str, fields: Collection[str] = (), hint: str | None = None) -> ConfigError:
    return ConfigError([CANNOT_PLAN.diagnostic(message, fields, hint)])
