"""A damaged or missing row is read rightly or left unknown, and every different table is a job."""

import itertools

import pytest

from tests.logs.helpers import checked, prefixed, row, table
from tests.readers.helpers import codes

EP = "expert_model_parallel_size"


@pytest.fixture
def clean(tmp_path):
    report = checked(tmp_path, table()).report
    assert (report.errors, report.complete, report.values[EP]) == ([], True, 4)
    return report.values


def in_turns(*logs):
    return [line for lines in itertools.zip_longest(*logs) for line in lines if line]


@pytest.mark.parametrize(
    "line",
    [
        "(Actor pid=12) {} [repeated 7x across cluster]",
        "\x1b[36m(Actor pid=12, ip=10.0.0.2)\x1b[0m {}\x1b[32m [repeated 7x across cluster] (Ray "
        "deduplicates logs by default.)\x1b[0m",
        " 3: [default0]:{}",
        "worker-0: {}",
        "2026-01-02T03:04:05.678Z {}",
        "[1,0]<stdout>:{}",
        "INFO some.logger | {}",
    ],
)
def test_what_launchers_add_changes_nothing(line, tmp_path, clean):
    report = checked(tmp_path, map(line.format, table())).report
    assert (report.values, report.complete) == (clean, True)


@pytest.mark.parametrize(
    ("name", "text", "field"),
    [
        (EP, "4[rank3]: starting", EP),
        (EP, "43: starting", EP),
        (EP, "", EP),
        ("hidden_size", "10\n24", "hidden_size"),
        ("swiglu", "True[rank3]: starting", "gated_linear_unit"),
        ("swiglu", "Tr", "gated_linear_unit"),
        ("bf16", "TrueNCCL version 2.27", "bf16"),
        ("moe_token_dispatcher_type", "alltoallstarting", "moe_token_dispatcher_type"),
        ("moe_token_dispatcher_type", "allto", "moe_token_dispatcher_type"),
        ("recompute_modules", "['mlp', 'mo> loading", "recompute_modules"),
        ("pipeline_model_parallel_layout", "None> loading", "pipeline_model_parallel_layout"),
        ("num_experts", "8 loading data", "num_moe_experts"),
    ],
)
def test_a_damaged_row_is_unknown(name, text, field, tmp_path):
    report = checked(tmp_path, table(**{name: text})).report
    assert (report.errors, field in report.values) == ([], False)
    assert report.missing[f"the damaged or missing row {name}"] == "--set"


@pytest.mark.parametrize(
    "name",
    [EP, "swiglu", "bf16", "num_experts", "num_layers", "group_query_attention", "seq_length"],
)
def test_a_missing_row_is_unknown(name, tmp_path, clean):
    report = checked(tmp_path, table(without=[name])).report
    assert report.errors == []
    assert f"the damaged or missing row {name}" in report.missing
    assert report.values.items() < clean.items()


def test_an_override_settles_a_row(tmp_path, clean):
    report = checked(tmp_path, table(without=[EP]), overrides={EP: 4}).report
    assert (report.values, report.complete) == (clean, True)


def test_a_row_on_which_no_setting_depends_may_be_lost(tmp_path):
    assert checked(tmp_path, table(without=["log_interval"], eval_iters="1>")).report.complete


def test_a_row_behind_another_ranks_text_is_read(tmp_path, clean):
    lines = [f"> loading{line}" if f" {EP} " in line else line for line in table()]
    assert checked(tmp_path, lines).report.values == clean


def test_other_dotted_lines_are_no_rows(tmp_path, clean):
    others = ["setting up the optimizer ... done", "async_io ......... [NO]"]
    result = checked(tmp_path, [*others, *table(), *others, "  world_size ......... 2"])
    assert (len(result.jobs), result.report.values) == (1, clean)


def test_a_log_that_stops_within_a_row(tmp_path):
    text = "\n".join(table()).partition(row("seq_length", 2048))[0] + row("seq_length", 20)
    report = checked(tmp_path, text.encode()).report
    assert (report.errors, report.complete, "seq_length" in report.values) == ([], False, False)


def test_every_different_table_is_a_job(tmp_path):
    first = table(**{EP: 3, "world_size": 6, "global_batch_size": 6})
    result = checked(tmp_path, [*first, *table(), *table()])
    assert [job.name for job in result.jobs] == [
        "table at line 1",
        f"table at line {len(first) + 1}",
    ]
    (found,) = result.report.errors
    assert (found.code, found.job) == ("MOE503", "table at line 1")
    assert found.location.line < len(first)


def test_tables_without_headings_or_with_a_writer_each(tmp_path):
    bad, good = table(num_experts=6), table()
    by_two = in_turns(prefixed("(A pid=1) ", good), prefixed("(B pid=2) ", bad))
    for lines in bad[1:-1] + good[1:-1], good[:400] + bad, by_two:
        result = checked(tmp_path, lines)
        assert (len(result.jobs), codes(result.report.errors)) == (2, ["MOE503"])


@pytest.mark.parametrize("prefix", ["", "[rank{}]: "])
@pytest.mark.parametrize("join", [in_turns, itertools.chain])
def test_copies_are_one_job_and_mend_each_other(prefix, join, tmp_path, clean):
    copies = [table(rank=0, **{EP: "4> loading"}), table(rank=1), table(rank=2, without=["bf16"])]
    result = checked(tmp_path, join(*(prefixed(prefix.format(i), c) for i, c in enumerate(copies))))
    assert (len(result.jobs), result.report.values, result.report.complete) == (1, clean, True)


def test_a_restart_does_not_lend_its_rows(tmp_path):
    result = checked(tmp_path, table() + table(without=[EP]))
    assert (len(result.jobs), result.report.complete) == (2, False)


def test_rows_of_two_jobs_that_cannot_be_told_apart_are_unknown(tmp_path):
    report = checked(tmp_path, in_turns(table(), table(num_experts=6, **{EP: 2}))).report
    assert (report.errors, report.complete, EP in report.values) == ([], False, False)


def test_a_row_that_the_logs_release_lacks_is_not_missing(tmp_path):
    assert checked(tmp_path, table("0.17"), versions={"megatron-core": "0.20"}).report.complete


def test_the_vocabulary_that_is_printed_after_the_table(tmp_path):
    padded = " > padded vocab (size: 31990) with 138 dummy tokens (new size: 32128)"
    result = checked(tmp_path, [*table(padded_vocab_size=None), padded], device="h100")
    assert (result.report.values["vocab_size"], result.report.complete) == (32128, True)


def test_more_ranks_at_once_than_are_followed(tmp_path, clean):
    result = checked(tmp_path, [f"[rank{i}]: {line}" for line in table() for i in range(34)])
    assert (len(result.jobs), result.report.values, result.report.complete) == (1, clean, True)


def test_too_many_jobs_make_the_check_partial(tmp_path):
    rows = ["num_layers", "hidden_size", "num_attention_heads"]
    result = checked(tmp_path, [row(name, 16 * i) for i in range(1, 41) for name in rows])
    assert "the log's other jobs" in result.report.missing


@pytest.mark.parametrize(("minor", "code"), [("0.18", "ATT012"), ("0.20", "ATT001")])
def test_a_table_is_judged_by_the_rule_of_its_own_release(minor, code, tmp_path):
    lines = table(minor, group_query_attention=True, num_query_groups=3)
    assert codes(checked(tmp_path, lines).report.errors) == [code]
