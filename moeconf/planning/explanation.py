"""All that `moeconf explain` says of a job, as plain JSON values."""

import bisect
import math

from moeconf.checking import Checked
from moeconf.config.subject import Unknown
from moeconf.model.memory import GIB, limits
from moeconf.model.phases import PARTS
from moeconf.model.phases.gpu import PricedPhase
from moeconf.model.phases.models import sample_of
from moeconf.model.phases.terms import Term, largest_first
from moeconf.model.summary import Section, summarize
from moeconf.planning.advice import advice
from moeconf.sizing.whole import Sizing


def explanation(checked: Checked) -> Section:
    """`checked` has a config."""
    summary = summarize(checked.report.config.to_dict(), checked.env)
    memory = summary["memory"]
    if "unavailable" not in memory:
        job = checked.sizing()
        try:
            memory |= _training(job) | _verdict(job)
            summary |= {"phases": list(map(_phase, job.phases())), "host": _host(job)}
            memory["advice"] = advice(checked, summary["gpus"])
        except Unknown as unknown:  # it is about another model of the job
            memory = summary["memory"] = {"unavailable": f"moeconf lacks {unknown.name}"}
    if "unavailable" in memory:
        summary |= {"phases": [], "host": dict(memory)}
    return summary | {"notes": checked.notes}


def _training(job: Sizing) -> Section:
    training, c, capacity = job.training(), job.models["actor"].stated, job.env.capacity
    work = training.declared.work
    left_out = limits.leaves_out(c)
    fits = None
    if capacity and not limits.unmodelled(c) and (training.needed > capacity or not left_out):
        fits = training.needed <= capacity
    stages = [
        {"stage": gpu.stage, **{part: gpu.size_of(part) for part in PARTS}, "peak": gpu.peak}
        for gpu in training.gpus
    ]
    assumed = limits.assumptions(c, has_own_loss=bool(work and work.loss))
    unmodelled = (each for phase in job.phases() for each in phase.unmodelled if not each.setting)
    return {
        "stages": stages,
        "fullest_stage": training.fullest.stage,
        "terms": _terms(training.fullest.terms),
        "peak": training.peak,
        "allowance": training.needed - training.peak,
        "needed": training.needed,
        "fits": fits,
        "imbalance": _imbalance(job, capacity) if fits and capacity else None,
        "assumed": [*assumed, *job.run.assumed, *_assumed_lengths(job)],
        "unmodelled": list(dict.fromkeys(each.name for each in unmodelled)),
        "peak_leaves_out": left_out,
    }


def _assumed_lengths(job: Sizing) -> list[str]:
    batches = (phase.work.batch for phase in job.run.phases if phase.work and phase.work.batch)
    lengths = (part for batch in batches for part in sample_of(job.models["actor"].stated, batch))
    return [
        f"at most {length.assumed:,} tokens where {length.key} sets no limit"
        for length in dict.fromkeys(lengths)
        if length.tokens is None and length.assumed
    ]


def _verdict(job: Sizing) -> Section:
    """These cover all phases."""
    is_bounded = job.is_whole and not job.unbounded
    causes = job.causes() if job.verdict is None and job.env.capacity else []
    return {
        "verdict": job.verdict,
        "range": {
            "certain": 0 if job.undecided else job.peak("certain"),
            "low": 0 if job.undecided else job.peak("low"),
            "high": job.peak("high") if is_bounded else None,
        },
        "depends_on": list(dict.fromkeys(cause.name for cause in causes)),
    }


def _imbalance(job: Sizing, capacity: float) -> Section | None:
    """How many times the average load a rank's experts can take, in every layer at once."""
    c = job.models["actor"].stated
    if not c.num_moe_experts or (ranks := c.expert_model_parallel_size) == 1:
        return None
    worst = min(ranks, c.num_moe_experts / c.moe_router_topk)  # a token picks an expert only once

    def overflows(percent: int) -> bool:
        return job.training(imbalance=percent / 100).needed > capacity

    percents = range(100, math.ceil(100 * worst) + 1)
    fitting = percents[bisect.bisect(percents, False, key=overflows) - 1]
    return {"fits_up_to": min(fitting / 100, worst), "worst": worst}


def _phase(phase: PricedPhase) -> Section:
    found = {"name": phase.name, "peak": phase.peak, "terms": _terms(phase.fullest.terms)}
    found["needed"] = phase.needed
    cache = phase.engine.cache if phase.engine and phase.name == "rollout" else None
    if cache and cache.sequences is not None:
        found["sequences"] = int(cache.sequences)
    return found


def _host(job: Sizing) -> Section:
    node, limit = job.host(), job.env.host_memory
    return {
        "peak": node.peak,
        "needed": node.needed,
        "terms": _terms(node.terms),
        "phase": node.phase,
        "gpus": node.gpus,
        "host_bytes": limit and int(limit * GIB),
        "verdict": job.host_verdict,
        "unmodelled": [each.name for each in node.unmodelled],
    }


def _terms(terms: list[Term]) -> list[Section]:
    sizes = largest_first(terms).items()
    return [{"part": part, "name": name, "bytes": size} for (part, name), size in sizes]
