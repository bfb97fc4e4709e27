"""CUDA graph settings, and the migration of their deprecated forms."""

from typing import Literal, cast, get_args

from moeconf.config.derive.step import derives
from moeconf.config.fields.cuda_graphs import GraphModule, GraphModules
from moeconf.config.subject import Subject, Unknown

MODULE_NAMES = get_args(GraphModule)
RETIRED_MODULES: tuple[GraphModule, ...] = ("full_iteration", "full_iteration_inference")
"""Entries of `cuda_graph_modules` that stand for a value of another field."""


def module_list(modules: GraphModules) -> list[GraphModule]:
    """The names in a list, a comma-joined string or None. Those of a string are unchecked."""
    if isinstance(modules, str) and modules:
        return cast(list[GraphModule], modules.split(","))
    return cast(list[GraphModule], modules or [])


def asked_impl(given: Subject) -> Literal["none", "local", "transformer_engine", "full_iteration"]:
    """The implementation that `cuda_graph_impl` or one of its two forerunners asks for."""
    if not (given.enable_cuda_graph or given.external_cuda_graph):
        return given.cuda_graph_impl
    if given.cuda_graph_impl != "none" or given.enable_cuda_graph == given.external_cuda_graph:
        raise Unknown("cuda_graph_impl")
    return "local" if given.enable_cuda_graph else "transformer_engine"


def modules_field(given: Subject) -> str:
    """Which of `cuda_graph_modules` and its forerunner holds the modules."""
    if given.cuda_graph_scope is None:
        return "cuda_graph_modules"
    if given.cuda_graph_modules not in ("full", None, []):
        raise Unknown("cuda_graph_modules")
    return "cuda_graph_scope"


def asked_modules(given: Subject) -> list[GraphModule]:
    """The modules asked for, retired names included. Empty stands for the whole layer."""
    modules = module_list(getattr(given, modules_field(given)))
    if modules == ["full"]:
        return []
    if "full" in modules or any(name not in MODULE_NAMES for name in modules):
        raise Unknown("cuda_graph_modules")
    return modules


def retired_module_fits(given: Subject, name: GraphModule) -> bool:
    """Whether the other graph settings leave room for what a retired name stands for."""
    impl, scope = asked_impl(given), given.inference_cuda_graph_scope
    if name == "full_iteration":
        return impl != "transformer_engine" and scope in (None, "none")
    return impl in ("none", "local") and scope in (None, "block")


@derives("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph")
def migrate_graph_switches(c: Subject) -> None:
    c.cuda_graph_impl = asked_impl(c.given)
    c.enable_cuda_graph = c.external_cuda_graph = False


@derives("cuda_graph_modules", "cuda_graph_scope")
def migrate_graph_scope(c: Subject) -> None:
    c.cuda_graph_modules, c.cuda_graph_scope = asked_modules(c.given), None


@derives("cuda_graph_modules", "cuda_graph_impl", "inference_cuda_graph_scope", since="0.18")
def migrate_retired_modules(c: Subject) -> None:
    modules = c.cuda_graph_modules
    if retired := [name for name in RETIRED_MODULES if name in modules]:
        if len(retired) > 1 or not retired_module_fits(c.given, retired[0]):
            raise Unknown("cuda_graph_modules")
        c.cuda_graph_modules = [name for name in modules if name not in retired]
        if retired == ["full_iteration"]:
            c.cuda_graph_impl = "full_iteration"
        elif c.cuda_graph_impl == "local":
            c.inference_cuda_graph_scope = "block"


@derives("inference_cuda_graph_scope", since="0.18")
def inference_graphs_follow_impl(c: Subject) -> None:
    if c.inference_cuda_graph_scope is None:
        c.inference_cuda_graph_scope = "layer" if c.cuda_graph_impl == "local" else "none"


@derives("cuda_graph_modules")
def local_graphs_pair_router_and_preprocessing(c: Subject) -> None:
    pair: list[GraphModule] = ["moe_router", "moe_preprocess"]
    missing = [name for name in pair if name not in c.cuda_graph_modules]
    if len(missing) == 1 and c.cuda_graph_impl == "local":
        c.cuda_graph_modules = c.cuda_graph_modules + missing


@derives("cuda_graph_scope", until="0.17")
def scope_holds_the_modules(c: Subject) -> None:
    c.cuda_graph_scope = c.cuda_graph_modules
