"""The charts of docs/performance.md."""

COLOURS = {
    "moeconf": "#1b6ca8",
    "portable": "#7fb5dc",
    "SonicMoE": "#e08a3c",
    "LlamaFactory": "#8793a0",
    "grouped_mm": "#cbd2d9",
}


def draw_chart(times: dict[str, dict[str, float]], hardware: str, path: str) -> None:
    """`times` holds, for each shape, the time of the bound and then of each contender."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4), layout="constrained")
    axes = figure.subplots()
    _, *contenders = next(iter(times.values()))
    step = 0.9 / len(contenders)
    for index, name in enumerate(contenders):
        places = [place + step * (index + 0.5) - 0.45 for place in range(len(times))]
        heights = [row["bound"] / row[name] for row in times.values()]
        label = "moeconf, portable kernels" if name == "portable" else name
        bars = axes.bar(places, heights, 0.92 * step, color=COLOURS[name], label=label)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="cuBLAS bound")
    axes.set_xticks(range(len(times)), [name.replace("/", ",\none ") for name in times], fontsize=9)
    axes.set_ylim(0, 1.08)
    axes.margins(x=0.01)
    axes.set_ylabel("speed, as a share of the bound")
    axes.set_title(f"Routed experts, forward and backward in bf16 ({hardware})", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(contenders) + 1, frameon=False)
    figure.savefig(path, dpi=100)


LOSS_LINES = {
    "Transformer Engine": {"color": "#e08a3c", "linewidth": 2.4},
    "its CUTLASS GEMMs": {"color": "#8793a0", "linewidth": 0.9},
    "moeconf": {"color": COLOURS["moeconf"], "linewidth": 0.9},
}


def draw_losses(curves: dict[tuple[str, str], list[float]], hardware: str, path: str) -> None:
    """`curves` holds the losses by precision and experts. Below each plot are the differences."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    precisions = list(dict.fromkeys(precision for precision, _ in curves))
    grid = figure.subplots(2, len(precisions), sharex=True, sharey="row", height_ratios=[3, 1])
    for (precision, experts), losses in curves.items():
        above, below = grid[:, precisions.index(precision)]
        steps = range(1, len(losses) + 1)
        above.plot(steps, losses, label=experts, **LOSS_LINES[experts])
        above.set_title(precision, fontsize=10)
        theirs = curves[precision, "Transformer Engine"]
        percent = [100 * (loss / other - 1) for loss, other in zip(losses, theirs, strict=True)]
        below.plot(steps, percent, **LOSS_LINES[experts])
        below.set_xlabel("step")
    grid[0, 0].set_ylabel("loss, nats a byte")
    grid[1, 0].set_ylabel("difference, %")
    grid[0, 0].legend(frameon=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Training loss ({hardware})", fontsize=10)
    figure.savefig(path, dpi=100)
