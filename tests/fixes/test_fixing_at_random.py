"""`--fix` on seeded files of every writable format, with real bash and Hydra reading the result.

SEEDS=50 tries more files than the usual two for each format.
"""

import contextlib
import difflib
import functools
import io
import itertools
import json
import os
import random
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

import moeconf
from moeconf.checking import check
from moeconf.cli import main
from scripts import real_hydra
from tests.fixes.by_hydra import composed
from tests.fixes.formats import FORMATS, MODEL
from tests.prerequisites import missing

SEEDS = range(int(os.environ.get("SEEDS", "2")))
SIZES = [{"tensor_model_parallel_size": size} for size in (3, 5, 6, 7)]
FAULTS = [
    {"pipeline_model_parallel_size": 3},
    {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 3},
    {"recompute_granularity": "full", "recompute_method": "Block", "recompute_num_layers": 1},
    {"recompute_granularity": "selective", "recompute_num_layers": 2},
    {"expert_model_parallel_size": 2},
    {"attention_backend": "flsh"},
    {"bf16": True, "fp16": True},
    {"context_parallel_size": 2, "cp_comm_type": "a2a+p2p"},
]
HARMLESS = [{"hidden_dropout": 0.0}, {"moe_grouped_gemm": False}, {"seq_length": 1024}]
_SIZE = re.compile(r"(?<=[-_]size[ =])\d\b")


class Case(NamedTuple):
    path: Path
    before: bytes
    errors: Counter
    """Those of the text before."""
    applied: list
    options: list[str]


def validate(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["validate", "--format", "json", *map(str, words)])
    return json.loads(out.getvalue())["files"][0]


def errors(entry):
    return Counter(found["code"] for found in entry["diagnostics"] if found["severity"] == "error")


def random_text(name, rng):
    form, edit = FORMATS[name], {}
    chosen = [rng.choice(SIZES), *rng.sample(FAULTS, 2), rng.choice(HARMLESS)]
    for settings in rng.sample(chosen, len(chosen)):
        edit |= settings
    text = form.text(form.check(form.text()).jobs[0].changes(edit))
    if form.name.endswith(".sh"):
        return "# größe\n" + with_variables(text, rng)
    if form.name.endswith(".yaml"):
        lines = text.splitlines()
        text = "\n".join(line + rng.choice(["", "", "  # größe", "\n"]) for line in lines)
    return text.replace("\n", rng.choice(["\n", "\r\n"]))


def with_variables(script, rng):
    """Some sizes move into variables, of which some also name a folder."""
    assignments = []

    def variable(size):
        name = f"SIZE_{len(assignments)}"
        value = rng.choice([size[0], f'"{size[0]}"', f"{size[0]}  # per node"])
        assignments.append(f"{name}={value}\n" + rng.choice(["", f"mkdir -p out_${name}\n"]))
        return rng.choice([size[0], f"${name}", f"${{{name}}}"])

    script = _SIZE.sub(variable, script)
    return "".join(assignments) + script


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """The file of a format and a seed, after one run of `--fix`."""

    @functools.cache
    def fixed(name, seed):
        rng, folder = random.Random(f"{name} {seed}"), tmp_path_factory.mktemp("job")
        form, options = FORMATS[name], []
        encoding = "utf-8" if form.name.endswith(".sh") else rng.choice(["utf-8", "utf-8-sig"])
        path, before = folder / form.name, random_text(name, rng).encode(encoding)
        path.write_bytes(before)
        path.chmod(0o750)
        if form.model:
            (folder / "config.json").write_text(json.dumps(MODEL))
            options = ["--model", str(folder)]
        found = errors(validate(path, *options))
        return Case(path, before, found, validate(path, "--fix", *options)["fixed"], options)

    return fixed


@pytest.mark.parametrize("name", FORMATS)
def test_fewer_errors_no_new_one_no_other_line_and_nothing_more_to_do(fixed, name):
    mended = 0
    for seed in SEEDS:
        path, before, found, applied, options = fixed(name, seed)
        after, second = path.read_bytes(), validate(path, "--fix", *options)
        assert (path.read_bytes(), second["fixed"]) == (after, []), seed
        assert path.stat().st_mode & 0o777 == 0o750
        if not applied:
            assert after == before, seed
            continue
        mended += 1
        assert errors(second) < found, seed
        assert after.count(b"\r\n") == (after.count(b"\n") if b"\r\n" in before else 0), seed
        assert after.startswith(b"\xef\xbb\xbf") == before.startswith(b"\xef\xbb\xbf")
        assert stray_lines(before.decode("utf-8-sig"), after.decode("utf-8-sig"), applied) == [], (
            seed
        )
    assert mended > len(SEEDS) / 4


