"""The reader beside hydra-core, on seeded overrides and `defaults:` lists."""

import random
import warnings
from pathlib import Path

import pytest
import yaml

from moeconf.syntax.commands import Word
from moeconf.syntax.document import Document
from moeconf.syntax.hydra.defaults import compose_file, compose_primary
from moeconf.syntax.hydra.overrides import apply, split_words
from moeconf.syntax.hydra.tree import Tree
from moeconf.syntax.hydra.values import write_value
from moeconf.syntax.limits import Refusal
from moeconf.syntax.loader import Loader
from moeconf.syntax.remarks import Remarks
from scripts import real_hydra
from tests.prerequisites import missing

REFUSED = "refused"
SEED, SCALE = 0, 1


def ask(function, *arguments):
    if not real_hydra.is_installed():
        missing(real_hydra.NOT_INSTALLED)
    return real_hydra.with_hydra(function, *arguments)


def hydra_applies(config, commands, resolve=False):
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.types import RunMode
    from omegaconf import OmegaConf

    warnings.simplefilter("ignore")
    parser, answers = OverridesParser.create(), []
    for words in commands:
        try:
            overrides = parser.parse_overrides(words)
            ConfigLoaderImpl.validate_sweep_overrides_legal(overrides, RunMode.RUN, True)
            edited = OmegaConf.create(config)
            OmegaConf.set_struct(edited, True)
            ConfigLoaderImpl._apply_overrides_to_config(overrides, edited)
            answers.append(OmegaConf.to_container(edited, resolve=resolve))
        except Exception:
            answers.append(REFUSED)
    return answers


def hydra_composes(launches):
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    warnings.simplefilter("ignore")
    answers = []
    for folder, words in launches:
        with initialize_config_dir(folder, version_base=None):
            try:
                answers.append(OmegaConf.to_container(compose("main", words)))
            except Exception:
                answers.append(REFUSED)
    return answers


def we_apply(config, words):
    remarks, tree = Remarks(), Tree.of(Document(config))
    _, overrides = split_words(map(Word, words), [], remarks)
    apply(tree, overrides, lambda path: True, remarks)
    return REFUSED if remarks.findings else tree.root


def we_compose(folder, words):
    remarks = Remarks()
    _, overrides = split_words(map(Word, words), [], remarks)
    try:
        tree, overrides = compose_primary(f"{folder}/main.yaml", Loader(), overrides)
    except Refusal:
        return REFUSED
    apply(tree, overrides, lambda path: True, remarks)
    return REFUSED if remarks.findings else tree.root


def exact(value):
    """Tells 1 from True and from 1.0, and takes NaN as equal to itself."""
    if isinstance(value, dict):
        return {repr(key): exact(item) for key, item in value.items()}
    return [exact(item) for item in value] if isinstance(value, list) else repr(value)


def assert_same(cases, ours, theirs):
    differences = [
        (case, {"ours": mine, "Hydra": real})
        for case, mine, real in zip(cases, ours, theirs, strict=True)
        if exact(mine) != exact(real)
    ]
    assert not differences, "\n".join(map(str, [len(differences), *differences[:12]]))
    assert 0.1 < theirs.count(REFUSED) / len(theirs) < 0.9


def assert_applied_alike(config, commands):
    ours = [we_apply(config, words) for words in commands]
    assert_same(commands, ours, ask(hydra_applies, config, commands))


