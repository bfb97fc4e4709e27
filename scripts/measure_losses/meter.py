"""Run one case on one shape, and count the bytes that torch allocates for it."""

import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

HIDDEN = 256
"""Small, so that the logits are nearly all that is measured."""


class Head(NamedTuple):
    """What reaches the output layer: one packed micro-batch, on a rank without TP or CP."""

    hidden: torch.Tensor
    """[tokens, 1, HIDDEN], in bf16."""
    weight: torch.Tensor
    """[vocabulary, HIDDEN]. It needs no gradient, since Megatron adds that into a buffer."""
    labels: torch.Tensor
    """[1, tokens]."""

    def logits(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """[1, tokens, vocabulary], as Megatron's model returns them: float32 unless told not to."""
        return (self.hidden @ self.weight.T).transpose(0, 1).contiguous().to(dtype)


class Case(NamedTuple):
    name: str
    trains: bool
    run: Callable[[Head], torch.Tensor]
    """From the output layer to a result, which is summed and differentiated if it `trains`.
    It has to hold on to the logits for as long as the trainer's own caller does."""
    settings: Mapping[str, Any] = {}
    """The trainer's keys with which a job runs this."""


class Usage(NamedTuple):
    """Bytes above what was allocated at the start."""

    peak: int
    left: int


def random_head(tokens: int, vocabulary: int, device: str) -> Head:
    torch.manual_seed(0)
    hidden = torch.randn(tokens, 1, HIDDEN, dtype=torch.bfloat16, device=device)
    weight = torch.randn(vocabulary, HIDDEN, dtype=torch.bfloat16, device=device) / HIDDEN
    labels = torch.randint(vocabulary, (1, tokens), device=device)
    return Head(hidden.requires_grad_(), weight, labels)


def measure(case: Case, head: Head) -> Usage:
    """The peak of the whole pass, and what its forward half leaves for the backward half."""
    watch = _on_gpu if head.hidden.is_cuda else _on_cpu
    results = []
    with torch.set_grad_enabled(case.trains):
        forward = watch(lambda: results.append(case.run(head).sum()))
    if not case.trains:
        return forward
    backward = watch(lambda: results.pop().backward())
    head.hidden.grad = None
    return Usage(max(forward.peak, forward.left + backward.peak), forward.left)


def _on_gpu(work: Callable[[], object]) -> Usage:
    gc.collect(0)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    work()
    torch.cuda.synchronize()
    return Usage(torch.cuda.max_memory_allocated() - start, torch.cuda.memory_allocated() - start)


def _on_cpu(work: Callable[[], object]) -> Usage:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = allocated = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        allocated += change.nbytes()
        peak = max(peak, allocated)
    return Usage(peak, allocated)


def start_one_rank() -> torch.distributed.ProcessGroup:
    """A process group of this rank alone. Its collectives do nothing, and it opens no port."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    assert torch.distributed.group.WORLD is not None
    return torch.distributed.group.WORLD
