"""The chart of docs/performance.md."""

COLOURS = ("#1b6ca8", "#9aa5b1", "#d0d6dc")


def draw_chart(shares: dict[str, dict[str, float]], hardware: str, path: str) -> None:
    """`shares` holds, for each shape and contender, the bound's time over the contender's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, (name, colour) in enumerate(zip(next(iter(shares.values())), COLOURS, strict=True)):
        places = [place + 0.28 * (index - 1) for place in range(len(shares))]
        heights = [each[name] for each in shares.values()]
        bars = axes.bar(places, heights, 0.26, color=colour, label=name.strip("`"))
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="cuBLAS bound")
    axes.set_xticks(range(len(shares)), list(shares), fontsize=9)
    axes.set_ylim(0, 1.08)
    axes.set_ylabel("speed, as a share of the bound")
    axes.set_title(f"Routed experts, forward and backward in bf16 ({hardware})", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
