"""Megatron fails on the bad examples of our own rules, and its tracebacks lead back to them."""

import dataclasses
import re
import shlex
import traceback
from pathlib import Path

import pytest

from moeconf.checking.messages import MESSAGES, is_about_loading
from moeconf.rules import all_rules
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from moeconf.rules.declare import EXAMPLE_BASE
from tests.logs.helpers import TORCHRUN, checked, prefixed, row
from tests.readers.helpers import codes

MEGATRONS = [message for message in MESSAGES if message.library == "Megatron"]
NEED_MORE_THAN_START_UP = {"MOE505", "SEQ501", "DSP502", "DSP506", "PAR504", "OPT501"}
"""Their examples fail in a step, or in modules that need a GPU or another library."""
LIKELIEST = {message.codes.split()[0] for message in MEGATRONS}
STARTED = sorted(code for code in LIKELIEST - NEED_MORE_THAN_START_UP if not is_about_loading(code))
SCHEDULE = "--lr 1e-4 --train-iters 100 --eval-interval 10"


@pytest.fixture(scope="module")
def installed(megatron):
    import megatron.core

    from moeconf.config.versions import minor_of

    if minor_of(megatron.core.__version__) != "0.20":
        pytest.skip("the messages are those of Megatron 0.20")
    return Path(megatron.core.__file__).parents[1]


def target_of(rule):
    from tests.readers.oracle import TARGET

    env = dict(rule.env or {})
    for name in ("versions", "variables"):
        env[name] = getattr(TARGET, name) | env.get(name, {})
    return dataclasses.replace(TARGET, **env)


def start_with_flags(flags, env, printed):
    from packaging.version import Version

    from tests.readers import oracle, startup

    schedule = "" if "--train-samples" in flags else SCHEDULE
    _, args, config = oracle.parsed_by_megatron(shlex.split(f"{schedule} {flags}"), env)
    printed += [row(name, value) for name, value in sorted(vars(args).items())]
    with oracle._pretend(env):
        startup._start(args, config, Version(env.versions["torch"]))


def start_with_fields(values, env):
    import torch
    from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator
    from megatron.core.transformer import transformer_config as configs

    from tests.launch.megatron_job import JOB_KEYS, build_chunks, rank_of_job
    from tests.readers import oracle

    fields = {name: value for name, value in values.items() if name not in JOB_KEYS}
    for name in fields.keys() & {"params_dtype", "pipeline_dtype"}:
        fields[name] = getattr(torch, fields[name])
    if "activation_func" in fields:
        fields["activation_func"] = getattr(torch.nn.functional, fields["activation_func"])
    is_latent = fields.get("multi_latent_attention")
    cls = configs.MLATransformerConfig if is_latent else configs.TransformerConfig
    with oracle._pretend(env):
        config = cls(use_cpu_initialization=True, perform_initialization=False, **fields)
    with rank_of_job(config, env.gpus) as state:
        if "global_batch_size" in values:
            sizes = values["global_batch_size"], values["micro_batch_size"]
            ConstantNumMicroBatchesCalculator(
                *sizes, state.get_data_parallel_world_size(), False, 0
            )
        build_chunks(config, {"vocab_size": 128} | values, state)


def log_of(start, *arguments, printed=()):
    with pytest.raises((AssertionError, ValueError, RuntimeError)) as raised:
        start(*arguments)
    lines = "".join(traceback.format_exception(raised.value)).splitlines()
    return [*printed, *prefixed("[rank3]: ", lines), *TORCHRUN]


@pytest.mark.parametrize("code", STARTED)
def test_a_real_failure_gets_its_rule(code, installed, tmp_path):
    rule, printed = all_rules()[code], []
    if isinstance(rule.bad, str):
        flags = f"{EXAMPLE_FLAGS} {rule.bad}"
        log = log_of(start_with_flags, flags, target_of(rule), printed, printed=printed)
    else:
        values = {k: v for k, v in (EXAMPLE_BASE | rule.bad).items() if v is not ...}
        log = log_of(start_with_fields, values, target_of(rule))
    assert codes(checked(tmp_path, log).report.errors)[:2] == ["LOG001", code]


def test_a_real_table_and_its_failure(installed, tmp_path):
    from tests.readers.oracle import TARGET

    flags, printed = (
        f"{EXAMPLE_FLAGS} --num-experts 16 --expert-model-parallel-size 16 --disable-bias-linear",
        [],
    )
    report = checked(
        tmp_path, log_of(start_with_flags, flags, TARGET, printed, printed=printed)
    ).report
    failure, cause = report.errors[:2]
    assert (failure.hint, cause.fix, report.complete) == (
        "PAR502 explains it.",
        {"expert_model_parallel_size": 8},
        True,
    )


def test_every_fragment_is_in_megatrons_source(installed):
    paths = [path for part in ("core", "training") for path in (installed / part).rglob("*.py")]
    source = "".join(path.read_text() for path in paths)
    joined = re.sub(r"""["']\s*\n\s*f?["']""", "", source)  # strings that go on in the next line
    assert [each.fragment for each in MEGATRONS if each.fragment not in joined] == []
    assert all(f"def {each.raised_in}(" in source for each in MEGATRONS if each.raised_in)


def test_every_message_names_rules_of_errors():
    named = {code for message in MESSAGES for code in message.codes.split()}
    warnings = {code for code in named if all_rules()[code].severity != "error"}
    assert warnings == {"CKP062"}  # a run that is over fails only with some data loaders
