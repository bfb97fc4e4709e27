"""A MoE layer under the bridges' own adapters, with the fused experts and without.

The bridges patch Megatron as they are imported, so `run_all` is for a process of its own.
"""

import sys
import traceback
import warnings
from functools import partial

import torch
from torch import nn

from moeconf_kernels.megatron.notices import warn_of_fallback
from tests.megatron_experts.bridges import Stubs, import_bridge
from tests.megatron_experts.with_transformer_engine import (
    HIDDEN,
    SEQUENCE,
    assert_all_close,
    jobs,
    normal,
    one_rank,
    small_config,
)

BOTH = ["linear_fc1", "linear_fc2"]
TOLERANCE = 2e-2
ACCUMULATING = {"gradient_accumulation_fusion": True}
NOT_ACCUMULATING = {"gradient_accumulation_fusion": False}


def by_bridge(model, targets=BOTH, **options):
    import_bridge()
    from megatron.bridge.peft.lora import LoRA

    LoRA(target_modules=targets, dim=8, alpha=12, **options)(model)


def by_swift(model, targets=BOTH, **options):
    import mcore_bridge  # noqa: F401  (it teaches PEFT Megatron's layers)
    import peft

    for linear in linears_of(model.mlp):
        linear.is_expert = True  # as it marks them in the models that it builds
    config = peft.LoraConfig(r=8, lora_alpha=12, target_modules=targets, **options)
    peft.inject_adapter_in_model(config, model)


def adapted_layer(adapt, fused, settings, **ddp_settings):
    layer = jobs.build_layer(small_config(**settings), fused)
    model = nn.Module()
    model.mlp = layer  # Bridge tells experts by their path
    adapt(model)
    layer.cuda()
    for seed, (name, parameter) in enumerate(layer.named_parameters()):
        if parameter.requires_grad or "bias" in name:  # B starts at zero
            parameter.data.copy_(0.1 * normal(*parameter.shape, seed=seed))
    ddp = jobs.in_ddp(layer, **ddp_settings)
    layer.set_is_first_microbatch()
    return layer, ddp


def micro_batch(layer, seed):
    x, grad_y = normal(2, SEQUENCE, 2, HIDDEN, seed=seed)
    y, _ = layer(x.requires_grad_())
    ran_fused = jobs.fused_layers(y) > 0
    y.backward(grad_y)
    return ran_fused, {f"y{seed}": y.detach(), f"x{seed}": x.grad}


def two_micro_batches(layer, ddp, between):
    with ddp.no_sync():
        first, of_first = micro_batch(layer, 0)
        between(layer)
        second, of_second = micro_batch(layer, 1)
    trained = {name: each for name, each in layer.named_parameters() if each.requires_grad}
    assert all(each.main_grad.any() and each.grad is None for each in trained.values())
    gradients = {name: each.main_grad for name, each in trained.items()}
    return [first, second], of_first | of_second | gradients


def compare(adapt, *, fused=(1, 1), warning=None, between=id, ddp=None, **settings):
    """Outputs and gradients must be those of the adapters' own forward pass."""
    settings = NOT_ACCUMULATING | settings
    _, expected = two_micro_batches(*adapted_layer(adapt, False, settings, **ddp or {}), between)
    warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".* too far apart in memory")  # that is up to CUDA
        ran, found = two_micro_batches(*adapted_layer(adapt, True, settings, **ddp or {}), between)
    ours = [str(each.message) for each in caught if "moeconf" in str(each.message)]
    assert ran == list(fused), ours
    assert len(ours) == (warning is not None), ours
    assert all(warning in each for each in ours), ours
    assert_all_close(found, expected, TOLERANCE)


def linears_of(layer):
    return layer.experts.linear_fc1, layer.experts.linear_fc2


def disable_bridge(layer):
    for wrapper in linears_of(layer):
        wrapper.disable_adapter_layers()


def merge_swift(layer, then_disable=False):
    for wrapper in linears_of(layer):
        wrapper.merge()
        wrapper.enable_adapters(not then_disable)


