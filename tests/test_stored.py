"""What users stored with an earlier release still opens, and new pickles have public names only.

Each folder in tests/released/ was written by that release. Do not regenerate one to pass a test.
"""

import importlib
import io
import pickle
import subprocess
import sys

import pytest
import torch
import yaml

import moeconf
from tests.released import layers, objects
from tests.released.interface import HERE, PACKAGES

pytestmark = pytest.mark.filterwarnings("ignore::moeconf.ConfigWarning")
RELEASES = ("0.1.0", "0.2.0")
NEEDS_INTERPRETER = pytest.mark.skipif(
    torch.cuda.is_available(), reason="it was stored on a CPU, for Triton's interpreter"
)
PICKLED = [
    *layers.VARIANTS,
    "own_activation",
    pytest.param("triton", marks=[pytest.mark.triton, NEEDS_INTERPRETER]),
]


@pytest.fixture(params=RELEASES)
def folder(request):
    return HERE / request.param


def stored_objects(folder):
    return pickle.loads((folder / "objects.pickle").read_bytes())


def stored_layers(folder):
    return torch.load(folder / "layers.pt", weights_only=False)


@pytest.mark.parametrize("name", ["written.yaml", "resolved.yaml", "resolved.json"])
def test_a_config_file_gives_the_values_that_it_gave(folder, name):
    resolved = yaml.safe_load((folder / "configs/resolved.yaml").read_text())
    values = moeconf.load(folder / "configs" / name).to_dict()
    assert {field: values[field] for field in resolved} == resolved


def test_a_config_that_ignores_a_retired_code_opens_with_a_warning():
    with pytest.warns(moeconf.ConfigWarning, match="CTX012"):
        moeconf.load(objects.MOE | {"ignored_rules": ["CTX012"]})


@pytest.mark.parametrize("variant", layers.VARIANTS)
@pytest.mark.parametrize("form", ["state_dict", "megatron_state_dict"])
def test_weights_load_strictly_and_give_the_same_output(folder, variant, form):
    saved = torch.load(folder / "state_dicts.pt", weights_only=True)[variant]
    layer = layers.build(saved["config"])
    getattr(layer, f"load_{form}")(saved[form])  # both refuse a missing or an extra key
    torch.testing.assert_close(getattr(layer, form)(), saved[form], rtol=0, atol=0)
    torch.testing.assert_close(layer(saved["x"], input_ids=saved["input_ids"]), saved["y"])


def test_a_pickled_config_equals_a_new_one_and_can_be_edited(folder):
    stored = stored_objects(folder)
    for name, new in objects.configs().items():
        config = stored[name]
        if name != "from flags":  # readers have come to fill in more fields
            assert config == new
        assert type(new)(**config.to_dict()) == config
        config.megatron_version = "0.20"
        edited = config.with_overrides(deterministic_mode=True)
        assert (edited.megatron_version, edited.deterministic_mode) == ("0.20", True)


def test_a_pickled_config_keeps_its_target(folder):
    for config in stored_objects(folder)["for a target"], objects.configs()["for a target"]:
        with pytest.raises(moeconf.ConfigError, match="PAR50"):
            pickle.loads(pickle.dumps(config)).with_overrides(
                num_moe_experts=6, expert_model_parallel_size=3
            )


def test_pickled_findings_open(folder):
    stored = stored_objects(folder)
    found, report = stored["Diagnostic"], stored["Report"]
    assert stored["Environment"] == objects.ENV
    assert str(found).startswith("model.yaml:3:1: error CFG003")
    assert "CFG003" in repr(found)  # this reads every field
    assert stored["ConfigError"].diagnostics == [found] == [stored["ConfigWarning"].diagnostic]
    assert report.ok
    assert report.complete
    assert report.config == stored["for a target"]


@pytest.mark.parametrize("variant", PICKLED)
def test_a_pickled_layer_still_trains(folder, variant):
    saved = stored_layers(folder)[variant]
    layer = saved["layer"].to("cpu")
    y = layer(saved["x"], input_ids=saved["input_ids"])
    torch.testing.assert_close(y, saved["y"])
    y.sum().backward()
    assert layer.statistics().tokens_per_expert.sum() == 2 * saved["input_ids"].numel()
    layer.finish_step()
    assert layer.statistics().tokens_per_expert.sum() == 0
    rebuilt = layers.build(layer.config.to_dict())
    rebuilt.load_state_dict(layer.state_dict())
    assert layer.share == rebuilt.share


@pytest.mark.triton
@NEEDS_INTERPRETER
def test_a_layer_that_was_pickled_with_quantized_weights_quantizes_them_again():
    saved = stored_layers(HERE / "0.2.0")["cached_fp8"]
    torch.testing.assert_close(saved["layer"](saved["x"]), saved["y"])


def test_pickles_open_in_a_process_that_has_not_imported_moeconf(folder):
    program = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    command = [sys.executable, "-c", program, folder / "objects.pickle"]
    subprocess.run(command, check=True, cwd=HERE.parents[1])


def private_names(value):
    """What a pickle of `value` names that none of the public packages exports."""
    found = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            public = module in PACKAGES and name in importlib.import_module(module).__all__
            if module.startswith("moeconf") and not public:
                found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watcher(io.BytesIO(pickle.dumps(value))).load()
    return found


def test_a_new_pickle_has_only_public_names():
    values = [objects.configs(), objects.others()]
    for variant in (layers.VARIANTS | {"own": layers.PICKLED_ONLY["own_activation"]}).values():
        layer = layers.build(layers.BASE | variant)
        x, input_ids = torch.randn(6, 2, 16), torch.randint(10, (2, 6))
        with torch.no_grad():
            values += [layer, layer.router(x, None, input_ids), layer.statistics()]
    assert private_names(values) == set()


def test_an_old_pickle_is_saved_again_with_public_names(folder):
    assert private_names([stored_objects(folder), stored_layers(folder)]) == set()
