"""Draws each case's ratio as a bar that starts from 1."""

from matplotlib.figure import Figure


def draw(ratios, peers, path):
    figure = Figure(figsize=(8, 1.2 + 0.18 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for suite in dict.fromkeys(case.suite for case in ratios):
        rows = [(row, ratio) for row, (case, ratio) in enumerate(ratios.items()) if case.suite == suite]
        positions, values = zip(*rows, strict=True)
        bars = axes.barh(positions, [value - 1 for value in values], left=1, label=suite)
        axes.bar_label(bars, [f"{value:.2f}x" for value in values], padding=3, fontsize=8)
    axes.set_yticks(range(len(ratios)), map(str, ratios), fontsize=8)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.set_xscale("log")
    axes.set_xticks((1, 2, 5, 10, 20), ("1x", "2x", "5x", "10x", "20x"))
    axes.set_xlim(min(0.85, 0.8 * min(ratios.values())), 1.3 * max(ratios.values()))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(f"Speed against the fastest of {', '.join(peers)}", fontsize=10)
    axes.legend(loc="center right")
    figure.savefig(path, dpi=110)
