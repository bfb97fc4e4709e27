"""What an estimate takes for granted, and what it does not cover."""

from moeconf.config.subject import Subject
from moeconf.model.backend import asks_for_our_experts, why_not_as_asked
from moeconf.model.memory.state import ASSUMED_LORA_RANK


def unmodelled(c: Subject) -> list[str]:
    """What the job uses that moves the peak by an amount which moeconf cannot work out."""
    graphs = c.cuda_graph_impl != "none" or c.enable_cuda_graph or c.external_cuda_graph
    causes = {
        "the memory pools of CUDA graphs": graphs,
        "which weights are frozen": c.finetuning_type == "freeze" or c.freeze_base_model_for_mtp,
        "the preconditioners of SOAP": c.optimizer == "soap",
        "the paged stash": c.moe_paged_stash,
        "the MoE megakernel": c.moe_megakernel_backend,
        "offloaded weights": c.cpu_offloading and c.cpu_offloading_weights,
        "weights that GTP gathers": c.gtp_weight_remat_size * c.expert_gtp_weight_remat_size > 1,
        "the inference cache": c.transformer_impl == "inference_optimized",
        "checkpoints of only some micro-batches": (
            c.num_microbatches_with_partial_activation_checkpoints
        ),
    }
    return [cause for cause, applies in causes.items() if applies]


def leaves_out(c: Subject) -> list[str]:
    """What the config gives no size for. The peak is then a lower bound."""
    causes = {
        "activations": not (c.seq_length or c.max_tokens_per_gpu),
        "embeddings": c.vocab_size is None,
    }
    return [cause for cause, applies in causes.items() if applies]


def assumptions(c: Subject) -> list[str]:
    """What stands in for the settings that the job does not state."""
    trains, fixed = not c.forward_only, c.seq_length and not c.max_tokens_per_gpu
    pinned = any(name.replace("_", "") == "transformerengine" for name in c.env.releases())
    lora = trains and c.finetuning_type == "lora"
    causes = {
        "Adam": trains and c.optimizer is None,
        "the distributed optimizer": trains and c.use_distributed_optimizer is None,
        "all of the optimizer offloaded": (
            c.optimizer_cpu_offload and c.optimizer_offload_fraction is None
        ),
        "adapters on every linear layer and expert": lora,
        f"a LoRA rank of {ASSUMED_LORA_RANK}": lora and c.lora_rank is None,
        "a micro-batch of 1": fixed and c.micro_batch_size is None,
        "enough micro-batches to fill the pipeline": (
            c.pipeline_model_parallel_size > 1 and trains and not (fixed and c.global_batch_size)
        ),
        "Megatron's own layers": c.custom_layer_spec,
        "Megatron's own loss": c.max_tokens_per_gpu,
        "Transformer Engine before 2.18, whose loss takes a third of the memory": (
            c.cross_entropy_loss_fusion and c.cross_entropy_fusion_impl == "te" and not pinned
        ),
    }
    if asks_for_our_experts(c):
        reason = why_not_as_asked(c)
        causes["the fused experts, from register_megatron()"] = not reason
        causes[f"Megatron's own experts, because {reason}"] = bool(reason)
    return [cause for cause, applies in causes.items() if applies]
