"""Which kernel family runs, why, and who is told. Meta tensors stand for a GPU's."""

import types
import warnings

import pytest
import torch

triton = pytest.importorskip("triton")

from moeconf_kernels import Activation  # noqa: E402
from moeconf_kernels.fused import families, hardware, hopper, probe, scattered  # noqa: E402
from moeconf_kernels.fused.portable import launch as portable  # noqa: E402
from tests.fused.ahead_of_time import GPUS  # noqa: E402
from tests.fused.problems import make_problem  # noqa: E402

pytestmark = pytest.mark.triton
HOPPER = object()


def weight(columns=256, depth=128, dtype=torch.bfloat16):
    return torch.empty(4, columns, depth, dtype=dtype, device="meta")


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.delenv("MOECONF_KERNELS", raising=False)
    caches = families._on_this_triton, families._warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """A GPU and a Triton release, whose Hopper kernels are a stand-in."""

    def pretend(generation=90, release="3.9.0"):
        monkeypatch.setattr(families, "INTERPRETED", False)
        monkeypatch.setattr(hardware, "gpu_of", lambda _: GPUS[generation])
        monkeypatch.setattr(triton, "__version__", release)
        monkeypatch.setattr(families, "_module", {"hopper": hopper, "hopper.launch": HOPPER}.get)

    return pretend


def warnings_of(*arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert families.family_for(*arguments) is families.family_for(*arguments) is portable
    return [str(each.message) for each in caught]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("release", ["3.6.0", "3.7.1", "3.8.0", "3.9.0+git1a2b3c"])
def test_a_tested_release_gets_the_hopper_kernels_unchecked(pretend, monkeypatch, release):
    pretend(release=release)
    monkeypatch.setattr(families, "require_agreement", lambda *_: pytest.fail("it was checked"))
    assert families.family_for(weight().mT, Activation()) is HOPPER


def test_an_untested_release_gets_them_after_one_check(pretend, monkeypatch):
    pretend(release="3.10.0")
    checks = []
    monkeypatch.setattr(families, "require_agreement", lambda *pair: checks.append(pair))
    for choice in families.choose(weight()), families.choose(weight(64)):
        assert choice.name == "hopper"
        assert "Triton 3.10.0 is untested" in choice.reason
    assert checks == [(HOPPER, portable)]


def test_a_failed_check_falls_back_and_warns_once_with_the_cause(pretend, monkeypatch):
    def fail(*_):
        raise RuntimeError("at 12:4") from AttributeError("no async_load")

    pretend(release="4.0.0")
    monkeypatch.setattr(families, "require_agreement", fail)
    (message,) = warnings_of(weight())
    assert "Triton 4.0.0 (AttributeError: no async_load)" in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((weight(depth=200),), "multiples of 64 for the Hopper kernels, not 200"),
        ((weight(192), Activation()), "not 96"),
        ((weight(depth=256)[..., ::2],), "TMA needs contiguous rows or columns"),
        ((weight(depth=129)[..., 1:],), "multiples of 16 bytes"),
    ],
)
def test_weights_that_a_hopper_cannot_take_warn_once(pretend, arguments, cause):
    pretend()
    (message,) = warnings_of(*arguments)
    assert cause in message


def test_experts_that_lie_too_far_apart_are_named_as_the_cause(pretend):
    def apart(distance):
        first = weight()[0]
        return scattered.Scattered(first, *scattered._locate((0, distance), first)[1:])

    pretend()
    assert families.family_for(apart(2**39 + 512)) is HOPPER
    (message,) = warnings_of(apart(2**40 + 512))
    assert "too far apart" in message


@pytest.mark.parametrize("generation", [80, 89, 100])
def test_other_gpus_get_the_portable_kernels_quietly(pretend, generation):
    pretend(generation)
    assert warnings_of(weight(depth=200)) == []


def test_the_variable_forces_the_portable_kernels_quietly(pretend, monkeypatch):
    pretend()
    monkeypatch.setenv("MOECONF_KERNELS", "portable")
    assert warnings_of(weight()) == warnings_of(weight(depth=200)) == []
    assert "MOECONF_KERNELS=portable" in families.choose(weight()).reason


def test_a_misspelt_family_is_refused(device, monkeypatch):
    monkeypatch.setenv("MOECONF_KERNELS", "portabel")
    with pytest.raises(ValueError, match="must be 'auto' or 'portable', not 'portabel'"):
        make_problem(device).forward()


def test_the_check_passes_a_right_family_and_catches_a_wrong_one(device, monkeypatch):
    def wgrad(by_token, by_row, routing, out, accumulate):
        portable.wgrad(by_token, by_row, routing, out, accumulate)
        out[-1, -8:] = 0

    for name, size in ("_TOKENS", 20), ("_HIDDEN", 32), ("_INTERMEDIATE", 16):
        monkeypatch.setattr(probe, name, size)
    state = torch.get_rng_state()
    probe.require_agreement(portable, portable, device.type)
    assert torch.equal(torch.get_rng_state(), state)
    wrong = types.SimpleNamespace(**vars(portable) | {"wgrad": wgrad})
    with pytest.raises(ArithmeticError, match="came out with an error"):
        probe.require_agreement(wrong, portable, device.type)


@pytest.mark.gpu
def test_the_real_hopper_kernels_pass_the_check(device, monkeypatch):
    if hardware.gpu_of(device).capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(families, "TESTED_RELEASES", ())
    choice = families.choose(weight())
    assert (choice.name, "untested" in choice.reason) == ("hopper", True), choice.reason
