"""Random configs that Megatron's constructor accepts: an error means that its job really fails,
and no error that it really starts. They are judged as whichever release is importable."""

import random
from unittest import mock

import pytest
import torch

from moeconf import Environment, validate
from moeconf.config.catalog import declared
from moeconf.config.versions import minor_of
from moeconf.model.summary import summarize
from moeconf.rules.edits import COUNT_EMBEDDING, COUNT_LOSS, CP, EP, ETP, FIRST, LAST, PP, TP, VPP
from tests.launch.megatron_job import build_chunks, fails, megatron_config, rank_of_job

pytestmark = pytest.mark.usefixtures("megatron")

SMALL = {
    "num_layers": 4,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 12,
    "add_bias_linear": False,
    "pipeline_dtype": "float32",
    "vocab_size": 48,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "allgather",
}
LEFT_OUT = object()


def accepted_configs(count, **choices):
    """Draw edits of SMALL until Megatron's constructor has accepted `count`."""
    from megatron.core import __version__

    draw, minor = random.Random(0), minor_of(__version__)
    while count:
        drawn = {name: draw.choice(options) for name, options in choices.items()}
        gpus = drawn.pop("gpus", None)
        values = {**SMALL, "megatron_version": minor} | {
            name: value
            for name, value in drawn.items()
            if value is not LEFT_OUT and declared(name).exists(value, minor)
        }
        if config := megatron_config(values):
            count -= 1
            yield values, config, gpus


def assert_same_verdicts(verdicts):
    assert [(values, ours) for values, theirs, ours in verdicts if theirs != bool(ours)] == []
    failures = sum(theirs for _, theirs, _ in verdicts)
    assert len(verdicts) // 10 <= failures <= len(verdicts) * 9 // 10


def error_codes(values, gpus=None, besides=()):
    report = validate(values | {"ignored_rules": list(besides)}, env=Environment(gpus=gpus))
    return [found.code for found in report.errors]


def test_rank_grids():
    verdicts = []
    for values, config, gpus in accepted_configs(
        150,
        gpus=[4, 8, 12, 16, 24],
        hierarchical_context_parallel_sizes=[LEFT_OUT] * 6 + [[2, 1], [2, 2]],
        **{TP: [1, 2, 4], CP: [1, 1, 2], PP: [1, 2, 4], EP: [1, 2, 4], ETP: [LEFT_OUT, 1, 2]},
        **{VPP: [LEFT_OUT] * 4 + [1]},
    ):
        codes = error_codes(values, gpus, besides=["MOE505", "KRN503"])

        def start(values=values, config=config, gpus=gpus, codes=codes):
            with rank_of_job(config, gpus) as state:
                if not codes:
                    report = validate(values | {"ignored_rules": ["MOE505", "KRN503"]})
                    grids = summarize(report.values, Environment(gpus=gpus))["grids"]
                    assert grids["dense"]["DP"] == state.get_data_parallel_world_size()
                    copies = state.get_expert_data_parallel_world_size()
                    assert grids["expert"]["expert DP"] == copies

        verdicts.append((values, fails(start), codes))
    assert_same_verdicts(verdicts)


def megatron_layers(config):
    """The layer numbers of each chunk of each rank, counted from 1."""
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    def layers(rank, stage):
        first = get_transformer_layer_offset(config, stage, rank) + 1
        count = get_num_layers_to_build(config, stage, rank)
        assert count >= 0
        return list(range(first, first + count))

    rounds = config.virtual_pipeline_model_parallel_size
    stages = range(rounds) if rounds else [None]
    ranks = range(config.pipeline_model_parallel_size)
    return [[layers(rank, stage) for stage in stages] for rank in ranks]


def test_layer_splits():
    verdicts = []
    for values, config, _ in accepted_configs(
        400,
        num_layers=range(1, 25),
        **{PP: [2, 3, 4], VPP: [LEFT_OUT, LEFT_OUT, 2, 3]},
        **{edge: [LEFT_OUT] * 4 + [2, 4, 6, 12] for edge in (FIRST, LAST)},
        **{counted: [False, False, True] for counted in (COUNT_EMBEDDING, COUNT_LOSS)},
    ):
        report = validate(values)
        verdicts.append((values, fails(lambda c=config: megatron_layers(c)), report.errors))
        if report.ok:
            ours = [
                [[chunk["first_layer"] + n for n in range(chunk["moe_layers"])] for chunk in chunks]
                for chunks in summarize(report.values, Environment())["pipeline"]["stages"]
            ]
            assert ours == megatron_layers(config), values
    assert_same_verdicts(verdicts)


