import importlib.util
import os
import sys
import typing
import warnings

import pytest
import torch
import typing_extensions

from tests.prerequisites import missing

# Triton reads this as each kernel is defined, so it must be set before any test imports one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")


@pytest.fixture(scope="session")
def device():
    """Where the kernels run: the GPU, or the CPU under Triton's interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def megatron():
    """The real `megatron.core`, which `make test` unpacks."""
    if not hasattr(typing, "override"):  # it declares Python 3.12, and needs only this from it
        typing.override = typing_extensions.override
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return importlib.import_module("megatron.core")
        except ModuleNotFoundError as error:
            missing(f"needs megatron-core, which `make test` unpacks: {error}")


@pytest.fixture(autouse=True)
def no_loss_scale_of_an_earlier_test():
    """Megatron keeps it for the process, and a schedule cannot replace one of another shape."""
    if moe_utils := sys.modules.get("megatron.core.transformer.moe.moe_utils"):
        moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = None
