"""Which fixes are applied, and which are left to the user."""

import pytest

from moeconf import Environment
from moeconf.checking.hazards import Risk, hazards_of_edits
from moeconf.checking.repair import repair
from moeconf.config.catalog import OWNERS, declared
from moeconf.config.declare import Affects
from moeconf.flags.effects import affected_by
from moeconf.readers.changes import SetKey, SetOverride
from moeconf.readers.reading import ListedVariables
from tests.fixes.formats import FORMATS, checked
from tests.fixes.test_scripts import TP, full

FLAT = "num_layers: 8\nhidden_size: 1024\nnum_attention_heads: 16\n"
NAMED = Environment(versions={"megatron-core": "0.20"})


def reasons(result):
    """Why nothing was applied, or else None."""
    repaired = repair(result)
    if repaired.applied:
        assert repaired.checked.report.ok
        return None
    (withheld,) = repaired.withheld.values()
    return {hazard.risk: hazard.names for hazard in withheld}


@pytest.mark.parametrize(
    ("text", "risk"),
    [
        ("num_moe_experts: 4\nmoe_router_topk: 8\nadd_bias_linear: false", Risk.CHANGES_MODEL),
        ("normalization: RMSNrom", Risk.CHANGES_MODEL),
        ("micro_batch_size: 2\nglobal_batch_size: 24", Risk.CHANGES_BATCH),
        ("seq_length: 4097\nmicro_batch_size: 1\nbf16: true\nfp8: e4m3", Risk.CHANGES_BATCH),
        ("bf16: true\nfp16: true", Risk.CHANGES_PRECISION),
    ],
)
def test_the_model_the_batch_and_the_precision_are_the_users(text, risk):
    env = Environment(8, versions=NAMED.versions)
    assert risk in reasons(checked("job.yaml", FLAT + text, env=env))


@pytest.mark.parametrize(
    ("flags", "risk"),
    [
        ("--train-iters 100 --lr-warmup-iters 2000", Risk.CHANGES_MODEL),
        ("--fp16 --initial-loss-scale 0.5", Risk.CHANGES_PRECISION),
        ("--load-main-params-from-ckpt", Risk.DROPS_STATE),
    ],
)
def test_so_are_flags_without_a_field(flags, risk):
    assert risk in reasons(checked("run.sh", full(f"@ {flags}"), env=NAMED))


@pytest.mark.parametrize(
    ("key", "affected"),
    [
        ("actor_rollout_ref.actor.ppo_mini_batch_size", [Affects.BATCH]),
        ("actor_rollout_ref.ref.log_prob_max_token_len_per_gpu", [Affects.BATCH]),
        ("policy.sequence_packing.enabled", [Affects.BATCH]),
        ("actor_rollout_ref.model.mtp.enable", [Affects.MODEL]),
        ("actor_rollout_ref.rollout.gpu_memory_utilization", []),
        ("policy.dtensor_cfg.enabled", []),
    ],
)
def test_what_a_trainers_own_key_affects(key, affected):
    assert affected_by(key) == affected


def test_every_dtype_is_declared_a_matter_of_precision():
    named = {name for name in OWNERS if name.endswith("_dtype") or name.startswith(("fp8", "fp4"))}
    unmarked = {name for name in named if Affects.PRECISION not in declared(name).affects}
    # The first only has to equal the dtype that the stages send, and nothing reads the second.
    assert unmarked == {"pipeline_dtype", "fp8_interval"}


@pytest.mark.parametrize(
    ("script", "variables"),
    [
        ("T=${SIZE:-3}\n@ --tp $T --seed ${SEED:-1}", ("SIZE",)),
        ("@ --tp 3 --num-attention-heads ${HEADS:-16}", ("HEADS",)),
        ('if [ -n "$SMALL" ]; then T=2; else T=3; fi\n@ --tp $T', ("SMALL",)),
        ("T=${1:-3}\n@ --tp $T", ("argument 1",)),
        ("@ --tp 3 --seed ${SEED:-1} --data-path ${DATA:-/data}", None),
        ('[ -z "$QUIET" ] && echo starting\n@ --tp 3 "$@"', None),
    ],
)
def test_a_variable_counts_only_if_the_fix_rests_on_it(script, variables):
    expected = variables and {Risk.ASSUMED_VARIABLE: variables}
    assert reasons(checked("run.sh", full(script))) == expected


def test_a_variable_that_is_given_as_empty_is_not_assumed():
    env = Environment(variables=ListedVariables(SIZE=""))
    repaired = repair(checked("run.sh", full("T=${SIZE:-3}\n@ --tp $T"), env=env))
    assert repaired.after.startswith("T=${SIZE:-4}\n")


def test_a_variable_of_an_interpolation_counts_too(monkeypatch):
    text = FLAT.replace("16", "${oc.decode:${oc.env:HEADS,16}}") + f"{TP}: 3\n"
    assert reasons(checked("job.yaml", text)) == {Risk.ASSUMED_VARIABLE: ("HEADS",)}
    monkeypatch.setenv("HEADS", "16")
    assert reasons(checked("job.yaml", text)) == {Risk.ASSUMED_VARIABLE: ("HEADS",)}
    assert reasons(checked("job.yaml", text, env=Environment(variables={"HEADS": "16"}))) is None