class Started(Exception):
    """The schedule got as far as its first micro-batch."""


def run_first_step(config, values, state):
    from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator
    from megatron.core.pipeline_parallel import get_forward_backward_func, schedules

    count = ConstantNumMicroBatchesCalculator(
        values["global_batch_size"],
        values["micro_batch_size"],
        state.get_data_parallel_world_size(),
        decrease_batch_size_if_needed=False,
        rank=1,
    ).get()
    chunk = torch.nn.Identity()
    chunk.config, chunk.model_type = config, None
    rounds = config.virtual_pipeline_model_parallel_size or 1
    with (
        mock.patch.object(schedules, "forward_step", side_effect=Started),
        mock.patch("torch.zeros", return_value=torch.tensor(0)),  # asks for CUDA
        pytest.raises(Started),
    ):
        get_forward_backward_func()(
            forward_step_func=None,
            data_iterator=[None] * rounds,
            model=[chunk] * rounds,
            num_microbatches=count,
            seq_length=8,
            micro_batch_size=values["micro_batch_size"],
        )


def test_batches_and_schedules():
    verdicts = []
    for values, config, gpus in accepted_configs(
        150,
        gpus=[4, 8],
        num_layers=[8],
        micro_batch_size=[1, 1, 2],
        global_batch_size=range(2, 50, 2),
        microbatch_group_size_per_vp_stage=[LEFT_OUT] * 3 + [2, 5, 6],
        overlap_p2p_comm=[False, False, False, True],
        batch_p2p_comm=[False, True],
        **{PP: [1, 2, 4], VPP: [LEFT_OUT, 2], EP: [1, 2]},
    ):

        def start(values=values, config=config, gpus=gpus):
            with rank_of_job(config, gpus) as state:
                run_first_step(config, values, state)

        verdicts.append((values, fails(start), error_codes(values, gpus)))
    assert_same_verdicts(verdicts)


def test_building_the_model():
    verdicts = []
    for values, config, _ in accepted_configs(
        150,
        num_layers=[2],
        hidden_size=[24, 24, 26],
        num_query_groups=[4, 1],
        kv_channels=[6, 6, 5],
        ffn_hidden_size=[16, 16, 18],
        moe_ffn_hidden_size=[12, 12, 12, 10],
        num_moe_experts=[4, 4, 6, 3],
        moe_layer_freq=[1] * 6 + [2, 2, [0, 1], [0, 1], [0, 0], 0, [1], [1, 2]],
        moe_shared_expert_intermediate_size=[LEFT_OUT, LEFT_OUT, 8, 6],
        add_bias_linear=[False, False, False, True],
        mtp_num_layers=[LEFT_OUT, 1],
        mtp_hsm=[False] * 9 + [True],
        window_size=[LEFT_OUT, (7, 0)],
        window_attn_skip_freq=[LEFT_OUT, 2, [1, 0], [1, 0], [1]],
        transformer_impl=["local"],
        multi_latent_attention=[False] * 9 + [True],
        **{TP: [1, 2, 4], EP: [1, 2], ETP: [LEFT_OUT, 1, 2], CP: [1] * 9 + [2]},
    ):

        def start(values=values, config=config):
            with rank_of_job(config, 8) as state:
                build_chunks(config, values, state)

        # MOE505 fails only in the first forward pass.
        verdicts.append((values, fails(start), error_codes(values, 8, besides=["MOE505"])))
    assert_same_verdicts(verdicts)


def run_first_mlps(config, values):
    with rank_of_job(config, 1) as state:
        (model,) = build_chunks(config, values, state)
        for layer in model.decoder.layers:
            output, _ = layer.mlp(torch.randn(16, 1, config.hidden_size))
            assert output.isfinite().all()


