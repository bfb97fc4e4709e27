"""The estimate against arithmetic done by hand."""

import itertools
import subprocess
import sys

import pytest

from moeconf import Environment, validate
from moeconf.config.subject import Subject
from moeconf.model import memory
from moeconf.model.blocks.sheet import Load
from moeconf.model.kernel_limits import choices
from moeconf.model.memory.schedule import moments
from moeconf.model.parameters import Model

JOB = {
    "num_layers": 8,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_moe_experts": 16,
    "moe_ffn_hidden_size": 512,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "add_bias_linear": False,
    "gated_linear_unit": True,
    "activation_func": "silu",
    "attention_dropout": 0.0,
    "bf16": True,
    "params_dtype": "bfloat16",
    "pipeline_dtype": "bfloat16",
    "vocab_size": 32000,
    "seq_length": 4096,
    "micro_batch_size": 1,
}
AWARE = {"use_precision_aware_optimizer": True}
OFFLOAD = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.75}
FP8 = {"fp8": "e4m3", "fp8_recipe": "blockwise"}


def subject(env=None, **changes):
    report = validate(JOB | changes)
    assert report.errors == []
    return Subject.resolved(report.config.to_dict(), env or Environment())


def stage(gpus=4, index=0, **changes):
    return memory.estimate(subject(**changes), gpus).stages[index]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (2, 4, 3)),
        ({"use_distributed_optimizer": False}, (2, 4, 12)),
        ({"use_distributed_optimizer": True, "num_distributed_optimizer_instances": 2}, (2, 4, 6)),
        ({"grad_reduce_in_bf16": True}, (2, 2, 3)),
        (AWARE, (2, 4, 2.5)),
        (AWARE | {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "fp8"}, (2, 4, 1.25)),
        (OFFLOAD, (2, 4, 0.75)),
        ({"optimizer": "sgd"}, (2, 4, 2)),
        ({"use_megatron_fsdp": True}, (0.5, 1, 3)),
        ({"use_megatron_fsdp": True, "data_parallel_sharding_strategy": "optim_grads"}, (2, 1, 3)),
        ({"forward_only": True}, (2, 0, 0)),
        ({"bf16": False, "params_dtype": "float32"}, (4, 4, 2)),
    ],
)
def test_bytes_for_each_parameter_on_four_gpus(settings, expected):
    count, found = Model(subject()).backbone().total(), stage(**settings)
    sizes = (found.weights / count, found.gradients / count, found.optimizer / count)
    assert sizes == pytest.approx(expected)


def test_fp8_keeps_two_copies_of_each_matrix():
    matrices = 8 * (4 * 1024**2 + 16 * 3 * 1024 * 512)
    assert stage(**FP8).weights - stage().weights == 2 * matrices
    assert stage(**FP8, fp8_param=True).weights == stage().weights
    assert stage(**FP8).activations < stage().activations


@pytest.mark.parametrize(
    ("settings", "of_experts"),
    [
        ({}, 16 * (2048 + 1536)),
        ({"lora_expert_sharing": "none", "expert_model_parallel_size": 2}, 8 * (2048 + 1536)),
        ({"lora_expert_sharing": "both"}, 2048 + 1536),
        ({"lora_expert_sharing": "both", "expert_model_parallel_size": 2}, 2048 + 1536),
        ({"lora_expert_sharing": "both", "moe_grouped_gemm": False}, 16 * (2048 + 1536)),
        ({"lora_expert_sharing": "outer"}, 2 * 1024 + 16 * (1024 + 512)),
    ],
    ids=str,
)
def test_only_adapters_train(settings, of_experts):
    adapters = 8 * 4 * ((1024 + 3072) + 2048 + of_experts)
    assert stage(finetuning_type="lora", lora_rank=4, **settings).gradients == 4 * adapters


def test_adapters_keep_their_input_unquantized_and_a_mask_for_dropout():
    plain, rows = stage(finetuning_type="lora").activations, 2 * 4096
    assert stage(finetuning_type="lora", **FP8).activations >= plain
    masks = 8 * (2 * 4096 * 1024 + rows * (1024 + 512))
    assert stage(finetuning_type="lora", lora_dropout=0.05).activations - plain == masks


@pytest.mark.parametrize(("precision", "measured"), [({}, 96 + 128), (FP8, 195)])
def test_the_fused_experts_keep_what_was_measured(precision, measured):
    """MiB for 128 experts of Qwen3-30B-A3B in docs/performance.md, and in bf16 their input."""
    sizes = {"hidden_size": 2048, "moe_ffn_hidden_size": 768, "num_moe_experts": 128}
    found = stage(**sizes, **precision, moe_router_topk=8, moe_backend="triton")
    assert round(terms_of(found)["activations", "routed experts"] / 8 / 2**20) == measured


