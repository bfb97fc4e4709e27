import pytest

from moeconf import ConfigError, Environment, plan

MODEL = {"num_layers": 4, "hidden_size": 256, "num_attention_heads": 4}


def test_a_job_without_a_sequence_length_cannot_be_planned():
    with pytest.raises(ConfigError, match="seq_length") as raised:
        plan(MODEL, Environment(gpus=8, device="h100"))
    assert [found.code for found in raised.value.diagnostics] == ["PLN001"]
