"""An import-linter contract: no chain of imports leads from a file back to itself.

Imports inside functions count. import-linter's own `acyclic_siblings` does not see a circle between
a package's `__init__.py` and a file inside that package.
"""

import graphlib
import itertools

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils


def find_circle(graph: ImportGraph) -> list[str]:
    """The modules of one circle, each importing the next. Empty if there is none."""
    importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


class NoCircles(Contract):
    ignored_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        warnings = contract_utils.remove_ignored_imports(
            graph, self.ignored_imports, contract_utils.AlertLevel.WARN
        )
        circle = find_circle(graph)
        return ContractCheck(kept=not circle, metadata={"circle": circle}, warnings=warnings)

    def render_broken_contract(self, check: ContractCheck) -> None:
        for importer, imported in itertools.pairwise(check.metadata["circle"]):
            output.print_error(f"{importer} -> {imported}")
