"""What a caller gets: edits that keep a file's bytes, reasons, spans, and the printed fix."""

import codecs
import json
import subprocess
import sys

import pytest
import yaml

from moeconf import Location
from moeconf.checking import check
from moeconf.cli import main
from moeconf.fixes import NoEdits, Obstacle, TextEdit, edited_bytes, edited_text
from moeconf.readers.changes import SetKey
from moeconf.readers.spelling import lines_to_paste
from moeconf.rules.declare import EXAMPLE_BASE
from tests.fixes.formats import FLAGS, MODEL, checked
from tests.readers.helpers import DENSE

TP = "tensor_model_parallel_size"
BAD = f"{DENSE}{TP}: 3  # 三\n"


def test_keys_in_sections_are_printed_as_yaml():
    changes = [SetKey(("policy", "cfg", "a"), 2), SetKey(("policy", "mode"), "no")]
    pasted = "\n".join(lines_to_paste([*changes, SetKey(("seed",), None)]))
    assert yaml.safe_load(pasted) == {"policy": {"cfg": {"a": 2}, "mode": "no"}, "seed": None}


def printed(result):
    return lines_to_paste(result.fixes.changes_for(result.report.errors[0]))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_line_ends_and_encodings_stay(tmp_path, line_end, mark, encoding):
    def stored(text):
        return mark + text.replace("\n", line_end).encode(encoding)

    (path := tmp_path / "a.yaml").write_bytes(stored(BAD))
    patch = check(path).fixes.patch({None: {"num_layers": 4, TP: 2, "bf16": True}})
    wanted = BAD.replace("layers: 8", "layers: 4").replace(": 3", ": 2") + "bf16: true\n"
    assert edited_bytes(path.read_bytes(), patch.edits) == stored(wanted)


def test_edits_that_overlap_are_refused():
    one, two, three = (Location("a", 1, column) for column in (1, 2, 3))
    with pytest.raises(ValueError, match="overlap"):
        edited_text("abc", [TextEdit(one, three, ""), TextEdit(two, three, "x")])


def test_values_that_the_file_has_need_no_edit():
    assert checked("a.yaml", BAD).fixes.patch({None: {TP: 3}}).edits == ()


def test_why_there_are_no_edits():
    def obstacle(result):
        return result.fixes.patch({result.job: {TP: 2}})

    assert obstacle(check(EXAMPLE_BASE)) == NoEdits(Obstacle.NO_TEXT)
    assert obstacle(check(" ".join(FLAGS).split())) == NoEdits(Obstacle.NO_TEXT)
    assert obstacle(checked("a.yaml", "[")) == NoEdits(Obstacle.NO_TEXT)
    assert obstacle(checked("config.json", json.dumps(MODEL))) == NoEdits(Obstacle.NO_PLACE)
    assert obstacle(checked("a.yaml", DENSE, overrides={TP: 3})) == NoEdits(
        Obstacle.GIVEN_AS_OPTION
    )


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [("a.yaml", DENSE, TP), ("flags.txt", " ".join(FLAGS), "tensor-model-parallel-size")],
)
def test_a_value_from_set_is_fixed_there(name, text, key):
    assert printed(checked(name, text, overrides={key: 3})) == [f"--set {TP}=4"]


def test_a_fix_that_the_edited_text_would_not_have_is_not_offered():
    others = {"base.yaml": BAD}
    assert checked("a.yaml", "defaults: [base, _self_]\n", others).report.errors[0].fix
    assert checked("a.yaml", "defaults: [_self_, base]\n", others).report.errors[0].fix is None


def test_json_has_edits(tmp_path, capsys):
    (path := tmp_path / "a.yaml").write_text(BAD + "colour: red\n")
    main(["validate", str(path), "--format", "json"])
    unknown, size = json.loads(capsys.readouterr().out)["files"][0]["diagnostics"]
    assert unknown["edits"] == []
    start, end = ({"line": 4, "column": column} for column in (29, 30))
    assert size["edits"] == [{"path": str(path), "start": start, "end": end, "text": "4"}]


SIZES = " ".join(FLAGS)
FLAG = "--tensor-model-parallel-size"


@pytest.mark.parametrize(
    ("name", "text", "marked"),
    [
        ("a.yaml", BAD, f"{TP}: 3"),
        ("a.yaml", DENSE + "window_size: [1, 2, 3] # no\n", "window_size: [1, 2, 3]"),
        ("a.json", json.dumps(EXAMPLE_BASE | {TP: 3, "bf16": True}), f'"{TP}": 3'),
        ("a.json", json.dumps(EXAMPLE_BASE | {"fp8": "a, b"}), '"fp8": "a, b"'),
        ("flags.txt", f"{SIZES} {FLAG} 3 --bf16", f"{FLAG} 3"),
        ("run.sh", f"python pretrain_gpt.py {SIZES} \\\n  {FLAG} 3 \\\n  --bf16", f"{FLAG} 3"),
        ("run.sh", f"A=({FLAG}=3)\npython pretrain_gpt.py {SIZES} ${{A[@]}}", f"{FLAG}=3"),
        ("run.sh", f'A="{FLAG} 3"\npython pretrain_gpt.py {SIZES} $A', f"{FLAG} 3"),
        ("run.sh", f"T=3 # three\n\n\npython pretrain_gpt.py {SIZES} {FLAG} $T", "3"),
    ],
)
def test_a_finding_ends_where_its_setting_does(name, text, marked):
    found = min(checked(name, text).report.errors, key=lambda found: found.fields[0] != TP)
    start, end = found.location, found.end
    line = text.splitlines()[start.line - 1]
    assert (end.line, line[start.column - 1 : end.column - 1]) == (start.line, marked)


def test_a_clean_flat_file_imports_nothing_of_fixes(tmp_path):
    (path := tmp_path / "a.yaml").write_text(DENSE)
    code = (
        "import sys; from moeconf.cli import main; "
        "status = main(['validate', sys.argv[1], '--format', 'json']); "
        "sys.exit(status or 'moeconf.fixes' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True, capture_output=True)