WRITTEN = [
    *["([0]*1+[1]*5)", "'([0]*1+[1]*5)'", "[0]*1+[1]*5", "Et|(tt|)*3,L", '"Et|(tt|)*3,L"', "Ett|L"],
    *["moe,mlp", "range(1,4)", "choice(a,b)", "[range(1,4)]", "int(1,2)", "size(3)", "int()"],
    *["~/data", "/data/a=b", "a;b", "é", "'é'", "a#b", "a&b", "<eos>", "a\nb", "a\r", "[1] "],
    *['{"a": 1}', "{a: 1, b: {c: [x:y]}}", "['a' ,'b']", "[a,]", "[ ]", "s3://a/b", "a b"],
    *["${a.b}", "[${a.b},${mul:1,2}]", "${oc.env:A,${b}}", "'${oc.env:A,${b}}'", "${}"],
    *["1_0.0_1e1_0", "-inf", "NaN", "1.", ".5", "01.5", "1e", "+1", "0x10", "1__0", "1.e3"],
    *["int(3.7)", "str(True)", "bool('FALSE')", "float([1,{a:2}])", "int(a)", "int (value=1)"],
]
PIECES = [
    *"[]{}(),:= \t'\"\\.-+*|/@?%_~",
    *["a", "e", "0", "1", "12", "null", "True", "inf", "\\\\", "\\,", "\\ ", "int(", "str("],
]
SCALARS = ["a", "1", "1.5", "null", "false", "'a b'", '"x,y"', "a:b", "${k}", "''", "a\\]"]


