"""Choosing the FP8 GEMMs, and saying why."""

import functools

import torch

from moeconf.model.kernel_families import TUNED_FOR_FP8, TunedFamily, name_gpus
from moeconf_kernels.fused import families, hardware, sort
from moeconf_kernels.fused.families import Choice
from moeconf_kernels.fused.fp8 import portable
from moeconf_kernels.fused.fp8.interface import Family
from moeconf_kernels.fused.fp8.quantize import quantize_tokens, quantize_weight
from moeconf_kernels.fused.interpreter import INTERPRETED
from moeconf_kernels.fused.probe import require_close, unobserved


def family_for(device: torch.device) -> Family:
    return families.announced(choose(device))


def choose(device: torch.device) -> Choice[Family]:
    require_support(device)
    if reason := families.why_only_portable():
        return Choice("portable", reason, portable)
    return _on_this_triton(TUNED_FOR_FP8[hardware.gpu_of(device).capability])


def require_support(device: torch.device) -> None:
    if not (INTERPRETED or hardware.gpu_of(device).capability in TUNED_FOR_FP8):
        raise RuntimeError(
            f"the FP8 kernels need {name_gpus(TUNED_FOR_FP8)}, not "
            f"{torch.cuda.get_device_name(device)}. "
            "reference_experts computes the same in plain torch on any device."
        )


@functools.cache
def _on_this_triton(tuned: TunedFamily) -> Choice[Family]:
    return families.if_it_works(tuned, f"fp8.{tuned.name}", portable, require_agreement)


def require_agreement(candidate: Family, trusted: Family, device: str = "cuda") -> None:
    """On partial tiles, and more steps than the pipeline has stages."""
    tokens, columns, depth, experts = 1100, 384, 640, 2
    generator = torch.Generator().manual_seed(0)  # the caller's random state stays as it is

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16)

    with unobserved():
        routing = sort.sort_slots(draw(tokens, experts).argmax(1, keepdim=True), experts)
        rows, transposed = quantize_tokens(draw(tokens, depth), routing, True, True)
        assert rows is not None
        assert transposed is not None
        weight, bias = quantize_weight(draw(experts, columns, depth)), draw(experts, columns)

        def results(family: Family) -> list[torch.Tensor]:
            gradient = bias.new_empty(experts, depth, depth)
            family.wgrad(transposed, transposed, routing, gradient)
            return [family.gemm(rows, weight, bias, None, routing, bias.dtype), gradient]

        require_close(results(candidate), results(trusted))
