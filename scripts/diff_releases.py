"""List what changed between two releases of Megatron, as far as moeconf follows it.

python -m scripts.diff_releases OLD NEW

OLD and NEW are folders that hold `megatron/`, such as unzipped wheels. Nothing in them is run.
"""

import argparse
import ast
from collections.abc import Iterator
from pathlib import Path

CONFIGS = ("core/model_parallel_config.py", "core/transformer/transformer_config.py")
ARGUMENTS = ("training/arguments.py", "training/argument_utils.py", "training/config/*.py")
LATER = [
    *(f"core/{folder}/**/*.py" for folder in ("transformer", "ssm", "models/gpt", "optimizer")),
    "core/parallel_state.py",
    "core/pipeline_parallel/schedules.py",
    "core/distributed/*.py",
]


def fields(tree: ast.Module) -> Iterator[str]:
    for owner in tree.body:
        if isinstance(owner, ast.ClassDef):
            for node in owner.body:
                if isinstance(node, ast.AnnAssign):
                    yield f"{owner.name}.{ast.unparse(node)}"


def flags(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            keywords = [keyword for keyword in node.keywords if keyword.arg != "help"]
            yield ", ".join(map(ast.unparse, [*node.args, *keywords]))


def checks(node: ast.AST, conditions: tuple[str, ...] = ()) -> Iterator[str]:
    """Each refusal, warning and derived value, behind its conditions and without its message."""
    if isinstance(node, ast.If):
        test = ast.unparse(node.test)
        for branch, condition in ((node.body, test), (node.orelse, f"not ({test})")):
            for child in branch:
                yield from checks(child, (*conditions, condition))
    elif effect := _effect(node):
        yield f"if {' and '.join(conditions)}: {effect}" if conditions else effect
    else:
        for child in ast.iter_child_nodes(node):
            yield from checks(child, conditions)


def _effect(node: ast.AST) -> str | None:
    match node:
        case ast.Assert(test=test):
            return f"assert {ast.unparse(test)}"
        case ast.Raise():
            return "raise"
        case ast.Expr(value=ast.Call(func=called)) if "warn" in ast.unparse(called):
            return "warn"
        case ast.Assign(targets=[ast.Attribute(value=ast.Name("self" | "args"))]):
            return ast.unparse(node)
    return None


def refusals(tree: ast.Module) -> Iterator[str]:
    return (line for line in checks(tree) if line.endswith("raise") or "assert " in line)


SECTIONS = {
    "Fields": (fields, CONFIGS),
    "The constructors": (checks, CONFIGS),
    "Flags": (flags, ARGUMENTS),
    "Arguments": (checks, ARGUMENTS),
    "Later refusals": (refusals, LATER),
}


def listing(folder: Path, section: str) -> dict[str, None]:
    read, patterns = SECTIONS[section]
    root = folder / "megatron"
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    if patterns is LATER:
        paths = [path for path in paths if path not in [root / name for name in CONFIGS]]
    return {
        f"{path.name}: {line}": None
        for path in paths
        for line in read(ast.parse(path.read_text(encoding="utf-8")))
    }


def differences(old: Path, new: Path) -> Iterator[str]:
    for section in SECTIONS:
        before, after = listing(old, section), listing(new, section)
        yield f"# {section}"
        yield from (f"- {line}" for line in before if line not in after)
        yield from (f"+ {line}" for line in after if line not in before)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path, metavar="FOLDER")
    folders = parser.parse_args().folders
    for folder in folders:
        if not (folder / "megatron" / CONFIGS[0]).is_file():
            parser.error(f"{folder} does not hold megatron/{CONFIGS[0]}")
    print("\n".join(differences(*folders)))
