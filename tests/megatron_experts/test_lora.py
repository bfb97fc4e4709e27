"""The adapters of Megatron Bridge and of ms-swift in the kernels, against their own forward."""

import functools
import importlib.util

import pytest
import torch

from tests.megatron_experts import adapted
from tests.megatron_experts.with_transformer_engine import in_new_process

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    @functools.cache
    def run(package):
        folder = tmp_path_factory.mktemp("world")
        in_new_process(adapted.run_all, package, folder)
        return torch.load(folder / "report")

    return run


@pytest.mark.parametrize(
    ("package", "scenario"),
    [(package, name) for package, names in adapted.SCENARIOS.items() for name in names],
)
def test_adapters(package, scenario, report_of):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package.replace('.', '-').replace('_', '-')}")
    if failure := report_of(package)[scenario]:
        pytest.fail(failure, pytrace=False)
