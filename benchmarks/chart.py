"""Draws a row for each suite: a dot for each case's ratio, and a bar from 1 to their geometric mean."""

import statistics

from matplotlib.figure import Figure


def draw(ratios, peers, path):
    suites = {}
    for case, ratio in ratios.items():
        suites.setdefault(case.suite, []).append(ratio)
    means = [statistics.geometric_mean(values) for values in suites.values()]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(suites)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        range(len(means)), [mean - 1 for mean in means], left=1, color="#9ecae1", label="geometric mean"
    )
    dots = [(value, row) for row, values in enumerate(suites.values()) for value in values]
    axes.scatter(*zip(*dots, strict=True), s=9, color="#08306b", zorder=2, label="one case")
    axes.set_yticks(range(len(means)), [f"{name}  {x:.2f}x" for name, x in zip(suites, means, strict=True)])
    axes.set_ylim(len(means) - 0.4, -0.6)
    axes.set_xscale("log")
    axes.set_xticks((1, 2, 5, 10, 20), ("1x", "2x", "5x", "10x", "20x"))
    axes.set_xlim(min(0.85, 0.8 * min(ratios.values())), 1.3 * max(ratios.values()))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(f"Speed against the fastest of {', '.join(peers)}", fontsize=10)
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0.9))
    figure.savefig(path, dpi=110)
