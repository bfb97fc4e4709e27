"""A replayed pass launches what the pass itself does. No kernel runs here.

On a GPU, `Problem.check` compares the results of the two bit for bit.
"""

import itertools
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils.weak import WeakIdKeyDictionary

from moeconf_kernels import fused_experts
from moeconf_kernels.lora import FlatLoRA
from tests.fused.problems import FACTORS, make_problem, with_adapters, with_packed

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for the GPU"),
]
CPU, BF16 = torch.device("cpu"), torch.bfloat16


class Driver:
    """It lists the launches, with a number and a size for each piece of memory that they get."""

    def __init__(self):
        self.storages, self.launcher_calls = {}, 0
        self.restart()

    def restart(self):
        self.launches, self.peak = [], 0
        self.names, self.count = WeakIdKeyDictionary(), itertools.count()

    def get(self, key):
        self.launcher_calls += 1
        return SimpleNamespace(launch=lambda grid, _, values: self.note(key, grid, values))

    def note(self, key, grid, values):
        self.launches.append((key, grid, [*map(self.describe, values)]))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.names))

    def describe(self, value):
        if isinstance(value, tuple):
            return id(value.view), self.describe(value.tensor.data_ptr())
        if value not in self.storages:
            return value
        storage = self.storages[value]()
        assert storage is not None, "it has been freed"
        if storage not in self.names:
            self.names[storage] = next(self.count)
        return self.names[storage], storage.nbytes(), value - storage.data_ptr()

    def watch(self, step):
        """What the step launches and returns, its peak memory, and whether launchers ran."""
        self.restart()
        calls, results = self.launcher_calls, step()
        layouts = [(self.describe(t.data_ptr()), t.shape, t.stride(), t.dtype) for t in results]
        work = self.launches, layouts
        return SimpleNamespace(work=work, peak=self.peak, replayed=calls == self.launcher_calls)


@pytest.fixture
def driver(monkeypatch):
    from moeconf_kernels.fused import hardware, launching, replay

    def noting_storage(tensor):
        driver.storages[data_ptr(tensor)] = weakref.ref(tensor.untyped_storage())
        return data_ptr(tensor)

    driver, data_ptr = Driver(), torch.Tensor.data_ptr
    monkeypatch.setattr(torch.Tensor, "data_ptr", noting_storage)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu((9, 0), 227 * 1024, 132))
    monkeypatch.setattr(launching, "_MAY_BYPASS", True)
    monkeypatch.setattr(launching, "_shortcuts", driver)
    monkeypatch.setattr(replay, "_runs", Counter())
    monkeypatch.setattr(replay, "_recordings", {})
    monkeypatch.setattr(replay, "PLAIN_RUNS", 1)
    return driver


def layer(**changes):
    sizes = {"tokens": 300, "hidden": 128, "width": 128, "experts": 3, "dtype": BF16}
    return make_problem(CPU, **sizes | changes)


def step_of(problem, **options):
    return lambda: problem.run(lambda **named: fused_experts(**named, **options)).values()


def flat_step(transposed):
    problem = layer()
    a, b = (torch.empty(shape, requires_grad=True) for shape in ((12, 128), (128, 12)))
    lora = FlatLoRA(*((b, a) if transposed else (a, b)), 2.0, 3, transposed)
    y = fused_experts(**problem.arguments(), lora2=lora)
    return y, *torch.autograd.grad(y, (a, b), problem.grad_y)


@torch.inference_mode()
def inference():
    return [with_adapters(layer()).forward()]


STEPS = {
    "plain": lambda: step_of(layer())(),
    "few rows": lambda: step_of(layer(tokens=5, transposed=True))(),
    "fp8": lambda: step_of(layer(), fp8="blockwise")(),
    "adapters": lambda: step_of(with_adapters(layer(), ranks=(4, 40)))(),
    "own factors": lambda: step_of(with_adapters(layer(), (16, 16), FACTORS, "dense", None))(),
    "packed": lambda: step_of(with_packed(with_adapters(layer()), "nf4", "fp8"))(),
    "flat": lambda: flat_step(transposed=False),
    "flat, transposed": lambda: flat_step(transposed=True),
    "inference": inference,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_replay_does_the_same_with_other_tensors_in_no_more_memory(driver, name):
    plain, recorded, replayed = (driver.watch(STEPS[name]) for _ in range(3))
    assert [each.replayed for each in (plain, recorded, replayed)] == [False, False, True]
    assert plain.work == recorded.work == replayed.work
    assert replayed.peak <= plain.peak == recorded.peak


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).requires_grad_()


@pytest.mark.parametrize(
    "changed",
    [
        lambda tensors: {"x": unaligned(tensors["x"])},
        lambda tensors: {"x": tensors["x"].mT.contiguous().mT},
        lambda tensors: {"w1": tensors["w1"].detach()},
        lambda tensors: {"weights": tensors["weights"].bfloat16()},
        lambda tensors: {"lora2_a": tensors["lora1_a"]},
    ],
    ids=["alignment", "strides", "frozen", "dtype", "one tensor twice"],
)
def test_a_recording_serves_only_its_own_kind_of_call(driver, changed):
    from moeconf_kernels.fused import replay

    usual, other = with_adapters(layer()), with_adapters(layer())
    other.tensors |= changed(other.tensors)
    for recorded, called in (usual, other), (other, usual):
        replay._runs.clear()
        replay._recordings.clear()
        expected = driver.watch(step_of(called)).work
        for _ in range(3):
            driver.watch(step_of(recorded))
        assert driver.watch(step_of(called)).work == expected


def test_a_recording_follows_torchs_use_of_tf32(driver):
    step = step_of(layer(dtype=torch.float32))
    *_, replayed = (driver.watch(step) for _ in range(3))
    assert replayed.replayed
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert driver.watch(step).work != replayed.work
    finally:
        matmul.fp32_precision = before


ELSEWHERE = torch.empty(8)


@pytest.mark.parametrize(
    ("operand", "result", "is_replayed"),
    [
        (lambda x: x.view(2, 4), lambda out: out.view(4, 2), True),
        (lambda x: x + 1, lambda out: out, False),
        (lambda x: x[4:], lambda out: out, False),
        (lambda x: ELSEWHERE, lambda out: out, False),
        (lambda x: x, lambda out: out.zero_(), False),
        (lambda x: x, lambda out: out[:4], False),
        (lambda x: x, lambda out: out.new_empty(3), False),
    ],
    ids=["views", "torch computes", "offset", "no input", "torch writes", "a part", "unwritten"],
)
def test_a_pass_that_does_more_than_allocate_and_launch_is_not_replayed(
    driver, operand, result, is_replayed
):
    from moeconf_kernels.fused import launching, replay, rowwise

    def function(_, inputs):
        out = torch.empty_like(inputs[0])
        launching.launch(rowwise._combine, 1, (operand(inputs[0]), out), ())
        return [result(out)]

    def step():
        return replay.run(function, None, [torch.empty(8)], CPU, BF16)

    plain, *_, last = (driver.watch(step) for _ in range(4))
    assert (last.work, last.replayed) == (plain.work, is_replayed)


def test_recordings_keep_no_tensor_alive_and_are_limited_in_number(driver, monkeypatch):
    from moeconf_kernels.fused import replay

    monkeypatch.setattr(replay, "_MOST_KINDS", 4)
    for tokens in range(300, 305):
        for _ in range(3):
            driver.watch(step_of(layer(tokens=tokens)))
    assert 0 < len(replay._recordings) <= 4
    assert not driver.names
