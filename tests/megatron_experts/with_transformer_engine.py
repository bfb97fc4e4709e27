"""Small models of Transformer Engine's layers. Without it, a test file that imports this skips."""

import importlib
import multiprocessing
import typing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import typing_extensions

from tests.fused.problems import assert_close
from tests.layer.worlds import local_world

pytest.importorskip("transformer_engine.pytorch", reason="needs Transformer Engine")
typing.override = typing_extensions.override  # all that Megatron needs from Python 3.12
jobs = importlib.import_module("benchmarks.megatron_job")

EXPERTS, HIDDEN, LAYERS = 4, 256, 2
VOCABULARY, SEQUENCE = 256, 64
SMALL = {
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 64,
    "num_moe_experts": EXPERTS,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 128,
    "init_method_std": 0.06,
}
KINDS = {"grouped": {"moe_grouped_gemm": True}, "sequential": {"moe_grouped_gemm": False}}
PRECISIONS = {"bf16": {}, "fp8": jobs.FP8}
# In FP8 the two sides round at different places, each by some percent.
TOLERANCE = {"bf16": 1e-2, "fp8": 6e-2}
# With so large an epsilon, a step is as long as its gradient and not only of the same sign.
GRADIENT_DESCENT = {"lr": 100.0, "adam_eps": 1e3, "weight_decay": 0.0, "clip_grad": 0.0}

each_kind = pytest.mark.parametrize("kind", KINDS)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def one_rank(folder):
    """A generator for a fixture."""
    from megatron.core import parallel_state

    with local_world(folder, backend="cpu:gloo,cuda:nccl"):
        parallel_state.initialize_model_parallel()
        yield
        parallel_state.destroy_model_parallel()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def small_config(kind="grouped", precision="bf16", **settings):
    if precision == "fp8" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    return jobs.make_config(**SMALL | KINDS[kind] | PRECISIONS[precision] | settings)


def model_config(kind="grouped", precision="bf16", **settings):
    """Every token takes every expert, so that no rounding can change a choice."""
    return small_config(kind, precision, num_layers=LAYERS, moe_router_topk=EXPERTS, **settings)


def make_job(config, fused, seed=0, optimizer=GRADIENT_DESCENT, **ddp_settings):
    gpt = jobs.build_gpt(config, fused, VOCABULARY, SEQUENCE, seed)
    return jobs.Job(jobs.in_ddp(gpt, **ddp_settings), **optimizer)


def make_tokens(step, micro_batches=2):
    """Each token follows from the one before it, so the loss falls."""
    generator = torch.Generator().manual_seed(step)
    first = torch.randint(VOCABULARY, (micro_batches, 2, 1), generator=generator)
    return (first + 7 * torch.arange(SEQUENCE + 1)) % VOCABULARY


def master_weights(job):
    return {name: each.main_param.clone() for name, each in job.model.named_parameters()}


def moved_since(start, job):
    return {name: each - start[name] for name, each in master_weights(job).items()}


def normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to("cuda", torch.bfloat16)


def assert_all_close(found, expected, tolerance):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert_close(found[name].detach(), tensor.detach().float(), tolerance, name)


def assert_same_state(found, expected):
    """State dicts, to the bit. Transformer Engine's `_extra_state` is bytes in a tensor."""
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name] is None if value is None else torch.equal(found[name], value), name
