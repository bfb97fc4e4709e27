"""How fast each device computes and communicates, from its maker's data sheet."""

from typing import NamedTuple

from moeconf.environment import Environment

_TERA, _GIGA = 1e12, 1e9


class Rates(NamedTuple):
    """Operations and bytes a second for one GPU. Links count one direction."""

    flops: float
    """Dense, in 16 bits."""
    memory: float
    node_link: float
    network_link: float
    gpus_per_node: int
    """The GPUs that `node_link` joins: a server's, or the part of a rack that jobs use."""


class DataSheet(NamedTuple):
    """`Rates` in the units in which makers give them."""

    tflops: float
    memory_tb_s: float
    node_link_gb_s: float
    network_link_gb_s: float
    gpus_per_node: int


_SHEETS = {
    "v100 v100s": (125, 0.9, 150, 12.5, 8),
    "t4": (65, 0.3, 16, 6, 4),
    "a100 a100-80gb": (312, 2.0, 300, 25, 8),
    "a100-40gb": (312, 1.6, 300, 25, 8),
    "a800": (312, 2.0, 200, 25, 8),
    "a30": (165, 0.9, 32, 12.5, 8),
    "a10 a10g a5000": (125, 0.6, 32, 12.5, 8),
    "a40 a6000": (150, 0.7, 32, 12.5, 8),
    "rtx3090": (71, 0.9, 32, 6, 8),
    "l4": (121, 0.3, 32, 12.5, 8),
    "l20": (119, 0.9, 32, 12.5, 8),
    "l40 rtx4090": (170, 0.9, 32, 12.5, 8),
    "l40s rtx6000ada": (362, 0.9, 32, 12.5, 8),
    "rtx5090": (210, 1.8, 64, 12.5, 8),
    "rtxpro6000": (500, 1.8, 64, 25, 8),
    "h100": (989, 3.35, 450, 50, 8),
    "h100-nvl h200-nvl": (835, 3.9, 64, 25, 8),
    "h800": (989, 3.35, 200, 50, 8),
    "h20 h20-3e": (148, 4.0, 450, 25, 8),
    "h200": (989, 4.8, 450, 50, 8),
    "gh200 gh200-120gb gh200-480gb": (989, 4.0, 450, 25, 4),
    "b100": (1750, 8.0, 900, 50, 8),
    "b200": (2250, 8.0, 900, 50, 8),
    "b300": (2250, 8.0, 900, 100, 8),
    "gb200": (2500, 8.0, 900, 50, 64),
    "gb300": (2500, 8.0, 900, 100, 64),
    "mi210": (181, 1.6, 32, 12.5, 8),
    "mi250x": (191, 1.6, 100, 12.5, 8),
    "mi300x mi325x": (1307, 5.3, 448, 50, 8),
    "mi350x mi355x": (2500, 8.0, 538, 50, 8),
    "910b 910b1 910b2 910b3 910b4 910c": (313, 1.6, 196, 25, 8),
}
SHEETS = {name: DataSheet(*sheet) for names, sheet in _SHEETS.items() for name in names.split()}


def rates_of(env: Environment) -> Rates | None:
    """None unless the target names a model of device. What it says of its links counts."""
    if env.accelerator is None or env.accelerator.name not in SHEETS:
        return None
    sheet = SHEETS[env.accelerator.name]
    return Rates(
        flops=sheet.tflops * _TERA,
        memory=sheet.memory_tb_s * _TERA,
        node_link=(env.node_link or sheet.node_link_gb_s) * _GIGA,
        network_link=(env.network_link or sheet.network_link_gb_s) * _GIGA,
        gpus_per_node=env.gpus_per_node or sheet.gpus_per_node,
    )
