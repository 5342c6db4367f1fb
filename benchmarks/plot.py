"""Draws the README's plot from the table below it: `python -m benchmarks.plot`."""

from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
TITLES = "Bytes per parameter, CPU", "The same, H100 (compiled)", "ms per window, CPU"

if __name__ == "__main__":
    lines = (ROOT / "README.md").read_text("utf-8").split("## Figures")[1].splitlines()
    names, _, *rows = [line.split("|")[2:5] for line in lines if line.startswith("|")][:5]
    figure = Figure(figsize=(9, 1.7), layout="constrained")
    for axes, title, row in zip(figure.subplots(1, 3, sharey=True), TITLES, rows, strict=True):
        values = [float(cell.replace(",", "")) for cell in row]
        bars = axes.barh([name.strip(" `") for name in names], values, color=["C0", "0.7", "0.7"])
        axes.bar_label(bars, padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(values)), ylim=(2.6, -0.6))
    figure.savefig(ROOT / "docs/headline.png", dpi=100)
