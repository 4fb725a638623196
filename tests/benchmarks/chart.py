"""Draws what `bookkeeping.py --json` wrote: one panel of bars for each cost.

python tests/benchmarks/chart.py figures.json docs/images/bookkeeping.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from bookkeeping import DRIVERS, HIT_RATE
from matplotlib.figure import Figure

OURS, THEIRS, INK = "#1f6feb", "#afb8c1", "#1f2328"
STYLE = {"font.size": 9, "text.color": INK, "svg.fonttype": "none", "svg.hashsalt": "kvflow"}


def draw_panel(axes, title, cells):
    costs = {name: cells[name] for name in DRIVERS if name in cells}
    colors = [OURS if name == "kvflow" else THEIRS for name in costs]
    bars = axes.barh(list(costs), list(costs.values()), height=0.7, color=colors)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.2 * max(costs.values())))
    axes.invert_yaxis()
    axes.tick_params(length=0, labelcolor=INK)
    axes.spines[:].set_visible(False)


def draw(table):
    costs = {row: cells for row, cells in table.items() if row != HIT_RATE}
    lines = -(-len(costs) // 2)
    figure = Figure(figsize=(7.5, 1.05 * lines + 0.3), layout="constrained")
    grid = figure.add_gridspec(lines, 2, hspace=0.08)
    for number, (row, cells) in enumerate(costs.items()):
        draw_panel(figure.add_subplot(grid[number]), row, cells)
    figure.supxlabel("CPU time and memory; less is better. Each panel has its own scale.", size=9)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", type=Path)
    parser.add_argument("image", type=Path, help="a .svg or .png file")
    options = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        figure = draw(json.loads(options.figures.read_text()))
        figure.savefig(options.image, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
