"""What each rank does in the distributed tests. Assertions come after the collectives."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moeconf import ConfigError
from moeconf_kernels.layer import (
    average_expert_gradients,
    build_moe_layer,
    exclude_experts_from_ddp,
)
from moeconf_kernels.layer.parallel.collectives import all_gather, summed
from tests.layer import cases
from tests.layer.cases import adapt, assert_close, make_batch, make_config, make_layer, step

UNEVEN = (9, 0, 6, 13)


def spread(ep, etp=1, dispatcher="alltoall"):
    return {
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        "moe_token_dispatcher_type": dispatcher,
    }


@functools.cache
def _alone():
    return dist.new_subgroups(1)[0]


def pair(edit, layout, backend="torch", **groups):
    """A layer that ignores the other ranks, and this rank's share of the same weights."""
    whole = make_layer(edit, replica_group=_alone())
    layer = make_layer(edit, layout, backend=backend, **groups)
    layer.load_megatron_state_dict(whole.megatron_state_dict())
    return whole, layer


def batches(lengths=UNEVEN, masked=False):
    return [make_batch(r, seq=lengths[r], masked=masked) for r in range(dist.get_world_size())]


def summed_over_ranks(layer, results):
    """Add up the gradients of each parameter over the ranks that hold it."""
    for name, _ in layer.named_parameters():
        holders = layer.groups.replicas if name.startswith("experts.") else dist.group.WORLD
        results[name] = summed(results[name], holders)
    return results


def own_share(layer, results):
    return {
        name: layer.experts.as_local(name.removeprefix("experts."), value)
        if name.startswith("experts.")
        else value
        for name, value in results.items()
    }


def one_by_one(whole, data):
    """This rank's output and input gradient, and the parameters' gradients over all batches."""
    steps = [step(whole, batch) for batch in data]
    totals = {name: sum(each[name] for each in steps) for name, _ in whole.named_parameters()}
    return steps[dist.get_rank()] | totals


def matches_one_process(edit, layout, lengths=UNEVEN, backend="torch"):
    (whole, layer), data = pair(edit, layout, backend), batches(lengths)
    found, again = (summed_over_ranks(layer, step(layer, data[dist.get_rank()])) for _ in "12")
    assert_close(found, own_share(layer, one_by_one(whole, data)))
    assert_close(again, found, 0)


def one_rank_holds_every_chosen_expert(layout):
    whole, layer = pair(cases.BIASED, layout)
    for each in whole, layer:
        each.router.expert_bias[:2] += 10
    found = summed_over_ranks(layer, step(layer, batches()[dist.get_rank()]))
    assert_close(found, own_share(layer, one_by_one(whole, batches())))


def an_empty_input_need_not_require_a_gradient(layout):
    (whole, layer), data = pair({}, layout), batches()
    x, grad, _ = data[dist.get_rank()]
    layer(x.clone().requires_grad_(len(x) > 0)).backward(grad)
    found = summed(layer.router.weight.grad, dist.group.WORLD)
    assert_close({"router": found}, {"router": one_by_one(whole, data)["router.weight"]})


def flex_sends_a_token_once_to_each_rank():
    size, x, sent = dist.get_world_size(), make_batch(dist.get_rank())[0], {}
    for kind in "flex", "alltoall":
        layer = make_layer({"moe_router_topk": 6}, spread(size, dispatcher=kind))
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            layer(x)
        rows = (call.args[1] for call in spy.call_args_list)
        sent[kind] = next(len(row) for row in rows if row.shape[1:] == (cases.HIDDEN,))
    owners = layer.router(x).expert_ids // (8 // size)
    assert sent == {"flex": sum(len(row.unique()) for row in owners), "alltoall": owners.numel()}


