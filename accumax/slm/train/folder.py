"""A run's folder. Whenever the process dies, what is in it can be resumed.

run.json        the format's version, the settings and the data's fingerprint
base/           the model's configuration and tokenizer
checkpoints/N/  the parameters and the optimizer's state after update N
metrics.jsonl   a line per update
curves.png
model/          the trained model, once the run is finished
"""

import dataclasses
import itertools
import json
import os
from pathlib import Path
from typing import Any

import filelock

from accumax.slm.errors import UserError
from accumax.slm.train.settings import Settings

FORMAT = 1


def claim(path: Path | None, name: str) -> Path:
    """Makes `path`, or else the first free `runs/name-N`. Nothing is ever overwritten."""
    if path is not None:
        if path.exists() and (path.is_file() or any(path.iterdir())):
            resume = (
                f", or continue it with --resume {path}" if (path / "run.json").exists() else ""
            )
            raise UserError(f"{path} already exists. Choose another --out{resume}.")
        path.mkdir(parents=True, exist_ok=True)
        return path
    for number in itertools.count(1):
        try:
            (path := Path("runs") / f"{name}-{number}").mkdir(parents=True)
        except FileExistsError:
            continue
        return path
    raise AssertionError


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def lock(self) -> filelock.AcquireReturnProxy:
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}. Stop it first.") from None

    def write_settings(self, settings: Settings, fingerprint: str | None) -> None:
        record = {"format": FORMAT, "settings": dataclasses.asdict(settings), "data": fingerprint}
        partial = self.path / "run.partial"
        _write(partial, "w", json.dumps(record, indent=2))
        partial.replace(self.path / "run.json")

    def read_settings(self) -> tuple[Settings, str | None]:
        """The settings, and the data's fingerprint if training had started."""
        try:
            record = json.loads((self.path / "run.json").read_text("utf-8-sig"))
            if record["format"] == FORMAT:
                settings = record["settings"] | {"files": tuple(record["settings"]["files"])}
                return Settings(**settings), record["data"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.path} has no readable run.json. Give --resume the folder of a run."
            ) from error
        raise UserError(
            f"{self.path} has format {record['format']}, but this accumax reads {FORMAT}. "
            "Upgrade accumax."
        )

    def log(self, metrics: dict[str, Any]) -> None:
        _write(self.path / "metrics.jsonl", "a", json.dumps(metrics) + "\n")

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Drops the lines after `step`, which will be run again, and returns the others."""
        with (self.path / "metrics.jsonl").open("a+b") as file:
            file.seek(0)
            lines = [file.readline() for _ in range(step)]
            file.truncate(file.tell())
        return [json.loads(line) for line in lines if line]

    def sync(self) -> None:
        """The metrics must reach the disk before a checkpoint that follows them."""
        with (self.path / "metrics.jsonl").open("a") as file:
            os.fsync(file.fileno())


def _write(path: Path, mode: str, text: str) -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.write(text)
