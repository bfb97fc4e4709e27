import pytest

from moeconf import ConfigError, Environment, plan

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
