"""A run's folder. Whenever the process dies, what is in it can be resumed.

run.json        the format's version, the settings, and digests of the data and of base/
base/           the model's configuration and tokenizer
checkpoints/N/  the parameters and the optimizer's state after update N
metrics.jsonl   a line per update
curves.png
tensorboard/    on request, the same lines as TensorBoard's events
model/          the trained model, once the run is finished
adapter/        with LoRA, the adapters alone; model/ has them merged in
model-N/        the model of update N, where the run had finished before it was made longer
adapter-N/      likewise
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from accumax.slm.description import Description
from accumax.slm.errors import UserError, raise_if_the_machines
from accumax.slm.train.plots import History
from accumax.slm.train.settings import Settings

FORMAT = 3


@dataclasses.dataclass(frozen=True)
class Record:
    """What run.json holds. The digests are `None` until the data has been read.

    Attributes:
        tokens: Of the training data's tokens.
        content: Of the training and validation data before tokenizing. Format 1 has none.
        base: Of each file in base/. Format 1 has none.
        frozen: Of the weights that LoRA leaves as they are.
    """

    settings: Settings
    tokens: str | None = None
    content: list[str] | None = None
    base: dict[str, str] | None = None
    frozen: str | None = None


def digests(description: Description) -> dict[str, str]:
    return {
        name: hashlib.sha256(description.content(name)).hexdigest() for name in description.files
    }


@contextlib.contextmanager
def claim(path: Path | None, name: str) -> Iterator[Path]:
    """Makes `path`, or else the first free `runs/name-N`. Nothing is ever overwritten.

    Afterwards, the folders that it made and that are still empty are removed.
    """
    if path is not None and path.exists() and (path.is_file() or any(path.iterdir())):
        resume = f", or continue it with --resume {path}" if (path / "run.json").exists() else ""
        raise UserError(f"{path} already exists. Choose another --out{resume}.")
    home = path or Path("runs")
    made = [folder for folder in (home, *home.parents) if not folder.exists()]
    home.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while path is None:
        with contextlib.suppress(FileExistsError):
            (free := home / f"{name}-{next(numbers)}").mkdir()
            path, made = free, [free, *made]
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def lock(self) -> filelock.AcquireReturnProxy:
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}. Stop it first.") from None

    def discard(self) -> None:
        """Removes what a run writes before its first update."""
        shutil.rmtree(self.path / "base", ignore_errors=True)
        for name in ("run.json", "run.partial", ".lock"):
            (self.path / name).unlink(missing_ok=True)

    def unused(self, stem: str, suffix: str = "") -> Path:
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(path for name in names if not (path := self.path / (name + suffix)).exists())

    def write_record(self, record: Record) -> None:
        partial = self.path / "run.partial"
        with partial.open("w", encoding="utf-8") as file:
            json.dump({"format": FORMAT} | dataclasses.asdict(record), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / "run.json")

    def read_record(self) -> Record:
        try:
            stored = json.loads((self.path / "run.json").read_text("utf-8-sig"))
            if stored["format"] not in range(1, FORMAT + 1):
                raise UserError(
                    f"{self.path} has format {stored['format']}, but this accumax reads up to "
                    f"{FORMAT}. Upgrade accumax."
                )
            settings = Settings.from_json(stored["settings"])
            if stored["format"] == 1:
                # Its validation loss goes on over the same examples, so that the curve is one.
                return Record(dataclasses.replace(settings, unseen=False), stored["data"])
            return Record(
                settings, stored["tokens"], stored["content"], stored["base"], stored.get("frozen")
            )
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise_if_the_machines(error, f"Reading {self.path / 'run.json'}")
            raise UserError(
                f"{self.path} has no readable run.json. Give --resume the folder of a run, or "
                "restore that file from a copy."
            ) from error

    def read_base(self, record: Record) -> Description:
        base, problem = self.path / "base", "it is missing"
        try:
            if base.is_dir():
                description = Description.read(base)
                found = digests(description)
                wrong = [
                    name for name, was in (record.base or {}).items() if found.get(name) != was
                ]
                if not wrong:
                    return description
                problem = f"{wrong[0]} is missing or has changed"
        except UserError as error:
            problem = str(error).partition(". ")[0].rstrip(".")
        raise UserError(f"{base} is damaged: {problem}. Restore it from a copy.")

    def locate(self, name: str) -> str:
        """Where a file that the run used is now, if it was moved together with the run."""
        path, here = Path(name), self.path.resolve()
        tails = (Path(*path.parts[i:]) for i in range(1, len(path.parts)))
        places = (folder / tail for tail in tails for folder in (here, *here.parents))
        return str(next(filter(os.path.exists, itertools.chain([path], places)), path))

    def log(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def history(self, step: int) -> History:
        """The lines up to `step`. An empty file is the user's word to go on without them."""
        history: History = []
        if step == 0 or (self.metrics.exists() and not self.metrics.stat().st_size):
            return history
        problem = "it is missing"
        with contextlib.suppress(FileNotFoundError), self.metrics.open("rb") as file:
            problem = f"it ends before step {step}"
            for number, text in enumerate(file, 1):
                line = _parsed(text)
                if line and not history and line["step"] > step:  # Written after it was emptied.
                    return history
                if not line or (history and line["step"] != history[-1]["step"] + 1):
                    problem = f"line {number} is broken or out of order"
                    break
                history.append(line)
                if line["step"] == step:
                    return history
        raise UserError(
            f"{self.metrics} is damaged: {problem}. Restore it from a copy, or put an empty file "
            "in its place to go on without the earlier losses."
        )

    def rewind(self, lines: int, most_dropped: int) -> Path | None:
        """Keeps the first `lines`, since the others' updates will be run again.

        More than `most_dropped` means that a checkpoint is gone. Then it returns a copy's path.
        """
        if not self.metrics.exists():
            return None
        copy = None
        with self.metrics.open("r+b") as file:
            size = sum(len(file.readline()) for _ in range(lines))
            if sum(1 for _ in file) > most_dropped:
                copy = shutil.copyfile(self.metrics, self.unused("metrics-earlier", ".jsonl"))
            file.truncate(size)
        return copy

    def sync(self) -> None:
        """The metrics must reach the disk before a checkpoint that follows them."""
        with self.metrics.open("a") as file:
            os.fsync(file.fileno())


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    needed = {"step", "loss", "weight", "tokens_per_second"}
    return line if text.endswith(b"\n") and isinstance(line, dict) and needed <= set(line) else None