def watched_at_first(model):
    """A hook makes the first micro-batch take the adapters' own way."""
    by_swift(model)
    factor = model.mlp.experts.linear_fc1.lora_A["default"]
    handle = factor.register_forward_hook(lambda *_: handle.remove())


def shared_with_accumulation():
    """Megatron's linear layers would need Apex for it, so the other side goes through `.grad`."""

    def adapt(model):
        by_bridge(model)
        layer = model.mlp
        for wrapper in linears_of(layer) if hasattr(layer.experts, "ran_fused") else ():
            wrapper.adapter.linear_in.gradient_accumulation_fusion = True
            wrapper.adapter.linear_out.gradient_accumulation_fusion = True

    compare(adapt, ddp={"overlap_grad_reduce": True})


def gathers_parameters_in_order(adapt):
    """Under `overlap_param_gather`, DDP's hook on a module waits for that module's parameters."""

    def order_of_hooks(fused):
        layer, _ddp = adapted_layer(adapt, fused, NOT_ACCUMULATING, overlap_param_gather=True)
        fired = []

        def note(name, *_):
            fired.append(name)

        note.__module__ = "megatron.core.distributed.distributed_data_parallel"
        for name, module in layer.experts.named_modules():
            if list(module.parameters(recurse=False)):
                module.register_forward_pre_hook(partial(note, name))
        assert micro_batch(layer, 0)[0] == fused
        return fired

    assert order_of_hooks(True) == order_of_hooks(False) != []


def with_a_new_option(model):
    by_bridge(model)
    from moeconf_kernels.megatron import adapters

    adapters._known_classes.clear()
    # The wrapper calls a method of this name, which now looks like a setting of its own.
    model.mlp.experts.linear_fc1.contiguous = True


UNFUSED = {"fused": (0, 0)}
SCENARIOS = {
    "megatron.bridge": {
        "one for all": partial(compare, by_bridge),
        "one for all, into main_grad": shared_with_accumulation,
        "one each": partial(compare, partial(by_bridge, share_expert_adapters=False)),
        "shared outer": partial(compare, partial(by_bridge, experts_shared_outer_loras=True)),
        "gathering": partial(
            gathers_parameters_in_order, partial(by_bridge, share_expert_adapters=False)
        ),
        "fc2 alone": partial(compare, partial(by_bridge, targets=["linear_fc2"])),
        "disabled": partial(compare, by_bridge, between=disable_bridge),
        "dropout": partial(compare, partial(by_bridge, dropout=0.1), warning="dropout", **UNFUSED),
        "a new option": partial(compare, with_a_new_option, warning="the option", **UNFUSED),
    },
    "mcore_bridge": {
        "through grad": partial(compare, by_swift),
        "into main_grad": partial(
            compare, by_swift, ddp={"overlap_grad_reduce": True}, **ACCUMULATING
        ),
        "after their own pass": partial(
            compare, watched_at_first, fused=(0, 1), warning="hook", **ACCUMULATING
        ),
        "gathering": partial(gathers_parameters_in_order, by_swift),
        "fc1 alone, rsLoRA": partial(
            compare, partial(by_swift, targets=["linear_fc1"], use_rslora=True)
        ),
        "merged": partial(compare, by_swift, between=merge_swift),
        "merged and disabled": partial(
            compare, by_swift, between=partial(merge_swift, then_disable=True)
        ),
        "dropout": partial(
            compare, partial(by_swift, lora_dropout=0.1), warning="dropout", **UNFUSED
        ),
    },
}


def run_all(package, folder):
    """Saves each scenario's traceback in `folder`, or an empty string."""
    sys.meta_path.append(Stubs())
    report = dict.fromkeys(SCENARIOS[package], "")
    for _ in one_rank(folder):
        for name, scenario in SCENARIOS[package].items():
            try:
                scenario()
            except Exception:
                report[name] = traceback.format_exc()
            print(f"{package}, {name}: {report[name] or 'passed'}", flush=True)
    torch.save(report, folder / "report")
