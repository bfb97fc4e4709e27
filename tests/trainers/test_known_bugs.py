"""Known bugs in each trainer's own terms, with the versions that come with the trainer."""

import pytest

from moeconf import Environment
from moeconf.checking import check
from tests.readers.helpers import MOE, QWEN3_MOE, write
from tests.trainers.verl_jobs import ENGINE, FIELDS, GRPO, MODEL

FLAGS = """torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 4 --hidden-size 1024 --bf16
    --num-attention-heads 16 --seq-length 1024 --max-position-embeddings 1024 --micro-batch-size 1
    --num-experts 8 --disable-bias-linear --moe-grouped-gemm --sequence-parallel"""
SLIME = """python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 --hf-checkpoint m
    --rollout-batch-size 8 --num-layers 4 --hidden-size 1024 --num-attention-heads 16 --swiglu
    --num-experts 8 --disable-bias-linear --moe-grouped-gemm --sequence-parallel"""
SWIFT = """NPROC_PER_NODE=8 megatron sft --model Qwen/Qwen3-30B-A3B --global_batch_size 16
    --sequence_parallel true"""
VERL = " ".join(GRPO)
VERL_LORA = f"{VERL} {MODEL}.lora.rank=8 {ENGINE}.vanilla_mbridge=False"
TP_AND_EP = "--tensor-model-parallel-size 2 --expert-model-parallel-size 4"
SWIFT_TP_AND_EP = "--tensor_model_parallel_size 2 --expert_model_parallel_size 4"
MTP_IN_FP8 = {
    "mtp_num_layers": 1,
    "fp8": "e4m3",
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


@pytest.fixture
def checked(tmp_path):
    def checked(text, name="job.sh", overrides=None, model=None, **versions):
        if name == "job.sh":
            text = " ".join(text.split()) + "\n"
        path = write(tmp_path, text, name)
        return check(path, env=Environment(versions=versions), overrides=overrides, model=model)

    return checked


@pytest.fixture
def bugs(checked):
    def bugs(*args, **kwargs):
        found = checked(*args, **kwargs).report.diagnostics
        return [each.code for each in found if each.code.startswith("BUG")]

    return bugs


def test_the_fix_for_sliced_experts_keeps_each_ranks_share(checked):
    job = checked(f"{FLAGS} --expert-tensor-parallel-size 4", megatron_core="0.18")
    (found,) = (each for each in job.report.warnings if each.code == "BUG001")
    assert found.fix == {"expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1}
    assert found.hint.startswith("Megatron 0.19 mends this.")


def test_a_bug_of_another_release_than_the_assumed_one_is_a_note(checked):
    text = MOE + "expert_tensor_parallel_size: 2\n"
    assumed = checked(text, "job.yaml")
    assert assumed.report.diagnostics == []
    (note,) = assumed.notes
    assert note.startswith("on Megatron 0.16 to 0.18, this job would get BUG001")
    assert checked(text, "job.yaml", megatron_core="0.20").notes == []
    assert checked(text + "ignored_rules: [BUG001]\n", "job.yaml").notes == []


def test_releases_that_were_not_examined_get_no_warning(bugs):
    job = f"{FLAGS} --expert-tensor-parallel-size 4"
    assert bugs(job, megatron_core="0.16") == ["BUG001"]
    assert bugs(job, megatron_core="0.15") == []


def test_the_norm_of_grouped_experts_follows_transformer_engine(bugs):
    job = f"{FLAGS} {TP_AND_EP}"
    assert bugs(job, megatron_core="0.16") == []
    assert bugs(job, megatron_core="0.16", transformer_engine="2.13") == ["BUG101"]
    assert bugs(job, megatron_core="0.17") == ["BUG101"]
    assert bugs(job, megatron_core="0.17", transformer_engine="2.12") == []


def test_slimes_images_differ_in_transformer_engine(checked, bugs):
    job = f"{SLIME} {TP_AND_EP}"
    assert "BUG101" in checked(job).report.unchecked["version of transformer_engine"]
    assert bugs(job, transformer_engine="2.16") == ["BUG101"]


def test_a_trainers_pin_decides_unless_a_release_is_named(bugs):
    job = f"{VERL} {ENGINE}.tensor_model_parallel_size=2 algorithm.use_kl_in_reward=True"
    assert bugs(job) == ["BUG101"]  # once, since the reference model does not train
    assert bugs(job, megatron_core="0.19") == []


def test_trainers_that_patch_the_recomputation_of_mtp_layers(bugs):
    assert bugs(FLAGS, overrides=MTP_IN_FP8, megatron_core="0.16") == ["BUG003"]
    assert bugs(SLIME, overrides=MTP_IN_FP8) == []
    assert bugs(VERL, overrides=MTP_IN_FP8, megatron_core="0.16") == []


@pytest.mark.parametrize(("vanilla", "codes"), [(False, []), (True, ["MTP504"])])
def test_bridge_patches_the_recomputation_of_mtp_layers_in_0_18(checked, vanilla, codes):
    job = checked(f"{VERL} {ENGINE}.vanilla_mbridge={vanilla}", overrides={"mtp_num_layers": 1})
    assert [each.code for each in job.report.errors] == codes


def test_the_gather_of_mxfp8_weights(bugs):
    job = f"""{FLAGS} --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather
        --use-distributed-optimizer --reuse-grad-buf-for-mxfp8-param-ag"""
    with_ep = f"{job} --expert-model-parallel-size 2"
    assert bugs(with_ep, megatron_core="0.17") == ["BUG004"]
    assert bugs(with_ep, megatron_core="0.18") == []
    assert bugs(job, megatron_core="0.17") == []
    overlapped = f"{with_ep} --overlap-grad-reduce --overlap-param-gather"
    assert bugs(overlapped, megatron_core="0.17") == []


@pytest.mark.parametrize(
    ("options", "megatron", "codes"),
    [
        ("", "0.18", ["BUG201"]),
        ("", "0.19", []),
        ("--padding_free false", "0.18", []),
        ("--padding_free false", "0.19", ["BUG203"]),
        ("--padding_free false", "0.20", []),
        ("--calculate_per_token_loss false", "0.18", []),
    ],
)
def test_the_balancing_loss_under_ms_swift(bugs, options, megatron, codes):
    job = f"{SWIFT} {SWIFT_TP_AND_EP} --moe_aux_loss_coeff 1e-3 --moe_grouped_gemm false {options}"
    assert bugs(job, megatron_core=megatron) == codes


def test_packed_samples_are_one_sequence(bugs):
    job = f"""{SWIFT} --micro_batch_size 2 --moe_aux_loss_coeff 1e-3
        --moe_router_load_balancing_type seq_aux_loss"""
    assert bugs(job) == []
    assert bugs(f"{job} --padding_free false") == ["BUG202"]


@pytest.mark.parametrize(
    ("targets", "codes"),
    [("all-linear", ["BUG001"]), ("linear_fc2", ["BUG001"]), ("linear_qkv linear_proj", [])],
)
def test_frozen_experts_have_no_gradient_to_spoil(bugs, targets, codes):
    job = f"{SWIFT} --tensor_model_parallel_size 2 --tuner_type lora --target_modules {targets}"
    assert bugs(job) == codes


@pytest.mark.parametrize(
    ("words", "versions", "codes"),
    [
        ("", {}, ["BUG301"]),
        (f"{MODEL}.lora.target_modules=[linear_qkv,linear_proj]", {}, []),
        (f"'{MODEL}.lora.target_modules=[\"*.layers.7.*.linear_fc1\"]'", {}, ["BUG301"]),
        (f"+{MODEL}.lora.share_expert_adapters=False", {}, []),
        (f"+{MODEL}.lora.share_expert_adapters=False", {"megatron_bridge": "0.4"}, ["BUG301"]),
        (f"+{FIELDS}.gradient_accumulation_fusion=True", {"megatron_core": "0.21"}, ["BUG301"]),
        (f"+{FIELDS}.gradient_accumulation_fusion=False", {"megatron_core": "0.19"}, ["BUG304"]),
    ],
)
def test_bridges_adapters_under_verl(bugs, words, versions, codes):
    assert bugs(f"{VERL_LORA} {words}", **versions) == codes


@pytest.mark.parametrize(
    ("targets", "codes"), [("[]", []), ("[linear_fc1]", ["BUG301"]), ("[linear_qkv]", [])]
)
def test_bridges_adapters_under_nemo_rl(bugs, targets, codes):
    """Without targets, Bridge passes over grouped experts."""
    text = f"""policy:
      model_name: Qwen/Qwen3-30B-A3B
      megatron_cfg:
        enabled: true
        expert_model_parallel_size: 4
        gradient_accumulation_fusion: true
        peft: {{enabled: true, dim: 8, target_modules: {targets}, exclude_modules: []}}
    """
    assert bugs(text, "grpo.yaml") == codes


def test_bridges_adapters_under_llamafactory(bugs):
    text = """model_name_or_path: m
use_packed_sequences: false
finetuning_type: lora
expert_model_parallel_size: 2
moe_grouped_gemm: true
"""
    assert bugs(text, "sft.yaml", model=QWEN3_MOE) == ["BUG301"]


def test_a_recipe_of_bridges_chooses_its_targets_unless_the_file_does(bugs):
    text = "model:\n  expert_tensor_parallel_size: 2\n  moe_grouped_gemm: true\npeft:\n  dim: 8\n"
    assert bugs(text, "overrides.yaml", model=QWEN3_MOE) == []
    text += "  target_modules: [linear_fc1]\n"
    assert bugs(text, "overrides.yaml", model=QWEN3_MOE) == ["BUG302"]


def test_fsdp_with_one_copy_of_the_experts(checked, bugs):
    job = f"""{FLAGS} --use-megatron-fsdp --use-distributed-optimizer --ckpt-format fsdp_dtensor
        --data-parallel-sharding-strategy optim_grads_params --expert-model-parallel-size 8
        --global-batch-size 32 --no-gradient-accumulation-fusion"""
    assert bugs(job, megatron_core="0.19") == ["BUG008"]
    assert bugs(job, megatron_core="0.21") == []
    assert bugs(f"{job} --megatron-fsdp-version 2") == []
    (found,) = (each for each in checked(job).report.warnings if each.code == "BUG011")
    assert found.fix == {"overlap_grad_reduce": True}