def test_the_release_counts_only_if_another_would_judge_otherwise():
    assert reasons(checked("job.yaml", f"{FLAT}{TP}: 3\n")) is None
    text = FLAT + (
        "num_moe_experts: 8\nmoe_deepep_num_sms: 20\nmoe_hybridep_num_sms: 16\n"
        "add_bias_linear: false\n"
    )
    assert reasons(checked("job.yaml", text)) == {Risk.ASSUMED_RELEASE: ("0.20",)}
    assert reasons(checked("job.yaml", text, env=NAMED)) is None


def test_a_model_that_was_matched_by_name_counts_only_if_the_fix_rests_on_it():
    launch = "megatron sft --model /models/Qwen3-8B"
    script = f"{launch} --{TP} 3"
    assert reasons(checked("run.sh", script)) == {Risk.ASSUMED_MODEL: ("Qwen3-8B",)}
    assert reasons(checked("run.sh", script, model="Qwen3-8B")) is None
    assert reasons(checked("run.sh", script, models={"/models/*": "Qwen3-8B"})) is None
    assert reasons(checked("run.sh", f"{launch} --recompute_granularity full")) is None


def test_a_job_that_is_too_large_gets_its_fix():
    text = FLAT + "seq_length: 131072\nmicro_batch_size: 1\nvocab_size: 1024\nbf16: true\n"
    result = checked("job.yaml", text, env=Environment(1, "h100", memory_gib=24))
    assert [found.code for found in result.report.errors] == ["MEM501"]
    assert reasons(result) is None


def with_tp_3(name, *settings, **options):
    form = FORMATS[name]
    if not isinstance(form.base, dict):
        form = form._replace(base=[*form.base, *(s for s in settings if isinstance(s, str))])
    keys = [setting for setting in settings if not isinstance(setting, str)]
    job = form.check(form.text()).jobs_with({})[0]
    return form.check(form.text([*job.changes({TP: 3}), *keys]), **options)


@pytest.mark.parametrize(
    ("name", "setting", "named"),
    [
        ("array", "--load ckpt", "--load"),
        ("array", "--load $CKPT", "--load"),
        ("array", "--load ckpt --finetune", None),
        ("array", "--load ckpt --finetune --ckpt-format torch", "--load"),
        ("MODEL_ARGS", SetKey(("MODEL_ARGS", "--load"), "ckpt"), "--load"),
        ("slime", "--load ckpt", "--load"),
        ("verl", "trainer.resume_mode=auto", "trainer.default_local_dir"),
        (
            "verl",
            "trainer.resume_mode=resume_path trainer.resume_from_path=a/global_step_5",
            "trainer.resume_from_path",
        ),
        ("verl", SetOverride("trainer.default_local_dir", "saved"), "trainer.default_local_dir"),
        ("verl", SetOverride("trainer.default_local_dir", "fresh"), None),
        ("verl", "trainer.default_local_dir=saved trainer.resume_mode=disable", None),
        (
            "NeMo-RL",
            SetKey(("checkpointing", "checkpoint_dir"), "saved"),
            "checkpointing.checkpoint_dir",
        ),
        ("NeMo-RL", SetKey(("checkpointing", "checkpoint_dir"), "fresh"), None),
        ("ms-swift", "--mcore_model ckpt --finetune false", "--mcore_model"),
        ("ms-swift", "--mcore_model ckpt", None),
        ("LlamaFactory", SetKey(("resume_from_checkpoint",), "ckpt"), "resume_from_checkpoint"),
        ("LlamaFactory", SetKey(("output_dir",), "saved"), "output_dir"),
        ("Bridge", SetKey(("checkpoint", "load"), "ckpt"), "checkpoint.load"),
        ("Bridge", SetKey(("checkpoint", "pretrained_checkpoint"), "ckpt"), None),
    ],
)
def test_the_layout_of_a_job_that_resumes_stays(tmp_path, monkeypatch, name, setting, named):
    monkeypatch.chdir(tmp_path)
    for step in ("global_step_5", "step_5", "checkpoint-5"):
        (tmp_path / "saved" / step).mkdir(parents=True)
    repaired = repair(with_tp_3(name, setting))
    withheld = {hazard for hazards in repaired.withheld.values() for hazard in hazards}
    if named:
        assert (Risk.UNCOMPARED_CHECKPOINT, (named,)) in withheld
    else:
        assert repaired.checked.report.values[TP] != 3


def test_a_job_that_resumes_gets_the_fixes_that_leave_its_layout():
    script = full("@ --load ckpt --recompute-granularity full")
    assert reasons(checked("run.sh", script)) is None


def test_a_layout_rests_on_every_assumption_that_bears_on_the_job():
    script = full("@ --tp 2 --seq-length ${LENGTH:-512} --data-path ${DATA:-/data} --load ckpt")
    result, edits = checked("run.sh", script), {None: {TP: 4}}
    assert dict(hazards_of_edits(result, edits, result.fixes.patch(edits))) == {
        Risk.UNCOMPARED_CHECKPOINT: ("--load",),
        Risk.ASSUMED_VARIABLE: ("LENGTH",),
        Risk.ASSUMED_RELEASE: ("0.20",),
    }
