"""Start one rank of a real Megatron job on the CPU, among ranks that exist only on paper."""

import contextlib
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

JOB_KEYS = (
    "megatron_version",
    "seq_length",
    "micro_batch_size",
    "global_batch_size",
    "vocab_size",
    "share_embeddings_and_output_weights",
)
FAILURES = (AssertionError, ValueError, RuntimeError, ZeroDivisionError, IndexError, TypeError)


def megatron_config(values):
    """Megatron's config for plain `values`, or None if its constructor refuses them."""
    from megatron.core.transformer import transformer_config as configs

    named = {
        "gelu": torch.nn.functional.gelu,
        "silu": torch.nn.functional.silu,
        "quick_gelu": configs.quick_gelu,
        "float32": torch.float32,
    }
    fields = {name: value for name, value in values.items() if name not in JOB_KEYS}
    for name in ("activation_func", "pipeline_dtype"):
        if name in fields:
            fields[name] = named[fields[name]]
    mla = values.get("multi_latent_attention")
    if mla:
        fields["rope_type"] = "rope"  # in 0.21, building YaRN asks for CUDA
    cls = configs.MLATransformerConfig if mla else configs.TransformerConfig
    with warnings.catch_warnings(), contextlib.suppress(*FAILURES):
        warnings.simplefilter("ignore")
        return cls(use_cpu_initialization=True, **fields)
    return None


@contextlib.contextmanager
def rank_of_job(config, gpus, rank=0):
    """Set up the process groups as `rank` sees them."""
    from megatron.core import parallel_state

    dist.init_process_group("fake", rank=rank, world_size=gpus, store=FakeStore())
    try:
        with (
            mock.patch("torch.cuda.current_device", return_value="cpu"),
            # Without Transformer Engine, this compares against classes that are None.
            mock.patch(
                "megatron.core.transformer.multi_token_prediction"
                ".is_inference_column_parallel_linear",
                return_value=False,
                create=True,
            ),
            # Without Transformer Engine, 0.16 leaves this name undefined.
            mock.patch(
                "megatron.core.transformer.moe.moe_utils.te_general_gemm", None, create=True
            ),
            # This needs einops, and runs only once the sizes have been checked.
            mock.patch.object(parallel_state, "create_hierarchical_groups", return_value=([], [])),
            mock.patch("warnings.warn"),  # 0.21 passes it an argument of Python 3.12
        ):
            parallel_state.initialize_model_parallel(
                config.tensor_model_parallel_size,
                config.pipeline_model_parallel_size,
                config.virtual_pipeline_model_parallel_size,
                context_parallel_size=config.context_parallel_size,
                hierarchical_context_parallel_sizes=config.hierarchical_context_parallel_sizes,
                expert_model_parallel_size=config.expert_model_parallel_size,
                expert_tensor_parallel_size=config.expert_tensor_parallel_size,
                create_gloo_process_groups=False,
            )
            yield parallel_state
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def build_chunks(config, values, state):
    """This rank's virtual stages of the GPT model, from Megatron's local layers."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import gpt_layer_specs as specs

    rounds = config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(rounds) if rounds else [None]:
        layers = specs.get_gpt_decoder_block_spec(
            config, False, normalization=config.normalization, vp_stage=stage
        )
        last_layer = specs.get_gpt_decoder_layer_specs(config, False, config.normalization)[-1]
        mtp = None
        if config.mtp_num_layers:
            mtp = specs.get_gpt_mtp_block_spec(config, last_layer, False, vp_stage=stage)
        tied = values.get("share_embeddings_and_output_weights", False)
        with mock.patch.object(GPTModel, "setup_embeddings_and_output_layer"):  # moves to CUDA
            model = GPTModel(
                config,
                layers,
                values["vocab_size"],
                max_sequence_length=16,
                pre_process=state.is_pipeline_first_stage(False, stage),
                post_process=state.is_pipeline_last_stage(False, stage),
                share_embeddings_and_output_weights=tied,
                position_embedding_type="none",
                mtp_block_spec=mtp,
                vp_stage=stage,
            )
        chunks.append(model)
    return chunks


def fails(start):
    """Whether `start` dies in one of the ways that Megatron's jobs do."""
    try:
        start()
    except FAILURES:
        return True
    return False
