"""Compare the NeMo-RL reader with NeMo-RL's own loader and model set-up.

    python -m scripts.compare_nemo_rl ../RL [--cases 1000] [--record]

It runs the checkout's recipes, and seeded chains of files with seeded overrides. `--record` saves
NeMo-RL's answers to the seeded cases for the tests. Exits with 1 if the reader differs.
"""

import argparse
import json
import random
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeconf.checking import check
from moeconf.gaps import Missing
from moeconf.readers.values import FIELDS, takes
from moeconf.syntax.hydra.defaults import compose_file
from moeconf.syntax.loader import Loader
from scripts import real_nemo_rl
from scripts.nemo_rl_cases import Case, random_case
from scripts.real_hydra import with_hydra
from scripts.real_nemo_rl import Answer

RECORDING = Path(__file__).parents[1] / "tests" / "trainers" / "nemo_rl_answers.json"
RECORDED_CASES = 100

_READING_CODES = ("HYD", "FIL001", "FIL003", "FIL006", "NRL011")
_FOR_GENERATION = ("use_te_rng_tracker", "moe_pad_experts_for_cuda_graph_inference")
"""NeMo-RL may set these where Megatron also generates, which the reader leaves unchecked."""
_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def ask(checkout: Path, runs: list[tuple[Path, list[str]]]) -> list[Answer]:
    answers: list[Answer] = with_hydra(real_nemo_rl.answers, checkout, runs)
    for answer in answers:
        if "fields" in answer:
            answer["fields"] = _comparable(answer["fields"])
    return answers


def _comparable(given: dict[str, Any]) -> dict[str, Any]:
    """The fields as moeconf spells them, once Bridge has adjusted them."""
    fields = {name: value for name, value in given.items() if name in FIELDS}
    for name, value in fields.items():
        if name.endswith("_dtype") and isinstance(value, str) and not takes(name, value):
            dtype = value.removeprefix("torch.")
            fields[name] = _SHORT_DTYPES.get(dtype, dtype)
    fields["grad_reduce_in_bf16"] = fields["bf16"] and not given["grad_reduce_in_fp32"]
    if fields["tensor_model_parallel_size"] == 1:
        fields["sequence_parallel"] = False
    if not fields["optimizer_cpu_offload"]:
        del fields["optimizer_offload_fraction"]
    if not fields.get("fine_grained_activation_offloading"):
        fields.pop("offload_modules", None)
    if fields["moe_enable_deepep"]:  # a report has what Megatron turns this into
        del fields["moe_enable_deepep"]
    del fields["data_parallel_sharding_strategy"]  # only for Megatron's FSDP, which is never on
    return fields


def differences(path: Path, answer: Answer) -> Iterator[str]:
    """Where the check of a file disagrees with what NeMo-RL did."""
    checked = check(str(path))
    report = checked.report
    if "error" in answer:
        lacks_a_key = any(gap.kind in (Missing.KEY, Missing.ABSENT_KEYS) for gap in checked.gaps)
        if report.ok and not lacks_a_key:
            yield f"NeMo-RL stops at its {answer['stage']} with {answer['error']}; no finding"
        return
    for found in report.errors:
        if found.code.startswith(_READING_CODES):
            yield f"NeMo-RL takes it, but {found.code}: {found.message}"
    for name, value in answer["fields"].items():
        ours = report.values.get(name, FIELDS[name].default)
        if ours != value:
            yield f"{name} is {ours!r}, not {value!r}"


def write_case(case: Case, folder: Path) -> Path:
    """Write the files, and return a script that starts the job."""
    for name, content in case.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
    command = ["uv", "run", "examples/run_grpo.py", "--config", "recipe.yaml", *case.overrides]
    (folder / "run.sh").write_text(f"#!/bin/bash\n{shlex.join(command)}\n", encoding="utf-8")
    return folder / "run.sh"


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if isinstance(ours, str) and isinstance(theirs, float):  # 1e-8 is text until a field reads it
        return float(ours) == theirs
    return bool(ours == theirs)


def compare_recipes(checkout: Path) -> int:
    paths = sorted(checkout.glob("examples/**/*.yaml"))
    answers = ask(checkout, [(path, []) for path in paths])
    loaded = set_up = refused = differing = 0
    for path, answer in zip(paths, answers, strict=True):
        found = []
        if "tree" in answer:
            loaded += 1
            if not _is_same(compose_file(str(path), Loader()).root, answer["tree"]):
                found.append("the merged files differ")
        if "fields" in answer:
            set_up += 1
            if (answer["tree"]["policy"].get("generation") or {}).get("backend") == "megatron":
                for name in _FOR_GENERATION:
                    answer["fields"].pop(name, None)
            found += differences(path, answer)
        elif answer["stage"] == "set-up":
            refused += 1
            found += differences(path, answer)
        differing += bool(found)
        for line in found:
            print(f"{path.relative_to(checkout)}: {line}")
    print(f"recipes: {loaded} loaded, {set_up} set up, {refused} refused there; {differing} differ")
    return differing


def compare_cases(checkout: Path, count: int, record: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        cases = [random_case(random.Random(seed)) for seed in range(count)]
        scripts = [write_case(case, Path(folder, str(seed))) for seed, case in enumerate(cases)]
        runs = [
            (script.with_name("recipe.yaml"), case.overrides)
            for script, case in zip(scripts, cases, strict=True)
        ]
        answers = ask(checkout, runs)
        differing = 0
        for seed, (script, answer) in enumerate(zip(scripts, answers, strict=True)):
            found = list(differences(script, answer))
            differing += bool(found)
            for line in found:
                print(f"seed {seed}: {line}")
    refused = sum("error" in answer for answer in answers)
    print(f"seeded cases: {count}, of which NeMo-RL refuses {refused}; {differing} differ")
    if record:
        _record(answers[:RECORDED_CASES])
    return differing


def _record(answers: list[Answer]) -> None:
    """One line a seed, without the fields that all jobs share."""
    jobs = [answer["fields"] for answer in answers if "fields" in answer]
    shared = {
        name: value
        for name, value in jobs[0].items()
        if all(job.get(name, ...) == value for job in jobs)
    }
    lines = []
    for answer in answers:
        answer.pop("tree", None)
        if "fields" in answer:
            own = answer["fields"].keys() - shared.keys()
            answer["fields"] = {name: answer["fields"][name] for name in sorted(own)}
        lines.append(json.dumps(answer))
    body = ",\n".join(lines)
    RECORDING.write_text(f'{{"shared": {json.dumps(shared)}, "answers": [\n{body}\n]}}\n', "utf-8")


def recorded_answers() -> list[Answer]:
    """By seed."""
    recording = json.loads(RECORDING.read_text("utf-8"))
    answers: list[Answer] = recording["answers"]
    for answer in answers:
        if "fields" in answer:
            answer["fields"] |= recording["shared"]
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--cases", type=int, default=RECORDED_CASES)
    parser.add_argument("--only-cases", action="store_true", help="leave out the recipes")
    parser.add_argument("--record", action="store_true", help="save the answers for the tests")
    args = parser.parse_args()
    checkout = args.checkout.resolve()
    if not (checkout / "nemo_rl").is_dir():
        parser.error(f"{args.checkout} is no checkout of NeMo-RL")
    differing = compare_cases(checkout, args.cases, args.record)
    if not args.only_cases:
        differing += compare_recipes(checkout)
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
