"""A Megatron training job on one GPU, with Transformer Engine. Benchmarks and tests share it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import moeconf_kernels

QWEN3_MOE = {
    "num_layers": 1,
    "num_attention_heads": 32,
    "num_query_groups": 4,
    "kv_channels": 128,
    "qk_layernorm": True,
    "normalization": "RMSNorm",
    "activation_func": torch.nn.functional.silu,
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "moe_router_topk": 8,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 1e-3,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
}
FUSIONS = {
    "apply_rope_fusion": True,
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
    "cross_entropy_loss_fusion": True,
    "gradient_accumulation_fusion": True,
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
FP8 = {"fp8": "e4m3", "fp8_recipe": "blockwise"}


def make_config(**settings: Any) -> TransformerConfig:
    """Qwen3's MoE architecture in bf16, with Megatron's fusions on. The sizes are the caller's."""
    return TransformerConfig(**QWEN3_MOE | FUSIONS | BF16 | settings)


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


@contextlib.contextmanager
def registered(fused: bool = True) -> Iterator[None]:
    """Layers that are built inside get the fused experts, and later ones do not."""
    with mock.patch.object(MoELayer, "__init__", MoELayer.__init__):
        if fused:
            moeconf_kernels.register_megatron()
        yield


@contextlib.contextmanager
def cutlass_gemms(enabled: bool = True) -> Iterator[None]:
    """Transformer Engine reads this variable in each grouped GEMM."""
    name = "NVTE_USE_CUTLASS_GROUPED_GEMM"
    before = os.environ.get(name, "0")
    os.environ[name] = str(int(enabled))  # mock.patch.dict is too slow for a timed step
    try:
        yield
    finally:
        os.environ[name] = before


def start_afresh(seed: int) -> None:
    """Seed, and drop the globals that Megatron has shaped for the last model."""
    destroy_moe_metrics_tracker()
    MoEAuxLossAutoScaler.main_loss_backward_scale = None
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def build_layer(config: TransformerConfig, fused: bool, seed: int = 0) -> MoELayer:
    start_afresh(seed)
    spec = get_moe_module_spec(True, config.num_moe_experts, config.moe_grouped_gemm)
    with registered(fused):
        layer = spec(config=config)
    layer.set_layer_number(1)
    return layer.cuda()


def build_gpt(
    config: TransformerConfig, fused: bool, vocabulary: int, sequence: int, seed: int = 0
) -> torch.nn.Module:
    start_afresh(seed)
    spec = get_gpt_decoder_block_spec(config, True, config.normalization)
    # Only the output layer would need Apex to fuse its gradient accumulation, so it does without.
    as_if_apex = mock.patch.object(tensor_parallel.layers, "_grad_accum_fusion_available", True)
    with registered(fused), as_if_apex:
        gpt = GPTModel(config, spec, vocabulary, sequence, position_embedding_type="rope")
    gpt.output_layer.gradient_accumulation_fusion = False
    gpt.model_type = ModelType.encoder_or_decoder
    for parameter in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return Float16Module(config, gpt.cuda()) if config.bf16 else gpt.cuda()


def in_ddp(module: Any, **settings: Any) -> DistributedDataParallel:
    """With float32 `main_grad`s, laid out for the distributed optimizer."""
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True, **settings
    )
    return DistributedDataParallel(module.config, ddp_config, module)


def watch_fused_layers(model: torch.nn.Module) -> list[int]:
    """A list that grows with each forward pass, by the number of layers that ran fused in it."""
    counts: list[int] = []
    model.register_forward_hook(lambda _, __, output: counts.append(fused_layers(output)))
    return counts


def fused_layers(output: Tensor | tuple[Tensor, ...]) -> int:
    """How many of moeconf's autograd functions went into the output."""
    tensor = output[0] if isinstance(output, tuple) else output
    nodes, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    functions = [node._forward_cls for node in nodes if hasattr(node, "_forward_cls")]
    return sum(function.__module__.startswith("moeconf_kernels") for function in functions)


class Job:
    """A language model under Megatron's DDP, schedule and distributed optimizer.

    Tokens are [micro-batches, batch, sequence + 1], and each is the label of the one before it.
    """

    def __init__(self, ddp: DistributedDataParallel, **optimizer_settings: Any) -> None:
        self.model = ddp
        self.schedule = get_forward_backward_func()
        ddp.config.no_sync_func = ddp.no_sync
        settings = OptimizerConfig(
            bf16=ddp.config.bf16,
            params_dtype=ddp.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=ddp.ddp_config.overlap_param_gather,
            **optimizer_settings,
        )
        self.optimizer = get_megatron_optimizer(settings, [ddp], use_gloo_process_groups=False)

    def step(self, tokens: Tensor) -> float:
        loss = self.backward(tokens)
        self.update()
        return loss.item()

    def backward(self, tokens: Tensor) -> Tensor:
        """Fill the `main_grad`s, and return the loss."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = self.schedule(
            forward_step_func=_forward,
            data_iterator=({"tokens": each} for each in tokens.cuda()),
            model=[self.model],
            num_microbatches=len(tokens),
            seq_length=tokens.shape[2] - 1,
            micro_batch_size=tokens.shape[1],
            forward_only=False,
        )
        return torch.stack(losses).mean()

    def update(self) -> None:
        self.model.finish_grad_sync()
        self.optimizer.step()

    def gradients(self) -> dict[str, Tensor]:
        return {name: each.main_grad.clone() for name, each in self.model.named_parameters()}


def _forward(batches: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Any]:
    tokens = next(batches)["tokens"]
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
    return model(inputs, positions, None, labels=labels), _mean_loss


def _mean_loss(losses: Tensor) -> tuple[Tensor, Tensor]:
    """One to differentiate, which the schedule scales in place, and one to report."""
    loss = losses.float().mean()
    return loss, loss.detach().clone()
