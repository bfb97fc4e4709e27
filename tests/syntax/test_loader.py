"""Text that is handed in is checked as if it were the file."""

from moeconf.checking import check
from moeconf.syntax.loader import Loader
from tests.shell.helpers import MODEL

FLAT = "num_layers: {}\nhidden_size: 64\nnum_attention_heads: 4\n"


def layers(path, texts):
    loader = Loader({str(name): text for name, text in texts.items()})
    return check(path, loader=loader).report.values["num_layers"]


def test_unsaved_text_wins_over_the_file(tmp_path):
    (path := tmp_path / "job.yaml").write_text(FLAT.format(2))
    assert layers(path, {path: FLAT.format(6).replace("\n", "\r\n")}) == 6
    assert layers(path, {}) == 2


def test_a_parent_config_need_not_be_on_disk(tmp_path):
    child = tmp_path / "child.yaml"
    assert layers(child, {child: "defaults: [base]\n", tmp_path / "base.yaml": FLAT.format(3)}) == 3


def test_a_script_sees_and_sources_an_unsaved_file(tmp_path):
    script, sizes = tmp_path / "job.sh", tmp_path / "sizes.sh"
    text = f"[ -f {sizes} ] && . {sizes}\npython pretrain_gpt.py {MODEL} --num-layers $N\n"
    assert layers(script, {script: text, sizes: "N=5\n"}) == 5


def test_a_later_check_sees_the_other_files_as_they_were_read(tmp_path):
    (path := tmp_path / "job.yaml").write_text(FLAT.format(2))
    loader = Loader()
    loader.read(str(path))
    path.write_text(FLAT.format(9))
    assert loader.with_texts({"other.yaml": ""}).read(str(path)).text == FLAT.format(2)
