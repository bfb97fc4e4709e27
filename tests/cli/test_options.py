"""Options from a comment and from a project file."""

import argparse
import json

import pytest

from moeconf.cli.options import for_file
from moeconf.cli.options.table import OPTIONS, Kind
from tests.cli.jobs import GOOD, LAUNCH, TP_4
from tests.fixes.formats import MODEL

SAMPLES = {"N": "4", "GIB": "40", "GB/S": "50", "NAME": "h100", "VERSION": "0.20", "CODE": "MEM501"}


def options(cli, files, path="job.yaml", **typed):
    cli("--version", {path: GOOD} | files)
    return for_file(argparse.Namespace(**typed), path)


@pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)
def test_every_option_is_taken_from_both(cli, option):
    text = "torch=2.9" if option.kind is Kind.PAIRS else SAMPLES.get(option.metavar, "x")
    word, value = ("", "true") if option.kind is Kind.SWITCH else (text, f'"{text}"')
    commented = options(cli, {"a.yaml": f"# moeconf: --{option.name} {word}"}, "a.yaml")
    configured = options(cli, {"moeconf.toml": f"{option.name} = {value}"})
    assert vars(commented)[option.dest] == vars(configured)[option.dest]
    assert vars(commented)[option.dest]


def test_the_command_line_wins_over_the_comment_and_that_over_the_project(cli):
    files = {
        "pyproject.toml": '[tool.moeconf]\ngpus = 2\ndevice = "a100"\ndevice-memory = 40\n'
        'ignore = ["MEM501"]\nstrict = true\nmegatron = 0.20\nset = {bf16 = true, seq_length = 8}',
        "jobs/job.yaml": "# moeconf: --gpus 4 --ignore rtr507 --no-strict --set seq_length=16\n"
        f"{GOOD}# moeconf: --device=b200 --gpus 8  # the new nodes",
    }
    own = options(cli, files, "jobs/job.yaml", gpus=16, set=[("fp8", None)])
    assert (own.gpus, own.device, own.device_memory, own.strict) == (16, "b200", None, False)
    assert (own.ignore, own.megatron) == (["MEM501", "RTR507"], ["0.20"])
    assert dict(own.set) == {"bf16": True, "seq_length": 16, "fp8": None}
    own = options(cli, files, "jobs/job.yaml", version_of=[("megatron-core", "0.17")])
    assert (own.gpus, own.megatron) == (8, [])


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("a: 1  # moeconf: --gpus 2", 2),
        ("a: it's so  #moeconf: --gpus '2'\r\n", 2),
        ("\ufeff## Moeconf: --gpus 2", 2),
        ('echo "see # moeconf: --gpus 2"', None),
        ("# # moeconf: --gpus 2", None),
        ("# run moeconf: it helps", None),
    ],
)
def test_what_counts_as_a_comment(cli, text, gpus):
    assert options(cli, {"job.yaml": text}).gpus == gpus


def test_the_nearest_project_file_counts(cli):
    files = {"moeconf.toml": "gpus = 2", "pyproject.toml": "[tool.moeconf]\ngpus = 3"}
    files |= {"a/pyproject.toml": "[project]\nname = 'moeconf'", "b/moeconf.toml": ""}
    assert options(cli, files, "a/job.yaml").gpus == 2
    assert options(cli, files, "b/job.yaml").gpus is None


@pytest.mark.parametrize(
    ("pattern", "applies"),
    [
        *((each, True) for each in ["*.yaml", "jobs/**/*.yaml", "jobs", "big/", "./jobs/*/a.*"]),
        *((each, False) for each in ["*.sh", "jobs/*.yaml", "/big", "job"]),
    ],
)
def test_an_override_narrows_options_to_files(cli, pattern, applies):
    project = f'gpus = 2\nvar.A = "1"\n[[override]]\nfiles = ["{pattern}"]\ngpus = 4\nvar.B = 2'
    own = options(cli, {"moeconf.toml": project}, "jobs/big/a.yaml")
    assert (own.gpus, own.var) == ((4, [("A", "1"), ("B", "2")]) if applies else (2, [("A", "1")]))


def test_set_takes_a_trainers_dotted_keys(cli):
    own = options(cli, {"moeconf.toml": "[set]\nactor.optim.lr = 0.5\nwindow_size = [8, 0]"})
    assert own.set == [("actor.optim.lr", 0.5), ("window_size", [8, 0])]