def _as_one_batch(edit, layout, data, **groups):
    """The ranks together must act as one process does on all their tokens."""
    whole, layer = pair(edit, layout, **groups)
    found = summed_over_ranks(layer, step(layer, data[dist.get_rank()]))
    statistics = layer.statistics(all_ranks=True)
    layer.finish_step()

    xs, grads, _ = zip(*data, strict=True)
    expected = own_share(layer, step(whole, (torch.cat(xs), torch.cat(grads), {})))
    for name in "y", "x":
        expected[name] = expected[name].split([len(x) for x in xs])[dist.get_rank()]
    assert_close(found, expected)
    assert_close(statistics.losses, whole.statistics().losses)
    assert torch.equal(statistics.tokens_per_expert, whole.statistics().tokens_per_expert)
    whole.finish_step()
    assert_close(layer.router.state_dict(), whole.router.state_dict())


def global_statistics_cover_every_rank(layout):
    _as_one_batch(cases.BIASED | cases.balancing("global_aux_loss"), layout, batches())


def ranks_share_sequences(edit):
    _as_one_batch(edit, spread(2), batches([4] * 4), sequence_group=dist.group.WORLD)


def quantiles_are_averaged_over_ranks_that_had_tokens():
    (whole, layer), data = pair(cases.QUANTILES, spread(2)), batches((8, 0, 4, 12))
    step(layer, data[dist.get_rank()])
    layer.finish_step()
    one_by_one(whole, data)
    whole.finish_step()
    assert_close(layer.router.state_dict(), whole.router.state_dict())


def forced_skew_is_the_same_on_every_rank():
    layer = make_layer({"moe_router_force_biased": 1e4}, spread(2))
    torch.manual_seed(dist.get_rank())
    favoured = layer.router(make_batch()[0]).expert_ids.sort().values[0]
    assert torch.equal(summed(favoured, dist.group.WORLD), favoured * dist.get_world_size())


def pipeline_stages_keep_to_their_own_groups():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "ep"))
    whole, layer = pair(
        cases.BIASED, spread(2), ep_group=mesh.get_group("ep"), replica_group=_alone()
    )
    step(layer, batches()[dist.get_rank()])
    found = layer.statistics(all_ranks=True).tokens_per_expert
    first = dist.get_rank() // 2 * 2
    for batch in batches()[first : first + 2]:
        step(whole, batch)
    assert torch.equal(found, whole.statistics().tokens_per_expert)


