"""The declarations of the fields."""

import dataclasses

import pytest

import moeconf
from moeconf import MLATransformerConfig, MoEConfig, validate
from moeconf.config.catalog import JOB_SETTINGS, catalog_of, declared, off_values
from moeconf.config.derive import DERIVED
from moeconf.config.typecheck import Mismatch
from moeconf.devices import DEVICE_TYPES
from tests.config.corpus import BASE, FIELDS

EXTENSIONS = JOB_SETTINGS | {
    "seq_length",
    "micro_batch_size",
    "global_batch_size",
    "vocab_size",
    "share_embeddings_and_output_weights",
    "moe_backend",
    "ignored_rules",
    "megatron_version",
}
MAY_BE_NEGATIVE = {
    "glu_linear_offset",
    "inference_sampling_seed",
    "moe_expert_capacity_factor",
    "moe_paged_stash_buffer_size_factor_cpu",
    "moe_paged_stash_buffer_size_factor_cuda",
    "moe_router_force_biased",
}
CLASSES = ["ModelParallelConfig", "TransformerConfig", "MLATransformerConfig"]


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_has_megatrons_fields_and_defaults(name):
    inherited = CLASSES[: CLASSES.index(name) + 1]
    default = "mla_default" if name == "MLATransformerConfig" else "default"
    theirs = {f["name"]: f.get(default, f["default"]) for f in FIELDS if f["class"] in inherited}
    if name == "TransformerConfig":
        theirs |= {"rotary_base": 10000, "rotary_percent": 1.0}
    ours = catalog_of(getattr(moeconf, name), "0.20").fields
    assert {key: field.default for key, field in ours.items() if not field.extension} == theirs


def test_moe_config_has_every_field_and_the_extensions():
    names = {field.name for field in dataclasses.fields(MoEConfig)}
    assert names >= DERIVED
    names -= off_values("0.20").keys()
    assert len(FIELDS) == 378
    assert names == {field["name"] for field in FIELDS} | EXTENSIONS


def test_every_field_is_documented_and_its_default_fits_its_type():
    for field in catalog_of(MLATransformerConfig).fields.values():
        assert field.doc.endswith("."), field.name
        if not field.required:
            assert field.shape.check(field.default) == field.default, field.name


def test_declared_choices_and_nulls_are_accepted():
    for field in FIELDS:
        for value in [*field.get("allowed", []), *[None] * ("None" in field["type"])]:
            assert declared(field["name"]).shape.check(value) == value


def test_the_backend_can_be_chosen_for_every_type_of_device():
    by_device = dict.fromkeys(DEVICE_TYPES, "torch")
    assert declared("moe_backend").check(by_device) == by_device


def test_an_unknown_choice_is_one_schema_error():
    for name in (field["name"] for field in FIELDS if "allowed" in field):
        errors = validate(BASE | {name: "bogus"}).errors
        assert [(found.origin, found.fields) for found in errors] == [("schema", (name,))]


def test_only_signed_fields_take_minus_one():
    def takes(name):
        try:
            declared(name).shape.check(-1)
        except Mismatch:
            return False
        return True

    opaque = {"quant_recipe", "_cpu_offloading_context"}
    assert {field["name"] for field in FIELDS if takes(field["name"])} == MAY_BE_NEGATIVE | opaque
