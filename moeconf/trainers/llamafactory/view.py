"""What LlamaFactory's rules read."""

from moeconf.trainers.common.view import View


class LlamaFactoryView(View):
    """LlamaFactory's keys as the file gives them, before Bridge or mcore_adapter adjusts any.

    The rules run beside the check of the fields' types, so a field may still hold anything.
    """

    scope = "llamafactory"

    uses_bridge: bool
    uses_mcore_adapter: bool
    """Neither is true where the back end is not known."""

    stage: str
    finetuning_type: object
    quantization_bit: object
    deepspeed: object

    tensor_model_parallel_size: object
    pipeline_model_parallel_size: object
    context_parallel_size: object
    expert_model_parallel_size: object
    sequence_parallel: object
    recompute_num_layers: object