@pytest.mark.parametrize("command", ["validate", "resolve", "explain", "plan"])
def test_every_command_takes_them(cli, command):
    files = {"job.yaml": f"# moeconf: --gpus 6 --keep tensor_model_parallel_size\n{TP_4}"}
    files["moeconf.toml"] = 'device = "h100"\n[set]\nseq_length = 512\nglobal_batch_size = 12'
    files["moeconf.toml"] += "\nvocab_size = 1024"
    status, out, err = cli(f"{command} job.yaml", files)
    assert status == 1
    assert "6 GPUs" in out + err or "6 x h100" in err
    assert cli(f"{command} job.yaml --gpus 4").status == 0


def test_a_comment_gives_a_script_its_arguments_and_a_model_beside_it(cli):
    script = "# moeconf: --model llama --gpus 8 -- 2\n"
    script += "python pretrain_gpt.py --context-parallel-size $1"
    files = {"jobs/run.sh": script, "jobs/llama/config.json": json.dumps(MODEL)}
    values = json.loads(cli("resolve jobs/run.sh --format json", files).out)
    assert (values["context_parallel_size"], values["hidden_size"]) == (2, 1024)


@pytest.mark.parametrize(
    ("name", "layers"), [("/mnt/ours/", 8), ("team/big", 36), ("$HOME/sft-3", 8), ("team/x", None)]
)
def test_the_map_of_models(cli, name, layers):
    project = '[models]\n"/mnt/ours" = "m.json"\n"team/big" = "Qwen3-8B"\n"*/sft-*" = "m.json"'
    files = {"moeconf.toml": project, "m.json": json.dumps(MODEL)}
    files["jobs/run.sh"] = f"megatron sft --model {name}"
    values = json.loads(cli("resolve jobs/run.sh --format json", files).out)
    assert values.get("num_layers") == layers


@pytest.mark.parametrize(
    ("comment", "column", "words"),
    [
        ("--gpu 8", 12, "Did you mean gpus?"),
        ("--device h100 --gpus many", 26, "'many' is no number of GPUs"),
        ("--gpus", 12, "lacks its N"),
        ("--fix", 12, "only on the command line"),
        ("--download", 12, "only on the command line"),
        ("--model -", 12, "no path or name"),
        ("gpus=8", 12, "is no option"),
        ("--var 'A=1", 18, "no closing quotation"),
        ("--megatron 0.18 --version-of megatron-core=0.17", 28, "not both"),
    ],
)
def test_a_bad_comment_fails_its_file_at_its_place(cli, comment, column, words):
    files = {"a.sh": f"{LAUNCH}\n# moeconf: {comment}\n", "b.yaml": GOOD}
    status, out, _ = cli("validate .", files)
    assert status == 1
    assert out.startswith(f"a.sh:3:{column}: error FIL030: ")
    assert words in out
    assert out.endswith("2 files checked, 1 failed\n")
    assert words in cli("explain a.sh").err


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("gpus = 8\ndevise = 'h100'", "2:1", "Did you mean device?"),
        ("gpus = ", "1:", "invalid TOML"),
        ("gpus = [8]", "1:1", "takes text or a number"),
        ("strict = 'yes'", "1:1", "true or false"),
        ("fix = true", "1:1", "only on the command line"),
        ("gpus = 8\n[[override]]\nfiles = 'a'\ngpus = 0", "4:1", "no number of GPUs"),
        ("[[override]]\nfiles = 'a'\n[[override]]\ngpus = 8", "3:3", "has no files"),
        ("[override]\nfiles = 'a'", "1:2", "[[override]]"),
        ("[models]\n'a/b' = 'nowhere.json'", "2:1", "no file or folder"),
        ("[models]\nQwen2.5 = 'Qwen3-8B'", "2:1", "in quotes"),
        ("models = 3", "1:1", "no table"),
        ("[tool.moeconf]\ngpus = 8", "1:2", "belongs in a pyproject.toml"),
    ],
)
@pytest.mark.parametrize("command", ["validate .", "explain job.yaml"])
def test_a_bad_project_file_stops_the_command_at_its_place(cli, command, text, place, words):
    status, out, err = cli(command, {"moeconf.toml": text, "job.yaml": GOOD})
    assert (status, out) == (2, "")
    assert f"moeconf.toml:{place}" in err
    assert words in err