def groups_from_the_caller():
    """ETP is the outer axis here, unlike in the groups made from the world."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("etp", "ep"))
    groups = {"ep_group": mesh.get_group("ep"), "etp_group": mesh.get_group("etp")}
    whole, layer = pair({}, spread(2, 2), **groups)
    found = summed_over_ranks(layer, step(layer, batches()[dist.get_rank()]))
    state = {name: _whole(value) for name, value in layer.state_dict().items()}
    assert_close(found, own_share(layer, one_by_one(whole, batches())))
    assert_close(state, whole.state_dict(), 0)

    replicated = build_moe_layer(make_config(spread(2)), "cpu", ep_group=groups["ep_group"])
    step(replicated, make_batch())
    with pytest.raises(ValueError, match="pass replica_group"):
        average_expert_gradients(replicated)


def misfits_raise_before_any_collective():
    if dist.get_rank() == 0:  # a collective would leave this rank waiting
        size = dist.get_world_size()
        with pytest.raises(ConfigError, match=f"world size is {size}") as raised:
            build_moe_layer(make_config(spread(8)), "cpu")
        assert raised.value.diagnostics[0].fix["expert_model_parallel_size"] == size
        with pytest.raises(ConfigError, match=f"ep_group has {size} ranks"):
            build_moe_layer(make_config(spread(8)), "cpu", ep_group=dist.group.WORLD)
        with pytest.raises(ConfigError, match="etp_group was not given"):
            build_moe_layer(make_config(spread(size, 2)), "cpu", ep_group=dist.group.WORLD)


def initialization_ignores_the_layout_and_other_ranks_seeds(layout):
    torch.manual_seed(0)
    whole = build_moe_layer(make_config(cases.SHARED), "cpu")
    torch.manual_seed(dist.get_rank())
    layer = build_moe_layer(make_config(cases.SHARED, layout), "cpu")
    found = {name: parameter.detach() for name, parameter in layer.named_parameters()}
    assert_close(found, own_share(layer, whole.state_dict()), 0)


def a_ranks_own_megatron_state_loads(layout):
    whole, layer = pair({}, layout)
    twin = copy.deepcopy(layer)
    twin.reset_parameters()
    twin.load_megatron_state_dict(layer.megatron_state_dict())
    assert "experts.linear_fc1.weight0" in layer.megatron_state_dict()
    found = {name: parameter.detach() for name, parameter in twin.named_parameters()}
    assert_close(found, own_share(layer, whole.state_dict()), 0)


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _with_fsdp(model):
    """The recipe of docs/distributed.md."""
    for layer in model:
        replicas = DeviceMesh.from_group(layer.groups.replicas, "cpu")
        fully_shard(layer.experts, mesh=replicas)
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def checkpoint_loads_at_other_sizes(edit, saved, loaded, fsdp=False):
    wrap = _with_fsdp if fsdp else lambda model: model
    whole, layer = pair(edit, saved)
    folder = "-".join(map(str, [next(iter(edit)), *saved.values(), *loaded.values(), fsdp]))
    dcp.save(get_model_state_dict(wrap(nn.Sequential(layer))), checkpoint_id=folder)

    model = wrap(nn.Sequential(build_moe_layer(make_config(edit, loaded), "cpu")))
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state)
    x = make_batch(dist.get_rank())[0]
    with torch.no_grad():
        assert_close({"y": model(x)}, {"y": whole(x)})


def optimizer_state_loads_at_other_sizes():
    (whole, saving), (_, loading) = pair({}, spread(2, 2)), pair({}, spread(4))
    moment = saving.experts.w1.detach().square()
    dcp.save({"moment": saving.experts.as_global("w1", moment)}, checkpoint_id="moment")
    state = {"moment": loading.experts.as_global("w1", torch.empty_like(loading.experts.w1))}
    dcp.load(state, checkpoint_id="moment")
    expected = loading.experts.as_local("w1", whole.experts.w1.square())
    assert torch.equal(loading.experts.as_local("w1", state["moment"]), expected)


def one_ranks_file_does_not_load_on_another(layout):
    _, layer = pair({}, layout)
    name = f"{'-'.join(map(str, layout.values()))}-{{}}.pt".format
    torch.save(layer.state_dict(), name(dist.get_rank()))
    dist.barrier()
    own, next_ranks = (
        torch.load(name((dist.get_rank() + n) % dist.get_world_size())) for n in (0, 1)
    )
    layer.load_state_dict(own)
    with pytest.raises(ValueError, match="not this rank's"):
        layer.load_state_dict(next_ranks)


def wrappers_that_would_mix_experts_are_refused():
    model = nn.Sequential(pair({}, spread(2))[1])
    before = model[0].experts.w1.clone()
    with pytest.raises(RuntimeError, match="exclude_experts_from_ddp"):
        DistributedDataParallel(model)
    assert torch.equal(model[0].experts.w1, before)
    with pytest.raises(RuntimeError, match=r"fully_shard\(layer.experts"):
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def the_optimizer_is_checkpointed_whole(saved, loaded):
    def trained(layout, seed):
        whole, layer = pair({}, layout)
        optimizer = torch.optim.Adam(layer.parameters())
        for name, parameter in layer.named_parameters():
            grad = whole.get_parameter(name).detach() + seed
            spread = name.startswith("experts.")
            parameter.grad = layer.experts.as_local(name[-2:], grad).clone() if spread else grad
        optimizer.step()
        return layer, optimizer

    folder = "-".join(map(str, ["optimizer", *saved.values(), *loaded.values()]))
    dcp.save({"optimizer": get_state_dict(*trained(saved, 0))[1]}, checkpoint_id=folder)
    (layer, optimizer), (same, expected) = trained(loaded, 1), trained(loaded, 0)
    state = {"optimizer": get_state_dict(layer, optimizer)[1]}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(layer, optimizer, state["optimizer"])
    fresh = torch.optim.Adam(layer.parameters())
    fresh.load_state_dict(copy.deepcopy(expected.state_dict()))
    fresh.step()
    found = optimizer.state[layer.experts.w1]["exp_avg"]
    assert torch.equal(found, expected.state[same.experts.w1]["exp_avg"])
    assert fresh.state[layer.experts.w1]["exp_avg"].shape == found.shape


def _with_adapters(layer, seed, fsdp):
    torch.manual_seed(seed)
    model = nn.Sequential(layer)
    adapt(model)
    layer.router.requires_grad_()  # DDP refuses a model in which it has nothing to do
    return _with_fsdp(model) if fsdp else DistributedDataParallel(exclude_experts_from_ddp(model))


def _adapters_of(layer):
    named = layer.named_parameters()
    return {name: _whole(each.detach()).clone() for name, each in named if "lora_" in name}


def _of_all_experts(layer):
    """The adapters as one process holds them: the experts come first in A, and last in B."""
    found = {}
    for name, own in _adapters_of(layer).items():
        parts = all_gather(own[None], layer.groups.ep)
        side_by_side = parts.unflatten(2, (-1, layer.share.held)).permute(1, 2, 0, 3)
        found[name] = parts.flatten(0, 1) if "lora_A" in name else side_by_side.flatten(1)
    return found


def adapters_train_as_in_one_process(fsdp):
    """Each rank draws other adapters, as it does where the seed depends on the rank."""
    whole, layer = pair({}, spread(2))
    model = _with_adapters(layer, dist.get_rank(), fsdp)
    adapt(whole)
    whole.load_state_dict(start := _of_all_experts(layer), strict=False)
    x, grad, _ = batches()[dist.get_rank()]
    model(x).mul(grad).sum().backward()
    average_expert_gradients(model)
    for x, grad, _ in batches():
        whole(x).backward(grad / dist.get_world_size())
    for each in model, whole:
        torch.optim.SGD(each.parameters(), lr=1.0).step()
    moved = [
        {name: end[name] - start[name] for name in start}
        for end in (_of_all_experts(layer), _adapters_of(whole))
    ]
    assert_close(*moved, 1e-4)
    assert [bool(each.any()) for each in moved[0].values()] == [True] * 4


def every_ranks_adapters_are_checkpointed(layout, fsdp):
    def trained(seed):
        layer = pair({}, layout)[1]
        model = _with_adapters(layer, seed + dist.get_rank(), fsdp)
        optimizer = torch.optim.Adam(each for each in model.parameters() if each.requires_grad)
        step_on(model, optimizer)
        return layer, model, optimizer

    def step_on(model, optimizer):
        optimizer.zero_grad()
        model(make_batch(dist.get_rank())[0]).square().sum().backward()
        average_expert_gradients(model)
        optimizer.step()

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    (saved, *saving), (loaded, *loading) = trained(0), trained(10)
    folder = "-".join(map(str, ["adapters", *layout.values(), fsdp]))
    dcp.save(state_of(*saving), checkpoint_id=folder)
    dcp.load(state := state_of(*loading), checkpoint_id=folder)
    set_state_dict(*loading, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step_on(*saving)
    step_on(*loading)
    assert_close(_adapters_of(loaded), _adapters_of(saved), 0)


def data_parallel_training(layout, fsdp):
    """Two steps of two micro-batches end where one process does on the mean over ranks."""
    whole, layer = pair(cases.DEEPSEEK, layout)
    model = nn.Sequential(layer)
    model = _with_fsdp(model) if fsdp else DistributedDataParallel(exclude_experts_from_ddp(model))
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, whole))
    for _ in range(2):
        for data in batches(), batches(UNEVEN[::-1]):
            x, grad, _ = data[dist.get_rank()]
            model(x).mul(grad).sum().backward()
            whole.set_loss_scale(1 / len(data))
            for x, grad, _ in data:
                whole(x).backward(grad / len(data))
        average_expert_gradients(model)
        for optimizer, each in (ours, layer), (theirs, whole):
            optimizer.step()
            optimizer.zero_grad()
            each.finish_step()
    found = {name: _whole(value) for name, value in layer.state_dict().items()}
    assert_close(found, whole.state_dict())
