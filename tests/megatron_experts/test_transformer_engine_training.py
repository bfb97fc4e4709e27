"""Training a model of Transformer Engine's modules, with the fused experts and without."""

import pytest
import torch

from tests.megatron_experts.with_transformer_engine import (
    LAYERS,
    TOLERANCE,
    assert_all_close,
    assert_same_state,
    each_kind,
    each_precision,
    jobs,
    make_job,
    make_tokens,
    master_weights,
    model_config,
    moved_since,
    one_rank,
)

pytestmark = pytest.mark.gpu
STEPS = 3
# Each step rounds the weights anew, and then the error passes through attention.
OVER_STEPS = {precision: 3 * tolerance for precision, tolerance in TOLERANCE.items()}


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    yield from one_rank(tmp_path_factory.mktemp("world"))


def train(job, fused, step=jobs.Job.step):
    """How far the steps move each weight."""
    start, fused_layers = master_weights(job), jobs.watch_fused_layers(job.model)
    losses = [step(job, make_tokens(number)) for number in range(STEPS)]
    assert set(fused_layers) == {LAYERS * fused}
    assert losses[-1] < losses[0] - 0.05
    return moved_since(start, job)


def sharded_state(job, is_loading):
    from megatron.core import parallel_state

    metadata = {
        "distrib_optim_sharding_type": "dp_reshardable",  # the default of Megatron's training loop
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    model = job.model.module.sharded_state_dict(metadata=metadata)
    optimizer = job.optimizer.sharded_state_dict(model, is_loading=is_loading, metadata=metadata)
    return {"model": model, "optimizer": optimizer}


@each_kind
@each_precision
@pytest.mark.parametrize("saved_fused", [False, True], ids=["to fused", "from fused"])
def test_a_checkpoint_resumes_with_the_other_experts(kind, precision, saved_fused, tmp_path):
    from megatron.core import dist_checkpointing

    adam = {"lr": 1e-3}
    first = make_job(model_config(kind, precision), saved_fused, optimizer=adam)
    train(first, saved_fused)
    dist_checkpointing.save(sharded_state(first, is_loading=False), str(tmp_path))

    second = make_job(model_config(kind, precision), not saved_fused, seed=1, optimizer=adam)
    template = sharded_state(second, is_loading=True)
    loaded = dist_checkpointing.load(template, str(tmp_path), strict="raise_all")
    second.model.module.load_state_dict(loaded["model"])
    second.optimizer.load_state_dict(loaded["optimizer"])
    assert_same_state(second.model.state_dict(), first.model.state_dict())
    assert_same_state(master_weights(second), start := master_weights(first))

    fused_layers = jobs.watch_fused_layers(second.model)
    for number in range(STEPS, 2 * STEPS):
        tokens = make_tokens(number)
        assert second.step(tokens) == pytest.approx(
            first.step(tokens), rel=TOLERANCE[precision] / 5
        )
    assert set(fused_layers) == {0 if saved_fused else LAYERS}
    assert_all_close(moved_since(start, second), moved_since(start, first), OVER_STEPS[precision])


def withhold_weights_until_gathered(job):
    """One rank has all new weights at once. Here they are NaN until DDP has waited for them."""
    withheld = {}
    for group in *job.model.bucket_groups, *job.model.expert_parallel_bucket_groups:

        def finish(*args, group=group, wait=group.finish_param_sync, **named):
            wait(*args, **named)
            for bucket in group.buckets:
                if bucket in withheld:
                    bucket.param_data.copy_(withheld.pop(bucket))

        group.finish_param_sync = finish
        for bucket in group.buckets:
            withheld[bucket] = bucket.param_data.clone()
            bucket.param_data.fill_(torch.nan)
    return withheld


def step_with_late_weights(job, tokens):
    withheld = withhold_weights_until_gathered(job)
    assert len(withheld) > 4 * LAYERS
    loss = job.step(tokens)
    assert not withheld
    return loss


@each_kind
@each_precision
def test_overlap_param_gather(kind, precision):
    overlap = {"overlap_param_gather": True, "overlap_grad_reduce": True, "bucket_size": 50_000}
    own, ours = (
        train(
            make_job(model_config(kind, precision), fused, **overlap), fused, step_with_late_weights
        )
        for fused in (False, True)
    )
    assert_all_close(ours, own, OVER_STEPS[precision])


def step_with_backward_dw(job, tokens):
    """As the schedule that overlaps expert parallelism does it, which needs several GPUs."""
    loss = job.backward(tokens[:1])
    for layer in job.model.module.module.decoder.layers:
        layer.mlp.backward_dw()
        layer.self_attention.backward_dw()
    job.update()
    return loss.item()


@each_precision
def test_delay_wgrad_compute(precision):
    moved = []
    for fused in False, True:
        config = model_config("grouped", precision)
        config.delay_wgrad_compute = True  # the constructor wants expert parallelism for it
        job = make_job(config, fused, delay_wgrad_compute=True, overlap_grad_reduce=True)
        moved.append(train(job, fused, step_with_backward_dw))
    assert all(each.any() for each in moved[1].values())
    assert_all_close(moved[1], moved[0], OVER_STEPS[precision])


@each_precision
def test_weight_gradients_on_a_stream_of_their_own(precision):
    moved = []
    for fused in False, True:
        config = model_config(
            "grouped", precision, overlap_dispatch_backward_with_experts_wgrad=True
        )
        moved.append(train(make_job(config, fused), fused))
    assert all(each.any() for each in moved[1].values())
    assert_all_close(moved[1], moved[0], OVER_STEPS[precision])


@each_precision
@pytest.mark.parametrize(
    "recompute",
    [
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
        {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    ],
    ids=["full", "moe"],
)
def test_recomputation_changes_no_gradient(precision, recompute):
    kept, recomputed = (
        make_job(model_config("grouped", precision, **settings), fused=True)
        for settings in ({}, recompute)
    )
    for job in kept, recomputed:
        job.backward(make_tokens(0))
    layers = recomputed.model.module.module.decoder.layers
    assert all(layer.mlp.experts.ran_fused for layer in layers)
    assert_all_close(recomputed.gradients(), kept.gradients(), 1e-3)
