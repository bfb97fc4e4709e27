"""What rules out each of Transformer Engine's attention kernels, in versions 2.9 to 2.21.

The table follows `get_attention_backend`, `nvte_get_fused_attn_backend` and the assertions of
`attn_forward_func_with_cp`. It assumes the newest cuDNN and every FlashAttention package, so a
kernel that it rules out is certainly gone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject, Unknown
from moeconf.model.attention import ALLOWED, Attention, Kernel, engine_attention, exchange_in_effect
from moeconf.model.dtype import working_dtype
from moeconf.model.layers import is_whole_job

Capability = tuple[int, int]
AMPERE, HOPPER, BLACKWELL, RTX_BLACKWELL = (8, 0), (9, 0), (10, 0), (12, 0)
GENERATIONS = (HOPPER, BLACKWELL, AMPERE, RTX_BLACKWELL)
"""Those that are tried where the target names no GPU."""
VERSIONS = range(9, 22)
"""The minor numbers of Transformer Engine 2."""

FA2, FA3, FA4 = FLASH = ("FlashAttention 2", "FlashAttention 3", "FlashAttention 4")
FUSED, UNFUSED = "fused", "unfused"
FAST = (*FLASH, FUSED)
_PACKAGES = {FA2: "flash_attn", FA3: "flash_attn_3", FA4: "flash_attn_4"}


class Call:
    """What Transformer Engine is told when one kind of layer asks for a kernel on one GPU."""

    def __init__(self, c: Subject, layer: Attention, gpu: Capability) -> None:
        self.c, self.gpu = c, gpu
        self.variables = c.env.variables or {}
        self.windowed, self.exchange = layer
        self.trains = not c.forward_only
        self.sinks = c.softmax_type != "vanilla"
        self.dropout = c.attention_dropout > 0
        self.deterministic = self.trains and (
            c.deterministic_mode or self.is_set("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
        )
        self.fp8 = bool(
            c.fp8_dot_product_attention
            and c.fp8
            and c.fp8_recipe in ("delayed", "tensorwise")
            and not self.variables.get("NVTE_DPA_FP8_RECIPE")
        )
        if not c.mla:
            self.qk = self.v = c.kv_channels
        else:
            self.qk = c.qk_head_dim + c.qk_pos_emb_head_dim
            # For packed sequences, values are padded to the size of the queries.
            self.v = self.qk if c.variable_seq_lengths else c.v_head_dim
        self.sizes, self.widest = (self.qk, self.v), max(self.qk, self.v)

    def is_set(self, name: str, value: str) -> bool:
        return str(self.variables.get(name)) == value

    def lacks(self, package: str) -> bool:
        with contextlib.suppress(Unknown):
            return not self.c.has(package)
        return False


class Limit(NamedTuple):
    kernels: tuple[str, ...]
    cause: str
    """Completes "ruled out by ...". It may name the attributes of the call `k`."""
    fields: str
    applies: Callable[[Call], object]
    since: int = VERSIONS[0]
    until: int = VERSIONS[-1]


def _in_float32(k: Call) -> bool:
    c = k.c
    # Whoever builds a model from a bare config may yet cast it.
    stated = is_whole_job(c) or (c.attention_backend != "auto" and c.env.device is not None)
    return stated and working_dtype(c) == "float32" and not c.enable_autocast


def _suits_flash_2(k: Call) -> bool:
    roomy = k.gpu in (AMPERE, HOPPER, BLACKWELL, RTX_BLACKWELL)
    return k.widest % 8 == 0 and k.widest <= (256 if roomy else 192)


def _suits_flash_3(k: Call) -> bool:
    if k.qk == k.v:
        return k.qk <= 256
    return (128 < k.qk <= 192 and 96 < k.v <= 128) or (k.qk <= 64 and k.v <= 512)


def _suits_cudnn(k: Call) -> bool:
    if k.qk % 8 or k.v % 8:
        return False
    if k.widest <= 128 or not k.trains:
        return True
    if k.gpu == HOPPER:
        return k.widest <= 256
    if BLACKWELL <= k.gpu < RTX_BLACKWELL:
        return k.sizes == (192, 128) or (k.sizes == (256, 256) and not (k.dropout or k.sinks))
    return False


def _suits_fp8(k: Call) -> bool:
    if k.qk % 16 or k.v % 16:
        return False
    if k.gpu >= BLACKWELL:
        return k.qk <= 192 and k.v <= 128
    return k.sizes == (128, 128) if k.trains else k.widest <= 256


def _generation_limits(kernel: str) -> Iterator[Limit]:
    number, package = int(kernel[-1]), _PACKAGES[kernel]
    variable = f"NVTE_FLASH_ATTN_V{number}"
    yield Limit((kernel,), f"the absence of {package}", "", lambda k: k.lacks(package))
    yield Limit((kernel,), f"{variable}=0", "", lambda k: k.is_set(variable, "0"), since=18)
    yield Limit(
        (kernel,),
        "flash_attention_version {k.c.flash_attention_version}",
        "flash_attention_version",
        lambda k: k.c.flash_attention_version not in (None, number),
        since=18,
    )


_GPU = "compute capability {k.gpu[0]}.{k.gpu[1]}"
_HEADS = "head sizes of {k.qk} (QK) and {k.v} (V)"
_SINKS = "softmax_type {k.c.softmax_type}"
_SIZES = "kv_channels qk_head_dim v_head_dim"
_FP8, _CP, _SURE = "fp8_dot_product_attention", "context_parallel_size", "deterministic_mode"

# fmt: off
LIMITS = (
    Limit(FAST, "float32", "bf16 params_dtype", _in_float32),
    Limit((UNFUSED,), "context parallelism", _CP, lambda k: k.exchange),
    # Sinks, windows and the largest logit
    Limit(FLASH, _SINKS, "softmax_type", lambda k: k.sinks),
    Limit((FUSED,), _SINKS + " with cp_comm_type {k.exchange}", "cp_comm_type softmax_type",
          lambda k: k.sinks and k.exchange not in (None, "a2a")),
    Limit(FLASH, "qk_clip", "qk_clip", lambda k: k.c.qk_clip),
    Limit(FLASH, "log_max_attention_logit", "log_max_attention_logit",
          lambda k: k.c.log_max_attention_logit),
    Limit((FUSED,), "a window with attention_dropout", "attention_dropout window_size",
          lambda k: k.windowed and k.dropout),
    Limit((FUSED,), "a window with cp_comm_type {k.exchange}", "cp_comm_type window_size",
          lambda k: k.windowed and k.exchange in ("p2p", "a2a+p2p"), since=15),
    Limit(FAST, _HEADS + " with cp_comm_type {k.exchange}", "cp_comm_type v_head_dim",
          lambda k: k.qk != k.v and exchange_in_effect(k.c, k.exchange) in ("a2a", "all_gather"),
          until=14),
    # FP8
    Limit((FA2, FA4), _FP8, _FP8, lambda k: k.fp8),
    Limit((FA3,), _FP8, _FP8, lambda k: k.fp8 and (k.trains or k.exchange)),
    Limit((UNFUSED,), _FP8, _FP8,
          lambda k: k.fp8 and (k.sinks or not k.is_set("NVTE_UnfusedDPA_Emulate_FP8", "1"))),
    Limit((FUSED, UNFUSED), f"{_FP8} with the largest logit",
          f"{_FP8} qk_clip log_max_attention_logit",
          lambda k: k.fp8 and (k.c.qk_clip or k.c.log_max_attention_logit)),
    Limit((FUSED,), f"{_FP8} on {_GPU}", f"{_FP8} device",
          lambda k: k.fp8 and (k.gpu < HOPPER or k.gpu == RTX_BLACKWELL)),
    Limit((FUSED,), f"{_FP8} with the tensorwise recipe on {_GPU}", f"{_FP8} fp8_recipe device",
          lambda k: k.fp8 and k.c.fp8_recipe == "tensorwise" and k.gpu < BLACKWELL),
    Limit((FUSED,), f"{_FP8} with {_HEADS}", f"{_FP8} {_SIZES}",
          lambda k: k.fp8 and not _suits_fp8(k)),
    Limit((FUSED,), f"{_FP8} with {_HEADS}", f"{_FP8} {_SIZES}",
          lambda k: k.fp8 and k.gpu >= BLACKWELL and k.qk > 128, until=14),
    Limit((FUSED,), f"{_FP8} with a window or sinks", f"{_FP8} window_size softmax_type",
          lambda k: k.fp8 and (k.windowed or k.sinks), until=14),
    Limit((FUSED,), f"{_FP8} with a window or sinks on {_GPU}", f"{_FP8} window_size softmax_type",
          lambda k: k.fp8 and (k.windowed or k.sinks) and k.gpu < BLACKWELL),
    Limit((FUSED,), f"{_FP8} with determinism", f"{_FP8} {_SURE}",
          lambda k: k.fp8 and k.deterministic, until=12),
    # GPUs and packages
    Limit((FA2, FUSED), _GPU, "device", lambda k: k.gpu < AMPERE),
    Limit((FA3,), _GPU, "device", lambda k: k.gpu != HOPPER),
    Limit((FA4,), _GPU, "device", lambda k: k.gpu < HOPPER),
    Limit((FA4,), "the version", "", lambda k: True, until=14),
    *(limit for kernel in FLASH for limit in _generation_limits(kernel)),
    Limit((FA3, FA4), "attention_dropout", "attention_dropout", lambda k: k.dropout),
    Limit((FA4,), "context parallelism", _CP,
          lambda k: k.exchange and not k.c.batch_invariant_mode, until=20),
    Limit((FA4,), "cp_comm_type a2a+p2p", "cp_comm_type", lambda k: k.exchange == "a2a+p2p",
          since=21),
    # Head sizes
    Limit((FA2,), _HEADS, _SIZES, lambda k: k.qk != k.v, until=16),
    Limit((FA2,), _HEADS, _SIZES, lambda k: not _suits_flash_2(k)),
    Limit((FA3,), _HEADS, _SIZES, lambda k: not _suits_flash_3(k)),
    Limit((FA4,), _HEADS, _SIZES, lambda k: k.qk > 256),
    Limit((FA4,), _HEADS, _SIZES,
          lambda k: BLACKWELL <= k.gpu < RTX_BLACKWELL and k.widest > 128 and k.sizes != (192, 128),
          until=15),
    Limit((FUSED,), f"{_HEADS} on {_GPU}", f"{_SIZES} device",
          lambda k: not (k.fp8 or _suits_cudnn(k))),
    Limit((FUSED,), f"{_HEADS} on {_GPU}", f"{_SIZES} device",
          lambda k: k.trains and k.gpu >= BLACKWELL and k.sizes == (256, 256), until=17),
    # Determinism
    Limit((FA3,), f"determinism with {_HEADS}", f"{_SURE} {_SIZES}",
          lambda k: k.deterministic and k.widest >= 256, since=15),
    Limit((FUSED,), f"determinism on {_GPU}", f"{_SURE} device",
          lambda k: k.deterministic and k.gpu < HOPPER),
    Limit((FUSED,), f"determinism on {_GPU}", f"{_SURE} device",
          lambda k: k.deterministic and k.gpu >= BLACKWELL, until=11),
    Limit((FUSED,), f"determinism on {_GPU}", f"{_SURE} device",
          lambda k: k.deterministic and k.gpu == RTX_BLACKWELL, since=15),
    Limit((FUSED,), f"determinism with attention_dropout on {_GPU}", f"{_SURE} attention_dropout",
          lambda k: k.deterministic and k.dropout and k.gpu >= BLACKWELL and not k.fp8),
    Limit((FUSED,), f"determinism with {_SINKS}", f"{_SURE} softmax_type",
          lambda k: k.deterministic and k.sinks, since=12),
)
# fmt: on


class KernelChoice(NamedTuple):
    """The outcome of one call in one version."""

    call: Call
    version: int
    ruled_out: dict[str, Limit]
    """The first limit that each kernel meets."""

    @property
    def kernel(self) -> Kernel | None:
        left = [
            kernel
            for kernel in ALLOWED[self.call.c.attention_backend]
            if not self.ruled_out.keys() >= set(FLASH if kernel == "flash" else [kernel])
        ]
        if "fused" in left and self.call.gpu >= HOPPER:  # there cuDNN is preferred
            return "fused"
        return left[0] if left else None


def versions(c: Subject) -> range:
    """The target's version, or the nearest that is modelled, or else all of them."""
    for package, release in c.env.releases().items():
        if package.replace("_", "") == "transformerengine" and release:
            minor = max((v for v in VERSIONS if release >= (2, v)), default=VERSIONS[0])
            return range(minor, minor + 1)
    return VERSIONS


def choices(c: Subject) -> Iterator[KernelChoice]:
    """One for each kind of layer, on each GPU and in each version that the target may have."""
    gpus: tuple[Capability, ...] = GENERATIONS
    with contextlib.suppress(Unknown):
        gpus = (c.capability,)
    minors = versions(c)
    for layer in engine_attention(c):
        for gpu in gpus:
            call = Call(c, layer, gpu)
            met = [limit for limit in reversed(LIMITS) if limit.applies(call)]
            for minor in minors:
                current = (limit for limit in met if limit.since <= minor <= limit.until)
                yield KernelChoice(
                    call, minor, {k: limit for limit in current for k in limit.kernels}
                )
