"""Draws the README's plot from the tables of docs/performance.md: `python -m benchmarks.plot`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {"## Memory": "Bytes per parameter of a step", "## A training window": "ms per window"}

if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text("utf-8")
    figure = Figure(figsize=(9, 2.2), layout="constrained")
    for axes, (heading, title) in zip(
        figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True
    ):
        lines = page.split(heading)[1].splitlines()
        gated, exact = [line.split("|")[2:5] for line in lines if line.startswith("| `")][:2]
        names = ["optax.MultiSteps", "optax.microbatch", "accumulate(adamw)", "gated_adamw"]
        values = [float(cell) for cell in (gated[1], gated[2], exact[0], gated[0])]
        axes.bar_label(axes.barh(names, values, color=["0.7", "0.7", "C0", "C0"]), padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.12 * max(values)), ylim=(3.6, -0.6))
    figure.savefig(DOCS / "headline.png", dpi=100)
