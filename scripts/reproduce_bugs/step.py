"""One rank's training step, through Megatron's own model, DDP, schedule and optimizer."""

import dataclasses
import functools

import torch
from megatron.core import package_info, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module

from scripts.reproduce_bugs import bridge, weights
from scripts.reproduce_bugs.engine import positions

# With so large an epsilon, Adam's first step is the gradient itself.
_GRADIENT_DESCENT = {"lr": 1e6, "adam_eps": 1e6, "weight_decay": 0, "clip_grad": 1e9}
_FOR_MUON = _GRADIENT_DESCENT | {"lr": 0.01, "adam_eps": 1e-4}


def _fields_of(cls, values):
    return {each.name: values[each.name] for each in dataclasses.fields(cls) if each.name in values}


def build_model(case):
    values = case.values
    dtype = torch.bfloat16 if values.get("bf16") else torch.float32
    cls = MLATransformerConfig if values.get("multi_latent_attention") else TransformerConfig
    config = cls(**_fields_of(cls, values), params_dtype=dtype, pipeline_dtype=dtype)
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        context_parallel_size=config.context_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        num_distributed_optimizer_instances=values.get("num_distributed_optimizer_instances", 1),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    if config.experimental_attention_variant:
        layers = variants.get_transformer_block_with_experimental_attention_variant_spec(config)
    else:
        layers = specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    mtp = specs.get_gpt_mtp_block_spec(config, layers, True) if config.mtp_num_layers else None
    model = GPTModel(
        config,
        layers,
        values["vocab_size"],
        values["seq_length"],
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="none",
        mtp_block_spec=mtp,
    )
    if case.lora is not None:
        bridge.add_adapters(model, case.lora)
    return model


def train(case, model):
    """Returns the gradient norm that the optimizer would clip by, and the new weights."""
    values, config = case.values, model.config
    wrapped = _in_ddp(values, Float16Module(config, model) if config.bf16 else model)
    optimizer = _optimizer(values, wrapped)
    config.finalize_model_grads_func = finalize_model_grads
    if case.lora is not None and case.in_bridges_loop:
        config.finalize_model_grads_func = bridge.finalizer(model, finalize_model_grads)
    if _holds_back_reductions(values, wrapped):
        config.no_sync_func = wrapped.no_sync
    batches = list(_micro_batches(values))
    wrapped.zero_grad_buffer()
    optimizer.zero_grad()
    run = functools.partial(
        get_forward_backward_func(),
        forward_step_func=functools.partial(_forward, case),
        model=[wrapped],
        num_microbatches=len(batches),
        seq_length=values["seq_length"],
        micro_batch_size=values["micro_batch_size"],
    )
    run(data_iterator=iter(batches), forward_only=False)
    _, norm, _ = optimizer.step()
    if not values.get("use_megatron_fsdp"):
        return float(norm), weights.of(model)
    gathered = weights.watch_weights(model)
    with torch.no_grad():
        run(data_iterator=iter(batches), forward_only=True)
    return float(norm), gathered


def _holds_back_reductions(values, model):
    """As Megatron's training loop decides. From 0.21 on, it sees that FSDP turns overlap on."""
    if package_info.MINOR >= 21:
        return model.ddp_config.overlap_grad_reduce
    return values.get("overlap_grad_reduce", False)


def _optimizer(values, model):
    is_muon = values.get("optimizer") == "muon"
    settings = _fields_of(OptimizerConfig, (_FOR_MUON if is_muon else _GRADIENT_DESCENT) | values)
    settings = OptimizerConfig(**settings, params_dtype=model.config.params_dtype)
    if is_muon:
        from megatron.core.optimizer.muon import get_megatron_muon_optimizer

        return get_megatron_muon_optimizer(settings, [model])
    return get_megatron_optimizer(settings, [model])


def _in_ddp(values, model):
    settings = DistributedDataParallelConfig(
        **_fields_of(DistributedDataParallelConfig, values),
        grad_reduce_in_fp32=model.config.bf16,
        average_in_collective=values.get("ddp_average_in_collective", False),
    )
    if settings.use_megatron_fsdp:
        settings.gradient_reduce_div_fusion = False  # only NCCL has that reduction
        return FullyShardedDataParallel(model.config, settings, model, device=torch.device("cpu"))
    return DistributedDataParallel(model.config, settings, model)


def _micro_batches(values):
    """This rank's tokens and labels."""
    length = values["seq_length"]
    shape = (values["global_batch_size"], length + 1)
    text = torch.randint(values["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
    context = parallel_state.get_context_parallel_group()
    held = positions(length, context.rank(), context.size())
    replicas = parallel_state.get_data_parallel_group()
    for batch in text.split(values["micro_batch_size"])[replicas.rank() :: replicas.size()]:
        yield batch[:, held], batch[:, held + 1]


def _forward(case, batches, model):
    tokens, labels = next(batches)
    inputs = {"labels": labels, "loss_mask": torch.ones(labels.shape)}
    if case.masks_padding:  # a mask that hides nothing, so the result should not change
        inputs["padding_mask"] = torch.zeros(tokens.shape, dtype=torch.bool)
    output = model(tokens, torch.zeros_like(tokens), None, **inputs)

    def loss(of_tokens):
        total = of_tokens.float().sum() * (0 if case.only_side_losses else 1)
        return total, torch.tensor(of_tokens.numel(), dtype=torch.int), {}

    return output, loss
