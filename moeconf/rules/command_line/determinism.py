"""Rules about what --deterministic-mode asks of other flags, and of the environment."""

from moeconf.config.versions import Span
from moeconf.flags.arguments import Arguments
from moeconf.rules.command_line.declare import Messages, flag_rule, listed

_ALGORITHMS = ("Ring", "CollnetDirect", "CollnetChain", "^NVLS")
_VALUES = {
    ("NVTE_ALLOW_NONDETERMINISTIC_ALGO", ("0",)): Span(),
    ("CUBLAS_WORKSPACE_CONFIG", (":4096:8", ":16:8")): Span(),
    ("NCCL_EP_HT_EM_AG_SCAN_MODE", ("1",)): Span("0.20"),
    ("MAMBA_DETERMINISTIC", ("1", "")): Span(),
    ("CAUSAL_CONV1D_DETERMINISTIC", ("1", "")): Span("0.20"),
    ("NCCL_ALGO", _ALGORITHMS): Span(until="0.20"),
    ("NCCL_ALGO", (*_ALGORITHMS, "NVLS", "")): Span("0.21"),
}
"""The values that each variable may have, if it is set."""
_ROUTER_FUSION = {"--moe-router-fusion (moe_router_aux_loss_fusion)": Span("0.20", "0.20")}


@flag_rule(
    "ARG304",
    "Remove those flags; --no-moe-router-aux-loss-fusion keeps the rest of the fused router.",
    "--deterministic-mode --cross-entropy-loss-fusion",
    since="0.19",
)
def fusion_is_not_deterministic(a: Arguments) -> Messages:
    """These kernels sum in an order that varies from run to run."""
    if a.deterministic_mode:
        flags = a.flags_set("cross_entropy_loss_fusion", "tp_comm_overlap")
        flags += a.table.rows(_ROUTER_FUSION) if _fuses_aux_loss(a) else []
        if flags:
            yield f"--deterministic-mode does not work with {listed(flags)}"


@flag_rule(
    "ARG305",
    "Remove the variable, and Megatron sets a deterministic value.",
    "--deterministic-mode",
    covers=("IMP502",),
    variables={"NCCL_ALGO": "Tree"},
    since="0.19",
)
def variable_is_not_deterministic(a: Arguments) -> Messages:
    """Deterministic mode refuses variables that let NCCL, cuBLAS or a kernel pick freely."""
    if a.deterministic_mode:
        variables = a.target.env.variables or {}
        for name, allowed in a.table.rows(_VALUES):
            if name in variables and not all(
                part.strip() in allowed for part in str(variables[name]).split(",")
            ):
                yield f"--deterministic-mode is given, but {name} is {variables[name]!r}"


def _fuses_aux_loss(a: Arguments) -> bool:
    fusion = a.moe_router_aux_loss_fusion
    return bool(a.moe_router_fusion if fusion is None else fusion)


@flag_rule(
    "ARG328",
    "Add --no-moe-router-aux-loss-fusion. If your Transformer Engine has a deterministic "
    "fused_moe_aux_loss, pass --ignore ARG328.",
    "--deterministic-mode --num-experts 8 --disable-bias-linear --moe-router-fusion",
    origin="launch",
    since="0.21",
)
def aux_loss_kernel_may_not_be_deterministic(a: Arguments) -> Messages:
    """Megatron asks the installed Transformer Engine whether its fused auxiliary loss can be
    deterministic, and stops if not. It names no version that can."""
    if a.deterministic_mode and _fuses_aux_loss(a):
        yield "--deterministic-mode needs a deterministic kernel for --moe-router-fusion"


@flag_rule(
    "ARG329",
    "Set NCCL_ALGO: Ring in ENV_VARS, or remove the variable.",
    "--deterministic-mode",
    covers=("IMP502",),
    since="0.21",
    variables={"NCCL_ALGO": "NVLS"},
)
def nvls_is_not_deterministic(a: Arguments) -> Messages:
    """NVLS needs Ring beside it, and on Hopper it is refused, as is leaving the choice to NCCL."""
    value = (a.target.env.variables or {}).get("NCCL_ALGO")
    if a.deterministic_mode and value is not None:
        chosen = [part.strip() for part in str(value).split(",")]
        if "NVLS" in chosen and "Ring" not in chosen:
            yield "--deterministic-mode is given, but NCCL_ALGO has NVLS without Ring"
        elif ("NVLS" in chosen or not value) and a.target.capability[0] == 9:
            yield f"--deterministic-mode is given on Hopper, but NCCL_ALGO is {value!r}"


@flag_rule(
    "ARG319",
    "Remove those flags.",
    "--deterministic-mode --use-flash-attn",
    until="0.18",
)
def kernel_is_not_deterministic(a: Arguments) -> Messages:
    """These kernels sum in an order that varies from run to run."""
    if a.deterministic_mode and (
        flags := a.flags_set("use_flash_attn", "cross_entropy_loss_fusion")
    ):
        yield f"--deterministic-mode does not work with {listed(flags)}"


@flag_rule(
    "ARG320",
    "Set NCCL_ALGO: Ring in ENV_VARS.",
    "--deterministic-mode",
    covers=("IMP502",),
    until="0.18",
    variables={"NCCL_ALGO": "NVLS"},
)
def collective_algorithm_is_not_chosen(a: Arguments) -> Messages:
    """Deterministic mode wants NCCL_ALGO to name one algorithm, and does not set it itself."""
    if a.deterministic_mode:
        value = a.target.variable("NCCL_ALGO")
        if value not in ("Tree", *_ALGORITHMS):
            yield f"--deterministic-mode is given, but NCCL_ALGO is {value!r}"
