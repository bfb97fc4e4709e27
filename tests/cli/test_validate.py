import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from moeconf import validate
from moeconf.cli import COMMANDS, main
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from tests.readers.helpers import DENSE, MOE, QWEN3_MOE, write

ROOT = Path(__file__).parents[2]
BAD = MOE + "moe_token_dispatcher_type: a2a\n"
DOUBTFUL = DENSE.replace("8", "012")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line on `config.yaml` with the given content, which is standard input too."""
    monkeypatch.chdir(tmp_path)

    def run(content, command):
        data = write(tmp_path, content).read_bytes()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        try:
            status = main(command.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_a_finding_shows_place_code_source_hint_and_fix(run):
    status, out, _ = run(BAD, "validate config.yaml")
    lines = out.splitlines()
    assert status == 1
    assert lines[0].startswith("config.yaml:7:1: error CFG003: ")
    assert lines[1:5] == [
        "    7 | moe_token_dispatcher_type: a2a",
        "      | ^",
        "  hint: Did you mean alltoall?",
        "  fix: moe_token_dispatcher_type: alltoall",
    ]


@pytest.mark.parametrize(
    ("content", "command", "status"),
    [
        (DENSE, "validate config.yaml", 0),
        (DENSE, "validate config.yaml --gpus 8 missing.yaml", 1),
        (DOUBTFUL, "validate config.yaml", 0),
        (DOUBTFUL, "validate config.yaml --strict", 1),
        (DOUBTFUL, "validate config.yaml --strict --ignore FIL009", 0),
        (DOUBTFUL + "ignored_rules: [FIL009]\n", "validate config.yaml --strict", 0),
        (BAD, "validate config.yaml --ignore CFG003", 1),
        (BAD, "validate config.yaml --set moe_token_dispatcher_type=alltoall", 0),
        (MOE, "validate config.yaml --set moe_layer_freq=[0]*2+[1]*6", 0),
        (MOE, "validate config.yaml --set num_layer=2", 1),
        (MOE, "validate config.yaml --set expert_model_parallel_size=8 --gpus 4", 1),
        (DENSE + "kv_channels: ${oc.env:KV}\n", "validate config.yaml --var KV=32", 0),
        (MOE + "moe_grouped_gemm: true\nmoe_backend: triton\n", "validate - --device h100", 0),
        (
            MOE + "moe_grouped_gemm: true\nmoe_backend: triton\n",
            "validate - --device cpu --var A=1",
            1,
        ),
        (
            MOE + "moe_grouped_gemm: true\nmoe_backend: triton\n",
            "validate - --version-of triton=none",
            1,
        ),
        (EXAMPLE_FLAGS + " --own-flag", "validate - --ignore ARG002", 0),
        (DENSE, "validate config.yaml --model config.yaml", 1),
        (BAD, "resolve config.yaml", 1),
    ],
)
def test_exit_status(run, content, command, status):
    assert run(content, command)[0] == status


@pytest.mark.parametrize(
    "options",
    [
        "--gpus 0",
        "--gpus x",
        "--device h101",
        "--set x",
        "--var =1",
        "--version-of torch=new",
        "--nope",
    ],
)
def test_wrong_usage(run, options):
    status, out, err = run(DENSE, f"validate config.yaml {options}")
    assert (status, out) == (2, "")
    assert options.split()[0] in err


def test_help_lists_every_command(run):
    status, out, _ = run("", "--help")
    assert status == 0
    assert all(command in out for command in COMMANDS)
    assert run("", "")[0] == 2


def test_what_was_not_checked_is_said_until_it_is_given(run):
    split = MOE + "expert_model_parallel_size: 2\n"
    assert "not checked without --gpus" in run(split, "validate config.yaml")[1]
    assert "--gpus" not in run(split, "validate config.yaml --gpus 8")[1]
    assert "not checked without --model" in run("model_name_or_path: a/b\n", "validate -")[1]


def test_the_footer_is_one_line_and_the_verdict_says_what_it_rests_on(run):
    launch = "megatron sft --model /models/Qwen3-8B --seed ${SEED:-1}"
    verdict, footer = run(launch, "validate -")[1].splitlines()
    assert "ok on Megatron 0.18 with the model matched by name to Qwen3-8B" in verdict
    assert footer.startswith("  not checked without --")
    notes = run(launch, "validate - --verbose")[1].count("note:")
    assert footer.endswith(f"; --verbose shows {notes} notes")
    assert "CFG003 cannot be ignored" in run(BAD, "validate - --ignore CFG003")[1]


def test_a_fix_for_a_command_line_is_spelt_in_flags(run):
    flags = f"{EXAMPLE_FLAGS} --swiglu --num-experts 60 --expert-model-parallel-size 8"
    out = run(flags, "validate - --gpus 8")[1]
    assert out.startswith("<stdin>:1:")
    assert "fix: --expert-model-parallel-size 4\n" in out


def test_json(run):
    status, out, err = run(BAD, "validate config.yaml missing.yaml --format json")
    first, second = json.loads(out)["files"]
    assert (status, err, first["path"], first["ok"]) == (1, "", "config.yaml", False)
    assert first["diagnostics"][0].pop("edits")[0]["text"] == "alltoall"
    assert first["diagnostics"][0] | {"message": ""} == {
        "code": "CFG003",
        "severity": "error",
        "origin": "schema",
        "message": "",
        "hint": "Did you mean alltoall?",
        "fields": ["moe_token_dispatcher_type"],
        "fix": {"moe_token_dispatcher_type": "alltoall"},
        "location": {"path": "config.yaml", "line": 7, "column": 1},
        "job": None,
    }
    assert second["diagnostics"][0]["location"] is None


def test_github(run):
    out = run(BAD, "validate config.yaml --format github")[1]
    assert out.startswith("::error file=config.yaml,line=7,col=1,title=CFG003::")
    assert "%0Ahint: Did you mean alltoall?" in out.splitlines()[0]


@pytest.mark.parametrize("form", ["text", "github"])
def test_text_from_a_file_stays_text(run, form):
    key = '"x\\e[2J\\n::error::forged\\u202e%0A": 1 # \u202e\n'
    out = run(DENSE + key * 2, f"validate config.yaml ::odd,name --format {form}")[1]
    assert all(line.isprintable() for line in out.split("\n"))
    commands = [line for line in out.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == (3 if form == "github" else 0)
    if commands:
        assert "%250A" in commands[0]
        assert commands[2].startswith("::error file=%3A%3Aodd%2Cname,title=FIL001::")


def test_a_long_line_is_cut_around_the_finding(run):
    out = run(f"{EXAMPLE_FLAGS * 1} --save {'x' * 5000} --hidden-dropout 2", "validate -")[1]
    _, excerpt, caret, *_ = out.splitlines()
    assert len(excerpt) < 120
    assert excerpt[caret.index("^") :] == "--hidden-dropout 2"


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_only_on_a_terminal(run, monkeypatch, terminal, no_color, coloured):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert ("\x1b[" in run(BAD, "validate config.yaml")[1]) == coloured


@pytest.mark.parametrize("form", ["yaml", "json"])
@pytest.mark.parametrize(
    "content",
    [
        MOE,
        QWEN3_MOE,
        EXAMPLE_FLAGS + " --multi-latent-attention --window-size 7,0",
        ROOT / "configs/deepseek-v3.yaml",
    ],
    ids=["flat", "hf", "flags", "deepseek"],
)
def test_resolving_is_a_fixed_point(run, tmp_path, content, form):
    content = content.read_text() if isinstance(content, Path) else content
    status, out, _ = run(content, f"resolve config.yaml --format {form}")
    config = validate(tmp_path / "config.yaml").config
    assert status == 0
    parse = {"json": json.loads, "yaml": yaml.safe_load}[form]
    assert parse(out) == config.to_dict()
    assert parse(run(out, f"resolve - --format {form}")[1]) == parse(out)


def test_resolve_prints_the_part_that_a_trainers_file_gives(run):
    status, out, err = run("model:\n  tensor_model_parallel_size: 2\n", "resolve config.yaml")
    values = yaml.safe_load(out)
    assert (status, values["tensor_model_parallel_size"], "num_layers" in values) == (0, 2, False)
    assert "part of a config" in err


def test_validate_imports_only_what_it_needs():
    code = "import sys, moeconf.cli; moeconf.cli.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "validate", "configs/deepseek-v3.yaml"]
    modules = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    heavy = {
        "torch",
        "omegaconf",
        "difflib",
        "moeconf.readers.megatron",
        "moeconf.cli.run",
        "moeconf.schema",
    }
    assert "moeconf.cli.validate" in modules.split()
    assert heavy.isdisjoint(modules.split())


def test_the_pre_commit_hook_runs_as_a_module(tmp_path):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    command = [sys.executable, "-m", *hook["entry"].split(), write(tmp_path, BAD)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert "CFG003" in result.stdout


def test_advice_that_an_error_gives_is_not_repeated_as_a_warning(run):
    split = MOE + "tensor_model_parallel_size: 2\nexpert_model_parallel_size: 2\n"
    out = run(split, "validate -")[1]
    assert (out.count("hint: "), "failed (1 error)\n" in out) == (1, True)
    assert "PAR005" in run(split, "validate - --format json")[1]
    assert "PAR005" in run(split, "validate - --ignore MOE505")[1]


@pytest.mark.parametrize(
    ("pattern", "fix"), [("[0]*3+[1]*58", "[0]*3+[1]*27"), ("[1,0]*8", "[1,0]*15")]
)
def test_a_long_fix_is_printed_whole_and_can_be_pasted(run, pattern, fix):
    model = MOE.replace("num_layers: 8", "num_layers: 30")
    out = run(model + f"moe_layer_freq: ({pattern})\n", "validate -")[1]
    assert f'fix: moe_layer_freq: "{fix}"\n' in out
    assert run(model + f'moe_layer_freq: "{fix}"\n', "validate -")[0] == 0


@pytest.mark.parametrize(
    ("content", "options", "fix"),
    [
        (QWEN3_MOE, "--set expert_model_parallel_size=16", "--set expert_model_parallel_size=8"),
        ("model: {moe_router_dtype: float32}", "", "\n    model:\n      moe_router_dtype: fp32"),
        ("model_name_or_path: a\nrecompute_method: Block", "", "recompute_method: block"),
        (
            "model_name_or_path: a\nextra_config: {model.moe_router_dtype: float32}",
            "",
            '"model.moe_router_dtype": "fp32" in extra_config',
        ),
    ],
)
def test_a_fix_goes_where_the_format_takes_it(run, content, options, fix):
    assert f"fix: {fix}\n".replace(" \n", "\n") in run(content, f"validate - {options}")[1]


def test_a_device_that_was_given_is_not_asked_for(run):
    assert "without a GPU's model in --device" in run(DENSE, "validate - --device cuda")[1]


def test_a_hub_name_is_not_taken_for_a_slip_in_a_path(run):
    assert "--download" in run(DENSE, "validate - --model lab/own-model")[1]


@pytest.mark.parametrize(("stream", "status"), [("stdin", 1), ("stdout", 2)])
def test_a_closed_stream_is_no_crash(monkeypatch, stream, status):
    monkeypatch.setattr(sys, stream, None)
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["validate", "-"]))
    assert stopped.value.code == status


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_gives_one_line():
    command = [sys.executable, "-m", "moeconf", "resolve", "configs/tiny.yaml"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize("code", ["NO1", "CTX012"])
def test_an_unknown_code_in_ignore_is_a_warning(run, code):
    status, text, *_ = run(DENSE, f"validate config.yaml --ignore {code}")
    assert status == 0
    assert "warning CFG009" in text
    assert code in text
    assert run(DENSE, f"validate config.yaml --ignore {code} --strict")[0] == 1
    assert run(DENSE, f"validate config.yaml --ignore {code},CFG009 --strict")[0] == 0


@pytest.mark.parametrize("character", ["\x85", "\u2028", "\u2029"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "job.sh",
            "# a{}\npython pretrain_gpt.py --num-layers 2 --hidden-size 64 \\\n"
            "  --num-attention-heads x\n",
        ),
        (
            "job.yaml",
            "num_layers: 2 # a{}\nhidden_size: 64\nnum_attention_heads: x\n",
        ),
        (
            "job.json",
            '{{"num_layers": 2, "moe_router_dtype": "a{}",\n"hidden_size": 64,\n'
            '"num_attention_heads": "x"}}',
        ),
    ],
)
def test_only_a_line_feed_ends_a_line(cli, name, text, character):
    out = cli(f"validate {name}", {name: text.format(character)}).out
    assert f"{name}:3:" in out
    assert f"3 | {text.format(character).splitlines()[-1]}" in out
