"""Whatever the values, the outcome is a report or a ConfigError."""

import random

import numpy as np
import pytest
import torch

import moeconf
from moeconf import ConfigError, Environment, validate
from moeconf.config.catalog import OWNERS
from tests.config.corpus import CASES, FIELDS

CLASSES = [
    moeconf.ModelParallelConfig,
    moeconf.TransformerConfig,
    moeconf.MLATransformerConfig,
    moeconf.MoEConfig,
]
TARGETS = [
    None,
    Environment(gpus=8, device="h100", variables={}),
    Environment(gpus=7, device="npu", versions={"transformer_engine": None, "torch": "2.0"}),
]
LOOP = []
LOOP.append(LOOP)
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 7, 2**62, 10**5000, 0.5, 1e308, 5e-324, float("nan")),
    *(
        "",
        " ",
        "bogus",
        "1e999",
        "1e-3",
        "\uff18",
        "false",
        "[",
        "[1]*8",
        "(t|)*3",
        "full,",
        "\x00\n",
    ),
    *([], [[]], [None], [0] * 8, [2**62], [10**5000], ["a", 1], [[["x"]]], (1, 2), {1}, LOOP),
    *({}, {"std": -1}, {1: 2}, {"num_streams": 2}, {"a": LOOP}, b"bytes", 1j, ..., object(), len),
    *(int, range(3), torch.float64, torch.zeros(2), np.zeros((2, 2)), np.float32("inf")),
]
CHOICES = {field["name"]: field["allowed"] for field in FIELDS if "allowed" in field}


def random_config(rng):
    config = dict(rng.choice(CASES)["config"])
    for _ in range(rng.randint(1, 4)):
        name = rng.choice([*config] if rng.random() < 0.5 else [*OWNERS, "typo", ""])
        config[name] = rng.choice(rng.choice([ODD_VALUES, CHOICES.get(name, ODD_VALUES[:14])]))
    return config


@pytest.mark.filterwarnings("ignore::moeconf.ConfigWarning")
@pytest.mark.parametrize("seed", range(4))
def test_random_and_ill_typed_values(seed):
    rng = random.Random(seed)
    verdicts = set()
    for _ in range(200):
        config, cls = random_config(rng), rng.choices(CLASSES, weights=[1, 4, 4, 4])[0]
        try:
            built = cls(**config)
        except ConfigError as error:
            built, refusal = None, error
        report = validate(config, cls=rng.choice([cls, None]), env=rng.choice(TARGETS))
        verdicts.add(built is not None)
        if built is None:
            assert refusal.diagnostics
            assert all(found.code in str(refusal) for found in refusal.diagnostics)
        else:
            assert built.to_dict().keys() >= config.keys()
        assert (report.config is not None) == report.ok
        assert all(found.message and found.hint for found in report.diagnostics)
    assert verdicts == {True, False}


def test_every_field_takes_or_refuses_every_odd_value():
    """All fields at once, so that each pair of field and value is met."""
    for value in ODD_VALUES:
        with pytest.raises(ConfigError):
            moeconf.MoEConfig(**dict.fromkeys(OWNERS, value))


def test_keys_that_are_not_text():
    report = validate({1: 2, None: 3, (1, 2): 4, 10**5000: 5, **CASES[-1]["config"]})
    assert not report.ok