def random_text(rng, depth=0):
    """A value that is well formed, or nearly so."""
    kind = rng.choice(["scalar", "scalar", "noise", "list", "mapping", "cast"][: 6 - 2 * depth])
    if kind == "scalar":
        return rng.choice(SCALARS)
    if kind == "noise":
        return "".join(rng.choices(PIECES, k=rng.randint(1, 4)))
    items = [random_text(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    comma = rng.choice([",", ", ", " ,"])
    if kind == "list":
        return f"[{comma.join(items)}]"
    if kind == "mapping":
        pairs = (f"{rng.choice([*SCALARS[:6], 'b c', 'd', 'e'])}:{item}" for item in items)
        return "{" + comma.join(pairs) + "}"
    return f"{rng.choice(['int', 'float', 'str', 'bool'])}({random_text(rng, depth + 1)})"


def test_values():
    rng = random.Random(SEED)
    texts = WRITTEN + [random_text(rng) for _ in range(1000 * SCALE)]
    texts += ["".join(rng.choices(PIECES, k=rng.randint(1, 6))) for _ in range(500 * SCALE)]
    texts += ["".join(rng.choices("\\'\"a", k=rng.randint(2, 7))) for _ in range(300 * SCALE)]
    assert_applied_alike({"x": 0}, [[f"x={text}"] for text in texts])


def test_the_spelling_of_keys():
    rng = random.Random(SEED)
    pieces = ["a", "a", "b_1", "0", "12", "01", ".", ".", ".", "-", "$", " ", "é", ":", "+"]
    keys = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(400 * SCALE)]
    assert_applied_alike({}, [[f"++{key}=1"] for key in keys])


CONFIG = {
    "number": 1,
    "none": None,
    "open": "???",
    "items": [1, {"x": 2}],
    "section": {"x": 1, "y": None, "inner": {"x": 3}},
    "link": "${section}",
    "same": "${number}",
    "same_none": "${none}",
}


def test_signs():
    rng = random.Random(SEED)
    tops = [*CONFIG, "new", "section", "section", "items"]
    values = ["1", "5", "null", "???", "[7]", "{x:9}", "{z:9}", "{inner:{z:1}}", "{inner:[]}", "{}"]

    def word():
        below = rng.choices(["x", "y", "inner", "0", "1", "2"], k=rng.choice([0, 0, 1, 1, 2]))
        key, sign = ".".join([rng.choice(tops), *below]), rng.choice(["", "", "+", "++", "~"])
        if sign == "~":
            return f"~{key}" + rng.choice(["", "", "=1", "=5"])
        return f"{sign}{key}={rng.choice(values)}"

    commands = [["~link.x"], ["~items.0"], *([word()] for _ in range(700 * SCALE))]
    assert_applied_alike(CONFIG, commands)


def random_value(rng, depth=0):
    kind = rng.choice(["text", "text", "scalar", "list", "mapping"][: 5 - depth])
    if kind == "text":
        return "".join(rng.choices([*PIECES, "${", "$", "é", "\n"], k=rng.randint(0, 5)))
    if kind == "scalar":
        return rng.choice([None, True, False, 0, -3, 2**70, 1.0, 1e-5, 1e16, float("-inf")])
    items = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    if kind == "list":
        return items
    return {rng.choice(["a", "b.c", "d e", "f:[g]", "h\\", 1, 2.5]): item for item in items}


def test_hydra_reads_back_what_is_written():
    rng = random.Random(SEED)
    values = [*WRITTEN, *(random_value(rng) for _ in range(600 * SCALE))]
    commands = [[f"x={write_value(value)}"] for value in values]
    answers = ask(hydra_applies, {"x": 0}, commands, True)
    assert exact(answers) == exact([{"x": value} for value in values])


@pytest.mark.parametrize("key", ["1", "true", "é", ""])
def test_a_key_that_hydra_cannot_spell_is_not_written(key):
    with pytest.raises(ValueError, match="no way to write"):
        write_value({key: 0})


GROUPS = ["db", "net", "db/engine"]
PACKAGES = ["", "", "", "", "@_global_", "@_here_", "@other", "@_global_.deep.er", "@_group_"]


def random_file(rng, path, entries):
    """The text of a config. Each value tells which file it came from."""
    body = {"from": path, rng.choice("ab"): {rng.choice("xy"): path}}
    if rng.random() < 0.2:
        body[rng.choice("ab")] = rng.choice([None, "???", "${c}", "${c}", "${.c}", [path]])
        body["c"] = {"z": path}
    if entries or rng.random() < 0.1:
        overrides = [entry for entry in entries if "override" in str(entry)]
        if rng.random() < 0.9:
            entries = [entry for entry in entries if entry not in overrides] + overrides
        for _ in range(rng.choices([0, 1, 2], [10, 20, 1])[0]):
            entries.insert(rng.randint(0, len(entries)), "_self_")
        body["defaults"] = entries
    header = rng.choices(["", "# @package _global_\n", "# @package placed\n"], [6, 2, 1])[0]
    return header + yaml.safe_dump(body, sort_keys=False)


def random_entries(rng, groups, most):
    entries = []
    for group in rng.sample(groups, rng.randint(0, most)):
        named = group + rng.choice(PACKAGES)
        option = rng.choice(["one", "two"])
        usual = [{named: option}, f"{group}/{option}{rng.choice(PACKAGES)}"]
        rare = [
            {named: None},
            {named: ["two", "one"]},
            {f"optional {named}": "absent"},
            {f"override {group}": option},
            {named: "${net}"},
            {named: rng.choice(["???", "absent", 1, "one.yaml"])},
        ]
        entries.append(rng.choices(usual + rare, [12, 3, 1, 1, 1, 2, 1, 1])[0])
    return entries


def write_configs(rng, folder):
    lists = {"main": ["base", *random_entries(rng, GROUPS, 2)]}
    lists["base"] = random_entries(rng, GROUPS, 2)
    for option in ("one", "two"):
        lists[f"db/{option}"] = random_entries(rng, ["engine", "/net"], 1)
        lists[f"db/engine/{option}"] = lists[f"net/{option}"] = []
    for name, entries in lists.items():
        path = Path(folder, f"{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(random_file(rng, name, list(entries)))


def test_defaults_lists(tmp_path):
    rng, launches = random.Random(SEED), []
    words = ["db=two", "net=one", "+net=two", "~db", "~net=one", "db/engine=two", "db@other=one"]
    words += ["db=[one,two]", "++db=one", "net=null", "+db@extra=two", "++db.a.x=1"]
    for index in range(40 * SCALE):
        folder = str(tmp_path / str(index))
        write_configs(rng, folder)
        launches += [(folder, []), (folder, [rng.choice(words)])]
    theirs = ask(hydra_composes, launches)
    assert_same(launches, [we_compose(*launch) for launch in launches], theirs)

    for (folder, words), real in zip(launches, theirs, strict=True):
        has_header = Path(folder, "main.yaml").read_text().startswith("# @package placed")
        if real != REFUSED and not (words or has_header):
            assert compose_file(f"{folder}/main.yaml", Loader()).root == real
