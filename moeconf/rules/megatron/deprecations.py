"""Deprecated fields, and what their migration leads to."""

from collections.abc import Iterator
from typing import Any

from moeconf.config.catalog import declared
from moeconf.config.derive.cuda_graphs import (
    RETIRED_MODULES,
    asked_impl,
    asked_modules,
    modules_field,
    retired_module_fits,
)
from moeconf.config.fields.cuda_graphs import GraphModule
from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.rules import CONFIG, rules_in
from moeconf.rules.declare import (
    Problem,
    Problems,
    Rule,
    launch_error,
    megatron_error,
    megatron_warning,
)
from moeconf.rules.megatron.examples import (
    EP2,
    FLEX,
    FULL_RECOMPUTE,
    MOE,
    graphs,
)
from moeconf.rules.megatron.findings import (
    clash,
    failing,
    turned_on,
)

_SM_COUNTS = ("moe_deepep_num_sms", "moe_hybridep_num_sms")
_LIMITED = EP2 | {"moe_router_topk_limited_devices": 1}
_SUCCESSORS = {
    "moe_enable_deepep": ("moe_flex_dispatcher_backend",),
    **dict.fromkeys(_SM_COUNTS, ("moe_flex_dispatcher_num_sms",)),
    "moe_layer_recompute": ("recompute_granularity", "recompute_modules"),
    "moe_router_padding_for_fp8": ("moe_router_padding_for_quantization",),
    "moe_router_topk_limited_devices": ("moe_router_group_topk", "moe_router_num_groups"),
    "enable_cuda_graph": ("cuda_graph_impl",),
    "external_cuda_graph": ("cuda_graph_impl",),
    "cuda_graph_scope": ("cuda_graph_modules", "cuda_graph_impl", "inference_cuda_graph_scope"),
}


def _migrated(c: Subject) -> list[str]:
    """The deprecated fields that derivation has carried over to their successors."""
    given = c.given

    def stands(name: str) -> bool:
        # Before a field was deprecated, derivation kept a value in it.
        return getattr(given, name) == (value := getattr(c, name)) or isinstance(value, list)

    return failing(_SUCCESSORS, stands)


def _retired(c: Subject) -> list[GraphModule]:
    modules = asked_modules(c.given)
    return [name for name in RETIRED_MODULES if name in modules]


@megatron_warning(
    "DEP001",
    hint="Replace the field with its successor.",
    bad={"enable_cuda_graph": True},
    good={"enable_cuda_graph": ..., "cuda_graph_impl": "local"},
)
def field_is_deprecated(c: Subject) -> Problems:
    """Megatron still carries these fields over to their successors, but will drop them."""
    for name in _migrated(c):
        yield Problem(
            f"{name} is deprecated",
            (name,),
            declared(name).deprecated,
            _written_out(c, name, *_SUCCESSORS[name]),
        )


@megatron_warning(
    "DEP002",
    hint="Use cuda_graph_impl: full_iteration, or cuda_graph_impl: local with "
    "inference_cuda_graph_scope: block.",
    bad=graphs("local", "full_iteration"),
    good=graphs("full_iteration"),
    since="0.18",
)
def graph_module_is_retired(c: Subject) -> Problems:
    """Graphs of a whole step and of a whole inference block used to be listed among the modules,
    and now have fields of their own."""
    for name in _retired(c):
        field = modules_field(c.given)
        effect = (
            ""
            if c.cuda_graph_impl != "none"
            else ", and has no effect while cuda_graph_impl is none"
        )
        fixes = _written_out(c, field, *_SUCCESSORS["cuda_graph_scope"])
        yield Problem(f"{name} in {field} is deprecated{effect}", (field,), fixes=fixes)


def _written_out(c: Subject, *names: str) -> Iterator[Edit]:
    yield {name: getattr(c, name) for name in names if getattr(c, name) != getattr(c.given, name)}


@megatron_error(
    "DEP003",
    hint="Set moe_flex_dispatcher_num_sms, and remove the other two.",
    bad=FLEX | {"moe_deepep_num_sms": 20, "moe_hybridep_num_sms": 16},
    good={"moe_flex_dispatcher_num_sms": 20, **dict.fromkeys(_SM_COUNTS, ...)},
    since="0.19",
)
def sm_counts_agree(c: Subject) -> Problems:
    """Both deprecated counts are carried over to one field."""
    deepep, hybridep = c.given.moe_deepep_num_sms, c.given.moe_hybridep_num_sms
    if (
        deepep is not None
        and hybridep not in (None, deepep)
        and c.given.moe_flex_dispatcher_num_sms is None
    ):
        yield clash(c.given, "moe_hybridep_num_sms", "moe_deepep_num_sms")


