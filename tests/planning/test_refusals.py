import pytest

from moeconf import ConfigError, Environment, plan
from tests.readers.helpers import QWEN3_MOE

MODEL = {"num_layers": 4, "hidden_size": 256, "num_attention_heads": 4}


def test_a_job_without_a_sequence_length_cannot_be_planned():
    with pytest.raises(ConfigError, match="seq_length") as raised:
        plan(MODEL, Environment(gpus=8, device="h100"))
    assert [found.code for found in raised.value.diagnostics] == ["PLN001"]


@pytest.mark.parametrize(
    ("stated", "hint"),
    [
        (MODEL | {"seq_length": 8, "global_batch_size": 8}, "Give --set vocab_size=N."),
        (MODEL | {"vocab_size": 8}, "Give --set seq_length=N --set global_batch_size=N."),
    ],
)
def test_the_hint_names_the_options_that_are_missing(stated, hint):
    with pytest.raises(ConfigError) as raised:
        plan(stated, Environment(8, "h100"))
    assert raised.value.diagnostics[0].hint == hint


@pytest.mark.parametrize(("release", "sizes"), [("0.18", {2}), ("0.19", {1})])
def test_no_layout_is_offered_in_which_the_release_trains_wrongly(release, sizes):
    """Up to 0.18, EP 1 needs an ETP that equals TP."""
    kept = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 1}
    job = kept | {"sequence_parallel": True, "seq_length": 2048, "global_batch_size": 8}
    env = Environment(2, "h100", {"megatron-core": release})
    layouts = plan(QWEN3_MOE, env, job, keep=kept, top=20)["layouts"]
    assert {each["overrides"]["expert_tensor_parallel_size"] for each in layouts} == sizes
