"""Rules about moeconf's own choice of backend."""

from moeconf.config.subject import Subject, Unknown
from moeconf.model.backend import choose_backend
from moeconf.rules.declare import STOPS_THE_LAYER, Problem, Problems, launch_error


@launch_error(
    "BKD001",
    hint="Set moe_backend to auto or torch, or choose by device: {cuda: triton, npu: torch}.",
    bad={"num_moe_experts": 8, "moe_grouped_gemm": True, "moe_backend": "triton"},
    fix={"moe_backend": "auto"},
    env={"device": "npu"},
    tags=(STOPS_THE_LAYER,),
)
def triton_cannot_run(c: Subject) -> Problems:
    """The Triton kernels need a CUDA device, Triton and moe_grouped_gemm. A config that asks for
    them by name never falls back to the slower torch backend."""
    if c.moe_backend in ("auto", "torch"):
        return
    backend = choose_backend(c, c.env)
    if backend.name == "triton" and backend.obstacles:
        message = f"{backend.reason}, but {' and '.join(backend.obstacles)}"
        fields: tuple[str, ...] = ("moe_backend", "device")
        if c.moe_grouped_gemm:
            yield Problem(message, fields)
        else:
            hint = f"Triton needs moe_grouped_gemm: true. {triton_cannot_run.hint}"
            yield Problem(
                message, (*fields, "moe_grouped_gemm"), hint, [{"moe_grouped_gemm": True}]
            )
    elif c.env.device is None:
        raise Unknown("device")
