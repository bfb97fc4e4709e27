"""What the readers of trainers' files share. Such a file leaves the model, and more, to others."""

import os
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from moeconf import formats
from moeconf.config.plain import show
from moeconf.formats.document import Path
from moeconf.formats.interpolation import Resolver
from moeconf.formats.limits import Refusal
from moeconf.formats.reading import MOST_FINDINGS, Job, Place, Reading
from moeconf.formats.spelling import as_override
from moeconf.rules.files import MISSPELT_SETTING

_OTHER_NAMES = {
    "num_experts": "num_moe_experts",
    "tensor_parallel_size": "tensor_model_parallel_size",
    "pipeline_parallel_size": "pipeline_model_parallel_size",
    "expert_parallel_size": "expert_model_parallel_size",
}

ADAM_MEMORY_FLOOR = "MEM501"
"""The rule that assumes plain Adam on every parameter."""

ARCHITECTURE = frozenset(
    """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
    vocab_size share_embeddings_and_output_weights normalization layernorm_epsilon
    layernorm_zero_centered_gamma activation_func activation_func_clamp_value glu_linear_offset
    gated_linear_unit add_bias_linear add_qkv_bias qk_layernorm attention_output_gate softmax_type
    window_size window_attn_skip_freq mtp_num_layers is_hybrid_model init_method_std
    attention_dropout hidden_dropout
    multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
    experimental_attention_variant linear_attention_freq linear_conv_kernel_dim linear_key_head_dim
    linear_value_head_dim linear_num_key_heads linear_num_value_heads
    num_moe_experts moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size
    moe_shared_expert_gate moe_router_topk moe_router_score_function moe_router_pre_softmax
    moe_router_num_groups moe_router_group_topk moe_router_topk_scaling_factor
    moe_router_enable_expert_bias moe_router_load_balancing_type moe_aux_loss_coeff moe_router_dtype
    """.split()  # noqa: SIM905
)


class Settings:
    """A trainer's file, read value by value, so that what has no bearing is never resolved."""

    def __init__(self, job: Job) -> None:
        self.job, self.reading = job, Reading()
        self.reading.report_duplicates(job.document)
        self._resolver = Resolver(job.document.root, job.variable, job.document.location)
        self._guesses = 0

    def resolve(self, value: Any, path: Path, field: str) -> Any:
        """The value without its interpolations, or None once `field` is marked as unreadable."""
        try:
            return self._resolver.resolve(value, path)
        except Refusal as refusal:
            self.reading.refuse(refusal, field)
            return None

    def place(self, path: Path, field: str, value: Any) -> Place:
        spelling = None if path[-1] == field else as_override(".".join(map(str, path)), value)
        return Place(self.job.document.location(*path), spelling)

    def report_if_misspelt(self, key: Any, known: Collection[str], place: Place) -> bool:
        """A trainer has keys of its own, so only one very like a known name counts as a slip."""
        self._guesses += 1
        name = str(key)[:100]
        if self._guesses > 3 * MOST_FINDINGS:
            return False
        plain = name.lower().replace("-", "_")
        meant = _OTHER_NAMES.get(plain) or next(
            iter(get_close_matches(plain, known, 1, 0.92)), None
        )
        if meant is None or meant not in known or (meant in plain and len(plain) > len(meant) + 1):
            return False
        message = f"{show(name)} is no setting of Megatron's"
        self.reading.report(
            MISSPELT_SETTING, message, place.location, [name], f"Did you mean {meant}?"
        )
        if meant not in self.reading.values:
            self.reading.spoil(meant)
        return True

    def find_file(self, name: Any, *inside: str) -> str | None:
        """A file that the config names, from the working directory or else from beside it."""
        if not isinstance(name, str):
            return None
        folders = ["", os.path.dirname(self.job.path or "")]
        paths = [
            os.path.join(folder, os.path.expanduser(name.replace("\0", "")), *inside)
            for folder in folders
        ]
        return next(filter(os.path.isfile, paths), None)

    def add_model(self, name: Any) -> None:
        """Take the architecture from --model or the local folder `name`, or leave it open."""
        model, reading = self.job.model, self.reading
        if model is None and (path := self.find_file(name, "config.json")):
            try:
                model = formats.read_model(path, self.job)
                reading.notes.append(f"the architecture was read from {path}")
            except Refusal as refusal:  # the trainer may well support a model that we cannot map
                reading.notes.append(f"{path} was not used: {refusal.diagnostic.message}")
        if model is None:
            reading.open |= ARCHITECTURE
            return
        reading.fill_from(model)
        if "moe_router_dtype" not in reading.values:
            reading.open.add("moe_router_dtype")