def stray_lines(before, after, applied):
    """Lines that changed, and hold neither a setting of a fix nor a variable that gives one."""
    assert re.findall("#.*", after) == re.findall("#.*", before)
    stems = {stem for each in applied for field in each["fix"] for stem in stems_of(field)}

    def is_meant(line):
        return any(stem in line.replace("-", "_") for stem in stems)

    variables = re.findall(r"SIZE_\d", "\n".join(filter(is_meant, before.splitlines())))
    stems.update(variables)
    # A neighbour gains or loses a comma, a backslash or the end of the command.
    old, new = ([bare(line) for line in text.splitlines()] for text in (before, after))
    changed = [line[2:] for line in difflib.ndiff(old, new) if line[0] in "+-"]
    changed = [line for line in changed if not line.lstrip().startswith("#")]  # of a removed key
    meant = list(filter(is_meant, changed))
    others = [line for line in changed if line not in meant and not OPENS_A_SECTION.search(line)]
    # A launch may have gained a setting at its end.
    return [line for line in others if not (line and any(m.startswith(line) for m in meant))]


OPENS_A_SECTION = re.compile(r"(extra_config|extra_kwargs|override_transformer_config):$")
OTHER_NAMES = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "virtual_pipeline_model_parallel_size": "virtual_stages",
    "recompute_granularity": "activation_checkpointing",
}


def stems_of(field):
    return field.lstrip("-").replace("-", "_"), OTHER_NAMES.get(field, field)


def bare(line):
    return re.sub(r'(,| \\|"| \$@| 2>&1 \| tee log)$', "", line.rstrip("\r")).rstrip('"')


def launch_words(case):
    job = check(case.path, model=MODEL if case.options else None).jobs[0]
    return [word.text for word in job.launch.started.command.words]


def run_by_bash(script, folder):
    """The words that the program gets, and the folders that the script makes."""
    (folder / "bin").mkdir(parents=True)
    for name in ("python", "python3", "torchrun", "megatron"):
        (folder / "bin" / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@" > words\n')
        (folder / "bin" / name).chmod(0o755)
    env = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-c", script.decode()], cwd=folder, env=env, check=True)
    return (folder / "words").read_text().splitlines(), sorted(os.listdir(folder))


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.name == "run.sh"])
def test_bash_reads_the_edited_script_as_moeconf_does(fixed, tmp_path, name):
    for seed in SEEDS:
        case = fixed(name, seed)
        _, folders_before = run_by_bash(case.before, tmp_path / f"before{seed}")
        words, folders = run_by_bash(case.path.read_bytes(), tmp_path / f"after{seed}")
        ours = launch_words(case)
        assert words[-len(ours) :] == ours, seed
        assert len(words) - len(ours) <= 2, seed  # the program's own name
        assert folders == folders_before, seed


def verl_parent():
    """The actor's part of verl's own config, from the table that was generated from its wheel."""
    table = json.loads((Path(moeconf.__file__).parent / "trainers/verl/table.json").read_text())
    (defaults,) = [
        section
        for section in sections_of(table)
        if "actor_rollout_ref.actor.megatron.seed" in section
    ]
    root = {"model_engine": "dp"}
    for key, value in defaults.items():
        if key.startswith("actor_rollout_ref.actor."):
            *above, name = key.split(".")
            functools.reduce(lambda at, step: at.setdefault(step, {}), above, root)[name] = value
    return yaml.safe_dump(root)


def sections_of(table):
    for section in table.values():
        if isinstance(section, dict):
            yield section
            yield from sections_of(section)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_hydra_reads_the_edited_text_as_moeconf_does(fixed, tmp_path):
    if not real_hydra.is_installed():
        missing(real_hydra.NOT_INSTALLED)
    cases, jobs, parent = [], [], verl_parent()
    for name, seed in itertools.product(("verl", "verl YAML", "NeMo-RL"), SEEDS):
        case, folder = fixed(name, seed), tmp_path / f"{name} {seed}"
        (folder / "configs").mkdir(parents=True)
        (folder / "configs/ppo_megatron_trainer.yaml").write_text(parent)
        if name == "verl":
            words, _ = run_by_bash(case.path.read_bytes(), folder)
            jobs.append((str(folder / "configs"), "ppo_megatron_trainer", words[2:]))
        else:
            shutil.copy(case.path, folder / "configs")
            jobs.append((str(folder / "configs"), case.path.stem, []))
        cases.append(case)
    for case, config in zip(cases, real_hydra.with_hydra(composed, jobs), strict=True):
        if "policy" in config:
            theirs = config["policy"]["megatron_cfg"]
        else:
            engine = config["actor_rollout_ref"]["actor"]["megatron"]
            theirs = engine | engine["override_transformer_config"]
        ours = check(case.path, model=MODEL).jobs[0].job.values
        edited = {field for each in case.applied for field in each["fix"]}
        compared = {"tensor_model_parallel_size", *edited} & theirs.keys() & ours.keys()
        assert "tensor_model_parallel_size" in compared
        assert {name: ours[name] for name in compared} == {name: theirs[name] for name in compared}