@pytest.mark.parametrize(
    "choices",
    [
        {
            "num_moe_experts": [4, 8],
            "moe_router_topk": [1, 2, 3, 5, 6],
            "moe_router_num_groups": [2, 4],
            "moe_router_group_topk": [LEFT_OUT, 1, 2, 2, 4],
            "moe_router_score_function": ["softmax", "sigmoid"],
            "moe_router_pre_softmax": [False, True],
            "moe_router_enable_expert_bias": [False, True],
        },
        {
            "moe_router_load_balancing_type": [
                "aux_loss",
                "seq_aux_loss",
                "sinkhorn",
                "quantile_balancing",
                "none",
                ["aux_loss", "seq_aux_loss"],
            ],
            "moe_aux_loss_coeff": [0.0, 0.01, [0.01, 0.0]],
            "moe_router_num_groups": [LEFT_OUT, LEFT_OUT, 2],
            "moe_apply_probs_on_input": [False, False, False, True],
        },
        {
            "num_layers": [2],
            "moe_layer_freq": [1, 2, [0, 0]],
            "bias_activation_fusion": [True],
            "activation_func": ["gelu", "silu", "quick_gelu"],
            "gated_linear_unit": [False, True],
            "moe_shared_expert_intermediate_size": [LEFT_OUT, 8],
        },
    ],
    ids=["groups", "balancing", "fused activations"],
)
def test_first_forward_pass(choices):
    with torch.compiler.set_stance("force_eager"):
        verdicts = [
            (values, fails(lambda c=config, v=values: run_first_mlps(c, v)), error_codes(values))
            for values, config, _ in accepted_configs(100, **{"num_layers": [1]} | choices)
        ]
    assert_same_verdicts(verdicts)


@pytest.fixture
def local_latent_attention(monkeypatch):
    """Let the local layers build MLA, whose head sizes their attention takes no keywords for."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    build = DotProductAttention.__init__

    def without_head_sizes(self, k_channels=None, v_channels=None, **arguments):
        build(self, **arguments)

    monkeypatch.setattr(DotProductAttention, "__init__", without_head_sizes)


@pytest.mark.usefixtures("local_latent_attention")
def test_parameters_on_each_rank():
    compared, refusals = 0, set()
    for values, config, _ in accepted_configs(
        80,
        gated_linear_unit=[False, True],
        normalization=["LayerNorm", "RMSNorm"],
        add_bias_linear=[False, True],
        add_qkv_bias=[False, True],
        qk_layernorm=[False, True],
        num_query_groups=[4, 2, 1],
        attention_output_gate=[False, False, True],
        softmax_type=["vanilla", "learnable"],
        multi_latent_attention=[False, False, True],
        moe_layer_freq=[1, 2, [0, 1, 1, 1]],
        moe_shared_expert_intermediate_size=[LEFT_OUT, 8],
        moe_shared_expert_gate=[False, True],
        mtp_num_layers=[LEFT_OUT, 1, 2],
        mtp_use_repeated_layer=[False, True],
        share_embeddings_and_output_weights=[False, True],
        transformer_impl=["local"],
        **{TP: [1, 2], EP: [1, 2], ETP: [1, 2], PP: [1, 2], VPP: [LEFT_OUT, LEFT_OUT, 2]},
    ):
        # Like the fused form, the local layers split MLA's down projections.
        split = {"mla_down_proj_fusion": True} if values["multi_latent_attention"] else {}
        if split and values["megatron_version"] == "0.16":  # it has no fused form
            continue
        report = validate(
            values | split | {"ignored_rules": ["MOE505", "IMP501", "ATT511", "ATT512"]}
        )
        if not report.ok:
            refusals.update(found.code for found in report.errors)
            continue
        summary = summarize(report.values, Environment(gpus=8))
        for stage, count in enumerate(summary["memory"]["parameters_per_gpu"]):
            with rank_of_job(config, 8, rank=stage * 4) as state:
                chunks = build_chunks(config, values, state)
            assert count == sum(p.numel() for chunk in chunks for p in chunk.parameters()), values
        compared += 1
    assert compared
    assert refusals - {"ATT507"} == {"MOE507", "PIP502"}


def test_what_the_gpt_model_builds_and_its_experts_run():
    def start(values, config):
        with rank_of_job(config, 1) as state:
            experts = build_chunks(config, values, state)[0].decoder.layers[0].mlp.experts
            experts(torch.ones(4, 24, requires_grad=True), torch.ones(4, dtype=int), torch.ones(4))

    configs = accepted_configs(
        24,
        transformer_impl=["local"],
        seq_length=[16],
        add_bias_linear=[False, False, True],
        moe_num_hash_layers=[0, 0, 0, 1],
        hash_moe_vocab_size=[48],
    )
    assert_same_verdicts(
        [(v, fails(lambda v=v, c=c: start(v, c)), error_codes(v)) for v, c, _ in configs]
    )
