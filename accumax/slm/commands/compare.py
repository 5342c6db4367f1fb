"""Several methods on the same batches."""

import dataclasses
from pathlib import Path

from rich.console import Console
from rich.table import Table

from accumax.slm.train import plots, trainer
from accumax.slm.train.folder import claim
from accumax.slm.train.settings import Settings, format_bytes


def compare_runs(runs: list[Settings], out: Path | None, console: Console) -> None:
    """Trains each in a folder of its own. The batches depend only on the data and the seed."""
    with claim(out, "compare") as folder:
        _compare(runs, folder, console)


def _compare(runs: list[Settings], out: Path, console: Console) -> None:
    # A clip on only some would be taken for a difference between the methods.
    clip = min(settings.clip for settings in runs)
    runs = [dataclasses.replace(settings, clip=clip) for settings in runs]
    table = Table("method", "validation loss", "state bytes", "step memory", "tokens/s")
    histories = {}
    for settings in runs:
        with console.status(f"Training with {settings.method}"):
            result = trainer.train(settings, out / settings.method, Console(quiet=True))
        histories[settings.method] = result.history
        table.add_row(
            settings.method,
            f"{result.history[-1]['val_loss']:.4f}",
            f"{result.state_bytes:,}",
            format_bytes(result.step_bytes),
            f"{result.tokens_per_second:,.0f}",
        )
    plots.plot_curves(histories, out / "curves.png")
    clipped = f"All were clipped to norm {clip:g}." if clip else "None was clipped."
    console.print(table, f"{clipped} The plot is {out / 'curves.png'}.")
