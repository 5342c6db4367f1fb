"""Loss curves."""

# A second and 25 MB that training does without.
__lazy_modules__ = ["matplotlib.figure"]

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

History = list[dict[str, Any]]


def validation_points(history: History) -> tuple[list[int], list[float]]:
    points = [(0, m["initial_val_loss"]) for m in history if "initial_val_loss" in m]
    points += [(m["step"], m["val_loss"]) for m in history if "val_loss" in m]
    return [step for step, _ in points], [loss for _, loss in points]


def plot_curves(histories: dict[str, History], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    training, validation = figure.subplots(1, 2, sharey=True)
    for (name, history), marker in zip(histories.items(), "osx+^vD*<>p", strict=False):
        training.plot([m["step"] for m in history], [m["loss"] for m in history], linewidth=0.8)
        validation.plot(*validation_points(history), marker=marker, fillstyle="none", label=name)
    training.set(title="Training", xlabel="update", ylabel="loss (nats per token)")
    validation.set(title="Held out", xlabel="update")
    validation.legend()
    for axes in (training, validation):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
