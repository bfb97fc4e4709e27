"""All that `moeconf diff` says of two files, as plain JSON values."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moeconf.checking import Checked
from moeconf.checking.written import WrittenSettings, written_settings
from moeconf.config.catalog import OWNERS, declared, off_values
from moeconf.config.declare import Affects
from moeconf.config.fields import MLAFields
from moeconf.config.plain import plain
from moeconf.diagnostics import Report
from moeconf.jobs import FileJob
from moeconf.model.summary import Section
from moeconf.planning.explanation import explanation

_NOT_OF_THE_JOB = ("ignored_rules", "megatron_version")
_ORDER = [Affects.MODEL, Affects.PRECISION, Affects.BATCH, Affects.LAYOUT, None]
_UNKNOWN = object()


class _Side(NamedTuple):
    checked: Checked
    job: FileJob
    report: Report

    @property
    def facts(self) -> dict[str, Any]:
        gpus = {"gpus": self.job.env.gpus} if self.job.env.gpus else {}
        return {"megatron": self.checked.megatron, **gpus}

    def value(self, name: str) -> Any:
        """A field that its release or its kind of model lacks is as good as off."""
        if OWNERS[name] is MLAFields and self.report.values.get("multi_latent_attention") is False:
            return None
        if name in self.report.values:
            return plain(self.report.values[name])
        if name in self.job.job.open | self.job.job.spoiled or self.report.config is None:
            return off_values(self.checked.megatron).get(name, _UNKNOWN)
        return off_values(self.checked.megatron).get(name)


def comparison(a: Checked, b: Checked) -> Section:
    """Both files were read. The top level is about their main jobs."""
    (main_a, *others_a), (main_b, *others_b) = _sides(a), _sides(b)
    pairs = _paired(others_a, others_b)
    paired = {id(side) for pair in pairs for side in pair}
    summaries = [_summary(a), _summary(b)]
    return {
        **_of_jobs(main_a, main_b),
        "parameters": _figures(summaries, "parameters", ("total", "active")),
        "memory": _figures(summaries, "memory", ("peak",)) | _verdicts(summaries),
        "phases": _phases(summaries),
        "other_jobs": [_of_jobs(*pair) for pair in pairs],
        "unpaired_jobs": [_name(side) for side in others_a + others_b if id(side) not in paired],
    }


def _sides(checked: Checked) -> list[_Side]:
    sides = [_Side(checked, *each) for each in zip(checked.jobs, checked.reports, strict=True)]
    return sorted(sides, key=lambda side: side.job.name != checked.job)


def _paired(first: list[_Side], second: list[_Side]) -> list[tuple[_Side, _Side]]:
    """Launches go by their order, since their names have lines in them. Roles go by name."""
    by_name = {side.job.name: side for side in second}
    if len(first) == len(second) and by_name.keys().isdisjoint(side.job.name for side in first):
        kinds = [[side.job.job.views.keys() for side in sides] for sides in (first, second)]
        if kinds[0] == kinds[1] and all(side.job.launch for side in first + second):
            return list(zip(first, second, strict=True))
    return [(side, by_name[side.job.name]) for side in first if side.job.name in by_name]


def _name(side: _Side) -> Section:
    return {"path": side.checked.path, "job": side.job.name}


def _of_jobs(a: _Side, b: _Side) -> Section:
    settings, unknown = list(_facts(a.facts, b.facts)), []
    for name in sorted(OWNERS, key=lambda name: _ORDER.index(_affects(name))):
        values = a.value(name), b.value(name)
        is_stated = name in a.job.given or name in b.job.given
        if name in _NOT_OF_THE_JOB or _are_alike(*values):
            continue
        if _UNKNOWN not in values:
            settings.append(_row(name, *values, _affects(name), is_stated))
        elif is_stated:
            unknown.append(name)
    return {
        "a": _name(a),
        "b": _name(b),
        "settings": settings,
        "other_settings": list(_as_written(*(written_settings(s.checked, s.job) for s in (a, b)))),
        "not_compared": unknown,
    }


def _affects(name: str) -> Affects | None:
    return next(iter(declared(name).affects), None)


def _are_alike(one: Any, other: Any) -> bool:
    """A switch that is not stated is off."""
    is_off = all(value is None or value is False or value == [] for value in (one, other))
    return is_off or (one is not _UNKNOWN and one == other)


def _row(name: str, a: Any, b: Any, affects: Affects | None, is_stated: bool) -> Section:
    kind = affects.name.lower() if affects else None
    return {"name": name, "a": a, "b": b, "affects": kind, "stated": is_stated}


def _facts(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Section]:
    for name in a:
        if name in b and a[name] != b[name]:
            yield _row(name, a[name], b[name], None, is_stated=True)


def _as_written(a: WrittenSettings, b: WrittenSettings) -> Iterator[Section]:
    """The settings that give no field, such as a learning rate.

    One that only one file has counts where both are written for the same program.
    """
    for name in {**a.values, **b.values}:
        one, other = a.values.get(name), b.values.get(name)
        is_in_both = name in a.values and name in b.values
        if name in a.of_fields | b.of_fields or _are_alike(one, other):
            continue
        if is_in_both or a.dialect == b.dialect:
            yield {"name": name, "a": one, "b": other}


def _summary(checked: Checked) -> Section:
    whole = checked.despite_memory().complete()
    if whole.report.config is None:
        return {"unavailable": f"{checked.path}: {whole.report.errors[0].message}"}
    return explanation(whole)


def _figures(summaries: list[Section], section: str, names: tuple[str, ...]) -> Section:
    sections = [summary.get(section, summary) for summary in summaries]
    figures: Section = {name: _change(*(each.get(name) for each in sections)) for name in names}
    reasons = [each["unavailable"] for each in sections if "unavailable" in each]
    if any("layers_only" in each for each in sections):
        reasons.append("vocab_size is not given")
    if reasons:
        figures["unavailable"] = "; ".join(dict.fromkeys(reasons))
    return figures


def _change(a: int | None, b: int | None) -> Section:
    return {"a": a, "b": b, "change": None if a is None or b is None else b - a}


def _verdicts(summaries: list[Section]) -> Section:
    a, b = (summary.get("memory", {}) for summary in summaries)
    return {
        "verdict": {"a": a.get("verdict"), "b": b.get("verdict")},
        "gpus": {"a": summaries[0].get("gpus"), "b": summaries[1].get("gpus")},
        "gpus_assumed": any(summary.get("gpus_assumed") for summary in summaries),
        "leaves_out": {"a": a.get("peak_leaves_out") or [], "b": b.get("peak_leaves_out") or []},
    }


def _phases(summaries: list[Section]) -> Section:
    a, b = ({p["name"]: p["peak"] for p in summary.get("phases", ())} for summary in summaries)
    return {name: _change(a.get(name), b.get(name)) for name in a | b}