@megatron_error(
    "DEP004",
    hint="Remove moe_layer_recompute.",
    bad=MOE | FULL_RECOMPUTE | {"moe_layer_recompute": True},
    good={"moe_layer_recompute": ...},
)
def layer_recompute_is_selective(c: Subject) -> Problems:
    """moe_layer_recompute stands for selective recompute, and full recompute covers the MoE layer
    anyway."""
    if c.given.moe_layer_recompute and c.given.recompute_granularity == "full":
        yield clash(c.given, "moe_layer_recompute", "recompute_granularity")


@megatron_error(
    "DEP005",
    hint="Remove moe_router_topk_limited_devices.",
    bad=_LIMITED | {"moe_router_group_topk": 1, "moe_router_num_groups": 2},
    good={"moe_router_topk_limited_devices": ...},
)
def one_limit_on_groups(c: Subject) -> Problems:
    """moe_router_topk_limited_devices is the forerunner of moe_router_group_topk, and would
    overwrite it."""
    if c.given.moe_router_topk_limited_devices and c.given.moe_router_group_topk:
        yield clash(c.given, "moe_router_topk_limited_devices", "moe_router_group_topk")


@megatron_error(
    "DEP006",
    hint="Keep cuda_graph_impl alone.",
    bad={"enable_cuda_graph": True, "cuda_graph_impl": "local"},
    good={"enable_cuda_graph": ...},
)
def one_graph_switch(c: Subject) -> Problems:
    """cuda_graph_impl and its two forerunners each choose who captures graphs."""
    if switches := turned_on(c.given, "enable_cuda_graph", "external_cuda_graph"):
        if c.given.cuda_graph_impl != "none":
            switches.append("cuda_graph_impl")
        if len(switches) > 1:
            yield clash(c.given, *switches)


@megatron_error(
    "DEP007",
    hint="Remove cuda_graph_scope.",
    bad=graphs("local", "attn") | {"cuda_graph_scope": "attn"},
    good={"cuda_graph_scope": ...},
    since="0.18",
)
def one_list_of_graph_modules(c: Subject) -> Problems:
    """cuda_graph_scope is the forerunner of cuda_graph_modules, and would overwrite it."""
    if c.given.cuda_graph_scope is not None and c.given.cuda_graph_modules not in (
        "full",
        None,
        [],
    ):
        yield clash(c.given, "cuda_graph_scope", "cuda_graph_modules")


@megatron_error(
    "DEP008",
    hint="Remove the retired name, and say what it meant in those two fields.",
    bad=graphs("transformer_engine", "full_iteration"),
    good=graphs("full_iteration"),
    since="0.18",
)
def retired_module_agrees_with_its_successor(c: Subject) -> Problems:
    """A retired module name sets cuda_graph_impl or inference_cuda_graph_scope, so nothing else may
    say otherwise."""
    retired = _retired(c)
    if len(retired) > 1:
        yield f"{modules_field(c.given)} has both {' and '.join(retired)}"
    elif retired and not retired_module_fits(c.given, retired[0]):
        impl, scope = asked_impl(c.given), show(c.given.inference_cuda_graph_scope)
        yield (
            f"{retired[0]} in {modules_field(c.given)} contradicts cuda_graph_impl={impl} "
            f"with inference_cuda_graph_scope={scope}"
        )


@launch_error(
    "DEP009",
    hint="Write the deprecated setting in its present form, and mend what that breaks.",
    bad=MOE | {"moe_layer_recompute": True, "cpu_offloading": True, "cpu_offloading_num_layers": 4},
    good={"cpu_offloading": False, "cpu_offloading_num_layers": 0},
)
def migration_breaks_a_rule(c: Subject) -> Problems:
    """Megatron migrates some deprecated settings after it has checked their successors, and so lets
    through what it otherwise refuses. The resolved config, as a checkpoint or dataclasses.replace
    hands it back, is refused."""
    causes = list(_migrated(c)) or ([modules_field(c.given)] if _retired(c) else [])
    if not causes:
        return
    resolved = _Resolved(c)
    for rule in rules_in(CONFIG):
        if rule.origin == "megatron" and rule.severity == "error" and c.release in rule.span:
            problems = _problems(rule, resolved)
            for problem in [] if problems and _problems(rule, c) else problems:
                message = f"once {' and '.join(causes)} is migrated, {problem.message}"
                fields = tuple(dict.fromkeys([*causes, *problem.fields]))
                yield Problem(f"{message} ({rule.code})", fields, rule.hint, problem.fixes)


class _Resolved(Subject):
    """A subject as if its resolved values had been given."""

    def __init__(self, subject: Subject) -> None:
        vars(self).update(_subject=subject, given=self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._subject, name)


def _problems(rule: Rule, c: Subject) -> list[Problem]:
    return list(rule.problems(c)) if rule.scope != "mla" or c.mla else []