def terms_of(stage):
    return {(part, name): size for part, name, size in stage.working_terms()}


def test_logits_by_implementation():
    def logits(env=None, **settings):
        terms = memory.estimate(subject(env, **settings), 1).stages[0].working_terms()
        return sum(size for _, name, size in terms if name == "logits") / 4096 / 32000

    fused = {"cross_entropy_loss_fusion": True}
    assert (logits(), logits(**fused)) == (6, 10)
    newer = Environment(versions={"transformer_engine": "2.18"})
    assert logits(newer, **fused, cross_entropy_fusion_impl="te") == 6
    assert logits(**fused, cross_entropy_fusion_impl="te") <= 2


def test_tokens_per_gpu_decide_the_activations():
    size = stage(seq_length=8192).activations
    assert stage(micro_batch_size=2).activations == size
    assert stage(max_tokens_per_gpu=8192).activations == size
    assert stage(seq_length=16384, context_parallel_size=2).activations == size


def test_a_stage_holds_no_more_micro_batches_than_there_are():
    def in_flight(batch):
        job = subject(pipeline_model_parallel_size=4, global_batch_size=batch)
        return [found.in_flight[0][0] for found in memory.estimate(job, 4).stages]

    assert (in_flight(64), in_flight(2)) == ([4, 3, 2, 1], [2, 2, 2, 1])


def test_an_interleaved_rank_holds_its_warmup_and_one_more():
    for ranks, chunks, rounds in itertools.product((2, 4, 5), (2, 3), (1, 2, 4)):
        for later in range(ranks):
            held = {sum(counts) for counts, _ in moments(later, chunks, ranks, rounds * ranks)}
            assert held == {min(2 * later + (chunks - 1) * ranks + 1, chunks * rounds * ranks)}


def test_offloaded_modules_leave_the_gpu():
    offload = {"fine_grained_activation_offloading": True}
    offload["offload_modules"] = ["expert_fc1"]
    before, after = (
        terms_of(s)["activations", "routed experts"] for s in (stage(), stage(**offload))
    )
    assert before - after == 8 * 4096 * 2 * 1024 * 2


SENT = 4096 * 2
"""The rows that a rank sends, and receives: each token goes to two experts."""


@pytest.mark.parametrize(
    ("dispatcher", "ep", "rows"),
    [
        ("allgather", 4, SENT + 2 * 4 * 4096),  # and all four ranks' tokens, before and after
        ("alltoall", 4, 4 * SENT),  # as sent, as received, computed, and sorted back
        ("alltoall", 16, 3 * SENT),  # one expert on each rank needs no sorting
        ("flex", 4, 2 * SENT),  # computed, and travelling
    ],
)
def test_the_rows_that_each_dispatcher_holds_at_once(dispatcher, ep, rows):
    job = subject(
        moe_token_dispatcher_type=dispatcher,
        expert_model_parallel_size=ep,
        moe_ffn_hidden_size=64,  # so narrow that the dispatcher, and no GEMM, makes the peak
        hidden_dropout=0.0,
        vocab_size=128,
    )
    model = Model(job, Load(tokens=4096, sequence=4096))
    sheet = model.sheet(model.kinds[0])
    assert sheet.top_name == "token dispatch"
    assert sheet.top - sum(sheet.kept.values()) == rows * 1024 * 2
    assert ("transient", "token dispatch") in terms_of(memory.estimate(job, ep).stages[0])


def test_the_shortcut_to_the_fused_kernel_agrees_with_the_table():
    devices, sizes = ("a100", "h100", "b200", "b300", "rtx5090"), (64, 128, 256)
    jobs = [subject(kv_channels=size, attention_dropout=p) for size in sizes for p in (0.0, 0.1)]
    jobs += [subject(multi_latent_attention=True), subject(softmax_type="learnable")]
    cases = [Subject(job.known_fields(), Environment(device=d)) for job in jobs for d in devices]
    sure = [c for c in cases if memory._surely_fused(c)]
    assert 0 < len(sure) < len(cases)
    assert all(any(choice.kernel == "fused" for choice in choices(c)) for c in sure)


def test_only_a_device_loads_the_estimate():
    code = f"""if True:
        import sys, moeconf
        moeconf.MoEConfig(**{JOB})
        moeconf.validate({JOB}, env=moeconf.Environment(gpus=8))
        assert not any(name.endswith(("model.memory", "model.blocks")) for name in sys.modules)
        moeconf.validate({JOB}, env=moeconf.Environment(device="h100"))
        assert "moeconf.model.memory" in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
